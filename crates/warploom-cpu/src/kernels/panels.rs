//! Packs the operands of a micro-kernel: the one that it reads as vectors into panels, and the other into rows.

use crate::decode::PanelWriter;
use crate::micro::{A_PITCH, DEPTH, MicroKernel};
use crate::operand::{Operand, Stage};
use crate::pack::{Layout, Packer};
use crate::planes;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::sign_flip::SignFlip;
use crate::simd::{InstructionSet, MAX_LANES, Simd, l2_bytes, with_isa};
use crate::view::{View, pieces};

/// Up to this size, a tile's part of an operand stays packed for the whole of K. The rest of L2 is for what streams by.
pub(super) fn kept_bytes() -> usize {
    l2_bytes() - (640 << 10)
}

/// The layout of a micro-kernel's operands.
pub(super) struct Panels {
    micro: &'static MicroKernel,
    packer: Packer,
}

impl Panels {
    pub(super) fn new(set: InstructionSet, micro: &'static MicroKernel) -> Self {
        Self { micro, packer: micro.packer(set) }
    }

    /// The steps in a slice of K.
    pub(super) fn depth(&self) -> usize {
        if self.micro.has_planes { planes::DEPTH } else { DEPTH * self.packer.word_steps() }
    }

    /// The words that hold `steps` steps of K, with their padding.
    pub(super) fn words(&self, steps: usize) -> usize {
        if self.micro.has_planes { planes::words(steps) } else { self.unsplit_words(steps) }
    }

    /// As [`words`](Self::words), before any planes are split off.
    fn unsplit_words(&self, steps: usize) -> usize {
        steps.div_ceil(self.packer.word_steps()).next_multiple_of(self.micro.word_granule)
    }

    /// The bytes of the panels for `columns` columns and a slice of `k`.
    pub(super) fn bytes(&self, columns: usize, k: usize) -> usize {
        columns.next_multiple_of(self.micro.lanes)
            * self.words(k.min(self.depth()))
            * self.packer.word_bytes()
    }

    /// The scratch that [`stage`](Self::stage) takes.
    pub(super) fn stage_bytes(&self, k: usize) -> usize {
        Stage::bytes(self.packer, self.micro.tile[1].min(MAX_LANES), k.min(self.depth()))
    }

