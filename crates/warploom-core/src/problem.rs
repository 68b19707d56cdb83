//! One product, described fully but without its data.

use std::ops::Range;

use crate::{BlockScales, DType, Epilogue, Grid, Node, Packing, Per, Position, Scalar};

/// One of a matrix's two axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Axis {
    /// The first index: along it the row changes.
    Row = 0,
    /// The second index: along it the column changes.
    Column = 1,
}

impl Axis {
    /// The other axis.
    pub fn other(self) -> Axis {
        match self {
            Self::Row => Self::Column,
            Self::Column => Self::Row,
        }
    }
}

/// Where a batch of matrices lies around its first element. The [`Problem`] holds the sizes.
///
/// Strides count elements and may be zero or negative. The stride of an axis of size 1 means nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The stored type.
    pub dtype: DType,
    /// From one row to the next, and from one column to the next.
    pub strides: [i64; 2],
    /// One stride for each size in [`Problem::batch`].
    pub batch_strides: Vec<i64>,
    /// A power of two that divides the first element's address: at least the element's size, at most
    /// [`Matrix::MAX_ALIGNMENT`].
    pub alignment: u32,
}

impl Matrix {
    /// No plan gains from a larger alignment, so problems do not tell larger ones apart.
    pub const MAX_ALIGNMENT: u32 = 128;

    /// A fresh allocation of `[batch.., rows, columns]` in row-major order.
    pub fn dense(dtype: DType, batch: &[u64], [rows, columns]: [u64; 2]) -> Self {
        let stride =
            |axis: usize| batch[axis + 1..].iter().fold(rows * columns, |all, size| all * size) as i64;
        Self {
            dtype,
            strides: [columns as i64, 1],
            batch_strides: (0..batch.len()).map(stride).collect(),
            alignment: Self::MAX_ALIGNMENT,
        }
    }

    /// The same elements with rows and columns exchanged.
    #[must_use]
    pub fn transposed(&self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self.clone() }
    }

    /// How many elements lie between the first of all and the first of one matrix. The last batch axis
    /// changes fastest as `index` grows.
    pub fn batch_offset(&self, batch: &[u64], mut index: u64) -> i64 {
        let mut offset = 0;
        for (size, stride) in batch.iter().zip(&self.batch_strides).rev() {
            offset += (index % size) as i64 * stride;
            index /= size;
        }
        offset
    }
}

/// What a caller may promise or demand beside the product itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// No earlier kernel in the stream is still writing B, so a kernel may start to load it early.
    pub constant_b: bool,
    /// A row's bits must not depend on M or on the other rows.
    pub batch_invariant: bool,
    /// The most cores (streaming multiprocessors) that a persistent kernel may occupy.
    pub core_limit: Option<u32>,
}

/// The second weight of a gated product. [`Node::Up`] is the sum with it in the first one's place.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Up {
    /// Has the type and the shape of the factor that it stands in for.
    pub matrix: Matrix,
    /// [`Axis::Column`] if that is B, and [`Axis::Row`] if it is A, as after [`Problem::transposed`].
    pub axis: Axis,
}

/// Row `i` of the product's left operand is row `indices[i]` of A, or zeros if A has no such row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    /// M x 1 integers.
    pub indices: Matrix,
    /// How many rows A has.
    pub rows: u64,
}

/// The batch has one axis, of groups that divide the M rows among them. Matrix `g` is computed only for the rows
/// from the end of group `g - 1` to its own, so A, the outputs and the gathered indices have a batch stride of
/// zero, while a weight or a bias may have any. Rows in no group are left alone, and nothing is reduced.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    /// One i32 for each matrix of the batch. Each counts as no less than the one before it, or 0, and at most M.
    pub ends: Matrix,
}

impl Groups {
    /// Each group's rows, given the ends as they are stored.
    pub fn rows(ends: impl Iterator<Item = i64>, m: u64) -> impl Iterator<Item = Range<u64>> {
        ends.scan(0, move |done: &mut u64, end| {
            let end = u64::try_from(end).unwrap_or(0).clamp(*done, m);
            Some(std::mem::replace(done, end)..end)
        })
    }
}

/// A matrix that is read beside A, B and the epilogue's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// [`Up::matrix`].
    Up,
    /// [`Gather::indices`].
    Rows,
    /// [`Groups::ends`].
    Ends,
    /// [`BlockScales::a`].
    ScalesOfA,
    /// B's scales, whether it is block-scaled or packed.
    ScalesOfB,
    /// The second weight's.
    ScalesOfUp,
    /// B's zero points.
    ZerosOfB,
    /// The second weight's.
    ZerosOfUp,
    /// [`Packing::order`].
    Order,
}

