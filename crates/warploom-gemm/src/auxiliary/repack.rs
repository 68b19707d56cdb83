//! The kernel that copies operands which no fast loader can read to scratch memory: aligned, in the type and along
//! the axis that the atom takes, and with zeros up to the end of each row's last vector. It also gathers rows.

use warploom_core::Result;
use warploom_kernel::{Builder, Digit, Launch, Layout, Space, Target, Type, Value};

use super::elementwise::{Vectors, block_threads, share_grid};
use super::quantize::Quantize;
use crate::math::oriented;
use crate::problem::{Repacked, same_bits};
use crate::schedule::{OutputTile, await_previous_kernel, let_next_kernel_start};
use crate::tile::{Cells, Element, View, Window, shift_down};

/// The stored rows of a transposed copy of which one thread writes a vector each. They are adjacent in the original.
const BLOCK_ROWS: u32 = 4;
/// The threads that together write a whole L2 line of each such row.
const LINE_THREADS: u32 = 8;

#[derive(Clone, Debug)]
pub(crate) struct Repack {
    copy: Repacked,
    vectors: Vectors,
}

impl Repack {
    pub(crate) fn new(copy: Repacked) -> Result<Self> {
        let (mut size, axis, length) = (copy.to.size, copy.to.axis(), 16 / copy.to.dtype.bytes());
        if is_transposing(&copy) {
            size[axis] = size[axis].div_ceil(LINE_THREADS.into());
            size[1 - axis] = size[1 - axis].div_ceil(BLOCK_ROWS.into()) * u64::from(LINE_THREADS);
        }
        Ok(Self { vectors: Vectors::new(copy.batch.clone(), size, axis, length)?, copy })
    }

    /// One launch for `all` of a program's repacks. Those before `first_side` get no blocks. `None` if no others are
    /// left.
    pub(crate) fn launch(all: &[Self], first_side: usize, target: &Target) -> Option<Result<Launch>> {
        if all.iter().all(|it| it.copy.side < first_side) {
            return None;
        } else if let Some(quantize) = Quantize::of(&all[0].copy) {
            return Some(quantize.launch(target));
        }

        let k = Builder::new("repack", target, block_threads(target));
        await_previous_kernel(&k);
        let count = |it: &Self| if it.copy.side < first_side { 0 } else { it.vectors.blocks(target) };
        let blocks = share_grid(&k, all, count, Self::run);
        // Not before: the main kernel's waiting blocks would take the room of this one's.
        let_next_kernel_start(&k);
        Some(k.finish(blocks))
    }

