//! Evaluates the epilogue's graph on a block of sums, one node at a time, so that each node is a plain loop.

use std::ops::Range;

use warploom_core::{DType, Node, NodeId, Position, Scatter, Stored};

use crate::arithmetic::{self, Arithmetic};
use crate::copy;
use crate::job::Job;
use crate::reduction::Partial;
use crate::simd::Processor;
use crate::view::output::Tile;
use crate::view::{View, ViewMut, pieces};

/// The elements in a block. Every node's values then stay in L1.
const BLOCK: usize = 512;

/// Room for one node's values, of whatever type.
pub(crate) type Slot = [u64; BLOCK];

/// Where one tile's results go.
pub(crate) struct Results<'a> {
    pub tile: Tile<'a>,
    /// One for each reduction.
    pub partials: Vec<Partial>,
}

/// Some full sums, and their rows and columns within the tile.
#[derive(Clone)]
pub(crate) struct Sums<'a> {
    pub place: [Range<usize>; 2],
    pub sums: View<'a>,
    /// Those with the second weight, if there is one.
    pub up: Option<View<'a>>,
}

/// As much of some [`Sums`] as is evaluated at once.
struct Block<'a> {
    own: Sums<'a>,
    /// All of them. If the epilogue has partners, they are the whole tile's.
    all: &'a Sums<'a>,
}

type Finish<'a> = dyn Fn(&Block, &mut Results, &mut [Slot]) + Sync + 'a;

pub(crate) struct Epilogue<'a> {
    finish: Box<Finish<'a>>,
    nodes: usize,
    is_identity: bool,
}

impl<'a> Epilogue<'a> {
    pub(crate) fn new<P: Processor>(processor: P, job: &'a Job) -> Self {
        let finish = match job.problem.epilogue_type() {
            DType::F32 => finish::<P, f32>,
            DType::F64 => finish::<P, f64>,
            DType::I32 => finish::<P, i32>,
            DType::U32 => finish::<P, u32>,
            _ => finish::<P, i64>,
        };
        Self {
            finish: Box::new(move |sums, results, slots| finish(processor, job, sums, results, slots)),
            nodes: job.problem.epilogue.nodes().len(),
            is_identity: job.problem.epilogue.is_identity(),
        }
    }

    /// One for each node, and a spare.
    pub(crate) fn slots(&self) -> usize {
        self.nodes + 1
    }

    /// Turns `all` of some sums into results. If the epilogue has partners, they are all of the tile's.
    pub(crate) fn apply(&self, all: &Sums, results: &mut Results, slots: &mut [Slot]) {
        if self.is_identity {
            return (self.finish)(&Block { own: all.clone(), all }, results, slots);
        }
        let [height, width] = all.sums.shape();
        for rows in pieces(height, BLOCK / width.min(BLOCK)) {
            for columns in pieces(width, BLOCK) {
                let own = Sums {
                    place: [shifted(&rows, all.place[0].start), shifted(&columns, all.place[1].start)],
                    sums: all.sums.part(rows.clone(), columns.clone()),
                    up: all.up.map(|up| up.part(rows.clone(), columns)),
                };
                (self.finish)(&Block { own, all }, results, slots);
            }
        }
    }
}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

fn values<T: Arithmetic>(slots: &[Slot], id: NodeId, count: usize) -> &[T] {
    &bytemuck::cast_slice(&slots[id.index()])[..count]
}

fn finish<P: Processor, T: Arithmetic>(
    processor: P,
    job: &Job,
    whole @ Block { own: block, .. }: &Block,
    results: &mut Results,
    slots: &mut [Slot],
) {
    let (graph, Results { tile, partials }) = (&job.problem.epilogue, results);
    if graph.is_identity() {
        return copy::store_view::<P, T>(processor, block.sums, tile.block(0, block.place.clone()));
    }
    let (spare, slots) = slots.split_last_mut().expect("there is a spare");
    for (id, node) in graph.steps() {
        let step = if graph.is_index(id) { step::<P, i64> } else { step::<P, T> };
        step(processor, job, node, whole, tile, &mut slots[..=id.index()], spare);
    }

    let count = block.place[0].len() * block.place[1].len();
    let (mut tiled, mut scattered, mut partials) = (0.., job.scattered.iter(), partials.iter_mut());
    for Stored { node, matrix, reduction, scatter } in job.problem.results() {
        let result = values::<T>(slots, node, count);
        if let Some(partial) = reduction.and_then(|_| partials.next()) {
            partial.add(processor, result, &block.place);
        } else if let Some((Scatter { offset, valid, .. }, output)) =
            scatter.and_then(|map| Some((map, scattered.next()?)))
        {
            copy::store(processor, result, ViewMut::of_rows(matrix.dtype, spare, [1, count]));
            let elements = bytemuck::bytes_of(spare).chunks_exact(matrix.dtype.bytes() as usize);
            let [offsets, valid] = [offset, valid].map(|id| values::<i64>(slots, id, count));
            for ((element, &offset), _) in elements.zip(offsets).zip(valid).filter(|&(_, &valid)| valid != 0)
            {
                output.write(offset, element);
            }
        } else {
            let output = tiled.next().expect("the range is endless");
            copy::store(processor, result, tile.block(output, block.place.clone()));
        }
    }
}

