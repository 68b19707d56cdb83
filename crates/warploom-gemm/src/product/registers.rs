//! The product without a matrix unit: each thread owns a tile of sums, from one output upwards.
//!
//! Along each axis a thread's sums come in runs, and a run of each lane lies between one run and its next. The
//! `block` map has one run; the `interleaved` map has runs of one vector, so that a warp's reads are dense.

use std::ops::Range;

use warploom_core::{DType, Result, ensure};
use warploom_kernel::{Builder, Digit, Layout, Target, Type, Value, Variable};

use super::{Accumulate, Bands, Geometry, Piece, Pieces, Product, Seat, Sums};
use crate::Plan;
use crate::design::Design;
use crate::plan::{Order, Schedule, ThreadMap};
use crate::tile::{Cells, Element, Format, gcd};

/// Along M and N.
#[derive(Clone, Copy)]
struct Map {
    lanes: [u32; 2],
    /// A thread's sums, and those in one run.
    owned: [u32; 2],
    run: [u32; 2],
}

impl Map {
    fn new(plan: &Plan, target: &Target, formats: &[Format; 2]) -> Self {
        let lanes = [plan.lanes, target.hardware.warp_size / plan.lanes];
        let owned = [0, 1].map(|axis| plan.tile[axis] / (plan.warps[axis] * lanes[axis]));
        let run = [0, 1].map(|axis| match plan.threads {
            ThreadMap::Single | ThreadMap::Block => owned[axis],
            ThreadMap::Interleaved if formats[axis].axis == 1 => 1,
            ThreadMap::Interleaved => gcd(owned[axis], formats[axis].widest_vector()),
        });
        Self { lanes, owned, run }
    }

    /// A lane's digits, which move by a run along the coordinate that each axis is given.
    fn lane_digits(&self, order: Order, coordinates: [Option<usize>; 2]) -> [Digit; 2] {
        let axes = if order == Order::Rows { [0, 1] } else { [1, 0] };
        axes.map(|axis| match coordinates[axis] {
            Some(coordinate) => Digit::along(coordinate, self.lanes[axis], self.run[axis]),
            None => Digit::copies(self.lanes[axis]),
        })
    }
}

/// The elements of K in one multiply-add: four if they are bytes.
fn terms(dtype: DType) -> u32 {
    (4 / dtype.bytes()).max(1)
}

pub(super) fn geometry(
    plan: &Plan,
    target: &Target,
    dtype: DType,
    formats: &[Format; 2],
    depth: u32,
) -> Result<Geometry> {
    let (warp_size, span) =
        (target.hardware.warp_size, [0, 1].map(|axis| plan.tile[axis] / plan.warps[axis]));
    ensure!(
        warp_size.is_multiple_of(plan.lanes)
            && span[0].is_multiple_of(plan.lanes)
            && span[1].is_multiple_of(warp_size / plan.lanes),
        Unsupported,
        "a warp's {}x{} sums do not divide among {warp_size} lanes with {} of them along M",
        span[0],
        span[1],
        plan.lanes
    );
    let map @ Map { lanes, owned, run } = Map::new(plan, target, formats);
    ensure!(
        plan.threads != ThreadMap::Single || owned == [1, 1],
        Unsupported,
        "with threads=single each thread owns one output, but this tile gives it {}x{}. Use a smaller tile or more warps.",
        owned[0],
        owned[1]
    );
    ensure!(
        plan.kstep.is_multiple_of(terms(dtype)),
        Unsupported,
        "bytes are multiplied four at a time. Use kstep=4."
    );
    let row_by_row = plan.threads == ThreadMap::Block && plan.schedule == Schedule::Interleaved;
    let piece_rows = [if row_by_row { 1 } else { run[0] }, run[1]];
    let layout = Layout::new(
        map.lane_digits(plan.order, [Some(0), Some(1)]),
        [Digit::columns(run[1], 1), Digit::rows(run[0], 1)],
    );
    let (rows, grain) = (run[0] * lanes[0], run[1] * lanes[1]);
    Ok(Geometry {
        atom: None,
        group: 1,
        span,
        pieces: [0, 1].map(|axis| owned[axis] / piece_rows[axis]),
        piece_rows,
        depth,
        bands: Bands { count: owned[0] / run[0], rows, step: rows, grain, layout: Some(layout) },
        sum_registers: owned[0] * owned[1] * dtype.sum_type().bytes() / 4,
        piece_registers: (owned[0] + owned[1]) * plan.kstep * dtype.bytes() / 4,
    })
}

pub(super) struct RegisterProduct<'k> {
    k: &'k Builder,
    design: &'k Design,
    map: Map,
    seat: Seat<'k>,
    tiles: [Value<'k>; 2],
    step: Option<&'k dyn Accumulate>,
    ty: Type,
    one: Value<'k>,
    sums: Vec<Vec<Variable<'k>>>,
}

