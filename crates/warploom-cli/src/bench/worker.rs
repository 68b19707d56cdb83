//! The process in which products are timed.
//!
//! A kernel that faults leaves its process unable to use the GPU, and one that hangs cannot be stopped from within.
//! So the command only plans and reports. When it loses its worker, it blames what was running and starts another.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warploom::{Device, Error, ErrorKind, Result};
use warploom_core::error;

use super::cuda::{self, Stream};
use super::lineup::{CallOptions, Case};
use super::measure::{Harness, Job, Pools};
use super::peer::Peer;
use super::report::{Figures, Measurement};
use crate::failure::{Failure, Outcome};
use crate::suite;

/// What holds for a whole run.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Settings {
    pub device: String,
    pub with_peer: bool,
    pub options: CallOptions,
    pub rounds: usize,
    pub sustained_rounds: usize,
}

/// A line from the worker.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// The device is open. It names the peer, or says why one that was looked for is absent.
    Ready(Option<Result<String, String>>),
    /// It starts on something that should take `seconds`, for the job's plan of that index or for all.
    Busy { plan: Option<usize>, seconds: f64 },
    /// The job is done. For each plan: its figures, or whether it was at fault and why it has none.
    Done(Vec<Result<Figures, (bool, String)>>),
    /// The device is of no more use.
    Lost(String),
}

/// The worker's side: opens the device, reads the jobs, and does them in order.
pub(super) fn serve(settings: &str, out: &mut dyn Write) -> Outcome {
    let mut say = |message: Message| {
        // Without a listener, the work is for nothing.
        if writeln!(out, "{}", serde_json::json!(message)).and_then(|()| out.flush()).is_err() {
            std::process::exit(1);
        }
    };
    let settings = serde_json::from_str(settings).map_err(|error| Failure::Usage(error.to_string()))?;
    if let Err(error) = work(&settings, &mut say) {
        say(Message::Lost(error.to_string()));
    }
    Ok(())
}

fn work(settings: &Settings, say: &mut dyn FnMut(Message)) -> Result<()> {
    let device = Device::open(&settings.device)?;
    let (own, model) = (cuda::index(&settings.device), device.info().model);
    // Under another interface, the peer runs on the same card.
    let same_card =
        || Device::list().iter().filter(|gpu| gpu.model == model).find_map(|gpu| cuda::index(&gpu.name));
    let stream = own.or_else(|| device.target().and_then(|_| same_card())).map(Stream::new).transpose()?;
    let peer = stream.as_ref().filter(|_| settings.with_peer).map(Peer::open);
    say(Message::Ready(peer.as_ref().map(|peer| peer.as_ref().map(Peer::name).map_err(Error::to_string))));

    let stream = stream.as_ref().filter(|_| own.is_some());
    let device = stream.map_or(&device, |stream| &stream.device);
    let harness = Harness { device, stream, peer: peer.and_then(Result::ok), settings };
    let (jobs, mut pools) = (read_jobs()?, Pools::default());
    for index in 0..jobs.len() {
        let outcomes = harness.measure(&mut pools, &jobs[index..], say)?;
        let sent = |error: Error| (Measurement::is_at_fault(&error), error.to_string());
        say(Message::Done(outcomes.into_iter().map(|outcome| outcome.map_err(sent)).collect()));
    }
    Ok(())
}

fn read_jobs() -> Result<Vec<Job>> {
    let garbled = |why: String| error!(Internal, "the worker cannot read its jobs: {why}");
    let jobs: Vec<(String, Vec<String>)> =
        serde_json::from_reader(io::stdin().lock()).map_err(|error| garbled(error.to_string()))?;
    let job = |(line, plans): (String, Vec<String>)| {
        let problem = suite::Problem::from_line(&line).map_err(garbled)?;
        Ok(Job { problem, plans: plans.iter().map(|plan| plan.parse()).collect::<Result<_>>()? })
    };
    jobs.into_iter().map(job).collect()
}

/// The command's side.
pub(super) struct Worker {
    settings: Settings,
    /// How much longer than expected anything may take.
    timeout: Option<Duration>,
    child: Child,
    messages: Receiver<Message>,
}

