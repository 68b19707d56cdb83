//! What is asked of Warploom, as plain values: element types, strided matrices, the product and its epilogue.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.

#![forbid(unsafe_code)]

mod dtype;
pub mod element;
mod epilogue;
mod error;
mod host;
mod problem;
pub mod random;
pub mod reference;

pub use dtype::DType;
pub use epilogue::{Activation, Epilogue, Node, NodeId, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use host::{HostInputs, HostMatrix, HostMatrixMut};
pub use problem::{Axis, Matrix, Options, Problem};
