//! Kernels as SPIR-V modules for Vulkan.
//!
//! A module uses buffer device addresses and the Vulkan memory model, and binds no descriptors. Its pipeline must
//! have full subgroups of the kernel's warp size, unless it was written for [`SpirvFeatures::wider_subgroups`].

mod arguments;
mod expr;
mod matrix;
mod memory;
mod module;

use std::collections::HashMap;

use rspirv::dr::Operand;
use rspirv::spirv::{self, BuiltIn, Capability, LoopControl, Scope, SelectionControl, Word};
use warploom_core::{Result, error};

pub use arguments::ArgumentLayout;
use arguments::Arguments;
use module::{Module, Ty, WORD};

use crate::ir::{Block, FragmentId, Instruction, Op, OperandSource, ValueId, VariableId};
use crate::{Kernel, Space, SpirvFeatures};

/// The module's words, little-endian. `floats` says whether the device has f16, f32 and f64.
pub(super) fn emit(kernel: &Kernel, features: &SpirvFeatures, floats: [bool; 3]) -> Result<Vec<u8>> {
    let mut module = Module::new();
    let mut emitter = Emitter {
        kernel,
        features,
        arguments: Arguments::declare(&mut module, kernel, features),
        module,
        results: vec![0; kernel.values.len()],
        variables: HashMap::new(),
        fragments: HashMap::new(),
        built_ins: HashMap::new(),
        views: HashMap::new(),
        has_touched_global: false,
    };
    emitter.block(&kernel.body)?;
    Ok(emitter.module.finish(kernel, features, floats).into_iter().flat_map(Word::to_le_bytes).collect())
}

struct Emitter<'a> {
    kernel: &'a Kernel,
    features: &'a SpirvFeatures,
    module: Module,
    arguments: Arguments,
    /// The id of each value that an instruction has defined.
    results: Vec<Word>,
    variables: HashMap<VariableId, Word>,
    fragments: HashMap<FragmentId, Word>,
    built_ins: HashMap<BuiltIn, Word>,
    /// How each space is seen by accesses of each size.
    views: HashMap<(Space, u32), Word>,
    /// Whether an access to writable global memory may have run before this point.
    has_touched_global: bool,
}