    /// The stage through which a slice of `k` is packed.
    pub(super) fn stage<'a>(&self, k: usize, scratch: &mut Scratch<'a>) -> Stage<'a> {
        Stage::new(self.packer, self.micro.tile[1].min(MAX_LANES), k.min(self.depth()), scratch)
    }

    /// Packs `rows`, which have at most a slice of K, [`A_PITCH`] words apart. `load` converts them to the packer's
    /// element, and its answer, whether they [would flush](Packer::would_flush), is returned.
    pub(super) fn pack_rows(
        &self,
        rows: Operand,
        target: &mut [u8],
        load: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        if !self.micro.has_planes {
            return load(target);
        }
        let (set, pitch) = (self.packer.set, A_PITCH * self.packer.word_bytes());
        if let Some(rows) = rows.plain().filter(|rows| self.is_ready(*rows)) {
            planes::split_rows(set, rows, target, pitch);
        } else {
            load(target);
            planes::split_rows_in_place(set, rows.shape(), target, pitch);
        }
        false
    }

    /// Whether `rows` are dense, and need no conversion.
    fn is_ready(&self, rows: View) -> bool {
        rows.has_dense_rows() && self.packer.keeps(rows.dtype())
    }

    /// Makes full `sums` of this `shape`, whose rows are `pitch` sums apart, those of the operands as they are stored.
    /// Returns whether the micro-kernel had the range for them.
    pub(super) fn restore(&self, shape: [usize; 2], sums: &mut [u8], pitch: usize) -> bool {
        !self.micro.has_planes || planes::unscale(self.packer.set, shape, sums, pitch)
    }

    /// Packs the rows of `b`, which has at most a slice of K, as the columns of `panels`, and gives the part that they
    /// fill.
    pub(super) fn pack<'p>(
        &self,
        b: Operand,
        flip: Option<SignFlip>,
        stage: &mut Stage,
        panels: &'p mut [u8],
    ) -> &'p [u8] {
        let ([columns, depth], width, set) = (b.shape(), self.micro.tile[1], self.packer.set);
        let panels = &mut panels[..self.bytes(columns, depth)];
        if !self.micro.has_planes {
            self.pack_unsplit(b, flip, stage, panels);
            return panels;
        }
        let (is_whole, mut done) = (depth.is_multiple_of(planes::RUN), 0);
        if let Some(steps) = b
            .plain()
            .map(View::transposed)
            .filter(|steps| is_whole && columns >= width && self.is_ready(*steps))
        {
            done = columns / width * width;
            planes::split_steps(set, steps.part(0..depth, 0..done), &mut panels[..self.bytes(done, depth)]);
        }
        // Each of the others is split while it is still in L1.
        for these in pieces(columns, width).skip(done / width) {
            let panel = &mut panels[self.bytes(these.start, depth)..self.bytes(these.end, depth)];
            self.pack_unsplit(b.part(these, 0..depth), None, stage, panel);
            planes::split_panel(set, depth, panel, panel.len() / self.words(depth));
        }
        panels
    }

    /// As [`pack`](Self::pack), but splits off no planes.
    fn pack_unsplit(&self, b: Operand, flip: Option<SignFlip>, stage: &mut Stage, panels: &mut [u8]) {
        let ([columns, depth], width, packer) = (b.shape(), self.micro.tile[1], self.packer);
        let (words, word, padded) =
            (self.unsplit_words(depth), packer.word_bytes(), columns.next_multiple_of(self.micro.lanes));
        let panels = &mut panels[..padded * words * word];
        if depth == 0 {
            return;
        }
        // Where a column starts, and the bytes from one of its words to the next.
        let place = |column: usize| {
            let first = column / width * width;
            ((first * words + column - first) * word, width.min(padded - first) * word)
        };
        if columns < padded {
            // Sums beyond the edge are dropped, but stale subnormals there would slow or stop the product.
            panels[columns / width * width * words * word..].fill(0);
        }
        if let Some(steps) = b.plain().map(View::transposed).filter(View::has_dense_rows) {
            let (word_steps, mask) = (packer.word_steps(), flip.map_or(0, |_| SignFlip::MASK));
            let (whole, layout) =
                (padded / width * width, Layout { pitch: width * word, width, stride: width * words * word });
            if whole > 0 {
                packer.interleave(steps.part(0..depth, 0..whole.min(columns)), mask, panels, layout);
            }
            if whole < columns {
                let (start, pitch) = place(whole);
                packer.interleave(
                    steps.part(0..depth, whole..columns),
                    mask,
                    &mut panels[start..],
                    Layout::rows(pitch),
                );
            }
            for (start, pitch) in (0..columns).step_by(width).map(place) {
                panels[start..][depth.div_ceil(word_steps) * pitch..words * pitch].fill(0);
            }
        } else if b.is_unpacked() {
            let mut writer = PanelWriter::ZEROS;
            for these in pieces(columns, width.min(MAX_LANES)) {
                let codes = b.part(these.clone(), 0..depth).codes().expect("the operand holds codes");
                let (start, pitch) = place(these.start);
                let shape = [words, these.len().next_multiple_of(self.micro.lanes)];
                writer.write(packer, &codes, shape, &mut panels[start..], pitch);
            }
        } else {
            // Whole squares that need no change are transposed from where they lie.
            let is_ready =
                flip.is_none() && packer.keeps(b.dtype()) && packer.bytes(depth).is_multiple_of(CACHE_LINE);
            let (side, in_place) = (width.min(MAX_LANES), b.in_place().filter(|_| is_ready));
            let whole = in_place.map_or(0, |(rows, row_pitch)| {
                for column in (0..columns / side).map(|index| index * side) {
                    let (start, pitch) = place(column);
                    packer.transpose(
                        &rows[column * row_pitch..],
                        row_pitch,
                        [side, words],
                        &mut panels[start..],
                        pitch,
                    );
                }
                columns / side * side
            });
            let stage_pitch = stage.pitch;
            b.part(whole..columns, 0..depth).stage(packer, stage, &mut |columns, staged| {
                let (filled, rest) = staged.split_at_mut(columns.len() * stage_pitch);
                flip.inspect(|flip| flip.apply(filled));
                rest.fill(0);
                let (start, pitch) = place(whole + columns.start);
                packer.transpose(staged, stage_pitch, [columns.len(), words], &mut panels[start..], pitch);
            });
        }
        if self.micro.pairs_words {
            for (start, pitch) in (0..columns).step_by(width).map(place) {
                with_isa!(packer.set, |isa| pair_words(isa, &mut panels[start..][..words * pitch], pitch));
            }
        }
    }
}

/// Makes the [pairs](MicroKernel::pairs_words) of a `panel` whose rows are `pitch` bytes apart.
fn pair_words<I: Simd<i32>>(isa: I, panel: &mut [u8], pitch: usize) {
    for rows in panel.chunks_exact_mut(2 * pitch) {
        let (first, second) = rows.split_at_mut(pitch);
        for (first, second) in
            bytemuck::cast_slice_mut(first).iter_mut().zip(bytemuck::cast_slice_mut(second))
        {
            [*first, *second] = isa.interleave(*first, *second);
        }
    }
}
