//! Multiplying on a matrix unit, for any atom: its record says where each operand comes from.

use std::ops::Range;

use warploom_core::{DType, Result};
use warploom_kernel::{
    Atom, Capability, Descriptor, Digit, Family, Fragment, Layout, MmaOperand, Role, Space, Target, Type,
    Value,
};

use super::{
    Accumulators, Blocks, Fragments, Multiplier, OperandFragment, Register, Warp, WarpTile, exchange,
};
use crate::math::gcd;
use crate::plan::{AtomKind, Plan, Schedule, Staging};

use crate::tile::{Cells, Element, SharedTile};

/// The steps of K among which lanes [scatter](scattered_doubles) their reads: a swizzled row of f64.
const SCATTERED_RUN: u32 = 16;

const ROLES: [Role; 2] = [Role::A, Role::B];

/// A warpgroup's share of the plan's tile under `atom`, whose operands are staged as `tiles`.
pub(super) fn share(plan: &Plan, target: &Target, atom: &Atom, tiles: [SharedTile; 2]) -> Result<WarpTile> {
    let (warp_size, [m, n, k], tall, kstep) =
        (target.hardware.warp_size, atom.shape, plan.warps[0], plan.kstep);
    let warpgroup = atom.threads / warp_size;
    require!(
        tall.is_multiple_of(warpgroup),
        "{atom} takes {warpgroup} warps along M, which does not divide {tall}"
    );
    let span @ [rows, columns] = [plan.tile[0] / tall * warpgroup, plan.tile[1] / plan.warps[1]];
    require!(
        rows.is_multiple_of(m) && columns.is_multiple_of(n) && kstep.is_multiple_of(k),
        "{atom} does not divide the {rows}x{columns}x{kstep} that its threads take in an inner step. \
         Change the tile, warps or kstep."
    );
    require!(
        !atom.is_asynchronous || plan.schedule == Schedule::Simple,
        "{atom} reads the stage by itself, so there are no fragments to schedule. Use schedule=simple."
    );
    for (tile, role) in tiles.iter().zip(ROLES).filter(|_| atom.is_opaque()) {
        let (unit, pitch) = ((atom.extent(role)[tile.axis] * atom.input.bytes()).min(16), tile.layout.pitch);
        require!(
            pitch.is_multiple_of(unit),
            "{atom} needs rows on {unit} bytes, but the stage's are {pitch} apart"
        );
    }
    let repeats = [rows / m, columns / n];
    // ptxas 13.0 may start a loop with such an atom, and not wait for the result that the last iteration ended on.
    require!(
        (atom.family, atom.input) != (Family::Mma, DType::F64) || repeats != [1, 1],
        "NVIDIA's compiler can drop terms if a warp has only one {atom}. Use a larger tile or fewer warps."
    );
    let words = ROLES.map(|role| match atom.layout(role) {
        _ if atom.is_asynchronous => 0,
        Some(layout) => layout.slot_count() * atom.input.bytes() / 4,
        None => (atom.shape[role as usize] * k * atom.input.bytes()).div_ceil(4 * warp_size),
    });
    // A fragment is for two atoms where one alone would not fill a read of four words.
    let atoms =
        [0, 1].map(|side| 1 + u32::from(words[side] * kstep / k == 2 && repeats[side].is_multiple_of(2)));
    let layout = atom.layout(Role::Accumulator).map(|layout| first_warp(layout, warp_size));
    let width = layout.as_ref().map_or(n, |layout| period(layout, n));
    let layout =
        layout.map(|it| Layout::new(it.threads, it.slots.into_iter().filter(|digit| digit.step[1] < width)));
    let blocks =
        Blocks { count: [repeats[0], columns / width], step: [m, width], rows: m / warpgroup, layout };
    Ok(WarpTile {
        warpgroup,
        span,
        fragments: [0, 1].map(|side| repeats[side] / atoms[side]),
        fragment_rows: [atoms[0] * m, atoms[1] * n],
        blocks,
        accumulator_registers: rows * columns / atom.threads * atom.dtype(Role::Accumulator).bytes() / 4,
        fragment_registers: (repeats[0] * words[0] + repeats[1] * words[1]) * kstep / k,
    })
}