impl Worker {
    /// Starts one, which opens the device while the command plans and compiles.
    pub(super) fn start(settings: Settings, timeout: Option<Duration>) -> Result<Self> {
        let child = super::child(&["--worker", &serde_json::json!(settings).to_string()])
            .and_then(|mut command| command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn());
        let mut child = child.map_err(|error| error!(Io, "cannot start a process: {error}"))?;
        let (lines, (sender, messages)) = (child.stdout.take().map(BufReader::new), mpsc::channel());
        thread::spawn(move || {
            let lines = lines.into_iter().flat_map(BufRead::lines).map_while(Result::ok);
            lines.flat_map(|line| serde_json::from_str(&line)).try_for_each(|message| sender.send(message))
        });
        Ok(Self { settings, timeout, child, messages })
    }

    /// Waits until it has opened the device, and says what it found of the peer.
    pub(super) fn peer(&self) -> Result<Option<Result<String, String>>> {
        match self.messages.recv() {
            Ok(Message::Ready(peer)) => Ok(peer),
            Ok(Message::Lost(why)) => Err(error!(Device, "{why}")),
            _ => Err(error!(Device, "the process that times products cannot open {}", self.settings.device)),
        }
    }

    /// Measures the first of the cases; later calls take the others in order. A contender that fails is reported as
    /// such. It is an error only if the device no longer opens.
    pub(super) fn measure(&mut self, cases: &mut [Case]) -> Result<Vec<Measurement>> {
        let mut outcomes = Vec::new();
        while cases[0].can_run() {
            self.send(cases);
            match self.outcomes() {
                Ok(done) => {
                    outcomes = done;
                    break;
                }
                Err((culprit, error)) => {
                    let running =
                        cases[0].contenders.iter_mut().filter(|contender| contender.planned.is_ok());
                    for (_, contender) in
                        running.enumerate().filter(|(at, _)| culprit.is_none_or(|it| it == *at))
                    {
                        (contender.fixed, contender.planned) = (contender.plan().clone(), Err(error.clone()));
                    }
                    self.stop();
                    *self = Self::start(self.settings.clone(), self.timeout)?;
                    self.peer()?;
                }
            }
        }
        let (case, mut outcomes) = (&cases[0], outcomes.into_iter());
        let measurements = case.contenders.iter().filter_map(|contender| {
            let figures = match &contender.planned {
                Ok(_) => outcomes.next()?,
                Err(error) => Err(error.clone()),
            };
            Some(Measurement::new(case, contender, figures))
        });
        Ok(measurements.collect())
    }

    /// Gives it its jobs, unless it has them. If it has died, waiting for their outcomes will show that.
    fn send(&mut self, cases: &[Case]) {
        let Some(requests) = self.child.stdin.take() else { return };
        let job = |case: &Case| {
            let running = case.contenders.iter().filter(|contender| contender.planned.is_ok());
            (case.problem.to_line(), running.map(|contender| contender.fixed.to_string()).collect::<Vec<_>>())
        };
        let jobs: Vec<_> = cases.iter().filter(|case| case.can_run()).map(job).collect();
        _ = serde_json::to_writer(io::BufWriter::new(requests), &jobs);
    }

    /// The outcomes of the next job; or why the worker is lost, with the plan that it was running if it was only one.
    fn outcomes(&self) -> Result<Vec<Result<Figures>>, (Option<usize>, Error)> {
        let (mut culprit, mut expected) = (None, Duration::ZERO);
        loop {
            let limit = self.timeout.map_or(Duration::MAX, |timeout| timeout + 2 * expected);
            let why = match self.messages.recv_timeout(limit) {
                Ok(Message::Ready(_)) => continue,
                Ok(Message::Busy { plan, seconds }) => {
                    (culprit, expected) = (plan, Duration::from_secs_f64(seconds));
                    continue;
                }
                Ok(Message::Done(outcomes)) => {
                    let received = |(is_at_fault, why): (bool, String)| {
                        Error::new(
                            if is_at_fault { ErrorKind::Internal } else { ErrorKind::Unsupported },
                            why,
                        )
                    };
                    return Ok(outcomes.into_iter().map(|outcome| outcome.map_err(received)).collect());
                }
                Ok(Message::Lost(why)) => why,
                Err(RecvTimeoutError::Timeout) => format!("it did not end in {limit:.1?}"),
                Err(RecvTimeoutError::Disconnected) => "it ended the process that ran it".into(),
            };
            return Err((culprit, error!(Device, "{why}")));
        }
    }

    fn stop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}
