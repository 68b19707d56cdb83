//! For each key of a plan, the values worth trying, given the choices before it.

use warploom_core::DType;
use warploom_kernel::{Atom, Capability, Family};

use super::search::{Decision, Options, Search};
use super::tilings::{self, is_wgmma};
use crate::compose::{Phase, shared_limit};
use crate::load::staged_as;
use crate::math::gcd;
use crate::mma::{atom_input, atoms_of, requirements};
use crate::plan::{AtomKind, Loading, Order, Pair, Reduce, Schedule, Staging, Store, ThreadMap};
use crate::plan::{PartialPlan, Plan};
use crate::problem::{Operand, PLANES_LEAST_K, Requirements, same_bits};
use crate::schedule::Stationary;
use crate::stage::can_come_ahead;

/// A decision on one key. A fixed choice replaces the usual and the unusual values.
macro_rules! decide {
    ($weighs_all:expr, $phase:ident, $key:ident, |$search:pat_param, $plan:pat_param| $values:expr) => {
        Decision {
            phase: Phase::$phase,
            weighs_all: $weighs_all,
            options: |search, plan| {
                let with = |$key| Plan { $key, ..plan };
                if let Some(value) = search.fixed.$key {
                    return Options { usual: vec![with(value)], unusual: Vec::new() };
                }
                let ($search, $plan) = (search, &plan);
                let (usual, unusual) = $values;
                Options {
                    usual: usual.into_iter().map(with).collect(),
                    unusual: unusual.into_iter().map(with).collect(),
                }
            },
        }
    };
}

/// The bytes that DRAM delivers for each SM in the pause between two kernels, which are worth prefetching to L2.
const PREFETCH_BYTES: u32 = 112 << 10;

/// The least multiply-adds in a step, times the bytes of an element, that hide the latency of loads begun in that step.
const ROTATED_STEP: u32 = 128 * 128 * 128;

const ALL: bool = true;
const FIRST: bool = false;
const EITHER: [bool; 2] = [false, true];
const REPACKS: [[bool; 2]; 4] = [[false, false], [true, false], [false, true], [true, true]];
const LOADERS: [Loading; 3] = [Loading::Tma, Loading::Async, Loading::Sync];
const STAGINGS: [Staging; 3] = [Staging::Swizzled, Staging::Padded, Staging::Plain];
const SCHEDULES: [Schedule; 4] =
    [Schedule::Prefetch, Schedule::Simple, Schedule::Interleaved, Schedule::Rotated];
const STORES: [Store; 4] = [Store::Tma, Store::Shifted, Store::Staged, Store::Direct];
const MAPS: [ThreadMap; 4] =
    [ThreadMap::Interleaved, ThreadMap::Strided, ThreadMap::Block, ThreadMap::Single];
const FAMILIES: [Family; 5] = [Family::Wgmma, Family::Mma, Family::Coopmat, Family::Mfma, Family::Wmma];

