//! The sizes of an epilogue: its chunks, their layout, and the shared memory that they pass through.

use warploom_core::{Result, ensure, error};
use warploom_kernel::{Capability, Digit, Layout, SharedLayout, Swizzle, Target, TensorMap};

use super::ahead::check_ahead;
use super::shifted;
use crate::Plan;
use crate::job::Job;
use crate::plan::Store;
use crate::product::Geometry;
use crate::tile::{Format, check_mappable, deal, gcd, quad};

/// The most bytes of sums that a warp restages at once. Small chunks leave shared memory to the stages.
const RESTAGED_BYTES: u32 = 2048;

/// The registers in which wide elements wait. Rounding does not shrink them, so a large tile is held only in part.
const HELD_REGISTERS: u32 = 64;

#[derive(Clone, Debug)]
pub(crate) struct Outlet {
    /// The rows and columns of a chunk.
    pub extent: [u32; 2],
    /// A warp's chunks, and those side by side in a band.
    pub chunks: u32,
    pub chunks_a_band: u32,
    /// The sums at each cell: two in a gated product.
    pub halves: u32,
    /// Which lane finishes which cell of a chunk.
    pub layout: Layout,
    /// How a chunk's sums lie in shared memory on their way to that layout, if it is not the product's.
    pub restaged: Option<Format>,
    /// How rounded elements lie in shared memory on their way out, and the buffers that a warp has for them.
    pub rounded: Option<Format>,
    pub buffers: u32,
    /// The warps, in this block and others, that hold partial sums of one chunk.
    pub parties: u32,
    /// The bytes in which a block receives them.
    pub inbox_bytes: u32,
    /// The last so many chunks of a finished tile wait for a deferred store, in so many registers.
    pub held_chunks: u32,
    pub held_registers: u32,
    warps: u32,
}

impl Outlet {
    pub(crate) fn new(job: &Job, plan: &Plan, target: &Target, geometry: &Geometry) -> Result<Self> {
        let (bands, warp_size, output) = (&geometry.bands, target.hardware.warp_size, &job.output);
        let (sum_type, axis, parties) = (job.sum_type(), output.axis(), plan.warps[2] * plan.cluster_split());
        check_choices(job, plan, target, parties)?;

        // The widest chunk that suits the store, of which every party gets as many if that can be.
        let (count, all) = (bands.count / job.halves(0), geometry.span[1] / bands.grain / job.halves(1));
        let (halves, bytes) = (job.halves(0) * job.halves(1), output.dtype.bytes());
        let suits = |&grains: &u32| match (plan.store, grains * bands.grain) {
            (Store::Direct, _) => true,
            (Store::Staged, width) => grains == 1 || bands.rows * width * sum_type.bytes() <= RESTAGED_BYTES,
            (Store::Tma, width) => {
                grains == 1 || width * bytes <= 128 && (axis == 0 || width.is_power_of_two())
            }
            (Store::Shifted, _) => grains == all,
        };
        let widths = || (1..=all).rev().filter(|grains| all.is_multiple_of(*grains)).filter(suits);
        let is_fair = |grains: &u32| (count * all / grains).is_multiple_of(parties);
        let grains = widths().find(is_fair).or_else(|| widths().next_back()).unwrap_or(1);
        let (extent, chunks) = ([bands.rows, grains * bands.grain], count * all / grains);

        let (lines, line) = (extent[1 - axis], extent[axis]);
        // Lanes that write pairs of sums, four to a line, miss each other's banks if lines are that much apart. A
        // narrower output's lanes read 32 bytes each, and need them 16 apart.
        let in_pairs = bands.layout.as_ref().and_then(quad) == Some(2);
        let padding =
            if in_pairs && axis == 1 && bytes >= sum_type.bytes() { 8 * sum_type.bytes() } else { 16 };
        let restaged = (plan.store == Store::Staged).then(|| Format {
            dtype: sum_type,
            axis,
            layout: SharedLayout::padded(lines, line * sum_type.bytes(), padding),
        });
        let layout = match &bands.layout {
            _ if restaged.is_some() => coalesced(extent, axis, output.widest_vector(), warp_size),
            Some(layout) => layout.tiled([], [Digit::columns(grains, bands.grain)]),
            None => {
                return Err(error!(
                    Unsupported,
                    "an opaque sum's lanes do not know their coordinates. Use store=staged."
                ));
            }
        };
        let rounded = match plan.store {
            Store::Direct | Store::Staged => None,
            Store::Tma => Some(box_layout(lines, line, bytes)?),
            Store::Shifted => Some(shifted::staging(output, &layout, extent)?),
        };
        let (members, chunk_bytes) =
            (plan.warps[0] * plan.warps[1], halves * extent[0] * extent[1] * sum_type.bytes());
        let received =
            if parties > 1 { chunks.div_ceil(parties) * plan.warps[2] * parties * members } else { 0 };
        let words = (layout.slot_count() * bytes).div_ceil(4);
        let fit = if bytes > 2 { (HELD_REGISTERS / words).max(1) } else { chunks };
        let held_chunks = if plan.defer { chunks.min(fit) } else { 0 };
        Ok(Self {
            extent,
            chunks,
            chunks_a_band: all / grains,
            halves,
            restaged,
            rounded: rounded.map(|layout| Format { dtype: output.dtype, axis, layout }),
            buffers: if plan.store == Store::Tma { chunks.div_ceil(parties).min(2) } else { 1 },
            parties,
            inbox_bytes: received.saturating_mul(chunk_bytes).min(1 << 29),
            held_chunks,
            held_registers: held_chunks * words,
            layout,
            warps: members * plan.warps[2] * plan.crews(),
        })
    }

