//! Stream-K: the clusters that a last wave leaves idle take over some of its tiles' K.
//!
//! Each item of the last wave has an *owner*, which multiplies from the start of K and runs the epilogue. It lends the
//! end of its K to the *helpers*, which deal all lent steps out among themselves in equal stretches, and hand a partial
//! sum over for each item that they touch. Owners so stay in step with each other, and share their operands in L2 as
//! any wave does. Helpers are the grid's first clusters and wait for none, so no block waits for one that has no SM.
//!
//! That adds a tile's terms in an order which depends on M. So a batch-invariant product takes a *relay* instead. All
//! clusters deal out all steps of the last two waves, and each goes through its stretch from the last item to the first.
//! It so begins with the start of an item's K, whose accumulators it hands over, and ends by going on from those of the
//! cluster before it. Every sum has the bits that one block would have given it.

use warploom_core::Result;
use warploom_kernel::{Capability, Family, Space, Target, Type, Value};

use super::{Divisor, GroupIndex, ScheduleSpec, resident_clusters};
use crate::math::gcd;
use crate::plan::{AtomKind, Loading, Plan};
use crate::problem::{Gemm, SIZE_LIMIT};

/// The most helpers for one item. Its owner reads their sums one after the other.
const MOST_HELPERS: u32 = 8;

/// What it costs to give a partial sum and to take one, as bytes that the K loop would load meanwhile: a fixed number,
/// and a number for each byte of the sum. On an H100, a sum of 128x256 takes 2.8 µs to give and 2 µs to take.
const HANDOVER: [[f32; 2]; 2] = [[48e3, 1.2], [48e3, 0.8]];
/// What the wait for the first signal costs beside that, in such bytes.
const SIGNALLING: f32 = 130e3;

/// The least share of a wave's steps that is worth saving. Idle SMs leave their power to the others, and helpers miss L2.
const LEAST_SAVING: f32 = 0.06;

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
        gemm.k_ends().is_none(),
        "groups along K give tiles unequal work, which stream-K cannot deal out. Use streamk=no."
    );
    let steps = gemm.k_steps(plan) * 2 * u64::from(resident_clusters(gemm.sms, plan));
    require!(steps < SIZE_LIMIT, "the last waves have too many steps to count in 31 bits. Use streamk=no.");
    let is_grouped = gemm.grouped_axis().is_some();
    require!(
        !is_grouped || GroupIndex::is_possible(target),
        "{} cannot count the groups' tiles. Use streamk=no.",
        target.name
    );
    require!(
        !gemm.batch_invariant
            || gemm.has_codes() && plan.atom == AtomKind::Matrix(Family::Wgmma) && !is_grouped,
        "a batch-invariant product has stream-K only for one quantised weight, on wgmma. Use streamk=no."
    );
    Ok(())
}

/// What handing a partial sum over costs, in steps of K.
#[derive(Clone, Copy, Debug)]
pub(super) struct HandoverCosts {
    give: f32,
    take: f32,
    signal: f32,
}

impl HandoverCosts {
    pub(super) fn new(gemm: &Gemm, &Plan { tile: [m, n, k], .. }: &Plan) -> Self {
        let (sum, stage) = (m * n * gemm.compute.sum_type().bytes(), (m + n) * k * gemm.compute.bytes());
        let [give, take] = HANDOVER.map(|[fixed, each]| (fixed + each * sum as f32) / stage as f32);
        Self { give, take, signal: SIGNALLING / stage as f32 }
    }
}

/// How a last wave is shared. By default it is not.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shares {
    /// The shared items, and the clusters that help with them.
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
        let (has_whole_wave, items) = (items > clusters, items % clusters);
        if !plan.streamk || items == 0 || gemm.batch_invariant && !has_whole_wave {
            return Self::default();
        }
        let (HandoverCosts { give, take, signal }, steps) =
            (HandoverCosts::new(gemm, plan), gemm.k_steps(plan) as u32);
        let best = |best: Self, next: Self| {
            if next.saved > best.saved.max(LEAST_SAVING * steps as f32) { next } else { best }
        };
        if gemm.batch_invariant {
            let (items, all) = (items + clusters, (items + clusters).saturating_mul(steps));
            let stretch = all.div_ceil(clusters);
            let saved = 2.0 * steps as f32 - stretch as f32 - give - take - signal;
            return best(
                Self::default(),
                Self { items, helpers: all.div_ceil(stretch), lent: steps, stretch, saved },
            );
        }
        // A `team` of helpers serves as many items as it must, in whole units of steps.
        let with_team = |team: u32| {
            let served = (items * team).div_ceil(clusters - items);
            let [team, served] = [team, served].map(|count| count / gcd(team, served));
            let [given, taken] = [team, served].map(|by| ((team + served - 2) / by + 1) as f32);
            let unit = ((steps as f32 - give * given) / (team + served) as f32) as u32;
            let (lent, stretch, helpers) = (team * unit, served * unit, (items * team).div_ceil(served));
            Self { items, helpers, lent, stretch, saved: lent as f32 - take * taken - signal }
        };
        (1..=MOST_HELPERS).map(with_team).fold(Self::default(), best)
    }
}

