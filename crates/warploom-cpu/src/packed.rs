//! The general kernel: operands are converted and packed for the caches, and a tile of sums stays in registers.
//!
//! For each slice of K, a block of B is packed to stay in the second-level cache, and a few rows of A at a time
//! sweep across it from the first. Each element is summed in the order of K, one slice after another.

use std::marker::PhantomData;

use warploom_core::DType;

use crate::copy::{self, Stage};
use crate::interrupt::Interrupt;
use crate::number::Number;
use crate::schedule::Kernel;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::simd::{MAX_LANES, Simd, exact_i32};
use crate::upcoming::{STRETCH_LINES, Stretches};
use crate::view::{View, pieces};
use crate::weight::Weight;

/// The length of a slice of K.
const DEPTH: usize = 256;
/// The size of a packed block of B.
const BLOCK_BYTES: usize = 512 << 10;
/// How many bytes ahead a panel of it is prefetched.
const PANEL_AHEAD: usize = 2048;
/// How many rows of A are packed at a time: a multiple of every register tile's rows and vector's lanes.
const BAND: usize = 48;
/// No instruction set has a larger register tile.
const MAX_TILE: [usize; 2] = [6, 4];

/// A packed row of A. The padding keeps neighbouring rows in different sets of the cache.
type Row<T> = [T; DEPTH + MAX_LANES];

/// A running total, to which each slice's sum of type `T` is added.
pub(crate) trait Total<T>: Number {
    fn from_slice_sum(sum: T) -> Self;
}

impl<T: Number> Total<T> for T {
    #[inline(always)]
    fn from_slice_sum(sum: T) -> T {
        sum
    }
}

/// Bytes are multiplied as f32, which processors do faster than i32, and which is exact for one slice.
impl Total<f32> for i32 {
    #[inline(always)]
    fn from_slice_sum(sum: f32) -> i32 {
        const { assert!(DEPTH * 255 * 255 <= 1 << f32::MANTISSA_DIGITS) };
        exact_i32(sum)
    }
}

/// Multiplies in `T` and keeps totals in `S`, whose bits are those of `dtype`.
pub(crate) struct Packed<I, T, S> {
    isa: I,
    dtype: DType,
    types: PhantomData<(T, S)>,
}

/// How a tile's scratch is divided, in rows or elements.
struct Sizes {
    a_rows: usize,
    b_elements: usize,
    total_rows: usize,
    total_pitch: usize,
}

impl<I: Simd<T>, T: Number, S: Total<T>> Packed<I, T, S> {
    /// The width of the register tile, and so of each panel of packed B.
    const WIDTH: usize = I::TILE_VECTORS * I::LANES;
    const BLOCK_COLUMNS: usize = BLOCK_BYTES / (DEPTH * size_of::<T>()) / Self::WIDTH * Self::WIDTH;

    pub(crate) fn new(isa: I, dtype: DType) -> Self {
        Self { isa, dtype, types: PhantomData }
    }

    fn sizes([m, n]: [usize; 2], k: usize) -> Sizes {
        let (m, n) = (m.next_multiple_of(I::TILE_ROWS), n.next_multiple_of(Self::WIDTH));
        let block_columns = n.min(Self::BLOCK_COLUMNS);
        // A single slice's sums are finished at once, so every strip of rows can use the same memory.
        let [total_rows, total_columns] = if k > DEPTH { [m, n] } else { [I::TILE_ROWS, block_columns] };
        Sizes {
            a_rows: m,
            b_elements: k.min(DEPTH) * block_columns,
            total_rows,
            total_pitch: total_columns + CACHE_LINE / size_of::<S>(),
        }
    }

    /// Packs a block of B as panels, each [`Self::WIDTH`] columns of every row.
    fn pack_b(&self, b: Weight, panels: &mut [T], stage: &mut Stage<T>) {
        let [depth, width] = b.shape();
        // Memory is read along its dense axis: a few long rows at a time, or whole columns.
        for rows in pieces(depth, if b.has_dense_rows() { 8 } else { DEPTH }) {
            for columns in pieces(width, Self::WIDTH) {
                let panel = &mut panels[columns.start * depth + rows.start * Self::WIDTH..]
                    [..rows.len() * Self::WIDTH];
                if columns.len() < Self::WIDTH {
                    // Sums beyond the edge are dropped, but stale subnormals there would slow them down.
                    panel.fill(T::default());
                    stage.as_flattened_mut().fill(T::default());
                }
                b.part(rows.clone(), columns).load(self.isa, panel, Self::WIDTH, stage);
            }
        }
    }

