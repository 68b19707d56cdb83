//! Tile schedulers: which tile of which matrix, and which range of K, a block takes next.
//!
//! The work is a list of *items*. A cluster takes one item at a time, and each of its blocks one [`Work`] of it.

mod cluster;
mod divisor;
mod group_index;
mod grouped;
mod k_groups;
mod marks;
mod overlap;
mod patches;
mod raster;
mod stationary;
mod stream_k;

use warploom_core::Result;
use warploom_kernel::{Builder, Target, Type, Value};

pub(crate) use cluster::{Cluster, ClusterSpec};
pub(crate) use divisor::{BatchIndex, Divisor};
pub(crate) use group_index::FEW_GROUPS;
use group_index::GroupIndex;
use grouped::Grouped;
use k_groups::KGroups;
use marks::Forecast;
pub(crate) use marks::TileMarks;
pub(crate) use overlap::{await_previous_kernel, let_next_kernel_start};
pub(crate) use patches::{GPC_SMS, Patches};
use raster::Raster;
pub(crate) use stationary::Stationary;
pub(crate) use stream_k::Shares;
use stream_k::{Handover, HandoverCosts, StreamK};

use crate::plan::Plan;
use crate::problem::{Gemm, SIZE_LIMIT};
use crate::tile::{View, Window};

#[derive(Clone, Copy, Debug)]
pub(crate) struct ScheduleSpec {
    pub cluster: ClusterSpec,
    /// The items along M and N of one matrix, and in all.
    pub tiles: [u32; 2],
    pub items: u32,
    /// The accumulators along M and N in an item, and the output's rows and columns in a block's tile.
    item_extent: [u32; 2],
    extent: [u32; 2],
    /// The K of one stage, and the stages in an item. Slices are equally long, and read zeros past the end of K.
    k_tile: u32,
    pub k_steps: u32,
    /// Whether the slice of K is the batch's outermost index, as it is for split-K through a workspace.
    slices_in_batch: bool,
    persistent: bool,
    /// With stream-K, how the last wave is shared, or with groups how it is likely to be.
    pub shares: Option<Shares>,
    /// Whether all matrices of the batch share each operand.
    is_shared: [bool; 2],
    /// The operand that stays in the ring, if any does.
    pub stationary: Option<Stationary>,
    /// How bands make compact patches for the GPCs, if they should.
    pub patches: Option<Patches>,
    handover_costs: HandoverCosts,
    /// With stream-K, the partial sums that need room.
    pub partial_sums: Option<u32>,
    /// The clusters that fit the device at once, and those that are launched.
    resident: u32,
    pub clusters: u32,
    /// The blocks that an SM is kept to, if the plan spreads them.
    pub most_per_sm: Option<u32>,
    /// The shared memory that an index of the groups would take, or 0 if it would not help. Stream-K needs it.
    pub index_bytes: u32,
}

