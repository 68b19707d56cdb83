//! Reductions: each tile folds its own elements, and the tiles' results are joined in the order of their places.

use std::ops::{ControlFlow, Range};
use std::sync::{Mutex, PoisonError};

use warploom_core::{DType, Fold, Problem, Reduction, Result, common_multiple, error};

use crate::arithmetic::Arithmetic;
use crate::copy;
use crate::cut::Cut;
use crate::simd::{MAX_LANES, Processor};
use crate::view::output::{Output, Tile};

/// The tile of `problem`, which reduces. It depends on neither M nor the threads, so nor does the order. It cuts no
/// head and parts no partners.
pub(crate) fn tile(problem: &Problem) -> [usize; 2] {
    const USUAL: [usize; 2] = [240, 512];
    let heads = problem.results().filter_map(|result| result.reduction?.span[1]);
    let unit = common_multiple(heads.map(u64::from).chain([problem.epilogue.partner_period(16)]));
    let width = USUAL[1].checked_next_multiple_of(unit as usize).unwrap_or(usize::MAX);
    [(USUAL[0] * USUAL[1] / width).max(1), width]
}

/// Every tile's share of one reduction.
pub(crate) struct Shares {
    reduction: Reduction,
    /// How many tiles a matrix has, down and across.
    tiles: [usize; 2],
    /// The rows and columns of a whole tile's share.
    shape: [usize; 2],
    /// Room for the partial results, of any type, for each tile, in the order of their [indices](Tile::index).
    numbers: Mutex<Vec<u64>>,
}

impl Shares {
    pub(crate) fn new(reduction: Reduction, problem: &Problem) -> Result<Self> {
        let (size, tile) = ([problem.m as usize, problem.n as usize], tile(problem));
        let tiles = [0, 1].map(|axis| size[axis].div_ceil(tile[axis]));
        let shape = reduction
            .shape([0, 1].map(|axis| size[axis].clamp(1, tile[axis]) as u64))
            .map(|size| size as usize);
        let count =
            tiles.into_iter().chain(shape).fold(problem.batch_count() as usize, usize::saturating_mul);
        let numbers = bytemuck::try_zeroed_vec(count).map_err(|()| {
            error!(OutOfMemory, "the host has no memory for a reduction's {count} partial results")
        })?;
        Ok(Self { reduction, tiles, shape, numbers: Mutex::new(numbers) })
    }

    /// The share of a tile that has folded nothing yet.
    pub(crate) fn start(&self) -> Partial {
        Partial { reduction: self.reduction, shape: self.shape, numbers: Vec::new() }
    }

    /// Keeps the share of `tile`.
    pub(crate) fn keep(&self, tile: &Tile, Partial { numbers, .. }: &Partial) {
        let mut all = self.numbers.lock().unwrap_or_else(PoisonError::into_inner);
        all[tile.index * self.shape[0] * self.shape[1]..][..numbers.len()].copy_from_slice(numbers);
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
        let Self { reduction: Reduction { fold, span }, tiles, shape, numbers } = self;
        let (numbers, length) =
            (numbers.into_inner().unwrap_or_else(PoisonError::into_inner), shape[0] * shape[1]);
        output.tiles(Cut::whole(shape), 1, 1).drain(0, |mut part| {
            let (corner, size) =
                ([part.rows.start, part.columns.start], [part.rows.len(), part.columns.len()]);
            let [rows, columns] = [0, 1].map(|axis| match (span[axis], corner[axis] / shape[axis]) {
                (Some(_), own) => own..own + 1,
                (None, _) => 0..tiles[axis],
            });
            let mut totals = vec![identity::<T>(fold); length];
            for row in rows {
                for column in columns.clone() {
                    let tile = (part.batch * tiles[0] + row) * tiles[1] + column;
                    join(fold, &mut totals, bytemuck::cast_slice(&numbers[tile * length..][..length]));
                }
            }
            for (row, totals) in totals.chunks(shape[1]).take(size[0]).enumerate() {
                copy::store(processor, &totals[..size[1]], part.block(0, [row..row + 1, 0..size[1]]));
            }
            ControlFlow::Continue(())
        });
    }
}

/// One tile's share of one reduction.
pub(crate) struct Partial {
    reduction: Reduction,
    shape: [usize; 2],
    /// Room for that many numbers of the epilogue's type, or nothing before the first block.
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
        let (Reduction { fold, span }, [height, width]) = (self.reduction, self.shape);
        if self.numbers.is_empty() {
            self.numbers.resize(height * width, 0);
            bytemuck::cast_slice_mut(&mut self.numbers).fill(identity::<T>(fold));
        }
        let totals = bytemuck::cast_slice_mut::<_, T>(&mut self.numbers);
        processor.vectorize(
            #[inline(always)]
            || {
                for (row, values) in rows.clone().zip(values.chunks_exact(columns.len())) {
                    let totals = &mut totals[span[0].map_or(0, |_| row * width)..];
                    match span[1].map(|span| span as usize) {
                        Some(1) => join(fold, &mut totals[columns.clone()], values),
                        Some(span) => {
                            let (first, rest) =
                                values.split_at((span - columns.start % span).min(values.len()));
                            for (values, head) in
                                [first].into_iter().chain(rest.chunks(span)).zip(columns.start / span..)
                            {
                                join_all(fold, &mut totals[head..], values);
                            }
                        }
                        None => join_all(fold, totals, values),
                    }
                }
            },
        );
    }
}

fn identity<T: Arithmetic>(fold: Fold) -> T {
    match fold {
        Fold::Sum | Fold::AbsMax => T::default(),
        Fold::Max | Fold::LogSumExp => T::LEAST,
        Fold::Min => T::GREATEST,
    }
}

/// Joins all `values` to the first of `totals`.
#[inline(always)]
fn join_all<T: Arithmetic>(fold: Fold, totals: &mut [T], values: &[T]) {
    if fold == Fold::LogSumExp {
        return join(fold, totals, &[T::log_sum_exp(values)]);
    }
    let mut lanes = [identity(fold); MAX_LANES];
    for values in values.chunks(MAX_LANES) {
        join(fold, &mut lanes, values);
    }
    for lane in lanes {
        join(fold, totals, &[lane]);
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
            Fold::LogSumExp => T::log_sum_exp(&[*total, value]),
        };
    }
}
