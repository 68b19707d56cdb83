//! The tiles, warp grids and atom shapes worth trying.

use warploom_core::DType;
use warploom_kernel::{Atom, Family};

use super::constants::Constants;
use super::search::Search;
use crate::math::gcd;
use crate::mma::{atom_input, vector_depth};
use crate::plan::{AtomKind, Loading, Plan, ThreadMap};
use crate::problem::Gemm;

const POWERS: [u32; 6] = [256, 128, 64, 32, 16, 8];
/// The extent of a tile of FMAs along a side that is no longer, such as that of a vector.
pub(super) const THINNEST: u32 = 4;
const SNUG: [u32; 3] = [96, 48, 24];

pub(super) fn is_wgmma(plan: &Plan) -> bool {
    plan.atom == AtomKind::Matrix(Family::Wgmma)
}

/// Whether `plan` multiplies `gemm` in f64 on the matrix unit, from stages that TMA fills.
pub(super) fn is_f64_by_tma(gemm: &Gemm, plan: &Plan) -> bool {
    gemm.compute == DType::F64 && plan.atom != AtomKind::Fma && plan.loader == Loading::Tma
}

/// If lanes read the atom's operands by themselves: its M and N, and the K that they read in whole vectors. Small atoms
/// then cost no more reads than large ones, so unless a shape is fixed it is the target's first.
pub(super) fn vector_unit(search: &Search<'_>, plan: &Plan) -> Option<[u32; 3]> {
    let atom =
        search.family_atoms(plan).find(|atom| search.fixed.shape.is_none_or(|shape| shape == atom.shape))?;
    Some([atom.shape[0], atom.shape[1], vector_depth(atom, search.target)?])
}

/// Whether the FMAs of `plan` may have so little along `axis` that the loads of a wider tile's zeros would count.
fn is_thin(search: &Search<'_>, plan: &Plan, axis: usize) -> bool {
    let is_deep = plan.atom == AtomKind::Fma && plan.loader == Loading::Async && !search.gemm.is_shallow();
    is_deep && search.is_pruned() && search.sizes(plan)[0][axis] <= THINNEST.into()
}

/// The smallest M, N and K that a tile is made of.
fn unit(search: &Search<'_>, plan: &Plan) -> [u32; 3] {
    let lanes = search.target.hardware.warp_size;
    let tall = search.fixed.lanes.unwrap_or(1 << (lanes.ilog2() / 2));
    let least = |axis: usize| search.family_atoms(plan).map(|atom| atom.shape[axis]).min();
    let of_threads =
        [tall, if plan.threads == ThreadMap::Strided { lanes } else { (lanes / tall).max(1) }, 4];
    let along =
        |axis: usize| search.fixed.shape.map(|shape| shape[axis]).or(least(axis)).unwrap_or(of_threads[axis]);
    let [m, n, k] = vector_unit(search, plan).unwrap_or_else(|| [0, 1, 2].map(along));
    let n = if is_thin(search, plan, 1) { THINNEST } else { n };
    let branches = |side| search.operand(plan, side).branches();
    [m * branches(0), n * branches(1), k.max(search.gemm.code_run())]
}

