//! Multiplying f32 [in planes](Gemm::in_planes), and the guard that finds the elements which that may get wrong.
//!
//! The products of the high planes are promoted after every stage, since a matrix unit truncates as it adds. The
//! cross terms are 2^11 times smaller, so they stay in a second set of the unit's accumulators throughout.

use std::collections::BTreeMap;

use warploom_core::Result;
use warploom_kernel::{Capability, Target, Type, Value, Variable};

use super::promote::scale_offsets;
use super::{Accumulators, Fragments, MmaSpec, Multiplier, OperandFragment, Warp};
use crate::problem::{Gemm, LIFT, PLANE_RUN, RowRecord};
use crate::schedule::OutputTile;
use crate::tile::View;

/// Sums of whole numbers are exact by the contract up to 2^23, and this leaves room for the planes' own error.
const LARGEST_EXACT: f64 = (1 << 25) as f64;

/// Refuses multiplies of `spec` that cannot take planes from stages of `k_tile`.
pub(super) fn check(spec: &MmaSpec, target: &Target, k_tile: u32) -> Result<()> {
    require!(
        spec.atom().is_some_and(|atom| !atom.flushes_subnormals) && target.has(Capability::Shuffles),
        "planes need shuffles, and a matrix atom that keeps f16's subnormals. Use planes=no."
    );
    require!(
        k_tile.is_multiple_of(PLANE_RUN) && PLANE_RUN.is_multiple_of(spec.k_inner) && spec.warps[2] == 1,
        "planes come in runs of {PLANE_RUN}, which must divide the tile's K and be a multiple of kstep, and take one \
         warp along K"
    );
    Ok(())
}

pub(super) struct Planes<'k> {
    warp: Warp<'k>,
    pub cross: Box<dyn Multiplier<'k> + 'k>,
    /// For each operand, each part's records.
    records: [Vec<View<'k>>; 2],
}

impl<'k> Planes<'k> {
    /// `cross` is a second multiplier like the one for the high planes.
    pub(super) fn new(warp: Warp<'k>, gemm: &Gemm, cross: Box<dyn Multiplier<'k> + 'k>) -> Self {
        let of = |side: usize| gemm.operands[side].parts.iter().flat_map(|part| &part.scales);
        Self { warp, cross, records: [0, 1].map(|side| of(side).map(|it| View::new(warp.k, it)).collect()) }
    }

