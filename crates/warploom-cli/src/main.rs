//! The `warploom` command.

#![deny(unsafe_code)]

mod bench;
mod check;
mod devices;
mod emit;
mod epilogue;
mod failure;
mod fit;
mod flags;
mod matmul;
mod operand;
mod output;
mod planner;
mod print;
mod quantized;
mod selftest;
mod shape;
mod suite;
mod tune;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use failure::{Failure, Outcome};

/// Matrix products with their bias, activation and conversion fused in, on any GPU or on the CPU.
#[derive(Parser)]
#[command(name = "warploom", version)]
enum Command {
    /// Multiply two arrays: activation(alpha * A @ B + beta * add + bias)
    Matmul(matmul::Multiply),
    /// List the devices on this machine
    Devices(devices::Devices),
    /// List the legal plans for a product, best first
    Plans(planner::Plans),
    /// Show the chosen plan, its resources and its bound, and why it was chosen
    Explain(planner::Explain),
    /// Write a product's kernels as PTX, LLVM IR or SPIR-V
    Emit(emit::Emit),
    /// Time a suite of products, against cuBLASLt where there is one
    Bench(bench::Bench),
    /// Simulate a product's kernels: compare their values, find their races, and count bank conflicts
    Check(check::Check),
    /// Test a device for a minute, and print a report to paste into a bug report
    Selftest(selftest::Selftest),
    /// Find and store the fastest plan for each product of a suite
    Tune(tune::Tune),
    /// Judge the planner's model by a benchmark's timings, or fit its constants to them
    Fit(fit::Fit),
}

impl Command {
    /// Results go to `out`, so that a closed pipe is an error to return and not a panic.
    fn run(self, out: &mut dyn Write) -> Outcome {
        match self {
            Self::Matmul(command) => command.run(out),
            Self::Devices(command) => command.run(out),
            Self::Plans(command) => command.run(out),
            Self::Explain(command) => command.run(out),
            Self::Emit(command) => command.run(out),
            Self::Bench(command) => command.run(out),
            Self::Check(command) => command.run(out),
            Self::Selftest(command) => command.run(out),
            Self::Tune(command) => command.run(out),
            Self::Fit(command) => command.run(out),
        }?;
        Ok(out.flush()?)
    }
}

fn main() -> ExitCode {
    let command = Command::try_parse().map_err(Failure::Arguments);
    command
        .and_then(|command| command.run(&mut io::stdout()))
        .map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
