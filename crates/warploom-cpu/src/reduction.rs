//! Reductions: each tile folds its own elements, and the tiles' results are joined in the order of their places.

use std::ops::Range;

use warploom_core::{DType, Fold, Per, Reduction};

use crate::arithmetic::Arithmetic;
use crate::copy;
use crate::simd::{MAX_LANES, Processor};
use crate::view::{Output, Tile};

/// The tile of a product that reduces. Being fixed, it makes the order depend on neither M nor the threads.
pub(crate) const TILE: [usize; 2] = [240, 512];

/// One tile's share of one reduction.
pub(crate) struct Partial {
    reduction: Reduction,
    /// The tile's matrix, first row and first column.
    place: [usize; 3],
    length: usize,
    /// Room for `length` numbers of the epilogue's type, or nothing before the first block.
    numbers: Vec<u64>,
}

impl Partial {
    pub(crate) fn new(reduction: Reduction, tile: &Tile) -> Self {
        let [rows, columns] = reduction.shape([tile.rows.len() as u64, tile.columns.len() as u64]);
        let place = [tile.batch, tile.rows.start, tile.columns.start];
        Self { reduction, place, length: (rows * columns) as usize, numbers: Vec::new() }
    }

    /// Takes in the adjacent rows of a block at that place in the tile.
    pub(crate) fn add<T: Arithmetic>(
        &mut self,
        processor: impl Processor,
        values: &[T],
        [rows, columns]: &[Range<usize>; 2],
    ) {
        let Reduction { fold, per } = self.reduction;
        if self.numbers.is_empty() {
            self.numbers.resize(self.length, 0);
            bytemuck::cast_slice_mut(&mut self.numbers).fill(identity::<T>(fold));
        }
        let totals = bytemuck::cast_slice_mut::<_, T>(&mut self.numbers);
        processor.vectorize(
            #[inline(always)]
            || {
                for (row, values) in rows.clone().zip(values.chunks_exact(columns.len())) {
                    if per == Per::Column {
                        join(fold, &mut totals[columns.clone()], values);
                        continue;
                    }
                    let mut lanes = [identity(fold); MAX_LANES];
                    for values in values.chunks(MAX_LANES) {
                        join(fold, &mut lanes, values);
                    }
                    for lane in lanes {
                        join(fold, &mut totals[if per == Per::Row { row } else { 0 }..], &[lane]);
                    }
                }
            },
        );
    }
}

fn identity<T: Arithmetic>(fold: Fold) -> T {
    if fold == Fold::Max { T::LEAST } else { T::default() }
}

/// Joins each value to the total in its place.
#[inline(always)]
fn join<T: Arithmetic>(fold: Fold, totals: &mut [T], values: &[T]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = if fold == Fold::Sum { total.plus(value) } else { total.larger(value) };
    }
}

/// Joins every tile's share of one reduction, which ran in `dtype`, and stores the result.
pub(crate) fn finish(
    processor: impl Processor,
    dtype: DType,
    fold: Fold,
    partials: Vec<Partial>,
    output: &mut Output,
) {
    match dtype {
        DType::F32 => finish_as::<f32>(processor, fold, partials, output),
        DType::F64 => finish_as::<f64>(processor, fold, partials, output),
        DType::I32 => finish_as::<i32>(processor, fold, partials, output),
        DType::U32 => finish_as::<u32>(processor, fold, partials, output),
        _ => finish_as::<i64>(processor, fold, partials, output),
    }
}

fn finish_as<T: Arithmetic>(
    processor: impl Processor,
    fold: Fold,
    mut partials: Vec<Partial>,
    output: &mut Output,
) {
    partials.sort_unstable_by_key(|partial| partial.place);
    let mut matrices = partials.chunk_by(|one, other| one.place[0] == other.place[0]);
    let [rows, columns] = output.shape();
    output.tiles([rows, columns]).drain(|mut matrix| {
        let mut totals = vec![identity::<T>(fold); rows * columns];
        for Partial { reduction, place: [_, top, left], length, numbers } in
            matrices.next().unwrap_or_default()
        {
            let start = match reduction.per {
                Per::Row => *top,
                Per::Column => *left,
                _ => 0,
            };
            join(fold, &mut totals[start..], &bytemuck::cast_slice(numbers)[..*length]);
        }
        copy::store(processor, &totals, matrix.block(0, [0..rows, 0..columns]));
    });
}