    /// Fragment number `index` of the operand on `side` for step `inner` of `stage`: its high plane, then its low one.
    pub(super) fn load(&self, side: usize, index: u32, stage: Value<'k>, inner: u32) -> OperandFragment<'k> {
        let run = PLANE_RUN / self.warp.spec.k_inner;
        let plane =
            |plane: u32| self.cross.load(side, index, stage, (inner / run * 2 + plane) * run + inner % run);
        match (plane(0), plane(1)) {
            (OperandFragment::Descriptors(high), OperandFragment::Descriptors(low)) => {
                OperandFragment::Descriptors([high, low].concat())
            }
            (OperandFragment::Opaque(high), OperandFragment::Opaque(low)) => {
                OperandFragment::Opaque([high, low].concat())
            }
            (high, low) => OperandFragment::Registers([high.registers(), low.registers()].concat()),
        }
    }

    /// Has `multiplier` accumulate the product of one plane of `a` and one of `b`. `planes` says which: 0 is high.
    pub(super) fn multiply(
        multiplier: &dyn Multiplier<'k>,
        [a, b]: [Fragments<'_, 'k>; 2],
        planes: [usize; 2],
        keep: Value<'k>,
    ) {
        fn half<T: Clone>(both: &[T], plane: usize) -> Vec<T> {
            both[plane * both.len() / 2..][..both.len() / 2].to_vec()
        }
        let of = |fragments: &[OperandFragment<'k>], plane| {
            Vec::from_iter(fragments.iter().map(|fragment| match fragment {
                OperandFragment::Descriptors(both) => OperandFragment::Descriptors(half(both, plane)),
                OperandFragment::Opaque(both) => OperandFragment::Opaque(half(both, plane)),
                OperandFragment::Registers(both) => OperandFragment::Registers(half(both, plane)),
            }))
        };
        multiplier.multiply((a.0, &of(a.1, planes[0])), (b.0, &of(b.1, planes[1])), keep);
    }

    /// Turns `promoted`, the high planes' product in `tile`, into the whole product in the operands' own scale. Gives
    /// whether any of this thread's elements may be outside the contract's bound, or inexact where that needs it exact.
    pub(super) fn finish(&self, tile: &OutputTile<'k>, promoted: &[Vec<Variable<'k>>]) -> Value<'k> {
        let (k, blocks) = (self.warp.k, &self.warp.spec.tile.blocks);
        let layout = blocks.layout.as_ref().expect("a spec promotes only accumulators whose layout is known");
        let records = [0, 1].map(|side| {
            let offsets = scale_offsets(self.warp.spec, layout, side, 1).into_iter();
            BTreeMap::from_iter(offsets.map(|offset| (offset, self.record(tile, side, offset))))
        });
        let mut elements = Vec::new();
        for (promoted, row) in promoted.iter().zip(0..) {
            let Accumulators::Registers(cross) = self.cross.accumulators(row, 0..blocks.count[1]) else {
                unreachable!("the layout is known")
            };
            for ((&held, cross), index) in promoted.iter().zip(cross).zip(0..) {
                let [down, across] = blocks.offset(layout, row, index);
                let (scaled, rows) =
                    (cross.mul_add(LIFT.recip(), held.get()), [records[0][&down], records[1][&across]]);
                elements.push(Element { held, scaled, cross, rows });
            }
        }
        let concern = records.iter().flat_map(BTreeMap::values).map(|record| record.concern());
        let fails = k.variable(Type::Bool, false);
        k.when(concern.fold(k.constant(Type::I32, 0), Value::max).gt(0), || {
            fails.set(
                elements.iter().fold(k.constant(Type::Bool, false), |any, element| any | element.fails()),
            );
        });
        elements.iter().for_each(|element| element.held.set(element.value()));
        fails.get()
    }

    /// The record of this thread's row at `offset` along `side` of `tile`. A row past an edge counts as zeros.
    fn record(&self, tile: &OutputTile<'k>, side: usize, offset: u32) -> RowRecord<'k> {
        let (k, run) = (self.warp.k, self.warp.spec.interleavings[side].run);
        let at = [self.warp.first_row(tile, side) + self.warp.lane_row(side), k.constant(Type::U32, 0)];
        let (window, at) =
            (self.records[side][(offset / run) as usize].window(&tile.batch, at), [offset % run, 0]);
        let words = window.load(at, 8);
        RowRecord([
            words[0],
            window.contains(at).select(words[1], (RowRecord::FLOOR_OF_ZEROS as f32).to_bits()),
        ])
    }
}

/// One element of the product.
struct Element<'k> {
    held: Variable<'k>,
    /// Its value in the scales of its two `rows`, and the cross terms in that, still lifted.
    scaled: Value<'k>,
    cross: Value<'k>,
    rows: [RowRecord<'k>; 2],
}

impl<'k> Element<'k> {
    /// Its value, unscaled in two like steps so that neither overflows or underflows alone.
    fn value(&self) -> Value<'k> {
        let [a, b] = self.rows.map(RowRecord::factors);
        self.scaled * (a[0] * b[0]) * (a[1] * b[1])
    }

    fn fails(&self) -> Value<'k> {
        // Both terms bound `Σ|a||b|` from below, and they seldom cancel together. A NaN fails the comparison too.
        let ([a, b], witness) = (self.rows, self.cross.abs().mul_add(0.5, self.scaled.abs()));
        !witness.ge(a.floor() + b.floor())
            | (a.whole() & b.whole()).ne(0) & self.value().abs().le(LARGEST_EXACT)
    }
}
