//! The sizes of an epilogue: its subtiles, their layout, and the shared memory that they pass through.

use std::ops::{Div, Rem};

use warploom_core::{Result, error};
use warploom_kernel::{Digit, Eviction, Layout, SharedLayout, Swizzle, Target, TensorMap, Value};

use super::exchange::{PARTNER_WORDS, REDUCED_WORDS};
use super::pace::PaceSpec;
use super::share::{Pairing, Shares};
use super::shifted;
use super::slots::Slots;
use crate::math::gcd;
use crate::mma::{MmaSpec, Warp};
use crate::plan::{Loading, Plan, Store};
use crate::problem::{Extra, Gemm, Placement, Tensor};
use crate::reduce;
use crate::stage::{Consumers, can_come_ahead};
use crate::tile::{SharedTile, check_mappable, deal, quad};

/// The most bytes of accumulators that a warp restages at once. Small subtiles leave shared memory to the stages.
const RESTAGED_BYTES: u32 = 2048;

/// The widest subtile that goes through an address map or only into reductions. Its offsets take many registers.
const UNPLACED_COLUMNS: u32 = 64;

/// The registers in which wide elements wait. Rounding does not shrink them, so a large tile is held only in part.
const HELD_REGISTERS: u32 = 64;

/// The slots that keep a ping-pong consumer's epilogue from waiting for TMA, which are worth more than a fifth stage.
const PINGPONG_SLOTS: u32 = 4;

/// The most cells for which a thread holds values through its multiplies. A few rows make no more.
const EARLY_CELLS: u32 = 8;

#[derive(Clone, Debug)]
pub(crate) struct EpilogueSpec {
    pub(super) store: Store,
    /// The rows and columns of the block's tile, and of a subtile.
    pub(super) tile: [u32; 2],
    pub extent: [u32; 2],
    /// A warp's subtiles, and those side by side.
    pub subtiles: u32,
    pub(super) subtiles_across: u32,
    /// The accumulators for each output element: two in a gated product.
    pub branches: u32,
    /// Which lane finishes which cell of a subtile.
    pub layout: Layout,
    pub(super) shares: Shares,
    /// Where a thread finds each partner's accumulators, if all are within its reach.
    pub(super) pairings: Option<Vec<Pairing>>,
    /// The words of shared memory through which each thread meets those of other warps.
    pub(super) exchanged_words: u32,
    pub(super) consumers: Consumers,
    /// How a subtile's accumulators lie in shared memory on their way to that layout, if it is not the atom's.
    pub(super) restaged: Option<SharedTile>,
    /// For each stored result, how its rounded elements lie in shared memory on their way out, if they pass through it.
    pub(super) rounded: Vec<Option<SharedTile>>,
    /// The index of each input that warps fetch for themselves, and how a subtile of it lies in shared memory.
    pub(super) fetched: Vec<(usize, SharedTile)>,
    pub(super) slots: Slots,
    /// Its pace, if it runs under ping-pong and by TMA. It then has slots for all of a subtile's outputs at once.
    pub(super) pace: Option<PaceSpec>,
    /// What must divide the address of its shared memory.
    pub alignment: u32,
    /// The hint for L2 with which TMA moves subtiles.
    pub(super) eviction: Eviction,
    /// Whether accumulators pass through an on-chip split-K reduction, after which a warp has only some subtiles.
    pub(super) is_reduced: bool,
    /// Whether a warp finishes so few cells that it evaluates all but their accumulators while the first stage loads.
    pub(super) evaluates_early: bool,
    /// How many of a tile's last subtiles wait for a deferred store, and the registers that they take.
    pub(super) held_subtiles: u32,
    pub held_registers: u32,
    /// Whether it reuses the stages' memory, with which the consumer's warps must then all have finished.
    pub(super) aliases_stages: bool,
    /// Whether another tile may follow, and whether it does so with no barrier of the block in between.
    pub(super) persistent: bool,
    pub(super) runs_on: bool,
    warps: u32,
    lanes: u32,
}

