//! The simulator, which runs the very [`Program`] that ships and checks it as it goes.
//!
//! Clusters run one after another, and their warps take turns. An asynchronous operation takes effect as soon as
//! it is issued. That one schedule stands for all, because every access is checked against the order that the
//! kernel's own synchronisation guarantees, not against the order in which things happened to run.
//!
//! | Modules | Their job |
//! |---|---|
//! | `code`, `grid`, `cluster`, `warp`, `execute` | Running a kernel, one step of one warp at a time |
//! | `transfer`, `copy`, `fragment`, `multiply` | The operations that move data |
//! | `barrier`, `mbarrier`, `warpgroup`, `signal` | The operations that synchronise threads |
//! | `access`, `place`, `memory`, `history`, `order` | Memory, and the check of every access to it |
//! | `describe`, `report`, `counters` | Findings and traffic |
//! | `headroom` | An error, not an abort, when the host's memory runs out |
//! | `mutate` | Programs that lack one barrier, wait or fence |

mod access;
mod barrier;
mod cluster;
mod code;
mod copy;
mod counters;
mod describe;
mod execute;
mod fragment;
mod grid;
mod headroom;
mod history;
mod mbarrier;
mod memory;
mod multiply;
mod mutate;
mod order;
mod place;
mod report;
mod signal;
mod transfer;
mod warp;
mod warpgroup;

use std::ops::Range;

use warploom_core::{ErrorKind, Result, ensure};

pub use counters::Traffic;
pub use memory::Memory;
pub use mutate::{SyncPoint, sync_points, without_sync};
pub use report::{Event, Fault, Finding, Report};

use crate::{Launch, Program, Target, ir};
use cluster::Cluster;
use counters::Counters;
use grid::Grid;
use memory::Region;
use report::Log;
use signal::Signals;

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
    /// Whether atoms that flush subnormal inputs do so, as on the device. Otherwise values are as on any other target.
    pub flushes_subnormals: bool,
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
            flushes_subnormals: false,
        }
    }
}

/// Runs a program on scratch memory of its own. What the kernels do wrong is in the report; an error means that
/// they could not be started, or that the host ran out of memory.
pub fn run(program: &Program, target: &Target, memory: &mut Memory, setup: &Setup) -> Result<Report> {
    let scratch = memory.allocate(program.scratch_bytes)?;
    let mut run = Run { target, memory, setup, scratch, log: Log::new(setup.stops_early) };
    let outcome = program.launches.iter().enumerate().try_for_each(|(index, launch)| {
        let is_last = index + 1 == program.launches.len();
        run.launch(launch, if is_last { setup.blocks.clone() } else { 0..u32::MAX })
    });
    let report = run.log.finish();
    memory.free(scratch);
    outcome.and(report)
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
        let blocks = blocks.start..blocks.end.min(launch.blocks);
        let threads = blocks.len() as u64 * u64::from(kernel.threads);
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
        let grid = Grid::new(launch, self.target, self.setup, self.scratch, &mut self.memory.headroom)?;
        if let Some(base) = grid.stray_map(self.memory) {
            let message = format!("a tensor map begins at {base:#x}, which lies in no allocation");
            self.log.stop(Finding::new(Fault::OutOfBounds, &kernel.name, message, Vec::new()));
            return Ok(());
        }
        let mut counters = self.setup.counts_traffic.then(|| Counters::new(&grid.code));
        let mut shared: Vec<_> =
            (0..launch.cluster).map(|_| Region::new(kernel.shared_bytes().into())).collect();
        self.memory.begin_launch();
        let first = blocks.start - blocks.start % launch.cluster;
        let mut signals = Signals::default();
        for block in (first..blocks.end).step_by(launch.cluster as usize) {
            let (log, counters) = (&mut self.log, counters.as_mut());
            let cluster = Cluster::new(&grid, block, self.memory, &mut shared, &mut signals, log, counters);
            if cluster.run().is_err() {
                break;
            }
        }
        self.log.traffic.extend(counters.into_iter().flat_map(Counters::by_line));
        Ok(())
    }
}
