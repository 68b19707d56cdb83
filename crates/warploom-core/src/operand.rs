//! A and B as values. Each holds all that belongs to it, so exchanging the two transposes a product.
//!
//! Both are described alike, with K along their columns: A is M x K, and B is **N x K**.

use std::ops::Range;

use crate::{BlockScales, Matrix, Packing, Sidecar};

/// Names one of a product's two operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OperandId {
    /// The operand that has a row for each of the output's rows.
    A,
    /// The operand that has a row for each of the output's columns.
    B,
}

impl OperandId {
    /// A, then B.
    pub const BOTH: [Self; 2] = [Self::A, Self::B];
}

/// A or B of a product: a batch of matrices with K columns.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// One part, or two if the arrangement is gated. They have the same shapes and types, but any strides.
    pub parts: Vec<Part>,
    /// What the parts are to each other.
    pub arrangement: Arrangement,
    /// How stored elements become numbers.
    pub format: Format,
    /// Which stored rows are multiplied.
    pub rows: Rows,
    /// Whether no earlier kernel in the stream is still writing it, so that a kernel may start to load it early.
    pub constant: bool,
}

impl Operand {
    /// The operand whose numbers are all the elements of `data`, which has K along its columns.
    pub fn plain(data: Matrix) -> Self {
        Self::new(Format::Plain, Part::plain(data))
    }

    /// The operand that is all the rows of one `part`, stored in `format`.
    pub fn new(format: Format, part: Part) -> Self {
        let (arrangement, rows) = (Arrangement::Single, Rows::default());
        Self { parts: vec![part], arrangement, format, rows, constant: false }
    }

    /// This operand of one part as the gate's weight, beside `up`.
    #[must_use]
    pub fn gated(mut self, up: Part) -> Self {
        self.parts.push(up);
        Self { arrangement: Arrangement::Gated, ..self }
    }

    /// The stored elements of the first part.
    pub fn data(&self) -> &Matrix {
        &self.parts[0].data
    }

    /// The stored elements of the first part, to change.
    pub fn data_mut(&mut self) -> &mut Matrix {
        &mut self.parts[0].data
    }
}

/// The tensors of one matrix of numbers. [`Problem::shape`](crate::Problem::shape) gives their sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// The stored elements. For [`Format::Codes`] they are u8, and each row is contiguous.
    pub data: Matrix,
    /// One scale for each [block](Format::scale_block), unless the format is plain. Block scales are f32, and those
    /// of codes f16, bf16 or f32.
    pub scales: Option<Matrix>,
    /// For integer codes, a u8 zero point for each scale, in place of
    /// [`Code::default_zero`](crate::Code::default_zero). Each is within the codes' range. For a format with
    /// minimums, those, as f16.
    pub zeros: Option<Matrix>,
    /// [`Sidecar::Subscales`], if the format has them.
    pub subscales: Option<Matrix>,
    /// [`Sidecar::HighBits`], if the format has them.
    pub high_bits: Option<Matrix>,
}

impl Part {
    /// The part that has nothing beside its `data`.
    pub fn plain(data: Matrix) -> Self {
        Self::with_sidecars(data, |_| None)
    }

    /// The part that has beside its `data` whichever tensors `sidecar` gives.
    pub fn with_sidecars(data: Matrix, sidecar: impl FnMut(Sidecar) -> Option<Matrix>) -> Self {
        let [scales, zeros, subscales, high_bits] = Sidecar::ALL.map(sidecar);
        Self { data, scales, zeros, subscales, high_bits }
    }
}

/// What an operand's parts are to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arrangement {
    /// There is one part.
    Single,
    /// The gate's weight, then up's. Each output element has a sum with both: [`Node::Sum`](crate::Node::Sum) and
    /// [`Node::Up`](crate::Node::Up).
    Gated,
}

/// How an operand's stored elements become numbers.
///
/// Scales per tensor, row or column need no format: they are operands of the epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// The stored elements are the numbers.
    Plain,
    /// e4m3, e5m2 or i8, with a scale for each block. Both operands are block-scaled, or neither is.
    BlockScaled(BlockScales),
    /// Packed codes. The other operand is plain f16, bf16 or f32, and the product is computed in its type.
    Codes(Packing),
}

impl Format {
    /// The rows and the steps of K that share a scale, if there are scales. Blocks at the edges may be partial.
    pub fn scale_block(self) -> Option<[u64; 2]> {
        match self {
            Self::Plain => None,
            Self::BlockScaled(scales) => Some([scales.span, BlockScales::DEPTH]),
            Self::Codes(packing) => Some([1, packing.group]),
        }
    }

    /// How the codes are packed, if the elements are codes.
    pub fn packing(self) -> Option<Packing> {
        if let Self::Codes(packing) = self { Some(packing) } else { None }
    }

    /// The stored elements in a row of `k` numbers.
    pub(crate) fn stored_columns(self, k: u64) -> u64 {
        self.packing().map_or(k, |packing| packing.code.row_bytes(k))
    }
}

/// Which of an operand's stored rows are multiplied, and in what order each is read. The default is all, as stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rows {
    /// The rows that are taken, if not the first ones in order.
    pub gather: Option<Gather>,
    /// The rows that each matrix of the batch has, if not all.
    pub groups: Option<Groups>,
    /// The steps of K that each matrix of the batch sums over, if not all. The batch then has one axis, along which
    /// both operands are broadcast. They are plain, and their rows are all multiplied as stored.
    pub k_groups: Option<Groups>,
    /// K x 1 of i32, to meet a weight that was quantised in another order (GPTQ's `desc_act`). Step `k` of a sum
    /// takes column `order[k]`, or zero if there is no such column.
    pub order: Option<Matrix>,
}

/// Row `i` of an operand is its stored row `indices[i]`, with that row's scales, or zeros if there is no such row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    /// A column of integers, one for each row that is multiplied.
    pub indices: Matrix,
    /// How many rows are stored.
    pub rows: u64,
}

/// Groups that divide an axis among them, as the experts of a mixture do.
///
/// As [`Rows::groups`], they divide the M rows and are the batch's one axis. Matrix `g` is computed only for the rows
/// from the end of group `g - 1` to its own, so A, the outputs and the gathered indices have a batch stride of
/// zero, while a weight or a bias may have any. Rows in no group are left alone, and nothing is reduced.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    /// One i32 for each matrix of the batch. Each counts as no less than the one before it, or 0, and at most the
    /// axis's size.
    pub ends: Matrix,
}

impl Groups {
    /// Each group's share of `m` rows, given the `ends` as they are stored.
    pub fn rows(ends: impl Iterator<Item = i64>, m: u64) -> impl Iterator<Item = Range<u64>> {
        ends.scan(0, move |done: &mut u64, end| {
            let end = u64::try_from(end).unwrap_or(0).clamp(*done, m);
            Some(std::mem::replace(done, end)..end)
        })
    }
}
