//! `warploom selftest`: the conformance suite on one device, and a report to paste into a bug report.

use std::env::consts::{ARCH, OS};
use std::io::Write;
use std::time::{Duration, Instant};

use clap::Args;
use warploom_conformance::Suite;

use crate::devices::{self, describe};
use crate::failure::{Failure, Outcome, tell};

/// One fault tends to fail many tests, and the first few say all that there is to say.
const FAILURES_SHOWN: usize = 20;

#[derive(Args)]
pub(crate) struct Selftest {
    /// auto, cpu, cuda[:N], vulkan[:N], hip[:N] or sim:TARGET
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
    /// Starts no test after this many seconds
    #[arg(long, value_name = "S", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The seed of the first random product
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u32,
}

impl Selftest {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let device = devices::open(&self.device)?;
        let (start, limit) = (Instant::now(), Duration::from_secs(self.seconds.into()));
        let within = |time| Suite { time_limit: Some(time), ..Suite::new(&device) };
        let (mut known, mut random) = (Tally::default(), Tally::default());

        tell(format_args!("testing {device} for about {} s", self.seconds));
        let share = limit * 2 / 3;
        within(share).pitfalls("", |outcome| known.add(&outcome));
        let cut = if start.elapsed() >= share { "; time ran out, and --seconds gives more" } else { "" };
        let rest = limit.saturating_sub(start.elapsed()).max(limit - share);
        within(rest).random(self.seed.into().., |outcome| random.add(&outcome));

        let mut report = vec![
            format!("warploom {} on {OS} {ARCH}", env!("CARGO_PKG_VERSION")),
            format!("device:          {device}; {}", describe(&device.info(), false)),
            format!("known faults:    {known}{cut}"),
            format!("random products: {random}, from seed {}", self.seed),
            format!("time:            {:.0} s", start.elapsed().as_secs_f64()),
        ];
        let count = known.failures.len() + random.failures.len();
        report.extend(known.failures.into_iter().chain(random.failures).take(FAILURES_SHOWN));
        report.extend((count == 0).then(|| "passed".into()));
        let printed = writeln!(out, "{}", report.join("\n"));
        match count {
            0 => Ok(printed?),
            _ => Err(Failure::Failed(format!(
                "{count} of the tests failed; please paste this into a bug report"
            ))),
        }
    }
}

#[derive(Default)]
struct Tally {
    ran: usize,
    failures: Vec<String>,
}

impl Tally {
    fn add(&mut self, outcome: &warploom_conformance::Outcome) {
        self.ran += 1;
        if outcome.failure.is_some() {
            // Said at once, since the next test may take the device and this process down.
            if self.failures.len() < FAILURES_SHOWN {
                tell(format_args!("failed: {}", outcome.name));
            }
            self.failures.push(outcome.to_string());
        }
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {} passed", self.ran - self.failures.len(), self.ran)
    }
}
