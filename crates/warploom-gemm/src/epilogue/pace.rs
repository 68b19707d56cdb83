//! Spreading a ping-pong consumer's stores over the other consumer's multiplies.
//!
//! All SMs end their tiles at about the same time. If each then stores as fast as it can, the burst fills L2's queues,
//! and the loads of the next tile wait behind it.

use warploom_kernel::Value;

use crate::mma::MmaSpec;
use crate::plan::{Plan, Store};

/// The share of the other consumer's multiplies, at their peak rate, over which the stores are spread.
const SPREAD: f64 = 0.95;

/// The cycles from one of a tile's `subtiles` to the next, if `plan` paces its stores. A tile takes `k_steps` steps.
pub(super) fn interval(plan: &Plan, mma: &MmaSpec, k_steps: u32, subtiles: u32) -> Option<u32> {
    let atom = mma.atom().filter(|_| plan.pingpong && plan.store == Store::Tma)?;
    let cycles = plan.tile.map(f64::from).iter().product::<f64>() * f64::from(k_steps) / f64::from(atom.rate);
    // The clock wraps, so only a time that is less than 2^31 cycles away can be waited for.
    Some((SPREAD * cycles).min(1e9) as u32 / subtiles)
}

/// When each of a warp's subtiles of one tile is due.
#[derive(Clone, Copy)]
pub(super) struct Pace<'k> {
    first: Value<'k>,
    interval: Value<'k>,
}

impl<'k> Pace<'k> {
    /// Starts now, with `interval` cycles from one subtile to the next. The four warps of a warpgroup, of which this
    /// is number `warp`, take turns within each interval.
    pub(super) fn start(interval: Value<'k>, warp: Value<'k>) -> Self {
        Self { first: interval.builder().clock() + warp % 4 * (interval / 4), interval }
    }

    pub(super) fn wait_for(self, subtile: u32) {
        self.first.builder().sleep_until(self.first + self.interval * subtile);
    }
}