impl EpilogueSpec {
    /// The epilogue after `k_steps` steps of `mma`, in a block whose stages leave `room` bytes over.
    pub(crate) fn new(
        gemm: &Gemm,
        plan: &Plan,
        target: &Target,
        mma: &MmaSpec,
        k_steps: u32,
        room: u32,
    ) -> Result<Self> {
        let blocks = &mma.tile.blocks;
        let (output, dtype, peers) = (&gemm.output, gemm.accumulator_type(), reduce::peers(plan));
        let (axis, bytes) = (output.axis(), output.dtype.bytes());
        check_choices(gemm, plan, target, peers)?;

        let is_fetched =
            |(_, input): &(usize, &Tensor)| plan.ahead && plan.pingpong && can_come_ahead(input, target);
        let inputs = || gemm.epilogue.inputs.iter().enumerate().filter(is_fetched);
        let outputs = || gemm.stored().map(|(_, output)| output);
        let boxed =
            outputs().filter(|output| check_boxes(output, target).is_ok()).chain(inputs().map(|(_, it)| it));
        let widest = boxed.map(|tensor| tensor.dtype.bytes()).fold(bytes, u32::max);

        // The widest subtile that suits the store, of which every peer gets as many if that can be.
        let [down, across] = [0, 1].map(|side| blocks.count[side] / gemm.operands[side].branches());
        let suits = |&count: &u32| match (plan.store, count * blocks.step[1]) {
            (Store::Direct, width) => gemm.places_output() || count == 1 || width <= UNPLACED_COLUMNS,
            (Store::Staged, width) => count == 1 || blocks.rows * width * dtype.bytes() <= RESTAGED_BYTES,
            (Store::Tma, width) => {
                count == 1 || width * widest <= 128 && (axis == 0 || width.is_power_of_two())
            }
            (Store::Shifted, _) => count == across,
        };
        let counts = || (1..=across).rev().filter(|count| across.is_multiple_of(*count)).filter(suits);
        let is_fair = |count: &u32| (down * across / count).is_multiple_of(peers);
        let count = counts().find(is_fair).or_else(|| counts().next_back()).unwrap_or(1);
        let (extent, subtiles) = ([blocks.rows, count * blocks.step[1]], down * across / count);

        // Lanes that write pairs of accumulators, four to a row, miss each other's banks if rows are that much apart.
        // A narrower output's lanes read 32 bytes each, and need them 16 apart.
        let (rows, length) = (extent[1 - axis], extent[axis]);
        let in_pairs =
            blocks.layout.as_ref().and_then(quad) == Some(2) && axis == 1 && bytes >= dtype.bytes();
        let padded =
            SharedLayout::padded(rows, length * dtype.bytes(), if in_pairs { 8 * dtype.bytes() } else { 16 });
        let restaged = (plan.store == Store::Staged).then_some(SharedTile { dtype, axis, layout: padded });
        let layout = match &blocks.layout {
            _ if restaged.is_some() => coalesced(extent, output, target.hardware.warp_size),
            Some(layout) => layout.tiled([], [Digit::columns(count, blocks.step[1])]),
            None => Err(error!(
                Unsupported,
                "the lanes of an opaque accumulator do not know their coordinates. Use store=staged."
            ))?,
        };
        let stage = |output: &Tensor| match plan.store {
            Store::Direct | Store::Staged => Ok(None),
            Store::Tma => check_boxes(output, target).and_then(|()| box_tile(output, extent)).map(Some),
            Store::Shifted => shifted::staging(output, &layout, extent).map(Some),
        };
        // The plan's store must suit the first output. Lanes write any other that it does not.
        let other =
            |(output, placement)| stage(output).ok().flatten().filter(|_| placement == Placement::Own);
        let others = outputs().zip(gemm.placements()).skip(1).map(other);
        let rounded: Vec<_> = [stage(output)?].into_iter().chain(others).collect();
        let fetched: Vec<_> =
            inputs().map(|(index, input)| Ok((index, box_tile(input, extent)?))).collect::<Result<_>>()?;

        let shares = Shares::new(plan, target, mma, extent, &layout);
        let pairing = |partner| shares.pairing(1 - gemm.row_axis(), partner);
        let pairings: Option<Vec<_>> = gemm.epilogue.graph.partners.iter().map(pairing).collect();
        let evaluates_early = plan.loader == Loading::Tma
            && !plan.ahead
            && subtiles <= peers
            && layout.slot_count() <= EARLY_CELLS
            && !(gemm.epilogue.inputs.is_empty() && gemm.epilogue.tables.is_empty());
        let exchanged_words = exchanged_words(gemm, &shares, pairings.as_deref().unwrap_or_default());

        let tiles = rounded.iter().flatten().chain(fetched.iter().map(|(_, tile)| tile));
        let alignment = tiles.clone().map(|tile| tile.layout.alignment().max(128)).fold(16, u32::max);
        let largest = tiles.chain(&restaged).map(|tile| tile.layout.bytes()).fold(0, u32::max);
        let (slot, warps) = (largest.next_multiple_of(alignment), plan.consumer_warps() * plan.consumers());
        let slots = if plan.store == Store::Tma {
            let counts = [fetched.len(), rounded.iter().flatten().count()].map(|count| count as u32);
            let least = if plan.pingpong { PINGPONG_SLOTS.max(counts[0] + counts[1]) } else { 0 };
            let available = if peers > 1 { 0 } else { (room / warps / slot).max(least) };
            Slots::new(slot, counts, subtiles.div_ceil(peers), available)
        } else {
            Slots::single(slot)
        };

        let words: u32 = outputs().map(|output| words(&layout, output)).sum();
        let fit =
            if 2 * words > layout.slot_count() + 1 { (HELD_REGISTERS / words).max(1) } else { subtiles };
        let held_subtiles = if plan.defer { subtiles.min(fit) } else { 0 };
        Ok(Self {
            store: plan.store,
            tile: [plan.tile[0], plan.tile[1]],
            extent,
            subtiles,
            subtiles_across: across / count,
            branches: gemm.branches(),
            pace: PaceSpec::new(plan, mma, k_steps, [subtiles, layout.slot_count()]),
            layout,
            shares,
            pairings,
            exchanged_words,
            consumers: Consumers::of(plan, target),
            restaged,
            rounded,
            fetched,

            slots,
            alignment,
            eviction: gemm.epilogue_eviction(target),
            is_reduced: peers > 1,
            evaluates_early,
            held_subtiles,
            held_registers: held_subtiles * words,
            aliases_stages: plan.alias,
            persistent: plan.persistent,
            runs_on: plan.persistent && plan.is_warp_specialized(),
            warps,
            lanes: target.hardware.warp_size,
        })
    }

