//! The kernel for very few rows of A that converts B in registers. Memory sets its pace, so B is read once, where it
//! lies.

use bytemuck::cast_slice_mut;
use warploom_core::DType;

use super::{Division, Finish, Kernel};
use crate::interrupt::Interrupt;
use crate::number::Number;
use crate::operand::Operand;
use crate::pack::Packer;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::{InstructionSet, MAX_LANES, Processor, Simd, prefetch_far, total, with_isa};
use crate::stored::{Stored, with_stored};
use crate::view::{View, pieces};

/// With more rows, packing B pays.
pub(super) const MAX_ROWS: usize = 4;
/// The same for a B that is dense along N and needs no conversion, which all the rows meet in registers.
pub(super) const MAX_NATIVE_ROWS: usize = 20;
/// The length of a slice of K.
const DEPTH: usize = 8192;
/// The bytes of the sums that are made before they are finished. They stay in L1.
const SUMS_BYTES: usize = 24 << 10;
/// How many bytes ahead each stream through B is prefetched.
const AHEAD: usize = 2048;
/// How many rows of a B that is dense along N meet the sums at once, unless [two](prefers_two_streams) do.
const ROW_STREAMS: usize = 8;

pub(super) struct Thin {
    pub set: InstructionSet,
    pub sums: DType,
    /// Whether B is dense along K, or else along N.
    pub runs_along_k: bool,
    /// The most rows that a tile has.
    pub rows: usize,
}

impl Kernel for Thin {
    fn granule(&self) -> [usize; 2] {
        [self.rows, MAX_LANES]
    }

    fn division(&self, _: [usize; 2], _: usize) -> Option<Division> {
        // Across B's rows, a narrow tile would read short stretches of memory.
        self.runs_along_k.then(|| Division::of_columns(4 * MAX_LANES))
    }

    fn prefers_split_k(&self) -> bool {
        !self.runs_along_k
    }

    fn scratch_bytes(&self, [m, n]: [usize; 2], k: usize) -> usize {
        let bytes = |count| Scratch::bytes::<u8>(m * count * self.sums.bytes() as usize);
        bytes(k.min(DEPTH).next_multiple_of(MAX_LANES)) + bytes(n.min(self.columns()))
    }

    fn multiply(&self, a: Operand, b: Operand, mut scratch: Scratch, interrupt: &Interrupt, finish: Finish) {
        let b = b.plain().expect("this kernel suits the weight");
        let ([m, k], [n, _]) = (a.shape(), b.shape());
        let element = if self.sums == DType::U32 { DType::I32 } else { self.sums };
        let packer = Packer { set: self.set, element };
        let rows = scratch.take::<u8>(packer.bytes(m * k.min(DEPTH).next_multiple_of(MAX_LANES)));
        let sums = scratch.take::<u8>(packer.bytes(m * n.min(self.columns())));
        for columns in pieces(n, self.columns()) {
            let sums = &mut sums[..packer.bytes(m * columns.len())];
            sums.fill(0);
            for slice in pieces(k, DEPTH) {
                if interrupt.should_stop() {
                    return;
                }
                let pitch = packer.bytes(slice.len().next_multiple_of(MAX_LANES));
                a.part(0..m, slice.clone()).load(packer, rows, pitch);
                let b = b.part(columns.clone(), slice);
                with_isa!(self.set, |isa| match element {
                    DType::F32 => self.accumulate::<_, f32>(isa, rows, b, sums),
                    DType::F64 => self.accumulate::<_, f64>(isa, rows, b, sums),
                    DType::I32 => self.accumulate::<_, i32>(isa, rows, b, sums),
                    _ => self.accumulate::<_, i64>(isa, rows, b, sums),
                });
            }
            finish([0, columns.start], View::of_rows(self.sums, sums, [m, columns.len()], columns.len()));
        }
    }
}

impl Thin {
    /// How many columns are summed at a time.
    fn columns(&self) -> usize {
        (SUMS_BYTES / (self.rows * self.sums.bytes() as usize)).next_multiple_of(2 * MAX_LANES)
    }

    /// Adds the product of `rows` and the transpose of `b` to `sums`.
    fn accumulate<I: Simd<T>, T: Number>(&self, isa: I, rows: &[u8], b: View, sums: &mut [u8]) {
        let (rows, sums) = (bytemuck::cast_slice(rows), cast_slice_mut(sums));
        with_stored!(b.dtype(), |S| if const { !holds(T::DTYPE, <S as Stored>::DTYPE) } {
            unreachable!("the sums' type holds B's values");
        } else if self.runs_along_k {
            isa.vectorize(
                #[inline(always)]
                || match prefers_two_streams::<S>() {
                    true => by_columns::<I, S, T, 2>(isa, rows, b, sums),
                    false => by_columns::<I, S, T, 4>(isa, rows, b, sums),
                },
            );
        } else {
            isa.vectorize(
                #[inline(always)]
                || match prefers_two_streams::<S>() && self.rows == 1 {
                    true => by_rows::<I, S, T, 2>(isa, rows, b.transposed(), sums),
                    false => by_rows::<I, S, T, ROW_STREAMS>(isa, rows, b.transposed(), sums),
                },
            );
        });
    }
}