impl ScheduleSpec {
    /// `any_multicast` is whether the K loop could take the multicast as an argument.
    pub(crate) fn new(gemm: &Gemm, plan: &Plan, target: &Target, any_multicast: bool) -> Result<Self> {
        let item_extent = [0, 1].map(|axis| plan.tile[axis] * plan.multicast[axis]);
        let tiles = [0, 1].map(|axis| gemm.size[axis].div_ceil(item_extent[axis].into()).max(1));
        let items = match gemm.grouped_axis() {
            Some(axis) => {
                grouped::check(gemm, plan, axis)?;
                gemm.grouped_tiles(gemm.rows(), item_extent[axis].into(), plan.persistent)
                    .saturating_mul(tiles[1 - axis])
            }
            None => gemm.batch_count().max(1).saturating_mul(tiles[0] * tiles[1]),
        };
        k_groups::check(gemm, plan)?;
        stream_k::check(gemm, plan, target)?;
        let cluster = ClusterSpec::new(plan, target, any_multicast && gemm.grouped_axis().is_none())?;
        require!(items < SIZE_LIMIT, "{items} tiles are too many to count in 31 bits. Use larger tiles.");
        let resident = resident_clusters(gemm.sms, plan);
        // Under a watchdog each tile gets a block of its own, unless the caller keeps the kernel to some SMs.
        let is_cut = target.hardware.has_watchdog && gemm.sms == target.hardware.sm_count;
        let stationary = Stationary::new(gemm, plan, tiles, resident).filter(|_| !is_cut);
        let resident = stationary.map_or(resident, |it| it.clusters);
        let shares = Shares::new(gemm, plan, items as u32, resident);
        let is_grouped = gemm.grouped_axis().is_some();
        // Groups may give any cluster work, and any may then help.
        let [busy, partial_sums] = match is_grouped && plan.streamk {
            true => [resident; 2],
            false => [items as u32, shares.items].map(|items| resident.min(items + shares.helpers)),
        };
        let has_index = is_grouped
            && (plan.streamk || gemm.batch_count() > FEW_GROUPS)
            && GroupIndex::is_possible(target);
        let clusters = if plan.persistent && !is_cut { busy.into() } else { items };
        let (blocks, most, name) =
            (clusters * u64::from(plan.cluster()), target.hardware.max_blocks, &target.name);
        require!(blocks <= most.into(), "{blocks} blocks; {name} takes {most}. Use persistent=yes.");
        Ok(Self {
            cluster,
            tiles: tiles.map(|tiles| tiles as u32),
            items: items as u32,
            item_extent,
            extent: gemm.output_extent(plan.tile),
            k_tile: plan.tile[2],
            k_steps: gemm.k_steps(plan) as u32,
            slices_in_batch: plan.has_workspace(),
            persistent: plan.persistent,
            shares: plan.streamk.then_some(shares),
            is_shared: gemm.operands.each_ref().map(|operand| gemm.is_shared_by_batch(operand.data())),
            stationary,
            patches: Patches::new(gemm, plan, target),
            handover_costs: HandoverCosts::new(gemm, plan),
            partial_sums: plan.streamk.then_some(partial_sums),
            resident,
            clusters: clusters as u32,
            most_per_sm: fewest_per_sm(gemm.sms, plan, clusters).filter(|_| plan.spread),
            index_bytes: u32::from(has_index)
                * (GroupIndex::BYTES + u32::from(plan.streamk) * StreamK::PART_BYTES),
        })
    }
}

/// The clusters of `plan` that run at once on `sms` SMs. A cluster lies within one GPC of 16 or 18 SMs, so one of
/// more than two blocks strands some: an H100's 132 SMs take 30 clusters of 4 and 15 of 8.
pub(crate) fn resident_clusters(sms: u32, plan: &Plan) -> u32 {
    let (usable, within) = (sms * 10 / 11, |sms: u32| sms * plan.blocks / plan.cluster());
    if plan.cluster() > 2 {
        usable / GPC_SMS * within(GPC_SMS) + within(usable % GPC_SMS)
    } else {
        within(sms)
    }
    .max(1)
}

/// The fewest blocks on each of `sms` SMs with which `clusters` clusters of `plan` run at once, unless that is more than
/// the plan has room for.
fn fewest_per_sm(sms: u32, plan: &Plan, clusters: u64) -> Option<u32> {
    (1..=plan.blocks.min(16))
        .find(|&blocks| clusters <= resident_clusters(sms, &Plan { blocks, ..*plan }).into())
}

/// Where a tile lies in the output.
#[derive(Clone)]
pub(crate) struct OutputTile<'k> {
    pub batch: Vec<Value<'k>>,
    /// Its first row and column.
    pub corner: [Value<'k>; 2],
    /// In a grouped product, the axis that the groups divide, and where this tile's group ends along it.
    pub end: Option<(usize, Value<'k>)>,
}

impl<'k> OutputTile<'k> {
    /// The window at this tile in `view`, a tensor of the output's shape. It ends where the tile's group does.
    pub(crate) fn window(&self, view: &View<'k>) -> Window<'k> {
        let mut window = view.window(&self.batch, self.corner);
        if let Some((axis, end)) = self.end {
            window.room[axis] = (end - self.corner[axis]).to(Type::I32);
        }
        window
    }
}

/// A block's unit of work: one tile, over `k_steps` stages from the element `k_start` of K on.
pub(crate) struct Work<'k> {
    pub item: Value<'k>,
    pub tile: OutputTile<'k>,
    pub k_start: Value<'k>,
    pub k_steps: Value<'k>,
    /// If groups divide K, where this one ends. Its last stage has zeros from there on.
    pub k_end: Option<Value<'k>>,
}

/// Gives each block its [`Work`], in raster order or group by group.
pub(crate) struct Scheduler<'k> {
    k: &'k Builder,
    pub spec: &'k ScheduleSpec,
    pub cluster: Cluster<'k>,
    k_steps: Value<'k>,
    items: Value<'k>,
    resident: Value<'k>,
    order: Order<'k>,
    forecast: Option<Forecast<'k>>,
    k_groups: Option<KGroups<'k>>,
    stream_k: Option<StreamK<'k>>,
}