    /// Where the vector of the copy at `tile` starts in the original. A row that is not there is the one past the last.
    fn source<'k>(&self, tile: &OutputTile<'k>) -> [Value<'k>; 2] {
        let ([row, column], Some(gathered)) = (tile.corner, &self.copy.gather) else { return tile.corner };
        let k = row.builder();
        let (indices, rows) =
            (View::new(k, gathered), k.argument(self.copy.from.size[0] as u32).named("source_rows"));
        let address = indices.window(&tile.batch, [row, k.constant(Type::U32, 0)]).address([0, 0]);
        let index = k.load(Space::Global, gathered.dtype, address, true).to(Type::I64).to(Type::U64);
        [index.min(rows.to(Type::U64)).to(Type::U32), column]
    }

    fn run<'k>(&self, block: Value<'k>) {
        let k = block.builder();
        let (from, to) = (View::new(k, &self.copy.from), View::new(k, &self.copy.to));
        let is_plain =
            from.axis == to.axis && self.copy.from.is_contiguous() && same_bits(from.dtype, to.dtype);
        self.vectors.each(block, from.axis, |tile, cells| {
            if is_transposing(&self.copy) {
                return self.transpose(&from, &to, tile);
            }
            let (source, target) =
                (from.window(&tile.batch, self.source(tile)), to.window(&tile.batch, tile.corner));
            let store =
                |words: &[Value<'k>]| k.store_words(Space::Global, target.address([0, 0]), 16, words, true);
            if let Some(order) = &self.copy.k_order {
                return store(&self.in_order(&View::new(k, order), tile, source));
            }
            if !is_plain {
                return store(&self.gather(source, cells));
            }
            let by_vector = || store(&self.cut_at_edge(shifted_vector(source.address([0, 0])), source));
            k.if_else(self.is_interior(tile, source), by_vector, || store(&self.gather(source, cells)));
        });
    }

    /// Copies one block of `from` to `to`, transposed in registers. Threads that are neighbours across the copy's
    /// stored rows by their `place` take neighbouring vectors along them instead.
    fn transpose<'k>(&self, from: &View<'k>, to: &View<'k>, place: &OutputTile<'k>) {
        let (axis, length) = (to.axis, 16 / to.dtype.bytes());
        let (along, across) = (place.corner[axis], place.corner[1 - axis]);
        let corner = oriented(
            axis,
            along * LINE_THREADS + across % LINE_THREADS * length,
            across / LINE_THREADS * BLOCK_ROWS,
        );
        let (k, zero) = (along.builder(), along.builder().constant(Type::U32, 0));
        let block = Layout::new([], [Digit::along(axis, length, 1), Digit::along(1 - axis, BLOCK_ROWS, 1)]);
        let elements = from.load(from.window(&place.batch, corner), &Cells::new(&block, zero, [zero; 2]));
        let target = to.window(&place.batch, corner);
        for (vector, row) in elements.chunks(length as usize).zip(0..) {
            let at = oriented(axis, 0, row);
            k.store_words(Space::Global, target.address(at), 16, &self.stored(vector), target.contains(at));
        }
    }

    /// Whether a whole vector of the matrix lies on either side of the one at `tile`, which comes from `source`. Where
    /// rows follow each other without gaps, that may be in a neighbouring row: were each row's ends read element by
    /// element, short rows would keep every warp on that slower path.
    fn is_interior<'k>(&self, tile: &OutputTile<'k>, source: Window<'k>) -> Value<'k> {
        let (axis, length) = (self.copy.to.axis(), 16 / self.copy.to.dtype.bytes());
        let (k, Repacked { from, gather, .. }) = (tile.corner[0].builder(), &self.copy);
        let has_neighbours = gather.is_none()
            && from.strides[1 - axis] == from.size[axis] as i64
            && from.size[axis] >= (2 * length).into();
        let has_neighbours = k.argument(u32::from(has_neighbours)).named("rows_have_neighbours").ne(0);
        let before = tile.corner[axis].gt(0) | has_neighbours & tile.corner[1 - axis].gt(0);
        let after = source.contains(oriented(axis, 2 * length - 1, 0))
            | has_neighbours & source.contains(oriented(axis, 0, 1));
        before & after
    }

    /// The `words` of the vector at `source`, with zeros from the end of its row on.
    fn cut_at_edge<'k>(&self, words: Vec<Value<'k>>, source: Window<'k>) -> Vec<Value<'k>> {
        let (k, bytes) = (words[0].builder(), self.copy.to.dtype.bytes());
        let bits = source.room[self.copy.to.axis()].to(Type::U32).min(16 / bytes) * (8 * bytes);
        let cut = |(word, first): (Value<'k>, u32)| {
            let kept = (k.constant(Type::U32, 1) << (bits % 32)) - 1;
            bits.ge(first + 32).select(word, bits.gt(first).select(word & kept, 0))
        };
        words.into_iter().zip((0..).step_by(32)).map(cut).collect()
    }

    /// The vector at `source`, read element by element, with zeros past the edge.
    fn gather<'k>(&self, source: Window<'k>, cells: &Cells<'k>) -> Vec<Value<'k>> {
        self.convert(cells.offsets.iter().map(|&offset| source.load(offset, self.copy.from.dtype.bytes())))
    }

    /// The vector at `tile`, read from the columns that `order` names, with zeros for those that are not there.
    fn in_order<'k>(&self, order: &View<'k>, tile: &OutputTile<'k>, source: Window<'k>) -> Vec<Value<'k>> {
        let (k, first) = (tile.corner[1].builder(), tile.corner[1]);
        let (zero, columns) =
            (k.constant(Type::U32, 0), k.argument(self.copy.from.size[1] as u32).named("source_columns"));
        let indices = order.window(&tile.batch, [first, zero]);
        self.convert((0..16 / self.copy.to.dtype.bytes()).map(|place| {
            let column =
                indices.contains([place, 0]).select(indices.load([place, 0], 4)[0].min(columns), columns);
            source
                .moved([zero, column - first].map(|by| by.to(Type::I32)))
                .load([0, 0], self.copy.from.dtype.bytes())
        }))
    }

    /// The copy's words, from those of each element of the original.
    fn convert<'k>(&self, loaded: impl Iterator<Item = Vec<Value<'k>>>) -> Vec<Value<'k>> {
        self.stored(&Vec::from_iter(loaded.map(|words| Element::split(self.copy.from.dtype, &words, 1)[0])))
    }

    /// The copy's words for `elements` of the original.
    fn stored<'k>(&self, elements: &[Element<'k>]) -> Vec<Value<'k>> {
        let (from, to) = (self.copy.from.dtype, self.copy.to.dtype);
        if same_bits(from, to) {
            return Element::join(to, elements);
        }
        let numbers: Vec<_> =
            elements.iter().map(|element| element.number(from).to(Type::holding(to))).collect();
        numbers[0].builder().pack(to, &numbers)
    }
}

/// Whether `copy` is a plain transpose: of contiguous rows, with no gather and no order of K.
fn is_transposing(Repacked { from, to, gather, k_order, .. }: &Repacked) -> bool {
    from.axis() != to.axis() && from.is_contiguous() && gather.is_none() && k_order.is_none()
}

/// The 16 bytes at any `address`, from the two aligned vectors that they lie in.
fn shifted_vector(address: Value<'_>) -> Vec<Value<'_>> {
    let (k, aligned) = (address.builder(), address & -16);
    let vectors = [aligned, aligned + 16].map(|at| k.load_words(Space::Global, at, 16, true));
    shift_down(vectors, address.to(Type::U32) % 16)
}
