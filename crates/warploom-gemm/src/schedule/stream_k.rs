//! Stream-K: the clusters that a last wave leaves idle take over some of its tiles' K.
//!
//! Each item of the last wave has an *owner*, which multiplies from the start of K and runs the epilogue. It lends the
//! end of its K to the *helpers*, which deal all lent steps out among themselves in equal stretches, and hand a partial
//! sum over for each item that they touch. Owners so stay in step with each other, and share their operands in L2 as
//! any wave does. Helpers are the grid's first clusters and wait for none, so no block waits for one that has no SM.

use warploom_core::Result;
use warploom_kernel::{Builder, Capability, Target, Value};

use super::Divisor;
use crate::math::gcd;
use crate::plan::{Loading, Plan};
use crate::problem::Gemm;

/// The most helpers for one item. Its owner reads their sums one after the other.
const MOST_HELPERS: u32 = 8;

/// What it costs to give a partial sum and to take one, as bytes that the K loop would load meanwhile: a fixed number,
/// and a number for each byte of the sum. On an H100, a sum of 128x256 takes 2.8 µs to give and 2 µs to take.
const HANDOVER: [[f32; 2]; 2] = [[48e3, 1.2], [48e3, 0.8]];
/// What the wait for the first signal costs beside that, in such bytes.
const SIGNALLING: f32 = 130e3;

/// Refuses a `plan` with stream-K that cannot have it for `gemm`.
pub(super) fn check(gemm: &Gemm, plan: &Plan, target: &Target) -> Result<()> {
    if !plan.streamk {
        return Ok(());
    }
    require!(target.has(Capability::Signals), "{} has no stream-K. Use streamk=no.", target.name);
    require!(
        plan.persistent && plan.loader == Loading::Tma && !plan.pingpong && plan.split == 1 && !plan.planes,
        "stream-K needs persistent=yes, loader=tma, pingpong=no, split=1 and planes=no"
    );
    require!(
        gemm.grouped_axis().is_none() && gemm.k_ends().is_none(),
        "only the device knows how groups fill their last wave. Use streamk=no."
    );
    require!(!gemm.batch_invariant, "stream-K cuts K by a tile's place, which depends on M. Use streamk=no.");
    Ok(())
}

/// How a last wave is shared. By default it is not.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shares {
    /// The wave's items, and the clusters that help with them.
    pub items: u32,
    pub helpers: u32,
    /// The steps that each item lends, and those of a helper's stretch.
    lent: u32,
    stretch: u32,
    /// The steps' worth of time by which the wave is shorter.
    pub saved: f32,
}

impl Shares {
    /// The shares that end the last wave of `items` items of `gemm` soonest under `plan`, on `clusters` clusters.
    pub(crate) fn new(gemm: &Gemm, plan: &Plan, items: u32, clusters: u32) -> Self {
        let ([m, n, k], items) = (plan.tile, items % clusters);
        if !plan.streamk || items == 0 {
            return Self::default();
        }
        let (sum, stage) = (m * n * gemm.compute.sum_type().bytes(), (m + n) * k * gemm.compute.bytes());
        let [give, take] = HANDOVER.map(|[fixed, each]| (fixed + each * sum as f32) / stage as f32);
        let steps = gemm.size[2].div_ceil(k.into()) as u32;
        // A `team` of helpers serves as many items as it must, in whole units of steps.
        let with_team = |team: u32| {
            let served = (items * team).div_ceil(clusters - items);
            let [team, served] = [team, served].map(|count| count / gcd(team, served));
            let [given, taken] = [team, served].map(|by| ((team + served - 2) / by + 1) as f32);
            let unit = ((steps as f32 - give * given) / (team + served) as f32) as u32;
            let (lent, stretch, helpers) = (team * unit, served * unit, (items * team).div_ceil(served));
            Self {
                items,
                helpers,
                lent,
                stretch,
                saved: lent as f32 - take * taken - SIGNALLING / stage as f32,
            }
        };
        let best = |best: Self, next: Self| if next.saved > best.saved { next } else { best };
        (1..=MOST_HELPERS).map(with_team).fold(Self::default(), best)
    }

    /// The partial sums that there is room for. Helper `h` hands that of the wave's item `i` over as number `h + i`.
    pub(crate) fn sums(&self) -> u32 {
        self.items + self.helpers
    }
}

