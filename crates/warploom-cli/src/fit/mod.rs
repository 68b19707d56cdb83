//! `warploom fit`: the planner's constants for one architecture, from timings of its plans.

mod solve;
#[cfg(test)]
mod tests;
mod timings;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use rayon::prelude::*;
use warploom_gemm::Constants;
use warploom_kernel::Target;

use self::solve::{Objective, Rivals};
pub(crate) use self::timings::HEADING as TIMINGS_HEADING;
use self::timings::Race;
use crate::failure::{Failure, Outcome, tell};
use crate::output;
use crate::suite::{Kind, Problem};

pub(crate) const TABLE_HEADING: &str =
    "// The model's constants, with a column for each architecture. `warploom fit` writes this file.\n";

/// A constant is idle if, without it, the loss is at most this many times as large.
const IDLE: f64 = 1.001;

#[derive(Args)]
pub(crate) struct Fit {
    /// Logs of `bench --candidates N --log`, or files that --keep wrote
    #[arg(value_name = "TIMINGS", required = true)]
    timings: Vec<PathBuf>,
    /// The kind of GPU on which they were taken
    #[arg(long, value_name = "T", value_parser = Target::named)]
    target: Target,
    /// Fits the target's constants, and writes the planner's whole table [default: only judges the present ones]
    #[arg(short, long, value_name = "table.rs")]
    output: Option<PathBuf>,
    /// Fits only the constants whose names contain one of these words, so that other kinds of plan stay as they are
    #[arg(long, value_name = "WORD", value_delimiter = ',', requires = "output")]
    only: Vec<String>,
    /// Writes all the timings as one compact file
    #[arg(long, value_name = "FILE")]
    keep: Option<PathBuf>,
}

impl Fit {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let table_file = self.output.as_deref().map(output::constants).transpose()?;
        let kept_file = self.keep.as_deref().map(output::timings).transpose()?;
        output::expect_distinct(table_file.iter().chain(&kept_file).map(|file| file.path()))?;
        let mut races = Vec::new();
        for path in &self.timings {
            let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
            let read = text.and_then(|text| timings::parse(&text));
            races.extend(read.map_err(|why| Failure::Failed(format!("{}: {why}", path.display())))?);
        }
        let [fitted, held_out] =
            [false, true].map(|is_held_out| Sample::new(&races, is_held_out, &self.target));
        let [fitted, held_out] = [fitted?, held_out?];
        kept_file.map_or(Ok(()), |file| file.replace(&[timings::text(&races).as_bytes()]))?;

        let mut values = present_values(&self.target);

        writeln!(out, "The present constants\n{}", report(&values, &fitted, &held_out))?;
        let Some(file) = table_file else { return Ok(()) };
        // Short turns hide energy, and a term whose constant is zero is one that the architecture does without.
        let is_free = |&index: &usize| {
            let name = Constants::TABLE[index].0;
            let is_asked = self.only.is_empty() || self.only.iter().any(|word| name.contains(word));
            is_asked && values[index] > 0.0 && !name.starts_with("energy")
        };
        let free: Vec<_> = (0..values.len()).filter(is_free).collect();
        let rounded = |value: f64| format!("{value:.2e}").parse().expect("a number's text parses");
        values = solve::fit(&values, &free, &fitted.races).into_iter().map(rounded).collect();
        file.replace(&[table(&self.target, &values).as_bytes()])?;
        writeln!(out, "The new constants\n{}", report(&values, &fitted, &held_out))?;
        Ok(writeln!(out, "These timings do without: {}", idle(&values, &free, &fitted.races).join(", "))?)
    }
}

fn present_values(target: &Target) -> Vec<f64> {
    Constants::TABLE.iter().map(|(_, values, _)| values[Constants::column(target)]).collect()
}

/// The races that are fitted, or those that are held out.
struct Sample {
    problems: Vec<Problem>,
    races: Vec<Rivals>,
}

impl Sample {
    /// Leaves out the plans that are no longer legal on `target`, and says how many those are.
    fn new(races: &[Race], is_held_out: bool, target: &Target) -> Outcome<Self> {
        let chosen: Vec<_> = races.iter().filter(|race| race.is_held_out() == is_held_out).collect();
        let rivals = |race: &&Race| {
            let problem = race.problem.planned().and_then(|product| product.problem()).ok()?;
            let timed = |(plan, seconds): &(String, f64)| {
                let estimator = warploom_gemm::estimator(&problem, target, &plan.parse().ok()?).ok()?;
                Some((estimator, *seconds))
            };
            let rivals: Vec<_> = race.times.iter().filter_map(timed).collect();
            (rivals.len() > 1).then_some((race.problem, Rivals(rivals)))
        };
        let (problems, races): (Vec<_>, Vec<_>) = chosen.par_iter().filter_map(rivals).unzip();
        let (sample, all) =
            (Self { problems, races }, chosen.iter().map(|race| race.times.len()).sum::<usize>());
        if sample.timings() < all {
            tell(format_args!(
                "note: {} timings are of plans that {} refuses",
                all - sample.timings(),
                target.name
            ));
        }
        if sample.races.is_empty() {
            let what = if is_held_out { "to hold out" } else { "to fit" };
            return Err(Failure::Failed(format!(
                "no problem is left {what}; time more, each with --candidates"
            )));
        }
        Ok(sample)
    }