    /// Adds the product of up to a register tile's rows of A and every panel to `totals`, and meanwhile asks for some of
    /// what comes next of A and of B.
    fn sweep(
        &self,
        a: &[Row<T>],
        panels: &[T],
        [depth, width]: [usize; 2],
        totals: Totals<S>,
        [next_a, next_b]: [&mut Stretches; 2],
    ) {
        let Totals { elements, pitch, fresh } = totals;
        self.isa.vectorize(
            #[inline(always)]
            || {
                for column in (0..width).step_by(Self::WIDTH) {
                    let panel = bytemuck::cast_slice(&panels[column * depth..][..depth * Self::WIDTH]);
                    // The rows in hand stand in for a stretch that is not there.
                    let upcoming = [next_a.take(), next_a.take(), next_b.take()]
                        .map(|it| it.unwrap_or(a.as_ptr().cast()));
                    let mut row = 0;
                    while row < a.len() {
                        let totals = Totals { elements: &mut elements[row * pitch + column..], pitch, fresh };
                        row += match a.len() - row {
                            left if left == I::TILE_ROWS => {
                                self.tile(I::TILE_ROWS, a, panel, totals, upcoming)
                            }
                            1 => self.tile(1, &a[row..], panel, totals, upcoming),
                            _ => self.tile(2, &a[row..], panel, totals, upcoming),
                        };
                    }
                }
            },
        );
    }

    /// The inner loop. `rows`, which it returns, is a constant once this is inlined, so the loops unroll.
    #[inline(always)]
    fn tile(
        &self,
        rows: usize,
        a: &[Row<T>],
        panel: &[I::Vector],
        totals: Totals<S>,
        upcoming: [*const u8; 3],
    ) -> usize {
        let (isa, a) = (self.isa, &a[..rows]);
        for row in 0..rows {
            for column in (0..Self::WIDTH).step_by(CACHE_LINE / size_of::<S>()) {
                isa.prefetch(totals.elements.as_ptr().wrapping_add(row * totals.pitch + column));
            }
        }
        let mut sums = [[isa.splat(T::default()); MAX_TILE[1]]; MAX_TILE[0]];
        for (k, b) in (0..DEPTH).zip(panel.chunks_exact(I::TILE_VECTORS)) {
            if k % (DEPTH / STRETCH_LINES) == 0 {
                for stretch in upcoming {
                    isa.prefetch_far(stretch.wrapping_add(k / (DEPTH / STRETCH_LINES) * CACHE_LINE));
                }
            }
            for line in (0..size_of_val(b)).step_by(CACHE_LINE) {
                isa.prefetch(b.as_ptr().wrapping_byte_add(PANEL_AHEAD + line));
            }
            for row in 0..rows {
                let a = isa.splat(a[row][k]);
                for vector in 0..I::TILE_VECTORS {
                    sums[row][vector] = isa.mul_add(a, b[vector], sums[row][vector]);
                }
            }
        }
        // Loops here would be too long to unroll, and an index that is not constant puts `sums` in memory.
        let [first, second, third, fourth, fifth, sixth] = sums;
        let mut totals = totals;
        self.add_row(first, 0, rows, &mut totals);
        self.add_row(second, 1, rows, &mut totals);
        self.add_row(third, 2, rows, &mut totals);
        self.add_row(fourth, 3, rows, &mut totals);
        self.add_row(fifth, 4, rows, &mut totals);
        self.add_row(sixth, 5, rows, &mut totals);
        rows
    }

    #[inline(always)]
    fn add_row(&self, sums: [I::Vector; MAX_TILE[1]], row: usize, rows: usize, totals: &mut Totals<S>) {
        if row >= rows {
            return;
        }
        let row = &mut totals.elements[row * totals.pitch..][..Self::WIDTH];
        for (vector, sums) in sums.into_iter().enumerate().take(I::TILE_VECTORS) {
            let sums = bytemuck::cast_slice::<_, T>(std::slice::from_ref(&sums));
            let row = &mut row[vector * I::LANES..][..I::LANES];
            let mut lanes = [S::default(); MAX_LANES];
            if !totals.fresh {
                lanes[..I::LANES].copy_from_slice(row);
            }
            for lane in 0..I::LANES {
                lanes[lane] = lanes[lane].plus(S::from_slice_sum(sums[lane]));
            }
            row.copy_from_slice(&lanes[..I::LANES]);
        }
    }
}

