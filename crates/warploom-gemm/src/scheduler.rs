//! Which tile of which product, and which slice of K, a block takes next.

use warploom_core::{Result, ensure};
use warploom_kernel::{Builder, Target, Type, Value};

use crate::Plan;
use crate::cluster::Cluster;
use crate::design::Design;
use crate::groups::{Groups, Place};
use crate::job::{Job, SIZE_LIMIT};
use crate::tile::{View, Window};

/// The work as a list of items. A cluster takes one item at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    /// Items along M and N.
    pub tiles: [u32; 2],
    pub items: u32,
    /// The stages of K in an item. Slices are equally long, and read zeros past the end of K.
    pub steps: u32,
    /// The clusters that are launched.
    pub clusters: u32,
}

impl Grid {
    pub(crate) fn new(job: &Job, plan: &Plan, target: &Target) -> Result<Self> {
        let (extent, axis) =
            ([0, 1].map(|axis| u64::from(plan.tile[axis] * plan.multicast[axis])), usize::from(job.swapped));
        let tiles = [0, 1].map(|axis| job.size[axis].div_ceil(extent[axis]).max(1));
        let items = job.batch_count().max(1).saturating_mul(tiles[0] * tiles[1]);
        let items = job.likely_items(job.output.size[axis], axis, extent, tiles).unwrap_or(items);
        ensure!(
            items < SIZE_LIMIT,
            Unsupported,
            "{items} tiles are too many to count in 31 bits. Use larger tiles."
        );
        let clusters = if plan.persistent { items.min(resident_clusters(job, plan).into()) } else { items };
        let (blocks, most) = (clusters * u64::from(plan.cluster()), target.hardware.max_blocks);
        ensure!(
            blocks <= most.into(),
            Unsupported,
            "{blocks} blocks; {} takes {most}. Use persistent=yes.",
            target.name
        );
        Ok(Self {
            tiles: tiles.map(|tiles| tiles as u32),
            items: items as u32,
            steps: job.size[2].div_ceil((plan.tile[2] * plan.split).into()).max(1) as u32,
            clusters: clusters as u32,
        })
    }
}

/// The clusters that run at once. A cluster lies within one group of 16 or 18 cores, so one of more than two
/// blocks strands some: an H100's 132 cores take 30 clusters of 4 and 15 of 8.
pub(crate) fn resident_clusters(job: &Job, plan: &Plan) -> u32 {
    let (usable, within) = (job.cores * 10 / 11, |cores: u32| cores * plan.blocks / plan.cluster());
    if plan.cluster() > 2 { usable / 16 * within(16) + within(usable % 16) } else { within(job.cores) }.max(1)
}

/// One block's part of one item.
#[derive(Clone)]
pub(crate) struct Work<'k> {
    pub batch: Vec<Value<'k>>,
    /// The tile's first row and column.
    pub corner: [Value<'k>; 2],
    /// The slice's first K.
    pub start: Value<'k>,
    /// In a grouped product, the axis that the groups divide, and where this tile's group ends.
    pub end: Option<(usize, Value<'k>)>,
}

impl<'k> Work<'k> {
    /// The window at the tile's corner of a matrix like the output, whose edges are those of the tile's group.
    pub(crate) fn window(&self, view: &View<'k>) -> Window<'k> {
        let mut window = view.window(&self.batch, self.corner);
        if let Some((axis, end)) = self.end {
            window.room[axis] = (end - self.corner[axis]).to(Type::I32);
        }
        window
    }
}

/// Division by a number that is known at launch, as a multiplication. Dividends are below 2^31.
#[derive(Clone, Copy)]
pub(crate) struct Divisor<'k> {
    pub value: Value<'k>,
    multiplier: Value<'k>,
    shift: Value<'k>,
}

impl<'k> Divisor<'k> {
    pub(crate) fn new(k: &'k Builder, value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        let multiplier = (1_u64 << shift).div_ceil(value.into()) as u32;
        Self { value: k.argument(value), multiplier: k.argument(multiplier), shift: k.argument(shift) }
    }

    /// The quotient and the remainder.
    pub(crate) fn divide(self, dividend: Value<'k>) -> (Value<'k>, Value<'k>) {
        let quotient = ((dividend.to(Type::U64) * self.multiplier.to(Type::U64)) >> self.shift).to(Type::U32);
        (quotient, dividend - quotient * self.value)
    }

    fn or_if(self, condition: Value<'k>, other: Self) -> Self {
        Self {
            value: condition.select(other.value, self.value),
            multiplier: condition.select(other.multiplier, self.multiplier),
            shift: condition.select(other.shift, self.shift),
        }
    }
}

/// Splits an index into one for each axis of a batch, and one within a matrix.
pub(crate) struct BatchIndex<'k>(Vec<Divisor<'k>>);

impl<'k> BatchIndex<'k> {
    pub(crate) fn new(k: &'k Builder, batch: &[u64], per_matrix: u32) -> Self {
        let inner = batch.iter().skip(1).map(|&size| size as u32).chain([per_matrix]);
        Self(inner.take(batch.len()).map(|size| Divisor::new(k, size)).collect())
    }

