//! Multiplying without a matrix unit: each thread owns a tile of accumulators, from one output upwards.
//!
//! Along each axis a thread's accumulators come in runs, and a run of each lane lies between one run and its next.
//! `threads=block` has one run; `threads=interleaved` has runs of one vector, so that a warp's reads are dense.
//! `threads=strided` has runs of one column, so that its stores are dense even where the output takes no vectors.

use std::ops::Range;

use warploom_core::{DType, Result};
use warploom_kernel::{Digit, Layout, Target, Type, Value, Variable};

use super::{
    Accumulate, Accumulators, Blocks, Fragments, Multiplier, OperandFragment, Register, Warp, WarpTile,
};
use crate::math::gcd;
use crate::plan::{Order, Plan, Schedule, ThreadMap};

use crate::tile::{Cells, Element, SharedTile};

/// Which accumulators each lane owns. Every pair is along M and N.
#[derive(Clone, Copy, Debug)]
pub(super) struct LaneMap {
    order: Order,
    lanes: [u32; 2],
    /// A thread's accumulators, and those in one run.
    owned: [u32; 2],
    run: [u32; 2],
}

impl LaneMap {
    /// The digits of a lane's index. Along each axis they move by a run in the given one of `coordinates`, if any.
    fn digits(&self, coordinates: [Option<usize>; 2]) -> [Digit; 2] {
        let axes = if self.order == Order::Rows { [0, 1] } else { [1, 0] };
        axes.map(|axis| match coordinates[axis] {
            Some(coordinate) => Digit::along(coordinate, self.lanes[axis], self.run[axis]),
            None => Digit::copies(self.lanes[axis]),
        })
    }
}

/// The steps of K in one multiply-add of `dtype`: four if they are bytes.
fn terms(dtype: DType) -> u32 {
    (4 / dtype.bytes()).max(1)
}

/// A warp's share of the plan's tile, for multiplying `dtype` from operands that are staged as `tiles`.
pub(super) fn share(
    plan: &Plan,
    target: &Target,
    dtype: DType,
    tiles: [SharedTile; 2],
) -> Result<(WarpTile, LaneMap)> {
    let (warp_size, tall) = (target.hardware.warp_size, plan.lanes);
    let span @ [rows, columns] = [0, 1].map(|axis| plan.tile[axis] / plan.warps[axis]);
    require!(
        warp_size.is_multiple_of(tall)
            && rows.is_multiple_of(tall)
            && columns.is_multiple_of(warp_size / tall),
        "a warp's {rows}x{columns} accumulators do not divide among {warp_size} lanes with {tall} of them along M"
    );
    let lanes = [tall, warp_size / tall];
    let owned @ [down, across] = [0, 1].map(|axis| span[axis] / lanes[axis]);
    require!(
        plan.threads != ThreadMap::Single || owned == [1, 1],
        "with threads=single each thread owns one output, but this tile gives it {down}x{across}. \
         Use a smaller tile or more warps."
    );
    let is_whole = plan.kstep.is_multiple_of(terms(dtype));
    require!(is_whole, "bytes are multiplied four at a time. Use kstep=4.");
    let run = [0, 1].map(|axis| match plan.threads {
        ThreadMap::Single | ThreadMap::Block => owned[axis],
        ThreadMap::Strided if axis == 1 => 1,
        _ if tiles[axis].axis == 1 => 1,
        _ => gcd(owned[axis], tiles[axis].widest_vector()),
    });
    let (map, step) =
        (LaneMap { order: plan.order, lanes, owned, run }, [0, 1].map(|axis| run[axis] * lanes[axis]));
    let row_by_row = plan.threads == ThreadMap::Block && plan.schedule == Schedule::Interleaved;
    let fragment_rows = [if row_by_row { 1 } else { run[0] }, run[1]];
    let layout =
        Layout::new(map.digits([Some(0), Some(1)]), [Digit::columns(run[1], 1), Digit::rows(run[0], 1)]);
    let tile = WarpTile {
        warpgroup: 1,
        span,
        fragments: [0, 1].map(|axis| owned[axis] / fragment_rows[axis]),
        fragment_rows,
        blocks: Blocks { count: [down / run[0], across / run[1]], step, rows: step[0], layout: Some(layout) },
        accumulator_registers: down * across * dtype.sum_type().bytes() / 4,
        fragment_registers: (down + across) * plan.kstep * dtype.bytes() / 4,
    };
    Ok((tile, map))
}

pub(super) struct FmaMultiplier<'k> {
    warp: Warp<'k>,
    map: LaneMap,
    step: Option<&'k dyn Accumulate>,
    ty: Type,
    /// 1.0, as a kernel argument.
    one: Value<'k>,
    accumulators: Vec<Vec<Variable<'k>>>,
}