pub(super) fn tiles(search: &Search<'_>, plan: &Plan) -> (Vec<[u32; 3]>, Vec<[u32; 3]>) {
    let (unit, bytes) = (unit(search, plan), search.staged_type(plan).bytes());
    let [fewest, size] = search.sizes(plan);
    let (rows, columns): (&[u32], &[u32]) = match plan.atom {
        AtomKind::Fma if plan.threads == ThreadMap::Single => (&[16, 8], &[16, 32, 8]),
        _ if is_wgmma(plan) && plan.pingpong => (&[128, 64], &[256, 208, 192, 128, 64, 32]),
        _ if is_wgmma(plan) => {
            (&[256, 192, 128, 64], &[256, 224, 208, 192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32, 16, 8])
        }
        // f64 is slow enough for padding to count, and its atom is narrow.
        _ if is_f64_by_tma(search.gemm, plan) => (&POWERS, &[256, 128, 96, 80, 64, 48, 32, 16, 8]),
        _ => (&POWERS, &POWERS),
    };
    let cells = search.gemm.batch_count().saturating_mul(fewest[0] * fewest[1]);

    let is_crowded = cells > 128 * 256 * u64::from(search.gemm.sms) && !search.is_last_resort();
    // Narrow tiles put idle SMs to work. Only a model that was fitted to the card can tell whether that pays.
    let is_sparse = cells <= 32 * 32 * u64::from(search.gemm.sms) && Constants::column(search.target) > 0;
    // FMAs on a short K need many blocks on an SM, so that some multiply while others store.
    let is_brief = plan.atom == AtomKind::Fma && search.gemm.is_shallow();
    let is_pruned = search.is_pruned();
    let most_cells = match () {
        // A thread has too few registers for more accumulators.
        () if is_wgmma(plan) => 256 * 208,
        () if is_pruned && is_f64_by_tma(search.gemm, plan) => 128 * 80,
        () if search.is_outclassed(plan) => 64 * 256,
        () if is_brief && is_pruned => 128 * 128,
        () => u32::MAX,
    };
    let stays_small = plan.threads == ThreadMap::Single || is_brief || plan.planes && !is_wgmma(plan);
    let has_room = !stays_small && search.target.hardware.spill_free_registers.is_none();
    // No tile is wider than the narrowest that covers the problem, or needlessly narrow.
    let worth = |sizes: &[u32], axis: usize| {
        // Rows across K must fill a swizzle's 32 bytes, and are slow to load if they fill no more.
        let is_across = plan.loader == Loading::Tma && search.operand(plan, axis).data().axis() == 0;
        let fills_rows = |extent: u32| extent == 16 || extent.is_multiple_of(32.min(128 / bytes));
        let suits = |&extent: &u32| extent >= unit[axis] && (!is_across || fills_rows(extent));
        // FMAs are slow enough for padding to count, so a short side gets a tile that fits it better.
        let is_snug = |&extent: &u32| {
            // A kernel set is offered one for only some of its rows where that was timed, and found to pay: on a long K.
            let [least, most] =
                if is_brief || !is_pruned { [fewest[axis], size[axis]] } else { [size[axis], fewest[axis]] };
            let fits = least > u64::from(extent / 3 * 2) && most <= extent.into();
            plan.atom == AtomKind::Fma
                && plan.threads == ThreadMap::Interleaved
                && plan.loader != Loading::Tma
                && fits
        };
        let thinnest = is_thin(search, plan, axis).then_some(THINNEST);
        let sizes: Vec<_> = sizes
            .iter()
            .copied()
            .chain(SNUG.into_iter().filter(is_snug))
            .chain(thinnest)
            .filter(suits)
            .collect();
        let cover = |size: u64| sizes.iter().copied().filter(|&it| size <= it.into()).min().unwrap_or(256);
        let least = cover(fewest[axis]).min(match () {
            // A thread has too few registers for the narrow loads of a larger tile.
            () if is_crowded && search.streams_narrowly(plan).is_some() => 64,
            () if is_crowded && has_room => 128 >> u32::from(plan.planes || is_f64_by_tma(search.gemm, plan)),
            () if is_sparse && size[axis] <= 256 => 8,
            () => 32,
        });
        let cover = cover(size[axis]);
        let cover = if SNUG.contains(&cover) && plan.atom == AtomKind::Fma { cover / 3 * 4 } else { cover };
        let cover = if cover == THINNEST { 2 * THINNEST } else { cover };
        let within: Vec<_> =
            sizes.iter().copied().filter(|extent| (least..=cover).contains(extent)).collect();
        if within.is_empty() { sizes } else { within }
    };
    // A loader transposes without bank conflicts only into rows that span all banks.
    let is_transposed = plan.transpose && !search.is_along_k() && vector_unit(search, plan).is_some();
    let shortest = if is_transposed { (128 / bytes).max(unit[2]) } else { unit[2] };
    let lies_as_stored = !plan.transpose && search.fixed.transpose.is_none();
    let least_depth = if is_brief && plan.loader != Loading::Tma { 16 } else { 32 } / bytes;
    let mut usual = Vec::new();
    for m in worth(rows, 0) {
        for n in worth(columns, 1).into_iter().filter(|&n| m * n <= most_cells) {
            // In bytes: a row of 128 suits the widest swizzle, and thin tiles need more to be worth a barrier.
            let depths: &[u32] = match plan.atom {
                _ if is_wgmma(plan) && m + n <= 192 && size[2] >= 256 => &[128, 256],
                // Two inner steps of f64 leave too little time between a stage's barriers.
                _ if is_f64_by_tma(search.gemm, plan) && (size[2] >= 256 || size[2].is_multiple_of(32)) => {
                    &[256]
                }
                _ if plan.loader == Loading::Tma => &[128],
                // Large tiles of FMAs run at full speed only on transposed stages.
                AtomKind::Fma if lies_as_stored && m * n > 128 * 64 => &[],
                AtomKind::Fma if lies_as_stored && is_pruned && is_brief && m * n > 64 * 32 => &[],
                AtomKind::Fma
                    if plan.loader == Loading::Sync && is_pruned && !is_brief && m * n < 64 * 64 =>
                {
                    &[]
                }
                AtomKind::Fma if lies_as_stored && m + n <= 96 => &[64, 128, 256],
                AtomKind::Fma if is_pruned && is_brief && m * n > 32 * 32 => &[32, 64],
                AtomKind::Fma if m * n >= 128 * 128 => &[32, 64],
                AtomKind::Fma if is_brief => &[32, 64, 128],
                AtomKind::Fma => &[64, 128],
                AtomKind::Matrix(_) if m + n <= 96 || m * n == 128 * 64 && search.rotates(plan) => {
                    &[64, 128, 256]
                }
                AtomKind::Matrix(_) => &[64, 128],
            };
            let needed = size[2].next_power_of_two().clamp(least_depth.into(), 1024) as u32;
            usual.extend(depths.iter().map(|depth| [m, n, (depth / bytes).min(needed).max(shortest)]));
        }
    }
    usual.dedup();
    if search.promotes(plan) || search.decodes_fragments(plan) {
        usual = search.quantized_tiles(plan, usual);
    }
    // A format's long runs of codes deepen every tile. Trying unusual options on those that cannot fit would use up the
    // search's patience before it came to one that can.
    let fits = |[m, n, k]: &[u32; 3]| (m + n) * k * bytes <= search.target.hardware.shared_per_block;
    if search.gemm.has_codes() && !search.decodes_fragments(plan) && usual.iter().any(fits) {
        usual.retain(fits);
    }
    // Tiles that are built up from the fixed choices, for when those divide none of the usual ones.
    let warps = search.fixed.warps.unwrap_or([if is_wgmma(plan) { 4 } else { 2 }, 2, 1]);
    let groups = if is_wgmma(plan) { warps[0].div_ceil(4) } else { warps[0] };
    let depth = search.fixed.kstep.unwrap_or(unit[2]) * warps[2];
    let invariant = search.invariant_depth(plan);
    let built = [4, 2, 1].into_iter().flat_map(|times| {
        [8, 4, 2, 1].map(|steps| {
            [groups * unit[0] * times, warps[1] * unit[1] * times, invariant.unwrap_or(depth * steps)]
        })
    });
    (usual, built.filter(|tile| tile.iter().all(|&extent| extent <= 1024)).collect())
}

