//! Dequantising in the consumer warps. The weight is the kernel's A, since an atom takes that from registers.
//!
//! A stage holds the codes as they are stored, with their sidecars. A row's words are already in the
//! order of an atom's lanes, so one `ldmatrix` gives each lane its own codes.

use warploom_core::{DType, Result, Sidecar};
use warploom_kernel::{Digit, Layout, Role, Space, Value};

use super::{MmaSpec, OperandFragment, Warp};
use crate::decode::{Factors, Pairs, Stored, bytes};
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
        (spec.atom().and_then(|atom| atom.layout(Role::A)), quads(4 / spec.dtype.bytes(), 2), spec.k_inner);
    require!(
        layout.is_some_and(|it| it.threads.starts_with(&wanted.threads) && it.slots == wanted.slots),
        "codes are not stored in the order of this atom's lanes. Use loader=sync."
    );
    let nests =
        |length: u32| length.is_multiple_of(codes.group_size) || codes.group_size.is_multiple_of(length);
    let (run, subscales) = (codes.code.run() as u32, codes.code.record().subscales);
    let depth = subscales.map_or(run, |_| codes.depth(Sidecar::Subscales));
    require!(
        k_tile.is_multiple_of(depth),
        "a stage holds the subscales of {depth} steps of K at a time, not of {k_tile}"
    );
    require!(
        k_inner.is_multiple_of(run) && nests(k_inner) && nests(k_tile),
        "an inner step dequantises runs of {run} codes, and neither it nor the tile may end inside a later group; \
         kstep={k_inner} and a K of {k_tile} do not fit"
    );
    if spec.promotes {
        // A row of fragments is held for the whole stage.
        return Ok(spec.inner_steps * k_inner / 8);
    }
    // An asynchronous atom multiplies one fragment while the next is dequantised.
    let in_flight = (spec.tile.fragments[0] * spec.inner_steps).min(2) * k_inner / 4;
    let weights = if spec.is_asynchronous() { in_flight } else { spec.tile.fragment_registers };
    Ok(weights + encoded_registers(codes, k_inner))
}

/// About the registers of an [`Encoded`] fragment of `k_inner` steps of `codes`.
pub(super) fn encoded_registers(codes: Codes, k_inner: u32) -> u32 {
    let sidecars = if codes.code.is_rounded() { 0 } else { k_inner / 16 * (1 + codes.code.high_bits()) };
    k_inner / (8 * codes.per_byte()) + sidecars
}

