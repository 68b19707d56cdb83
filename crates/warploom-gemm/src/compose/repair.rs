//! The plan of the kernel that repairs a product in planes: an ordinary one for f32, for the marked tiles alone.

use warploom_core::Result;
use warploom_kernel::{Family, Target};

use super::Design;
use crate::math::gcd;
use crate::plan::{AtomKind, Loading, Pair, Plan, Staging, Store};
use crate::problem::Gemm;

/// The least M and N of a repaired tile, and so what must divide those of a tile in planes.
const UNIT: u32 = 32;

/// The M and N of the tiles that repair those of `main`. Large ones are the fastest if all are marked, and small ones
/// fill a small grid.
pub(crate) fn repaired_tile(main: &Plan) -> [u32; 2] {
    let largest = if main.tile[0] * main.tile[1] >= 128 * 128 { 128 } else { 64 };
    [0, 1].map(|axis| gcd(main.tile[axis], largest))
}

impl Design {
    /// The kernel that computes the marked tiles of `gemm`, whose main kernel follows `main`.
    pub(super) fn repairing(gemm: &Gemm, target: &Target, main: &Plan) -> Result<Self> {
        require!(
            main.tile[0].is_multiple_of(UNIT) && main.tile[1].is_multiple_of(UNIT) && main.cluster() == 1,
            "with planes, a tile's M and N are multiples of {UNIT}, and there are no clusters"
        );
        let (lanes, [m, n]) = (target.hardware.warp_size, repaired_tile(main));
        let [tall, wide] = [(m / lanes).max(1), (n / 64).max(1)];
        let slices = (256 / (tall * wide * lanes)).clamp(1, 4);
        let plan = Plan {
            tile: [m, n, if slices > 1 { 32 } else { 16 }],
            warps: [tall, wide, slices],
            vector: Pair(gemm.operands.each_ref().map(|operand| operand.data().widest_whole_vector().min(4))),
            alias: slices > 1,
            split: main.split,
            reduce: main.reduce,
            persistent: gemm.sms < target.hardware.sm_count,
            store: Store::Direct,
            ..Plan::fma()
        };
        let size = |plan| Self::of_kernel(gemm.clone(), target, &plan, false, &mut super::Phase::Operands);
        // A gated product needs two blocks of accumulators along its weight, which not every shape of warp has.
        let with = |lanes: u32| size(Plan { lanes, ..plan });
        let on_fmas = |_| with(lanes / 8).or_else(|_| with(lanes / 4)).or_else(|_| with(lanes / 16));
        size(in_f64(&plan)).or_else(on_fmas)
    }
}

/// `plan` on the f64 atom in place of FMAs. That is faster where a target has one for f32, and far quicker to compile.
fn in_f64(plan: &Plan) -> Plan {
    let [m, n, _] = plan.tile;
    Plan {
        atom: AtomKind::Matrix(Family::Mma),
        tile: [m, n, 16],
        warps: [(m / 32).min(2), n / 32, 1],
        shape: [16, 8, 8],
        kstep: 8,
        loader: Loading::Async,
        transpose: false,
        stage: Staging::Padded,
        stages: 3,
        alias: false,
        ..*plan
    }
}
