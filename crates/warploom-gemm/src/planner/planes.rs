//! Whether f32 is multiplied in planes, the search for such plans, and what their further kernels cost.

use warploom_core::Result;
use warploom_kernel::Family;

use super::costs::{Costs, when};
use super::model::Run;
use super::search::Search;
use crate::auxiliary::SplitPlanes;
use crate::mma::atoms_of;
use crate::plan::{AtomKind, PartialPlan, Plan};
use crate::problem::Scratch;

/// The only atoms whose error on planes has been measured, and so the only ones that get planes unasked.
const MEASURED: AtomKind = AtomKind::Matrix(Family::Wgmma);

impl Search<'_> {
    /// At least one legal plan, with no more of a division than the fixed choices need.
    pub(super) fn tilings(&self) -> Result<Vec<Costs>> {
        let (fixed, is_legal) = (self.fixed, || !self.custom && self.gemm.check_planes().is_ok());
        let lacks_atom =
            |kind| kind != AtomKind::Fma && atoms_of(self.target, kind, self.gemm.compute).next().is_none();
        let plain = || self.listed_tilings().map_or_else(|| self.tilings_as_it_is(), Ok);
        match (fixed.planes, fixed.atom) {
            (Some(true), _) => self.tilings_in_planes(),
            (None, Some(kind)) if lacks_atom(kind) && is_legal() => self.tilings_in_planes(),
            (None, None) if is_legal() => {
                let measured =
                    Search { fixed: PartialPlan { atom: Some(MEASURED), ..fixed }, patience: 0, ..*self };
                match (plain(), measured.tilings_in_planes()) {
                    (Ok(plain), Ok(in_planes)) => Ok([plain, in_planes].concat()),
                    (Err(_), Ok(in_planes)) => Ok(in_planes),
                    (plain, Err(_)) => plain,
                }
            }
            _ => self.and_with_rounded_activations(plain()),
        }
    }

    /// Whether `plan` is not in planes, or the caller has asked for that, or its error has been measured.
    pub(super) fn admits_planes_of(&self, plan: &Plan) -> bool {
        !plan.planes || plan.atom == MEASURED || self.fixed.planes.is_some() || self.fixed.atom.is_some()
    }

    /// The options are those for f16 operands that are aligned and contiguous along K, as planes are.
    fn tilings_in_planes(&self) -> Result<Vec<Costs>> {
        let (in_planes, _) = self.gemm.in_planes(&mut Scratch::default())?;
        Search { gemm: &in_planes, ..*self }.tilings_as_it_is()
    }
}

impl Run<'_> {
    /// The bytes of all parts of the caller's A, if `side` is 0, or of its B.
    pub(super) fn operand_bytes(&self, side: usize) -> f64 {
        let (operand, share) = (&self.gemm.operands[side], [self.rows / self.gemm.rows() as f64, 1.0][side]);
        self.gemm.footprint(operand.data()) * share * operand.parts.len() as f64
    }

    /// The cycles to make planes, to join each tile's terms and to find nothing to repair, if each launch adds `launch`.
    pub(super) fn around_planes(&self, launch: f64, bandwidth: f64) -> f64 {
        let Self { gemm, c, plan, .. } = *self;
        let cutting = |side: usize| {
            let (bytes, axis) = (2.0 * self.operand_bytes(side), gemm.operands[side].data().axis());
            let transposing = c.planes_transposed + c.planes_uncached * (bytes / 1e8).min(1.0);
            bytes * (c.planes_traffic + when(axis == 0, transposing)) / bandwidth
        };
        let is_segmented = gemm.operands.iter().any(|operand| SplitPlanes::segments(operand.data()));
        let starts = 2.0 * launch + c.planes_start + when(is_segmented, launch + c.planes_summary_start);
        let joining = self.waves * f64::from(plan.tile[0] * plan.tile[1]) / c.planes_join_rate;
        starts + cutting(0) + cutting(1) + joining
    }
}
