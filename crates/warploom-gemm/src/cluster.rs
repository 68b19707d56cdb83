//! A block's place in its cluster, whose blocks either share their loads or split K.

use warploom_core::{Result, ensure};
use warploom_kernel::{Builder, Capability, Target, Type, Value};

use crate::Plan;
use crate::design::Design;
use crate::plan::Loading;

pub(crate) fn check_multicast(plan: &Plan, target: &Target) -> Result<()> {
    let [tall, wide] = plan.multicast;
    ensure!(
        plan.multicast == [1; 2] || plan.loader == Loading::Tma,
        Unsupported,
        "multicast needs loader=tma"
    );
    ensure!(
        plan.multicast == [1; 2] || target.has(Capability::Multicast),
        Unsupported,
        "{} has no multicast in hardware. Use multicast=1x1.",
        target.name
    );
    ensure!(
        tall.is_power_of_two() && wide.is_power_of_two(),
        Unsupported,
        "multicast takes powers of two, not {tall}x{wide}"
    );
    Ok(())
}

impl Design {
    /// Whether the multicast is an argument. The best one changes with M, and each would else take a kernel.
    pub(crate) fn takes_any_multicast(&self) -> bool {
        self.plan.loader == Loading::Tma
            && self.plan.cluster_split() == 1
            && self.geometry.is_asynchronous()
            && !self.runs_in_batches()
            && self.job.ends.is_none()
    }
}

/// Ranks count down M first. Blocks in one row share A, and blocks in one column share B.
#[derive(Clone, Copy)]
pub(crate) struct Cluster<'k> {
    k: &'k Builder,
    is_argument: bool,
    /// The blocks that split K, and the binary logarithms of those along M and N that share loads.
    split: u32,
    bits: [Value<'k>; 2],
    pub rank: Value<'k>,
}

impl<'k> Cluster<'k> {
    pub(crate) fn new(k: &'k Builder, design: &Design) -> Self {
        let (is_argument, split, zero) =
            (design.takes_any_multicast(), design.plan.cluster_split(), k.constant(Type::U32, 0));
        let mut cluster = Self { k, is_argument, split, bits: [zero; 2], rank: zero };
        cluster.bits = design.plan.multicast.map(|blocks| cluster.number(blocks.ilog2()));
        cluster.rank = if split > 1 { k.block() % split } else { k.block() & (cluster.sharers() - 1) };
        cluster
    }

    /// A number that depends on the multicast.
    pub(crate) fn number(&self, number: u32) -> Value<'k> {
        if self.is_argument { self.k.argument(number) } else { self.k.constant(Type::U32, number) }
    }

    /// The whole clusters in so many blocks.
    pub(crate) fn count(&self, blocks: Value<'k>) -> Value<'k> {
        (blocks / self.split) >> (self.bits[0] + self.bits[1])
    }

    /// The blocks along an axis of the output.
    pub(crate) fn span(&self, axis: usize) -> Value<'k> {
        self.k.constant(Type::U32, 1) << self.bits[axis]
    }

    /// The blocks that fill each other's stages.
    pub(crate) fn sharers(&self) -> Value<'k> {
        self.span(0) << self.bits[1]
    }

    /// This block's index along an axis.
    pub(crate) fn place(&self, axis: usize) -> Value<'k> {
        let rank = if axis == 0 { self.rank } else { self.rank >> self.bits[0] };
        rank & (self.span(axis) - 1)
    }

    /// The mask of the ranks that share one side's tile with this block.
    pub(crate) fn ranks_sharing(&self, side: usize, [tall, wide]: [u32; 2]) -> Value<'k> {
        match side {
            0 => self.number((0..wide).map(|column| 1 << (column * tall)).sum()) << self.place(0),
            _ => self.number((1 << tall) - 1) << (self.rank - self.place(0)),
        }
    }
}
