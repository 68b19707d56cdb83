//! Signals, by which a cluster hands what it has written over to a later one.
//! Clusters run in order here, as a device starts them. A signal that is not yet raised when it is awaited is a
//! deadlock, since the block that would raise it may be waiting for this one's SM.

use super::access::{Accessor, MemoryOp};
use super::cluster::Cluster;
use super::history::Acquired;
use super::order::{self, Clock, Queue};
use super::place::Place;
use super::report::{Fault, Outcome};
use super::warp::{Site, Warp};
use crate::ir::{RAISED, ValueId};

/// A launch's signals that are raised, and those that the running cluster has awaited.
#[derive(Default)]
pub(super) struct Signals {
    raised: Vec<Raised>,
    pub acquired: Vec<Acquired>,
}

struct Raised {
    place: Place,
    site: Site,
    released: Clock,
}

impl Cluster<'_> {
    pub(super) fn signal(&mut self, warp: &Warp, address: ValueId) -> Outcome {
        for lane in warp.lanes.iter() {
            let (accessor, place) =
                (self.accessor(warp, lane, Queue::Own), Place::global(warp.get(address, lane)));
            self.access_aligned(&accessor, place, 8, MemoryOp::Write(RAISED.into()))?;
            let mut released = Clock::default();
            order::release([&mut self.threads[warp.thread(lane)]].into_iter(), &mut released);
            self.signals.raised.push(Raised { place, site: accessor.site, released });
        }
        Ok(())
    }

    pub(super) fn await_signal(&mut self, warp: &Warp, address: ValueId) -> Outcome {
        let place = Place::global(self.uniform(&[*warp], address, "the signal's address")?);
        let accessor @ Accessor { site, stamp, .. } = self.accessor(warp, 0, Queue::Own);
        let is_it = |raised: &Raised| raised.place == place && raised.site.first_block != self.first_block;
        let Some(index) = self.signals.raised.iter().position(is_it) else {
            return Err(self.fail(
                Fault::Deadlock,
                site.at(place),
                "no earlier cluster has raised this signal",
            ));
        };
        let Raised { site, released, .. } = self.signals.raised.swap_remove(index);
        self.signals.acquired.push(Acquired { first_block: site.first_block, released, at: stamp });
        self.warp_barrier(warp);
        self.access_aligned(&accessor, place, 8, MemoryOp::READ).map(drop)
    }

    /// Ends this cluster's part. After the last, a signal that is still raised would release a later kernel's wait.
    pub(super) fn end_signals(&mut self) -> Outcome {
        self.signals.acquired.clear();
        let is_last = self.first_block + self.grid.launch.cluster >= self.grid.launch.blocks;
        match self.signals.raised.first().filter(|_| is_last) {
            Some(&Raised { site, place, .. }) => self.report(
                Fault::Race,
                &[site.at(place)],
                "no warp awaits this signal, so it outlasts the kernel",
            ),
            None => Ok(()),
        }
    }
}
