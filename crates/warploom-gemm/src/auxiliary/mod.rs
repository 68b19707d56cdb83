//! The small kernels that run before or after the main one.

mod elementwise;
mod quantize;
mod reduction;
mod repack;
mod split_k;

pub use quantize::quantize_rows;
pub(crate) use reduction::FinalReduction;
pub(crate) use repack::Repack;
pub(crate) use split_k::SplitKFinish;
