//! Works out the scale and the offset of each span of a weight from its sidecars, with a lane for each of its rows.

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use warploom_core::DType;
use warploom_core::quantized::Subscales;

use super::Codes;
use super::blocks::{BLOCKS, Lanes, PART, PARTS, RUN_STEPS, Unpacker, load, store};
use crate::simd::{
    Bits, Floats, InstructionSet, MAX_LANES, Processor, Simd, Words, lanes, prefetch_far, vectorized,
};
use crate::stored::{Bf16, E4m3, F16, Stored};
use crate::view::View;

/// How many rows ahead the sidecars are prefetched.
const AHEAD: usize = 4 * MAX_LANES;
const MOST_GROUPS: usize = RUN_STEPS / super::RUN + 1;

/// Room for the scales of the groups in [`RUN_STEPS`], and for their offsets.
pub(super) type Groups = [[Lanes<f32>; MOST_GROUPS]; 2];

/// The scales and the offsets of up to [`BLOCKS`] blocks. A weight is its byte, less the [`Unpacker`]'s zero, times a
/// scale, plus an offset.
#[repr(C, align(64))]
pub(crate) struct Factors {
    /// The scales of the spans, and their offsets.
    spans: [[Lanes<f32>; BLOCKS * PARTS]; 2],
    /// The same for the groups, where those are not the spans.
    groups: Groups,
    /// How many spans lie within K.
    count: usize,
}

/// The factors of one block's spans.
#[derive(Clone, Copy)]
pub(crate) struct Spans<'a> {
    pub scales: &'a [Lanes<f32>],
    pub offsets: &'a [Lanes<f32>],
    /// The parts in a span are 2 to this power.
    pub shift: u32,
}

impl Factors {
    pub(crate) const ZEROS: Self = Self { spans: [[[0.0; _]; _]; _], groups: [[[0.0; _]; _]; _], count: 0 };

    /// The scales and the offsets of a `block` of the weight that `unpacker` is for.
    #[inline(always)]
    pub(crate) fn of_block(&self, unpacker: &Unpacker, block: usize) -> Spans<'_> {
        let shift = (unpacker.span / PART).trailing_zeros() % 4;
        let spans = block * (PARTS >> shift)..self.count.min((block + 1) * (PARTS >> shift));
        Spans { scales: &self.spans[0][spans.clone()], offsets: &self.spans[1][spans], shift }
    }

    /// Loads the scales and the offsets of `codes` from step `first` on, which starts a block.
    pub(crate) fn load(&mut self, set: InstructionSet, unpacker: &Unpacker, codes: &Codes, first: usize) {
        let spans = self.spans.each_mut().map(|all| &mut all[..]);
        self.count = Loader { spans, groups: &mut self.groups }.load(set, unpacker, codes, first);
    }
}

/// Some spans of a weight's rows.
#[derive(Clone, Copy)]
struct Stretch {
    /// The step of K at which they start, and the group that holds it.
    first: usize,
    first_group: usize,
    count: usize,
}

/// Where factors are worked out. Offsets are only written for a weight that has some.
pub(super) struct Loader<'a> {
    /// For the scales of whole words of subscales, and for their offsets.
    pub spans: [&'a mut [Lanes<f32>]; 2],
    pub groups: &'a mut Groups,
}

impl Loader<'_> {
    /// Loads up to [`RUN_STEPS`] of `codes` from step `first` on, which starts a block. Returns how many spans those
    /// are.
    pub(super) fn load(
        mut self,
        set: InstructionSet,
        unpacker: &Unpacker,
        codes: &Codes,
        first: usize,
    ) -> usize {
        let (end, span) = (codes.steps.end.min(first + RUN_STEPS), unpacker.span);
        let count = (end - first + span - 1) >> span.trailing_zeros();
        let are_spans = codes.group == span && unpacker.code.record().subscales.is_none();
        let groups = if are_spans {
            (first >> span.trailing_zeros(), count)
        } else {
            (first / codes.group, end.div_ceil(codes.group) - first / codes.group)
        };
        let [scales, offsets] = match are_spans {
            true => self.spans.each_mut().map(|all| &mut all[..groups.1]),
            false => self.groups.each_mut().map(|all| &mut all[..groups.1]),
        };
        vectorized!(set, |isa| load_groups(isa, unpacker, codes, groups.0, [scales, offsets]));
        if are_spans {
            return count;
        }
        let stretch = Stretch { first, first_group: groups.0, count };
        match unpacker.code.record().subscales {
            None => self.repeat(span, codes.group, stretch),
            Some(level) if span == PART => {
                vectorized!(set, |isa| self.spread::<_, 4>(isa, level, codes, stretch))
            }
            Some(level) => vectorized!(set, |isa| self.spread::<_, 2>(isa, level, codes, stretch)),
        }
        count
    }

    /// Gives each span of a stretch, which has `span` steps, the scale and the offset of its `group` of steps.
    fn repeat(&mut self, span: usize, group: usize, Stretch { first, first_group, count }: Stretch) {
        let (mut index, mut end) = (0, (first_group + 1) * group);
        for (step, span) in (first..).step_by(span).zip(0..count) {
            if step == end {
                (index, end) = (index + 1, end + group);
            }
            (self.spans[0][span], self.spans[1][span]) = (self.groups[0][index], self.groups[1][index]);
        }
    }

    /// As [`repeat`](Self::repeat), times the subscales of that `level`, of which a word has `SPANS` spans.
    #[inline(always)]
    fn spread<I: Bits, const SPANS: usize>(
        &mut self,
        isa: I,
        level: Subscales,
        codes: &Codes,
        Stretch { first, first_group, count }: Stretch,
    ) {
        const DEPTH: usize = Subscales::DEPTH as usize;
        let mut subscales = Sidecar::new(codes.subscales.expect("the format has subscales"));
        let (width, has_minimums) = (level.stored_bits(), codes.zeros.is_some());
        let [scales, offsets] = self.spans.each_mut().map(|all| all.as_chunks_mut::<SPANS>().0);
        let (mut index, mut end) = (0, ((first_group + 1) * codes.group).div_ceil(DEPTH));
        for (column, (scales, offsets)) in
            (first / DEPTH..).zip(scales.iter_mut().zip(offsets).take(count.div_ceil(SPANS)))
        {
            if column == end {
                (index, end) = (index + 1, end + codes.group / DEPTH);
            }
            let words = subscales.read::<u32>(column);
            for lanes in 0..MAX_LANES / I::WORDS {
                let words = pod_read_unaligned(&words[lanes * 4 * I::WORDS..][..4 * I::WORDS]);
                let (scale, minimum) =
                    (load(&self.groups[0][index], lanes), load(&self.groups[1][index], lanes));
                for span in 0..SPANS {
                    let place = (32 / SPANS * span) as u32;
                    store(
                        &mut scales[span],
                        lanes,
                        isa.times(scale, subscale_values(isa, level.dtype, words, place, width)),
                    );
                    if has_minimums {
                        let subminimums = subscale_values(isa, DType::U8, words, place + width, width);
                        store(&mut offsets[span], lanes, isa.times(minimum, subminimums));
                    }
                }
            }
        }
    }
}

