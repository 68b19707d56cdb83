//! Promotion: after every stage, the unit's accumulators are added to f32 ones, times any block scales.
//!
//! Even without scales an fp8 unit needs this, because it keeps only 13 bits of an accumulator. Scales that a stage
//! does not hold are read from global memory by each thread, one stage ahead, so they may have any strides.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use warploom_core::{DType, Result, error};
use warploom_kernel::{Layout, Space, Target, Type, Value, Variable};

use super::{Accumulators, MmaSpec, Multiplier, Warp};
use crate::math::gcd;
use crate::problem::{BLOCK, Gemm, Operand};
use crate::schedule::{OutputTile, Work};
use crate::stage::BlockScaleTile;
use crate::tile::{Element, View};

/// The rows of `operand`, which is on `side`, that share a scale wherever a warp's tile lies.
fn rows_sharing(spec: &MmaSpec, operand: &Operand, side: usize) -> Option<u32> {
    let shared = gcd(operand.scale_span()?, spec.interleavings[side].run);
    let is_aligned = operand.rows.group_ends.is_none() && operand.rows.scale_gather.is_none();
    Some(if is_aligned && shared.is_multiple_of(spec.tile.blocks.step[side]) { shared } else { 1 })
}

/// The offsets along `side` at which a thread's accumulators, in blocks of `layout`, start runs of `shared` rows.
pub(super) fn scale_offsets(spec: &MmaSpec, layout: &Layout, side: usize, shared: u32) -> BTreeSet<u32> {
    let blocks = (0..spec.tile.span[side]).step_by(spec.tile.blocks.step[side] as usize);
    let offsets =
        blocks.flat_map(|first| (0..layout.slot_count()).map(move |slot| first + layout.offset(slot)[side]));
    offsets.map(|offset| offset - offset % shared).collect()
}

/// The registers that promoting after each stage of `tile` takes on `target` beside the f32 accumulators, or why it is
/// impossible.
pub(super) fn registers(spec: &MmaSpec, gemm: &Gemm, tile: [u32; 3], target: &Target) -> Result<u32> {
    let k_tile = tile[2];
    let opaque = || error!(Unsupported, "opaque accumulators cannot be matched with scales. Use atom=fma.");
    let layout = spec.tile.blocks.layout.as_ref().ok_or_else(opaque)?;
    require!(
        BLOCK.is_multiple_of(k_tile),
        "accumulators are promoted after each stage, so the tile's K must divide {BLOCK}, which {k_tile} does not"
    );
    let scales = |side: usize| {
        let shared = rows_sharing(spec, &gemm.operands[side], side)?;
        // A scale takes three: its value, its address, and its next value or a product. Those of single columns share an
        // address if they come with the stage, and are multiplied as they are used.
        let is_staged = || {
            spec.shares_accumulators() && BlockScaleTile::new(&gemm.operands[1], tile[1], target, 0).is_some()
        };
        let each = if side == 1 && shared == 1 && is_staged() { 1 } else { 3 };
        Some(each * scale_offsets(spec, layout, side, shared).len() as u32)
    };
    let partial = spec.in_flight_registers().filter(|_| spec.shares_accumulators());
    let partial = partial.unwrap_or(spec.tile.accumulator_registers);
    Ok(partial + (0..2).filter_map(scales).sum::<u32>())
}

/// Where one operand's scales are read.
struct Source<'k> {
    /// The rows that share a scale in memory, and those known to share one in a warp's tile.
    span: u32,
    shared: u32,
    /// For each part, its scales and the index of their last row.
    views: Vec<(View<'k>, Value<'k>)>,
    gather: Option<View<'k>>,
}

/// One of a thread's scales, on its way along K.
struct Scale<'k> {
    origin: Origin<'k>,
    /// Its value for the stage that is being promoted.
    now: Value<'k>,
}

enum Origin<'k> {
    /// Its offset in bytes from the tile's first scale in each stage.
    Stage(Value<'k>),
    /// Its address in K's first block, whether it has one, the bytes to the next block's, and the next stage's value.
    Global { address: Value<'k>, exists: Value<'k>, stride: Value<'k>, next: Variable<'k> },
}