/// The partial sums that a block hands over or takes, once the K loop of a unit of work has ended.
#[derive(Clone, Copy)]
pub(crate) struct Handover<'k> {
    /// Whether it gives one, and then its number.
    pub gives: Value<'k>,
    pub given: Value<'k>,
    /// If not, the half-open range of those that it takes, which is mostly empty.
    pub taken: [Value<'k>; 2],
}

/// A cluster's way through the items. It counts *turns* as it would count items, a wave apart, and each turn from the
/// last wave on stands for an item that it owns or helps with.
#[derive(Clone, Copy)]
pub(super) struct StreamK<'k> {
    cluster: Value<'k>,
    clusters: Divisor<'k>,
    /// The items before the last wave and in it, and the clusters that help.
    whole: Value<'k>,
    items: Value<'k>,
    helpers: Value<'k>,
    lent: Divisor<'k>,
    stretch: Divisor<'k>,
}

impl<'k> StreamK<'k> {
    /// The way of number `cluster` of `clusters` clusters through `items` items, of which some have those `shares`.
    pub(super) fn new(
        k: &'k Builder,
        shares: &Shares,
        items: u32,
        cluster: Value<'k>,
        clusters: u32,
    ) -> Self {
        Self {
            cluster,
            clusters: Divisor::new(k, "clusters", clusters),
            whole: k.argument(items - shares.items).named("whole_items"),
            items: k.argument(shares.items).named("shared_items"),
            helpers: k.argument(shares.helpers).named("helpers"),
            lent: Divisor::new(k, "lent_steps", shares.lent.max(1)),
            stretch: Divisor::new(k, "helper_steps", shares.stretch.max(1)),
        }
    }

    /// The turn before which this cluster's turns end.
    pub(super) fn end(&self) -> Value<'k> {
        let ([first, end], owns) = (self.given(), (self.cluster + self.items).ge(self.clusters.value));
        self.whole + (end - first + owns.to(first.ty())) * self.clusters.value
    }

    /// The half-open range of the partial sums that this cluster gives.
    pub(super) fn given(&self) -> [Value<'k>; 2] {
        let [start, end] = self.stretch();
        let [first, last] = [start, end - 1].map(|step| self.lent.divide(step).0 + self.cluster);
        [first, self.helps().select(last + 1, first)]
    }

    /// The item of `turn`, and the first and the number of the steps to multiply, of the item's `k_steps`.
    pub(super) fn work(&self, turn: Value<'k>, k_steps: Value<'k>) -> [Value<'k>; 3] {
        let (item, lent, [start, end]) = (self.shared_item(turn), self.lent.value, self.stretch());
        let [from, to] = [start.max(item * lent), end.min((item + 1) * lent)].map(|step| step - item * lent);
        let (is_shared, kept) = (turn.ge(self.whole), k_steps - lent);
        [
            is_shared.select(self.whole + item, turn),
            (is_shared & self.helps()).select(kept + from, 0),
            is_shared.select(self.helps().select(to - from, kept), k_steps),
        ]
    }

    /// What follows the K loop of `turn`.
    pub(super) fn handover(&self, turn: Value<'k>) -> Handover<'k> {
        let (item, lent, is_shared) = (self.shared_item(turn), self.lent.value, turn.ge(self.whole));
        let [first, last] =
            [item * lent, (item + 1) * lent - 1].map(|step| item + self.stretch.divide(step).0);
        Handover {
            gives: is_shared & self.helps(),
            given: item + self.cluster,
            taken: [first, is_shared.select(last + 1, 0)],
        }
    }

    fn helps(&self) -> Value<'k> {
        self.cluster.lt(self.helpers)
    }

    /// A helper's half-open range among the lent steps of all items.
    fn stretch(&self) -> [Value<'k>; 2] {
        let start = self.cluster * self.stretch.value;
        [start, (start + self.stretch.value).min(self.items * self.lent.value)]
    }

    /// The index in the last wave of the item of `turn`, if the turn is not before that wave.
    fn shared_item(&self, turn: Value<'k>) -> Value<'k> {
        let helped = self.lent.divide(self.stretch()[0]).0 + self.clusters.divide(turn - self.whole).0;
        self.helps().select(helped, self.cluster + self.items - self.clusters.value)
    }
}