    /// Whether its kernel can reduce each run of `length` cells along `axis` to one partial result.
    pub(crate) fn can_reduce(&self, axis: usize, length: u32) -> bool {
        self.shares.can_reduce(axis, length)
    }

    /// Whether every partner's accumulators are within reach.
    pub(crate) fn finds_partners(&self) -> bool {
        self.pairings.is_some()
    }

    /// The sums that one element's expression reads: its own branches', and its partners'.
    pub(crate) fn sums(&self) -> u32 {
        self.branches + self.pairings.as_ref().map_or(0, Vec::len) as u32
    }

    /// The threads of all consumers.
    pub(super) fn threads(&self) -> u32 {
        self.warps.saturating_mul(self.lanes)
    }

    /// The bytes of every warp's slots, with which its shared memory starts.
    pub(super) fn slot_bytes(&self) -> u32 {
        self.slots.total_bytes().saturating_mul(self.warps).min(1 << 29)
    }

    /// Its shared memory: the slots, and then the words that threads exchange.
    pub(crate) fn bytes(&self) -> u32 {
        self.slot_bytes() + self.threads().saturating_mul(4 * self.exchanged_words).min(1 << 29)
    }

    /// Its mbarriers: one for each subtile of each warp, if warps fetch inputs.
    pub(crate) fn mbarriers(&self) -> u32 {
        if self.fetched.is_empty() { 0 } else { self.warps * self.subtiles }
    }

    /// Whether number `index` of the stored results goes by the plan's store, and not from each lane's registers.
    pub(crate) fn is_staged(&self, index: usize) -> bool {
        self.rounded[index].or(self.restaged).is_some()
    }

    /// The words that a lane's elements of `output` fill in one subtile.
    pub(super) fn words(&self, output: &Tensor) -> u32 {
        words(&self.layout, output)
    }

    /// The row and the column of `subtile` among a warp's. They count down first, so that a column of subtiles, which
    /// shares its bias and its column sums, is finished before the next is begun.
    pub(super) fn place<T: Copy + Div<u32, Output = T> + Rem<u32, Output = T>>(&self, subtile: T) -> [T; 2] {
        let down = self.subtiles / self.subtiles_across;
        [subtile % down, subtile / down]
    }

    /// The rows and the columns from a warp's first subtile to `subtile`.
    pub(super) fn offset(&self, subtile: u32) -> [u32; 2] {
        let (place, steps) = (self.place(subtile), self.shares.subtile_steps());
        [0, 1].map(|axis| place[axis] * steps[axis])
    }

    /// The corner of `subtile` of `warp`, within the block's tile of the output.
    pub(super) fn corner<'k>(&self, warp: &Warp<'k>, subtile: Value<'k>) -> [Value<'k>; 2] {
        let (Warp { corner, warpgroup_corner, .. }, [row, column]) = (*warp, self.place(subtile));
        let [top, left] = [0, 1].map(|axis| match warp.spec.interleavings[axis].parts {
            1 => corner[axis],
            parts => corner[axis] - warpgroup_corner[axis] + warpgroup_corner[axis] / parts,
        });
        [top + row * warp.spec.tile.blocks.step[0], left + column * self.extent[1]]
    }
}

