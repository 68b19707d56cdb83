//! `warploom check`, which runs a product's kernels in the simulator.

use std::io::Write;
use std::panic::Location;

use clap::Args;
use serde_json::{Value, json};
use warploom::kernel::{Event, Finding, SyncPoint, Traffic};
use warploom::{Accuracy, Device, Simulation};

use crate::failure::{Failure, Outcome};
use crate::flags::ProblemFlags;

#[derive(Args)]
pub(crate) struct Check {
    /// First removes the kernels' Nth barrier, wait or fence, counting from 0, to show what it protects
    #[arg(long, value_name = "N")]
    drop_sync: Option<usize>,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    problem: ProblemFlags,
}

/// All that the command reports.
struct Verdict {
    simulation: Simulation,
    sync_points: Vec<SyncPoint>,
    dropped: Option<usize>,
    /// How the values compare, unless the kernels were stopped.
    values: Option<warploom::Result<Accuracy>>,
}

impl Check {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let (target, mut product) = (&self.problem.target()?, self.problem.open()?);
        let planned = product.planned()?;
        planned.fits_simulator()?;
        let sync_points = planned.sync_points(target)?;
        if let Some(index) = self.drop_sync.filter(|&index| index >= sync_points.len()) {
            let count = sync_points.len();
            return Err(Failure::Usage(format!(
                "--drop-sync {index}: the kernels have {count} barriers, waits and fences, counted from 0"
            )));
        }

        let matmul = product.load(&Device::cpu(), 0)?;
        let simulation = match self.drop_sync {
            Some(index) => matmul.simulate_without_sync(target, index)?,
            None => matmul.simulate(target)?,
        };
        let values = simulation.report.is_complete.then(|| matmul.check_all(&simulation.outputs));
        let verdict = Verdict { simulation, sync_points, dropped: self.drop_sync, values };
        let printed = if self.json { writeln!(out, "{:#}", verdict.json()) } else { verdict.print(out) };
        // A reader that goes away early must not turn a finding into a success.
        verdict.outcome().and(printed.map_err(Failure::from))
    }
}

impl Verdict {
    fn outcome(&self) -> Outcome {
        match (self.simulation.report.findings.len(), &self.values) {
            (0, Some(Err(_))) => Err(Failure::Failed("the values are wrong".into())),
            (0, _) => Ok(()),
            (1, _) => Err(Failure::Failed("the checker has 1 finding".into())),
            (count, _) => Err(Failure::Failed(format!("the checker has {count} findings"))),
        }
    }

    fn print(&self, out: &mut dyn Write) -> std::io::Result<()> {
        let Simulation { plan, report, .. } = &self.simulation;
        writeln!(out, "plan      {plan}")?;
        let count = self.sync_points.len();
        match self.dropped {
            Some(index) => writeln!(out, "dropped   number {index} of {count}: {}", self.sync_points[index])?,
            None => writeln!(out, "syncs     {count} barriers, waits and fences")?,
        }
        match &self.values {
            Some(Ok(Accuracy { checked, max_error, .. })) => {
                writeln!(out, "values    right in {checked} elements: largest error {max_error:.1e}")?;
            }
            Some(Err(error)) => writeln!(out, "values    wrong: {error}")?,
            None => writeln!(out, "values    not compared: a finding stopped the run")?,
        }
        writeln!(out, "conflicts {} extra passes over the banks of shared memory", report.bank_conflicts())?;
        writeln!(out, "findings  {}", report.findings.len())?;
        report.findings.iter().try_for_each(|finding| writeln!(out, "\n{finding}"))?;
        if report.findings.is_empty() {
            print_traffic(&report.traffic, out)?;
        }
        Ok(())
    }

    fn json(&self) -> Value {
        let Simulation { plan, report, .. } = &self.simulation;
        let values = self.values.as_ref().map(|values| match values {
            Ok(accuracy) => {
                json!({"are_right": true, "checked": accuracy.checked, "max_error": accuracy.max_error})
            }
            Err(error) => json!({"are_right": false, "message": error.to_string()}),
        });
        let point = |point: &SyncPoint| json!({"operation": point.operation, "source": source(point.at)});
        json!({
            "version": 1,
            "plan": plan.to_string(),
            "passed": self.outcome().is_ok(),
            "sync_points": self.sync_points.iter().map(point).collect::<Value>(),
            "dropped": self.dropped,
            "values": values,
            "bank_conflicts": report.bank_conflicts(),
            "findings": report.findings.iter().map(finding_json).collect::<Value>(),
            "traffic": report.traffic.iter().map(traffic_json).collect::<Value>(),
        })
    }
}

fn source(at: &Location) -> String {
    format!("{}:{}", at.file(), at.line())
}

fn print_traffic(traffic: &[Traffic], out: &mut dyn Write) -> std::io::Result<()> {
    writeln!(out, "\nshared bytes  conflicts  global bytes  sectors a request  operation")?;
    for line in traffic {
        let Traffic { shared_bytes, bank_conflicts, global_bytes, operation, .. } = line;
        let sectors = match line.global_requests {
            0 => String::new(),
            requests => format!("{:.1}", line.sectors as f64 / requests as f64),
        };
        let at = source(line.at);
        writeln!(
            out,
            "{shared_bytes:12}  {bank_conflicts:9}  {global_bytes:12}  {sectors:>17}  {operation} at {at}"
        )?;
    }
    Ok(())
}

fn finding_json(finding: &Finding) -> Value {
    let event = |event: &Event| {
        json!({
            "block": event.block,
            "thread": event.thread,
            "role": event.role,
            "operation": event.operation,
            "buffer": event.buffer,
            "element": event.buffer.as_ref().map(|_| event.element),
            "byte": event.buffer.as_ref().map(|_| event.byte),
            "source": source(event.at),
        })
    };
    json!({
        "fault": finding.fault.to_string(),
        "kernel": finding.kernel,
        "message": finding.message,
        "events": finding.events.iter().map(event).collect::<Value>(),
    })
}

fn traffic_json(line: &Traffic) -> Value {
    json!({
        "source": source(line.at),
        "operation": line.operation,
        "shared_requests": line.shared_requests,
        "shared_bytes": line.shared_bytes,
        "bank_conflicts": line.bank_conflicts,
        "global_requests": line.global_requests,
        "global_bytes": line.global_bytes,
        "sectors": line.sectors,
    })
}
