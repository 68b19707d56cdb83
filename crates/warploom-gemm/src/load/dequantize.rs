//! Dequantising in a loader's threads. Each task is 16 bytes of one row's codes, which share one scale.

use warploom_core::DType;
use warploom_kernel::{Builder, Type, Variable};

use crate::decode;
use crate::problem::{Codes, Operand, Part};
use crate::schedule::{Divisor, Work};
use crate::stage::{Interleaving, StageLayout};
use crate::tile::{Cells, Element, View, Window};

pub(super) struct Dequantizer<'k> {
    k: &'k Builder,
    codes: Codes,
    side: usize,
    /// The type of the stage, and the K that it holds.
    staged: DType,
    k_tile: u32,
    interleaving: Interleaving,
    /// Each part's scales and any zero points, part after part.
    views: Vec<View<'k>>,
    group_size: Divisor<'k>,
}

/// The scales and zero points on their way along K, in step with the codes.
pub(super) struct ScaleStream<'a, 'k> {
    dequantizer: &'a Dequantizer<'k>,
    windows: Vec<Window<'k>>,
    /// The current tile's first K.
    start: Variable<'k>,
    /// For each task, its element of each window, between fetch and commit.
    held: Vec<Vec<Variable<'k>>>,
}

impl<'k> Dequantizer<'k> {
    /// The dequantiser for `operand`, which is on `side`, if it holds codes.
    pub(super) fn new(k: &'k Builder, operand: &Operand, stages: &StageLayout, side: usize) -> Option<Self> {
        let codes = operand.codes()?;
        Some(Self {
            k,
            codes,
            side,
            staged: stages.tiles[side].dtype,
            k_tile: stages.k_tile,
            interleaving: stages.interleavings[side],
            views: operand.parts.iter().flat_map(Part::scales_and_zeros).map(|it| View::new(k, it)).collect(),
            group_size: Divisor::new(k, "group_size", codes.group_size),
        })
    }

    /// Starts at the first tile of `work`, for a thread with `tasks` tasks.
    pub(super) fn start<'a>(&'a self, work: &Work<'k>, tasks: usize) -> ScaleStream<'a, 'k> {
        let corner = [work.tile.corner[self.side], self.k.constant(Type::U32, 0)];
        let registers = |_| self.views.iter().map(|_| self.k.variable(Type::U32, 0)).collect();
        ScaleStream {
            dequantizer: self,
            held: (0..tasks).map(registers).collect(),
            windows: self.views.iter().map(|view| view.window(&work.tile.batch, corner)).collect(),
            start: self.k.variable(Type::U32, work.k_start),
        }
    }
}

impl<'k> ScaleStream<'_, 'k> {
    /// Moves on to the next tile along K.
    pub(super) fn advance(&self) {
        self.start.set(self.start.get() + self.dequantizer.k_tile);
    }

    /// Starts to load the scale and the zero point for `task`, whose bytes of codes are at `cells`.
    pub(super) fn fetch(&self, task: usize, cells: &Cells<'k>) {
        let Dequantizer { codes, interleaving, views, group_size, .. } = self.dequantizer;
        let depth = self.start.get() + (cells.origin()[1] + cells.offsets[0][1]) * codes.per_byte();
        let at = [interleaving.source(cells.origin()[0] + cells.offsets[0][0]).1, group_size.divide(depth).0];
        for ((held, window), view) in self.held[task].iter().zip(&self.windows).zip(views) {
            held.set(window.moved(at).load([0, 0], view.dtype.bytes())[0]);
        }
    }

    /// The weights in the four `words` of `task`, whose bytes are at `cells`, and their own cells in the stage.
    pub(super) fn dequantize(
        &self,
        task: usize,
        cells: &Cells<'k>,
        words: &[Variable<'k>],
    ) -> (Cells<'k>, Vec<Element<'k>>) {
        let &Dequantizer { k, codes, staged, interleaving, ref views, .. } = self.dequantizer;
        let (code, scale_type, per_byte) = (codes.code, views[0].dtype, codes.per_byte());
        let (part, _) = interleaving.source(cells.origin()[0] + cells.offsets[0][0]);
        let held: Vec<_> = self.held[task].iter().map(|held| held.get()).collect();
        let kinds = held.len() / interleaving.parts as usize;
        let of_parts = |kind: usize| Vec::from_iter(held[kind..].iter().copied().step_by(kinds));
        let stored: Vec<_> = (0..kinds).map(|kind| part.select(&of_parts(kind))).collect();
        let scale = k.unpack(scale_type, &stored, 1)[0];
        let zero = stored.get(1).copied().unwrap_or(k.constant(Type::U32, u32::from(code.default_zero())));

        let (words, count) = (Vec::from_iter(words.iter().map(|word| word.get())), 16 * per_byte);
        let weight = |index: u32| {
            let (byte, bit) = code.place(index as usize);
            let bits = (words[byte / 4] >> (byte as u32 % 4 * 8 + bit)) & ((1 << code.bits()) - 1);
            decode::weight(code, bits, scale, zero)
        };
        let mut weights: Vec<_> = (0..count).map(weight).collect();
        if scale_type.bytes() < staged.bytes() {
            weights = k.unpack(scale_type, &k.pack(scale_type, &weights), count);
        }

        let [corner, lane] = [cells.corner, cells.lane].map(|[row, byte]| [row, byte * per_byte]);
        let [row, byte] = cells.offsets[0];
        let offsets = (0..count).map(|index| [row, byte * per_byte + index]).collect();
        let cells = Cells { corner, lane, offsets, run: [1, count], quad: None };
        (cells, Element::pack(staged, &weights))
    }
}
