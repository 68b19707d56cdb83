//! What a call costs the host: the first one, a prepared one, and a sweep over the number of rows.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::Write;
use std::time::Instant;

use rayon::prelude::*;
use serde_json::{Value, json};
use warploom::{Device, Plan, Result, Target, Tensor};

use super::lineup::{CallOptions, Case};
use super::race::median;
use crate::failure::{Failure, Outcome};
use crate::suite::{self, Problem};

/// The sweep goes from one row to this many.
const MOST_ROWS: usize = 8192;

/// Prepared calls are timed in bursts that fit a driver's queue, so that none waits for the device.
const BURST: usize = 32;
const BURSTS: usize = 5;

/// Times are in seconds.
pub(super) struct Latency {
    problem: Problem,
    cold: f64,
    warm: f64,
    prepared: f64,
    /// With other addresses than the call before.
    prepared_moved: f64,
    swept_kernels: Option<usize>,
}

/// A, B, the bias, the addend and the output. What they hold makes no difference to the host.
fn tensors(device: &Device, problem: &Problem) -> Result<([Tensor; 4], Tensor)> {
    let [a, b, bias, add] = problem.shapes().map(|shape| Tensor::zeros(device, problem.stored_type(), shape));
    Ok(([a?, b?, bias?, add?], Tensor::zeros(device, problem.dtype.output_type(), problem.output_shape())?))
}

pub(super) fn measure(device: &Device, case: &Case) -> Outcome<Latency> {
    let caches =
        tempfile::tempdir().map_err(|error| Failure::Failed(format!("cannot make a cache: {error}")))?;
    let first_call = || -> Outcome<f64> {
        let mut arguments =
            vec!["--first-call".to_owned(), case.problem.to_line(), format!("--device={device}")];
        let options = case.options.named().into_iter().filter(|&(_, is_on)| is_on);
        arguments.extend(options.map(|(name, _)| format!("--{}", name.replace('_', "-"))));
        let output = super::child(&arguments).and_then(|mut command| {
            let variables = [
                "WARPLOOM_CACHE_DIR",
                "CUDA_CACHE_PATH",
                "__GL_SHADER_DISK_CACHE_PATH",
                "MESA_SHADER_CACHE_DIR",
            ];
            command.envs(variables.map(|name| (name, caches.path()))).output()
        });
        let output = output.map_err(|error| Failure::Failed(format!("cannot start a process: {error}")))?;
        let [answer, complaint] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        answer
            .trim()
            .parse()
            .map_err(|_| Failure::Failed(format!("the first call failed: {}", complaint.trim())))
    };
    let (cold, warm) = (first_call()?, first_call()?);
    let [prepared, prepared_moved] = prepared_calls(device, case)?;
    let swept_kernels = device.target().map(|target| sweep(&target, case)).transpose()?;
    Ok(Latency { problem: case.problem, cold, warm, prepared, prepared_moved, swept_kernels })
}

/// The child's side: prints the seconds that a process's first call takes to return, with the device open.
pub(super) fn first_call(device: &Device, line: &str, options: CallOptions, out: &mut dyn Write) -> Outcome {
    let problem = suite::Problem::from_line(line).map_err(Failure::Usage)?;
    let (inputs, mut output) = tensors(device, &problem)?;
    device.synchronize()?;
    let start = Instant::now();
    options.applied(problem.product(inputs.each_ref().map(Tensor::view))?).run_into(&mut output)?;
    let seconds = start.elapsed().as_secs_f64();
    device.synchronize()?;
    Ok(writeln!(out, "{seconds}")?)
}

fn prepared_calls(device: &Device, case: &Case) -> Result<[f64; 2]> {
    let problem = &case.problem;
    let ((first, first_output), (second, second_output)) =
        (tensors(device, problem)?, tensors(device, problem)?);
    let mut outputs = [first_output, second_output];
    let prepared =
        case.configure(problem.product(first.each_ref().map(Tensor::view))?, &Plan::default()).prepare()?;
    let [first, second] =
        [&first, &second].map(|inputs| problem.arguments(inputs.each_ref().map(Tensor::view)));
    let arguments = [first?, second?];
    let mut time = |sets: usize| {
        let burst = |_| {
            let start = Instant::now();
            for set in (0..sets).cycle().take(BURST) {
                let (a, b, operands) = &arguments[set];
                prepared.launch(a, b, operands, &mut outputs[set])?;
            }
            let seconds = start.elapsed().as_secs_f64() / BURST as f64;
            device.synchronize().map(|()| seconds)
        };
        (0..BURSTS).map(burst).collect::<Result<Vec<_>>>().map(|bursts| median(&bursts))
    };
    Ok([time(1)?, time(2)?])
}

/// The distinct kernels that the problem needs with any number of rows.
fn sweep(target: &Target, case: &Case) -> Result<usize> {
    let product = |m| Problem { m, ..case.problem }.planned().map(|it| case.configure(it, &Plan::default()));
    // Beside the plan, a kernel knows of M only whether it is 1 and how it aligns the rows of a transposed A.
    let kind = |m: usize| {
        let plan = product(m)?.best_plan(target)?;
        Ok(((plan, m == 1, m.trailing_zeros().min(8)), m))
    };
    let kinds: HashMap<_, _> = (1..=MOST_ROWS).into_par_iter().map(kind).collect::<Result<_>>()?;
    let kernels: Vec<_> =
        kinds.into_par_iter().map(|(_, m)| product(m)?.emit(target)).collect::<Result<_>>()?;
    Ok(kernels.iter().flatten().map(|kernel| &kernel.code).collect::<HashSet<_>>().len())
}

impl Latency {
    pub(super) fn json(&self) -> Value {
        json!({
            "problem": self.problem.to_string(),
            "first_call_cold_seconds": self.cold,
            "first_call_warm_seconds": self.warm,
            "prepared_call_seconds": self.prepared,
            "prepared_call_new_addresses_seconds": self.prepared_moved,
            "kernels_over_sweep": self.swept_kernels,
        })
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cold, warm) = (1e3 * self.cold, 1e3 * self.warm);
        let (same, moved) = (1e6 * self.prepared, 1e6 * self.prepared_moved);
        write!(
            f,
            "{}: first call {cold:.1} ms with cold caches, {warm:.1} ms with warm ones; ",
            self.problem
        )?;
        write!(f, "prepared call {same:.2} µs, {moved:.2} µs on new addresses")?;
        self.swept_kernels.map_or(Ok(()), |count| write!(f, "; {count} kernels for M from 1 to {MOST_ROWS}"))
    }
}
