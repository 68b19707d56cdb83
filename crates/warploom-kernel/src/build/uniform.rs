//! What all lanes of a warp must agree on.
//!
//! Whatever follows from the thread's index and the launch's numbers alone is checked as the kernel is built. The rest
//! is left to the simulator.

use std::collections::HashMap;

use super::{Builder, State, Value};
use crate::Argument;
use crate::ir::{Expr, Op, Special, ValueId, eval};

impl Builder {
    /// Requires that whole warps get here, and that each of the named `values` is the same in all of a warp's lanes and
    /// a multiple of `alignment`.
    #[track_caller]
    pub(super) fn expect_uniform(&self, values: &[(Value<'_>, &'static str)], alignment: u32) {
        let (lanes, size) = (self.state.borrow_mut().divergent_lanes(), self.warp_size());
        if let Some(lanes) = lanes {
            self.require(
                false,
                format_args!("only {lanes} of a warp's {size} lanes get here, and a matrix takes all"),
            );
        }
        for &(value, name) in values.iter().filter(|_| alignment > 1) {
            let known = self.state.borrow().known(value.id, None, &mut HashMap::new());
            if let Some(bytes) = known.filter(|bytes| !bytes.is_multiple_of(alignment.into())) {
                self.require(false, format_args!("{name} of {bytes} bytes is not a multiple of {alignment}"));
            }
        }
        let values = values.iter().map(|&(value, name)| (value.id, name)).collect();
        self.effect(Op::AssertUniform { values, alignment });
    }
}

impl State {
    /// How many lanes of some warp are in the open branches, if that is known to be some but not all.
    fn divergent_lanes(&mut self) -> Option<usize> {
        if self.branches.is_empty() || self.checked_branches == self.branches {
            return None;
        }
        self.checked_branches.clone_from(&self.branches);
        let is_inside = |thread: &u32| {
            let memo = &mut HashMap::new();
            self.branches
                .iter()
                .all(|&(test, taken)| self.known(test, Some(*thread), memo) != Some((!taken).into()))
        };
        let size = self.kernel.warp_size;
        let inside = |first: u32| (first..first + size).filter(is_inside).count();
        let threads = self.kernel.threads.min(1024);
        (0..threads).step_by(size as usize).map(inside).find(|lanes| (1..size as usize).contains(lanes))
    }

    /// The bits of `value`, if they follow from the launch's numbers and from the index of the `thread`, if given.
    fn known(
        &self,
        value: ValueId,
        thread: Option<u32>,
        memo: &mut HashMap<ValueId, Option<u64>>,
    ) -> Option<u64> {
        if let Some(&bits) = memo.get(&value) {
            return bits;
        }
        let ty = self.kernel.type_of(value);
        let bits = match self.facts[value.index()].definition {
            None => self.kernel.constant(value),
            Some(Expr::Special(Special::Thread)) => thread.map(u64::from),
            Some(Expr::Special(Special::Warp)) => {
                thread.map(|thread| (thread / self.kernel.warp_size).into())
            }
            Some(Expr::Parameter(index)) => match self.arguments[index] {
                Argument::Bits(bits) => Some(bits & ty.mask()),
                _ => None,
            },
            Some(expr) => {
                let mut are_known = true;
                expr.for_each_operand(|operand| are_known &= self.known(operand, thread, memo).is_some());
                let operand = |id| (self.kernel.type_of(id), memo[&id].unwrap_or(0));
                are_known.then(|| eval::evaluate(&expr, ty, operand)).flatten()
            }
        };
        memo.insert(value, bits);
        bits
    }
}