    fn timings(&self) -> usize {
        self.races.iter().map(|race| race.0.len()).sum()
    }

    /// The regret of each race by the constants `values`, for each class of problem and under "all".
    fn regrets(&self, values: &[f64]) -> BTreeMap<String, Vec<f64>> {
        let (constants, mut classes) = (Constants::new(values.iter().copied()), BTreeMap::<_, Vec<_>>::new());
        for (problem, race) in self.problems.iter().zip(&self.races) {
            let class = match problem.kind {
                Kind::Plain if problem.weight.is_some() => "weights".into(),
                Kind::Plain => problem.dtype.to_string(),
                Kind::Scaled => "scaled".into(),
                Kind::Grouped => "grouped".into(),
            };
            for class in [class, "all".into()] {
                classes.entry(class).or_default().push(race.regret(&constants));
            }
        }
        classes
    }

    /// The median factor by which an estimate by the constants `values` is off, either way.
    fn median_error(&self, values: &[f64]) -> f64 {
        let constants = Constants::new(values.iter().copied());
        let mut errors: Vec<_> =
            self.races.iter().flat_map(|race| race.errors(&constants)).map(f64::abs).collect();
        errors.sort_by(f64::total_cmp);
        errors[errors.len() / 2].exp()
    }
}

/// The geometric mean of `regrets`, and the worst.
fn mean_and_worst(regrets: &[f64]) -> [f64; 2] {
    let mean = regrets.iter().map(|regret| regret.ln()).sum::<f64>() / regrets.len() as f64;
    [mean.exp(), regrets.iter().copied().fold(1.0, f64::max)]
}

/// A table of how well the constants `values` choose.
fn report(values: &[f64], fitted: &Sample, held_out: &Sample) -> String {
    let mut text = "class     fitted  regret  worst   held out  regret  worst\n".to_owned();
    let held = held_out.regrets(values);
    for (class, regrets) in fitted.regrets(values) {
        _ = write!(text, "{class:<8}");
        for (regrets, width) in [Some(&regrets), held.get(&class)].into_iter().flatten().zip([8, 11]) {
            let [mean, worst] = mean_and_worst(regrets);
            _ = write!(text, "{:width$}{mean:8.3}{worst:7.2}", regrets.len());
        }
        text.push('\n');
    }
    for (sample, name) in [(fitted, "fitted"), (held_out, "held out")] {
        let (timings, percent) = (sample.timings(), 100.0 * (sample.median_error(values) - 1.0));
        _ = writeln!(text, "Of {timings} timings {name}, the median estimate is off by {percent:.1}%");
    }
    text
}

/// The `free` constants that could be dropped, each with the value that stands for its absence.
fn idle(values: &[f64], free: &[usize], races: &[Rivals]) -> Vec<String> {
    let objective = Objective::near(values, races);
    let most = IDLE * objective.loss(values);
    let if_idle = |&index: &usize| {
        let is_idle = |absent: &f64| {
            objective.loss(&[&values[..index], &[*absent], &values[index + 1..]].concat()) <= most
        };
        let absent = [0.0, 1.0, f64::INFINITY].into_iter().find(is_idle)?;
        Some(format!("{}={absent}", Constants::TABLE[index].0))
    };
    free.par_iter().filter_map(if_idle).collect()
}

/// The source of the planner's table with `values` as the column of `target`, which is added if it has none.
fn table(target: &Target, values: &[f64]) -> String {
    let mut architectures = Constants::ARCHITECTURES.to_vec();
    if Constants::column(target) == 0 {
        architectures.push(&target.name);
    }
    let mut text = format!("{TABLE_HEADING}constants! {{\n    {architectures:?}\n");
    for (&(name, present, meaning), &value) in Constants::TABLE.iter().zip(values) {
        let cell = |(column, architecture): (usize, &&str)| {
            format!("{:>7?}", if *architecture == target.name { value } else { present[column] })
        };
        let cells: Vec<_> = architectures.iter().enumerate().map(cell).collect();
        _ = writeln!(text, "    {name:<23} [{}] \"{meaning}\"", cells.join(", "));
    }
    text + "}\n"
}
