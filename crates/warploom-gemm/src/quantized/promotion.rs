//! Sums that are moved to f32 totals after every stage, times their blocks' scales if there are any.
//!
//! Even without scales an fp8 unit needs this, because it keeps only 13 bits of a sum. Scales that a stage does not
//! hold are read from global memory by each thread, one stage ahead, so they may have any strides.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use warploom_core::{DType, Result, ensure, error};
use warploom_kernel::{Builder, Layout, Space, Type, Value, Variable};

use super::{BLOCK, Scaling};
use crate::Plan;
use crate::design::Design;
use crate::job::Job;
use crate::kernel::Context;
use crate::product::{Geometry, Piece, Pieces, Product, Seat, Sums};
use crate::resources::Shared;
use crate::scheduler::Work;
use crate::tile::{View, gcd};

/// Which of a thread's sums share a scale along one side.
struct Sharing {
    /// The rows that a group of warps has of one weight, and those that share a scale wherever the tile lies.
    run: u32,
    shared: u32,
}

impl Sharing {
    fn new(job: &Job, scaling: &Scaling, geometry: &Geometry, side: usize) -> Self {
        let callers = side ^ usize::from(job.swapped);
        let run = geometry.span[side] / job.halves(side);
        let is_aligned = callers == 1 || job.ends.is_none() && scaling.gathered.is_none();
        let (shared, unit) =
            (gcd(scaling.spans[callers], run), [geometry.bands.step, geometry.bands.grain][side]);
        Self { run, shared: if is_aligned && shared.is_multiple_of(unit) { shared } else { 1 } }
    }

    /// The offset whose scale a sum at that offset has.
    fn first(&self, offset: u32) -> u32 {
        offset - offset % self.shared
    }

    /// The distinct ones among those.
    fn firsts(&self, geometry: &Geometry, layout: &Layout, side: usize) -> Vec<u32> {
        let unit = [geometry.bands.step, geometry.bands.grain][side];
        let offsets = (0..geometry.span[side]).step_by(unit as usize).flat_map(|start| {
            (0..layout.slot_count()).map(move |slot| self.first(start + layout.offset(slot)[side]))
        });
        let mut firsts: Vec<_> = offsets.collect();
        firsts.sort_unstable();
        firsts.dedup();
        firsts
    }
}

/// The registers that a thread needs beside the totals.
pub(super) fn registers(job: &Job, plan: &Plan, geometry: &Geometry) -> Result<u32> {
    let layout = geometry.bands.layout.as_ref().ok_or_else(|| {
        error!(Unsupported, "an opaque sum's lanes do not know which scales are theirs. Use atom=fma.")
    })?;
    ensure!(
        BLOCK.is_multiple_of(plan.tile[2]),
        Unsupported,
        "sums are promoted after each stage, so the tile's K must divide {BLOCK}, which {} does not",
        plan.tile[2]
    );
    let partial = match &geometry.atom {
        Some(atom) if atom.completes_later() => atom.shape[0] * atom.shape[1] / atom.threads,
        _ => geometry.sum_registers,
    };
    let scales = |side: usize| {
        let sharing = Sharing::new(job, job.quantized.scaling.as_ref()?, geometry, side);
        Some(sharing.firsts(geometry, layout, side).len() as u32)
    };
    // This stage's scale, the next one's, and its place.
    Ok(partial + 3 * (0..2).filter_map(scales).sum::<u32>())
}

/// One of a thread's scales, on its way along K.
struct Scale<'k> {
    origin: Origin<'k>,
    /// Its value for the stage that is being settled.
    now: Value<'k>,
}

