//! The epilogue's reductions, of which a kernel leaves one partial result for each *patch* of its tile.
//!
//! A thread joins its own values of a patch as their subtiles are finished. Once a patch is complete the lanes that
//! share it join theirs, each keeping half of the patches at every exchange. The warps of a warpgroup join theirs at
//! the end of the tile, through shared memory.

use std::cell::RefCell;
use std::collections::BTreeMap;

use warploom_core::{Binary, Fold, Node, NodeId};
use warploom_kernel::{Builder, Layout, Space, Type, Value};

use super::EpilogueSpec;
use super::exchange::{Exchange, trade};
use super::fold::{Term, Total, fold};
use crate::problem::{Extra, Gemm};
use crate::schedule::OutputTile;
use crate::stage::warpgroup_barrier;
use crate::tile::{Cells, View};

/// The most cells along N that share one test of the edge. Each power of two in N up to this makes another kernel.
const EDGE_RUN: u32 = 64;

/// Each reduction of a product.
pub(crate) struct Reductions<'k>(Vec<Patches<'k>>);

impl<'k> Reductions<'k> {
    /// The reductions of `gemm`, in a warp that finishes subtiles by `spec`, and passes values to other warps through
    /// `exchange`.
    pub(super) fn new(gemm: &Gemm, spec: &'k EpilogueSpec, exchange: Exchange<'k>) -> Self {
        let patches = |extra| Patches::new(exchange.memory.builder(), gemm, extra, Some((spec, exchange)));
        Self(gemm.epilogue.extras.iter().filter_map(patches).collect())
    }

    /// The reductions of `gemm`, in a kernel whose threads each hold whole patches.
    pub(crate) fn by_lanes(k: &'k Builder, gemm: &Gemm) -> Self {
        Self(gemm.epilogue.extras.iter().filter_map(|extra| Patches::new(k, gemm, extra, None)).collect())
    }

    /// The nodes whose values [`Self::add`] takes.
    pub(super) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.0.iter().flat_map(|patches| [Some(patches.node), patches.factor]).flatten()
    }

    /// Takes in the `values` of its [nodes](Self::nodes) at `cells` of `tile`, which are the warp's next subtile. Every
    /// warp calls it for each of its subtiles in order, with all of its lanes.
    pub(super) fn add(&self, tile: &OutputTile<'k>, cells: &Cells<'k>, values: &[Vec<Value<'k>>]) {
        let mut values = values.iter();
        for patches in &self.0 {
            let (numbers, factors) = (values.next(), patches.factor.and_then(|_| values.next()));
            let term = |(cell, &number)| (number, factors.map(|factors: &Vec<_>| factors[cell]));
            patches.add(tile, cells, &Vec::from_iter(numbers.into_iter().flatten().enumerate().map(term)));
        }
    }
}

