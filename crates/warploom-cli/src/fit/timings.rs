//! Measured times of plans, from the log of `warploom bench` or from the compact file that the project keeps.
//!
//! ```text
//! warploom timings, version 1
//! = ,1,4096,4096,4096,bf16,nt,,
//! 181.9 atom=wgmma,blocks=1,..,split=2,reduce=global
//! 175.2 split=1,reduce=
//! ```
//!
//! A line that starts with `=` begins a race, and gives its problem as a line of a suite. Any other has a plan's
//! microseconds and the choices in which it differs from the plan above. An empty value drops that key.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Deserialize;
use warploom_core::random::Random;

use crate::suite::{self, Problem};

pub(crate) const HEADING: &str = "warploom timings, version 1\n";

/// Plans that were timed against each other on one problem.
#[derive(Debug, PartialEq)]
pub(super) struct Race {
    pub problem: Problem,
    /// Each plan's text, with its seconds.
    pub times: Vec<(String, f64)>,
}

impl Race {
    /// Whether the race is kept from the fit, to judge it. One problem in four is, whatever else was timed.
    pub(super) fn is_held_out(&self) -> bool {
        let hash = |hash: u64, byte: u8| Random::new(hash ^ u64::from(byte)).bits();
        self.problem.to_line().bytes().fold(0, hash).is_multiple_of(4)
    }
}

/// What a line of a log says of a problem, a plan and its time.
#[derive(Deserialize)]
struct Logged {
    group: String,
    batch: u64,
    m: u64,
    n: u64,
    k: u64,
    dtype: String,
    weight: Option<String>,
    layout: String,
    epilogue: String,
    plan: Option<String>,
    seconds: Option<f64>,
}

/// The races in `text`, which is a log or a file of timings. An error names its line.
pub(super) fn parse(text: &str) -> Result<Vec<Race>, String> {
    let (mut races, mut choices) = (Vec::new(), BTreeMap::new());
    let is_log = text.lines().next() != HEADING.lines().next();
    for (line, number) in text.lines().zip(1..).skip((!is_log).into()).filter(|(line, _)| !line.is_empty()) {
        let added =
            if is_log { add_logged(&mut races, line) } else { add_kept(&mut races, &mut choices, line) };
        added.map_err(|why| format!("line {number}: {why}"))?;
    }
    races.retain(|race| race.times.len() > 1);
    Ok(races)
}

fn add_logged(races: &mut Vec<Race>, line: &str) -> Result<(), String> {
    let Logged { group, batch, m, n, k, dtype, weight, layout, epilogue, plan, seconds } =
        serde_json::from_str(line)
            .map_err(|_| format!("it is neither from bench --log nor {:?}", HEADING.trim()))?;
    let (group, weight) = (suite::kind_of(&group).map_or("", |(name, _)| name), weight.unwrap_or_default());
    let problem =
        Problem::from_line(&format!("{group},{batch},{m},{n},{k},{dtype},{layout},{epilogue},{weight}"))?;
    if races.last().is_none_or(|race| race.problem != problem) {
        races.push(Race { problem, times: Vec::new() });
    }
    plan.zip(seconds).map_or(Ok(()), |(plan, seconds)| add_time(races, plan, seconds))
}

/// Adds a `line` of a file of timings. `choices` are those of the plan above it.
fn add_kept<'a>(
    races: &mut Vec<Race>,
    choices: &mut BTreeMap<&'a str, &'a str>,
    line: &'a str,
) -> Result<(), String> {
    let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
    if first == "=" {
        races.push(Race { problem: Problem::from_line(rest)?, times: Vec::new() });
        return Ok(());
    }
    choices.extend(choices_of(rest));
    choices.retain(|_, value| !value.is_empty());
    let microseconds: f64 = first.parse().map_err(|_| format!("{first:.40?} is no time"))?;
    add_time(races, joined(choices.iter()), microseconds / 1e6)
}

fn add_time(races: &mut [Race], plan: String, seconds: f64) -> Result<(), String> {
    let race = races.last_mut().ok_or("a time comes before any problem")?;
    race.times.push((plan, seconds));
    if seconds.is_finite() && seconds > 0.0 { Ok(()) } else { Err(format!("{seconds} seconds is no time")) }
}

fn choices_of(plan: &str) -> BTreeMap<&str, &str> {
    plan.split(',').filter_map(|choice| choice.split_once('=')).collect()
}

fn joined<'a>(choices: impl Iterator<Item = (&'a &'a str, &'a &'a str)>) -> String {
    choices.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// The file of timings that holds `races`, with four digits of each time.
pub(super) fn text(races: &[Race]) -> String {
    let (mut text, mut above) = (HEADING.to_owned(), BTreeMap::new());
    for race in races {
        _ = writeln!(text, "= {}", race.problem.to_line());
        // In this order, neighbours differ in few choices.
        let mut times: Vec<_> =
            race.times.iter().map(|(plan, seconds)| (choices_of(plan), seconds * 1e6)).collect();
        times.sort_by_key(|(choices, _)| {
            ["atom", "loader", "swap", "tile"].map(|key| choices.get(key).copied())
        });
        for (choices, microseconds) in times {
            let changed = choices.iter().filter(|&(key, value)| above.get(key) != Some(value));
            let dropped = above.keys().filter(|key| !choices.contains_key(*key)).map(|key| (key, &""));
            let decimals = (3.0 - microseconds.log10().floor()) as usize;
            _ = writeln!(text, "{microseconds:.decimals$} {}", joined(changed.chain(dropped)));
            above = choices;
        }
    }
    text
}
