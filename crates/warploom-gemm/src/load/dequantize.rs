//! Dequantising in a loader's threads. Each task is 16 bytes of one row's low plane, which share one scale.

use warploom_core::{DType, Sidecar};
use warploom_kernel::{Builder, Type, Variable};

use crate::decode::{self, Stored};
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
    /// Each part's sidecars, part after part.
    views: Vec<(Sidecar, View<'k>)>,
    group_size: Divisor<'k>,
}

/// The sidecars on their way along K, in step with the codes.
pub(super) struct ScaleStream<'a, 'k> {
    dequantizer: &'a Dequantizer<'k>,
    windows: Vec<Window<'k>>,
    /// The current tile's first K.
    start: Variable<'k>,
    /// For each task, its words of each window, between fetch and commit.
    held: Vec<Vec<Vec<Variable<'k>>>>,
}

impl<'k> Dequantizer<'k> {
    /// The dequantiser for `operand`, which is on `side`, if it holds codes.
    pub(super) fn new(k: &'k Builder, operand: &Operand, stages: &StageLayout, side: usize) -> Option<Self> {
        let (codes, sidecars) = (operand.codes()?, operand.parts.iter().flat_map(Part::named_sidecars));
        Some(Self {
            k,
            codes,
            side,
            staged: stages.tiles[side].dtype,
            k_tile: stages.k_tile,
            interleaving: stages.interleavings[side],
            views: sidecars.map(|(sidecar, tensor)| (sidecar, View::new(k, tensor))).collect(),
            group_size: Divisor::new(k, "group_size", codes.group_size),
        })
    }

    /// Starts at the first tile of `work`, for a thread with `tasks` tasks.
    pub(super) fn start<'a>(&'a self, work: &Work<'k>, tasks: usize) -> ScaleStream<'a, 'k> {
        let corner = [work.tile.corner[self.side], self.k.constant(Type::U32, 0)];
        let words = |(_, view): &(_, View)| {
            (0..view.dtype.bytes().div_ceil(4)).map(|_| self.k.variable(Type::U32, 0)).collect()
        };
        ScaleStream {
            dequantizer: self,
            held: (0..tasks).map(|_| self.views.iter().map(words).collect()).collect(),
            windows: self.views.iter().map(|(_, view)| view.window(&work.tile.batch, corner)).collect(),
            start: self.k.variable(Type::U32, work.k_start),
        }
    }
}

impl<'k> ScaleStream<'_, 'k> {
    /// Moves on to the next tile along K.
    pub(super) fn advance(&self) {
        self.start.set(self.start.get() + self.dequantizer.k_tile);
    }

    /// Starts to load the sidecars for `task`, whose bytes of codes are at `cells`.
    pub(super) fn fetch(&self, task: usize, cells: &Cells<'k>) {
        let Dequantizer { codes, interleaving, views, group_size, .. } = self.dequantizer;
        let depth = self.start.get() + (cells.origin()[1] + cells.offsets[0][1]) * codes.per_byte();
        let at = [
            interleaving.source(cells.origin()[0] + cells.offsets[0][0]).1,
            depth,
            group_size.divide(depth).0,
        ];
        for ((held, &window), (sidecar, view)) in self.held[task].iter().zip(&self.windows).zip(views) {
            let words = decode::fetch(codes.code, (*sidecar, view.dtype), window, at);
            held.iter().zip(words).for_each(|(held, word)| held.set(word));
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
        let (code, scale_type, per_byte) = (codes.code, views[0].1.dtype, codes.per_byte());
        let (part, _) = interleaving.source(cells.origin()[0] + cells.offsets[0][0]);
        let values = |words: &[Variable<'k>]| Vec::from_iter(words.iter().map(|word| word.get()));
        let held: Vec<_> = self.held[task].iter().map(|words| values(words)).collect();
        let (kinds, mut stored) = (held.len() / interleaving.parts as usize, Stored::default());
        for (kind, (sidecar, _)) in views[..kinds].iter().enumerate() {
            let of_parts =
                |word: usize| Vec::from_iter(held[kind..].iter().step_by(kinds).map(|it| it[word]));
            stored.set(*sidecar, (0..held[kind].len()).map(|word| part.select(&of_parts(word))).collect());
        }

        let (mut weights, count) = (
            decode::vector(code, stored.scale_and_minimum(code, scale_type), &values(words), &stored),
            code.vector(),
        );
        if code.weight_type(scale_type).bytes() < staged.bytes() {
            weights = k.unpack(scale_type, &k.pack(scale_type, &weights), count);
        }

        let [corner, lane] = [cells.corner, cells.lane].map(|[row, byte]| [row, byte * per_byte]);
        let [row, byte] = cells.offsets[0];
        let offsets = (0..count).map(|index| [row, byte * per_byte + index]).collect();
        let cells = Cells { corner, lane, offsets, run: [1, count], quad: None };
        (cells, Element::pack(staged, &weights))
    }
}