pub(super) const DECISIONS: &[Decision] = &[
    decide!(ALL, Operands, atom, |search, plan| (search.atoms(plan), [])),
    decide!(ALL, Operands, swap, |search, plan| (search.swaps(plan), EITHER)),
    decide!(ALL, Operands, loader, |search, plan| (search.loaders(plan), LOADERS)),
    decide!(ALL, Operands, repack, |search, plan| (search.repacks(plan), REPACKS)),
    decide!(ALL, Operands, transpose, |search, plan| (search.transposes(plan), EITHER)),
    decide!(ALL, Mma, threads, |search, plan| (search.thread_maps(plan), [])),
    decide!(FIRST, Mma, order, |_, _| ([Order::Columns], [])),
    decide!(ALL, Mma, serial, |search, _| (search.serial_slices(), [])),
    decide!(ALL, Mma, pingpong, |search, plan| (search.pingpongs(plan), [false])),
    decide!(ALL, Mma, tile, |search, plan| tilings::tiles(search, plan)),
    decide!(ALL, Mma, warps, |search, plan| tilings::warp_grids(search, plan)),
    decide!(FIRST, Mma, shape, |search, plan| (tilings::shapes(search, plan), [])),
    decide!(FIRST, Mma, lanes, |search, plan| (tilings::lanes(search, plan), [])),
    decide!(FIRST, Mma, kstep, |search, plan| ([tilings::kstep(search, plan)], [plan.shape[2], 4])),
    decide!(FIRST, Mma, stage, |search, plan| (search.stagings(plan), STAGINGS)),
    decide!(FIRST, Mma, schedule, |search, plan| (search.schedules(plan), SCHEDULES)),
    decide!(FIRST, Mma, fills, |_, plan| (fills(plan), [])),
    decide!(FIRST, Load, loaders, |_, _| ([Pair([0; 2])], [Pair([2; 2])])),
    decide!(FIRST, Load, vector, |search, plan| ([search.vectors(plan)], [])),
    decide!(FIRST, Load, multicast, |_, _| ([[1; 2]], [])),
    decide!(FIRST, Schedule, split, |it, _| ([1 + u32::from(it.fixed.reduce == Some(Reduce::Cluster))], [])),
    decide!(FIRST, Schedule, spread, |_, _| ([false], [])),
    decide!(FIRST, Schedule, overlap, |_, _| ([true], [])),
    decide!(FIRST, Schedule, reduce, |_, _| ([Reduce::Global], [])),
    decide!(ALL, Schedule, persistent, |search, plan| (search.persistence(plan), EITHER)),
    decide!(FIRST, Schedule, streamk, |_, _| ([false], [])),
    decide!(ALL, Epilogue, store, |search, plan| (search.stores(plan), STORES)),
    decide!(FIRST, Epilogue, defer, |search, plan| (search.deferrals(plan), EITHER)),
    decide!(FIRST, Epilogue, ahead, |search, plan| (search.fetches(plan), [])),
    decide!(FIRST, Epilogue, alias, |search, plan| (search.aliasing(plan), EITHER)),
    decide!(ALL, Resources, blocks, |search, plan| (tilings::blocks(search, plan), [1])),
    decide!(FIRST, Resources, stages, |search, plan| (search.stages(plan), [2, 1])),
    decide!(FIRST, Resources, warm, |search, plan| ([search.prefetched_steps(plan)], [])),
    decide!(FIRST, Resources, lead, |search, plan| ([search.lead(plan)], [])),
];

/// The `fixed` choices with one more, for each value of each key that has a list of values.
pub(super) fn alternatives(fixed: &PartialPlan) -> Vec<PartialPlan> {
    let mut all = Vec::new();
    macro_rules! vary {
        ($($key:ident in $values:expr),*) => {$(
            all.extend($values.into_iter().filter(|_| fixed.$key.is_none()).map(|value| PartialPlan { $key: Some(value), ..*fixed }));
        )*};
    }
    vary!(
        atom in FAMILIES.map(AtomKind::Matrix).into_iter().chain([AtomKind::Fma]),
        loader in LOADERS, stage in STAGINGS, schedule in SCHEDULES, store in STORES, alias in EITHER,
        swap in EITHER, persistent in EITHER, defer in EITHER, ahead in EITHER, pingpong in EITHER, planes in EITHER,
        transpose in EITHER, split in [1, 2, 3], stages in [1, 2, 3], lead in [0, 1], loaders in [Pair([1, 2])],
        repack in REPACKS, streamk in [true]
    );
    if fixed.atom.is_none_or(|atom| atom == AtomKind::Fma) {
        vary!(threads in MAPS, order in [Order::Rows]);
    }
    all
}

/// One fill, or where that does not fit, two of the smaller operand, which has less to keep in registers.
fn fills(plan: &Plan) -> Vec<Pair> {
    let halved = if plan.tile[0] <= plan.tile[1] { [2, 1] } else { [1, 2] };
    [Pair([1; 2]), Pair(halved)][..1 + usize::from(plan.schedule == Schedule::Rotated)].into()
}