impl<'k> FmaMultiplier<'k> {
    pub(super) fn new(warp: Warp<'k>, map: LaneMap, step: Option<&'k dyn Accumulate>) -> Self {
        let (k, ty) = (warp.k, Type::holding(warp.spec.dtype));
        let row = |_| (0..map.owned[1]).map(|_| k.variable(ty, 0)).collect();
        let one = k.argument(1_f32.to_bits()).named("one").bitcast(Type::F32);
        Self { warp, map, step, ty, one, accumulators: (0..map.owned[0]).map(row).collect() }
    }

    /// Each row's index among the thread's on `side`, with its values along the inner step's K.
    fn rows<'a>(&self, side: usize, (first, fragments): Fragments<'a, 'k>) -> Vec<(usize, &'a [Value<'k>])> {
        let per_row = (self.warp.spec.k_inner / terms(self.warp.spec.dtype)) as usize;
        let rows = fragments.iter().flat_map(|fragment| fragment.registers().chunks(per_row));
        ((first * self.warp.spec.tile.fragment_rows[side]) as usize..).zip(rows).collect()
    }

    fn add_term(&self, accumulator: Value<'k>, a: Value<'k>, b: Value<'k>) -> Value<'k> {
        match self.step {
            Some(custom) => custom.step(accumulator, a, b),
            None if terms(self.warp.spec.dtype) == 4 => accumulator.add_dot4(a, b),
            None => a.mul_add(b, accumulator),
        }
    }
}

impl<'k> Multiplier<'k> for FmaMultiplier<'k> {
    fn clear(&self) {
        let (k, ty) = (self.warp.k, self.ty);
        let identity = self.step.map_or(k.constant(ty, 0), |custom| custom.identity(k, ty));
        self.accumulators.iter().flatten().for_each(|accumulator| accumulator.set(identity));
    }

    fn load(&self, side: usize, index: u32, stage: Value<'k>, inner: u32) -> OperandFragment<'k> {
        let Warp { k, spec, stages, .. } = self.warp;
        let (tile, rows) = (&stages.layout.tiles[side], spec.tile.fragment_rows[side]);
        let lanes = self.map.digits([0, 1].map(|axis| (axis == side).then_some(0)));
        let layout = Layout::new(lanes, [Digit::columns(spec.k_inner, 1), Digit::rows(rows, 1)]);
        let (first, run, [row, depth]) = (index * rows, self.map.run[side], self.warp.in_stage(side));
        let corner = [
            row + (first / run * spec.tile.blocks.step[side] + first % run),
            depth + spec.depth_of(side, inner),
        ];
        let elements = tile.read(stages.tiles[side] + stage, &Cells::new(&layout, k.lane(), corner));
        OperandFragment::Registers(match terms(spec.dtype) {
            1 => elements.into_iter().map(|element| element.number(tile.dtype).to(self.ty)).collect(),
            _ => Element::join(spec.dtype, &elements),
        })
    }

    fn multiply(&self, a: Fragments<'_, 'k>, b: Fragments<'_, 'k>, _: Value<'k>) {
        let (a, b) = (self.rows(0, a), self.rows(1, b));
        // The inner index takes the shorter side and runs back and forth, so that each multiply-add reuses an operand
        // of the one before and reads one register fewer.
        let (outer, inner) = (a.len().max(b.len()), a.len().min(b.len()));
        let back_and_forth =
            |x: usize| (0..inner).map(move |y| (x, if x.is_multiple_of(2) { y } else { inner - 1 - y }));
        for term in 0..a[0].1.len() {
            for (x, y) in (0..outer).flat_map(back_and_forth) {
                let ((row, a), (column, b)) = if a.len() >= b.len() { (a[x], b[y]) } else { (a[y], b[x]) };
                let accumulator = self.accumulators[row][column];
                accumulator.set(self.add_term(accumulator.get(), a[term], b[term]));
            }
        }
    }

    fn registers(&self) -> Vec<Register<'k>> {
        self.accumulators.iter().flatten().copied().map(Register::Variable).collect()
    }

    fn accumulators(&self, row: u32, columns: Range<u32>) -> Accumulators<'k> {
        let [tall, wide] = self.map.run.map(|run| run as usize);
        let rows = &self.accumulators[row as usize * tall..][..tall];
        let block = |column: u32| rows.iter().flat_map(move |row| &row[column as usize * wide..][..wide]);
        // A vector store would dictate the accumulators' registers, and so their banks. A product with a one that
        // the compiler cannot see frees them, which is worth 5% of the K loop.
        let freed = |value: Value<'k>| if self.ty == Type::F32 { value * self.one } else { value };
        Accumulators::Registers(columns.flat_map(block).map(|accumulator| freed(accumulator.get())).collect())
    }
}