    /// The largest patch of a chunk that a warp can reduce.
    pub(crate) fn patch(&self, target: &Target) -> [u32; 2] {
        if target.has(Capability::Shuffles) { self.extent } else { [0, 1].map(|axis| self.layout.run(axis)) }
    }

    /// What must divide the address of its shared memory.
    pub(crate) fn alignment(&self) -> u32 {
        self.rounded.map_or(16, |format| format.layout.alignment().max(128))
    }

    pub(crate) fn buffer_bytes(&self) -> u32 {
        self.restaged
            .or(self.rounded)
            .map_or(0, |format| format.layout.bytes().next_multiple_of(self.alignment()))
    }

    pub(crate) fn bytes_a_warp(&self) -> u32 {
        self.buffers * self.buffer_bytes()
    }

    /// Its shared memory: each warp's buffers, then the inbox.
    pub(crate) fn bytes(&self) -> u32 {
        self.bytes_a_warp().saturating_mul(self.warps).min(1 << 29) + self.inbox_bytes
    }
}

fn check_choices(job: &Job, plan: &Plan, target: &Target, parties: u32) -> Result<()> {
    if plan.ahead {
        check_ahead(job, plan, target, parties)?;
    }
    ensure!(
        job.epilogue.scatter.is_none() || matches!(plan.store, Store::Direct | Store::Staged),
        Unsupported,
        "an address map places each element by itself. Use store=direct or staged."
    );
    ensure!(
        job.ends.is_none() || plan.store != Store::Shifted,
        Unsupported,
        "store=shifted does not stop at the end of a group. Use store=staged or direct."
    );
    if plan.store == Store::Tma {
        let (output, way_out) = (&job.output, "Use store=shifted, staged or direct.");
        check_mappable("the output", output, target, way_out)?;
        let line = output.size[output.axis()] * u64::from(output.dtype.bytes());
        ensure!(
            line.is_multiple_of(16),
            Unsupported,
            "TMA would write past the output's lines of {line} bytes. {way_out}"
        );
    }
    ensure!(
        !plan.alias || plan.store != Store::Direct || parties > 1,
        Unsupported,
        "store=direct has no shared memory to alias. Use alias=no."
    );
    ensure!(
        !(plan.alias && plan.has_roles() && plan.persistent),
        Unsupported,
        "the loading warps refill the stages during the epilogue, so it cannot reuse them. Use alias=no or persistent=no."
    );
    ensure!(
        !plan.defer || plan.has_roles() && plan.persistent && parties == 1,
        Unsupported,
        "a store is deferred only by a persistent kernel with loading warps or TMA, whose warps hold full sums"
    );
    Ok(())
}

/// Deals a chunk out exactly, in the widest vectors that divide it.
fn coalesced(extent: [u32; 2], axis: usize, widest: u32, lanes: u32) -> Layout {
    let vector = gcd(gcd(widest, extent[axis]), extent[0] * extent[1] / lanes);
    deal(extent, axis, vector, gcd(extent[axis] / vector, lanes), lanes)
}

/// A chunk as one box of the copy engine.
fn box_layout(lines: u32, line: u32, bytes: u32) -> Result<SharedLayout> {
    ensure!(
        (line * bytes).is_multiple_of(16) && lines.max(line) <= TensorMap::MAX_BOX,
        Unsupported,
        "TMA cannot store a warp's {lines} lines of {} bytes. Use store=staged or direct.",
        line * bytes
    );
    let swizzle = Swizzle::dividing(line * bytes);
    Ok(match swizzle.bytes() == line * bytes && lines.is_multiple_of(8) {
        true => SharedLayout::swizzled(lines, line * bytes, swizzle),
        false => SharedLayout::padded(lines, line * bytes, 0),
    })
}
