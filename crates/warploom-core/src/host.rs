//! A problem's data in host memory.

use crate::Scalar;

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

/// Everything that a [`Problem`](crate::Problem) reads.
#[derive(Clone, Debug)]
pub struct HostInputs<'a> {
    /// The left operand.
    pub a: HostMatrix<'a>,
    /// The right operand.
    pub b: HostMatrix<'a>,
    /// One for each of [`Problem::side_inputs`](crate::Problem::side_inputs). Among the epilogue's operands,
    /// `None` stands for the output itself, as it was before the call.
    pub operands: Vec<Option<HostMatrix<'a>>>,
    /// The epilogue's scalars.
    pub scalars: &'a [Scalar],
}
