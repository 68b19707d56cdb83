//! The host back end: any [`Problem`] on the CPU, vectorised and threaded.
//!
//! The output is cut into tiles, and one thread takes a tile through the whole of K, so threads never wait for
//! each other and their number cannot change a result. Operands are converted a cache block at a time, which
//! gives every type and stride the same few inner loops.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.

#![deny(unsafe_code)]

mod activation;
mod copy;
mod epilogue;
mod job;
mod number;
mod packed;
mod schedule;
mod scratch;
#[expect(unsafe_code, reason = "intrinsics need their instruction set")]
mod simd;
mod stored;
#[cfg(test)]
mod tests;
mod thin;
mod threads;
#[expect(unsafe_code, reason = "threads write interleaved parts of one buffer")]
mod view;

use warploom_core::{HostInputs, HostMatrixMut, Problem, Result};

use job::Job;
use simd::InstructionSet;

/// Computes `problem` into `output`.
///
/// Called from a rayon pool, it uses that pool's threads; otherwise one for each core, or
/// `RAYON_NUM_THREADS`.
///
/// # Errors
///
/// If a buffer does not cover its matrix, or an operand or scalar of the epilogue is missing. The output is
/// then untouched.
pub fn run(problem: &Problem, inputs: &HostInputs, output: HostMatrixMut) -> Result<()> {
    run_with(InstructionSet::best(), problem, inputs, output)
}

/// The name of the vector instructions that [`run`] uses on this machine.
pub fn instruction_set() -> &'static str {
    InstructionSet::best().name()
}

/// How many threads [`run`] may use when called from this thread.
pub fn thread_count() -> usize {
    threads::Threads::current().count()
}

fn run_with(
    set: InstructionSet,
    problem: &Problem,
    inputs: &HostInputs,
    output: HostMatrixMut,
) -> Result<()> {
    if !problem.is_empty() {
        let (job, output) = Job::new(problem, inputs, output)?;
        simd::with_isa!(set, |isa| schedule::run(isa, &job, output));
    }
    Ok(())
}
