//! Spreading a ping-pong consumer's epilogue over the other consumer's multiplies, which a burst would slow.
//!
//! All SMs end their tiles at about the same time. If each then stores as fast as it can, the burst fills L2's queues,
//! and the loads of the next tile wait behind it. Dense arithmetic delays `wgmma` too, by some 5% for a GELU.

use warploom_kernel::{Type, Value};

use crate::mma::MmaSpec;
use crate::plan::{Plan, Store};

/// The share of the other consumer's multiplies, at their peak rate, over which the stores are spread.
const SPREAD: f64 = 0.97;
/// The activations that a throttled thread evaluates at a time.
pub(super) const IN_FLIGHT: usize = 3;
/// The cycles that a throttled thread needs for each activation.
const THROTTLED_CYCLES: f64 = 48.0;
/// The cycles that a fetch from DRAM takes while all SMs stream their epilogues.
const FETCH_CYCLES: u32 = 2500;

#[derive(Clone, Copy, Debug)]
pub(super) struct PaceSpec {
    /// The cycles from one subtile's stores to the next's.
    interval: u32,
    /// Whether there is time to throttle the coarse activations.
    pub throttles: bool,
}

impl PaceSpec {
    /// The pace of `plan`, if it runs under ping-pong and stores by TMA. A tile takes `k_steps` steps of `mma`, and has
    /// `subtiles` subtiles, in each of which a thread has `cells` cells.
    pub(super) fn new(plan: &Plan, mma: &MmaSpec, k_steps: u32, [subtiles, cells]: [u32; 2]) -> Option<Self> {
        let terms = plan.tile.map(f64::from).iter().product::<f64>() * f64::from(k_steps);
        let cycles = mma.atom().map_or(0.0, |atom| terms / f64::from(atom.rate));
        (plan.pingpong && plan.store == Store::Tma).then(|| Self {
            // The clock wraps, so only a time that is less than 2^31 cycles away can be waited for.
            interval: (SPREAD * cycles).min(1e9) as u32 / subtiles,
            throttles: cycles >= THROTTLED_CYCLES * f64::from(subtiles * cells),
        })
    }

    /// Whether the interval between subtiles is shorter than a fetch from DRAM. At a slower pace, prefetching only
    /// delays the operands.
    pub(super) fn outruns_dram(self) -> bool {
        self.interval < FETCH_CYCLES
    }

    /// Starts a tile's stores in number `warp` of the warps. Those of the block's last tile delay nothing, and so do
    /// not wait if `is_last`.
    pub(super) fn start<'k>(self, warp: Value<'k>, is_last: Value<'k>) -> Pace<'k> {
        let k = warp.builder();
        let interval = (!is_last).select(k.argument(self.interval).named("store_interval"), 0);
        // The four warps of a warpgroup take turns within each interval.
        Pace { first: k.clock() + warp % 4 * (interval / 4), interval }
    }
}

/// When each of a warp's subtiles of one tile is due.
#[derive(Clone, Copy)]
pub(super) struct Pace<'k> {
    first: Value<'k>,
    interval: Value<'k>,
}

impl Pace<'_> {
    pub(super) fn wait_for(self, subtile: u32) {
        self.first.builder().sleep_until(self.first + self.interval * subtile);
    }
}

/// The f32 `value`, but not before `earlier` is known. `zero` is one that the compiler cannot see.
pub(super) fn after<'k>(value: Value<'k>, earlier: Value<'k>, zero: Value<'k>) -> Value<'k> {
    (value.bitcast(Type::U32) | earlier.bitcast(Type::U32) & zero).bitcast(Type::F32)
}