/// A thread's scales for one unit of work.
struct Scales<'k> {
    /// For each operand, by the first offset in the warp's tile that has the scale.
    sides: [BTreeMap<u32, Scale<'k>>; 2],
    corner: [Value<'k>; 2],
    /// The first K of the next stage to be promoted.
    depth: Variable<'k>,
}

pub(super) struct Promotion<'k> {
    warp: Warp<'k>,
    layout: &'k Layout,
    /// The f32 accumulators of each row of blocks, block after block.
    pub promoted: Vec<Vec<Variable<'k>>>,
    /// If there are block scales: where each operand's are, and the index of the last block of K.
    sources: Option<([Source<'k>; 2], Value<'k>)>,
    scales: RefCell<Option<Scales<'k>>>,
}

impl<'k> Promotion<'k> {
    pub(super) fn new(warp: Warp<'k>, gemm: &Gemm) -> Self {
        let (k, spec, blocks) = (warp.k, warp.spec, &warp.spec.tile.blocks);
        let layout = blocks.layout.as_ref().expect("a spec promotes only accumulators whose layout is known");
        let source = |side: usize| {
            let operand = &gemm.operands[side];
            let (span, shared) = operand.scale_span().zip(rows_sharing(spec, operand, side))?;
            let scales = operand.parts.iter().flat_map(|part| &part.scales);
            let views = scales
                .map(|it| (View::new(k, it), k.argument(it.size[0] as u32 - 1).named("last_scale_row")))
                .collect();
            Some(Source { span, shared, views, gather: None })
        };
        let sources = source(0).zip(source(1)).map(|(a, b)| {
            let mut sources = [a, b];
            for (source, operand) in sources.iter_mut().zip(&gemm.operands) {
                source.gather = operand.rows.scale_gather.as_ref().map(|indices| View::new(k, indices));
            }
            (sources, k.argument((gemm.size[2] as u32).div_ceil(BLOCK) - 1).named("last_k_block"))
        });
        let row = |_| (0..blocks.count[1] * layout.slot_count()).map(|_| k.variable(Type::F32, 0)).collect();
        let promoted = (0..blocks.count[0]).map(row).collect();
        Self { warp, layout, promoted, sources, scales: RefCell::default() }
    }

    pub(super) fn clear(&self) {
        self.promoted.iter().flatten().for_each(|accumulator| accumulator.set(0));
    }

    pub(super) fn start(&self, work: &Work<'k>) {
        let Some((sources, _)) = &self.sources else { return };
        let sides = [0, 1].map(|side| {
            let offsets = scale_offsets(self.warp.spec, self.layout, side, sources[side].shared);
            offsets.into_iter().map(|at| (at, self.locate(&sources[side], &work.tile, side, at))).collect()
        });
        let depth = self.warp.k.variable(Type::U32, work.k_start);
        self.scales.replace(Some(Scales { sides, corner: work.tile.corner, depth }));
        self.prefetch_scales();
    }

    /// The scale of this thread's accumulators at `offset` along `side` of `tile`. Past an edge, it is the last row's.
    fn locate(&self, source: &Source<'k>, tile: &OutputTile<'k>, side: usize, offset: u32) -> Scale<'k> {
        let (warp @ Warp { k, .. }, interleaving) = (self.warp, self.warp.spec.interleavings[side]);
        let (part, zero, now) =
            (offset / interleaving.run, k.constant(Type::U32, 0), k.constant(Type::F32, 0));
        let (own, first) = (warp.lane_row(side), warp.first_row(tile, side));
        let mut row = first + if source.shared == 1 { own } else { zero } + offset % interleaving.run;
        if let Some(staged) = self.warp.stages.layout.block_scales[side] {
            return Scale { origin: Origin::Stage(staged.place(part, tile.corner[side], row)), now };
        }
        if let Some(indices) = &source.gather {
            let at = indices.window(&tile.batch, [row, zero]);
            let index = k.load(Space::Global, indices.dtype, at.address([0, 0]), at.contains([0, 0]));
            row = index.to(Type::I64).to(Type::U64).min(u32::MAX).to(Type::U32);
        }
        let (view, last) = &source.views[part as usize];
        let address = view.window(&tile.batch, [(row / source.span).min(*last), zero]).address([0, 0]);
        // A gathered row that does not exist is zeros, even where the last row's scale is NaN.
        let (is_stored, next) = ((row / source.span).le(*last), k.variable(Type::F32, 0));
        let exists = if source.gather.is_some() { is_stored } else { k.constant(Type::Bool, true) };
        Scale { origin: Origin::Global { address, exists, stride: view.strides[1], next }, now }
    }

    pub(super) fn prefetch_scales(&self) {
        let (Some((_, last)), Some(scales)) = (&self.sources, &*self.scales.borrow()) else { return };
        let block = (scales.depth.get() / BLOCK).min(*last).to(Type::I64);
        for scale in scales.sides.iter().flat_map(BTreeMap::values) {
            if let Origin::Global { address, exists, stride, next } = scale.origin {
                next.set(self.warp.k.load(Space::Global, DType::F32, address + block * stride, exists));
            }
        }
    }

    /// Makes the scales of `stage` the current ones.
    fn take_scales(&self, stage: Value<'k>) {
        let Some(Scales { sides, corner, depth }) = &mut *self.scales.borrow_mut() else { return };
        let start = depth.get();
        for (side, scales) in sides.iter_mut().enumerate() {
            let (first, staged) =
                (self.warp.stages.scales(stage), self.warp.stages.layout.block_scales[side]);
            let first = staged.map_or(first, |staged| first + staged.corners(corner[side], start).1);
            // A lane's columns lie side by side in twos, and each read takes a cycle of shared memory from the multiplies.
            let together = 1 + usize::from(side == 1 && staged.is_some_and(|staged| staged.in_pairs));
            for scales in Vec::from_iter(scales.values_mut()).chunks_mut(together) {
                let values = match scales[0].origin {
                    Origin::Stage(place) => {
                        let words =
                            self.warp.k.load_words(Space::Shared, first + place, 4 * together as u32, true);
                        Element::split(DType::F32, &words, together)
                            .into_iter()
                            .map(|it| it.number(DType::F32))
                            .collect()
                    }
                    Origin::Global { next, .. } => vec![next.get()],
                };
                scales.iter_mut().zip(values).for_each(|(scale, value)| scale.now = value);
            }
        }
        depth.set(start + self.warp.stages.layout.k_tile);
    }

    /// Adds the accumulators of `partial` in some `rows` and `columns` of blocks to the promoted ones, once `wait`
    /// returns. The products of the scales are formed before that, while the multiplies still run.
    pub(super) fn promote(
        &self,
        partial: &dyn Multiplier<'k>,
        stage: Value<'k>,
        [rows, columns]: [Range<u32>; 2],
        wait: impl FnOnce(),
    ) {
        if (rows.start, columns.start) == (0, 0) {
            self.take_scales(stage);
        }
        let (slots, scales) = (self.layout.slot_count(), self.scales.borrow());
        let scale = |row: u32, index: u32| {
            let ((sources, _), scales) = self.sources.as_ref().zip(scales.as_ref())?;
            let offsets = self.warp.spec.tile.blocks.offset(self.layout, row, index);
            let shared = sources.each_ref().map(|source| source.shared);
            let [a, b] =
                [0, 1].map(|side| scales.sides[side][&(offsets[side] / shared[side] * shared[side])].now);
            Some(a * b)
        };
        let indices = columns.start * slots..columns.end * slots;
        let of_row = |row| Vec::from_iter(indices.clone().map(|index| scale(row, index)));
        let scales: Vec<_> = rows.clone().map(of_row).collect();
        wait();
        for (row, scales) in rows.zip(scales) {
            let Accumulators::Registers(terms) = partial.accumulators(row, columns.clone()) else {
                unreachable!("the layout is known")
            };
            let promoted = &self.promoted[row as usize][indices.start as usize..];
            for ((accumulator, term), scale) in promoted.iter().zip(terms).zip(scales) {
                let (term, before) = (term.to(Type::F32), accumulator.get());
                accumulator.set(scale.map_or_else(|| before + term, |scale| term.mul_add(scale, before)));
            }
        }
        partial.clear();
    }

    pub(super) fn accumulators(&self, row: u32, columns: Range<u32>) -> Accumulators<'k> {
        let [start, end] =
            [columns.start, columns.end].map(|column| (column * self.layout.slot_count()) as usize);
        Accumulators::Registers(self.promoted[row as usize][start..end].iter().map(|it| it.get()).collect())
    }
}