/// The partial sums that a block hands over or takes in a unit of work. Helper `h` hands that of shared item `i` over as
/// number `h + i`, or in a relay as number `h`. So there are no more numbers than clusters.
#[derive(Clone, Copy)]
pub(crate) struct Handover<'k> {
    /// In a relay, whether its K loop goes on from a sum, and that sum's number.
    pub resumed: Option<(Value<'k>, Value<'k>)>,
    /// Whether it gives one after its K loop, and then its number.
    pub gives: Value<'k>,
    pub given: Value<'k>,
    /// If not, and outside a relay, the half-open range of those that it adds to its own, which is mostly empty.
    pub taken: Option<[Value<'k>; 2]>,
}

/// [`Shares`] in a kernel, with the number of `whole` items before the shared ones.
#[derive(Clone, Copy)]
struct Deal<'k> {
    whole: Value<'k>,
    items: Value<'k>,
    lent: Divisor<'k>,
    stretch: Divisor<'k>,
}

/// One cluster's part in a [`Deal`].
struct Part<'k> {
    whole: Value<'k>,
    lent: Value<'k>,
    /// The index among the shared items of the first that it works on, and the number of those that it does.
    first: Value<'k>,
    count: Value<'k>,
    /// Its half-open range among the lent steps of all items, which is empty unless it helps.
    stretch: [Value<'k>; 2],
    /// If it owns an item, the half-open range of the partial sums that it takes.
    taken: [Value<'k>; 2],
}

impl<'k> Part<'k> {
    fn helps(&self) -> Value<'k> {
        self.stretch[0].lt(self.stretch[1])
    }
}

#[derive(Clone, Copy)]
enum Source<'k> {
    /// The host has counted the items.
    Arguments(Deal<'k>),
    /// Each block counts the items of groups, and keeps its [`Part`] at this address of shared memory.
    Counted(Value<'k>),
}

/// A cluster's way through the items. It counts *turns* as it would count items, a wave apart, and each turn past the
/// whole items stands for one that it owns or helps with.
#[derive(Clone, Copy)]
pub(super) struct StreamK<'k> {
    cluster: Value<'k>,
    clusters: Divisor<'k>,
    source: Source<'k>,
    pub is_relay: bool,
    spec: &'k ScheduleSpec,
}

impl<'k> StreamK<'k> {
    /// The shared memory in which a block of a grouped product keeps its part.
    pub(super) const PART_BYTES: u32 = 32;

    /// The way of number `cluster` of the clusters in `spec`, if they have stream-K. Groups give the `memory` for its
    /// part.
    pub(super) fn new(
        spec: &'k ScheduleSpec,
        gemm: &Gemm,
        cluster: Value<'k>,
        memory: Option<Value<'k>>,
    ) -> Option<Self> {
        let (k, shares) = (cluster.builder(), spec.shares?);
        let clusters = Divisor::new(k, "clusters", spec.clusters);
        let arguments = || {
            Source::Arguments(Deal {
                whole: k.argument(spec.items - shares.items).named("whole_items"),
                items: k.argument(shares.items).named("shared_items"),
                lent: Divisor::new(k, "lent_steps", shares.lent.max(1)),
                stretch: Divisor::new(k, "helper_steps", shares.stretch.max(1)),
            })
        };
        let source = memory.map_or_else(arguments, Source::Counted);
        Some(Self { cluster, clusters, source, is_relay: gemm.batch_invariant, spec })
    }

    /// Shares the last wave of the `total` items that one thread has counted in the groups. A barrier of the block must
    /// follow.
    ///
    /// Every cluster that the wave leaves idle helps, up to the number for each item beyond which taking their sums costs
    /// more than they save. A helper's stretch and its handovers take as long as what an owner keeps.
    pub(super) fn share_counted(&self, total: Value<'k>) {
        let (Source::Counted(memory), k) = (self.source, total.builder()) else { return };
        let (HandoverCosts { give, take, signal }, steps) =
            (self.spec.handover_costs, self.spec.k_steps as f32);
        let team = ((steps / take).sqrt() as u32).saturating_sub(1).clamp(1, MOST_HELPERS);
        let [steps, give, take, signal] =
            [(steps, "steps"), (give, "give"), (take, "take"), (signal, "signal")].map(|(number, name)| {
                k.argument(number.to_bits()).named(format!("{name}_cost")).bitcast(Type::F32)
            });
        let items = self.clusters.divide(total).1;
        let helpers = (self.clusters.value - items).min(items * k.argument(team).named("most_helpers"));
        let each = helpers.to(Type::F32) / items.max(1).to(Type::F32);
        let stretch = (steps / (each + 1.0) - give / each - 0.5).max(1.0).to(Type::U32);
        let lent = stretch * helpers / items.max(1);
        let pays = lent.to(Type::F32).gt(take * (each + 1.0) + signal + steps * f64::from(LEAST_SAVING))
            & lent.to(Type::F32).lt(steps);
        let (items, [lent, stretch]) = (pays.select(items, 0), [lent.max(1), stretch].map(Divisor::of));
        let Part { whole, lent, first, count, stretch, taken } =
            self.part_in(Deal { whole: total - items, items, lent, stretch });
        for (pair, offset) in [[whole, lent], [first, count], stretch, taken].iter().zip((0_u32..).step_by(8))
        {
            k.store_words(Space::Shared, memory + offset, 8, pair, true);
        }
    }

