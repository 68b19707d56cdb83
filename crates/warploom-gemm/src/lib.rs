//! The one GEMM builder, and the planner that chooses its parts.
//!
//! A [`Plan`] picks one of each part. Each part has a *spec*, which sizes it and refuses what does not fit without
//! emitting anything, and an emitter that is built from that spec. Only `compose` and the planner see all of them.
//! Both operands are indexed as (M or N, K), and a `side` of 0 or 1 says which is meant.
//!
//! `docs/architecture.md` has the layers in order, and `docs/concepts.md` a glossary. This crate is internal: only what
//! the `warploom` crate re-exports keeps working across releases.

#![forbid(unsafe_code)]

/// Refuses a plan or a problem as unsupported, with a formatted message, unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => { warploom_core::ensure!($condition, Unsupported, $($message)+) };
}

mod auxiliary;
mod compose;
mod decode;
mod epilogue;
mod joint;
mod load;
mod math;
mod mma;
mod pipeline;
mod plan;
mod planner;
mod problem;
mod reduce;
mod schedule;
mod stage;
mod tile;

pub use auxiliary::{can_quantize, dequantize_weight, quantize_rows, quantize_weight, route};
pub use joint::{build, build_siblings};
pub use mma::{Accumulate, MinPlus};
pub use plan::{PartialPlan, Plan};
pub use planner::{
    Candidate, Constants, Estimator, KernelSet, build_with, estimate, estimator, explain, faster_alike, plan,
    plan_recalling, plans, weight_of, with_rows,
};
