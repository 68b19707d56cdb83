//! The simulator, which runs the very [`Program`] that ships and checks it as it goes.
//!
//! Clusters run one after another, and their warps take turns. An asynchronous operation takes effect as soon as
//! it is issued. That one schedule stands for all, because every access is checked against the order that the
//! kernel's own synchronisation guarantees, not against the order in which things happened to run.

mod access;
mod barrier;
mod cluster;
mod code;
mod copy;
mod counters;
mod describe;
mod history;
mod matrix;
mod memory;
mod mutate;
mod order;
mod report;
mod transaction;
mod warp;

use std::ops::Range;

use warploom_core::{ErrorKind, Result, ensure, error};

pub use counters::Traffic;
pub use memory::Memory;
pub use mutate::{SyncPoint, sync_points, without_sync};
pub use report::{Event, Fault, Finding, Report};

use crate::{Address, Argument, Buffer, Launch, Program, Target, ir};
use cluster::{Cluster, Grid};
use code::Code;
use memory::Region;
use report::Log;

/// What a run binds a program to, and how it goes about it.
#[derive(Clone, Debug)]
pub struct Setup<'a> {
    /// The address of each bound buffer.
    pub buffers: &'a [u64],
    /// The bits of each scalar.
    pub scalars: &'a [u64],
    /// What findings call the bound buffers, if not by their indices.
    pub names: &'a [&'a str],
    /// The only blocks of the last launch to run, with the rest of their clusters.
    pub blocks: Range<u32>,
    /// The most operations that the warps of one cluster may run.
    pub step_limit: u64,
    /// Whether to fill in [`Report::traffic`].
    pub counts_traffic: bool,
    /// Whether to stop at the first finding, even if the kernel could go on.
    pub stops_early: bool,
}

impl<'a> Setup<'a> {
    /// The usual [`Self::step_limit`].
    pub const STEP_LIMIT: u64 = 100_000_000;
    /// The most threads of one launch that are run.
    pub const THREAD_LIMIT: u64 = 1 << 25;

    /// Runs every block with those bindings.
    pub fn new(buffers: &'a [u64], scalars: &'a [u64]) -> Self {
        Self {
            buffers,
            scalars,
            names: &[],
            blocks: 0..u32::MAX,
            step_limit: Self::STEP_LIMIT,
            counts_traffic: false,
            stops_early: false,
        }
    }
}

/// Runs a program on scratch memory of its own. What the kernels do wrong is in the report; an error means that
/// they could not be started.
pub fn run(program: &Program, target: &Target, memory: &mut Memory, setup: &Setup) -> Result<Report> {
    let scratch = memory.allocate(program.scratch_bytes)?;
    let mut run = Run { target, memory, setup, scratch, log: Log::new(setup.stops_early) };
    let outcome = program.launches.iter().enumerate().try_for_each(|(index, launch)| {
        let is_last = index + 1 == program.launches.len();
        run.launch(launch, if is_last { setup.blocks.clone() } else { 0..u32::MAX })
    });
    let report = run.log.finish();
    memory.free(scratch);
    outcome.map(|()| report)
}

struct Run<'a> {
    target: &'a Target,
    memory: &'a mut Memory,
    setup: &'a Setup<'a>,
    scratch: u64,
    log: Log,
}

impl Run<'_> {
    fn launch(&mut self, launch: &Launch, blocks: Range<u32>) -> Result<()> {
        if self.log.has_stopped() {
            return Ok(());
        }
        let kernel = &*launch.kernel;
        ensure!(
            kernel.warp_size == self.target.hardware.warp_size,
            Unsupported,
            "{} was built for warps of {}, which {} lacks",
            kernel.name,
            kernel.warp_size,
            self.target.name
        );
        let threads =
            blocks.end.min(launch.blocks).saturating_sub(blocks.start) as u64 * u64::from(kernel.threads);
        ensure!(
            threads <= Setup::THREAD_LIMIT,
            Unsupported,
            "{threads} threads are too many to simulate. Use a grid of {} blocks or fewer.",
            Setup::THREAD_LIMIT / u64::from(kernel.threads)
        );
        match ir::verify(kernel, self.target) {
            // The builder has refused any other mistake, so a wait for multiplies has been dropped.
            Err(mistake) if mistake.kind() == ErrorKind::Invalid => {
                self.log.stop(Finding::new(Fault::InFlight, &kernel.name, mistake.to_string(), Vec::new()));
                return Ok(());
            }
            verdict => verdict?,
        }
        let code = Code::new(kernel);
        let bits = launch.arguments.iter().map(|argument| self.bits(argument)).collect::<Result<_>>()?;
        let grid = Grid::new(&code, launch, self.target, self.setup, bits, self.scratch);
        self.memory.begin_launch();
        let mut counters = self.setup.counts_traffic.then(|| counters::Counters::new(&code));
        let first = blocks.start - blocks.start % launch.cluster;
        let mut shared: Vec<_> =
            (0..launch.cluster).map(|_| Region::new(kernel.shared_bytes().into())).collect();
        let _stopped =
            (first..blocks.end.min(launch.blocks)).step_by(launch.cluster as usize).try_for_each(|block| {
                Cluster::new(&grid, block, self.memory, &mut shared, &mut self.log, &mut counters).run()
            });
        self.log.traffic.extend(counters.into_iter().flat_map(counters::Counters::by_line));
        Ok(())
    }

    /// An argument's bits; those of a tensor map are its base's address.
    fn bits(&self, argument: &Argument) -> Result<u64> {
        let bound = |what: &str, list: &[u64], index: usize| {
            let missing = || error!(Invalid, "the kernel uses {what} {index}, but {} are given", list.len());
            list.get(index).copied().ok_or_else(missing)
        };
        let address = |&Address { buffer, offset }| {
            let base = match buffer {
                Buffer::Bound(index) => bound("buffer", self.setup.buffers, index)?,
                Buffer::Scratch => self.scratch,
            };
            Ok(base.wrapping_add_signed(offset))
        };
        match argument {
            Argument::Bits(bits) => Ok(*bits),
            Argument::Scalar(index) => bound("scalar", self.setup.scalars, *index),
            Argument::Address(place) => address(place),
            Argument::TensorMap(map) => {
                let base: u64 = address(&map.base)?;
                ensure!(
                    base.is_multiple_of(16),
                    Invalid,
                    "a tensor map's base {base:#x} is not aligned to 16"
                );
                Ok(base)
            }
        }
    }
}
