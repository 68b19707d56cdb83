//! `warploom plans`, `explain` and `emit`, which need no device and read no data.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::Args;

use crate::failure::{Failure, Outcome, tell};
use crate::flags::ProblemFlags;
use crate::output;

#[derive(Args)]
pub(crate) struct Plans {
    /// Prints all the planner's candidates, and not only the best 50
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    problem: ProblemFlags,
}

impl Plans {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let candidates = self.problem.open()?.planned()?.plans(&self.problem.target()?)?;
        let shown = if self.all { candidates.len() } else { candidates.len().min(50) };
        let plans: Vec<_> = candidates[..shown].iter().map(|candidate| candidate.plan.to_string()).collect();
        let width = plans.iter().map(String::len).max().unwrap_or(0);
        for (plan, candidate) in plans.iter().zip(&candidates) {
            writeln!(out, "{plan:width$}  {:.1?}", candidate.estimate)?;
        }
        if shown < candidates.len() {
            tell(format_args!(
                "note: these are the best {shown} of {}; --all prints the rest",
                candidates.len()
            ));
        }
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct Explain {
    #[command(flatten)]
    problem: ProblemFlags,
}

impl Explain {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let explanation = self.problem.open()?.planned()?.explain(&self.problem.target()?)?;
        Ok(writeln!(out, "{}", explanation.trim_end())?)
    }
}

#[derive(Args)]
pub(crate) struct Emit {
    /// Writes Warploom's own IR instead
    #[arg(long)]
    ir: bool,
    /// Writes to a file. Of several kernels, the last gets this name, and the others FILE's with .1, .2, ...
    /// before its extension
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    problem: ProblemFlags,
}

impl Emit {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let kernels = self.problem.open()?.planned()?.emit(&self.problem.target()?)?;
        if kernels.is_empty() {
            return Err(Failure::Failed("the result is empty, so the product has no kernel".into()));
        }
        let codes: Vec<_> =
            kernels.iter().map(|kernel| if self.ir { kernel.ir.as_bytes() } else { &kernel.code }).collect();
        let Some(path) = &self.output else {
            let is_binary = str::from_utf8(codes[0]).is_err() || codes[0].contains(&0);
            if is_binary && (codes.len() > 1 || io::stdout().is_terminal()) {
                return Err(Failure::Usage("SPIR-V is binary; give -o FILE, or --ir for text".into()));
            }
            return Ok(codes.iter().try_for_each(|code| out.write_all(code))?);
        };
        let is_stream = path.exists() && !path.is_file();
        let name =
            |number| if number == kernels.len() || is_stream { path.clone() } else { numbered(path, number) };
        let files =
            (1..=kernels.len()).map(|number| output::kernel(&name(number))).collect::<Outcome<Vec<_>>>()?;
        for (number, ((kernel, code), file)) in (1..).zip(kernels.iter().zip(codes).zip(files)) {
            file.replace(&[code])?;
            if kernels.len() > 1 {
                tell(format_args!(
                    "note: kernel {number}, {}, is in {}",
                    kernel.name,
                    name(number).display()
                ));
            }
        }
        Ok(())
    }
}

/// `kernel.ptx` becomes `kernel.1.ptx`.
fn numbered(path: &Path, number: usize) -> PathBuf {
    path.with_extension(number.to_string()).with_added_extension(path.extension().unwrap_or_default())
}