/// Sets `result` to the elements of `source` at `places`, or to zero for a place outside it.
fn gather<T: Arithmetic>(
    processor: impl Processor,
    source: View,
    places: impl Iterator<Item = [u64; 2]>,
    result: &mut [T],
    spare: &mut Slot,
) {
    let (dtype, [rows, columns], count) =
        (source.dtype(), source.shape().map(|size| size as u64), result.len());
    for (element, [row, column]) in
        bytemuck::bytes_of_mut(spare).chunks_exact_mut(dtype.bytes() as usize).zip(places)
    {
        match row < rows && column < columns {
            true => element.copy_from_slice(source.run(row as usize, column as usize, 1)),
            false => element.fill(0),
        }
    }
    copy::load(processor, View::of_rows(dtype, spare, [1, count], count), result, count);
}

/// The sum of `row` of `table` in the order of its columns, or zero if there is no such row.
fn row_sum<T: Arithmetic>(processor: impl Processor, table: View, row: u64, spare: &mut Slot) -> T {
    let ([rows, columns], numbers) = (table.shape(), bytemuck::cast_slice_mut::<_, T>(spare));
    pieces(if row < rows as u64 { columns } else { 0 }, BLOCK).fold(T::default(), |sum, columns| {
        let count = columns.len();
        copy::load(
            processor,
            table.part(row as usize..row as usize + 1, columns),
            &mut numbers[..count],
            count,
        );
        numbers[..count].iter().fold(sum, |sum, &number| sum.plus(number))
    })
}

/// Evaluates a node into the last slot.
fn step<P: Processor, T: Arithmetic>(
    processor: P,
    job: &Job,
    node: Node,
    Block { own: block, all }: &Block,
    tile: &mut Tile,
    slots: &mut [Slot],
    spare: &mut Slot,
) {
    let [rows, columns] =
        [shifted(&block.place[0], tile.rows.start), shifted(&block.place[1], tile.columns.start)];
    let (width, count) = (columns.len(), rows.len() * columns.len());
    let (result, earlier) = slots.split_last_mut().expect("the node has a slot");
    let result = &mut bytemuck::cast_slice_mut::<_, T>(result)[..count];
    let input = |id| values::<T>(earlier, id, count);
    macro_rules! vectorized {
        ($work:expr) => {
            processor.vectorize(
                #[inline(always)]
                || $work,
            )
        };
    }
    match node {
        Node::Sum => copy::load(processor, block.sums, result, width),
        Node::Up => copy::load(processor, block.up.expect("the product is gated"), result, width),
        Node::Operand(index) => match &job.operands[index] {
            Some(operand) => {
                copy::load(processor, operand.matrix(tile.batch).part(rows, columns), result, width)
            }
            None => copy::load(processor, tile.block(0, block.place.clone()).as_view(), result, width),
        },
        Node::Partner(index) => {
            let (partner, [rows, columns]) = (&job.problem.epilogue.partners[index], block.place.clone());
            let sums = all.up.filter(|_| partner.is_up).unwrap_or(all.sums);
            let of_row = |row| columns.clone().map(move |column| [row as u64, partner.column(column as u64)]);
            gather(processor, sums, rows.flat_map(of_row), result, spare);
        }
        Node::Element(table, indices) => {
            let [rows, columns] = indices.map(|id| values::<i64>(earlier, id, count));
            let places =
                rows.iter().zip(columns).map(|(&row, &column)| [row, column].map(i64::cast_unsigned));
            gather(processor, job.tables[table].matrix(tile.batch), places, result, spare);
        }
        Node::RowSum(table, row) => {
            let (table, mut sums) = (job.tables[table].matrix(tile.batch), result.iter_mut());
            for run in values::<i64>(earlier, row, count).chunk_by(i64::eq) {
                let sum = row_sum(processor, table, run[0].cast_unsigned(), spare);
                sums.by_ref().take(run.len()).for_each(|result| *result = sum);
            }
        }
        Node::Scalar { index, .. } => result.fill(T::from_scalar(job.scalars[index])),
        Node::Integer(value) => result.fill(T::from_i64(value)),
        Node::Float(bits) => result.fill(T::from_f64(f64::from_bits(bits))),
        Node::Position(position) => {
            for (row, values) in rows.zip(result.chunks_exact_mut(width)) {
                match position {
                    Position::Batch => values.fill(T::from_i64(tile.batch as i64)),
                    Position::Row => values.fill(T::from_i64(row as i64)),
                    Position::Column => values
                        .iter_mut()
                        .zip(columns.clone())
                        .for_each(|(value, column)| *value = T::from_i64(column as i64)),
                }
            }
        }
        Node::FromIndex(x) => {
            let indices = View::of_rows(DType::I64, &earlier[x.index()], [1, count], count);
            copy::load(processor, indices, result, count);
        }
        Node::Unary(function, x) => vectorized!(T::unary(function, input(x), result)),
        Node::Binary(function, x, y) => vectorized!(arithmetic::binary(function, input(x), input(y), result)),
        Node::Select(condition, x, y) => {
            vectorized!(arithmetic::select([condition, x, y].map(input), result))
        }
        Node::Activate(activation, x) => vectorized!(T::activate(activation, input(x), result)),
        Node::Slope(activation, x) => vectorized!(T::slope(activation, input(x), result)),
        Node::Round(dtype, x) => {
            copy::store(processor, input(x), ViewMut::of_rows(dtype, spare, [1, count]));
            copy::load(processor, ViewMut::of_rows(dtype, spare, [1, count]).as_view(), result, count);
        }
    }
}
