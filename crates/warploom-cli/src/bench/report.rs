//! What a run found, as lines of text and as JSON.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use warploom::{Error, ErrorKind, Plan, Result};

use super::lineup::{Case, Contender, Origin};
use crate::suite::Problem;

/// One contender's outcome.
pub(super) struct Measurement {
    pub group: String,
    pub problem: Problem,
    pub origin: Origin,
    plan: String,
    is_tuned: bool,
    estimate: Option<Duration>,
    pub figures: Result<Figures>,
}

/// Times are those of one product. Ratios are the peer's time over ours.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Figures {
    /// The plan that the library ran. It differs from the planner's choice if one was tuned.
    pub plan: Option<String>,
    pub seconds: f64,
    pub peer_seconds: Option<f64>,
    /// The quartiles over the rounds.
    pub ratio: Option<[f64; 3]>,
    pub sustained_ratio: Option<f64>,
    /// The least time that the hardware allows.
    pub bound: Option<f64>,
    /// What the peer ran, or why it did not.
    pub peer: Option<String>,
}

impl Measurement {
    pub(super) fn new(case: &Case, contender: &Contender, figures: Result<Figures>) -> Self {
        let chosen = contender.plan().to_string();
        let tuned = figures.iter().find_map(|figures| figures.plan.clone()).filter(|plan| *plan != chosen);
        let estimate = contender.planned.iter().flatten().map(|(_, estimate)| *estimate).next();
        Self {
            group: case.group.clone(),
            problem: case.problem,
            origin: contender.origin.clone(),
            is_tuned: tuned.is_some(),
            estimate: estimate.filter(|_| tuned.is_none()),
            plan: tuned.unwrap_or(chosen),
            figures,
        }
    }

    /// Whether a product with this error computed the wrong result or failed, rather than being refused.
    pub(super) fn is_at_fault(error: &Error) -> bool {
        matches!(error.kind(), ErrorKind::Internal | ErrorKind::Device)
    }

    pub(super) fn is_fault(&self) -> bool {
        self.figures.as_ref().is_err_and(Self::is_at_fault)
    }

    pub(super) fn ratio(&self) -> Option<f64> {
        Some(self.figures.as_ref().ok()?.ratio?[1])
    }

    fn source(&self) -> String {
        match &self.origin {
            _ if self.is_tuned => "tuned".into(),
            Origin::Default => "default".into(),
            Origin::Asked(_) => "asked".into(),
            Origin::Candidate(place) => format!("#{place}"),
        }
    }

    pub(super) fn json(&self) -> Value {
        let Self { problem, .. } = self;
        let figures = self.figures.as_ref().ok();
        json!({
            "version": super::JSON_VERSION,
            "group": self.group,
            "batch": problem.batch,
            "m": problem.m,
            "n": problem.n,
            "k": problem.k,
            "dtype": problem.dtype.to_string(),
            "weight": problem.weight,
            "layout": problem.layout(),
            "epilogue": problem.epilogue(),
            "source": self.source(),
            "asked": if let Origin::Asked(plan) = &self.origin { Some(plan.to_string()) } else { None },
            "plan": Some(&self.plan).filter(|plan| !plan.is_empty()),
            "estimated_seconds": self.estimate.map(|estimate| estimate.as_secs_f64()),
            "seconds": figures.map(|figures| figures.seconds),
            "operations_per_second": figures.map(|figures| problem.operations() / figures.seconds),
            "fraction_of_bound": figures.and_then(|figures| Some(figures.bound? / figures.seconds)),
            "peer": figures.map(|figures| &figures.peer),
            "peer_seconds": figures.map(|figures| figures.peer_seconds),
            "ratio": self.ratio(),
            "ratio_quartiles": figures.map(|figures| figures.ratio),
            "sustained_ratio": figures.map(|figures| figures.sustained_ratio),
            "error": self.figures.as_ref().err().map(ToString::to_string),
        })
    }
}

