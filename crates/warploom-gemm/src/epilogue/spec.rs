//! The sizes of an epilogue: its subtiles, their layout, and the shared memory that they pass through.

use warploom_core::{Result, error};
use warploom_kernel::{Capability, Digit, Layout, SharedLayout, Swizzle, Target, TensorMap};

use super::shifted;
use crate::math::gcd;
use crate::mma::Blocks;
use crate::plan::{Loading, Plan, Store};
use crate::problem::{Gemm, Tensor};
use crate::reduce;
use crate::stage::{Consumers, can_come_ahead};
use crate::tile::{SharedTile, check_mappable, deal, quad};

/// The most bytes of accumulators that a warp restages at once. Small subtiles leave shared memory to the stages.
const RESTAGED_BYTES: u32 = 2048;

/// The registers in which wide elements wait. Rounding does not shrink them, so a large tile is held only in part.
const HELD_REGISTERS: u32 = 64;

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
    /// How a subtile's accumulators lie in shared memory on their way to that layout, if it is not the atom's.
    pub(super) restaged: Option<SharedTile>,
    /// How rounded elements lie in shared memory on their way out, and the buffers that a warp has for them.
    pub(super) rounded: Option<SharedTile>,
    pub(super) buffers: u32,
    /// Whether accumulators pass through an on-chip split-K reduction, after which a warp has only some subtiles.
    pub(super) is_reduced: bool,
    /// How many of a tile's last subtiles wait for a deferred store, and the registers that they take.
    pub(super) held_subtiles: u32,
    pub held_registers: u32,
    /// The warps that must have finished with the stages first, if the epilogue reuses their memory.
    pub(super) aliases_stages: Option<Consumers>,
    /// Whether another tile may follow, and whether it does so with no barrier of the block in between.
    pub(super) persistent: bool,
    pub(super) runs_on: bool,
    warps: u32,
}

impl EpilogueSpec {
    /// The epilogue for warps whose accumulators are `blocks`.
    pub(crate) fn new(gemm: &Gemm, plan: &Plan, target: &Target, blocks: &Blocks) -> Result<Self> {
        let (output, dtype, peers) = (&gemm.output, gemm.accumulator_type(), reduce::peers(plan));
        let (axis, bytes) = (output.axis(), output.dtype.bytes());
        check_choices(gemm, plan, target, peers)?;

        // The widest subtile that suits the store, of which every peer gets as many if that can be.
        let [down, across] = [0, 1].map(|side| blocks.count[side] / gemm.operands[side].branches());
        let suits = |&count: &u32| match (plan.store, count * blocks.step[1]) {
            (Store::Direct, _) => true,
            (Store::Staged, width) => count == 1 || blocks.rows * width * dtype.bytes() <= RESTAGED_BYTES,
            (Store::Tma, width) => {
                count == 1 || width * bytes <= 128 && (axis == 0 || width.is_power_of_two())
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
        let rounded = match plan.store {
            Store::Direct | Store::Staged => None,
            Store::Tma => Some(box_layout(rows, length, bytes)?),
            Store::Shifted => Some(shifted::staging(output, &layout, extent)?),
        };
        let words = (layout.slot_count() * bytes).div_ceil(4);
        let fit = if bytes > 2 { (HELD_REGISTERS / words).max(1) } else { subtiles };
        let held_subtiles = if plan.defer { subtiles.min(fit) } else { 0 };
        Ok(Self {
            store: plan.store,
            tile: [plan.tile[0], plan.tile[1]],
            extent,
            subtiles,
            subtiles_across: across / count,
            branches: gemm.operands[0].branches() * gemm.operands[1].branches(),
            layout,
            restaged,
            rounded: rounded.map(|layout| SharedTile { dtype: output.dtype, axis, layout }),
            buffers: if plan.store == Store::Tma { subtiles.div_ceil(peers).min(2) } else { 1 },
            is_reduced: peers > 1,
            held_subtiles,
            held_registers: held_subtiles * words,
            aliases_stages: plan.alias.then(|| Consumers::of(plan, target)),
            persistent: plan.persistent,
            runs_on: plan.persistent && plan.is_warp_specialized(),
            warps: plan.consumer_warps() * plan.consumers(),
        })
    }

    /// The largest patch of a subtile that a warp on `target` can reduce by itself.
    pub(crate) fn patch(&self, target: &Target) -> [u32; 2] {
        if target.has(Capability::Shuffles) { self.extent } else { [0, 1].map(|axis| self.layout.run(axis)) }
    }

    /// What must divide the address of its shared memory.
    pub(crate) fn alignment(&self) -> u32 {
        self.rounded.map_or(16, |tile| tile.layout.alignment().max(128))
    }

    pub(super) fn buffer_bytes(&self) -> u32 {
        self.restaged
            .or(self.rounded)
            .map_or(0, |tile| tile.layout.bytes().next_multiple_of(self.alignment()))
    }

    /// Its shared memory: every warp's buffers.
    pub(crate) fn bytes(&self) -> u32 {
        (self.buffers * self.buffer_bytes()).saturating_mul(self.warps).min(1 << 29)
    }
}

fn check_choices(gemm: &Gemm, plan: &Plan, target: &Target, peers: u32) -> Result<()> {
    let runs_on = plan.persistent && plan.is_warp_specialized();
    require!(
        !plan.ahead || plan.loader == Loading::Tma && !plan.pingpong && !plan.alias && peers == 1,
        "operands come ahead only with loader=tma, pingpong=no and alias=no, to warps that hold full accumulators"
    );
    require!(
        !plan.ahead || gemm.epilogue.inputs.iter().any(|input| can_come_ahead(input, target)),
        "no operand is a whole matrix that TMA can read. Use ahead=no."
    );
    require!(
        gemm.scattered_buffer().is_none() || matches!(plan.store, Store::Direct | Store::Staged),
        "an address map places each element by itself. Use store=direct or staged."
    );
    require!(
        gemm.grouped_axis().is_none() || plan.store != Store::Shifted,
        "store=shifted does not stop at the end of a group. Use store=staged or direct."
    );
    if plan.store == Store::Tma {
        let (output, way_out) = (&gemm.output, "Use store=shifted, staged or direct.");
        check_mappable("the output", output, target, way_out)?;
        let row = output.size[output.axis()] * u64::from(output.dtype.bytes());
        require!(row.is_multiple_of(16), "TMA would write past the output's rows of {row} bytes. {way_out}");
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

/// One TMA box of `rows` stored rows, each of `length` elements of `size` bytes.
fn box_layout(rows: u32, length: u32, size: u32) -> Result<SharedLayout> {
    let (bytes, swizzle) = (length * size, Swizzle::dividing(length * size));
    require!(
        bytes.is_multiple_of(16) && rows.max(length) <= TensorMap::MAX_BOX,
        "TMA cannot store a warp's {rows} rows of {bytes} bytes. Use store=staged or direct."
    );
    Ok(match swizzle.bytes() == bytes && rows.is_multiple_of(8) {
        true => SharedLayout::swizzled(rows, bytes, swizzle),
        false => SharedLayout::padded(rows, bytes, 0),
    })
}
