//! What each line of source moves, and how well it uses the banks and sectors of memory.

use std::collections::BTreeMap;
use std::panic::Location;

use super::cluster::Cluster;
use super::code::{Code, Step};
use super::describe::operation_name;
use super::place::{Place, RegionId};
use super::warp::{Lanes, Warp};
use crate::Isa;
use crate::ir::Op;
use crate::target::Generation;

/// Shared memory serves one word from each of this many banks at a time. CDNA 4 has twice as many for wide loads.
const BANKS: usize = 32;
/// The order in which CDNA serves the 16-byte loads of 32 lanes, four lanes at a time.
const CDNA_QUADS: [usize; 8] = [0, 5, 3, 6, 1, 4, 2, 7];
/// Global memory moves in aligned pieces of this many bytes.
const SECTOR: i64 = 32;

/// What one kind of operation on one line of source has moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The line of Rust that built the operations.
    pub at: &'static Location<'static>,
    /// What they are, for people.
    pub operation: &'static str,
    /// How often a warp, or TMA, has gone to shared memory.
    pub shared_requests: u64,
    /// The bytes read or written there.
    pub shared_bytes: u64,
    /// The extra passes that were needed because lanes wanted different words of one bank.
    pub bank_conflicts: u64,
    /// How often a warp, or TMA, has gone to global memory.
    pub global_requests: u64,
    /// The bytes read or written there.
    pub global_bytes: u64,
    /// The 32-byte sectors that the requests touched.
    pub sectors: u64,
}

/// The traffic of each step.
pub(super) struct Counters(Vec<Traffic>);

impl Counters {
    pub(super) fn new(code: &Code) -> Self {
        let none = |step: &Step| Traffic {
            at: step.instruction.at,
            operation: operation_name(&step.instruction.op),
            shared_requests: 0,
            shared_bytes: 0,
            bank_conflicts: 0,
            global_requests: 0,
            global_bytes: 0,
            sectors: 0,
        };
        Self(code.steps.iter().map(none).collect())
    }

    pub(super) fn by_line(self) -> impl Iterator<Item = Traffic> {
        let mut lines = BTreeMap::<_, Traffic>::new();
        for step in self.0.into_iter().filter(|step| step.shared_requests + step.global_requests > 0) {
            let add = |line: &mut Traffic| {
                line.shared_requests += step.shared_requests;
                line.shared_bytes += step.shared_bytes;
                line.bank_conflicts += step.bank_conflicts;
                line.global_requests += step.global_requests;
                line.global_bytes += step.global_bytes;
                line.sectors += step.sectors;
            };
            lines
                .entry((step.at.file(), step.at.line(), step.operation))
                .and_modify(add)
                .or_insert(step.clone());
        }
        lines.into_values()
    }
}

impl Cluster<'_> {
    /// Counts a request in which each of the lanes moves `bytes` bytes.
    #[inline]
    pub(super) fn count_request(
        &mut self,
        warp: &Warp,
        lanes: Lanes,
        bytes: u32,
        place: impl Fn(usize) -> Place,
    ) {
        let Some(Counters(steps)) = self.counters.as_mut().filter(|_| !lanes.is_empty()) else { return };
        if let RegionId::Global(_) = place(lanes.first()).region {
            return self.count_global(warp, lanes.iter().map(|lane| (place(lane), bytes)));
        }
        let offsets: Vec<_> =
            (0..warp.size).map(|lane| lanes.has(lane).then(|| place(lane).offset)).collect();
        let traffic = &mut steps[warp.step];
        traffic.shared_requests += 1;
        traffic.shared_bytes += u64::from(lanes.count() * bytes);
        let is_load = matches!(warp.instruction().op, Op::Load(_));
        traffic.bank_conflicts += bank_conflicts(offsets, bytes, is_load, self.grid.target.isa);
    }

    /// Counts a request for `bytes` bytes of shared memory, whose use of the banks is the hardware's own affair.
    pub(super) fn count_shared(&mut self, warp: &Warp, bytes: u64) {
        if let Some(Counters(steps)) = &mut self.counters {
            steps[warp.step].shared_requests += 1;
            steps[warp.step].shared_bytes += bytes;
        }
    }

    /// Counts a request for some pieces of global memory, none of which crosses a sector.
    pub(super) fn count_global(&mut self, warp: &Warp, pieces: impl Iterator<Item = (Place, u32)>) {
        let Some(Counters(steps)) = &mut self.counters else { return };
        let (traffic, mut sectors) = (&mut steps[warp.step], Vec::new());
        for (place, bytes) in pieces {
            traffic.global_bytes += u64::from(bytes);
            sectors.push((place.region, place.offset.div_euclid(SECTOR)));
        }
        sectors.sort_unstable();
        sectors.dedup();
        traffic.sectors += sectors.len() as u64;
        traffic.global_requests += u64::from(!sectors.is_empty());
    }
}

/// Lanes are served in groups that move a word from each bank at most. As Nsight Compute does, this counts the passes
/// beyond one for each group, even where two groups are served together.
fn bank_conflicts(mut offsets: Vec<Option<i64>>, bytes: u32, is_load: bool, isa: Isa) -> u64 {
    let words = bytes.div_ceil(4) as usize;
    let (mut banks, mut group, mut together) = (BANKS, BANKS / words, 1);
    match isa {
        _ if !is_load || words == 1 => {}
        Isa::AmdGpu { gfx } => {
            let generation = Generation::of(gfx);
            if generation == Some(Generation::Cdna4) {
                (banks, group) = (2 * banks, 2 * group);
            }
            if words == 4 && generation.is_some_and(|generation| generation <= Generation::Cdna4) {
                let lane =
                    |position: usize| position / 32 * 32 + CDNA_QUADS[position / 4 % 8] * 4 + position % 4;
                offsets = (0..offsets.len()).map(|position| offsets[lane(position)]).collect();
            }
        }
        _ if pairs_up(&offsets, 1) || pairs_up(&offsets, 2) => together = 2,
        _ => {}
    }
    let passes = |lanes: &[Option<i64>]| {
        // Accesses are aligned, so two that differ meet in all of their banks or in none.
        let mut firsts: Vec<_> = lanes.iter().flatten().map(|offset| (offset / 4) as usize).collect();
        firsts.sort_unstable();
        firsts.dedup();
        let mut depths = [0_u64; 2 * BANKS];
        firsts.iter().for_each(|word| depths[word % banks] += 1);
        depths.into_iter().max().unwrap_or(0)
    };
    let allowed = offsets.chunks(group).filter(|lanes| lanes.iter().any(Option::is_some)).count() as u64;
    offsets.chunks(together * group).map(passes).sum::<u64>().saturating_sub(allowed)
}

/// Whether lanes that far apart read the same bytes throughout. A wide load then serves twice as many at once.
fn pairs_up(offsets: &[Option<i64>], distance: usize) -> bool {
    let partner = |lane: usize| offsets.get(lane ^ distance).copied().flatten();
    offsets.iter().enumerate().all(|(lane, offset)| offset.zip(partner(lane)).is_none_or(|(a, b)| a == b))
}