enum Origin<'k> {
    /// So many bytes past the tile's first scale in each stage.
    Stage(Value<'k>),
    /// Its address in the first block, the bytes from one block to the next, and its value for the next stage.
    Global { address: Value<'k>, stride: Value<'k>, next: Variable<'k> },
}

/// A thread's scales for one tile: on each side, by the first offset that has it.
struct Scales<'k> {
    sides: [BTreeMap<u32, Scale<'k>>; 2],
    corner: [Value<'k>; 2],
    /// The first K of the next stage to be settled.
    depth: Variable<'k>,
}

/// Where the scales are read.
struct Source<'k> {
    scaling: &'k Scaling,
    sharing: [Sharing; 2],
    /// On each side, for each weight, the scales and their last row.
    views: [Vec<(View<'k>, Value<'k>)>; 2],
    gathered: Option<View<'k>>,
    last_block: Value<'k>,
}

pub(super) struct Promoted<'k> {
    k: &'k Builder,
    design: &'k Design,
    layout: &'k Layout,
    shared: Shared<'k>,
    seat: Seat<'k>,
    partial: Box<dyn Product<'k> + 'k>,
    /// For each band, in the order of its grains and their slots.
    totals: Vec<Vec<Variable<'k>>>,
    source: Option<Source<'k>>,
    scales: RefCell<Option<Scales<'k>>>,
}

impl<'k> Promoted<'k> {
    pub(super) fn new(context: &Context<'k>, seat: Seat<'k>, partial: Box<dyn Product<'k> + 'k>) -> Self {
        let Context { k, design, shared, .. } = *context;
        let Design { job, geometry, .. } = design;
        let layout =
            geometry.bands.layout.as_ref().expect("a design promotes only sums whose layout is known");
        let slots = geometry.span[1] / geometry.bands.grain * layout.slot_count();
        let band = |_| (0..slots).map(|_| k.variable(Type::F32, 0)).collect();
        let source = job.quantized.scaling.as_ref().map(|scaling| Source {
            scaling,
            sharing: [0, 1].map(|side| Sharing::new(job, scaling, geometry, side)),
            views: [0, 1].map(|side| {
                let tensors = scaling.scales[side ^ usize::from(job.swapped)].iter();
                tensors.map(|it| (View::new(k, it), k.argument(it.size[0] as u32 - 1))).collect()
            }),
            gathered: scaling.gathered.as_ref().map(|indices| View::new(k, indices)),
            last_block: k.argument(scaling.scales[0][0].size[1] as u32 - 1),
        });
        let totals = (0..geometry.bands.count).map(band).collect();
        Self { k, design, layout, shared, seat, partial, totals, source, scales: RefCell::default() }
    }

    /// The scale of this thread's sums at an offset along one side. Past an edge, it is that of the last row.
    fn locate(&self, source: &Source<'k>, work: &Work<'k>, side: usize, offset: u32) -> Scale<'k> {
        let (k, job, Sharing { run, shared }) = (self.k, &self.design.job, &source.sharing[side]);
        let (callers, zero) = (side ^ usize::from(job.swapped), k.constant(Type::U32, 0));
        let (view, last) = &source.views[side][(offset / run) as usize];
        let in_group =
            self.seat.corner[side] - self.seat.group_corner[side] + self.layout.origin(k.lane())[side];
        let group = work.corner[side] + self.seat.group_corner[side] / job.halves(side);
        let mut row = group + if *shared == 1 { in_group } else { zero } + offset % run;
        let now = k.constant(Type::F32, 0);
        if let Some(tile) = self.design.scale_tiles[side] {
            return Scale { origin: Origin::Stage(tile.place(offset / run, work.corner[side], row)), now };
        }
        if let Some(indices) = source.gathered.as_ref().filter(|_| callers == 0) {
            let at = indices.window(&work.batch, [row, zero]);
            let index = k.load(Space::Global, indices.dtype, at.address([0, 0]), at.contains([0, 0]));
            row = index.to(Type::I64).to(Type::U64).min(u32::MAX).to(Type::U32);
        }
        let row = (row / source.scaling.spans[callers]).min(*last);
        let (address, next) =
            (view.window(&work.batch, [row, zero]).address([0, 0]), k.variable(Type::F32, 0));
        Scale { origin: Origin::Global { address, stride: view.strides[1], next }, now }
    }

    /// Takes up a stage's scales.
    fn take_scales(&self, stage: Value<'k>) {
        let Some(Scales { sides, corner, depth }) = &mut *self.scales.borrow_mut() else { return };
        let start = depth.get();
        for (side, scales) in sides.iter_mut().enumerate() {
            let first = self.shared.scales(stage);
            let first = self.design.scale_tiles[side]
                .map_or(first, |tile| first + tile.corner(corner[side], start).1);
            for scale in scales.values_mut() {
                scale.now = match scale.origin {
                    Origin::Stage(place) => self.k.load(Space::Shared, DType::F32, first + place, true),
                    Origin::Global { next, .. } => next.get(),
                };
            }
        }
        depth.set(start + self.design.plan.tile[2]);
    }
}