impl Search<'_> {
    /// Whether a block has so little shared memory that a second stage would cost it a large tile.
    fn is_short_of_shared(&self) -> bool {
        self.target.hardware.shared_per_block < 64 << 10
    }

    /// Whether large tiles of the atom of `plan` should take `schedule=rotated`, which needs many registers.
    pub(super) fn rotates(&self, plan: &Plan) -> bool {
        let has_registers = self.target.hardware.spill_free_registers.is_none();
        let is_opaque = self.family_atoms(plan).any(Atom::is_opaque);
        is_opaque && self.is_short_of_shared() && has_registers && !self.promotes(plan)
    }

    fn schedules(&self, plan: &Plan) -> Vec<Schedule> {
        let is_long = plan.tile.iter().product::<u32>() >= ROTATED_STEP / self.staged_type(plan).bytes();
        let rotates =
            is_long && self.rotates(plan) || self.fixed.fills.is_some_and(|fills| fills.0 != [1; 2]);
        let usual = SCHEDULES[usize::from(is_wgmma(plan))..2].iter().copied();
        rotates.then_some(Schedule::Rotated).into_iter().chain(usual).collect()
    }

    /// M, N and K of the kernel of `plan`, with the fewest rows and with the most.
    pub(super) fn sizes(&self, plan: &Plan) -> [[u64; 3]; 2] {
        [self.fewest_rows, self.gemm.rows()].map(|rows| self.gemm.size_with(rows, plan.swap))
    }

    /// The caller's operand that `plan` puts on the kernel's `side`.
    pub(super) fn operand(&self, plan: &Plan, side: usize) -> &Operand {
        &self.gemm.operands[side ^ usize::from(plan.swap)]
    }

    pub(super) fn family_atoms(&self, plan: &Plan) -> impl Iterator<Item = &Atom> {
        atoms_of(self.target, plan.atom, self.gemm.compute)
    }

    fn requirements(&self, plan: &Plan) -> Option<Requirements> {
        requirements(plan.atom, self.target, self.gemm.compute, self.custom).ok()
    }

    /// The type of a stage's elements, near enough to size it.
    pub(super) fn staged_type(&self, plan: &Plan) -> DType {
        if plan.planes {
            return DType::F32;
        }
        let required =
            self.requirements(plan).filter(|_| plan.atom != AtomKind::Fma || plan.loader == Loading::Sync);
        required.map_or(atom_input(plan.atom, self.gemm.compute), |it| it.dtype)
    }

    /// The kinds of atom to weigh, the fastest first. `plan` has no choice made yet.
    pub(super) fn atoms(&self, plan: &Plan) -> Vec<AtomKind> {
        let PartialPlan { threads, lanes, order, .. } = self.fixed;
        let maps_threads =
            threads.is_some_and(|map| map != ThreadMap::Interleaved) || order == Some(Order::Rows);
        let is_fma = self.custom || maps_threads || lanes.is_some_and(|lanes| lanes > 1);
        let has = |&atom: &AtomKind| {
            let plan = Plan { atom, ..*plan };
            !is_fma
                && self.family_atoms(&plan).next().is_some()
                && (!self.widens(&plan) || self.may_widen() && self.thorough)
        };
        let mut kinds: Vec<_> =
            FAMILIES.map(AtomKind::Matrix).into_iter().filter(has).chain([AtomKind::Fma]).collect();
        // Only `mma` can rival `wgmma`, and only on codes, where it spares a repack, or on a batch of matrices that
        // would leave most of its rows empty.
        let fastest = Plan { atom: kinds[0], loader: Loading::Tma, ..*plan };
        if is_wgmma(&fastest) && !self.thorough && self.gemm.size[2] > 0 {
            let (gemm, [m, n, _]) = (self.gemm, self.gemm.size);
            let are_small =
                gemm.batch_count() > gemm.sms.into() && gemm.grouped_axis().is_none() && m.max(n) <= 16;
            let repacks = EITHER.iter().all(|&swap| self.repacks(&Plan { swap, ..fastest }).len() > 1);
            kinds.truncate(1 + usize::from(gemm.has_codes() || are_small || repacks));
        }
        kinds
    }

    /// Whether the atom of `plan` is weighed only since it spares `wgmma` a repack or planes, which large tiles repay.
    pub(super) fn is_outclassed(&self, plan: &Plan) -> bool {
        let (gemm, wgmma) = (self.gemm, AtomKind::Matrix(Family::Wgmma));
        let input = if gemm.check_planes().is_ok() { DType::F16 } else { gemm.compute };
        let is_free = !self.thorough && !self.custom && !gemm.batch_invariant && !gemm.has_codes();
        is_free && plan.atom != wgmma && atoms_of(self.target, wgmma, input).next().is_some()
    }

    /// An atom's N can be smaller than its M, so few rows are better as columns, and it may come in finer steps.
    fn swaps(&self, plan: &Plan) -> Vec<bool> {
        let narrow = self.family_atoms(plan).any(|atom| atom.shape[1] < atom.shape[0]);
        let [m, n, _] = self.gemm.size_with(self.fewest_rows, false);
        let is_few = m < n && m <= 256;
        let helps = narrow && (is_few && !self.gemm.batch_invariant || is_wgmma(plan));
        // Across K, a loader's row must lie within the gate or up, which makes a tile of a narrow pair needlessly wide.
        let weight = &self.gemm.operands[1];
        let is_narrow_pair = weight.branches() > 1 && weight.data().axis() == 0 && n <= 64 && !self.custom;
        if helps || is_narrow_pair && !self.gemm.batch_invariant || self.may_decode_fragments() {
            EITHER.into()
        } else {
            vec![false]
        }
    }

    pub(super) fn is_along_k(&self) -> bool {
        self.gemm.operands.iter().map(Operand::data).all(|operand| operand.axis() == 1)
    }

    fn loaders(&self, plan: &Plan) -> Vec<Loading> {
        let copies = self.target.has(Capability::AsyncCopies).then_some(Loading::Async);
        // TMA transposes nothing, and warps would read bytes that lie across K one at a time.
        let is_readable = self.staged_type(plan).bytes() > 1 || self.is_along_k();
        let boxes = (self.target.has(Capability::Tma) && is_readable).then_some(Loading::Tma);
        match plan.atom {
            _ if is_wgmma(plan) && self.gemm.size[2] > 0 && self.gemm.k_ends().is_none() => {
                vec![Loading::Tma]
            }
            // FMAs would widen narrow elements each time that they read them, and a box of a tiny K is mostly zeros.
            AtomKind::Fma => [Loading::Sync]
                .into_iter()
                .chain(copies)
                .chain(boxes.filter(|_| self.gemm.compute.bytes() >= 4 && self.gemm.size[2] >= 16))
                .collect(),
            AtomKind::Matrix(_) => {
                let takes_copies =
                    |it: &Operand| it.data().widest_whole_vector() * it.data().dtype.bytes() >= 4;
                let is_idle =
                    is_readable && self.is_outclassed(plan) && self.gemm.operands.iter().all(takes_copies);
                boxes.into_iter().chain(copies).chain((!is_idle).then_some(Loading::Sync)).collect()
            }
        }
    }

    /// The contiguous axis of the operand that the kernel of `plan` loads on `side`, after any repack for FMAs.
    fn loaded_axis(&self, plan: &Plan, side: usize) -> usize {
        let is_transposed = plan.repack[side] && self.may_repack_for_fmas(plan);
        if is_transposed { 0 } else { self.operand(plan, side).data().axis() }
    }

    /// Whether the FMAs of `plan` could repay a copy of their operands, which they would then load in whole vectors and
    /// without transposing. Where planes are legal, those repay it better.
    fn may_repack_for_fmas(&self, plan: &Plan) -> bool {
        let (gemm, [m, n, k]) = (self.gemm, self.gemm.size);
        let is_plain = gemm.operands.iter().all(|it| it.repack_reason().is_none() && it.codes().is_none());
        plan.atom == AtomKind::Fma
            && plan.loader == Loading::Async
            && gemm.compute == DType::F32
            && (is_plain && gemm.grouped_axis().is_none() && gemm.k_ends().is_none())
            && (m.min(n) >= 128 && k >= 16)
            && (k < PLANES_LEAST_K || gemm.batch_invariant)
            && self.target.has(Capability::DependentLaunch)
    }

    /// The kernel's operand, if any, that the threads of `plan` had best load in the narrow vectors that it allows: the
    /// much larger one of a batch, if only a tile or two read each of its rows. A repack would triple its traffic.
    pub(super) fn streams_narrowly(&self, plan: &Plan) -> Option<usize> {
        let size = self.sizes(plan)[1];
        let side = usize::from(size[1] > size[0]);
        let is_narrow = self.operand(plan, side).data().row_alignment() < 16;
        let is_batch = self.gemm.batch_count() > 1 && self.gemm.grouped_axis().is_none();
        let by_threads = plan.loader != Loading::Tma && plan.atom == AtomKind::Matrix(Family::Mma);
        (by_threads && is_batch && is_narrow && size[1 - side] <= (size[side] / 2).min(128)).then_some(side)
    }

    /// No repack, or one of each operand that the loader would read slowly or not at all.
    fn repacks(&self, plan: &Plan) -> Vec<[bool; 2]> {
        let plain = Plan { transpose: false, vector: Pair([1; 2]), ..*plan };
        let suits = |side: usize| {
            let (operand, requirements) = (self.operand(plan, side), self.requirements(plan)?);
            let (dtype, _) = staged_as(self.gemm, &plain, self.target, requirements, (side, operand)).ok()?;
            let data = operand.data();
            let is_wide =
                plan.loader == Loading::Tma || data.widest_whole_vector() * data.dtype.bytes() == 16;
            Some(is_wide && same_bits(dtype, data.dtype))
        };
        let least = [0, 1].map(|side| self.operand(plan, side).repack_reason().is_some());
        let gains = |side| self.operand(plan, side).codes().is_none() && suits(side) != Some(true);
        let needed = [0, 1].map(|side| match plan.atom {
            _ if least[side] => true,
            AtomKind::Fma => {
                self.may_repack_for_fmas(plan) && (gains(side) || self.operand(plan, side).data().axis() == 1)
            }
            // Widened multiplies are slow enough to hide the narrowest copies.
            AtomKind::Matrix(_) => gains(side) && !self.widens(plan),
        });
        let fastest = Plan { atom: AtomKind::Matrix(Family::Wgmma), loader: Loading::Tma, ..*plan };
        if plan.atom != AtomKind::Fma && self.is_outclassed(plan) && self.repacks(&fastest)[0] == needed {
            let smaller =
                self.streams_narrowly(plan).map(|side| [side == 1 || least[0], side == 0 || least[1]]);
            return smaller
                .filter(|it| needed == [true; 2] && *it != least)
                .into_iter()
                .chain([least])
                .collect();
        }
        // Beside the other operand's copy, one of A costs no launch, and frees the warps for ping-pong or a deferred store.
        let frees = needed[1] && self.transposes_a(&Plan { repack: needed, ..*plan });
        let mut all = Vec::from_iter([needed].into_iter().chain(frees.then_some([true; 2])).chain([least]));
        all.dedup();
        all
    }

    /// Whether lanes must read the kernel's A for the `wgmma` of `plan`, since that lies across K.
    pub(super) fn transposes_a(&self, plan: &Plan) -> bool {
        let is_across = !plan.repack[0] && self.operand(plan, 0).data().axis() == 0;
        is_wgmma(plan) && plan.loader == Loading::Tma && self.gemm.compute == DType::TF32 && is_across
    }

    /// `ldmatrix` and opaque fragments transpose a tile as they read it; other products read only one way fast.
    /// An async copy transposes only single elements, which costs a thin tile of FMAs more than reading along K does.
    fn transposes(&self, plan: &Plan) -> Vec<bool> {
        let has_ldmatrix = self.target.has(Capability::LoadMatrices);
        let is_free = |atom: &Atom| atom.is_opaque() || has_ldmatrix && atom.input.bytes() > 1;
        let any_along_k = (0..2).any(|side| self.loaded_axis(plan, side) == 1);
        match (plan.atom, plan.loader) {
            (AtomKind::Fma, Loading::Async) if any_along_k && self.gemm.compute.bytes() >= 4 => {
                vec![true, false]
            }
            _ => vec![plan.loader != Loading::Tma && !self.family_atoms(plan).any(is_free)],
        }
    }

    /// Where writing is most of the work and rows take no whole vectors, lanes had better own neighbouring columns.
    fn thread_maps(&self, plan: &Plan) -> Vec<ThreadMap> {
        let (output, lanes) = (&self.gemm.output, u64::from(self.target.hardware.warp_size));
        let helps =
            self.writes_misaligned_rows(plan) && output.row_alignment() < 16 && 2 * output.size[1] > lanes;
        MAPS[..1 + usize::from(helps && !self.custom)].into()
    }

    /// Whether the FMAs of `plan` spend much of their time on writing rows that start within a sector. That is fast only
    /// if a warp stores long pieces of them, for which threads need registers to spare.
    pub(super) fn writes_misaligned_rows(&self, plan: &Plan) -> bool {
        let (output, has_room) = (&self.gemm.output, self.target.hardware.spill_free_registers.is_none());
        let is_misaligned = output.axis() == 1 && !plan.swap && output.row_alignment() < 32;
        plan.atom == AtomKind::Fma && is_misaligned && self.writing_counts() && has_room
    }

    /// Whether K is so short that FMAs should take care over their stores. In a single wave nothing hides those, which
    /// on Hopper was seen to matter well past the K at which they take most of the time.
    fn writing_counts(&self) -> bool {
        self.gemm.is_shallow() || self.is_pruned() && self.gemm.size[2] <= 384
    }

    fn pingpongs(&self, plan: &Plan) -> Vec<bool> {
        let [m, n, _] = self.gemm.size;
        let many_tiles =
            self.gemm.batch_count().saturating_mul(m.div_ceil(64) * n.div_ceil(64)) > self.gemm.sms.into();
        if is_wgmma(plan) && many_tiles && !self.alternates(plan) && plan.serial == 1 {
            EITHER.into()
        } else {
            vec![false]
        }
    }

    fn stagings(&self, plan: &Plan) -> Vec<Staging> {
        let widest = if self.is_along_k() { 4 } else { 2 };
        let by_matrices =
            self.target.has(Capability::LoadMatrices) && self.staged_type(plan).bytes() <= widest;
        let in_vectors = plan.transpose && tilings::vector_unit(self, plan).is_some();
        match plan.atom {
            _ if plan.loader == Loading::Tma || is_wgmma(plan) => vec![Staging::Swizzled],
            AtomKind::Matrix(_) if by_matrices || in_vectors => vec![Staging::Swizzled, Staging::Padded],
            _ => vec![Staging::Padded],
        }
    }

    /// The widest vectors that are legal, and that leave no thread without one.
    fn vectors(&self, plan: &Plan) -> Pair {
        let Some(requirements) = self.requirements(plan).filter(|_| plan.loader != Loading::Tma) else {
            return Pair([1; 2]);
        };
        let threads = plan.consumer_warps().saturating_mul(self.target.hardware.warp_size);
        Pair([0, 1].map(|side| {
            let (operand, extent) = (self.operand(plan, side).data(), [plan.tile[side], plan.tile[2]]);
            let (bytes, axis, widest) = match plan.repack[side] {
                true => (requirements.dtype.bytes(), None, 16 / requirements.dtype.bytes()),
                false => (operand.dtype.bytes(), Some(operand.axis()), operand.widest_whole_vector()),
            };
            let transposes = plan.transpose
                && plan.loader == Loading::Async
                && axis.is_some_and(|axis| axis != requirements.axis);
            let row = axis.map_or(gcd(extent[0], extent[1]), |axis| extent[axis]);
            let each = (extent[0] * extent[1] / threads).max(4 / bytes).max(1).next_power_of_two();
            let widest = if transposes { 1 } else { gcd(gcd(widest, row), each) };
            let widest = widest.min(self.widest_copy(plan, self.operand(plan, side)));
            if self.operand(plan, side).codes().is_some() { 16 } else { widest }
        }))
    }

    /// The tiles of `plan` over the whole batch, with the fewest rows and with the most.
    pub(super) fn tiles(&self, plan: &Plan) -> [u64; 2] {
        self.sizes(plan).map(|size| {
            let along = |axis: usize| size[axis].div_ceil(plan.tile[axis].into());
            self.gemm.batch_count().saturating_mul(along(0) * along(1))
        })
    }

    /// A persistent block hides each tile's start and end, and another has more room for stages.
    fn persistence(&self, plan: &Plan) -> Vec<bool> {
        let sms = u64::from(self.gemm.sms);
        let [fewest, most] = self.tiles(plan).map(|tiles| tiles.saturating_mul(plan.split.into()));
        let is_limited = self.gemm.sms < self.target.hardware.sm_count;
        match () {
            () if plan.pingpong || self.fixed.streamk == Some(true) => vec![true],
            () if plan.cluster_split() > 1 => vec![false],
            // A block for each tile that groups could have is worth its start only where there are few.
            () if self.gemm.grouped_axis().is_some() => {
                [true, false][..1 + usize::from(self.has_few_rows())].into()
            }
            () if self.has_tiny_matrices(plan) => vec![true],
            () if !is_limited && plan.loader != Loading::Tma => vec![false],
            // Only blocks that take one tile each are weighed with a split.
            () if self.needs_panels(plan) || self.invariant_split() > plan.serial => EITHER.into(),
            () if fewest > sms => vec![true],
            // A kernel set also serves more rows than its product's.
            () if most > sms || self.fewest_rows < self.gemm.rows() => EITHER.into(),
            // With a long K, stream-K may fill a wave that is too large to split.
            () if is_wgmma(plan) && 2 * most > sms && self.gemm.size[2] >= 2048 => EITHER.into(),
            () => vec![false],
        }
    }

    /// Whether the FMAs of `plan` are for so many tiny matrices that starting a block for each would take longest. An SM
    /// is then best filled with persistent blocks of one warp. That has been timed only on a card with dependent launch.
    pub(super) fn has_tiny_matrices(&self, plan: &Plan) -> bool {
        let (gemm, [m, n, _]) = (self.gemm, self.gemm.size);
        let are_many = gemm.batch_count() > 32 * u64::from(gemm.sms) && gemm.grouped_axis().is_none();
        let by_threads = plan.atom == AtomKind::Fma && plan.loader != Loading::Tma;
        by_threads && are_many && m.max(n) <= 16 && self.target.has(Capability::DependentLaunch)
    }

    /// Whether the groups may have no more than a few rows each.
    fn has_few_rows(&self) -> bool {
        self.fewest_rows <= 4 * self.gemm.batch_count() && self.target.has(Capability::Clusters)
    }

    fn stores(&self, plan: &Plan) -> Vec<Store> {
        let output = &self.gemm.output;
        let is_aligned = output.widest_vector() * output.dtype.bytes() == 16;
        let is_small = plan.tile[0] * plan.tile[1] <= 64 * 32 || plan.swap && output.widest_vector() == 1;
        let (is_boxed, is_plain) = (plan.loader == Loading::Tma, self.gemm.places_output());
        // The workspace is aligned.
        let is_whole =
            plan.has_workspace() || is_aligned && output.widest_whole_vector() == output.widest_vector();
        let takes_boxes = is_boxed && is_plain && is_whole;
        let shifts = matches!(plan.atom, AtomKind::Matrix(Family::Wgmma | Family::Mma))
            && output.is_contiguous()
            && (output.axis() == 1) != plan.swap;
        // Where rows straddle sectors and writing is most of the work, whole rows are written faster than boxes.
        let is_slow = output.row_alignment() < 32 && self.gemm.is_shallow() && self.gemm.size[1] >= 512;
        match plan.atom {
            // Lanes gather the rows of an address map by shuffles, and reductions alone store nothing.
            AtomKind::Matrix(Family::Wgmma | Family::Mma) if !is_plain && !plan.has_workspace() => {
                vec![Store::Direct]
            }
            // Pairs of accumulators would fill the sectors of misaligned rows only in part.
            _ if self.widens(plan) && !is_boxed => vec![Store::Staged],
            AtomKind::Fma if is_aligned || plan.threads == ThreadMap::Strided => vec![Store::Direct],
            // Staging repays its passes only where writing counts, and every warp has outputs.
            AtomKind::Fma if self.is_pruned() && (!self.writing_counts() || plan.warps[2] > 1) => {
                vec![Store::Direct]
            }
            AtomKind::Fma => vec![Store::Direct, Store::Staged],
            AtomKind::Matrix(Family::Wgmma | Family::Mma) if is_small && !is_boxed => vec![Store::Direct],
            _ if takes_boxes && shifts && is_slow => vec![Store::Tma, Store::Shifted],
            _ if takes_boxes => vec![Store::Tma],
            _ if shifts && is_plain && !is_aligned && !self.is_last_resort() => vec![Store::Shifted],
            _ => vec![Store::Staged],
        }
    }

    /// Whether `plan` has one consumer, whose MMAs can run during its own epilogue.
    fn overlaps_itself(&self, plan: &Plan) -> bool {
        is_wgmma(plan) && !plan.pingpong && !self.alternates(plan) && plan.serial == 1
    }

    fn deferrals(&self, plan: &Plan) -> Vec<bool> {
        let overlaps = self.overlaps_itself(plan) || self.stores_while_decoding(plan);
        let hides = plan.persistent && overlaps && plan.split == 1;
        if hides && self.gemm.output.dtype.bytes() <= 4 { vec![true, false] } else { vec![false] }
    }

    /// Whether TMA should bring the epilogue's inputs.
    fn fetches(&self, plan: &Plan) -> Vec<bool> {
        let any = self.gemm.epilogue.inputs.iter().any(|operand| can_come_ahead(operand, self.target));
        let helps = any && plan.loader == Loading::Tma && plan.split == 1;
        if helps { vec![true, false] } else { vec![false] }
    }

    /// Reusing the stages costs a barrier and frees memory for more of them.
    fn aliasing(&self, plan: &Plan) -> Vec<bool> {
        let is_small = plan.tile[0] * plan.tile[1] <= 64 * 64 && plan.is_warp_specialized();
        // That barrier would undo a lead, which is worth more than a fifth stage.
        let has_room = 4 * self.stage_bytes(plan) + (8 << 10) <= shared_limit(self.target, 1);
        let leads = has_room && self.may_stagger(plan) && plan.cluster_split() == 1;
        let is_apart = is_small || plan.ahead || plan.persistent && plan.is_warp_specialized();
        // A promoted tile that has the SM to itself measured up to a tenth slower with the further stage.
        let is_promoted = is_wgmma(plan) && self.promotes(plan) && !plan.planes && !self.gemm.has_codes();
        let keeps = leads || is_promoted && has_room && plan.cluster_split() == 1;
        if is_apart { vec![false] } else { vec![!keeps, keeps] }
    }

    fn may_stagger(&self, plan: &Plan) -> bool {
        let is_large = plan.warps[0] > 4 && plan.warps[2] == 1 && plan.tile[0] * plan.tile[1] >= 128 * 128;
        is_large && plan.loader == Loading::Tma && self.overlaps_itself(plan)
    }

    /// The first warpgroup's lead. With `ahead`, the waiting warps would keep the epilogue's inputs out of the ring.
    fn lead(&self, plan: &Plan) -> u8 {
        if self.may_stagger(plan) && !plan.alias && !plan.ahead { (plan.stages - 1).min(3) as u8 } else { 0 }
    }

    fn stage_bytes(&self, plan: &Plan) -> u32 {
        (plan.tile[0] + plan.tile[1]) * plan.tile[2] * self.staged_type(plan).bytes()
    }

    fn prefetched_steps(&self, plan: &Plan) -> u8 {
        let steps = (PREFETCH_BYTES / self.stage_bytes(plan)).clamp(2, 12) as u8;
        let overlaps = self.target.has(Capability::DependentLaunch) && self.gemm.grouped_axis().is_none();
        // Threads spend registers on a prefetch, and fresh copies of both operands are in L2 without one.
        let by_threads = overlaps && !plan.is_warp_specialized() && plan.repack != [true; 2];
        if plan.loader == Loading::Tma || by_threads { steps } else { 0 }
    }

    /// The numbers of stages to try, from the most that can help downwards.
    fn stages(&self, plan: &Plan) -> Vec<u32> {
        let row = plan.tile[2] * self.staged_type(plan).bytes();
        let first =
            if self.decodes_fragments(plan) { self.gemm.stored_extent(plan.tile, 1)[1].max(1) } else { row };
        let bytes = plan.tile[0] * first + plan.tile[1] * row;
        let steps = self.gemm.size[2].div_ceil(plan.tile[2].into()).clamp(1, 16) as u32;
        let (least, useful) = match plan.loader {
            _ if plan.schedule == Schedule::Rotated => (1, 1),
            // Overwriting one stage is as fast as having two, so it is worth a barrier where that allows a larger tile.
            Loading::Sync if self.is_short_of_shared() && plan.schedule == Schedule::Prefetch => (1, 1),
            // Nothing is loaded into a stage that is being decoded, which takes a very deep one long.
            Loading::Tma if self.decodes_fragments(plan) && plan.tile[2] > 512 => (3, 16),
            Loading::Tma => (2, 16),
            // A ring fills all of its stages but one at the start, if only with zeros.
            Loading::Async if steps == 1 && !plan.is_warp_specialized() => (1, 1),
            Loading::Async => (2, (steps + 1).min(4)),
            // A format with long runs of codes needs a deep stage, of which a small SM may hold only one.
            Loading::Sync => (2 - u32::from(self.is_last_resort()), 2),
        };
        // Loads for many tiles at once would keep the first stores waiting.
        let useful = if plan.persistent { useful.min(2 * steps + 1).max(least) } else { useful };
        let most = (shared_limit(self.target, plan.blocks) / bytes).clamp(least, useful);
        // Small stages of codes may have to make room for a reduction's buffer.
        let fewer = if self.decodes_fragments(plan) { most } else { 3 };
        // A shared operand stays in a ring of whole tiles, whose first round should be a small part of a block's work.
        let may_stay =
            Stationary::side(self.gemm, plan).is_some() && self.gemm.size[2] <= 16 * u64::from(plan.tile[2]);
        let turns = self.tiles(plan)[1] / u64::from(self.gemm.sms * plan.blocks);
        let longest = (turns.min(64) as u32 / 4 * steps).max(3_u32.next_multiple_of(steps)).min(most);
        let keeping = (3..=longest).rev().filter(|stages| may_stay && stages.is_multiple_of(steps));
        keeping.chain((least.max(most.saturating_sub(fewer))..=most).rev()).collect()
    }
}
