//! Asynchronous copies: by threads, by the copy engine, and between blocks.

use super::access::{Actor, Deed, Place};
use super::cluster::Cluster;
use super::memory::CHUNK;
use super::order::{Queue, Stamp};
use super::report::{Fault, Outcome};
use super::warp::{Lanes, Warp};
use crate::ir::{Access, TensorCopy, ValueId};
use crate::{Argument, Space};

/// What divides the shared address of a box.
const BOX_ALIGNMENT: u32 = 128;

/// 16 bytes of a box.
struct Piece {
    shared: u64,
    global: Place,
    /// How many of the bytes lie within the tensor.
    inside: u32,
}

impl Cluster<'_> {
    pub(super) fn copy_async(
        &mut self,
        warp: &Warp,
        shared: &Access,
        global: &Access,
        valid: ValueId,
    ) -> Outcome {
        let reading = Warp { lanes: warp.holding(valid), ..*warp };
        let ((_, source), (lanes, target)) = (self.request(&reading, global), self.request(warp, shared));
        for lane in lanes.iter() {
            let (actor, valid) = (self.actor(warp, lane, Queue::Copies), warp.get(valid, lane) as u32);
            if valid > shared.bytes {
                let message = format!("a copy of {} bytes is told to read {valid}", shared.bytes);
                return Err(self.fail_at(Fault::Undefined, &actor, source(lane), message));
            }
            let mut bits = 0;
            if valid > 0 {
                self.check_alignment(&actor, source(lane), global.bytes)?;
                bits = self.touch(&actor, source(lane), valid, Deed::READ)?;
            }
            self.touch_aligned(&actor, target(lane), shared.bytes, Deed::Write(bits))?;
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
            let pieces = self.pieces(warp, lane, copy, false)?;
            let ranks = multicast.map_or(1 << warp.rank(), |mask| warp.get(mask, lane));
            if ranks == 0 || ranks >> self.blocks.len() != 0 {
                let message = format!("{ranks:#b} is no set of ranks in a cluster of {}", self.blocks.len());
                return Err(self.fail(Fault::Undefined, warp, message));
            }
            for rank in Lanes(ranks.into()).iter() {
                let barrier = Place::new(Space::Shared, warp.get(barrier, lane), rank);
                self.transact(warp, lane, barrier, pieces.len() as u64 * CHUNK, |this, actor| {
                    let actor = Actor { by_proxy: true, ..actor };
                    pieces.iter().try_for_each(|&Piece { shared, global, inside }| {
                        let bits =
                            if inside > 0 { this.touch(&actor, global, inside, Deed::READ)? } else { 0 };
                        this.touch(&actor, Place::new(Space::Shared, shared, rank), 16, Deed::Write(bits))
                            .map(drop)
                    })
                })?;
            }
            self.count_box(warp, &pieces, ranks.count_ones());
        }
        Ok(())
    }

    pub(super) fn tensor_store(&mut self, warp: &Warp, copy: &TensorCopy) -> Outcome {
        for lane in warp.lanes.iter() {
            let pieces = self.pieces(warp, lane, copy, true)?;
            let reader = self.actor(warp, lane, Queue::Stores);
            // A kernel can wait for a store to have read its box, but not for it to have written it.
            let writer = Actor { stamp: Stamp::NEVER, ..reader };
            for &Piece { shared, global, inside } in pieces.iter().filter(|piece| piece.inside > 0) {
                let source = Place::new(Space::Shared, shared, warp.rank());
                let bits = self.touch(&reader, source, 16, Deed::Read(u16::MAX >> (16 - inside)))?;
                // The hardware clips a line only to 16 bytes.
                self.touch(&writer, global, 16, Deed::Write(bits))?;
            }
            self.count_box(warp, &pieces, 1);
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
            let barrier = Place::new(Space::Cluster, warp.get(barrier, lane), warp.rank());
            self.transact(warp, lane, barrier, bytes.into(), |this, actor| {
                if barrier.home != place(lane).home {
                    let message = "the barrier lies in another block than the bytes".into();
                    return Err(this.fail_at(Fault::Undefined, &actor, place(lane), message));
                }
                this.touch_aligned(&actor, place(lane), bytes, Deed::Write(warp.words(words, lane))).map(drop)
            })?;
        }
        Ok(())
    }

    /// Cuts up the box that a lane asks for, and refuses what the hardware faults on.
    fn pieces(&mut self, warp: &Warp, lane: usize, copy: &TensorCopy, is_store: bool) -> Outcome<Vec<Piece>> {
        let Argument::TensorMap(map) = &self.grid.launch.arguments[copy.map] else {
            return Err(self.fail(
                Fault::Undefined,
                warp,
                "the parameter is not bound to a tensor map".into(),
            ));
        };
        let origin: Vec<i64> =
            copy.coordinates.iter().map(|&value| (warp.get(value, lane) as i32).into()).collect();
        let (element, shared) = (i64::from(map.element_bytes), warp.get(copy.shared, lane));
        let actor = self.direct_actor(warp, lane, Space::ReadOnly);
        self.check_alignment(&actor, Place::new(Space::Shared, shared, warp.rank()), BOX_ALIGNMENT)?;
        if origin[0] * element % 16 != 0 {
            let message =
                format!("the box starts at {origin:?}, which is not 16-byte aligned along the first axis");
            return Err(self.fail(Fault::Misaligned, warp, message));
        }
        if is_store && origin.iter().any(|&coordinate| coordinate < 0) {
            return Err(self.fail(
                Fault::OutOfBounds,
                warp,
                format!("a stored box cannot start at {origin:?}"),
            ));
        }
        let line_bytes = map.box_sizes[0] * map.element_bytes;
        let piece = |offset: u32| {
            let byte = origin[0] * element + i64::from(offset % line_bytes);
            let mut inside = if byte < 0 { 0 } else { (map.sizes[0] as i64 * element - byte).clamp(0, 16) };
            let (mut address, mut line) =
                (self.grid.bits[copy.map].wrapping_add_signed(byte), offset / line_bytes);
            for (axis, start) in origin.iter().enumerate().skip(1) {
                let coordinate = (start + i64::from(line % map.box_sizes[axis])) as u64;
                inside = if coordinate < map.sizes[axis] { inside } else { 0 };
                address = address.wrapping_add(coordinate.wrapping_mul(map.strides[axis - 1]));
                line /= map.box_sizes[axis];
            }
            let shared = map.swizzle.apply((shared as u32).wrapping_add(offset)).into();
            Piece { shared, global: Place::new(Space::Global, address, 0), inside: inside as u32 }
        };
        Ok((0..map.box_bytes()).step_by(CHUNK as usize).map(piece).collect())
    }

    fn count_box(&mut self, warp: &Warp, pieces: &[Piece], blocks: u32) {
        let inside = pieces.iter().filter(|piece| piece.inside > 0).map(|piece| (piece.global, piece.inside));
        self.count_bulk(warp, pieces.len() as u64 * CHUNK * u64::from(blocks), inside);
    }
}
