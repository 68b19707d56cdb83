//! `warploom bench`: Warploom against cuBLASLt, by the method in `docs/benchmark.md`.

#![allow(unsafe_code, reason = "the peer is a C library, and Warploom is lent a stream and scratch memory")]

mod compile;
mod cublaslt;
mod cuda;
mod elementwise;
mod extras;
mod latency;
mod lineup;
mod measure;
mod peer;
mod plot;
mod pool;
mod race;
mod report;
mod sample;
mod worker;

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;
use serde_json::{Value, json};
use warploom::files::Output;
use warploom::{Device, Plan};

use self::lineup::{CallOptions, Case, Requests};
use self::report::{Measurement, Summary};
use self::worker::{Settings, Worker};
use crate::devices;
use crate::failure::{Failure, Outcome, tell};
use crate::output;
use crate::suite::{self, Row};

/// The version of what `--json` and `--log` write.
const JSON_VERSION: u32 = 1;

fn count() -> RangedU64ValueParser<usize> {
    (1..=10_000).into()
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (1e-6..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds above 0 and up to a million")
}

fn picture(text: &str) -> Result<PathBuf, &'static str> {
    let is_svg = text.to_ascii_lowercase().ends_with(".svg");
    is_svg.then(|| text.into()).ok_or("the picture's name must end in .svg")
}

#[derive(Args)]
pub(crate) struct Bench {
    /// The problems, with the columns m,n,k,dtype and optionally group,batch,layout,epilogue,weight,plan
    #[arg(value_name = "SUITE.csv", required_unless_present_any = ["random", "random_any", "wide", "compile_for", "first_call", "worker"])]
    suite: Option<PathBuf>,
    /// auto, cpu, cuda[:N], vulkan[:N], hip[:N] or sim:TARGET
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
    /// Runs only these groups [default: the one named after the device, or else all that are named after none]
    #[arg(long, value_name = "G", value_delimiter = ',', requires = "suite")]
    group: Vec<String>,
    /// Adds N bf16 problems in any layout, whose sizes are multiples of 8, log-uniform up to 16384
    #[arg(long, value_name = "N", value_parser = count())]
    random: Option<usize>,
    /// Adds N bf16 problems in any layout, with any sizes, log-uniform up to 16384
    #[arg(long, value_name = "N", value_parser = count())]
    random_any: Option<usize>,
    /// Adds N problems of any type, layout, epilogue and weight format, with scales and in groups too
    #[arg(long, value_name = "N", value_parser = count())]
    wide: Option<usize>,
    /// Chooses the random problems
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Times this partial plan, or "default", on rows that have none. Repeat it to compare plans
    #[arg(long, value_name = "P")]
    plan: Vec<Plan>,
    /// Times the planner's best N under each plan, and not only its first choice
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count())]
    candidates: usize,
    /// Takes candidates that differ in many ways, as a fit of the planner needs, and not only the best
    #[arg(long, requires = "candidates")]
    varied: bool,
    /// The rounds in which each contender takes one turn
    #[arg(long, value_name = "N", default_value_t = 40, value_parser = count())]
    rounds: usize,
    /// Also times each contender at its own power draw, for 2.1 seconds in each of N rounds [default: 3]
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "3", value_parser = count())]
    sustained: Option<usize>,
    #[command(flatten)]
    options: CallOptions,
    /// Leaves cuBLASLt out
    #[arg(long)]
    no_peer: bool,
    /// Gives up on a product that takes SECONDS seconds longer than it should, and goes on with the rest
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Instead measures the host's costs, on the first problem of each group
    #[arg(long, conflicts_with_all = ["plan", "candidates", "rounds", "sustained", "plot", "log"])]
    latency: bool,
    /// Prints JSON at the end, and the table on standard error meanwhile
    #[arg(long)]
    json: bool,
    /// Appends each result as a line of JSON, as soon as it is known
    #[arg(long, value_name = "FILE.jsonl")]
    log: Option<PathBuf>,
    /// Draws the ratio to cuBLASLt for every problem
    #[arg(long, value_name = "FILE.svg", value_parser = picture)]
    plot: Option<PathBuf>,
    #[arg(long, hide = true)]
    compile_for: Option<usize>,
    #[arg(long, hide = true)]
    first_call: Option<String>,
    #[arg(long, hide = true)]
    worker: Option<String>,
}

/// This command again, for one of its hidden jobs.
fn child(arguments: &[impl AsRef<OsStr>]) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("bench").args(arguments);
    Ok(command)
}

