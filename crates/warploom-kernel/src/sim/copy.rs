//! Asynchronous copies: by threads, by TMA, and between blocks.

use super::access::{Accessor, MemoryOp};
use super::cluster::Cluster;
use super::memory::{CHUNK, Chunk};
use super::order::{Queue, Stamp};
use super::place::Place;
use super::report::{Fault, Outcome};
use super::warp::{Lanes, Warp};
use crate::ir::{Access, TensorCopy, ValueId};
use crate::{Argument, Space, TensorMap};

/// What divides the shared address of a box.
const BOX_ALIGNMENT: u32 = 128;

/// 16 bytes of a TMA box, with their addresses in shared and in global memory.
struct BoxChunk {
    shared: u64,
    global: Place,
    /// How many of its bytes lie within the tensor.
    inside: u32,
}

impl BoxChunk {
    const BYTES: u32 = CHUNK as u32;
}

impl Cluster<'_> {
    pub(super) fn copy_async(
        &mut self,
        warp: &Warp,
        shared: &Access,
        global: &Access,
        valid: ValueId,
    ) -> Outcome {
        let (_, source) = self.request(&Warp { lanes: warp.holding(valid), ..*warp }, global);
        let (lanes, target) = self.request(warp, shared);
        for lane in lanes.iter() {
            let (accessor, valid) = (self.accessor(warp, lane, Queue::Copies), warp.get(valid, lane) as u32);
            if valid > shared.bytes {
                let message = format!("a copy of {} bytes is told to read {valid}", shared.bytes);
                return Err(self.fail(Fault::Undefined, accessor.site.at(source(lane)), message));
            }
            let mut bits = 0;
            if valid > 0 {
                self.check_alignment(accessor.site, source(lane), global.bytes)?;
                bits = self.access(&accessor, source(lane), valid, MemoryOp::READ)?;
            }
            self.access_aligned(&accessor, target(lane), shared.bytes, MemoryOp::Write(bits))?;
        }
        Ok(())
    }

    pub(super) fn tensor_load(
        &mut self,
        warp: &Warp,
        copy: &TensorCopy,
        barrier: ValueId,
        multicast: Option<ValueId>,
    ) -> Outcome {
        for lane in warp.lanes.iter() {
            let chunks = self.chunks(warp, lane, copy, false)?;
            let ranks = multicast.map_or(1 << warp.rank, |mask| warp.get(mask, lane));
            if ranks == 0 || ranks >> self.blocks.len() != 0 {
                let message = format!("{ranks:#b} is no set of ranks in a cluster of {}", self.blocks.len());
                return Err(self.fail(Fault::Undefined, warp, message));
            }
            for rank in Lanes(ranks.into()).iter() {
                let barrier = Place::shared(warp.get(barrier, lane), rank);
                self.transact(warp, lane, barrier, chunks.len() as u64 * CHUNK, |this, accessor| {
                    this.load_box(&Accessor { by_proxy: true, ..accessor }, &chunks, rank)
                })?;
            }
            self.count_box(warp, &chunks, ranks.count_ones());
        }
        Ok(())
    }

    fn load_box(&mut self, accessor: &Accessor, chunks: &[BoxChunk], rank: usize) -> Outcome {
        for &BoxChunk { shared, global, inside } in chunks {
            let bits = if inside > 0 { self.access(accessor, global, inside, MemoryOp::READ)? } else { 0 };
            self.access(accessor, Place::shared(shared, rank), BoxChunk::BYTES, MemoryOp::Write(bits))?;
        }
        Ok(())
    }

    pub(super) fn tensor_store(&mut self, warp: &Warp, copy: &TensorCopy) -> Outcome {
        for lane in warp.lanes.iter() {
            let chunks = self.chunks(warp, lane, copy, true)?;
            let reader = self.accessor(warp, lane, Queue::Stores);
            // A kernel can wait for a store to have read its box, but not for it to have written it.
            let writer = Accessor { stamp: Stamp::NEVER, ..reader };
            for &BoxChunk { shared, global, inside } in chunks.iter().filter(|chunk| chunk.inside > 0) {
                let (source, used) = (Place::shared(shared, warp.rank), Chunk::span(0, inside));
                let bits = self.access(&reader, source, BoxChunk::BYTES, MemoryOp::Read(used))?;
                // The hardware clips a row only to whole chunks of 16 bytes.
                self.access(&writer, global, BoxChunk::BYTES, MemoryOp::Write(bits))?;
            }
            self.count_box(warp, &chunks, 1);
        }
        Ok(())
    }

    pub(super) fn store_async(
        &mut self,
        warp: &Warp,
        address: ValueId,
        barrier: ValueId,
        words: &[ValueId],
    ) -> Outcome {
        let bytes = 4 * words.len() as u32;
        let (lanes, place) =
            self.request(warp, &Access { space: Space::Cluster, address, offset: 0, bytes, mask: None });
        for lane in lanes.iter() {
            let (place, barrier) =
                (place(lane), Place::new(Space::Cluster, warp.get(barrier, lane), warp.rank));
            self.transact(warp, lane, barrier, bytes.into(), |this, accessor| {
                if barrier.region != place.region {
                    let message = "the barrier lies in another block than the bytes";
                    return Err(this.fail(Fault::Undefined, accessor.site.at(place), message));
                }
                this.access_aligned(&accessor, place, bytes, MemoryOp::Write(warp.words(words, lane)))
                    .map(drop)
            })?;
        }
        Ok(())
    }

    /// Cuts the box that `lane` asks for into chunks, and refuses what the hardware faults on.
    fn chunks(
        &mut self,
        warp: &Warp,
        lane: usize,
        copy: &TensorCopy,
        is_store: bool,
    ) -> Outcome<Vec<BoxChunk>> {
        let Argument::TensorMap(map) = &self.grid.launch.arguments[copy.map] else {
            return Err(self.fail(Fault::Undefined, warp, "the parameter is not bound to a tensor map"));
        };
        let origin: Vec<i64> =
            copy.coordinates.iter().map(|&value| (warp.get(value, lane) as i32).into()).collect();
        let shared = warp.get(copy.shared, lane);
        self.check_alignment(warp.site(lane), Place::shared(shared, warp.rank), BOX_ALIGNMENT)?;
        if origin[0] * i64::from(map.element_bytes) % i64::from(TensorMap::ALIGNMENT) != 0 {
            let message =
                format!("the box starts at {origin:?}, which is not 16-byte aligned along the first axis");
            return Err(self.fail(Fault::Misaligned, warp, message));
        }
        if is_store && origin.iter().any(|&coordinate| coordinate < 0) {
            let message = format!("a stored box cannot start at {origin:?}");
            return Err(self.fail(Fault::OutOfBounds, warp, message));
        }
        let chunk = |offset: u32| {
            let (distance, inside) = in_tensor(map, &origin, offset);
            BoxChunk {
                shared: map.swizzle.apply((shared as u32).wrapping_add(offset)).into(),
                global: Place::global(self.grid.bits[copy.map].wrapping_add(distance)),
                inside,
            }
        };
        Ok((0..map.box_bytes()).step_by(CHUNK as usize).map(chunk).collect())
    }

    fn count_box(&mut self, warp: &Warp, chunks: &[BoxChunk], blocks: u32) {
        self.count_shared(warp, chunks.len() as u64 * CHUNK * u64::from(blocks));
        let inside = chunks.iter().filter(|chunk| chunk.inside > 0);
        self.count_global(warp, inside.map(|chunk| (chunk.global, chunk.inside)));
    }
}

/// For the chunk at an offset in the box at `origin`: its distance from the tensor's base, which wraps, and how many
/// of its bytes lie within the tensor.
fn in_tensor(map: &TensorMap, origin: &[i64], offset: u32) -> (u64, u32) {
    let (element, row_bytes) = (i64::from(map.element_bytes), map.box_sizes[0] * map.element_bytes);
    let byte = origin[0] * element + i64::from(offset % row_bytes);
    let (mut distance, mut row, mut is_inside) = (byte as u64, offset / row_bytes, byte >= 0);
    for (axis, start) in origin.iter().enumerate().skip(1) {
        // A negative coordinate wraps past every size.
        let coordinate = (start + i64::from(row % map.box_sizes[axis])) as u64;
        is_inside &= coordinate < map.sizes[axis];
        distance = distance.wrapping_add(coordinate.wrapping_mul(map.strides[axis - 1]));
        row /= map.box_sizes[axis];
    }
    let left_in_row = map.sizes[0] as i64 * element - byte;
    (distance, if is_inside { left_in_row.clamp(0, CHUNK as i64) as u32 } else { 0 })
}
