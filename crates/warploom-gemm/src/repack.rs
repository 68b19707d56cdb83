//! The kernel that copies factors which no fast loader can read to scratch memory: aligned, in the type and along
//! the axis that the product takes, and with zeros up to the end of each line's last vector. It also gathers rows.

use warploom_core::{Result, ensure, error};
use warploom_kernel::{Builder, Launch, Space, Target, Type, Value};

use crate::elementwise::{Vectors, block_threads};
use crate::job::{Job, Tensor};
use crate::kernel::{await_previous_kernel, let_next_kernel_start};
use crate::loader::{Wants, same_bits};
use crate::scheduler::Work;
use crate::tile::{Cells, Element, View, Window, oriented, shift_down};

#[derive(Clone, Debug)]
pub(crate) struct Repack {
    pub from: Tensor,
    pub to: Tensor,
    /// For each row of the copy, its row in the original.
    gathered: Option<Tensor>,
    /// The same for each column.
    order: Option<Tensor>,
    vectors: Vectors,
}

impl Repack {
    /// Makes the job read the chosen factors from copies.
    pub(crate) fn all(
        job: &mut Job,
        chosen: [bool; 2],
        wants: Wants,
        scratch_bytes: &mut u64,
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (side, is_chosen) in chosen.into_iter().enumerate() {
            if is_chosen {
                all.extend(Self::of_side(job, side, wants, scratch_bytes)?);
            } else if let Some(reason) = job.needs_repack(side) {
                return Err(error!(
                    Unsupported,
                    "{reason}, which takes a repack. Leave repack to the planner."
                ));
            }
        }
        Ok(all)
    }

    /// The copy of one factor, and that of a second weight beside it in the same layout.
    fn of_side(job: &mut Job, side: usize, wants: Wants, scratch_bytes: &mut u64) -> Result<Vec<Self>> {
        let gathered = job.gathered.take_if(|_| side == usize::from(job.swapped));
        let order = job.quantized.order.take_if(|_| side == usize::from(job.swapped));
        let is_coded = job.coding(side).is_some();
        let (first, up) = (&job.factors[side], job.up.as_ref().filter(|_| job.halves(side) == 2));
        let size = [gathered.as_ref().unwrap_or(first).size[0], first.size[1]];
        ensure!(
            !size.contains(&0),
            Unsupported,
            "{} is empty, so there is nothing to repack",
            job.name(side)
        );
        let keeps_axis = wants.turns && first.is_contiguous() && size[first.axis()] >= 16;
        let axis = match gathered {
            Some(_) => 1,
            None if is_coded || order.is_some() || job.grouped_axis() == Some(side) => 1,
            None if keeps_axis => first.axis(),
            None => wants.axis,
        };
        let (dtype, mut batch) =
            (if wants.widens || is_coded { first.dtype } else { wants.dtype }, job.batch_of(first));
        for other in up.into_iter().chain(&gathered).chain(&order) {
            batch.iter_mut().zip(job.batch_of(other)).for_each(|(size, other)| *size = other.max(*size));
        }
        job.constant[side] = false;
        let up = job.up.as_mut().filter(|_| side != usize::from(job.swapped));
        let repack = |factor: &mut Tensor| {
            let to = Tensor::scratch(scratch_bytes, dtype, &batch, size, axis)?.with_whole_vectors();
            let vectors = Vectors::new(batch.clone(), to.size, axis, 16 / dtype.bytes())?;
            Ok(Self {
                from: std::mem::replace(factor, to.clone()),
                to,
                gathered: gathered.clone(),
                order: order.clone(),
                vectors,
            })
        };
        [&mut job.factors[side]].into_iter().chain(up).map(repack).collect()
    }

