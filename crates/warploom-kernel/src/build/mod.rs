//! The builder: ordinary Rust that runs once and leaves a kernel behind.
//!
//! Misuse never panics. The first mistake is kept with its source line, and [`Builder::finish`] returns it.
//!
//! The `warploom` crate re-exports these types. Methods that are hidden from its documentation are not promised.

mod control;
mod cooperative;
mod fold;
mod lanes;
mod math;
mod matrix;
mod memory;
mod narrow;
mod parameters;
mod sync;
mod tile;
mod trigonometry;
mod uniform;
mod value;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use warploom_core::{Error, Result, ensure, error};

pub use control::Variable;
pub use cooperative::{Matrix, MatrixShape, Order};
pub use math::Precision;
pub use matrix::{Descriptor, Fragment, MmaOperand};
pub use memory::TensorMapHandle;
pub use sync::Barrier;
pub use tile::{Tile, TileMap};
pub use value::{Operand, Value};

use crate::ir::{self, Block, Expr, Instruction, Op, Special, ValueId, ValueInfo};
use crate::{Argument, Buffer, Kernel, Launch, Target, Type};

/// Records what one thread of a kernel does.
///
/// A mistake, such as adding an integer to a float, does not panic. The first one becomes the error of the whole
/// build, with the line that made it.
pub struct Builder {
    target: Target,
    state: RefCell<State>,
}

struct State {
    kernel: Kernel,
    cluster: u32,
    arguments: Vec<Argument>,
    constant_buffers: Vec<Buffer>,
    /// The blocks that are being built, outermost first.
    open: Vec<Block>,
    /// The condition of each open branch, outermost first, and whether that is the side on which it holds.
    branches: Vec<(ValueId, bool)>,
    /// The latest value of `branches` that has been checked for divergent warps.
    checked_branches: Vec<(ValueId, bool)>,
    /// What folding knows of each value.
    facts: Vec<Facts>,
    constants: HashMap<(Type, u64), ValueId>,
    /// The pure expressions that the open blocks have computed.
    computed: HashMap<(Type, Expr), ValueId>,
    mistake: Option<Error>,
}

#[derive(Clone, Copy)]
struct Facts {
    definition: Option<Expr>,
    /// The bits that may be set, and so also an upper bound.
    ones: u64,
}

impl State {
    fn define(&mut self, info: ValueInfo, facts: Facts) -> ValueId {
        self.kernel.values.push(info);
        self.facts.push(facts);
        ValueId(self.facts.len() as u32 - 1)
    }

    fn unknown(&mut self, ty: Type) -> ValueId {
        self.define(ValueInfo { ty, constant: None }, Facts { definition: None, ones: ty.mask() })
    }

    #[track_caller]
    fn push(&mut self, op: Op, results: Vec<ValueId>) {
        let block = self.open.last_mut().expect("the kernel's body is open until it is finished");
        block.instructions.push(Instruction { op, results, at: Location::caller() });
    }
}

impl Builder {
    /// Starts a kernel whose blocks have `threads` threads.
    #[doc(hidden)]
    #[track_caller]
    pub fn new(name: &str, target: &Target, threads: u32) -> Self {
        let kernel = Kernel {
            name: name.into(),
            at: Location::caller(),
            threads,
            warp_size: target.hardware.warp_size,
            blocks_per_sm: 1,
            pins_loads: false,
            parameters: Vec::new(),
            parameter_names: Vec::new(),
            shared: Vec::new(),
            values: Vec::new(),
            variables: Vec::new(),
            fragments: Vec::new(),
            body: Block::default(),
            fingerprint: OnceLock::new(),
        };
        let state = State {
            kernel,
            cluster: 1,
            arguments: Vec::new(),
            constant_buffers: Vec::new(),
            open: vec![Block::default()],
            branches: Vec::new(),
            checked_branches: Vec::new(),
            facts: Vec::new(),
            constants: HashMap::new(),
            computed: HashMap::new(),
            mistake: None,
        };
        Self { target: target.clone(), state: RefCell::new(state) }
    }

    /// What the kernel is for.
    #[doc(hidden)]
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The lanes in a warp: 32 on NVIDIA's GPUs, and any power of two from 4 to 128 on others.
    pub fn warp_size(&self) -> u32 {
        self.target.hardware.warp_size
    }

    /// Groups the grid into clusters of `blocks` blocks.
    pub fn set_cluster(&self, blocks: u32) {
        self.state.borrow_mut().cluster = blocks;
    }

    /// Asks the target's compiler to leave registers for `blocks` blocks on an SM.
    pub fn set_blocks_per_core(&self, blocks: u32) {
        self.state.borrow_mut().kernel.blocks_per_sm = blocks.max(1);
    }

    /// Asks a Vulkan driver to leave loads of read-only memory about where they are, and not to start them as early as
    /// it can. Other targets ignore it.
    #[doc(hidden)]
    pub fn pin_loads(&self) {
        self.state.borrow_mut().kernel.pins_loads = true;
    }

    /// Drops dead code, verifies the kernel, and gives its launch on `blocks` blocks.
    #[doc(hidden)]
    pub fn finish(self, blocks: u32) -> Result<Launch> {
        let State { mut kernel, cluster, arguments, constant_buffers, mut open, mistake, .. } =
            self.state.into_inner();
        mistake.map_or(Ok(()), Err)?;
        kernel.body = open.remove(0);
        ir::remove_dead_code(&mut kernel);
        ir::verify(&kernel, &self.target)?;
        let (Target { name, hardware, .. }, at) = (&self.target, kernel.at);
        ensure!(
            (1..=hardware.max_cluster).contains(&cluster),
            Unsupported,
            "{at}: a cluster of {cluster} blocks does not fit {name}, which takes up to {}",
            hardware.max_cluster
        );
        let most = hardware.max_blocks;
        ensure!(
            (1..=most).contains(&blocks) && blocks.is_multiple_of(cluster),
            Unsupported,
            "{at}: a grid has 1 to {most} blocks in whole clusters of {cluster}, not {blocks}"
        );
        Ok(Launch {
            is_dependent: kernel.is_dependent(),
            kernel: Arc::new(kernel),
            blocks,
            cluster,
            arguments,
            constant_buffers,
            written_once: Vec::new(),
            most_per_sm: None,
        })
    }

