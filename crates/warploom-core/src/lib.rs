//! What is asked of Warploom, as plain values: element types, strided matrices, the product and its epilogue.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.

#![forbid(unsafe_code)]

mod activation;
mod dtype;
pub mod element;
mod epilogue;
mod error;
pub mod expression;
pub mod fuzz;
mod host;
mod problem;
mod quantized;
pub mod random;
pub mod reference;
mod scalar;

pub use activation::Activation;
pub use dtype::DType;
pub use epilogue::{Binary, Epilogue, Extra, Fold, Node, NodeId, Per, Position, Reduction, Scatter, Unary};
pub use error::{Error, ErrorKind, Result};
pub use host::{HostInputs, HostMatrix, HostMatrixMut};
pub use problem::{Axis, Gather, Groups, Matrix, Options, Problem, Side, Up};
pub use quantized::{BlockScales, Code, Grid, Packing};
pub use scalar::Scalar;