impl<'k> Product<'k> for Promoted<'k> {
    fn clear(&self) {
        self.partial.clear();
        self.totals.iter().flatten().for_each(|total| total.set(0));
    }

    fn start(&self, work: &dyn Fn() -> Work<'k>) {
        self.clear();
        let Some(source) = &self.source else { return };
        let work = &work();
        let sides = [0, 1].map(|side| {
            let firsts = source.sharing[side].firsts(&self.design.geometry, self.layout, side);
            firsts.into_iter().map(|first| (first, self.locate(source, work, side, first))).collect()
        });
        self.scales.replace(Some(Scales {
            sides,
            corner: work.corner,
            depth: self.k.variable(Type::U32, work.start),
        }));
        self.look_ahead();
    }

    fn look_ahead(&self) {
        let (Some(source), Some(Scales { sides, depth, .. })) = (&self.source, &*self.scales.borrow()) else {
            return;
        };
        let block = (depth.get() / BLOCK).min(source.last_block).to(Type::I64);
        for scale in sides.iter().flat_map(BTreeMap::values) {
            if let Origin::Global { address, stride, next } = scale.origin {
                next.set(self.k.load(Space::Global, DType::F32, address + block * stride, true));
            }
        }
    }

    fn load(&self, side: usize, piece: u32, stage: Value<'k>, inner: u32) -> Piece<'k> {
        self.partial.load(side, piece, stage, inner)
    }

    fn multiply(&self, a: Pieces<'_, 'k>, b: Pieces<'_, 'k>, keep: Value<'k>) {
        self.partial.multiply(a, b, keep);
    }

    fn settle(&self, stage: Value<'k>, bands: Range<u32>, grains: Range<u32>, wait: &dyn Fn()) {
        let (shape, slots) = (&self.design.geometry.bands, self.layout.slot_count());
        if (bands.start, grains.start) == (0, 0) {
            self.take_scales(stage);
        }
        let scales = self.scales.borrow();
        let scaled = self.source.as_ref().zip(scales.as_ref());
        let factor = |band: u32, index: u32| {
            let (source, scales) = scaled?;
            let [row, column] = self.layout.offset(index % slots);
            let offsets = [band * shape.step + row, index / slots * shape.grain + column];
            let [a, b] =
                [0, 1].map(|side| scales.sides[side][&source.sharing[side].first(offsets[side])].now);
            Some(a * b)
        };
        let indices = grains.start * slots..grains.end * slots;
        let factors: Vec<Vec<_>> =
            bands.clone().map(|band| indices.clone().map(|index| factor(band, index)).collect()).collect();
        wait();
        for (band, factors) in bands.zip(factors) {
            let Sums::Values(sums) = self.partial.sums(band, grains.clone()) else {
                unreachable!("the layout is known")
            };
            let totals = &self.totals[band as usize][indices.start as usize..];
            for ((total, sum), factor) in totals.iter().zip(sums).zip(factors) {
                let (sum, before) = (sum.to(Type::F32), total.get());
                total.set(factor.map_or_else(|| before + sum, |factor| sum.mul_add(factor, before)));
            }
        }
        self.partial.clear();
    }

    fn sums(&self, band: u32, grains: Range<u32>) -> Sums<'k> {
        let slots = self.layout.slot_count() as usize;
        let totals = &self.totals[band as usize][grains.start as usize * slots..grains.end as usize * slots];
        Sums::Values(totals.iter().map(|total| total.get()).collect())
    }
}