impl Side {
    /// Every one, in the order in which they are bound.
    pub const ALL: [Self; 9] = {
        use Side::*;
        [Up, Rows, Ends, ScalesOfA, ScalesOfB, ScalesOfUp, ZerosOfB, ZerosOfUp, Order]
    };
}

/// `output[b, i, j] = epilogue(Σₖ a[b, i, k] · b[b, k, j])`, for every batch index `b`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// The batch's sizes, outermost first. Empty for a single product.
    pub batch: Vec<u64>,
    /// The output's rows.
    pub m: u64,
    /// The output's columns.
    pub n: u64,
    /// The length of each sum.
    pub k: u64,
    /// The type in which A and B are multiplied. It holds every value of both, except that
    /// [`DType::TF32`] may stand over f32 operands.
    pub compute: DType,
    /// The left operand, M x K.
    pub a: Matrix,
    /// The right operand, K x N.
    pub b: Matrix,
    /// The result, M x N. No two of its elements share an address.
    pub output: Matrix,
    /// The epilogue's operands, each M x N, with a stride of zero where it is broadcast. One may be the
    /// output itself, element for element.
    pub operands: Vec<Matrix>,
    /// The second weight, if the product is gated. It has as many sums again, but no more columns.
    pub up: Option<Up>,
    /// Which rows of A are multiplied, if not the first M.
    pub gather: Option<Gather>,
    /// Which rows each matrix of the batch has, if not all.
    pub groups: Option<Groups>,
    /// The factors' scales, if they have one for each block.
    pub scales: Option<BlockScales>,
    /// How B is decoded, if it holds codes. It then has no block scales.
    pub packing: Option<Packing>,
    /// What is done to each sum.
    pub epilogue: Epilogue,
    /// The caller's promises and demands.
    pub options: Options,
}

impl Problem {
    /// A plain product of fresh row-major matrices of one type.
    pub fn dense(dtype: DType, batch: &[u64], [m, n, k]: [u64; 3]) -> Self {
        Self {
            batch: batch.to_vec(),
            m,
            n,
            k,
            compute: dtype,
            a: Matrix::dense(dtype, batch, [m, k]),
            b: Matrix::dense(dtype, batch, [k, n]),
            output: Matrix::dense(dtype.output_type(), batch, [m, n]),
            operands: Vec::new(),
            up: None,
            gather: None,
            groups: None,
            scales: None,
            packing: None,
            epilogue: Epilogue::default(),
            options: Options::default(),
        }
    }

    /// How many products the batch holds.
    pub fn batch_count(&self) -> u64 {
        self.batch.iter().product()
    }

    /// Whether the output has no elements.
    pub fn is_empty(&self) -> bool {
        self.m == 0 || self.n == 0 || self.batch.contains(&0)
    }

    /// The type in which the sums are kept. Integer sums wrap.
    pub fn sum_type(&self) -> DType {
        if self.scales.is_some() { DType::F32 } else { self.compute.sum_type() }
    }

    /// The type in which the epilogue runs: that of the sums, f32 where integer sums meet anything floating,
    /// or i64 where unsigned ones meet anything signed. Integer operands of an integer epilogue wrap into it.
    pub fn epilogue_type(&self) -> DType {
        self.epilogue.dtype(self.sum_type(), self.operands.iter().map(|operand| operand.dtype))
    }

    /// Whether functions may use a target's coarser approximations, because no output could show them.
    pub fn allows_coarse_functions(&self) -> bool {
        let mut outputs = self.epilogue.extras.iter().map(|extra| &extra.matrix).chain([&self.output]);
        self.epilogue_type() == DType::F32 && outputs.all(|output| output.dtype.bytes() <= 2)
    }

    /// The bits of each scalar, in the type of the node that reads it.
    pub fn scalar_bits(&self, scalars: &[Scalar]) -> Vec<u64> {
        let dtype = self.epilogue_type();
        let mut bits: Vec<_> = scalars.iter().map(|scalar| scalar.bits(dtype)).collect();
        for (id, node) in self.epilogue.steps() {
            if let (Node::Scalar { index, .. }, true) = (node, self.epilogue.is_index(id)) {
                bits[index] = scalars[index].bits(DType::I64);
            }
        }
        bits
    }

    /// What is read beside A and B: the epilogue's operands, and then each [`Side`] that the problem has. A
    /// launch binds A, B, the output, these, and then the epilogue's extra outputs.
    pub fn side_inputs(&self) -> impl Iterator<Item = &Matrix> {
        self.operands.iter().chain(Side::ALL.into_iter().filter_map(|side| self.side(side)))
    }

