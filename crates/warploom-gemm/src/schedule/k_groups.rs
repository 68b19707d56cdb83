//! The range of K that each matrix of the batch takes, in a product whose groups divide K.
//!
//! The ranges are on the device. A block meets the matrices in their order, so it reads each group's end once.

use warploom_core::{DType, Result};
use warploom_kernel::{Builder, Space, Type, Value, Variable};

use super::Work;
use crate::plan::Plan;
use crate::problem::Gemm;
use crate::tile::View;

/// Refuses a `plan` that needs all of `gemm`'s units of work to be equally long, if its groups divide K.
pub(super) fn check(gemm: &Gemm, plan: &Plan) -> Result<()> {
    require!(
        gemm.k_ends().is_none() || plan.split == 1 && !plan.pingpong,
        "only the kernel knows how long each group along K is. Use split=1 and pingpong=no."
    );
    Ok(())
}

/// One thread's position among the groups along K, which it visits in order.
pub(super) struct KGroups<'k> {
    k: &'k Builder,
    ends: View<'k>,
    /// The whole of K.
    depth: Value<'k>,
    /// The number of groups that have been reached, and the last one's half-open range.
    reached: Variable<'k>,
    range: [Variable<'k>; 2],
}

impl<'k> KGroups<'k> {
    /// The walk, if the groups of `gemm` divide K.
    pub(super) fn new(k: &'k Builder, gemm: &Gemm) -> Option<Self> {
        let (ends, zero) = (View::new(k, gemm.k_ends()?), |_| k.variable(Type::U32, 0));
        let depth = k.argument(gemm.operands[0].data().size[1] as u32).named("grouped_depth");
        Some(Self { k, ends, depth, reached: zero(0), range: [0, 1].map(zero) })
    }

    /// `work` over the range of its own group, in stages of `k_tile`. An empty group takes one stage of zeros.
    pub(super) fn narrow(&self, work: Work<'k>, k_tile: u32) -> Work<'k> {
        let (k, zero) = (self.k, self.k.constant(Type::U32, 0));
        let group = work.tile.batch.first().copied().unwrap_or(zero);
        k.while_loop(
            || self.reached.get().le(group),
            || {
                let (next, start) = (self.reached.get(), self.range[1].get());
                let address = self.ends.window(&[next], [zero; 2]).address([0, 0]);
                let given = k.load(Space::Global, DType::I32, address, true);
                self.range[0].set(start);
                self.range[1].set(given.max(start.to(Type::I32)).to(Type::U32).min(self.depth));
                self.reached.set(next + 1);
            },
        );
        let [k_start, end] = self.range.map(Variable::get);
        Work { k_start, k_steps: ((end - k_start + (k_tile - 1)) / k_tile).max(1), k_end: Some(end), ..work }
    }
}