    /// Where a vector of the copy starts in the original. A row that is not there is the one past the last.
    fn source<'k>(&self, work: &Work<'k>) -> [Value<'k>; 2] {
        let ([row, column], Some(gathered)) = (work.corner, &self.gathered) else { return work.corner };
        let k = row.builder();
        let (indices, rows) = (View::new(k, gathered), k.argument(self.from.size[0] as u32));
        let address = indices.window(&work.batch, [row, k.constant(Type::U32, 0)]).address([0, 0]);
        let index = k.load(Space::Global, gathered.dtype, address, true).to(Type::I64).to(Type::U64);
        [index.min(rows.to(Type::U64)).to(Type::U32), column]
    }

    fn copy<'k>(&self, block: Value<'k>) {
        let k = block.builder();
        let (from, to) = (View::new(k, &self.from), View::new(k, &self.to));
        let is_plain = from.axis == to.axis && self.from.is_contiguous() && same_bits(from.dtype, to.dtype);
        self.vectors.each(block, from.axis, |work, cells| {
            let (source, target) =
                (from.window(&work.batch, self.source(work)), to.window(&work.batch, work.corner));
            let store =
                |words: &[Value<'k>]| k.store_words(Space::Global, target.address([0, 0]), 16, words, true);
            if let Some(order) = &self.order {
                return store(&self.in_order(&View::new(k, order), work, source, cells));
            }
            if !is_plain {
                return store(&self.gather(source, cells));
            }
            let by_elements = || store(&self.gather(source, cells));
            k.if_else(
                self.is_interior(work, source),
                || store(&shifted_vector(source.address([0, 0]))),
                by_elements,
            );
        });
    }

    /// Whether a whole vector of the line lies on either side of this one.
    fn is_interior<'k>(&self, work: &Work<'k>, source: Window<'k>) -> Value<'k> {
        let (axis, length) = (self.to.axis(), 16 / self.to.dtype.bytes());
        work.corner[axis].gt(0) & source.contains(oriented(axis, 2 * length - 1, 0))
    }

    /// A vector read element by element, with zeros past the edge.
    fn gather<'k>(&self, source: Window<'k>, cells: &Cells<'k>) -> Vec<Value<'k>> {
        self.convert(cells.offsets.iter().map(|&offset| source.load(offset, self.from.dtype.bytes())))
    }

    /// The same from the columns that an order names, with zeros for those that are not there.
    fn in_order<'k>(
        &self,
        order: &View<'k>,
        work: &Work<'k>,
        source: Window<'k>,
        cells: &Cells<'k>,
    ) -> Vec<Value<'k>> {
        let (k, first) = (work.start.builder(), work.corner[1]);
        let (zero, columns) = (k.constant(Type::U32, 0), k.argument(self.from.size[1] as u32));
        let indices = order.window(&work.batch, [first, zero]);
        self.convert(cells.offsets.iter().map(|&[_, place]| {
            let column =
                indices.contains([place, 0]).select(indices.load([place, 0], 4)[0].min(columns), columns);
            source
                .moved([zero, column - first].map(|by| by.to(Type::I32)))
                .load([0, 0], self.from.dtype.bytes())
        }))
    }

    /// The copy's words, from those of each element of the original.
    fn convert<'k>(&self, loaded: impl Iterator<Item = Vec<Value<'k>>>) -> Vec<Value<'k>> {
        let (from, to) = (self.from.dtype, self.to.dtype);
        let elements: Vec<_> = loaded.map(|words| Element::split(from, &words, 1)[0]).collect();
        if same_bits(from, to) {
            return Element::join(to, &elements);
        }
        let numbers: Vec<_> =
            elements.iter().map(|element| element.number(from).to(Type::holding(to))).collect();
        numbers[0].builder().pack(to, &numbers)
    }
}

/// The 16 bytes at any address, from the two aligned vectors that they lie in.
fn shifted_vector(address: Value<'_>) -> Vec<Value<'_>> {
    let (k, aligned) = (address.builder(), address & -16);
    shift_down(
        [aligned, aligned + 16].map(|at| k.load_words(Space::Global, at, 16, true)),
        address.to(Type::U32) % 16,
    )
}

/// One launch for all of a program's repacks.
pub(crate) fn launch(repacks: &[Repack], target: &Target) -> Result<Launch> {
    let k = Builder::new("repack", target, block_threads(target));
    await_previous_kernel(&k);
    let mut blocks = 0;
    for repack in repacks {
        let (block, count) = (k.block() - k.argument(blocks), repack.vectors.blocks(target));
        k.when(block.lt(k.argument(count)), || repack.copy(block));
        blocks += count;
    }
    // Not before: the main kernel's waiting blocks would take the room of this one's.
    let_next_kernel_start(&k);
    k.finish(blocks)
}