    /// One of the side inputs, if the problem has it.
    pub fn side(&self, side: Side) -> Option<&Matrix> {
        let (scales, packing) = (self.scales.as_ref(), self.packing.as_ref());
        match side {
            Side::Up => Some(&self.up.as_ref()?.matrix),
            Side::Rows => Some(&self.gather.as_ref()?.indices),
            Side::Ends => Some(&self.groups.as_ref()?.ends),
            Side::ScalesOfA => Some(&scales?.a),
            Side::ScalesOfB => scales.map(|scales| &scales.b).or_else(|| Some(&packing?.b.scales)),
            Side::ScalesOfUp => {
                scales.and_then(|scales| scales.up.as_ref()).or_else(|| Some(&packing?.up.as_ref()?.scales))
            }
            Side::ZerosOfB => packing?.b.zeros.as_ref(),
            Side::ZerosOfUp => packing?.up.as_ref()?.zeros.as_ref(),
            Side::Order => packing?.order.as_ref(),
        }
    }

    /// Every matrix, in the order in which a launch binds them.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let extras = self.epilogue.extras.iter().map(|extra| &extra.matrix);
        [&self.a, &self.b, &self.output].into_iter().chain(self.side_inputs()).chain(extras)
    }

    /// The same, to change.
    pub fn matrices_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        let mut sides = [const { None }; Side::ALL.len()];
        sides[Side::Up as usize] = self.up.as_mut().map(|up| &mut up.matrix);
        sides[Side::Rows as usize] = self.gather.as_mut().map(|gather| &mut gather.indices);
        sides[Side::Ends as usize] = self.groups.as_mut().map(|groups| &mut groups.ends);
        if let Some(BlockScales { a, b, up, .. }) = &mut self.scales {
            (sides[Side::ScalesOfA as usize], sides[Side::ScalesOfB as usize]) = (Some(a), Some(b));
            sides[Side::ScalesOfUp as usize] = up.as_mut();
        }
        if let Some(Packing { b, up, order, .. }) = &mut self.packing {
            (sides[Side::ScalesOfB as usize], sides[Side::ZerosOfB as usize]) =
                (Some(&mut b.scales), b.zeros.as_mut());
            if let Some(Grid { scales, zeros }) = up {
                (sides[Side::ScalesOfUp as usize], sides[Side::ZerosOfUp as usize]) =
                    (Some(scales), zeros.as_mut());
            }
            sides[Side::Order as usize] = order.as_mut();
        }
        let inputs = self.operands.iter_mut().chain(sides.into_iter().flatten());
        let extras = self.epilogue.extras.iter_mut().map(|extra| &mut extra.matrix);
        [&mut self.a, &mut self.b, &mut self.output].into_iter().chain(inputs).chain(extras)
    }

    /// A side input's place among the [`side_inputs`](Self::side_inputs).
    pub fn side_input(&self, side: Side) -> usize {
        let earlier = Side::ALL.into_iter().take_while(|&other| other != side);
        self.operands.len() + earlier.filter_map(|other| self.side(other)).count()
    }

    /// Whether the factors are block-scaled or packed.
    pub fn is_quantized(&self) -> bool {
        self.scales.is_some() || self.packing.is_some()
    }

    /// Whether it matters which row of which matrix a row is, so that a batch cannot be taken as more rows.
    pub fn tells_rows_apart(&self) -> bool {
        let Epilogue { extras, scatter, .. } = &self.epilogue;
        let counts_rows = |node: &Node| matches!(node, Node::Position(Position::Row | Position::Batch));
        self.gather.is_some()
            || self.groups.is_some()
            || self.scales.as_ref().is_some_and(|scales| scales.span[0] > 1)
            || scatter.is_some()
            || self.epilogue.nodes().iter().any(counts_rows)
            || extras.iter().any(|extra| extra.reduction.is_some_and(|reduction| reduction.per != Per::Row))
    }

    /// The same product as `outputᵀ = Bᵀ Aᵀ`. A and B change places, and so do M and N.
    ///
    /// # Panics
    ///
    /// If rows are still to be gathered, or the product is grouped or quantised.
    #[must_use]
    pub fn transposed(&self) -> Self {
        assert!(self.gather.is_none(), "rows are gathered before a product is transposed");
        assert!(self.groups.is_none() && !self.is_quantized(), "only a plain product is transposed");
        Self {
            m: self.n,
            n: self.m,
            a: self.b.transposed(),
            b: self.a.transposed(),
            output: self.output.transposed(),
            operands: self.operands.iter().map(Matrix::transposed).collect(),
            up: self.up.as_ref().map(|up| Up { matrix: up.matrix.transposed(), axis: up.axis.other() }),
            epilogue: self.epilogue.transposed(),
            ..self.clone()
        }
    }
}
