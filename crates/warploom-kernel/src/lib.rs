//! GPU kernels in general: a small structured IR, its builder, and the targets that it runs on.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.

#![forbid(unsafe_code)]

mod build;
mod combine;
pub mod emit;
mod ir;
mod program;
pub mod sim;
mod target;

pub use build::{
    Barrier, Builder, Descriptor, Fragment, Matrix, MatrixShape, MmaOperand, Operand, Order, Precision,
    TensorMapHandle, Tile, TileMap, Value, Variable,
};
pub use ir::{Eviction, Kernel, Major, Parameter, Space, Type};
pub use program::{Address, Argument, Buffer, Launch, Program, TensorMap};
pub use target::{
    Atom, Capability, Digit, Family, Hardware, Isa, Layout, Role, SharedLayout, SpirvFeatures, Swizzle,
    Target,
};
