//! Evaluates the epilogue's graph on a block of sums, one node at a time, so that each node is a plain loop.

use std::ops::Range;

use warploom_core::{DType, Node, NodeId};

use crate::copy;
use crate::job::Job;
use crate::number::Number;
use crate::scratch::Scratch;
use crate::simd::Processor;
use crate::view::{Tile, View, pieces};

/// The elements in a block. Every node's values then stay in the first-level cache.
const BLOCK: usize = 512;

/// Finishes one block: the sums, their rows and columns within the tile, and room for every node's values.
type Evaluate<'a> = dyn Fn(&mut Tile, [Range<usize>; 2], View, &mut [u8]) + Sync + 'a;

pub(crate) struct Epilogue<'a> {
    evaluate: Box<Evaluate<'a>>,
    nodes: usize,
}

impl<'a> Epilogue<'a> {
    pub(crate) fn new<P: Processor + 'a>(processor: P, job: &'a Job) -> Self {
        let evaluate = match job.problem.epilogue_type() {
            DType::F32 => evaluate::<P, f32>,
            DType::F64 => evaluate::<P, f64>,
            DType::I32 => evaluate::<P, i32>,
            DType::U32 => evaluate::<P, u32>,
            _ => evaluate::<P, i64>,
        };
        Self {
            evaluate: Box::new(move |tile, block, sums, values| {
                evaluate(processor, job, tile, block, sums, values)
            }),
            nodes: job.problem.epilogue.nodes().len(),
        }
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        Scratch::bytes::<u64>(self.nodes * BLOCK)
    }

    /// Turns `sums` into the output's elements, starting at `[top, left]` within the tile.
    pub(crate) fn apply(&self, tile: &mut Tile, [top, left]: [usize; 2], sums: View, scratch: &mut [u8]) {
        let [height, width] = sums.shape();
        for rows in pieces(height, BLOCK / width.min(BLOCK)) {
            for columns in pieces(width, BLOCK) {
                let block = [shifted(&rows, top), shifted(&columns, left)];
                (self.evaluate)(tile, block, sums.part(rows.clone(), columns), scratch);
            }
        }
    }
}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

fn evaluate<P: Processor, T: Number>(
    processor: P,
    job: &Job,
    tile: &mut Tile,
    [rows, columns]: [Range<usize>; 2],
    sums: View,
    scratch: &mut [u8],
) {
    let values = bytemuck::cast_slice_mut::<u8, T>(scratch).as_chunks_mut::<BLOCK>().0;
    let (graph, width, count) = (&job.problem.epilogue, columns.len(), rows.len() * columns.len());
    let within = [shifted(&rows, tile.rows.start), shifted(&columns, tile.columns.start)];
    let output = tile.output.part(rows, columns);
    for (index, node) in graph.nodes().iter().enumerate() {
        let (earlier, later) = values.split_at_mut(index);
        let (input, result) = (|id: NodeId| &earlier[id.index()][..count], &mut later[0][..count]);
        match *node {
            Node::Sum => copy::load(processor, sums, result, width),
            Node::Operand(index) => {
                let operand = job.operands[index].as_ref().map(|operand| operand.matrix(tile.batch));
                let block =
                    operand.map_or(output.as_view(), |view| view.part(within[0].clone(), within[1].clone()));
                copy::load(processor, block, result, width);
            }
            Node::Scalar { index, .. } => result.fill(T::from_scalar(job.scalars[index])),
            Node::Add(x, y) => combine(processor, input(x), input(y), result, T::plus),
            Node::Multiply(x, y) => combine(processor, input(x), input(y), result, T::times),
            Node::Activate(activation, x) => {
                processor.vectorize(
                    #[inline(always)]
                    || T::activate(activation, input(x), result),
                );
            }
        }
    }
    copy::store(processor, &values[graph.result().index()][..count], output);
}

fn combine<P: Processor, T: Number>(
    processor: P,
    x: &[T],
    y: &[T],
    result: &mut [T],
    function: impl Fn(T, T) -> T,
) {
    processor.vectorize(
        #[inline(always)]
        || {
            for (result, (&x, &y)) in result.iter_mut().zip(x.iter().zip(y)) {
                *result = function(x, y);
            }
        },
    );
}