/// The K over which a lane's elements of `atom` make a whole vector, if each lane reads its own from one row.
pub(crate) fn vector_depth(atom: &Atom, target: &Target) -> Option<u32> {
    let (a, b) = (atom.layout(Role::A)?, atom.layout(Role::B)?);
    let in_one_row = a.slots == b.slots && a.slots.iter().all(|digit| digit.step[0] == 0);
    let atoms = (16 / (a.slot_count() * atom.input.bytes())).max(1);
    (in_one_row && !target.has(Capability::LoadMatrices)).then_some(atoms * atom.shape[2])
}

/// An operand's `layout` repeated for `terms` atoms along K, with K dealt to the lanes afresh in runs of `vector`.
/// The result does not depend on which step of K a slot holds, as long as A and B agree.
fn in_vectors(layout: &Layout, terms: u32, vector: u32) -> Layout {
    let held = layout.slot_count() * terms;
    let (run, mut threads) = (gcd(held, vector), layout.threads.clone());
    let mut dealt = run;
    for digit in threads.iter_mut().filter(|digit| digit.step[1] > 0) {
        digit.step[1] = dealt;
        dealt *= digit.size;
    }
    Layout::new(threads, [Digit::columns(run, 1), Digit::columns(held / run, dealt)])
}

/// Whether lanes that read f64 [scatter](scattered_doubles) their steps of K under `plan`. A stage must hold all of a
/// tile's K at once.
pub(super) fn may_scatter_k(plan: &Plan) -> bool {
    (plan.atom, plan.stage, plan.fills.0) == (AtomKind::Matrix(Family::Mma), Staging::Swizzled, [1; 2])
        && (plan.tile[2] / plan.warps[2]).is_multiple_of(SCATTERED_RUN)
}

/// The words of a lane's `cells` of f64, from `depth` steps of K further on, in the swizzled `tile` at `address`.
///
/// Four lanes would read four neighbouring steps of K, which is a two-way bank conflict along K and across it. They read
/// steps 0, 3, 12 and 15 of a run instead, and then the same with bits 0 and 2 flipped, which is none. The result does not
/// depend on which step a slot holds, as long as A and B agree.
fn scattered_doubles<'k>(
    tile: &SharedTile,
    address: Value<'k>,
    cells: &Cells<'k>,
    depth: u32,
) -> Vec<Value<'k>> {
    let (row, lane) = (cells.origin()[0], cells.lane[1]);
    let first = lane % 2 * 3 + lane / 2 * 12;
    let read = |&[down, along]: &[u32; 2]| {
        let (run, quad) = ((depth + along) / SCATTERED_RUN, (depth + along) % SCATTERED_RUN / 4);
        let step = cells.corner[1] + (first ^ [0_u32, 1, 4, 5][quad as usize]);
        let offset = tile.offset([row, step], [down, run * SCATTERED_RUN]);
        address.builder().load_words(Space::Shared, address + offset, 8, true)
    };
    cells.offsets.iter().flat_map(read).collect()
}

/// The `fragments` of f32, as fragments of f64.
fn widened<'k>(fragments: &[OperandFragment<'k>]) -> Vec<OperandFragment<'k>> {
    let words = |word: &Value<'k>| word.bitcast(Type::F32).to(Type::F64).to_words();
    fragments
        .iter()
        .map(|it| OperandFragment::Registers(it.registers().iter().flat_map(words).collect()))
        .collect()
}

/// What the lanes of the first warp hold in `layout`.
fn first_warp(layout: &Layout, warp_size: u32) -> Layout {
    let mut lanes = 1;
    let within = layout.threads.iter().take_while(|digit| {
        lanes *= digit.size;
        lanes <= warp_size
    });
    Layout::new(within.copied(), layout.slots.iter().copied())
}

/// The columns after which an accumulator `layout` of `n` columns repeats in its slots.
fn period(layout: &Layout, n: u32) -> u32 {
    layout.slots.last().filter(|digit| digit.size * digit.step[1] == n).map_or(n, |digit| digit.step[1])
}