/// The words that each thread exchanges with other warps at once, for the reductions of `gemm` and for `pairings`.
fn exchanged_words(gemm: &Gemm, shares: &Shares, pairings: &[Pairing]) -> u32 {
    let spans_rows = |extra: &Extra| extra.reduction.is_some_and(|reduction| reduction.span[0] != Some(1));
    if pairings.iter().any(|pairing| matches!(pairing, Pairing::Threads { by_shuffle: false, .. })) {
        PARTNER_WORDS
    } else if shares.joins_warps() && gemm.epilogue.extras.iter().any(spans_rows) {
        REDUCED_WORDS
    } else {
        0
    }
}

fn words(layout: &Layout, output: &Tensor) -> u32 {
    (layout.slot_count() * output.dtype.bytes()).div_ceil(4)
}

fn check_choices(gemm: &Gemm, plan: &Plan, target: &Target, peers: u32) -> Result<()> {
    let runs_on = plan.persistent && plan.is_warp_specialized();
    require!(
        !plan.ahead || plan.loader == Loading::Tma && !plan.alias && peers == 1,
        "operands come ahead only with loader=tma and alias=no, to warps that hold full accumulators"
    );
    require!(
        !(plan.ahead && plan.pingpong) || plan.store == Store::Tma && !plan.defer,
        "under ping-pong, operands come ahead into the slots of store=tma, which needs defer=no and a first result that is a plain matrix. Use ahead=no."
    );
    require!(
        !plan.ahead || gemm.epilogue.inputs.iter().any(|input| can_come_ahead(input, target)),
        "no operand is a whole matrix that TMA can read. Use ahead=no."
    );
    require!(
        gemm.places_output() || matches!(plan.store, Store::Direct | Store::Staged),
        "no result is a matrix with its own rows and columns. Use store=direct or staged."
    );
    require!(
        gemm.grouped_axis().is_none() || plan.store != Store::Shifted,
        "store=shifted does not stop at the end of a group. Use store=staged or direct."
    );
    if plan.store == Store::Tma {
        check_boxes(&gemm.output, target)?;
    }
    require!(
        !plan.alias || plan.store != Store::Direct || peers > 1,
        "store=direct has no shared memory to alias. Use alias=no."
    );
    require!(
        !(plan.alias && runs_on),
        "the producer refills the stages during the epilogue, so it cannot reuse them. Use alias=no or persistent=no."
    );
    require!(
        !plan.defer || runs_on && peers == 1,
        "a store is deferred only by a persistent kernel with producer warps or TMA, whose warps hold full accumulators"
    );
    Ok(())
}

/// Deals a subtile of `extent` out exactly to `lanes`, in the widest vectors that divide it and suit `output`.
fn coalesced(extent: [u32; 2], output: &Tensor, lanes: u32) -> Layout {
    let axis = output.axis();
    let vector = gcd(gcd(output.widest_vector(), extent[axis]), extent[0] * extent[1] / lanes);
    deal(extent, axis, vector, gcd(extent[axis] / vector, lanes), lanes)
}

/// Refuses an `output` that TMA cannot store on `target`.
fn check_boxes(output: &Tensor, target: &Target) -> Result<()> {
    let way_out = "Use store=shifted, staged or direct.";
    check_mappable("the output", output, target, way_out)?;
    let row = output.size[output.axis()] * u64::from(output.dtype.bytes());
    require!(row.is_multiple_of(16), "TMA would write past the output's rows of {row} bytes. {way_out}");
    Ok(())
}

/// A subtile of `extent` of `tensor` as one TMA box.
fn box_tile(tensor: &Tensor, extent: [u32; 2]) -> Result<SharedTile> {
    let (dtype, axis) = (tensor.dtype, tensor.axis());
    let (rows, length) = (extent[1 - axis], extent[axis]);
    let (bytes, swizzle) = (length * dtype.bytes(), Swizzle::dividing(length * dtype.bytes()));
    require!(
        bytes.is_multiple_of(16) && rows.max(length) <= TensorMap::MAX_BOX,
        "TMA cannot move a warp's {rows} rows of {bytes} bytes. Use store=staged or direct."
    );
    let layout = match swizzle.bytes() == bytes && rows.is_multiple_of(8) {
        true => SharedLayout::swizzled(rows, bytes, swizzle),
        false => SharedLayout::padded(rows, bytes, 0),
    };
    Ok(SharedTile { dtype, axis, layout })
}
