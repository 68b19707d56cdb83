//! The one GEMM builder, and the planner that chooses its parts.
//!
//! A [`Plan`] picks one of each part. `design` sizes them and refuses what does not fit, without emitting anything;
//! `kernel` then joins them. A *factor* is A or B, both indexed here as (M or N, K), and a *side* says which.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.

#![forbid(unsafe_code)]

mod cluster;
mod design;
mod elementwise;
mod epilogue;
mod gating;
mod groups;
mod job;
mod kernel;
mod loader;
mod mainloop;
mod plan;
mod planner;
mod product;
mod program;
mod quantized;
mod reduction;
mod repack;
mod resources;
mod scheduler;
mod slices;
mod tile;

pub use plan::{PartialPlan, Plan};
pub use planner::{
    Candidate, Constants, Explanation, KernelSet, estimate, explain, plan, plan_recalling, plans, weight_of,
    with_rows,
};
pub use product::{Accumulate, MinPlus};
pub use program::{build, build_with};
pub use quantized::quantize_rows;
