//! What a run found.

use std::collections::HashSet;
use std::fmt::{self, Display, Formatter};
use std::panic::Location;

use warploom_core::{Error, Result, error};

use super::Traffic;

/// What the checker saw of a run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The faults in the order in which they showed, one for each pair of source lines.
    pub findings: Vec<Finding>,
    /// What each line of source moved.
    pub traffic: Vec<Traffic>,
    /// Whether the kernels ran to their end, so that their output means something.
    pub is_complete: bool,
}

impl Report {
    /// The bank conflicts of all lines.
    pub fn bank_conflicts(&self) -> u64 {
        self.traffic.iter().map(|line| line.bank_conflicts).sum()
    }

    /// The first finding as an error, if there is one.
    pub fn into_result(self) -> Result<Self> {
        match self.findings.first() {
            Some(finding) => Err(error!(Device, "{}", finding.to_string().replace("\n    ", "; "))),
            None => Ok(self),
        }
    }
}

/// A kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// Two accesses to the same bytes, not both reads, that nothing orders.
    Race,
    /// Memory or an accumulator is used, or a block ends, while an asynchronous operation may still be at work on it.
    InFlight,
    /// Two operations are ordered, but lack the fence that their kinds need between them.
    MissingFence,
    /// An address map sends two elements to one place.
    Collision,
    /// Something is read before it is written.
    Uninitialised,
    /// An access lies outside its buffer, or writes an input.
    OutOfBounds,
    /// An address, a pitch or a coordinate is not aligned as the operation needs.
    Misaligned,
    /// Threads that must act together do not.
    Divergence,
    /// No warp can go on.
    Deadlock,
    /// An mbarrier gets more or fewer bytes or arrivals than it expects.
    TransactionCount,
    /// An operation gets an operand for which it has no meaning.
    Undefined,
    /// The kernel runs for too long, perhaps for ever.
    StepLimit,
}

impl Display for Fault {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Race => "race",
            Self::InFlight => "in flight",
            Self::MissingFence => "missing fence",
            Self::Collision => "collision",
            Self::Uninitialised => "uninitialised",
            Self::OutOfBounds => "out of bounds",
            Self::Misaligned => "misaligned",
            Self::Divergence => "divergence",
            Self::Deadlock => "deadlock",
            Self::TransactionCount => "transaction count",
            Self::Undefined => "undefined",
            Self::StepLimit => "step limit",
        })
    }
}

/// One fault in a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of fault.
    pub fault: Fault,
    /// The kernel's name.
    pub kernel: String,
    /// What is wrong, for people.
    pub message: String,
    /// The operations that are involved, in the order in which the simulator ran them.
    pub events: Vec<Event>,
}

impl Finding {
    pub(super) fn new(fault: Fault, kernel: &str, message: String, events: Vec<Event>) -> Self {
        Self { fault, kernel: kernel.into(), message, events }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}: {}", self.fault, self.kernel, self.message)?;
        self.events.iter().try_for_each(|event| write!(f, "\n    {event}"))
    }
}

/// One thread's part in a [`Finding`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The block's index in the grid.
    pub block: u32,
    /// The thread's index in its block.
    pub thread: u32,
    /// What the kernel calls the threads in that branch.
    pub role: Option<&'static str>,
    /// What the thread does, for people.
    pub operation: String,
    /// The buffer that it touches, if any. Shared buffers that overlap are all named, with `/` between them.
    pub buffer: Option<String>,
    /// The byte's distance from the start of the buffer, or of the first one named.
    pub byte: i64,
    /// That byte's offset in the operation's own elements: what one thread loads, or one number of a matrix.
    pub element: i64,
    /// The line of Rust that built the operation.
    pub at: &'static Location<'static>,
}

impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: block {}, thread {}", self.at.file(), self.at.line(), self.block, self.thread)?;
        self.role.iter().try_for_each(|role| write!(f, " ({role})"))?;
        write!(f, ": {}", self.operation)?;
        self.buffer
            .iter()
            .try_for_each(|buffer| write!(f, " at {buffer}[{}], byte {}", self.element, self.byte))
    }
}

/// Proof that the [`Log`] says why the run ends.
pub(super) struct Stopped(());

/// The result of a part of a run.
pub(super) type Outcome<T = ()> = Result<T, Stopped>;

/// A report in the making.
pub(super) struct Log {
    findings: Vec<Finding>,
    pub traffic: Vec<Traffic>,
    seen: HashSet<(Fault, [&'static Location<'static>; 2])>,
    stops_early: bool,
    has_stopped: bool,
    /// What kept the simulator from going on, through no fault of the kernel.
    failure: Option<Error>,
}

impl Log {
    pub(super) fn new(stops_early: bool) -> Self {
        Self {
            findings: Vec::new(),
            traffic: Vec::new(),
            seen: HashSet::new(),
            stops_early,
            has_stopped: false,
            failure: None,
        }
    }

    /// Whether that fault between those lines has not come up before.
    pub(super) fn is_new(&mut self, fault: Fault, mut lines: [&'static Location<'static>; 2]) -> bool {
        lines.sort();
        self.seen.insert((fault, lines))
    }

    /// Adds a finding that the kernel can run on from.
    pub(super) fn add(&mut self, finding: Finding) -> Outcome {
        if self.stops_early {
            return Err(self.stop(finding));
        }
        self.findings.push(finding);
        Ok(())
    }

    pub(super) fn stop(&mut self, finding: Finding) -> Stopped {
        self.findings.push(finding);
        self.has_stopped = true;
        Stopped(())
    }

    /// Ends the run with an error in place of a report.
    pub(super) fn give_up(&mut self, failure: Error) -> Stopped {
        (self.failure, self.has_stopped) = (Some(failure), true);
        Stopped(())
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// A read that merely ran before the write that it races with is reported as the race.
    pub(super) fn finish(mut self) -> Result<Report> {
        self.failure.map_or(Ok(()), Err)?;
        let races =
            self.findings.iter().filter(|finding| finding.fault == Fault::Race && finding.events.len() == 2);
        let early: HashSet<_> = races.map(|race| race.events[0].at).collect();
        self.findings
            .retain(|finding| finding.fault != Fault::Uninitialised || !early.contains(finding.events[0].at));
        Ok(Report { findings: self.findings, traffic: self.traffic, is_complete: !self.has_stopped })
    }
}