enum Order<'k> {
    Raster(Raster<'k>),
    Grouped(Grouped<'k>),
}

impl<'k> Scheduler<'k> {
    /// `index_memory` is the address of the shared memory for an index of the groups, if they get one.
    pub(crate) fn new(
        k: &'k Builder,
        spec: &'k ScheduleSpec,
        gemm: &Gemm,
        index_memory: Option<Value<'k>>,
    ) -> Self {
        let cluster = Cluster::new(k, spec.cluster);
        let (k_steps, items) =
            (k.argument(spec.k_steps).named("k_steps"), k.argument(spec.items).named("items"));
        let resident = k.argument(spec.resident).named("resident");
        let raster = || Order::Raster(Raster::new(k, spec, gemm));
        let order = Grouped::new(k, spec, gemm, index_memory).map_or_else(raster, Order::Grouped);
        let (forecast, k_groups) = (Forecast::new(k, gemm), KGroups::new(k, gemm));
        let part_memory = index_memory.map(|memory| memory + GroupIndex::BYTES);
        let stream_k = StreamK::new(spec, gemm, cluster.count(k.block()), part_memory);
        Self { k, spec, cluster, k_steps, items, resident, order, forecast, k_groups, stream_k }
    }

    /// Indexes the groups, if there are many. All of the block's threads call it before any takes an item.
    pub(crate) fn index_groups(&self) {
        if let Order::Grouped(groups) = &self.order {
            groups.make_index(self.stream_k.map(|stream| move |total| stream.share_counted(total)));
        }
    }

    /// The first of this block's items.
    pub(crate) fn first(&self) -> Value<'k> {
        self.cluster.count(self.k.block())
    }

    /// Whether this block prefetches the operand on `side` of `work`, its first, for all blocks that read that tile. It
    /// must be in the first wave, and know its tile before the previous kernel has ended.
    pub(crate) fn prefetches(&self, work: &Work<'k>, side: usize) -> Value<'k> {
        let starts_at_once = self.first().lt(self.resident) & matches!(self.order, Order::Raster(_));
        let matrix = &work.tile.batch[usize::from(self.spec.slices_in_batch)..];
        let sharing = matrix.iter().filter(|_| self.spec.is_shared[side]);
        sharing
            .fold(starts_at_once & work.tile.corner[1 - side].eq(0), |is_first, index| is_first & index.eq(0))
    }

    /// If there are groups: this block's first work if each has one row of tiles, and the side of their weights. It has no
    /// steps unless that is a good guess.
    pub(crate) fn likely_first(&self) -> Option<(Work<'k>, usize)> {
        let Order::Grouped(groups) = &self.order else { return None };
        let (item, side) = (self.first(), 1 - groups.axis);
        let (mut tile, is_likely) = groups.guess(item);
        tile.corner[side] = self.offset(tile.corner, side);
        let k_start = self.cluster.rank % self.spec.cluster.split * self.k_steps * self.spec.k_tile;
        let k_steps = (is_likely & item.lt(self.resident)).select(self.k_steps, 0);
        Some((Work { item, tile, k_start, k_steps, k_end: None }, side))
    }

    /// The number before which this block's items end. Of groups without stream-K, that is only a guess.
    fn end(&self) -> Value<'k> {
        self.stream_k.as_ref().map_or(self.items, StreamK::end)
    }

    /// Whether no work follows `work` for this block, as far as is known.
    pub(crate) fn is_last(&self, work: &Work<'k>) -> Value<'k> {
        (work.item + self.cluster.count(self.k.blocks())).ge(self.end())
    }

    /// Whether the K loop of `work` goes on from accumulators that another block has handed over.
    pub(crate) fn resumes(&self, work: &Work<'k>) -> Value<'k> {
        work.k_start.gt(0) & self.stream_k.is_some_and(|stream| stream.is_relay)
    }

    /// With stream-K, the partial sums that this block gives or takes in `work`.
    pub(crate) fn handover(&self, work: &Work<'k>) -> Option<Handover<'k>> {
        self.stream_k.map(|stream| stream.handover(work.item))
    }

    /// With stream-K, the half-open range of the partial sums that this block gives as a helper.
    pub(crate) fn given(&self) -> Option<[Value<'k>; 2]> {
        self.stream_k?.given()
    }

    /// The stages that `count` units of work take, for a consumer that skips them. They must all be equally long.
    pub(crate) fn k_steps_of(&self, count: Value<'k>) -> Value<'k> {
        count * self.k_steps
    }

    /// Runs `body` for each of this block's items.
    pub(crate) fn for_each(&self, body: impl FnOnce(Value<'k>)) {
        self.for_every(self.k.constant(Type::U32, 0), 1, body);
    }

    /// Runs `body` for every `every`th of this block's items, after the first `skip`.
    pub(crate) fn for_every(&self, skip: Value<'k>, every: u32, body: impl FnOnce(Value<'k>)) {
        match &self.order {
            _ if self.spec.persistent => {}
            Order::Raster(_) => return body(self.first()),
            Order::Grouped(groups) => return groups.if_any(self.first(), body),
        }
        let clusters = self.cluster.count(self.k.blocks());
        let (first, step) = (self.first() + skip * clusters, clusters * every);
        match (&self.order, self.stream_k) {
            (Order::Raster(_), _) => self.k.for_step(first, self.end(), step, body),
            (Order::Grouped(groups), None) => groups.for_each(first, step, body),
            (Order::Grouped(groups), Some(stream)) => self.k.for_step(first, self.end(), step, |turn| {
                groups.seek(stream.work(turn, self.k_steps)[0]);
                body(turn);
            }),
        }
    }

    /// This block's part of `item`. The previous kernel must have ended.
    pub(crate) fn work(&self, item: Value<'k>) -> Work<'k> {
        let work = self.expected_work(item);
        if let Some(groups) = &self.k_groups {
            return groups.narrow(work, self.spec.k_tile);
        }
        let Some(forecast) = &self.forecast else { return work };
        Work { k_steps: (!forecast.is_marked(&work.tile)).select(work.k_steps, 1), ..work }
    }

    /// The same as far as the arguments tell, which is enough to prefetch it while the previous kernel runs.
    pub(crate) fn expected_work(&self, item: Value<'k>) -> Work<'k> {
        let Self { spec, cluster, k_steps, .. } = *self;
        let streamed = self.stream_k.map(|stream| stream.work(item, k_steps));
        let placed = streamed.map_or(item, |[item, ..]| item);
        let (tile, slice) = match &self.order {
            Order::Raster(raster) => {
                let (batch, place) = raster.place(placed);
                let slice = if spec.slices_in_batch { batch[0] } else { cluster.rank % spec.cluster.split };
                (OutputTile { batch, corner: [0, 1].map(|axis| self.offset(place, axis)), end: None }, slice)
            }
            Order::Grouped(groups) => {
                let (group, place) = groups.place(placed);
                let corner = [0, 1].map(|axis| group.corner[axis] + self.offset(place, axis));
                (OutputTile { corner, ..group }, cluster.rank % spec.cluster.split)
            }
        };
        let [_, first, k_steps] = streamed.unwrap_or([item, slice * k_steps, k_steps]);
        Work { item, tile, k_start: first * spec.k_tile, k_steps, k_end: None }
    }

    /// Where this block's tile starts along `axis`, in the item at `place` among a matrix's items.
    fn offset(&self, place: [Value<'k>; 2], axis: usize) -> Value<'k> {
        (place[axis] * self.cluster.span(axis) + self.cluster.place(axis)) * self.spec.extent[axis]
    }
}
