//! When f32 is [widened](crate::mma::MmaSpec::widens) for the f64 atom, and the few tilings that are weighed then.
//!
//! On Hopper that atom is as fast as f32's FMAs at their peak, and comes close to it on tiles of any size and layout,
//! where FMAs spend half of their time on reading shared memory. So it takes nearly all products too small for planes.

use warploom_core::DType;
use warploom_kernel::Family;

use super::constants::Constants;
use super::costs::Costs;
use super::search::Search;
use crate::plan::{AtomKind, Loading, PartialPlan, Plan};
use crate::problem::{Format, Operand};

const MMA: AtomKind = AtomKind::Matrix(Family::Mma);

/// The longest K on which shallow stages spare enough padding to repay their barriers.
const SHORT_K: u64 = 256;
/// The most rows or columns for which a tile is made to fit, in steps of an atom's N.
const THIN: u32 = 40;

/// A tile, its warps, and the blocks on an SM.
type Tiling = ([u32; 3], [u32; 3], u32);

/// Of some 60 tilings that were timed on an H100, these together come within 1% of the best on average.
const TILINGS: [Tiling; 14] = [
    ([64, 64, 16], [2, 2, 1], 3),
    ([64, 64, 8], [2, 2, 1], 4),
    ([64, 64, 32], [2, 2, 2], 1),
    ([64, 32, 16], [4, 1, 1], 4),
    ([48, 64, 16], [1, 4, 1], 4),
    ([32, 128, 16], [1, 4, 1], 3),
    ([32, 128, 8], [1, 4, 1], 4),
    ([32, 64, 16], [2, 2, 1], 5),
    ([32, 64, 8], [2, 2, 1], 6),
    ([32, 32, 16], [2, 2, 1], 6),
    ([16, 128, 16], [1, 4, 1], 4),
    ([16, 32, 16], [1, 2, 1], 8),
    ([16, 32, 64], [1, 2, 4], 2),
    ([16, 16, 64], [1, 1, 4], 4),
];

/// The tilings of FMAs that beat those, on outputs too small to give each SM a tile of two atoms.
const FMA_TILINGS: [Tiling; 4] = [
    ([16, 32, 8], [4, 1, 1], 4),
    ([8, 8, 64], [1, 1, 8], 3),
    ([4, 32, 64], [1, 1, 8], 3),
    ([32, 4, 64], [1, 1, 8], 3),
];

/// The tilings with `columns` columns for a K of `k`. Memory bounds them, and deep stages keep the most loads in flight.
/// The largest have an SM to themselves, since the stages of a second block would leave those loads too little of L1.
fn thin_tilings(columns: u32, k: u64) -> impl Iterator<Item = Tiling> {
    let all = [
        (true, ([128, columns, 32], [4, 1, 2], 1)),
        (true, ([64, columns, 64], [2, 1, 4], 1)),
        (columns == 8, ([256, 8, 16], [8, 1, 1], 1)),
        (columns == 8, ([32, 8, 64], [1, 1, 4], 3)),
        (columns == 8 && k <= SHORT_K, ([64, 8, 16], [2, 1, 1], 8)),
        (columns == 16 && k <= SHORT_K, ([64, 16, 16], [4, 1, 1], 6)),
    ];
    all.into_iter().filter_map(|(suits, tiling)| suits.then_some(tiling))
}

impl Search<'_> {
    /// Whether `plan` widens f32.
    pub(super) fn widens(&self, plan: &Plan) -> bool {
        plan.atom == MMA && self.gemm.compute == DType::F32
    }

    /// Whether f32 may be widened unasked. That has been timed only on stored f32, on the card that the model was fitted to.
    /// A batch-invariant product cannot slice K among warps, and its few rows then take half as long again as on FMAs.
    pub(super) fn may_widen(&self) -> bool {
        let is_stored = |it: &Operand| matches!(it.format, Format::Plain) && it.data().dtype == DType::F32;
        Constants::column(self.target) > 0
            && !self.gemm.batch_invariant
            && self.gemm.compute == DType::F32
            && self.gemm.operands.iter().all(is_stored)
    }

    /// The legal ones of the listed tilings, if those are all that the product needs beside planes.
    pub(super) fn listed_tilings(&self) -> Option<Vec<Costs>> {
        let (gemm, [m, n, k]) = (self.gemm, self.gemm.size);
        let are_tiny = gemm.batch_count() > 1 && gemm.grouped_axis().is_none() && m.max(n) <= 16;
        // Less than an atom's K repays the atom only by the wide rows in which it stores a large output.
        let is_sliver = k < 8 && (k < 3 || m.min(n) < 32);
        if !self.may_widen() || self.fixed != PartialPlan::default() || self.custom || are_tiny || is_sliver {
            return None;
        }
        let thin = |swap: bool| {
            let [fewest, most] = if swap { [self.fewest_rows, m] } else { [n, n] };
            // A group may have any number of rows.
            let fewest = if swap && gemm.grouped_axis().is_some() { 1 } else { fewest };
            let fits = move |&columns: &u32| u64::from(columns) >= fewest && u64::from(columns - 8) < most;
            (8..=THIN)
                .step_by(8)
                .filter(fits)
                .flat_map(move |columns| thin_tilings(columns, k))
                .map(move |it| (MMA, swap, it))
        };
        let all = (TILINGS.map(|it| (MMA, false, it)).into_iter())
            .chain(thin(false))
            .chain(thin(true))
            .chain(FMA_TILINGS.map(|it| (AtomKind::Fma, false, it)));
        let suits_k = |&(_, _, ([.., depth], ..)): &(_, _, Tiling)| match depth {
            8 => k <= SHORT_K,
            depth => u64::from(depth) <= (2 * k).max(16),
        };
        let sized = |(atom, swap, (tile, warps, blocks)): (_, _, Tiling)| {
            let fixed = PartialPlan {
                atom: Some(atom),
                swap: Some(swap),
                loader: Some(Loading::Async),
                tile: Some(tile),
                warps: Some(warps),
                blocks: Some(blocks),
                ..PartialPlan::default()
            };
            Search { fixed, patience: 0, ..*self }.tilings_as_it_is().unwrap_or_default()
        };
        Some(Vec::from_iter(all.filter(suits_k).flat_map(sized))).filter(|all| !all.is_empty())
    }

    /// The most elements of `operand` that `plan` should copy at once. Copies of 16 bytes pass by L1, and all SMs then queue
    /// in L2 for the few sectors of a short operand, or ask twice for those that two steps share.
    pub(super) fn widest_copy(&self, plan: &Plan, operand: &Operand) -> u32 {
        let needs_l1 = operand.data().row_alignment() < 32 || self.gemm.is_shallow();
        if self.widens(plan) && plan.loader == Loading::Async && needs_l1 { 2 } else { u32::MAX }
    }
}