    pub(crate) fn split(&self, index: Value<'k>) -> (Vec<Value<'k>>, Value<'k>) {
        let (mut rest, mut digits) = (index, Vec::new());
        for divisor in self.0.iter().rev() {
            let (quotient, digit) = divisor.divide(rest);
            digits.push(digit);
            rest = quotient;
        }
        digits.push(rest);
        let within = digits.remove(0);
        digits.reverse();
        (digits, within)
    }
}

/// Walks each matrix in bands of rows, down a band's column and then along it, so that the tiles in flight form a
/// square and share their factors in the cache. Every other band runs backwards, to start where the last ended.
pub(crate) struct Scheduler<'k> {
    k: &'k Builder,
    plan: Plan,
    cluster: Cluster<'k>,
    /// The rows and columns of a tile of the output.
    extent: [u32; 2],
    pub steps: Value<'k>,
    items: Value<'k>,
    in_flight: Value<'k>,
    batch: BatchIndex<'k>,
    columns: Value<'k>,
    per_band: Divisor<'k>,
    height: Divisor<'k>,
    /// The index and height of the band that is left over.
    last_band: (Value<'k>, Divisor<'k>),
    groups: Option<Groups<'k>>,
}

impl<'k> Scheduler<'k> {
    pub(crate) fn new(k: &'k Builder, Design { job, plan, grid, .. }: &Design, cluster: Cluster<'k>) -> Self {
        let [rows, columns] = grid.tiles;
        let [tall, wide] = [0, 1].map(|axis| plan.tile[axis] * plan.multicast[axis]);
        let in_flight = resident_clusters(job, plan);
        // Writing is fastest along the output's lines, if the factor that every band then reads stays in the cache.
        let bytes = |side: usize| job.size[side].saturating_mul(job.size[2] * u64::from(job.compute.bytes()));
        let axis = job.output.axis();
        let height = match axis {
            _ if !job.is_shallow() || bytes(axis) > u64::from(k.target().hardware.l2_bytes / 4) => {
                (in_flight * wide / tall).isqrt().clamp(1, rows)
            }
            0 => rows,
            _ => 1,
        };
        Self {
            k,
            plan: *plan,
            cluster,
            extent: [0, 1].map(|axis| plan.tile[axis] / job.halves(axis)),
            steps: k.argument(grid.steps),
            items: k.argument(grid.items),
            in_flight: k.argument(in_flight),
            batch: BatchIndex::new(k, &job.batch, rows * columns),
            columns: k.argument(columns),
            per_band: Divisor::new(k, height * columns),
            height: Divisor::new(k, height),
            last_band: (k.argument(rows / height), Divisor::new(k, (rows % height).max(1))),
            groups: Groups::new(k, job, plan, grid),
        }
    }

    /// The first of this block's items.
    pub(crate) fn first(&self) -> Value<'k> {
        self.cluster.count(self.k.block())
    }

    /// Whether this block is among those that fill the cores first.
    pub(crate) fn starts_at_once(&self) -> Value<'k> {
        // Where a group lies is not known until the previous kernel has ended.
        self.first().lt(self.in_flight) & self.groups.is_none()
    }

    /// Whether no item follows this one for its block. Of groups, that is only a guess.
    pub(crate) fn is_last(&self, item: Value<'k>) -> Value<'k> {
        (item + self.cluster.count(self.k.blocks())).ge(self.items)
    }

    /// Runs the body for every `every`th of this block's items, after skipping some.
    pub(crate) fn for_each(&self, skip: Value<'k>, every: u32, body: impl FnOnce(Value<'k>)) {
        if !self.plan.persistent {
            return body(self.first());
        }
        let clusters = self.cluster.count(self.k.blocks());
        if let Some(groups) = &self.groups {
            return groups.for_each(self.first() + skip * clusters, clusters * every, body);
        }
        self.k.for_step(self.first() + skip * clusters, self.items, clusters * every, body);
    }

    pub(crate) fn work(&self, item: Value<'k>) -> Work<'k> {
        let Self { plan, cluster, .. } = self;
        let corner = |tile: [Value<'k>; 2], axis: usize| {
            (tile[axis] * cluster.span(axis) + cluster.place(axis)) * self.extent[axis]
        };
        if let Some(Place { group, tile, origin, end }) =
            self.groups.as_ref().map(|groups| groups.place(item))
        {
            let (corner, start) =
                ([0, 1].map(|axis| origin[axis] + corner(tile, axis)), self.k.constant(Type::U32, 0));
            return Work { batch: vec![group; self.batch.0.len()], corner, start, end: Some(end) };
        }
        let (batch, tile) = self.batch.split(item);
        let (band, in_band) = self.per_band.divide(tile);
        let (column, row) = self.height.or_if(band.eq(self.last_band.0), self.last_band.1).divide(in_band);
        let tile =
            [band * self.height.value + row, (band % 2).eq(0).select(column, self.columns - 1 - column)];
        // Slices that meet in scratch memory are the batch's outermost axis.
        let slice = if plan.split > plan.cluster_split() { batch[0] } else { cluster.rank % plan.split };
        Work {
            corner: [0, 1].map(|axis| corner(tile, axis)),
            end: None,
            start: slice * self.steps * plan.tile[2],
            batch,
        }
    }
}
