//! Multiplying: from a stage's two tiles to each warp's accumulators.
//!
//! A warp's share of each operand is a few *fragments* for each inner step along K, so that one set of K loops serves
//! every instruction. Its accumulators are a grid of *blocks*, so that one set of epilogues does too.

mod accumulate;
mod atoms;
mod dequantize;
mod exchange;
mod fma;
mod planes;
mod promote;
mod rounded;
mod spec;

use std::ops::Range;

use warploom_kernel::{Builder, Descriptor, Fragment, Type, Value, Variable};

pub(crate) use accumulate::Confined;
pub use accumulate::{Accumulate, MinPlus};
use atoms::AtomMultiplier;
pub(crate) use atoms::vector_depth;
use dequantize::{Dequantizer, Encoded};
use fma::FmaMultiplier;
use planes::Planes;
use promote::Promotion;
use spec::Unit;
pub(crate) use spec::{Blocks, MmaSpec, WarpTile, atom_input, atom_of, atoms_of, requirements};

use crate::problem::Gemm;
use crate::schedule::{OutputTile, Work};
use crate::stage::Stages;
use crate::tile::View;

/// Some rows of one operand for one inner step, ready for one or more instructions.
#[derive(Clone)]
pub(crate) enum OperandFragment<'k> {
    Registers(Vec<Value<'k>>),
    /// Cooperative matrices, whose layout only the driver knows.
    Opaque(Vec<Fragment<'k>>),
    /// The rows stay in shared memory.
    Descriptors(Vec<Descriptor<'k>>),
}

impl<'k> OperandFragment<'k> {
    /// What it holds in ordinary registers.
    pub(crate) fn registers(&self) -> &[Value<'k>] {
        if let Self::Registers(values) = self { values } else { &[] }
    }
}

/// Neighbouring fragments of one operand: the index of the first among the warp's, and the fragments.
pub(crate) type Fragments<'a, 'k> = (u32, &'a [OperandFragment<'k>]);

/// Neighbouring blocks of accumulators, one after the other.
pub(crate) enum Accumulators<'k> {
    /// In the slots of a block's layout.
    Registers(Vec<Value<'k>>),
    Opaque(Vec<Fragment<'k>>),
}

impl Accumulators<'_> {
    /// These blocks, and then those of `next`.
    pub(crate) fn followed_by(self, next: Self) -> Self {
        match (self, next) {
            (Self::Registers(first), Self::Registers(next)) => Self::Registers([first, next].concat()),
            (Self::Opaque(first), Self::Opaque(next)) => Self::Opaque([first, next].concat()),
            _ => unreachable!("a warp's accumulators are all of one kind"),
        }
    }
}

/// Where a lane keeps one accumulator.
#[derive(Clone, Copy)]
enum Register<'k> {
    Variable(Variable<'k>),
    Slot(Fragment<'k>, u32),
    /// A slot of f64 that stands for an f32.
    WideSlot(Fragment<'k>, u32),
}

impl<'k> Register<'k> {
    fn get(self) -> Value<'k> {
        match self {
            Self::Variable(variable) => variable.get(),
            Self::Slot(fragment, slot) => fragment.get(slot),
            Self::WideSlot(fragment, slot) => fragment.get(slot).to(Type::F32),
        }
    }

    fn set(self, value: Value<'k>) {
        match self {
            Self::Variable(variable) => variable.set(value),
            Self::Slot(fragment, slot) => fragment.set(slot, value),
            Self::WideSlot(fragment, slot) => fragment.set(slot, value.to(Type::F64)),
        }
    }
}

/// What a matrix unit, or a thread's FMAs, must do. [`Mma`] has each method's meaning.
trait Multiplier<'k> {
    fn clear(&self);
    fn load(&self, side: usize, index: u32, stage: Value<'k>, inner: u32) -> OperandFragment<'k>;
    fn multiply(&self, a: Fragments<'_, 'k>, b: Fragments<'_, 'k>, keep: Value<'k>);
    fn accumulators(&self, row: u32, columns: Range<u32>) -> Accumulators<'k>;
    fn registers(&self) -> Vec<Register<'k>>;
}

/// A multiplying warp: what it multiplies, and its coordinates among its consumer's warps, which count down M first.
#[derive(Clone, Copy)]
pub(crate) struct Warp<'k> {
    pub k: &'k Builder,
    pub spec: &'k MmaSpec,
    pub stages: Stages<'k>,
    /// Its index in the block.
    pub index: Value<'k>,
    /// In the block's tile: the corner of its warpgroup's accumulators, and that of its own first block.
    pub warpgroup_corner: [Value<'k>; 2],
    pub corner: [Value<'k>; 2],
    /// Which slice of each stage's K it multiplies, and its index among the warps that take that slice.
    pub k_slice: Value<'k>,
    pub in_slice: Value<'k>,
}

impl<'k> Warp<'k> {
    pub(crate) fn new(spec: &'k MmaSpec, stages: Stages<'k>, warp: Value<'k>) -> Self {
        let ([tall, wide, slices], WarpTile { warpgroup, span, blocks, .. }) = (spec.warps, &spec.tile);
        let warpgroup_corner = [warp % tall / *warpgroup * span[0], warp / tall % wide * span[1]];
        Self {
            k: warp.builder(),
            spec,
            stages,
            index: warp,
            warpgroup_corner,
            corner: [warpgroup_corner[0] + warp % *warpgroup * blocks.rows, warpgroup_corner[1]],
            k_slice: warp / (tall * wide) % slices,
            in_slice: warp % (tall * wide),
        }
    }

    /// The row of the operand on `side` at which its warpgroup's share of `tile` starts.
    fn first_row(&self, tile: &OutputTile<'k>, side: usize) -> Value<'k> {
        tile.corner[side] + self.warpgroup_corner[side] / self.spec.interleavings[side].parts
    }

    /// The rows along `side` from [`Self::first_row`] to this lane's first accumulator.
    fn lane_row(&self, side: usize) -> Value<'k> {
        let layout =
            self.spec.tile.blocks.layout.as_ref().expect("a lane of an opaque accumulator has no rows");
        self.corner[side] - self.warpgroup_corner[side] + layout.origin(self.k.lane())[side]
    }

    /// Where its warpgroup's share of the tile on `side` starts in a stage.
    fn in_stage(&self, side: usize) -> [Value<'k>; 2] {
        [self.warpgroup_corner[side], self.k_slice * (self.spec.inner_steps * self.spec.k_inner)]
    }
}

/// One warp's multiplies, with any dequantising before them and any promoting after them.
pub(crate) struct Mma<'k> {
    pub spec: &'k MmaSpec,
    pub warp: Warp<'k>,
    multiplier: Box<dyn Multiplier<'k> + 'k>,
    dequantizer: Option<Dequantizer<'k>>,
    promotion: Option<Promotion<'k>>,
    planes: Option<Planes<'k>>,
    /// The scale of each row of the activations, if those are rounded.
    row_scales: Option<View<'k>>,
}

impl<'k> Mma<'k> {
    /// `step` replaces the multiply-add, if the caller gave one. `exchange` is the address of the spec's shared memory.
    pub(crate) fn new(
        warp: Warp<'k>,
        gemm: &Gemm,
        step: Option<&'k dyn Accumulate>,
        exchange: Option<Value<'k>>,
    ) -> Self {
        let unit = || -> Box<dyn Multiplier<'k>> {
            match &warp.spec.unit {
                Unit::Atom(atom) => Box::new(AtomMultiplier::new(warp, atom, exchange)),
                Unit::Fma(map) => Box::new(FmaMultiplier::new(warp, *map, step)),
            }
        };
        let multiplier = unit();
        let dequantizer = Dequantizer::new(warp, &gemm.operands[0]);
        let promotion = warp.spec.promotes.then(|| Promotion::new(warp, gemm));
        let planes = warp.spec.in_planes.then(|| Planes::new(warp, gemm, unit()));
        let row_scales = gemm.operands[1].parts[0].scales.as_ref().filter(|_| dequantizer.is_some());
        let row_scales = row_scales.map(|scales| View::new(warp.k, scales));
        Self { spec: warp.spec, warp, multiplier, dequantizer, promotion, planes, row_scales }
    }

    /// Zeroes the accumulators. Asynchronous atoms do that in their first [`Self::multiply`] instead.
    pub(crate) fn clear(&self) {
        self.multiplier.clear();
        self.promotion.iter().for_each(Promotion::clear);
        self.planes.iter().for_each(|planes| planes.cross.clear());
    }

    /// Finds the block scales of `work`, if there are any, and starts to load the first.
    pub(crate) fn start(&self, work: &Work<'k>) {
        self.promotion.iter().for_each(|promotion| promotion.start(work));
    }

    /// Reads fragment number `index` of the operand on `side`, for step `inner` of `stage`.
    pub(crate) fn load(&self, side: usize, index: u32, stage: Value<'k>, inner: u32) -> OperandFragment<'k> {
        match (&self.dequantizer, &self.planes) {
            (Some(dequantizer), _) if side == 0 => dequantizer.load(index, stage, inner),
            (_, Some(planes)) => planes.load(side, index, stage, inner),
            _ => self.multiplier.load(side, index, stage, inner),
        }
    }

    /// Reads fragment number `index` of a quantised A, for step `inner` of `stage`, and leaves it to be
    /// [decoded](Self::decode).
    pub(crate) fn fetch(&self, index: u32, stage: Value<'k>, inner: u32) -> Encoded<'k> {
        self.dequantizer().fetch(index, stage, inner)
    }

    /// Takes the arithmetic of a quantised A's addresses out of the K loop that follows, at the price of a few registers.
    pub(crate) fn locate_codes(&self) {
        self.dequantizer().locate();
    }

    /// The fragment of A that `encoded` stands for.
    pub(crate) fn decode(&self, encoded: &Encoded<'k>) -> OperandFragment<'k> {
        self.dequantizer().decode(encoded)
    }

    fn dequantizer(&self) -> &Dequantizer<'k> {
        self.dequantizer.as_ref().expect("the stages hold codes")
    }

    /// Accumulates the product of each of `a` with each of `b`. An asynchronous atom overwrites its accumulators
    /// instead, unless `keep` holds.
    pub(crate) fn multiply(&self, a: Fragments<'_, 'k>, b: Fragments<'_, 'k>, keep: Value<'k>) {
        if self.planes.is_none() {
            return self.multiplier.multiply(a, b, keep);
        }
        self.multiply_high(a, b, keep);
        self.multiply_cross(a, b, keep);
    }

    /// The part of [`Self::multiply`] that takes the high planes of both `a` and `b`, and is promoted.
    pub(crate) fn multiply_high(&self, a: Fragments<'_, 'k>, b: Fragments<'_, 'k>, keep: Value<'k>) {
        Planes::multiply(&*self.multiplier, [a, b], [0, 0], keep);
    }

    /// The part of [`Self::multiply`] that takes the high plane of one of `a` and `b`, and the low plane of the other.
    pub(crate) fn multiply_cross(&self, a: Fragments<'_, 'k>, b: Fragments<'_, 'k>, keep: Value<'k>) {
        let cross = &*self.planes.as_ref().expect("only planes have cross terms").cross;
        Planes::multiply(cross, [a, b], [0, 1], keep);
        Planes::multiply(cross, [a, b], [1, 0], keep | true);
    }

    /// Joins the terms of `tile` after its K loop, if it is in planes. Then gives whether this thread's guard fails.
    pub(crate) fn join_planes(&self, tile: &OutputTile<'k>) -> Option<Value<'k>> {
        Some(self.planes.as_ref()?.finish(tile, &self.promotion.as_ref()?.promoted))
    }

    /// Ends `stage` for some rows and columns of `blocks`, promoting them if this product does. `wait` must
    /// return once their multiplies are complete.
    pub(crate) fn end_stage(&self, stage: Value<'k>, blocks: [Range<u32>; 2], wait: impl FnOnce()) {
        match &self.promotion {
            Some(promotion) => promotion.promote(&*self.multiplier, stage, blocks, wait),
            None => wait(),
        }
    }

    /// Starts to load the next stage's block scales from global memory, after this stage's first [`Self::end_stage`].
    pub(crate) fn prefetch_scales(&self) {
        self.promotion.iter().for_each(Promotion::prefetch_scales);
    }

    /// All of this lane's accumulators after a K loop, in an order of their own.
    pub(crate) fn sums(&self) -> Vec<Value<'k>> {
        self.registers().into_iter().map(Register::get).collect()
    }

    /// Adds `terms`, the [sums](Self::sums) of another range of K, to those of this lane.
    pub(crate) fn add_to_sums(&self, terms: &[Value<'k>]) {
        self.registers().into_iter().zip(terms).for_each(|(held, &term)| held.set(held.get() + term));
    }

    /// Replaces this lane's [sums](Self::sums).
    pub(crate) fn set_sums(&self, sums: impl Iterator<Item = Value<'k>>) {
        self.registers().into_iter().zip(sums).for_each(|(held, sum)| held.set(sum));
    }

    /// The number of this lane's [sums](Self::sums).
    pub(crate) fn sum_count(&self) -> usize {
        self.registers().len()
    }

    /// The type of the [sums](Self::sums).
    pub(crate) fn sum_type(&self) -> Type {
        if self.spec.promotes { Type::F32 } else { Type::holding(self.spec.dtype.sum_type()) }
    }

    fn registers(&self) -> Vec<Register<'k>> {
        match &self.promotion {
            Some(promotion) => promotion.promoted.iter().flatten().copied().map(Register::Variable).collect(),
            None => self.multiplier.registers(),
        }
    }

    /// The finished accumulators of some `columns` of blocks in one `row` of them.
    pub(crate) fn accumulators(&self, row: u32, columns: Range<u32>) -> Accumulators<'k> {
        let accumulators = match &self.promotion {
            Some(promotion) => promotion.accumulators(row, columns),
            None => self.multiplier.accumulators(row, columns),
        };
        match (accumulators, self.dequantizer.as_ref().and_then(Dequantizer::correction)) {
            (Accumulators::Registers(all), Some(by)) => {
                Accumulators::Registers(all.into_iter().map(|it| it * by).collect())
            }
            (accumulators, _) => accumulators,
        }
    }
}
