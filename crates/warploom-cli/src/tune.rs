//! `warploom tune`: finding and storing the fastest plan for each product of a suite.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use warploom::Tuning;

use crate::devices;
use crate::failure::{Failure, Outcome, tell};
use crate::suite::{self, Row};

#[derive(Args)]
pub(crate) struct Tune {
    /// The problems, as for bench
    #[arg(value_name = "SUITE.csv")]
    suite: PathBuf,
    /// auto, cuda[:N], vulkan[:N], hip[:N] or sim:TARGET
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
    /// Tunes only these groups [default: as for bench]
    #[arg(long, value_name = "G", value_delimiter = ',')]
    group: Vec<String>,
    /// Times the planner's best N
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    candidates: u16,
    /// Tunes for calls which promise that no earlier kernel writes B
    #[arg(long)]
    constant_weight: bool,
}

impl Tune {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let rows = suite::read(&self.suite)?;
        let device = devices::open(&self.device)?;
        if device.is_cpu() {
            return Err(Failure::Failed(
                "the CPU has no plans to tune; `warploom devices` lists the GPUs".into(),
            ));
        }

        let rows = suite::select(rows, &self.group, &device)?;
        // The stored plans are the result, so tuning goes on if the report's reader goes away.
        let (mut failed, mut stored, mut printed) = (0, None, Ok(()));
        for (number, Row { problem, plan, .. }) in (1..).zip(&rows) {
            tell(format_args!("tuning {number} of {} on {device}: {problem}", rows.len()));
            let product =
                problem.planned().map(|it| it.plan(plan.clone()).constant_weight(self.constant_weight));
            match product.and_then(|product| product.tune(&device, self.candidates.into())) {
                Ok(tuning) => {
                    printed = printed.and_then(|()| writeln!(out, "{problem}  {}", summary(&tuning)));
                    for (plan, why) in &tuning.rejected {
                        tell(format_args!("warning: {plan} was rejected; please report it: {why}"));
                    }
                    stored = stored.filter(Result::is_err).or(Some(tuning.stored));
                }
                Err(why) => {
                    tell(format_args!("warning: {problem} is not tuned: {why}"));
                    failed += 1;
                }
            }
        }
        match stored {
            Some(Ok(path)) => {
                tell(format_args!("note: the plans are in {}", path.with_file_name("").display()))
            }
            Some(Err(why)) => return Err(why.into()),
            None => {}
        }
        if failed > 0 {
            return Err(Failure::Failed(format!("{failed} of {} products were not tuned", rows.len())));
        }
        Ok(printed?)
    }
}

fn summary(Tuning { plan, time, untuned_time, .. }: &Tuning) -> String {
    let before = untuned_time.map_or(String::new(), |before| format!(" (untuned {before:.1?})"));
    format!("{time:.1?}{before}  {plan}")
}