/// A lane's share of a fragment as a stage holds it. Each pair is for the lane's row and for the one 8 below.
pub(crate) struct Encoded<'k> {
    /// The word of each vector of codes, and the element of any high plane that goes with it.
    words: Vec<[Value<'k>; 2]>,
    high: Vec<[Vec<Value<'k>>; 2]>,
    /// The factors of each of some equal spans of K.
    factors: Vec<[Factors<'k>; 2]>,
}

pub(super) struct Dequantizer<'k> {
    warp: Warp<'k>,
    codes: Codes,
    pairs: Pairs<'k>,
    scales: &'k CodeScales,
    /// This warp's first row and K in the tile.
    corner: [Value<'k>; 2],
}

impl<'k> Dequantizer<'k> {
    /// The dequantiser for `operand`, the kernel's A, if the stages hold it as codes.
    pub(super) fn new(warp: Warp<'k>, operand: &Operand) -> Option<Self> {
        let (codes, scales) = operand.codes().zip(warp.stages.layout.code_scales.as_ref())?;
        let pairs = Pairs::new(warp.k, codes, scales.tiles[0].dtype, warp.spec.dtype);
        Some(Self { warp, codes, pairs, scales, corner: [warp.corner[0], warp.in_stage(0)[1]] })
    }

    /// What the finished accumulators must be multiplied by, unless that is 1.
    pub(super) fn correction(&self) -> Option<f64> {
        self.pairs.correction()
    }

    /// The words of `sidecar`, if the weight has it, that cover `row` and element `depth` of K in `stage`. Of
    /// subscales, they are those of one run.
    fn read(&self, stage: Value<'k>, sidecar: Sidecar, [row, depth]: [Value<'k>; 2]) -> Vec<Value<'k>> {
        let Self { warp: Warp { k, stages, .. }, codes, scales, .. } = *self;
        let Some(kind) = scales.kinds.iter().position(|&kind| kind == sidecar) else { return Vec::new() };
        let (index, row) = scales.place(row);
        let (tile, first) = (&scales.tiles[kind], stages.scales(stage) + scales.offset(kind));
        let start = index.map_or(first, |index| first + index * scales.pitch(kind));
        let address = start + tile.offset([row, depth / codes.depth(sidecar)], [0, 0]);
        match sidecar {
            Sidecar::Subscales => k.load_words(Space::Shared, address + depth / RUN % 2 * 2, 2, true),
            _ => k.load_words(Space::Shared, address, tile.dtype.bytes(), true),
        }
    }

    /// The factors at `at` in `stage`, of a format whose scales each lane can take as they are.
    fn own_factors(&self, stage: Value<'k>, at: [Value<'k>; 2]) -> Factors<'k> {
        let scale = self.pairs.scale(self.read(stage, Sidecar::Scales, at)[0]);
        Factors { scale, minimum: None, zero: self.read(stage, Sidecar::Zeros, at).pop() }
    }

    /// For each `span` of the inner step from `depth` on in `stage`, the factors of this lane's `row` and of the one 8
    /// below.
    ///
    /// They are worked out in f32, which takes about as long as decoding a run. The four lanes of a quad need the same
    /// ones, so each works out those of one row and one run in two, and passes them round.
    fn shared_factors(
        &self,
        stage: Value<'k>,
        [row, depth]: [Value<'k>; 2],
        span: u32,
    ) -> Vec<[Factors<'k>; 2]> {
        let Self { warp: Warp { k, spec, .. }, codes: Codes { code, group_size, .. }, pairs, .. } = *self;
        let (lane, runs) = (k.lane(), spec.k_inner / RUN);
        let (row, quad) = (row + lane % 2 * 8, lane / 4 * 4);
        let of_group = |depth| {
            let mut stored = Stored::default();
            for sidecar in [Sidecar::Scales, Sidecar::Zeros] {
                stored.set(sidecar, self.read(stage, sidecar, [row, depth]));
            }
            pairs.lifted(stored.scale_and_minimum(code, self.scales.tiles[0].dtype))
        };
        let (common, mut factors) = ((group_size >= spec.k_inner).then(|| of_group(depth)), Vec::new());
        for first in (0..runs).step_by(2) {
            let count = (runs - first).min(2);
            let (depth, mut stored) = (depth + (lane / 2 % count + first) * RUN, Stored::default());
            let group = common.unwrap_or_else(|| of_group(depth));
            stored.set(Sidecar::Subscales, self.read(stage, Sidecar::Subscales, [row, depth]));
            let spans = (0..RUN).step_by(span as usize).map(|index| stored.subscaled(code, group, index));
            let numbers: Vec<_> =
                spans.flat_map(|(scale, minimum)| [Some(scale), minimum]).flatten().collect();
            let words = k.pack(spec.dtype, &numbers);
            for run in 0..count {
                let [mut upper, mut lower] = [0, 1].map(|half| {
                    let words =
                        Vec::from_iter(words.iter().map(|&word| k.shuffle(word, quad + (2 * run + half))));
                    (0..numbers.len())
                        .map(move |at| words[at / 2].permute(0, 0x1010 + at as u32 % 2 * 0x2222))
                });
                let next = |numbers: &mut dyn Iterator<Item = Value<'k>>| {
                    let scale = numbers.next()?;
                    Some(Factors {
                        scale,
                        minimum: code.has_minimums().then(|| numbers.next()).flatten(),
                        zero: None,
                    })
                };
                factors.extend(std::iter::from_fn(|| Some([next(&mut upper)?, next(&mut lower)?])));
            }
        }
        factors
    }

    /// The scales of this lane's two rows of fragment number `index` in `stage`, for codes that became [`bytes`].
    pub(super) fn scales_in_f32(&self, index: u32, stage: Value<'k>) -> [Value<'k>; 2] {
        let Self { warp: Warp { k, spec, .. }, codes, corner, scales, .. } = *self;
        [0, 8].map(|down| {
            let row = corner[0] + index * spec.tile.fragment_rows[0] + k.lane() / 4 + down;
            let stored = self.read(stage, Sidecar::Scales, [row, corner[1]]);
            k.unpack(scales.tiles[0].dtype, &stored, 1)[0] * bytes::correction(codes.code)
        })
    }

    /// The fragment of e4m3 for `words`, which lie in `stage` from `[row, depth]` on and in the row 8 below.
    fn as_bytes(
        &self,
        words: &[[Value<'k>; 2]],
        stage: Value<'k>,
        [row, depth]: [Value<'k>; 2],
    ) -> Vec<Value<'k>> {
        let code = self.codes.code;
        let zeros = [0, 8].map(|down| self.read(stage, Sidecar::Zeros, [row + down, depth]).pop());
        let shifts = (0..8).step_by(code.bits() as usize);
        let fields = words.iter().flat_map(|words| shifts.clone().map(move |shift| (words, shift)));
        fields
            .flat_map(|(words, shift)| {
                [0, 1].map(|half| bytes::numbers(code, words[half], shift, zeros[half]))
            })
            .collect()
    }

    /// The first row and the first step of K of fragment number `index` for step `inner`, within a stage.
    fn corner_of(&self, index: u32, inner: u32) -> [Value<'k>; 2] {
        let spec = self.warp.spec;
        [self.corner[0] + index * spec.tile.fragment_rows[0], self.corner[1] + inner * spec.k_inner]
    }

    /// This lane's bytes of the fragment at `[row, depth]` of a stage.
    fn cells(&self, [row, depth]: [Value<'k>; 2]) -> Cells<'k> {
        let (Warp { k, spec, .. }, per_byte) = (self.warp, self.codes.per_byte());
        Cells::new(&quads(4, spec.k_inner / per_byte / 16), k.lane(), [row, depth / per_byte])
    }

    /// Works out, ahead of a K loop, where this lane's codes lie in a stage.
    pub(super) fn locate(&self) {
        let Warp { spec, stages, .. } = self.warp;
        (0..spec.inner_steps)
            .for_each(|inner| stages.layout.tiles[0].locate(&self.cells(self.corner_of(0, inner))));
    }

    /// This lane's word of each vector of codes in the fragment at `corner` of `stage`, in its row and in the one 8 below.
    fn words(&self, stage: Value<'k>, corner: [Value<'k>; 2]) -> Vec<[Value<'k>; 2]> {
        let stages = self.warp.stages;
        let bytes = stages.layout.tiles[0].read(stages.tiles[0] + stage, &self.cells(corner));
        Element::join(DType::U8, &bytes).as_chunks().0.to_vec()
    }

    /// Reads and dequantises fragment number `index` for step `inner` of `stage`.
    pub(super) fn load(&self, index: u32, stage: Value<'k>, inner: u32) -> OperandFragment<'k> {
        let (Warp { k, spec, .. }, corner @ [row, depth]) = (self.warp, self.corner_of(index, inner));
        if !spec.promotes {
            return self.decode(&self.fetch(index, stage, inner));
        }
        OperandFragment::Registers(self.as_bytes(
            &self.words(stage, corner),
            stage,
            [row + k.lane() / 4, depth],
        ))
    }

    /// Reads all that fragment number `index` for step `inner` takes from `stage`.
    pub(super) fn fetch(&self, index: u32, stage: Value<'k>, inner: u32) -> Encoded<'k> {
        let Self { warp: Warp { k, spec, .. }, codes: Codes { code, group_size, .. }, pairs, .. } = *self;
        let corner @ [row, depth] = self.corner_of(index, inner);
        let words = self.words(stage, corner);
        let at = |half: usize, step: u32| [row + k.lane() / 4 + 8 * half as u32, depth + step];
        let high_plane = |step| [0, 1].map(|half| self.read(stage, Sidecar::HighBits, at(half, step)));
        let high = (0..spec.k_inner).step_by(code.vector() as usize).map(high_plane).collect();

        let span = code.record().subscales.map_or(group_size.min(spec.k_inner), |level| level.span);
        let own = |start: u32| {
            let vectors =
                &words[(start / code.vector()) as usize..(start + span).div_ceil(code.vector()) as usize];
            [0, 1].map(|half| {
                let words = Vec::from_iter(vectors.iter().map(|words| words[half]));
                pairs.propagating_nans(self.own_factors(stage, at(half, start)), &words)
            })
        };
        let factors = match code.is_rounded() {
            true => (0..spec.k_inner).step_by(span as usize).map(own).collect(),
            false => self.shared_factors(stage, at(0, 0), span.min(RUN)),
        };
        Encoded { words, high, factors }
    }

    /// The weights of `encoded`.
    pub(super) fn decode(&self, encoded: &Encoded<'k>) -> OperandFragment<'k> {
        let (length, k_inner) = (self.codes.code.vector(), self.warp.spec.k_inner);
        let span = k_inner / encoded.factors.len() as u32;
        // Four lanes with a pair each make 8 steps of K.
        let pair = |step: u32| {
            let (vector, factors) = ((step / length) as usize, encoded.factors[(step / span) as usize]);
            let (words, high) = (encoded.words[vector], &encoded.high[vector]);
            [0, 1].map(|half| self.pairs.weights(words[half], &high[half], step % length / 8, factors[half]))
        };
        OperandFragment::Registers((0..k_inner).step_by(8).flat_map(pair).collect())
    }
}
