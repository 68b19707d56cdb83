//! The IR: typed, structured, and at the level of one thread.
//!
//! A [`Kernel`] is a tree of [`Block`]s. Each [`Instruction`] applies one [`Op`] and defines its results, which
//! are immutable and visible from there to the end of its block. Constants belong to no block. Variables and
//! fragments are the only mutable registers, and belong to the whole kernel.
//!
//! Global addresses are `i64`. Shared addresses are `u32`, counted from [`Special::SharedBase`]. Memory moves in
//! `u32` words, in which narrower elements lie packed, the first in the lowest bits.

mod cost;
mod dead;
pub(crate) mod eval;
mod expr;
mod in_flight;
mod join;
mod kernel;
mod op;
mod print;
mod renumber;
mod types;
mod verify;

pub(crate) use dead::remove_dead_code;
pub(crate) use expr::{Binary, Comparison, Expr, Special, Unary};
pub(crate) use kernel::{
    Block, FragmentId, FragmentType, Instruction, SharedBuffer, ValueId, ValueInfo, VariableId,
};
pub use kernel::{Kernel, Parameter};
pub(crate) use op::{Access, FragmentAccess, Op, OperandSource, RAISED, TensorCopy};
pub use op::{Eviction, Major, Space};
pub use types::Type;
pub(crate) use verify::verify;