/// Fills the `scales` and any `offsets` of the groups of `codes` from `first` on.
#[inline(always)]
fn load_groups<I: Bits>(
    isa: I,
    unpacker: &Unpacker,
    codes: &Codes,
    first: usize,
    [scales, offsets]: [&mut [Lanes<f32>]; 2],
) {
    Sidecar::new(codes.scales).floats(isa, first, scales);
    if unpacker.unit != 1.0 {
        for scale in cast_slice_mut::<_, Floats<I>>(scales) {
            *scale = isa.times(*scale, isa.splat(unpacker.unit));
        }
    }
    let Some(zeros) = codes.zeros else { return };
    Sidecar::new(zeros).floats(isa, first, offsets);
    if zeros.dtype() == DType::U8 {
        let usual = isa.splat(f32::from(unpacker.code.default_zero()));
        for (zero, scale) in cast_slice_mut::<_, Floats<I>>(offsets).iter_mut().zip(cast_slice_mut(scales)) {
            *zero = isa.times(Simd::<f32>::mul_add(isa, *zero, isa.splat(-1.0_f32), usual), *scale);
        }
    }
}

/// The numbers of `dtype` that `words` have in `width` bits from bit `place` on.
#[inline(always)]
fn subscale_values<I: Bits>(isa: I, dtype: DType, words: Words<I>, place: u32, width: u32) -> Floats<I> {
    let top = isa.left(words, 32 - width - place);
    match dtype {
        DType::U8 => isa.to_floats(isa.right(top, 32 - width)),
        DType::I8 => isa.to_floats(isa.right_signed(top, 32 - width)),
        _ => {
            let mut words = [0_u32; MAX_LANES];
            store(&mut words, 0, top);
            load(&E4m3::read_vector::<f32>(isa, &lanes!(|lane| (words[lane] >> 24) as u8)), 0)
        }
    }
}

/// Reads the columns of a sidecar of up to [`MAX_LANES`] rows. Lanes beyond the last row are zero.
pub(super) struct Sidecar<'a> {
    /// Has a row for each of those columns.
    pub columns: View<'a>,
    is_whole: bool,
    /// Where a column is put together, unless it lies whole in memory.
    room: Lanes<u64>,
}

impl<'a> Sidecar<'a> {
    #[inline(always)]
    pub(super) fn new(view: View<'a>) -> Self {
        let columns = view.transposed();
        Self { columns, is_whole: columns.shape()[1] == MAX_LANES && columns.has_dense_rows(), room: [0; _] }
    }

    /// The bytes of a `column` of `T`.
    #[inline(always)]
    pub(super) fn read<T>(&mut self, column: usize) -> &[u8] {
        #[inline(never)]
        fn gather(columns: View, column: usize, room: &mut [u8]) {
            let (rows, size) = (columns.shape()[1], room.len() / MAX_LANES);
            if columns.has_dense_rows() {
                return room[..rows * size].copy_from_slice(columns.run(column, 0, rows));
            }
            for (row, element) in (0..rows).zip(room.chunks_exact_mut(size)) {
                element.copy_from_slice(columns.run(column, row, 1));
            }
        }
        let length = size_of::<Lanes<T>>();
        for line in (0..length).step_by(64) {
            prefetch_far(self.columns.address(column, 0).wrapping_add(AHEAD * size_of::<T>() + line));
        }
        if self.is_whole {
            return self.columns.first_bytes(column, length);
        }
        gather(self.columns, column, &mut cast_slice_mut(&mut self.room)[..length]);
        &bytemuck::cast_slice(&self.room)[..length]
    }

    /// Fills `target` with the columns from `first` on.
    #[inline(always)]
    pub(super) fn floats(mut self, processor: impl Processor, first: usize, target: &mut [Lanes<f32>]) {
        macro_rules! convert {
            ($stored:ty, $bits:ty) => {
                for (column, target) in (first..).zip(target) {
                    *target = <$stored>::read_vector(processor, self.read::<$bits>(column));
                }
            };
        }
        match self.columns.dtype() {
            DType::F16 => convert!(F16, u16),
            DType::BF16 => convert!(Bf16, u16),
            DType::U8 => convert!(u8, u8),
            _ => convert!(f32, f32),
        }
    }
}