pub(super) fn warp_grids(search: &Search<'_>, plan: &Plan) -> (Vec<[u32; 3]>, Vec<[u32; 3]>) {
    let ([m, n, k], unit, lanes) = (plan.tile, unit(search, plan), search.target.hardware.warp_size);
    let counts = [1, 2, 4, 8, 16, 32, 64];
    let grids = counts.into_iter().flat_map(|tall| counts.map(|wide| [tall, wide, 1]));
    let mut all: Vec<_> = grids
        .filter(|[tall, wide, _]| tall * wide * lanes <= 1024 && m % tall == 0 && n % wide == 0)
        .collect();
    if search.decodes_fragments(plan) {
        return (search.decoding_warps(plan), all);
    }
    if is_wgmma(plan) {
        let groups = if m == 256 { 2 } else { (m / 64).max(1) };
        return (vec![[if plan.pingpong { 4 } else { 4 * groups }, 1, 1]], all);
    }
    // For each number of accumulators a thread, the grid with the squarest warps, which read the least.
    // With strided threads a whole warp reads each row's vector at once, and each lane a column by itself.
    let side_by_side = if plan.threads == ThreadMap::Strided { (lanes / 2).max(1) } else { 1 };
    // The pieces of a misaligned row had best be stored at the same time, so each warp should stage only one.
    let stages_pieces = search.writes_misaligned_rows(plan) && plan.threads == ThreadMap::Interleaved;
    all.sort_by_key(|[tall, wide, _]| {
        (stages_pieces && n / wide != n.min(32), m / tall + n / wide / side_by_side)
    });
    let words = atom_input(plan.atom, search.gemm.compute).sum_type().bytes() / 4;
    let with = |warps: u32| {
        all.iter().copied().find(|&[tall, wide, _]| {
            tall * wide == warps && (m / tall) % unit[0] == 0 && (n / wide) % unit[1] == 0
        })
    };
    if plan.threads == ThreadMap::Single {
        return (with(m * n / lanes).into_iter().collect(), all);
    }
    // On a short K, many warps must hide each other's first loads and stores, and a large tile repays no slices.
    let is_brief = plan.atom == AtomKind::Fma && search.gemm.is_shallow() && search.is_pruned();
    let most = if is_brief { 64 } else { 128 };
    // A large tile of f64 needs a warp for each scheduler, since its last blocks may have their SMs to themselves.
    let needs_warps = m * n > 32 * 32 && is_f64_by_tma(search.gemm, plan) && search.is_pruned();
    let may_slice = m * n <= 32 * 32 || !(is_brief || needs_warps);
    let mut usual = Vec::new();
    for threads in [256, 128, 64, 32].into_iter().filter(|&threads| threads >= lanes) {
        let (grid, accumulators) = (with(threads / lanes), m * n * words / threads);
        // A warp must have two atoms of f64.
        let has_pairs = words == 2 && plan.atom == AtomKind::Matrix(Family::Mma) && threads > 64;
        let least = if threads <= 64 || m.min(n) <= 16 && !has_pairs { 1 } else { 16 };
        let Some([tall, wide, _]) = grid.filter(|_| (least..=most).contains(&accumulators)) else { continue };
        if threads >= 128 || usual.is_empty() && !needs_warps || search.has_tiny_matrices(plan) {
            usual.push([tall, wide, 1]);
        }
        // Sliced-K groups give a small tile enough warps without shrinking each one's share.
        let slices = (256 / threads).min(k / (2 * unit[2]));
        if slices > 1
            && may_slice
            && !search.custom
            && search.tiles(plan)[0] <= 2 * u64::from(search.gemm.sms)
        {
            usual.push([tall, wide, slices]);
        }
    }
    (usual, all)
}

