//! Dequantising in the consumer warps. The weight is the kernel's A, since an atom takes that from registers.
//!
//! A stage holds the codes as they are stored, with their scales and zero points. A row's words are already in the
//! order of an atom's lanes, so one `ldmatrix` gives each lane its own codes.

use warploom_core::{DType, Result};
use warploom_kernel::{Digit, Layout, Role, Space, Type, Value};

use super::{MmaSpec, OperandFragment, Warp};
use crate::decode::Pairs;
use crate::problem::{Codes, Operand, RUN};
use crate::stage::CodeScales;
use crate::tile::{Cells, Element};

/// Four lanes share each of 8 rows, with `run` neighbouring elements each; then come 8 more rows, and more `runs`.
fn quads(run: u32, runs: u32) -> Layout {
    Layout::new(
        [Digit::columns(4, run), Digit::rows(8, 1)],
        [Digit::columns(run, 1), Digit::rows(2, 8), Digit::columns(runs, 4 * run)],
    )
}

/// A thread's registers for fragments if it dequantises `codes` from stages of `k_tile`, or why it cannot.
pub(super) fn registers(spec: &MmaSpec, codes: Codes, k_tile: u32) -> Result<u32> {
    let (layout, wanted, k_inner) =
        (spec.atom().and_then(|atom| atom.layout(Role::A)), quads(2, 2), spec.k_inner);
    require!(
        layout.is_some_and(|it| it.threads.starts_with(&wanted.threads) && it.slots == wanted.slots),
        "codes are not stored in the order of this atom's lanes. Use loader=sync."
    );
    let nests =
        |length: u32| length.is_multiple_of(codes.group_size) || codes.group_size.is_multiple_of(length);
    require!(
        k_inner.is_multiple_of(RUN) && nests(k_inner) && nests(k_tile),
        "an inner step dequantises runs of {RUN} codes, and neither it nor the tile may end inside a later group; \
         kstep={k_inner} and a K of {k_tile} do not fit"
    );
    // An asynchronous atom multiplies one fragment while the next is dequantised.
    let in_flight = (spec.tile.fragments[0] * spec.inner_steps).min(2) * k_inner / 4;
    let weights = if spec.is_asynchronous() { in_flight } else { spec.tile.fragment_registers };
    Ok(weights + k_inner / (8 * codes.per_byte()))
}

pub(super) struct Dequantizer<'k> {
    warp: Warp<'k>,
    codes: Codes,
    pairs: Pairs,
    scales: &'k CodeScales,
    /// This warp's first row and K in the tile.
    corner: [Value<'k>; 2],
}

impl<'k> Dequantizer<'k> {
    /// The dequantiser for `operand`, the kernel's A, if the stages hold it as codes.
    pub(super) fn new(warp: Warp<'k>, operand: &Operand) -> Option<Self> {
        let (codes, scales) = operand.codes().zip(warp.stages.layout.code_scales.as_ref())?;
        let pairs =
            Pairs::new(codes, scales.tiles[0].dtype, operand.parts[0].zeros.is_some(), warp.spec.dtype);
        Some(Self { warp, codes, pairs, scales, corner: [warp.corner[0], warp.in_stage(0)[1]] })
    }

    /// What the finished accumulators must be multiplied by, unless that is 1.
    pub(super) fn correction(&self) -> Option<f64> {
        self.pairs.correction()
    }

    /// The scale, in both halves of a word, and the zero point at `row` and element `depth` of K in `stage`.
    fn scale_and_zero(&self, stage: Value<'k>, [row, depth]: [Value<'k>; 2]) -> (Value<'k>, Value<'k>) {
        let Self { warp: Warp { k, stages, .. }, codes, scales, .. } = *self;
        let (index, row) =
            if scales.boxes == 1 { (None, row) } else { (Some(row / scales.run), row % scales.run) };
        let read = |kind: usize| {
            let (tile, first) = (&scales.tiles[kind], stages.scales(stage) + scales.offset(kind));
            let start = index.map_or(first, |index| first + index * scales.pitch(kind));
            let address = start + tile.offset([row, depth / codes.group_size], [0, 0]);
            k.load_words(Space::Shared, address, tile.dtype.bytes(), true)[0]
        };
        let default_zero = k.constant(Type::U32, u32::from(codes.code.default_zero()));
        (self.pairs.scale(read(0)), if scales.tiles.len() > 1 { read(1) } else { default_zero })
    }

    /// Reads and dequantises fragment number `index` for step `inner` of `stage`.
    pub(super) fn load(&self, index: u32, stage: Value<'k>, inner: u32) -> OperandFragment<'k> {
        let Self { warp: Warp { k, spec, stages, .. }, codes, corner, .. } = *self;
        let (lane, per_byte, group) = (k.lane(), codes.per_byte(), codes.group_size.min(spec.k_inner));
        let [row, depth] = [corner[0] + index * spec.tile.fragment_rows[0], corner[1] + inner * spec.k_inner];
        let cells = Cells::new(&quads(4, spec.k_inner / per_byte / 16), lane, [row, depth / per_byte]);
        let words = Element::join(DType::U8, &stages.layout.tiles[0].read(stages.tiles[0] + stage, &cells));

        let (pairs_a_word, mut weights) = (2 * per_byte, Vec::new());
        for start in (0..spec.k_inner).step_by(group as usize) {
            let rows = [0, 8].map(|down| self.scale_and_zero(stage, [row + lane / 4 + down, depth + start]));
            // Four lanes with a pair each make 8 steps of K.
            for pair in start / 8..(start + group) / 8 {
                let words = &words[(pair / pairs_a_word * 2) as usize..];
                let decode =
                    |(&word, &(scale, zero))| self.pairs.weights(word, pair % pairs_a_word, scale, zero);
                weights.extend(words.iter().zip(&rows).map(decode));
            }
        }
        OperandFragment::Registers(weights)
    }
}
