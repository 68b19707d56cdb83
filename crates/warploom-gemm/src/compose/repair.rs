//! The plan of the kernel that repairs a product in planes: the ordinary one on FMAs, for the marked tiles alone.

use warploom_core::Result;
use warploom_kernel::Target;

use super::Design;
use crate::math::gcd;
use crate::plan::{Pair, Plan, Store};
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
        // A gated product needs two blocks of accumulators along its weight, which not every shape of warp has.
        let with = |lanes: u32| {
            Self::of_kernel(gemm.clone(), target, &Plan { lanes, ..plan }, false, &mut super::Phase::Operands)
        };
        with(lanes / 8).or_else(|_| with(lanes / 4)).or_else(|_| with(lanes / 16))
    }
}