/// The partial results of one reduction.
struct Patches<'k> {
    k: &'k Builder,
    view: View<'k>,
    how: Fold,
    /// What is reduced. A sum of products that nothing else needs takes their two factors.
    node: NodeId,
    factor: Option<NodeId>,
    patch: [u32; 2],
    /// Along each axis on which an edge may cut a patch: the product's size, and the cells that it never parts.
    edges: [Option<(Value<'k>, u32)>; 2],
    /// The warp's subtiles, unless it takes them one by one, and the memory that it shares with the other warps of a
    /// patch.
    subtiles: Option<(&'k EpilogueSpec, Exchange<'k>)>,
    /// The bits in which the indices of the lanes that share a patch differ.
    sharers: Vec<u32>,
    progress: RefCell<Progress<'k>>,
}

/// How far a warp has come with a tile. A patch is named by its row and column among the thread's own.
#[derive(Default)]
struct Progress<'k> {
    subtiles: u32,
    /// The coordinates of the thread's first cell in the tile, as a row and a column of partial results.
    origin: Option<[Value<'k>; 2]>,
    open: BTreeMap<[u32; 2], Total<'k>>,
    /// The partial results that wait for those of other warps.
    waiting: Vec<Partial<'k>>,
}

/// A partial result, its row and column among all, and whether this lane is the one to store it.
#[derive(Clone, Copy)]
struct Partial<'k> {
    value: Value<'k>,
    place: [Value<'k>; 2],
    is_own: Value<'k>,
}

impl<'k> Patches<'k> {
    fn new(
        k: &'k Builder,
        gemm: &Gemm,
        extra: &Extra,
        warp: Option<(&'k EpilogueSpec, Exchange<'k>)>,
    ) -> Option<Self> {
        let (reduction, patch, graph) = (extra.reduction?, extra.patch, &gemm.epilogue.graph);
        let may_fuse =
            reduction.fold == Fold::Sum && gemm.epilogue.dtype.is_float() && gemm.uses(extra.node) == 1;
        let (node, factor) = match graph.nodes()[extra.node.index()] {
            Node::Binary(Binary::Multiply, x, y) if may_fuse => (x, Some(y)),
            _ => (extra.node, None),
        };
        let edge = |axis: usize| {
            let size = gemm.output.size[axis];
            // A kernel does not depend on M, and heads divide N.
            let is_whole = |run: &u32| axis != gemm.row_axis() && size.is_multiple_of((*run).into());
            let suits = |run: &u32| {
                patch[axis].is_multiple_of(*run)
                    && warp.is_none_or(|(spec, _)| spec.shares.cuts_evenly(axis, *run))
            };
            let run =
                (1..=EDGE_RUN.ilog2()).rev().map(|bits| 1 << bits).filter(is_whole).find(suits).unwrap_or(1);
            (reduction.span[axis].is_none() && run < patch[axis])
                .then(|| (k.argument(size as u32).named("out_edge").to(Type::I32), run))
        };
        let layout = warp.map_or(Layout::default(), |(spec, _)| spec.layout.clone());
        let shares = |bit: &u32| (0..2).all(|axis| layout.origin(*bit)[axis] < patch[axis]);
        Some(Self {
            k,
            view: View::new(k, &extra.tensor),
            how: reduction.fold,
            node,
            factor,
            patch,
            edges: [edge(0), edge(1)],
            subtiles: warp.filter(|(spec, _)| !spec.is_reduced),
            sharers: (0..layout.thread_count().ilog2())
                .rev()
                .map(|place| 1 << place)
                .filter(shares)
                .collect(),
            progress: RefCell::default(),
        })
    }

    /// Takes in `terms`, which are at `cells` of `tile`, and finishes the patches that they complete.
    fn add(&self, tile: &OutputTile<'k>, cells: &Cells<'k>, terms: &[Term<'k>]) {
        let (Self { patch, .. }, progress) = (self, &mut *self.progress.borrow_mut());
        let origin = [0, 1].map(|axis| tile.corner[axis] + cells.origin()[axis]);
        let (number, count) = (progress.subtiles, self.subtiles.map_or(1, |(spec, _)| spec.subtiles));
        let offset_of = |subtile| self.subtiles.map_or([0; 2], |(spec, _)| spec.offset(subtile));
        progress.origin.get_or_insert_with(|| [0, 1].map(|axis| origin[axis] / patch[axis]));

        let mut patches = BTreeMap::<_, Vec<_>>::new();
        for (&offset, &term) in cells.offsets.iter().zip(terms) {
            let key = [0, 1].map(|axis| (offset_of(number)[axis] + offset[axis]) / patch[axis]);
            patches.entry(key).or_default().push((offset, term));
        }
        for (key, mut cells) in patches {
            cells.sort_by_key(|&(offset, _)| offset);
            progress.open.entry(key).or_insert(Total::new(self.how)).add(&self.runs(origin, &cells));
        }

        progress.subtiles += 1;
        let (is_last, next) = (number + 1 == count, offset_of(number + 1));
        if is_last || next[0] == 0 && next[1].is_multiple_of(patch[1]) {
            let complete = self.join_lanes(progress);
            progress.waiting.extend(complete);
        }
        let warps = self.subtiles.map_or(1, |(spec, _)| spec.shares.warps_in(patch[0]));
        match self.subtiles.filter(|_| warps > 1) {
            None => progress.waiting.drain(..).for_each(|partial| self.store(tile, partial)),
            Some((_, exchange)) if is_last => self.join_warps(tile, &progress.waiting, exchange, warps),
            Some(_) => {}
        }
        if is_last {
            *progress = Progress::default();
        }
    }

    /// One patch's `cells`, whose offsets count from `origin`, in runs that no edge parts, with whether each is inside.
    fn runs(
        &self,
        origin: [Value<'k>; 2],
        cells: &[([u32; 2], Term<'k>)],
    ) -> Vec<(Value<'k>, Vec<Term<'k>>)> {
        let start = |offset: [u32; 2]| {
            [0, 1].map(|axis| self.edges[axis].map_or(0, |(_, run)| offset[axis] / run * run))
        };
        let run = |cells: &[([u32; 2], Term<'k>)]| {
            let is_inside = |axis: usize| {
                self.edges[axis].map(|(size, _)| (size - origin[axis].to(Type::I32)).gt(cells[0].0[axis]))
            };
            let inside =
                (0..2).filter_map(is_inside).fold(self.k.constant(Type::Bool, true), |all, it| all & it);
            (inside, cells.iter().map(|&(_, term)| term).collect())
        };
        cells.chunk_by(|a, b| start(a.0) == start(b.0)).map(run).collect()
    }

    /// Joins the open patches of `progress` over the lanes that share them.
    fn join_lanes(&self, progress: &mut Progress<'k>) -> Vec<Partial<'k>> {
        let (k, open) = (self.k, std::mem::take(&mut progress.open));
        let (mut keys, mut values): (Vec<_>, Vec<_>) =
            open.into_iter().map(|(key, total)| (key, total.result())).unzip();
        let (mut origin, mut copies) = (progress.origin.expect("a subtile has been added"), 0);
        for &bit in &self.sharers {
            let (lower, upper) = keys.split_at(keys.len() / 2);
            let gap =
                |(low, high): (&[u32; 2], &[u32; 2])| [0, 1].map(|axis| high[axis].wrapping_sub(low[axis]));
            let gaps: Vec<_> = lower.iter().zip(upper).map(gap).collect();
            if lower.len() != upper.len() || gaps.iter().any(|gap| *gap != gaps[0]) {
                values
                    .iter_mut()
                    .for_each(|value| *value = fold(self.how, *value, k.shuffle(*value, k.lane() ^ bit)));
                copies |= bit;
                continue;
            }
            origin = [0, 1].map(|axis| origin[axis] + k.lane() / bit % 2 * gaps[0][axis]);
            let pairs = values.iter().zip(&values[gaps.len()..]).map(|(&low, &high)| trade(bit, [low, high]));
            values = pairs.map(|[kept, received]| fold(self.how, kept, received)).collect();
            keys.truncate(gaps.len());
        }
        let is_own = if copies == 0 { k.constant(Type::Bool, true) } else { (k.lane() & copies).eq(0) };
        let partial = |(key, value): ([u32; 2], _)| Partial {
            value,
            place: [0, 1].map(|axis| origin[axis] + key[axis]),
            is_own,
        };
        keys.into_iter().zip(values).map(partial).collect()
    }

    /// Joins the `partials` of the `warps` of a warpgroup, which take turns to add them up and store them.
    fn join_warps(
        &self,
        tile: &OutputTile<'k>,
        partials: &[Partial<'k>],
        exchange: Exchange<'k>,
        warps: u32,
    ) {
        let (k, lanes, mut round) = (self.k, self.k.warp_size(), 0);
        let values: Vec<_> = partials.iter().map(|partial| partial.value).collect();
        let in_first_warp = k.warp() / warps * (warps * lanes) + k.lane();
        exchange.rounds(
            &values,
            || warpgroup_barrier(k, warps),
            |first, read| {
                k.when((k.warp() % warps).eq(round % warps), || {
                    let join = |all: Vec<_>, warp| {
                        Vec::from_iter(
                            all.into_iter()
                                .zip(read(in_first_warp + warp * lanes))
                                .map(|(x, y)| fold(self.how, x, y)),
                        )
                    };
                    for (value, &partial) in
                        (1..warps).fold(read(in_first_warp), join).into_iter().zip(&partials[first..])
                    {
                        self.store(tile, Partial { value, ..partial });
                    }
                });
                round += 1;
            },
        );
    }

    fn store(&self, tile: &OutputTile<'k>, Partial { value, place, is_own }: Partial<'k>) {
        let window = self.view.window(&tile.batch, place);
        let (address, mask) = (window.address([0, 0]), is_own & window.contains([0, 0]));
        self.k.store(Space::Global, self.view.dtype, address, value, mask);
    }
}
