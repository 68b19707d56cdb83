//! A problem's data in host memory.

use crate::{OperandId, Problem, Scalar, Slot};

/// The bytes that hold a [`Matrix`](crate::Matrix). They are native-endian and need no alignment.
#[derive(Clone, Copy, Debug)]
pub struct HostMatrix<'a> {
    /// Covers every element.
    pub bytes: &'a [u8],
    /// Where the first element starts in `bytes`. With negative strides, others lie before it.
    pub origin: usize,
}

/// The bytes that receive a [`Matrix`](crate::Matrix). Those between its elements are left alone.
#[derive(Debug)]
pub struct HostMatrixMut<'a> {
    /// Covers every element.
    pub bytes: &'a mut [u8],
    /// Where the first element starts in `bytes`.
    pub origin: usize,
}

/// Everything that a [`Problem`] reads.
#[derive(Clone, Debug)]
pub struct HostInputs<'a> {
    /// The data of A's first part.
    pub a: HostMatrix<'a>,
    /// The data of B's first part.
    pub b: HostMatrix<'a>,
    /// One for each of [`Problem::further_inputs`]. Among the epilogue's operands,
    /// `None` stands for the output itself, as it was before the call.
    pub operands: Vec<Option<HostMatrix<'a>>>,
    /// The epilogue's scalars.
    pub scalars: &'a [Scalar],
}

impl<'a> HostInputs<'a> {
    /// The bytes of the input in `slot` of `problem`, unless it has no such input or that is the output itself.
    pub fn get(&self, problem: &Problem, slot: Slot) -> Option<HostMatrix<'a>> {
        match slot {
            Slot::Data(OperandId::A, 0) => Some(self.a),
            Slot::Data(OperandId::B, 0) => Some(self.b),
            _ => *self.operands.get(problem.further_inputs().position(|input| input == slot)?)?,
        }
    }
}