fn progress(doing: &'static str, steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}").unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(steps as u64).with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}

impl Bench {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        if let Some(device) = self.compile_for {
            return compile::serve(device, out);
        }
        if let Some(settings) = &self.worker {
            return worker::serve(settings, out);
        }
        let suite = self.suite.as_deref().map(suite::read).transpose()?.unwrap_or_default();
        let device = devices::open(&self.device)?;
        if let Some(line) = &self.first_call {
            return latency::first_call(&device, line, self.options, out);
        }
        let rows = self.select(suite, &device)?;
        if self.latency { self.latencies(&device, rows, out) } else { self.speeds(&device, rows, out) }
    }

    fn cases(&self, rows: Vec<Row>, device: &Device) -> Vec<Case> {
        let Self { candidates, varied, options, .. } = *self;
        lineup::cases(rows, device, &Requests { plans: &self.plan, candidates, varied, options })
    }

    fn select(&self, rows: Vec<Row>, device: &Device) -> Outcome<Vec<Row>> {
        let mut rows = suite::select(rows, &self.group, device)?;
        rows.extend(suite::random("random", self.random.unwrap_or(0), 8, self.seed));
        rows.extend(suite::random("random-any", self.random_any.unwrap_or(0), 1, self.seed));
        rows.extend(suite::wide(self.wide.unwrap_or(0), self.seed));
        Ok(rows)
    }

    /// Shows a line of the table at once. A run that also writes a file goes on if the table's reader goes away.
    fn show(&self, out: &mut dyn Write, line: impl Display) -> Outcome {
        if self.json {
            tell(line);
            return Ok(());
        }
        match writeln!(out, "{line}").and_then(|()| out.flush()).map_err(Failure::from) {
            Err(Failure::ClosedPipe) if self.plot.is_some() || self.log.is_some() => Ok(()),
            shown => shown,
        }
    }

    fn finish(&self, out: &mut dyn Write, device: &Device, mut document: Value) -> Outcome {
        if self.json {
            document["version"] = JSON_VERSION.into();
            document["device"] = device.to_string().into();
            document["model"] = device.info().model.into();
            self.options.named().into_iter().for_each(|(name, is_on)| document[name] = is_on.into());
            writeln!(out, "{document:#}")?;
        }
        Ok(())
    }

    fn latencies(&self, device: &Device, rows: Vec<Row>, out: &mut dyn Write) -> Outcome {
        let mut found = Vec::new();
        for group in self.cases(rows, device).chunk_by(|a, b| a.group == b.group) {
            match group.iter().find(|case| case.can_run() && case.problem.is_plain()) {
                Some(case) => {
                    let latency = latency::measure(device, case)?;
                    self.show(out, &latency)?;
                    found.push(latency.json());
                }
                None => {
                    self.show(out, format_args!("no problem of the group {:?} can run", group[0].group))?
                }
            }
        }
        self.finish(out, device, json!({ "latencies": found }))
    }

    fn speeds(&self, device: &Device, rows: Vec<Row>, out: &mut dyn Write) -> Outcome {
        let picture = self.plot.as_deref().map(output::picture).transpose()?;
        let log = self.log.as_deref().map(output::log).transpose()?;
        output::expect_distinct(picture.iter().chain(&log).map(Output::path))?;
        let mut log = log.map(Output::lines).transpose()?;
        let settings = Settings {
            device: device.to_string(),
            with_peer: !self.no_peer,
            options: self.options,
            rounds: self.rounds,
            sustained_rounds: self.sustained.unwrap_or(0),
        };
        let mut worker = Worker::start(settings, self.timeout)?;
        let mut cases = self.cases(rows, device);
        if let (Some(index), Some(target)) = (cuda::index(&device.to_string()), device.target()) {
            let kernels = cases.par_iter().flat_map(|case| case.kernels(&target)).collect();
            compile::ahead(index, kernels, &progress("compiling", 0));
        }
        let absent = |why| tell(format_args!("note: there is no peer: {why}"));
        let peer_name = worker.peer()?.and_then(|peer| peer.map_err(absent).ok());
        let (model, peer) = (device.info().model, peer_name.as_deref().unwrap_or("no peer"));
        let title = format!("Warploom on {device} ({model}) against {peer}");
        self.show(out, format_args!("{title}\n{}", report::heading()))?;

        let (mut measurements, bar) = (Vec::new(), progress("timing", cases.len()));
        // What was measured before the device was lost for good is still reported.
        let ended = (0..cases.len()).try_for_each(|index| -> Outcome {
            for measurement in worker.measure(&mut cases[index..])? {
                log.iter_mut().try_for_each(|log| log.append(&measurement.json().to_string()))?;
                bar.suspend(|| self.show(out, &measurement))?;
                measurements.push(measurement);
            }
            bar.inc(1);
            Ok(())
        });
        drop((bar, worker));

        let summaries = report::summaries(&measurements, &self.plan);
        let losses = report::losses(&measurements);
        if !losses.is_empty() {
            self.show(out, "\nThe losses, worst first")?;
            losses.iter().try_for_each(|loss| self.show(out, loss))?;
        }
        if peer_name.is_some() {
            self.show(out, "")?;
            summaries.iter().try_for_each(|summary| self.show(out, summary))?;
        }
        let results: Vec<_> = measurements.iter().map(Measurement::json).collect();
        let groups: Vec<_> = summaries.iter().map(Summary::json).collect();
        let document =
            json!({"peer": peer_name, "rounds": self.rounds, "results": results, "groups": groups});
        let printed = self.finish(out, device, document);
        if let Some(picture) = picture {
            let svg = plot::svg(&title, &measurements)
                .map_err(|why| Failure::Failed(format!("cannot plot: {why}")))?;
            picture.replace(&[svg.as_bytes()])?;
        }
        match (measurements.iter().filter(|measurement| measurement.is_fault()).count(), ended) {
            (faults @ 1.., Ok(()) | Err(Failure::ClosedPipe)) => {
                Err(Failure::Failed(format!("{faults} of {} products failed", measurements.len())))
            }
            (_, ended) => ended.and(printed),
        }
    }
}