/// The names of the columns that a measurement prints.
pub(super) fn heading() -> String {
    let (group, problem) = ("group", "problem");
    format!(
        "{group:<10} {problem:<32}        µs   peer µs  ratio sustained  Top/s bound  estimate source  plan"
    )
}

/// A number to `decimals` places, or a dash.
fn shown(number: Option<f64>, decimals: usize) -> String {
    number.map_or("-".into(), |number| format!("{number:.decimals$}"))
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, problem, plan, .. } = self;
        write!(f, "{group:<10} {problem:<32} ")?;
        let figures = match &self.figures {
            Ok(figures) => figures,
            Err(error) => {
                let verdict = if self.is_fault() { "FAILED" } else { "not run" };
                return f.write_str(format!("{verdict}: {error}  {plan}").trim_end());
            }
        };
        let micro = |seconds: Option<f64>| shown(seconds.map(|seconds| 1e6 * seconds), 2);
        let rate = problem.operations() / figures.seconds / 1e12;
        let line = format!(
            "{:>9} {:>9} {:>6} {:>9} {:>6} {:>5} {:>9} {:<7} {plan}",
            micro(Some(figures.seconds)),
            micro(figures.peer_seconds),
            shown(self.ratio(), 3),
            shown(figures.sustained_ratio, 3),
            shown(Some(rate), if rate < 1.0 { 3 } else { 1 }),
            shown(figures.bound.map(|bound| bound / figures.seconds), 2),
            micro(self.estimate.map(|estimate| estimate.as_secs_f64())),
            self.source(),
        );
        f.write_str(line.trim_end())?;
        match &figures.peer {
            Some(why) if figures.ratio.is_none() => write!(f, "  (no peer: {why})"),
            _ => Ok(()),
        }
    }
}

/// The ratios of one series of plans over one group's problems.
pub(super) struct Summary {
    group: String,
    series: String,
    problems: usize,
    compared: usize,
    mean: Option<f64>,
    sustained_mean: Option<f64>,
    worst: Option<(f64, Problem)>,
}

fn geometric_mean(ratios: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = ratios.fold((0.0, 0), |(sum, count), ratio| (sum + ratio.ln(), count + 1));
    (count > 0).then(|| (sum / f64::from(count)).exp())
}

/// For each group: the default plans, each plan that the command asks for, and the fastest of each problem's.
pub(super) fn summaries(measurements: &[Measurement], asked: &[Plan]) -> Vec<Summary> {
    let mut groups: Vec<&str> = Vec::new();
    for Measurement { group, .. } in measurements {
        if !groups.contains(&&**group) {
            groups.push(group);
        }
    }
    let mut summaries = Vec::new();
    for group in groups {
        let members: Vec<_> = measurements.iter().filter(|measurement| measurement.group == group).collect();
        let from =
            |origin: Origin| members.iter().copied().filter(|member| member.origin == origin).collect();
        let mut series: Vec<(String, Vec<_>)> = vec![("default".into(), from(Origin::Default))];
        series.extend(asked.iter().map(|plan| (plan.to_string(), from(Origin::Asked(plan.clone())))));
        series.retain(|(_, members)| !members.is_empty());
        let speed = |member: &Measurement| member.ratio().unwrap_or(0.0);
        let problems = members.chunk_by(|a, b| a.problem == b.problem);
        let fastest: Vec<_> = problems
            .filter_map(|rivals| rivals.iter().copied().max_by(|a, b| speed(a).total_cmp(&speed(b))))
            .collect();
        if series.len() != 1 || series[0].1.len() != members.len() {
            series.push(("fastest".into(), fastest));
        }
        summaries.extend(series.into_iter().map(|(series, members)| Summary::of(group, series, &members)));
    }
    summaries
}

/// The default plans that are slower than their peers, the worst first.
pub(super) fn losses(measurements: &[Measurement]) -> Vec<&Measurement> {
    let ratio = |it: &Measurement| it.ratio().unwrap_or(f64::INFINITY);
    let mut losses =
        Vec::from_iter(measurements.iter().filter(|it| it.origin == Origin::Default && ratio(it) < 1.0));
    losses.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
    losses
}

