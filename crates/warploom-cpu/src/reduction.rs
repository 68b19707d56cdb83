//! Reductions: each tile folds its own elements, and the tiles' results are joined in the order of their places.

use std::ops::{ControlFlow, Range};
use std::sync::{Mutex, PoisonError};

use warploom_core::{DType, Fold, Per, Problem, Reduction, Result, error};

use crate::arithmetic::Arithmetic;
use crate::copy;
use crate::simd::{MAX_LANES, Processor};
use crate::view::output::{Output, Tile};

/// The tile of a product that reduces. Being fixed, it makes the order depend on neither M nor the threads.
pub(crate) const TILE: [usize; 2] = [240, 512];

/// Every tile's share of one reduction.
pub(crate) struct Shares {
    reduction: Reduction,
    /// How many tiles a matrix has, down and across.
    tiles: [usize; 2],
    /// How many numbers a whole tile's share has.
    length: usize,
    /// Room for the partial results, of any type, for each tile, in the order of their [indices](Tile::index).
    numbers: Mutex<Vec<u64>>,
}

impl Shares {
    pub(crate) fn new(reduction: Reduction, problem: &Problem) -> Result<Self> {
        let size = [problem.m as usize, problem.n as usize];
        let tiles = [0, 1].map(|axis| size[axis].div_ceil(TILE[axis]));
        let [rows, columns] = reduction.shape([0, 1].map(|axis| size[axis].min(TILE[axis]) as u64));
        let length = (rows * columns) as usize;
        let count =
            tiles.into_iter().chain([problem.batch_count() as usize]).fold(length, usize::saturating_mul);
        let numbers = bytemuck::try_zeroed_vec(count).map_err(|()| {
            error!(OutOfMemory, "the host has no memory for a reduction's {count} partial results")
        })?;
        Ok(Self { reduction, tiles, length, numbers: Mutex::new(numbers) })
    }

    /// The share of a tile that has folded nothing yet.
    pub(crate) fn start(&self) -> Partial {
        Partial { reduction: self.reduction, length: self.length, numbers: Vec::new() }
    }

    /// Keeps the share of `tile`.
    pub(crate) fn keep(&self, tile: &Tile, Partial { numbers, .. }: &Partial) {
        let mut all = self.numbers.lock().unwrap_or_else(PoisonError::into_inner);
        all[tile.index * self.length..][..numbers.len()].copy_from_slice(numbers);
    }

    /// Joins the shares, which are numbers of `dtype`, and stores the result.
    pub(crate) fn finish(self, processor: impl Processor, dtype: DType, output: &mut Output) {
        match dtype {
            DType::F32 => self.finish_as::<f32>(processor, output),
            DType::F64 => self.finish_as::<f64>(processor, output),
            DType::I32 => self.finish_as::<i32>(processor, output),
            DType::U32 => self.finish_as::<u32>(processor, output),
            _ => self.finish_as::<i64>(processor, output),
        }
    }

    fn finish_as<T: Arithmetic>(self, processor: impl Processor, output: &mut Output) {
        let Self { reduction: Reduction { fold, per }, tiles: [down, across], length, numbers } = self;
        let numbers = numbers.into_inner().unwrap_or_else(PoisonError::into_inner);
        output.tiles(TILE, 1).drain(|mut part| {
            let (top, left) = (part.rows.start / TILE[0], part.columns.start / TILE[1]);
            let shape = [part.rows.len(), part.columns.len()];
            let totals = &mut [identity::<T>(fold); TILE[1]][..shape[0] * shape[1]];
            for row in if per == Per::Row { top..top + 1 } else { 0..down } {
                for column in if per == Per::Column { left..left + 1 } else { 0..across } {
                    let tile = (part.batch * down + row) * across + column;
                    join(fold, totals, bytemuck::cast_slice(&numbers[tile * length..][..length]));
                }
            }
            copy::store(processor, totals, part.block(0, [0..shape[0], 0..shape[1]]));
            ControlFlow::Continue(())
        });
    }
}

/// One tile's share of one reduction.
pub(crate) struct Partial {
    reduction: Reduction,
    length: usize,
    /// Room for `length` numbers of the epilogue's type, or nothing before the first block.
    numbers: Vec<u64>,
}

impl Partial {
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
    match fold {
        Fold::Sum | Fold::AbsMax => T::default(),
        Fold::Max => T::LEAST,
        Fold::Min => T::GREATEST,
    }
}

/// Joins each value to the total in its place.
#[inline(always)]
fn join<T: Arithmetic>(fold: Fold, totals: &mut [T], values: &[T]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = match fold {
            Fold::Sum => total.plus(value),
            Fold::Max | Fold::AbsMax => total.larger(value),
            Fold::Min => total.smaller(value),
        };
    }
}