/// Rows of running totals.
struct Totals<'a, S> {
    elements: &'a mut [S],
    pitch: usize,
    /// Whether they hold nothing yet.
    fresh: bool,
}

impl<I: Simd<T>, T: Number, S: Total<T>> Kernel for Packed<I, T, S> {
    fn granule(&self) -> [usize; 2] {
        [I::TILE_ROWS, Self::WIDTH]
    }

    fn tiles_per_thread(&self) -> usize {
        1
    }

    fn scratch_bytes(&self, tile: [usize; 2], k: usize) -> usize {
        let sizes = Self::sizes(tile, k);
        Scratch::bytes::<Stage<T>>(1)
            + Scratch::bytes::<Row<T>>(sizes.a_rows)
            + Scratch::bytes::<T>(sizes.b_elements)
            + Scratch::bytes::<S>(sizes.total_rows * sizes.total_pitch)
    }

    fn multiply(
        &self,
        a: View,
        b: Weight,
        mut scratch: Scratch,
        interrupt: &Interrupt,
        finish: &mut dyn FnMut([usize; 2], View),
    ) {
        let ([m, k], [_, n]) = (a.shape(), b.shape());
        let Sizes { a_rows, b_elements, total_rows, total_pitch: pitch } = Self::sizes([m, n], k);
        let stage = &mut scratch.take::<Stage<T>>(1)[0];
        let packed_a = scratch.take::<Row<T>>(a_rows);
        let panels = scratch.take::<T>(b_elements);
        let totals = scratch.take::<S>(total_rows * pitch);

        // With K = 0 there is still one slice, whose sums are zero.
        let slices = pieces(k.max(1), DEPTH).map(|slice| slice.start..slice.end.min(k));
        let mut blocks = slices
            .flat_map(|slice| pieces(n, Self::BLOCK_COLUMNS).map(move |columns| (slice.clone(), columns)))
            .peekable();
        while let Some((slice, columns)) = blocks.next() {
            if interrupt.should_stop() {
                return;
            }
            self.pack_b(b.part(slice.clone(), columns.clone()), panels, stage);
            let next_b =
                blocks.peek().and_then(|(slice, columns)| b.part(slice.clone(), columns.clone()).plain());
            let (mut next_a, mut next_b) =
                (Stretches::default(), next_b.map(Stretches::of).unwrap_or_default());
            for rows in pieces(m, I::TILE_ROWS) {
                if rows.start % BAND == 0 && k > 0 {
                    let [band, next] = [0, 1].map(|index| {
                        m.min(rows.start + index * BAND)..m.min(rows.start + (index + 1) * BAND)
                    });
                    next_a = Stretches::of(if columns.start == 0 {
                        // Packed just before their first use, these rows are still in the cache for it.
                        let target = packed_a[rows.start..].as_flattened_mut();
                        copy::load_any_order(
                            self.isa,
                            a.part(band, slice.clone()),
                            target,
                            DEPTH + MAX_LANES,
                            stage,
                        );
                        a.part(next, slice.clone())
                    } else {
                        let next = packed_a[next].as_flattened();
                        View::of_rows(T::DTYPE, next, [1, next.len()], next.len())
                    });
                }
                // The next block of B is asked for as late as can be, so that it stays in the cache.
                let turns = (m - rows.end).div_ceil(I::TILE_ROWS) * columns.len().div_ceil(Self::WIDTH);
                let due = if turns < next_b.len() { &mut next_b } else { &mut Stretches::default() };
                let elements = &mut totals[if k > DEPTH { rows.start * pitch + columns.start } else { 0 }..];
                let totals = Totals { elements, pitch, fresh: slice.start == 0 };
                self.sweep(
                    &packed_a[rows.clone()],
                    panels,
                    [slice.len(), columns.len()],
                    totals,
                    [&mut next_a, due],
                );
                if slice.end == k {
                    let sums = View::of_rows(self.dtype, elements, [rows.len(), columns.len()], pitch);
                    finish([rows.start, columns.start], sums);
                }
            }
        }
    }
}