impl Summary {
    fn of(group: &str, series: String, members: &[&Measurement]) -> Self {
        let ratios = || members.iter().filter_map(|member| Some((member.ratio()?, member.problem)));
        Self {
            group: group.into(),
            series,
            problems: members.len(),
            compared: ratios().count(),
            mean: geometric_mean(ratios().map(|(ratio, _)| ratio)),
            sustained_mean: geometric_mean(
                members.iter().filter_map(|member| member.figures.as_ref().ok()?.sustained_ratio),
            ),
            worst: ratios().min_by(|a, b| a.0.total_cmp(&b.0)),
        }
    }

    pub(super) fn json(&self) -> Value {
        json!({
            "group": self.group,
            "plans": self.series,
            "problems": self.problems,
            "compared": self.compared,
            "geometric_mean": self.mean,
            "sustained_geometric_mean": self.sustained_mean,
            "worst": self.worst.map(|(ratio, _)| ratio),
            "worst_problem": self.worst.map(|(_, problem)| problem.to_string()),
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, series, problems, compared, .. } = self;
        write!(f, "{group:<10} {series}: {compared} of {problems} compared")?;
        if let (Some(mean), Some((worst, problem))) = (self.mean, self.worst) {
            let sustained =
                self.sustained_mean.map(|mean| format!(" ({mean:.3} sustained)")).unwrap_or_default();
            write!(f, ", geometric mean {mean:.3}{sustained}, worst {worst:.3} on {problem}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use warploom_core::error;

    use super::*;
    use crate::suite;

    pub(in crate::bench) fn measurement(
        group: &str,
        m: usize,
        origin: Origin,
        ratio: Option<f64>,
    ) -> Measurement {
        let figures = ratio.ok_or_else(|| error!(Unsupported, "no")).map(|ratio| Figures {
            plan: None,
            seconds: 1e-5,
            peer_seconds: Some(ratio * 1e-5),
            ratio: Some([ratio; 3]),
            sustained_ratio: None,
            bound: None,
            peer: None,
        });
        let problem = suite::parse(&format!("m,n,k,dtype\n{m},8,8,f16")).unwrap()[0].problem;
        Measurement {
            group: group.into(),
            problem,
            origin,
            plan: String::new(),
            is_tuned: false,
            estimate: None,
            figures,
        }
    }

    #[test]
    fn the_losses_of_default_plans_are_listed_worst_first() {
        let measurements = [
            measurement("mid", 1, Origin::Default, Some(0.9)),
            measurement("mid", 2, Origin::Candidate(2), Some(0.1)),
            measurement("mid", 3, Origin::Default, Some(1.0)),
            measurement("mid", 4, Origin::Default, None),
            measurement("int4", 5, Origin::Default, Some(0.5)),
        ];
        assert_eq!(Vec::from_iter(losses(&measurements).iter().map(|loss| loss.problem.m)), [5, 1]);
    }

    #[test]
    fn a_summary_counts_losses_and_what_did_not_run_and_keeps_candidates_out_of_the_default() {
        let measurements = [
            measurement("mid", 1, Origin::Default, Some(0.5)),
            measurement("mid", 1, Origin::Candidate(2), Some(2.0)),
            measurement("mid", 2, Origin::Default, Some(8.0)),
            measurement("mid", 3, Origin::Default, None),
            measurement("int4", 1, Origin::Default, None),
        ];
        let lines: Vec<_> = summaries(&measurements, &[]).iter().map(Summary::to_string).collect();
        let want = [
            "mid        default: 2 of 3 compared, geometric mean 2.000, worst 0.500 on 1x8x8 f16 nn",
            "mid        fastest: 2 of 3 compared, geometric mean 4.000, worst 2.000 on 1x8x8 f16 nn",
            "int4       default: 0 of 1 compared",
        ];
        assert_eq!(lines, want);
    }
}
