//! The host back end: any [`Problem`] on the CPU, vectorised and threaded.
//!
//! The output is cut into tiles, and one thread takes a tile through the whole of K, or through a split of it that
//! the shape decides. So the number of threads cannot change a result. Operands are converted a cache block at a time,
//! which gives every type and stride the same few inner loops.
//!
//! `job` binds a problem to its data, `cut` chooses its tiles, and `schedule` deals them to `threads`. One of the
//! `kernels` computes a tile's sums: it reads each `operand` through `pack`, `planes` or `decode`, and multiplies by a
//! record from `micro`. The `epilogue` then stores them. `simd` has the vector operations, and `view` the checked
//! access to memory.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.

#![deny(unsafe_code)]

mod arithmetic;
mod copy;
mod cut;
mod decode;
mod epilogue;
#[expect(unsafe_code, reason = "the mode is a register")]
mod float_mode;
mod functions;
#[expect(unsafe_code, reason = "a thread keeps a borrowed closure")]
mod interrupt;
mod job;
mod k_groups;
mod kernels;
mod micro;
mod number;
mod operand;
mod pack;
mod planes;
mod prefetcher;
mod quantize;
mod reduction;
mod schedule;
mod scratch;
mod sign_flip;
#[expect(unsafe_code, reason = "intrinsics need their instruction set")]
mod simd;
mod stored;
mod terms;
#[expect(unsafe_code, reason = "helpers borrow the caller's work")]
mod threads;
#[expect(unsafe_code, reason = "threads write interleaved parts of one buffer")]
mod view;
mod weights;

use warploom_core::{HostInputs, HostMatrixMut, Problem, Result};

pub use float_mode::with_standard_floats;
pub use interrupt::interruptible;
use job::Job;
pub use quantize::quantize_rows;
pub use simd::InstructionSet;
pub use threads::use_openmp_of;
pub use weights::{Unpacked, dequantize_weight, pack_weight, quantize_weight};

/// Computes `problem` into the first output and then each of the epilogue's extra ones.
///
/// Called from a rayon pool, it uses that pool's threads; otherwise those of [`use_openmp_of`], or one for each core,
/// or `RAYON_NUM_THREADS`.
///
/// # Errors
///
/// If a buffer does not cover its matrix, or an operand or scalar of the epilogue is missing. The output is
/// then untouched. Also if the host has too little memory, or the product is [interrupted](interruptible).
pub fn run(problem: &Problem, inputs: &HostInputs, outputs: Vec<HostMatrixMut>) -> Result<()> {
    run_with(InstructionSet::best(), problem, inputs, outputs)
}

/// The name of the instructions that [`run`] uses on this machine.
pub fn instruction_set() -> &'static str {
    InstructionSet::best().name()
}

/// How many threads [`run`] may use when called from this thread.
pub fn thread_count() -> usize {
    threads::Threads::current().count()
}

/// As [`run`], with the instructions of `set`.
pub fn run_with(
    set: InstructionSet,
    problem: &Problem,
    inputs: &HostInputs,
    outputs: Vec<HostMatrixMut>,
) -> Result<()> {
    problem.expect_weight_in_b()?;
    // A reduction of no elements still has a result.
    if problem.batch.contains(&0)
        || (problem.is_empty() && problem.results().all(|it| it.reduction.is_none()))
    {
        return Ok(());
    }
    if problem.a.rows.k_groups.is_some() {
        return k_groups::run(set, problem, inputs, outputs);
    }
    if !problem.terms.is_empty() {
        return terms::run(set, problem, inputs, outputs);
    }
    let (job, outputs) = Job::new(problem, inputs, outputs)?;
    with_standard_floats(|| schedule::run(set, &job, outputs))
}
