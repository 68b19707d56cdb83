//! What is asked of Warploom, as plain values: element types, strided matrices, the product and its epilogue.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.

#![forbid(unsafe_code)]

mod activation;
mod coarse;
mod dtype;
pub mod element;
mod epilogue;
mod error;
pub mod expression;
pub mod fuzz;
mod host;
mod matrix;
pub mod memory;
mod node;
mod operand;
mod problem;
pub mod quantized;
pub mod random;
pub mod reference;
mod results;
mod scalar;
mod slot;
mod terms;

pub use activation::Activation;
pub use dtype::DType;
pub use epilogue::{Epilogue, Partner, Table, common_multiple};
pub use error::{Error, ErrorKind, Result};
pub use host::{HostInputs, HostMatrix, HostMatrixMut};
pub use matrix::Matrix;
pub use node::{Binary, Node, NodeId, Position, Unary};
pub use operand::{Arrangement, Format, Gather, Groups, Operand, OperandId, Part, Rows};
pub use problem::{Options, Problem};
pub use quantized::{BlockScales, Code, Packing, Sidecar};
pub use results::{Extra, Fold, Per, Reduction, Scatter, Stored};
pub use scalar::Scalar;
pub use slot::Slot;
pub use terms::{Link, Place, Term};
