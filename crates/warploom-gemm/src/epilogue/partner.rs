//! The accumulators of the column that `partner` names, brought to the thread that needs them.
//!
//! This comes before any split-K reduction on chip, which then adds up a partner's slices as it does a cell's own.

use warploom_kernel::Value;

use super::Epilogue;
use super::share::Pairing;
use crate::mma::Mma;

impl<'k> Epilogue<'k> {
    /// This lane's accumulators at its cells of `subtile`: in a gated product the gate's and then up's, and after those
    /// each partner's.
    pub(super) fn accumulators(&self, mma: &Mma<'k>, subtile: u32) -> Vec<Value<'k>> {
        let own = (0..self.spec.branches).map(|branch| self.blocks(mma, subtile, branch, |_, block| block));
        let (mut all, axis): (Vec<_>, _) = (own.collect(), 1 - self.gemm.row_axis());
        for (partner, &pairing) in
            self.gemm.epilogue.graph.partners.iter().zip(self.spec.pairings.iter().flatten())
        {
            let (branch, own) = (u32::from(partner.is_up), &all[usize::from(partner.is_up)]);
            all.push(match pairing {
                Pairing::Blocks { distance } => self.blocks(mma, subtile, branch, |along, block| {
                    if along == axis { across(block, 1, u32::MAX, distance) } else { block }
                }),
                Pairing::Slots { weight, size, distance } => (0..own.len() as u32)
                    .map(|slot| own[across(slot, weight, size, distance) as usize])
                    .collect(),
                Pairing::Threads { weight, size, distance, by_shuffle } => {
                    let thread = if by_shuffle { self.k.lane() } else { self.k.thread() };
                    let is_first = (thread / weight % size / distance % 2).eq(0);
                    let other = is_first.select(thread + distance * weight, thread - distance * weight);
                    if by_shuffle {
                        own.iter().map(|&value| self.k.shuffle(value, other)).collect()
                    } else {
                        let (mut theirs, barrier) = (Vec::new(), || self.spec.consumers.barrier(self.k));
                        self.exchange.rounds(own, barrier, |_, read| theirs.extend(read(other)));
                        theirs
                    }
                }
            });
        }
        all.concat()
    }
}

/// The partner of `index`, which is `distance` away along its digit of `size` values that are `weight` apart.
fn across(index: u32, weight: u32, size: u32, distance: u32) -> u32 {
    match index / weight % size / distance % 2 {
        0 => index + distance * weight,
        _ => index - distance * weight,
    }
}

/// The partner of `column`, by way of `distances`.
pub(crate) fn partner_column<'k>(column: Value<'k>, distances: &[u32]) -> Value<'k> {
    distances.iter().fold(column, |column, &by| (column / by % 2).eq(0).select(column + by, column - by))
}
