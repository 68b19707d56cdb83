//! A stationary operand: one that all matrices of a batch share, and that stays in the ring.
//!
//! If the ring's length is a multiple of a tile's steps, a stage gets the same step of K each time round. If the clusters
//! are also a multiple of a matrix's items, each cluster gets the same item of every matrix that it meets. Only the
//! ring's first round then has to load the shared operand. That matters most where it is small: it then lies in few of
//! L2's slices, for which all SMs would queue.

use crate::plan::{Loading, Plan};
use crate::problem::{Format, Gemm, Operand};

/// Up to one cluster in this many is left idle to make an operand stationary.
const IDLE_SHARE: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stationary {
    /// The kernel's operand that stays.
    pub side: usize,
    /// The clusters to launch, and the items that fill their rings for the first time.
    pub clusters: u32,
    pub loading_items: u32,
}

impl Stationary {
    /// The kernel's operand that could stay under `plan`, given the right number of stages and clusters. `gemm` may be
    /// the caller's product or the kernel's.
    pub(crate) fn side(gemm: &Gemm, plan: &Plan) -> Option<usize> {
        let is_shared = |operand: &Operand| {
            let gathers = operand.rows.gather.is_some() || operand.rows.k_order.is_some();
            let mut tensors = operand
                .parts
                .iter()
                .map(|part| &part.data)
                .chain(operand.terms.iter().flat_map(|it| &it.parts));
            matches!(operand.format, Format::Plain)
                && !gathers
                && tensors.all(|tensor| gemm.is_shared_by_batch(tensor))
        };
        // The epilogue's inputs would pass through the ring, and only the device knows the steps of a marked tile.
        let keeps_stages = plan.loader == Loading::Tma && (!plan.ahead || plan.pingpong);
        let is_regular = gemm.marks.is_none() && !plan.planes;
        let takes_whole_tiles = plan.persistent && !plan.streamk && plan.slices() == 1;
        let suits = keeps_stages && is_regular && takes_whole_tiles;
        let shared = gemm.operands.iter().find(|operand| suits && is_shared(operand))?;
        Some(shared.id as usize ^ usize::from(plan.swap))
    }

    /// What stays under `plan`, if each matrix of `gemm` has `items` items and `resident` clusters fit the device.
    pub(crate) fn new(gemm: &Gemm, plan: &Plan, items: [u64; 2], resident: u32) -> Option<Self> {
        let (side, steps, stages) = (Self::side(gemm, plan)?, gemm.k_steps(plan), u64::from(plan.stages));
        let period = if items[side] == 1 { 1 } else { items[0] * items[1] };
        let idle = u64::from(resident) % period;
        let clusters = resident - idle as u32;
        let loading_items = clusters * (stages / steps) as u32;
        let repeats = gemm.batch_count().saturating_mul(items[0] * items[1]) > 2 * u64::from(loading_items);
        let suits =
            stages.is_multiple_of(steps) && (idle == 0 || idle * IDLE_SHARE <= resident.into() && repeats);
        suits.then_some(Self { side, clusters, loading_items })
    }
}
