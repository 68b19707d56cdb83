//! Decoding in a loader's threads. Each task is 16 bytes of one line's codes, which lie within one group.

use warploom_core::DType;
use warploom_kernel::{Builder, Type, Value, Variable};

use super::{Coding, numbers};
use crate::design::Design;
use crate::gating::Gating;
use crate::scheduler::{Divisor, Work};
use crate::tile::{Cells, Element, View, Window};

pub(crate) struct Decoder<'k> {
    k: &'k Builder,
    coding: &'k Coding,
    side: usize,
    /// The type of the stage, and K of its tile.
    staged: DType,
    depth: u32,
    gating: Option<Gating>,
    grids: Vec<Vec<View<'k>>>,
    group: Divisor<'k>,
}

/// A decoder on its way along K.
pub(crate) struct Decoding<'a, 'k> {
    decoder: &'a Decoder<'k>,
    windows: Vec<Window<'k>>,
    /// The current tile's first K.
    start: Variable<'k>,
    /// For each task, its element of each window, between fetch and commit.
    held: Vec<Vec<Variable<'k>>>,
}

impl<'k> Decoder<'k> {
    /// That of a side, if it holds codes.
    pub(crate) fn new(k: &'k Builder, design: &'k Design, side: usize) -> Option<Self> {
        let coding = design.job.coding(side)?;
        let views = |grids: &Vec<_>| grids.iter().map(|grid| View::new(k, grid)).collect();
        Some(Self {
            k,
            coding,
            side,
            staged: design.formats[side].dtype,
            depth: design.plan.tile[2],
            gating: design.gating,
            grids: coding.grids.iter().map(views).collect(),
            group: Divisor::new(k, coding.group),
        })
    }

    /// The byte of a line at which the code for so much K lies.
    pub(crate) fn byte(&self, depth: Value<'k>) -> Value<'k> {
        depth / self.coding.per_byte()
    }

    pub(crate) fn start<'a>(&'a self, work: &Work<'k>, tasks: usize) -> Decoding<'a, 'k> {
        let (k, views) = (self.k, self.grids.iter().flatten());
        let corner = [work.corner[self.side], k.constant(Type::U32, 0)];
        let registers = |_| views.clone().map(|_| k.variable(Type::U32, 0)).collect();
        Decoding {
            decoder: self,
            held: (0..tasks).map(registers).collect(),
            windows: views.map(|view| view.window(&work.batch, corner)).collect(),
            start: k.variable(Type::U32, work.start),
        }
    }

    /// Whether a task is up's, and its row in the weight's tile.
    fn source(&self, cells: &Cells<'k>) -> (Value<'k>, Value<'k>) {
        let row = cells.origin()[0] + cells.offsets[0][0];
        self.gating.map_or((self.k.constant(Type::Bool, false), row), |gating| gating.source(row))
    }
}

impl<'k> Decoding<'_, 'k> {
    /// Moves on to the next tile along K.
    pub(crate) fn advance(&self) {
        self.start.set(self.start.get() + self.decoder.depth);
    }

    /// Starts the loads of the scale and the zero point for the bytes at a task's cells.
    pub(crate) fn fetch(&self, task: usize, cells: &Cells<'k>) {
        let Decoder { coding, grids, group, .. } = self.decoder;
        let depth = self.start.get() + (cells.origin()[1] + cells.offsets[0][1]) * coding.per_byte();
        let at = [self.decoder.source(cells).1, group.divide(depth).0];
        for ((held, window), view) in self.held[task].iter().zip(&self.windows).zip(grids.iter().flatten()) {
            held.set(window.moved(at).load([0, 0], view.dtype.bytes())[0]);
        }
    }

    /// The weights in a task's four words, and their cells in the stage.
    pub(crate) fn decode(
        &self,
        task: usize,
        cells: &Cells<'k>,
        codes: &[Variable<'k>],
    ) -> (Cells<'k>, Vec<Element<'k>>) {
        let &Decoder { k, coding, staged, ref grids, .. } = self.decoder;
        let (code, scale_type, is_up) = (coding.code, grids[0][0].dtype, self.decoder.source(cells).0);
        let held: Vec<_> = self.held[task].iter().map(|held| held.get()).collect();
        let (gate, up) = (&held[..grids[0].len()], &held[held.len() - grids[0].len()..]);
        let stored: Vec<_> = gate.iter().zip(up).map(|(&gate, &up)| is_up.select(up, gate)).collect();
        let scale = k.unpack(scale_type, &stored, 1)[0];
        let zero = stored.get(1).copied().unwrap_or(k.constant(Type::U32, u32::from(code.default_zero())));

        let words: Vec<_> = codes.iter().map(|word| word.get()).collect();
        let count = 16 * coding.per_byte();
        let weight = |index: u32| {
            let (byte, bit) = code.place(index as usize);
            let bits = (words[byte / 4] >> (byte as u32 % 4 * 8 + bit)) & ((1 << code.bits()) - 1);
            numbers::weight(code, bits, scale, zero)
        };
        let mut weights: Vec<_> = (0..count).map(weight).collect();
        if scale_type.bytes() < staged.bytes() {
            weights = k.unpack(scale_type, &k.pack(scale_type, &weights), count);
        }

        let widened = |[row, byte]: [Value<'k>; 2]| [row, byte * coding.per_byte()];
        let [row, byte] = cells.offsets[0];
        let cells = Cells {
            corner: widened(cells.corner),
            lane: widened(cells.lane),
            offsets: (0..count).map(|index| [row, byte * coding.per_byte() + index]).collect(),
            run: [1, count],
            quad: None,
        };
        (cells, Element::split(staged, &k.pack(staged, &weights), count as usize))
    }
}
