//! The small kernels that run before or after the main one.

mod elementwise;
mod peak;
mod planes;
mod quantize;
mod reduction;
mod repack;
mod route;
mod split_k;
mod summary;
mod weights;

pub(crate) use elementwise::{Vectors, block_threads};
pub(crate) use planes::SplitPlanes;
pub use quantize::quantize_rows;
pub(crate) use reduction::FinalReduction;
pub(crate) use repack::Repack;
pub use route::route;
pub(crate) use split_k::SplitKFinish;
pub use weights::{can_quantize, dequantize_weight, quantize_weight};
