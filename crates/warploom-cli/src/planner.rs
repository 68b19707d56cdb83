//! `warploom plans` and `explain`, which need no device and read no data.

use std::io::Write;

use clap::Args;

use crate::failure::{Outcome, tell};
use crate::flags::ProblemFlags;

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