    /// The value that `body` gives, which must be of type `ty`. It is a mistake if `body` does anything but compute.
    #[doc(hidden)]
    pub fn computed_by<'k>(&'k self, ty: Type, body: impl FnOnce() -> Value<'k>) -> Value<'k> {
        fn only_computes(Instruction { op, .. }: &Instruction) -> bool {
            matches!(op, Op::Pure(_) | Op::Get(_) | Op::Set(..) | Op::If { .. } | Op::For { .. })
                && op.blocks().flat_map(|block| &block.instructions).all(only_computes)
        }
        let outline = || {
            let State { kernel, cluster, constant_buffers, open, .. } = &*self.state.borrow();
            let declared = [kernel.parameters.len(), kernel.shared.len(), constant_buffers.len()];
            ((declared, *cluster, kernel.blocks_per_sm), open[open.len() - 1].instructions.len())
        };
        let ((before, start), value) = (outline(), body());
        let is_pure = self
            .state
            .borrow()
            .open
            .last()
            .is_some_and(|it| it.instructions[start..].iter().all(only_computes));
        self.require(
            is_pure && outline().0 == before,
            "this may only compute, not touch memory or change the launch",
        );
        self.typed(ty, value)
    }

    /// The thread's index in its block.
    #[track_caller]
    pub fn thread(&self) -> Value<'_> {
        self.special(Special::Thread)
    }

    /// The thread's index in its warp.
    #[track_caller]
    pub fn lane(&self) -> Value<'_> {
        self.thread() % self.target.hardware.warp_size
    }

    /// The warp's index in its block.
    #[track_caller]
    pub fn warp(&self) -> Value<'_> {
        self.special(Special::Warp)
    }

    /// The block's index in the grid.
    #[track_caller]
    pub fn block(&self) -> Value<'_> {
        self.special(Special::Block)
    }

    /// The number of blocks in the grid.
    #[track_caller]
    pub fn blocks(&self) -> Value<'_> {
        self.special(Special::Blocks)
    }

    #[track_caller]
    fn special(&self, special: Special) -> Value<'_> {
        self.pure(Type::U32, Expr::Special(special))
    }

    /// A Rust `number` or `bool` as a value of type `ty`.
    #[track_caller]
    pub fn constant<'k>(&'k self, ty: Type, number: impl Operand<'k>) -> Value<'k> {
        self.typed(ty, number)
    }

    /// `operand` as a value, which must be of type `ty`.
    #[track_caller]
    fn typed<'k>(&'k self, ty: Type, operand: impl Operand<'k>) -> Value<'k> {
        let value = operand.to_value(self, ty);
        let ours = std::ptr::eq(value.builder, self);
        self.require(ours, "a value of another kernel is used");
        if ours && self.require(value.ty() == ty, format_args!("expected {ty}, found {}", value.ty())) {
            return value;
        }
        self.bits(ty, 0)
    }

    /// The value, which must be a number of this kernel.
    #[track_caller]
    fn number<'k>(&'k self, value: Value<'k>) -> Value<'k> {
        let is_number = self.require(value.ty() != Type::Bool, "expected a number, found bool");
        self.typed(if is_number { value.ty() } else { Type::U32 }, value)
    }

    #[track_caller]
    fn word<'k>(&'k self, operand: impl Operand<'k>) -> ValueId {
        self.typed(Type::U32, operand).id
    }

    #[track_caller]
    fn words<'k>(&'k self, words: &[Value<'k>]) -> Vec<ValueId> {
        let mut ids = Vec::with_capacity(words.len());
        for &word in words {
            ids.push(self.word(word));
        }
        ids
    }

    fn bits(&self, ty: Type, bits: u64) -> Value<'_> {
        Value { builder: self, id: self.state.borrow_mut().constant(ty, bits) }
    }

    #[track_caller]
    fn pure(&self, ty: Type, expr: Expr) -> Value<'_> {
        Value { builder: self, id: self.state.borrow_mut().fold(ty, expr) }
    }

    /// Appends an operation that has no result.
    #[track_caller]
    fn effect(&self, op: Op) {
        self.state.borrow_mut().push(op, Vec::new());
    }

    /// Appends an operation with `count` results of one type.
    #[track_caller]
    fn produce(&self, op: Op, ty: Type, count: u32) -> Vec<Value<'_>> {
        let mut state = self.state.borrow_mut();
        let results: Vec<_> = (0..count).map(|_| state.unknown(ty)).collect();
        state.push(op, results.clone());
        results.into_iter().map(|id| Value { builder: self, id }).collect()
    }

    /// Notes that the kernel asks for something which the target does not have.
    #[track_caller]
    fn lack(&self, what: impl Display) {
        let error = error!(Unsupported, "{}: {what}", Location::caller());
        self.state.borrow_mut().mistake.get_or_insert(error);
    }

    /// Notes a mistake unless the condition holds, and returns the condition.
    #[track_caller]
    fn require(&self, condition: bool, mistake: impl Display) -> bool {
        if !condition {
            let error = error!(Invalid, "{}: {mistake}", Location::caller());
            self.state.borrow_mut().mistake.get_or_insert(error);
        }
        condition
    }
}