    fn part_in(&self, Deal { whole, items, lent, stretch }: Deal<'k>) -> Part<'k> {
        let start = self.cluster * stretch.value;
        let end = (start + stretch.value).min(items * lent.value);
        let (helps, [lowest, highest]) = (start.lt(end), [start, end - 1].map(|step| lent.divide(step).0));
        let owns = (self.cluster + items).ge(self.clusters.value) & !self.is_relay;
        let owned = self.cluster + items - self.clusters.value;
        let [from, to] =
            [owned * lent.value, (owned + 1) * lent.value - 1].map(|step| owned + stretch.divide(step).0);
        Part {
            whole,
            lent: lent.value,
            first: if self.is_relay { highest } else { helps.select(lowest, owned) },
            count: helps.select(highest + 1 - lowest, owns.to(Type::U32)),
            stretch: [start, end],
            taken: [from, to + 1],
        }
    }

    /// This cluster's part. It is read afresh at each use, so that it takes no registers during a K loop.
    fn part(&self) -> Part<'k> {
        let memory = match self.source {
            Source::Arguments(deal) => return self.part_in(deal),
            Source::Counted(memory) => memory,
        };
        let [[whole, lent], [first, count], stretch, taken] = [0_u32, 8, 16, 24].map(|offset| {
            let pair = memory.builder().load_words(Space::Shared, memory + offset, 8, true);
            [pair[0], pair[1]]
        });
        Part { whole, lent, first, count, stretch, taken }
    }

    /// The turn before which this cluster's turns end.
    pub(super) fn end(&self) -> Value<'k> {
        let Part { whole, count, .. } = self.part();
        whole + count * self.clusters.value
    }

    /// The half-open range of the partial sums that this cluster gives as a helper. A relay has none of those.
    pub(super) fn given(&self) -> Option<[Value<'k>; 2]> {
        let part = (!self.is_relay).then(|| self.part())?;
        Some([part.first, part.first + part.count].map(|item| part.helps().select(item + self.cluster, 0)))
    }

    /// The item of `turn`, and the first and the number of the steps to multiply, of the item's `k_steps`.
    pub(super) fn work(&self, turn: Value<'k>, k_steps: Value<'k>) -> [Value<'k>; 3] {
        let part = self.part();
        let (item, [from, to]) = self.shared_item(&part, turn);
        let (is_shared, kept) = (turn.ge(part.whole), k_steps - part.lent);
        [
            is_shared.select(part.whole + item, turn),
            (is_shared & part.helps()).select(kept + from, 0),
            is_shared.select(part.helps().select(to - from, kept), k_steps),
        ]
    }

    /// What comes before and after the K loop of `turn`.
    pub(super) fn handover(&self, turn: Value<'k>) -> Handover<'k> {
        let (part, cluster) = (self.part(), self.cluster);
        let (is_shared, (item, [from, to])) = (turn.ge(part.whole), self.shared_item(&part, turn));
        if self.is_relay {
            let (resumed, gives) =
                (Some((is_shared & from.gt(0), cluster - 1)), is_shared & to.lt(part.lent));
            return Handover { resumed, gives, given: cluster, taken: None };
        }
        let taken = Some([part.taken[0], is_shared.select(part.taken[1], 0)]);
        Handover { resumed: None, gives: is_shared & part.helps(), given: item + cluster, taken }
    }

    /// For a `turn` past the whole items: the index of its item among the shared ones, and the half-open range of that
    /// item's lent steps which lie in the stretch of `part`.
    fn shared_item(&self, part: &Part<'k>, turn: Value<'k>) -> (Value<'k>, [Value<'k>; 2]) {
        let (&Part { lent, stretch: [start, end], .. }, done) =
            (part, self.clusters.divide(turn - part.whole).0);
        let item = if self.is_relay { part.first - done } else { part.first + done };
        (item, [start.max(item * lent), end.min((item + 1) * lent)].map(|step| step - item * lent))
    }
}