/// The best atom that divides a warp's share: the target's first if lanes read it in vectors, else the largest.
pub(super) fn shapes(search: &Search<'_>, plan: &Plan) -> Vec<[u32; 3]> {
    let lanes = search.target.hardware.warp_size;
    let mut atoms: Vec<_> = search.family_atoms(plan).collect();
    if search.gemm.batch_invariant {
        let first = atoms.first().map(|atom| (atom.shape[0], atom.shape[2]));
        atoms.retain(|atom| Some((atom.shape[0], atom.shape[2])) == first);
    }
    if search.promotes(plan) {
        // An MMA's own accumulators take registers beside the promoted ones.
        atoms.retain(|atom| atom.shape[1] <= 128);
    }
    let divides = |atom: &&Atom| {
        let span = |axis: usize| plan.tile[axis] * [atom.threads / lanes, 1, 1][axis] / plan.warps[axis];
        (0..3).all(|axis| span(axis).is_multiple_of(atom.shape[axis]))
    };
    let first = vector_unit(search, plan).and(atoms.iter().copied().find(divides));
    let merit = |atom: &&Atom| (divides(atom), atom.rate, atom.shape[0] * atom.shape[1], atom.shape[2]);
    let [m, n, k] = first.or(atoms.into_iter().max_by_key(merit)).map_or([1; 3], |atom| atom.shape);
    // Three warpgroups start with too few registers for one instruction with that many accumulators.
    let may_halve = is_wgmma(plan) && plan.warps[0] == 12 && n > 192;
    [[m, n, k]].into_iter().chain(may_halve.then_some([m, n / 2, k])).collect()
}