impl Emitter<'_> {
    fn value(&mut self, value: ValueId) -> Word {
        match self.kernel.constant(value) {
            Some(bits) => self.module.constant(self.kernel.type_of(value), bits),
            None => self.results[value.index()],
        }
    }

    fn values<const N: usize>(&mut self, values: [ValueId; N]) -> [Word; N] {
        values.map(|value| self.value(value))
    }

    fn variable(&mut self, variable: VariableId) -> Word {
        let ty = self.kernel.variables[variable.index()];
        *self.variables.entry(variable).or_insert_with(|| self.module.local(ty.into()))
    }

    fn block(&mut self, block: &Block) -> Result<()> {
        for instruction in &block.instructions {
            self.has_touched_global |= touches_global(&instruction.op);
            let ids = self.instruction(instruction)?;
            instruction.results.iter().zip(ids).for_each(|(result, id)| self.results[result.index()] = id);
        }
        Ok(())
    }

    /// Gives the ids of its results.
    fn instruction(&mut self, Instruction { op, results, at }: &Instruction) -> Result<Vec<Word>> {
        let unsupported = || error!(Unsupported, "{at}: SPIR-V has no form of this operation");
        let result_type = || self.kernel.type_of(results[0]);
        match *op {
            Op::Pure(expr) => return Ok(vec![self.expression(expr, result_type()).ok_or_else(unsupported)?]),
            Op::Get(variable) => {
                let (ty, variable) = (result_type(), self.variable(variable));
                return Ok(vec![self.module.op(spirv::Op::Load, ty, &[variable])]);
            }
            Op::FragmentLength(fragment) => return Ok(vec![self.fragment_length(fragment)]),
            Op::GetElement(fragment, index) => return Ok(vec![self.get_element(fragment, index)]),
            Op::Load(access) => return Ok(self.load(access)),
            Op::AtomicAdd(access, addend) => return Ok(vec![self.atomic_add(access, addend)]),
            Op::Shuffle { value, lane } => {
                self.module.require(Capability::GroupNonUniformShuffle);
                let operands =
                    [self.module.word(Scope::Subgroup as u32), self.value(value), self.in_subgroup(lane)];
                return Ok(vec![self.module.op(spirv::Op::GroupNonUniformShuffle, WORD, &operands)]);
            }

            Op::Set(variable, value) => {
                let operands = [self.variable(variable), self.value(value)];
                self.module.effect(spirv::Op::Store, &operands, &[]);
            }
            Op::If { condition, ref then, ref otherwise } => self.if_else(condition, then, otherwise)?,
            Op::For { index, start, end, step, ref body } => {
                self.for_loop(index, [start, end, step], body)?
            }
            Op::While { ref test, condition, ref body } => self.while_loop(test, condition, body)?,
            Op::Store(access, ref words) => self.store(access, words),
            Op::WarpBarrier => self.barrier(Scope::Subgroup),
            Op::BlockBarrier => self.barrier(Scope::Workgroup),
            Op::Fill(fragment, value) => self.fill(fragment, value),
            Op::SetElement(fragment, index, value) => self.set_element(fragment, index, value),
            Op::AssertUniform { .. } => {}
            Op::LoadFragment(access) => self.load_fragment(access),
            Op::StoreFragment(access) => self.store_fragment(access),
            Op::Multiply {
                accumulator,
                a: OperandSource::Fragment(a),
                b: OperandSource::Fragment(b),
                keep: None,
            } => self.multiply(accumulator, [a, b]),
            // The rest need a capability, or an atom of known layout, that no Vulkan target has.
            _ => return Err(unsupported()),
        }
        Ok(Vec::new())
    }

    /// Ends the current block with a branch, and starts one.
    fn jump_and_begin(&mut self, to: Word, next: Word) {
        self.module.effect(spirv::Op::Branch, &[to], &[]);
        self.module.begin(next);
    }

    /// Ends the current block with a choice, and starts the one for where the condition holds.
    fn branch(&mut self, condition: Word, otherwise: Word) {
        let then = self.module.id();
        self.module.effect(spirv::Op::BranchConditional, &[condition, then, otherwise], &[]);
        self.module.begin(then);
    }

    fn select(&mut self, condition: ValueId, otherwise: Word, merge: Word) {
        let condition = self.value(condition);
        self.module.effect(
            spirv::Op::SelectionMerge,
            &[merge],
            &[Operand::SelectionControl(SelectionControl::NONE)],
        );
        self.branch(condition, otherwise);
    }

    fn when<T>(&mut self, condition: ValueId, body: impl FnOnce(&mut Self) -> T) -> T {
        let merge = self.module.id();
        self.select(condition, merge, merge);
        let result = body(self);
        self.jump_and_begin(merge, merge);
        result
    }

    fn if_else(&mut self, condition: ValueId, then: &Block, otherwise: &Block) -> Result<()> {
        if otherwise.instructions.is_empty() {
            return self.when(condition, |this| this.block(then));
        }
        let (other, merge) = (self.module.id(), self.module.id());
        self.select(condition, other, merge);
        self.block(then)?;
        self.jump_and_begin(merge, other);
        self.block(otherwise)?;
        self.jump_and_begin(merge, merge);
        Ok(())
    }

    fn for_loop(&mut self, index: ValueId, range: [ValueId; 3], body: &Block) -> Result<()> {
        let ([start, end, step], counter) = (self.values(range), self.module.local(WORD));
        self.module.effect(spirv::Op::Store, &[counter, start], &[]);
        let test = |this: &mut Self| {
            let current = this.module.op(spirv::Op::Load, WORD, &[counter]);
            this.results[index.index()] = current;
            let next = this.module.op(spirv::Op::IAdd, WORD, &[current, step]);
            this.module.effect(spirv::Op::Store, &[counter, next], &[]);
            Ok(this.module.op(spirv::Op::ULessThan, Ty::Bool, &[current, end]))
        };
        // A fragment stays in registers only if each index into it is a constant.
        let indexes = |inner: &Instruction| matches!(inner.op, Op::SetElement(_, at, _) if at == index);
        let is_over_elements = body.instructions.iter().any(indexes);
        self.repeat(test, body, if is_over_elements { LoopControl::UNROLL } else { LoopControl::DONT_UNROLL })
    }

    fn while_loop(&mut self, test: &Block, condition: ValueId, body: &Block) -> Result<()> {
        self.repeat(|this| this.block(test).map(|()| this.value(condition)), body, LoopControl::DONT_UNROLL)
    }

    fn repeat(
        &mut self,
        test: impl FnOnce(&mut Self) -> Result<Word>,
        body: &Block,
        control: LoopControl,
    ) -> Result<()> {
        let [header, first, latch, merge] = [(); 4].map(|()| self.module.id());
        self.jump_and_begin(header, header);
        self.module.effect(spirv::Op::LoopMerge, &[merge, latch], &[Operand::LoopControl(control)]);
        self.jump_and_begin(first, first);
        let condition = test(self)?;
        self.branch(condition, merge);
        self.block(body)?;
        self.jump_and_begin(latch, latch);
        self.jump_and_begin(header, merge);
        Ok(())
    }
}

/// Whether it accesses writable global memory. A loop's later accesses run before its earlier ones too.
fn touches_global(op: &Op) -> bool {
    match op {
        Op::Load(access) | Op::Store(access, _) | Op::AtomicAdd(access, _) => access.space == Space::Global,
        Op::LoadFragment(access) | Op::StoreFragment(access) => access.space == Space::Global,
        Op::For { .. } | Op::While { .. } => {
            let mut touches = false;
            op.blocks().for_each(|block| block.walk(&mut |inner| touches |= touches_global(&inner.op)));
            touches
        }
        _ => false,
    }
}
