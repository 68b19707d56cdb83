//! Loads and stores between registers and memory, which are complete at once.

use super::access::MemoryOp;
use super::cluster::Cluster;
use super::order::{Queue, Stamp};
use super::place::Place;
use super::report::Outcome;
use super::warp::{Lanes, Warp};
use crate::ir::{Access, ValueId};
use crate::{Isa, Space};

/// The rows of a matrix that `ldmatrix` and `stmatrix` move, and the 16-bit halves of each row.
const SIDE: usize = 8;
const ROW_BYTES: u32 = 16;
const MOST_ROWS: usize = 4 * SIDE;

impl Cluster<'_> {
    /// The lanes that take part in an access, and each one's place. It counts as one request.
    pub(super) fn request<'w>(
        &mut self,
        warp: &Warp<'w>,
        access: &Access,
    ) -> (Lanes, impl Fn(usize) -> Place + use<'w>) {
        let Access { space, address, offset, bytes, mask } = *access;
        let lanes = mask.map_or(warp.lanes, |mask| warp.holding(mask));
        let (row, rank) = (warp.register_of(address), warp.rank);
        let place =
            move |lane: usize| Place::new(space, row[lane].get().wrapping_add_signed(offset.into()), rank);
        self.count_request(warp, lanes, bytes, place);
        (lanes, place)
    }

    pub(super) fn load(&mut self, warp: &Warp, access: &Access) -> Outcome {
        let results = &warp.instruction().results;
        let used_bytes = |word: &ValueId| if warp.code.is_used[word.index()] { 0b1111 } else { 0 };
        let op = MemoryOp::Read(results.iter().rev().fold(0, |used, word| used << 4 | used_bytes(word)));
        let (lanes, place) = self.request(warp, access);
        let rows = [0, 1, 2, 3].map(|index| results.get(index).map(|&word| warp.register_of(word)));
        for lane in warp.lanes.iter() {
            let mut bits = 0;
            if lanes.has(lane) {
                let accessor = self.reader(warp, lane, access.space);
                bits = self.access_aligned(&accessor, place(lane), access.bytes, op)?;
            }
            for row in rows.iter().flatten() {
                row[lane].set((bits as u32).into());
                bits >>= 32;
            }
        }
        Ok(())
    }

    pub(super) fn store(&mut self, warp: &Warp, access: &Access, words: &[ValueId]) -> Outcome {
        let (lanes, place) = self.request(warp, access);
        lanes.iter().try_for_each(|lane| self.store_lane(warp, lane, place(lane), access.bytes, words))
    }

    pub(super) fn buffer_store(
        &mut self,
        warp: &Warp,
        [base, size, offset]: [ValueId; 3],
        bytes: u32,
        words: &[ValueId],
    ) -> Outcome {
        let base = self.uniform(&[*warp], base, "the buffer's base")?;
        let size = self.uniform(&[*warp], size, "the buffer's size")?;
        let lanes = warp.lanes.filter(|lane| warp.get(offset, lane) + u64::from(bytes) <= size);
        let place = |lane| Place::global(base.wrapping_add(warp.get(offset, lane)));
        self.count_request(warp, lanes, bytes, place);
        lanes.iter().try_for_each(|lane| self.store_lane(warp, lane, place(lane), bytes, words))
    }

    fn store_lane(
        &mut self,
        warp: &Warp,
        lane: usize,
        place: Place,
        bytes: u32,
        words: &[ValueId],
    ) -> Outcome {
        let mut accessor = self.accessor(warp, lane, Queue::Own);
        if self.grid.written_once.contains(&place.region) {
            // Nothing counts as coming after such a store, so any other to its bytes conflicts with it.
            accessor.stamp = Stamp::NEVER;
        }
        self.access_aligned(&accessor, place, bytes, MemoryOp::Write(warp.words(words, lane))).map(drop)
    }

    pub(super) fn atomic_add(&mut self, warp: &Warp, access: &Access, value: ValueId) -> Outcome {
        let (lanes, place) = self.request(warp, access);
        for lane in lanes.iter() {
            let (accessor, op) =
                (self.accessor(warp, lane, Queue::Own), MemoryOp::Add(warp.get(value, lane) as u32));
            let held = self.access_aligned(&accessor, place(lane), access.bytes, op)?;
            warp.result(0)[lane].set(held as u64);
        }
        Ok(())
    }

    pub(super) fn load_matrices(
        &mut self,
        warp: &Warp,
        address: ValueId,
        offset: i32,
        transposed: bool,
    ) -> Outcome {
        let results = &warp.instruction().results;
        let (lanes, place) = self.request_rows(warp, address, offset, results.len());
        // Turing needs a valid address even from the lanes that name no row.
        if self.grid.target.isa == (Isa::Ptx { sm: 75 }) {
            let shared = &self.blocks[warp.rank].shared;
            let is_stray = |&lane: &usize| !shared.holds(place(lane).offset, ROW_BYTES.into());
            if let Some(lane) = warp.lanes.without(lanes).iter().find(is_stray) {
                return Err(self.out_of_bounds(warp.site(lane), place(lane), ROW_BYTES));
            }
        }
        let mut rows = [[[0; 2]; SIDE]; MOST_ROWS];
        for lane in lanes.iter() {
            let accessor = self.accessor(warp, lane, Queue::Own);
            let op = if warp.code.is_used[results[lane / SIDE].index()] {
                MemoryOp::READ
            } else {
                MemoryOp::Read(0)
            };
            let bits = self.access_aligned(&accessor, place(lane), ROW_BYTES, op)?;
            rows[lane].as_flattened_mut().copy_from_slice(&bits.to_le_bytes());
        }
        for (matrix, &result) in rows.chunks(SIDE).zip(results) {
            let half = |(row, half): (usize, usize)| u64::from(u16::from_le_bytes(matrix[row][half]));
            for (lane, cell) in warp.register_of(result).iter().enumerate() {
                let [low, high] = halves(lane, transposed);
                cell.set(half(low) | half(high) << 16);
            }
        }
        Ok(())
    }

    pub(super) fn store_matrices(
        &mut self,
        warp: &Warp,
        address: ValueId,
        offset: i32,
        transposed: bool,
        words: &[ValueId],
    ) -> Outcome {
        let mut rows = [0; MOST_ROWS];
        for (matrix, &word) in rows.chunks_mut(SIDE).zip(words) {
            for (lane, cell) in warp.register_of(word).iter().enumerate() {
                for ((row, half), shift) in halves(lane, transposed).into_iter().zip([0, 16]) {
                    matrix[row] |= u128::from((cell.get() >> shift) as u16) << (16 * half);
                }
            }
        }
        let (lanes, place) = self.request_rows(warp, address, offset, words.len());
        lanes.iter().try_for_each(|lane| {
            let accessor = self.accessor(warp, lane, Queue::Own);
            self.access_aligned(&accessor, place(lane), ROW_BYTES, MemoryOp::Write(rows[lane])).map(drop)
        })
    }

    /// The request for the rows of `matrices` matrices. A row's access counts as that of the lane that names it.
    fn request_rows<'w>(
        &mut self,
        warp: &Warp<'w>,
        address: ValueId,
        offset: i32,
        matrices: usize,
    ) -> (Lanes, impl Fn(usize) -> Place + use<'w>) {
        let naming = Warp { lanes: Lanes::all(SIDE * matrices), ..*warp };
        self.request(&naming, &Access { space: Space::Shared, address, offset, bytes: ROW_BYTES, mask: None })
    }
}

/// The row, and the half within it, of each half of a lane's word of a matrix.
#[inline]
fn halves(lane: usize, transposed: bool) -> [(usize, usize); 2] {
    let (group, first) = (lane / 4, 2 * (lane % 4));
    if transposed { [(first, group), (first + 1, group)] } else { [(group, first), (group, first + 1)] }
}