impl<'k> RegisterProduct<'k> {
    pub(super) fn new(
        design: &'k Design,
        seat: Seat<'k>,
        tiles: [Value<'k>; 2],
        step: Option<&'k dyn Accumulate>,
    ) -> Self {
        let (k, ty) = (tiles[0].builder(), Type::holding(design.job.compute));
        let map = Map::new(&design.plan, k.target(), &design.formats);
        let row = |_| (0..map.owned[1]).map(|_| k.variable(ty, 0)).collect();
        let one = k.argument(1_f32.to_bits()).bitcast(Type::F32);
        Self { k, design, map, seat, tiles, step, ty, one, sums: (0..map.owned[0]).map(row).collect() }
    }

    /// Each row's index among the thread's, with its values along the inner step's K.
    fn rows<'a>(&self, side: usize, pieces: Pieces<'a, 'k>) -> Vec<(usize, &'a [Value<'k>])> {
        let per_row = (self.design.plan.kstep / terms(self.design.wants.dtype)) as usize;
        let rows = pieces.pieces.iter().flat_map(|piece| piece.values().chunks(per_row));
        ((pieces.first * self.design.geometry.piece_rows[side]) as usize..).zip(rows).collect()
    }

    fn add_term(&self, sum: Value<'k>, a: Value<'k>, b: Value<'k>) -> Value<'k> {
        match self.step {
            Some(custom) => custom.step(sum, a, b),
            None if terms(self.design.wants.dtype) == 4 => sum.add_dot4(a, b),
            None => a.mul_add(b, sum),
        }
    }
}

impl<'k> Product<'k> for RegisterProduct<'k> {
    fn clear(&self) {
        let identity =
            self.step.map_or(self.k.constant(self.ty, 0), |custom| custom.identity(self.k, self.ty));
        self.sums.iter().flatten().for_each(|sum| sum.set(identity));
    }

    fn load(&self, side: usize, piece: u32, stage: Value<'k>, inner: u32) -> Piece<'k> {
        let (Design { plan, formats, geometry, wants, .. }, Map { lanes, run, .. }) = (self.design, self.map);
        let layout = Layout::new(
            self.map.lane_digits(plan.order, [0, 1].map(|axis| (axis == side).then_some(0))),
            [Digit::columns(plan.kstep, 1), Digit::rows(geometry.piece_rows[side], 1)],
        );
        let (first, [row, depth]) = (piece * geometry.piece_rows[side], self.seat.in_stage(plan, side));
        let corner = [
            row + (first / run[side] * run[side] * lanes[side] + first % run[side]),
            depth + inner * plan.kstep,
        ];
        let elements =
            formats[side].read(self.tiles[side] + stage, &Cells::new(&layout, self.k.lane(), corner));
        Piece::Values(match terms(wants.dtype) {
            1 => {
                elements.into_iter().map(|element| element.number(formats[side].dtype).to(self.ty)).collect()
            }
            _ => Element::join(wants.dtype, &elements),
        })
    }

    fn multiply(&self, a: Pieces<'_, 'k>, b: Pieces<'_, 'k>, _: Value<'k>) {
        let (a, b) = (self.rows(0, a), self.rows(1, b));
        // The inner index takes the shorter side and runs back and forth, so that each multiply-add reuses a factor
        // of the one before and reads one register fewer.
        let (outer, inner) = (a.len().max(b.len()), a.len().min(b.len()));
        for term in 0..a[0].1.len() {
            for (x, y) in (0..outer)
                .flat_map(|x| (0..inner).map(move |y| (x, if x % 2 == 0 { y } else { inner - 1 - y })))
            {
                let ((row, a), (column, b)) = if a.len() >= b.len() { (a[x], b[y]) } else { (a[y], b[x]) };
                let sum = self.sums[row][column];
                sum.set(self.add_term(sum.get(), a[term], b[term]));
            }
        }
    }

    fn sums(&self, band: u32, grains: Range<u32>) -> Sums<'k> {
        let [tall, wide] = self.map.run.map(|run| run as usize);
        let rows = &self.sums[band as usize * tall..][..tall];
        let grain = |grain: u32| rows.iter().flat_map(move |row| &row[grain as usize * wide..][..wide]);
        let sums = grains.flat_map(grain).map(|sum| sum.get());
        if self.ty != Type::F32 {
            return Sums::Values(sums.collect());
        }
        // A vector store would dictate the sums' registers, and so their banks. A product with a one that the
        // compiler cannot see frees them, which is worth 5% of the main loop.
        Sums::Values(sums.map(|sum| sum * self.one).collect())
    }
}
