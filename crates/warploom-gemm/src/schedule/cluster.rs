//! A block's place in its cluster, whose blocks either multicast their loads or split K.

use warploom_core::Result;
use warploom_kernel::{Builder, Target, Type, Value};

use crate::plan::{Plan, Reduce};

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClusterSpec {
    /// The blocks along M and N that share their loads, and the blocks that split K.
    pub multicast: [u32; 2],
    pub split: u32,
    /// Whether the multicast is a kernel argument. The best one changes with M, and each would else take a kernel.
    pub is_dynamic: bool,
}

impl ClusterSpec {
    pub(super) fn new(plan: &Plan, target: &Target, any_multicast: bool) -> Result<Self> {
        let (most, name, split) = (target.hardware.max_cluster, &target.name, plan.cluster_split());
        require!(
            plan.split > 1 || plan.reduce == Reduce::Global,
            "reduce=cluster needs a split of 2 or more"
        );
        require!(
            plan.cluster() <= most,
            "this split and multicast make a cluster of {} blocks; {name} takes {most}. Use reduce=global or fewer blocks.",
            plan.cluster()
        );
        require!(
            split == 1 || !plan.persistent && plan.multicast == [1; 2],
            "a cluster that splits K takes one tile and shares no loads. Use persistent=no and multicast=1x1."
        );
        Ok(Self { multicast: plan.multicast, split, is_dynamic: any_multicast && split == 1 })
    }
}

/// Ranks count down M first. Blocks in one row share A, and blocks in one column share B.
#[derive(Clone, Copy)]
pub(crate) struct Cluster<'k> {
    k: &'k Builder,
    pub spec: ClusterSpec,
    /// The binary logarithms of the multicast along M and N.
    bits: [Value<'k>; 2],
    pub rank: Value<'k>,
}

impl<'k> Cluster<'k> {
    pub(super) fn new(k: &'k Builder, spec: ClusterSpec) -> Self {
        let zero = k.constant(Type::U32, 0);
        let mut cluster = Self { k, spec, bits: [zero; 2], rank: zero };
        cluster.bits = [0, 1]
            .map(|axis| cluster.number(spec.multicast[axis].ilog2()).named(format!("multicast{axis}_log2")));
        cluster.rank =
            if spec.split > 1 { k.block() % spec.split } else { k.block() & (cluster.sharers() - 1) };
        cluster
    }

    /// A `number` that depends on the multicast: an argument if that is one, and otherwise a constant.
    pub(crate) fn number(&self, number: u32) -> Value<'k> {
        if self.spec.is_dynamic { self.k.argument(number) } else { self.k.constant(Type::U32, number) }
    }

    /// How many whole clusters `blocks` make.
    pub(super) fn count(&self, blocks: Value<'k>) -> Value<'k> {
        (blocks / self.spec.split) >> (self.bits[0] + self.bits[1])
    }

    /// The cluster's blocks along `axis` of the output.
    pub(crate) fn span(&self, axis: usize) -> Value<'k> {
        self.k.constant(Type::U32, 1) << self.bits[axis]
    }

    /// The number of blocks that fill each other's stages, this one included.
    pub(crate) fn sharers(&self) -> Value<'k> {
        self.span(0) << self.bits[1]
    }

    /// This block's index in the cluster along `axis` of the output.
    pub(crate) fn place(&self, axis: usize) -> Value<'k> {
        let rank = if axis == 0 { self.rank } else { self.rank >> self.bits[0] };
        rank & (self.span(axis) - 1)
    }

    /// The multicast mask of the ranks that share this block's tile of the operand on `side`.
    pub(crate) fn ranks_sharing(&self, side: usize) -> Value<'k> {
        let [tall, wide] = self.spec.multicast;
        match side {
            0 => {
                self.number((0..wide).map(|column| 1 << (column * tall)).sum()).named("multicast1_mask")
                    << self.place(0)
            }
            _ => self.number((1 << tall) - 1).named("multicast0_mask") << (self.rank - self.place(0)),
        }
    }
}