/// Whether an operand of type `stored` can have such `sums`. No loop is compiled for the other pairs.
const fn holds(sums: DType, stored: DType) -> bool {
    stored.bytes() <= sums.bytes() && (sums.is_float() || !stored.is_float())
}

/// Whether B, of `S`, is best read in two streams. A Zen 5 reads two half again as fast as four, but Intel's prefetcher
/// needs more, and so do elements that take long to convert.
#[inline(always)]
fn prefers_two_streams<S: Stored>() -> bool {
    #[cfg(target_arch = "x86_64")]
    return S::BYTES >= 4 && crate::micro::is_amd();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Takes dot products with the dense rows of `columns`, which is B transposed, `STREAMS` of them side by side.
#[inline(always)]
fn by_columns<I: Simd<T>, S: Stored, T: Number, const STREAMS: usize>(
    isa: I,
    a: &[T],
    columns: View,
    sums: &mut [T],
) {
    let [width, depth] = columns.shape();
    // Each stream takes a stretch of adjacent columns, so that in a dense B it never jumps.
    let stretch = width.div_ceil(STREAMS);
    for first in 0..stretch {
        // A stream that has run out repeats the last column.
        let streams: [_; STREAMS] =
            std::array::from_fn(|i| columns.run((first + i * stretch).min(width - 1), 0, depth));
        for (a, sums) in a.chunks_exact(depth.next_multiple_of(MAX_LANES)).zip(sums.chunks_exact_mut(width)) {
            let (vectors, rest) = a[..depth].as_chunks::<MAX_LANES>();
            let mut lanes = [[T::default(); MAX_LANES]; STREAMS];
            for (step, a) in vectors.iter().enumerate() {
                for (lanes, stream) in lanes.iter_mut().zip(&streams) {
                    add_products(isa, a, &read_ahead::<S, T>(isa, stream, step, AHEAD), lanes);
                }
            }
            for ((sum, mut lanes), stream) in
                sums[first..].iter_mut().step_by(stretch).zip(lanes).zip(streams)
            {
                let tail = stream[(depth - rest.len()) * S::BYTES..].chunks_exact(S::BYTES);
                let products = rest.iter().zip(tail).map(|(a, b)| a.times(S::read(b)));
                *sum = sum.plus(products.fold(total(&mut lanes), T::plus));
            }
        }
    }
}

/// Adds the product of each lane of `a` and `b` to that of `sums`.
#[inline(always)]
fn add_products<I: Simd<T>, T: Number>(
    isa: I,
    a: &[T; MAX_LANES],
    b: &[T; MAX_LANES],
    sums: &mut [T; MAX_LANES],
) {
    for index in 0..MAX_LANES / I::LANES {
        let sum = isa.mul_add(I::vector(a, index), I::vector(b, index), I::vector(sums, index));
        sums[index * I::LANES..][..I::LANES].copy_from_slice(bytemuck::cast_slice(&[sum]));
    }
}

/// Converts one step of a stream, and asks for what lies `ahead` bytes further on.
#[inline(always)]
fn read_ahead<S: Stored, T: Number>(
    processor: impl Processor,
    stream: &[u8],
    step: usize,
    ahead: usize,
) -> [T; MAX_LANES] {
    let bytes = &stream[step * MAX_LANES * S::BYTES..];
    for line in (0..MAX_LANES * S::BYTES).step_by(CACHE_LINE) {
        prefetch_far(bytes.as_ptr().wrapping_add(ahead).wrapping_add(line));
    }
    S::read_vector(processor, bytes)
}

/// Adds multiples of B's dense rows, `STREAMS` of them at a time.
#[inline(always)]
fn by_rows<I: Simd<T>, S: Stored, T: Number, const STREAMS: usize>(isa: I, a: &[T], b: View, sums: &mut [T]) {
    let [depth, width] = b.shape();
    let (pitch, groups) = (depth.next_multiple_of(MAX_LANES), depth / STREAMS);
    let is_native =
        const { matches!((S::DTYPE, T::DTYPE), (DType::F32, DType::F32) | (DType::F64, DType::F64)) };
    // Several rows of A share a load of adjacent rows of B. Otherwise each stream takes a stretch of rows, so that in a
    // dense B it never jumps.
    let is_shared = is_native && STREAMS == ROW_STREAMS && sums.len() > width;
    let [advance, spacing] = if is_shared { [STREAMS, 1] } else { [1, groups] };
    let ahead = match b.address(advance, 0).addr().wrapping_sub(b.address(0, 0).addr()) {
        bytes if bytes == width * S::BYTES => AHEAD,
        bytes => bytes.wrapping_mul(AHEAD.div_ceil(advance * width * S::BYTES)),
    };
    for first in (0..groups).map(|group| group * advance) {
        let done = match is_shared {
            true => {
                add_to_all_rows(isa, (&a[first..], pitch), b.part(first..first + ROW_STREAMS, 0..width), sums)
            }
            false => 0,
        };
        let b = b.part(0..depth, done..width);
        for (a, sums) in a.chunks_exact(pitch).zip(sums.chunks_exact_mut(width)).filter(|_| done < width) {
            add_rows::<I, S, T, STREAMS>(isa, a, b, first, spacing, ahead, &mut sums[done..]);
        }
    }
    for row in groups * STREAMS..depth {
        for (a, sums) in a.chunks_exact(pitch).zip(sums.chunks_exact_mut(width)) {
            add_rows::<I, S, T, 1>(isa, a, b, row, 0, ahead, sums);
        }
    }
}

/// Adds to each row of `sums` its multiples of the [`ROW_STREAMS`] rows of `b`, which it loads once. The rows of `a`
/// come with their pitch. It returns how many columns it took, and gives them the bits that [`add_rows`] would.
#[inline(always)]
fn add_to_all_rows<I: Simd<T>, T: Number>(
    isa: I,
    (a, pitch): (&[T], usize),
    b: View,
    sums: &mut [T],
) -> usize {
    let (width, vectors) = (b.shape()[1], I::TILE_VECTORS / 2);
    let (taken, size) = (width / (2 * MAX_LANES) * (2 * MAX_LANES), size_of::<I::Vector>());
    let mut rows: [&[u8]; ROW_STREAMS] = [&[]; ROW_STREAMS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &b.run(index, 0, width)[..taken * size_of::<T>()];
    }
    let ahead = b.address(ROW_STREAMS, 0).addr().wrapping_sub(b.address(0, 0).addr());
    for column in (0..taken).step_by(vectors * I::LANES) {
        let mut held = [[isa.splat(T::default()); 2]; ROW_STREAMS];
        for (held, row) in held.iter_mut().zip(rows) {
            let bytes = &row[column * size_of::<T>()..][..vectors * size];
            for vector in 0..vectors {
                prefetch_far(bytes.as_ptr().wrapping_add(ahead).wrapping_add(vector * size));
                held[vector] = bytemuck::pod_read_unaligned(&bytes[vector * size..][..size]);
            }
        }
        let mut row = 0;
        while row * width < sums.len() {
            let (a, sums) =
                (&a[row * pitch..][..ROW_STREAMS], &mut sums[row * width + column..][..vectors * I::LANES]);
            for vector in 0..vectors {
                let mut sum = I::vector(sums, vector);
                for step in 0..ROW_STREAMS {
                    sum = isa.mul_add(isa.splat(a[step]), held[step][vector], sum);
                }
                sums[vector * I::LANES..][..I::LANES].copy_from_slice(bytemuck::cast_slice(&[sum]));
            }
            row += 1;
        }
    }
    taken
}

/// Adds to `sums` the multiples that `a` has of `ROWS` rows of `b`, which are `spacing` apart from the `first` on. It
/// prefetches `ahead` bytes further on in each.
#[inline(always)]
fn add_rows<I: Simd<T>, S: Stored, T: Number, const ROWS: usize>(
    isa: I,
    a: &[T],
    b: View,
    first: usize,
    spacing: usize,
    ahead: usize,
    sums: &mut [T],
) {
    let width = sums.len();
    let mut rows = [(T::default(), &[][..]); ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        let step = first + index * spacing;
        *row = (a[step], &b.run(step, 0, width)[..width * S::BYTES]);
    }
    let (vectors, rest) = sums.as_chunks_mut::<MAX_LANES>();
    for (step, sums) in vectors.iter_mut().enumerate() {
        let mut held = *sums;
        for (a, row) in rows {
            add_products(isa, &[a; MAX_LANES], &read_ahead::<S, T>(isa, row, step, ahead), &mut held);
        }
        *sums = held;
    }
    for (column, sum) in (width - rest.len()..).zip(rest) {
        for (a, row) in rows {
            *sum = sum.plus(a.times(S::read(&row[column * S::BYTES..][..S::BYTES])));
        }
    }
}