/// The lanes along M that give each thread the squarest tile, the taller of two such. A small gated tile may have
/// to be wider, so with few registers the other counts follow. Strided threads take the fewest.
pub(super) fn lanes(search: &Search<'_>, plan: &Plan) -> Vec<u32> {
    let (all, [m, n]) =
        (search.target.hardware.warp_size, [0, 1].map(|axis| plan.tile[axis] / plan.warps[axis]));
    let divides = |&lanes: &u32| plan.atom == AtomKind::Fma && m % lanes == 0 && n % (all / lanes) == 0;
    let mut counts: Vec<_> = (0..=all.ilog2()).map(|bits| 1 << bits).filter(divides).collect();
    if plan.threads != ThreadMap::Strided {
        let least_across = if search.writes_misaligned_rows(plan) { 8 } else { 0 };
        counts.sort_by_key(|lanes| (all / lanes < least_across, m / lanes + n / (all / lanes)));
    }
    counts.resize(search.target.hardware.spill_free_registers.map_or(1, |_| counts.len().max(1)), 1);
    counts
}

/// One atom, or enough of K to read a stage along K in whole vectors.
pub(super) fn kstep(search: &Search<'_>, plan: &Plan) -> u32 {
    let (bytes, compute) = (search.staged_type(plan).bytes(), search.gemm.compute);
    let slice = plan.tile[2] / plan.warps[2];
    match plan.atom {
        _ if search.decodes_fragments(plan) => search.decoding_kstep(plan),
        // Two fragments in a stage let the multiplies run on into the next.
        _ if search.transposes_a(plan) => {
            (slice * plan.tile[0] / (32 * plan.warps[0])).clamp(plan.shape[2], slice.max(plan.shape[2]))
        }
        AtomKind::Matrix(_) => {
            let atom = search.family_atoms(plan).find(|atom| atom.shape == plan.shape);
            let depth = atom.and_then(|atom| vector_depth(atom, search.target)).unwrap_or(1);
            gcd(slice, depth).max(plan.shape[2])
        }
        AtomKind::Fma if bytes == 1 && compute.bytes() == 1 && !compute.is_float() => gcd(slice, 8).max(4),
        AtomKind::Fma if plan.transpose => 1,
        AtomKind::Fma => {
            let lanes = [plan.lanes, (search.target.hardware.warp_size / plan.lanes).max(1)];
            let rows: u32 = (0..2).map(|axis| plan.tile[axis] / plan.warps[axis] / lanes[axis]).sum();
            // Each of a thread's rows holds two vectors at once.
            let vector = if plan.loader == Loading::Async && rows <= 12 { 16 } else { 8 };
            gcd(slice, (vector / bytes).max(1))
        }
    }
}

/// The blocks on an SM: as many as the accumulators leave registers for, while there are tiles for them.
pub(super) fn blocks(search: &Search<'_>, plan: &Plan) -> Vec<u32> {
    let hardware = &search.target.hardware;
    let warps = plan.consumer_warps() * plan.consumers() + u32::from(plan.is_warp_specialized());
    let (threads, cells) = (warps.saturating_mul(hardware.warp_size), plan.tile[0] * plan.tile[1]);
    let words = atom_input(plan.atom, search.gemm.compute).sum_type().bytes() / 4;
    let accumulators = cells * plan.warps[2].min(16) * plan.consumers() * words;
    let registers = accumulators.saturating_add(threads.saturating_mul(if is_wgmma(plan) { 48 } else { 64 }));
    // Threads that load need many blocks to hide their waits, and get them by splitting K if there are few tiles.
    let tiles = search.tiles(plan)[1].saturating_mul(plan.split.into()).div_ceil(search.gemm.sms.into());
    let work = match plan.loader {
        Loading::Tma if is_wgmma(plan) && !search.alternates(plan) && cells > 64 * 32 => 1,
        Loading::Tma => tiles,
        _ => tiles.max(4),
    };
    let useful = if search.has_tiny_matrices(plan) { hardware.threads_per_sm / 64 } else { 8 };
    let most = (hardware.registers_per_sm / registers).min(work.min(useful.into()) as u32).max(1);
    let mut counts = vec![1, most.min(2), most.div_ceil(2).max(most.min(2)), most];
    counts.dedup();
    counts
}
