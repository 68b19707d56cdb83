//! Branches, loops, and the variables that carry state through them. To unroll, use a Rust loop.

use super::{Builder, Operand, Value};
use crate::Type;
use crate::ir::{Block, Op, VariableId};

/// A mutable register of each thread.
#[derive(Clone, Copy)]
pub struct Variable<'k> {
    builder: &'k Builder,
    id: VariableId,
    ty: Type,
}

impl<'k> Variable<'k> {
    /// Reads the variable.
    #[track_caller]
    pub fn get(self) -> Value<'k> {
        self.builder.produce(Op::Get(self.id), self.ty, 1)[0]
    }

    /// Sets the variable to `value`.
    #[track_caller]
    pub fn set(self, value: impl Operand<'k>) {
        self.builder.effect(Op::Set(self.id, self.builder.typed(self.ty, value).id));
    }
}

/// Variables that hold one word each.
#[derive(Clone, Copy)]
pub(super) struct Variables<'k> {
    builder: &'k Builder,
    first: u32,
    count: u32,
}

impl<'k> Variables<'k> {
    fn each(self) -> impl Iterator<Item = Variable<'k>> {
        let Self { builder, first, count } = self;
        (first..first + count).map(move |id| Variable { builder, id: VariableId(id), ty: Type::U32 })
    }

    #[track_caller]
    pub(super) fn get(self) -> Vec<Value<'k>> {
        let mut words = Vec::new();
        for variable in self.each() {
            words.push(variable.get());
        }
        words
    }

    #[track_caller]
    pub(super) fn set(self, words: &[Value<'k>]) {
        for (variable, &word) in self.each().zip(words) {
            variable.set(word);
        }
    }
}

impl Builder {
    /// `count` words that have no values yet.
    pub(super) fn unset_variables(&self, count: u32) -> Variables<'_> {
        let variables = &mut self.state.borrow_mut().kernel.variables;
        let first = variables.len() as u32;
        variables.extend((0..count).map(|_| Type::U32));
        Variables { builder: self, first, count }
    }

    /// A variable of type `ty`, which starts as `initial`.
    #[track_caller]
    pub fn variable<'k>(&'k self, ty: Type, initial: impl Operand<'k>) -> Variable<'k> {
        let id = {
            let variables = &mut self.state.borrow_mut().kernel.variables;
            variables.push(ty);
            VariableId(variables.len() as u32 - 1)
        };
        let variable = Variable { builder: self, id, ty };
        variable.set(initial);
        variable
    }

    /// Runs `body` in the threads where `condition` holds.
    #[track_caller]
    pub fn when<'k>(&'k self, condition: Value<'k>, body: impl FnOnce()) {
        self.if_else(condition, body, || {});
    }

    /// Runs `then` in the threads where `condition` holds, and `otherwise` in the rest.
    #[track_caller]
    pub fn if_else<'k>(&'k self, condition: Value<'k>, then: impl FnOnce(), otherwise: impl FnOnce()) {
        let condition = self.typed(Type::Bool, condition);
        match condition.as_constant() {
            Some(0) => otherwise(),
            Some(_) => then(),
            None => {
                let (then, otherwise) =
                    (self.side(condition, true, then), self.side(condition, false, otherwise));
                self.effect(Op::If { condition: condition.id, then, otherwise });
            }
        }
    }

    /// Names the threads in the current branch, for the printed IR and for reports.
    pub fn name_role(&self, role: &'static str) {
        if let Some(block) = self.state.borrow_mut().open.last_mut() {
            block.role = Some(role);
        }
    }

    /// Runs `body` for each `u32` from `start` up to `end`.
    #[track_caller]
    pub fn for_range<'k>(
        &'k self,
        start: impl Operand<'k>,
        end: impl Operand<'k>,
        body: impl FnOnce(Value<'k>),
    ) {
        self.for_step(start, end, 1, body);
    }

    /// Runs `body` for `start`, `start + step` and so on while that is below `end`. The sum must not wrap.
    #[track_caller]
    pub fn for_step<'k>(
        &'k self,
        start: impl Operand<'k>,
        end: impl Operand<'k>,
        step: impl Operand<'k>,
        body: impl FnOnce(Value<'k>),
    ) {
        let (start, end, step) = (self.word(start), self.word(end), self.word(step));
        let stands_still = self.state.borrow().kernel.constant(step) == Some(0);
        self.require(!stands_still, "a loop with a step of 0 never ends");
        let index = self.state.borrow_mut().unknown(Type::U32);
        let (body, ()) = self.nested(|| body(Value { builder: self, id: index }));
        self.effect(Op::For { index, start, end, step, body });
    }

    /// Runs `body` for as long as `test` gives true.
    #[track_caller]
    pub fn while_loop<'k>(&'k self, test: impl FnOnce() -> Value<'k>, body: impl FnOnce()) {
        let (test, condition) = self.nested(test);
        let condition = self.typed(Type::Bool, condition).id;
        self.effect(Op::While { test, condition, body: self.nested(body).0 });
    }

    /// Starts the body of a loop from 0, and gives its index. What is built until [`Self::close_loop`] has the caller's
    /// line, as it would not in a closure.
    pub(super) fn open_loop(&self) -> Value<'_> {
        let mut state = self.state.borrow_mut();
        state.open.push(Block::default());
        Value { builder: self, id: state.unknown(Type::U32) }
    }

    /// Ends the body of the loop whose `index` runs up to `end`.
    #[track_caller]
    pub(super) fn close_loop(&self, index: Value<'_>, end: Value<'_>) {
        let (body, start, step) = (self.close(), self.word(0), self.word(1));
        self.effect(Op::For { index: index.id, start, end: end.id, step, body });
    }

    /// The side of a branch on which `condition` is `taken`.
    fn side(&self, condition: Value<'_>, taken: bool, build: impl FnOnce()) -> Block {
        self.state.borrow_mut().branches.push((condition.id, taken));
        let (block, ()) = self.nested(build);
        self.state.borrow_mut().branches.pop();
        block
    }

    fn nested<T>(&self, build: impl FnOnce() -> T) -> (Block, T) {
        self.state.borrow_mut().open.push(Block::default());
        let result = build();
        (self.close(), result)
    }

    /// Ends the innermost open block.
    fn close(&self) -> Block {
        let mut state = self.state.borrow_mut();
        let block = state.open.pop().expect("a block is open");
        for instruction in &block.instructions {
            if let Op::Pure(expr) = instruction.op {
                let ty = state.kernel.type_of(instruction.results[0]);
                state.computed.remove(&(ty, expr));
            }
        }
        block
    }
}