pub(super) struct AtomMultiplier<'k> {
    warp: Warp<'k>,
    atom: &'k Atom,
    /// This warp's corner in each operand's tile.
    corners: [[Value<'k>; 2]; 2],
    descriptors: Option<[Descriptor<'k>; 2]>,
    /// Each operand's opaque fragments for the spec's carried step. They are fixed, so that a loop can carry them.
    carried: [Vec<Fragment<'k>>; 2],
    accumulators: Vec<Vec<Fragment<'k>>>,
    /// This warp's buffer and its address, if opaque accumulators are exchanged.
    buffer: Option<(SharedTile, Value<'k>)>,
}

impl<'k> AtomMultiplier<'k> {
    /// `exchange` is the address of all warps' buffers, if opaque accumulators are exchanged.
    pub(super) fn new(
        warp @ Warp { k, spec, stages, .. }: Warp<'k>,
        atom: &'k Atom,
        exchange: Option<Value<'k>>,
    ) -> Self {
        let atoms = [0, 1].map(|side| spec.tile.span[side] / atom.shape[side]);
        let describe = |side: usize| {
            let tile = &stages.layout.tiles[side];
            Descriptor::new(stages.tiles[side], &tile.layout, tile.major())
        };

        let shared = spec.shares_accumulators().then(|| k.fragment(atom, Role::Accumulator));
        let row = |_| {
            (0..atoms[1]).map(|_| shared.unwrap_or_else(|| k.fragment(atom, Role::Accumulator))).collect()
        };
        let carried = [0, 1].map(|side| {
            let count = if atom.is_opaque() { atoms[side] * spec.k_inner / atom.shape[2] } else { 0 };
            (0..count).map(|_| k.fragment(atom, ROLES[side])).collect()
        });
        let corners = [0, 1].map(|side| warp.in_stage(side));
        let descriptors = atom.is_asynchronous.then(|| [0, 1].map(describe));
        let tile = exchange::buffer(atom);
        let buffer = exchange.map(|first| (tile, first + warp.index * tile.layout.bytes()));
        Self {
            warp,
            atom,
            corners,
            descriptors,
            carried,
            accumulators: (0..atoms[0]).map(row).collect(),
            buffer,
        }
    }

    /// Where a lane keeps its accumulator in `slot` of `fragment`.
    fn register(&self, fragment: Fragment<'k>, slot: u32) -> Register<'k> {
        if self.warp.spec.widens() {
            Register::WideSlot(fragment, slot)
        } else {
            Register::Slot(fragment, slot)
        }
    }

    /// The atoms in a fragment of the operand on `side`, along its rows and along K.
    fn repeats(&self, side: usize) -> [u32; 2] {
        let (spec, shape) = (self.warp.spec, self.atom.shape);
        [spec.tile.fragment_rows[side] / shape[side], spec.k_inner / shape[2]]
    }

    /// Each atom's index along `side`, with its operand for each of the inner step's atoms along K.
    fn operands<'a>(
        &self,
        side: usize,
        (first, fragments): Fragments<'a, 'k>,
    ) -> Vec<(usize, Vec<MmaOperand<'a, 'k>>)> {
        let [rows, terms] = self.repeats(side).map(|count| count as usize);
        let of = |fragment: &'a OperandFragment<'k>| match fragment {
            OperandFragment::Registers(all) => {
                Vec::from_iter(all.chunks(all.len() / (rows * terms)).map(MmaOperand::Words))
            }
            OperandFragment::Opaque(all) => all.iter().copied().map(MmaOperand::Fragment).collect(),
            OperandFragment::Descriptors(all) => all.iter().copied().map(MmaOperand::Shared).collect(),
        };
        let all: Vec<_> = fragments.iter().flat_map(of).collect();
        (first as usize * rows..).zip(all.chunks(terms).map(<[_]>::to_vec)).collect()
    }
}

impl<'k> Multiplier<'k> for AtomMultiplier<'k> {
    fn clear(&self) {
        if !self.atom.is_asynchronous {
            self.accumulators.iter().flatten().for_each(|accumulator| accumulator.fill(0));
        }
    }

    fn load(&self, side: usize, index: u32, stage: Value<'k>, inner: u32) -> OperandFragment<'k> {
        let Self { warp: Warp { k, spec, stages, .. }, atom, .. } = *self;
        let tile = &stages.layout.tiles[side];
        let ([rows, terms], [row, depth]) = (self.repeats(side), self.corners[side]);
        let corner = [row + index * spec.tile.fragment_rows[side], depth + spec.depth_of(side, inner)];
        let repeats = [Digit::columns(terms, atom.shape[2]), Digit::rows(rows, atom.shape[side])];
        let atoms = Layout::new([], repeats);
        let offsets = (0..atoms.slot_count()).map(|index| atoms.offset(index));
        let is_transposed = spec.transposes && side == 0;
        if let Some(descriptors) = self.descriptors.filter(|_| !is_transposed) {
            // Each atom starts on a multiple of 8 rows, where the swizzle moves nothing.
            let describe = |at| descriptors[side].advanced(stage / 16).advanced(tile.offset(corner, at) / 16);
            return OperandFragment::Descriptors(offsets.map(describe).collect());
        }
        let address = stages.tiles[side] + stage;
        let Some(layout) = atom.layout(ROLES[side]) else {
            let load = |(at, index): ([u32; 2], u32)| {
                let fixed = (inner == spec.carried_step).then(|| self.carried[side][index as usize]);
                let fragment = fixed.unwrap_or_else(|| k.fragment(atom, ROLES[side]));
                let first = address + tile.offset(corner, at);
                fragment.load(Space::Shared, first, tile.layout.pitch, tile.major());
                fragment
            };
            return OperandFragment::Opaque(offsets.zip(index * rows * terms..).map(load).collect());
        };
        if spec.scatters_k {
            let cells = Cells::new(&layout.tiled([], repeats), k.lane(), [corner[0], depth]);
            return OperandFragment::Registers(scattered_doubles(
                tile,
                address,
                &cells,
                inner * spec.k_inner,
            ));
        }
        let layout = match vector_depth(atom, k.target()) {
            Some(_) => in_vectors(layout, terms, 16 / atom.input.bytes()).tiled([], [repeats[1]]),
            None => layout.tiled([], repeats),
        };
        let cells =
            Cells::new(&layout, if is_transposed { k.thread() % atom.threads } else { k.lane() }, corner);
        OperandFragment::Registers(Element::join(tile.dtype, &tile.read(address, &cells)))
    }

    fn multiply(&self, a: Fragments<'_, 'k>, b: Fragments<'_, 'k>, keep: Value<'k>) {
        let widened = self.warp.spec.widens().then(|| [a.1, b.1].map(widened));
        let [a, b] = widened.as_ref().map_or([a, b], |wide| [(a.0, &wide[0]), (b.0, &wide[1])]);
        let (a, mut b) = (self.operands(0, a), self.operands(1, b));
        for term in 0..a[0].1.len() {
            for (row, a) in &a {
                for (column, b) in &b {
                    let accumulator = self.accumulators[*row][*column];
                    if term == 0 && self.atom.is_asynchronous {
                        accumulator.accumulate_if(keep, a[term], b[term]);
                    } else {
                        accumulator.accumulate(a[term], b[term]);
                    }
                }
                // Back and forth, so that the next row starts on an operand that was just read.
                b.reverse();
            }
        }
    }

    fn registers(&self) -> Vec<Register<'k>> {
        let slots = self.atom.layout(Role::Accumulator).expect("only known slots are reached").slot_count();
        let of = |&fragment| (0..slots).map(move |slot| self.register(fragment, slot));
        self.accumulators.iter().flatten().flat_map(of).collect()
    }

    fn accumulators(&self, row: u32, columns: Range<u32>) -> Accumulators<'k> {
        let (row, blocks) = (&self.accumulators[row as usize], &self.warp.spec.tile.blocks);
        let Some(layout) = &blocks.layout else {
            return Accumulators::Opaque(columns.map(|column| row[column as usize]).collect());
        };
        if let Some(buffer) = self.buffer {
            let exchanged = |column: u32| exchange::exchanged(row[column as usize], layout, buffer);
            return Accumulators::Registers(columns.flat_map(exchanged).collect());
        }
        let (per_atom, slots) = (self.atom.shape[1] / blocks.step[1], layout.slot_count());
        let block = |at: u32| {
            (0..slots).map(move |slot| {
                self.register(row[(at / per_atom) as usize], at % per_atom * slots + slot).get()
            })
        };
        Accumulators::Registers(columns.flat_map(block).collect())
    }
}
