//! NumPy's rules for the shapes of a product.

use warploom_core::{Matrix, Reduction, ensure, error};

use super::{Matmul, Role};
use crate::tensor::{Layout, MAX_RANK, Region};
use crate::{DType, Result};

/// The sizes of a product, and which of M and N its output has an axis for.
pub(super) struct Sizes {
    pub(super) batch: Vec<u64>,
    pub(super) m: Option<usize>,
    /// The output's columns, which in a gated product are half the sums'.
    pub(super) n: Option<usize>,
    pub(super) k: usize,
    /// Whether the batch is one of groups, for which the outputs have no axis.
    pub(super) is_grouped: bool,
}

impl Sizes {
    pub(super) fn of(matmul: &Matmul, is_gated: bool) -> Result<Self> {
        let (a, b) = (&matmul.a.layout, &matmul.b.layout);
        matmul.validate_encodings()?;
        let decoded = matmul.settings.encodings[0].map(|encoding| encoding.weight.transposed());
        let mut sizes = Self::of_operands(a.shape(), decoded.as_ref().unwrap_or(b).shape())?;
        matmul.validate_terms(&sizes)?;
        matmul.group(&mut sizes)?;
        matmul.validate_scales(&sizes)?;
        if let Some((_, rows)) = matmul.given(&Role::Rows) {
            let Layout { dtype, .. } = rows.layout;
            ensure!(!dtype.is_float(), Invalid, "rows holds {dtype}, but indices are integers");
            ensure!(
                dtype != DType::U8,
                Invalid,
                "rows holds booleans or u8, which may be a mask; give the rows' indices as i32 or i64"
            );
            ensure!(sizes.m.is_some(), Invalid, "A has shape {:?}, and so no rows to gather", a.shape());
            sizes.m = Some(rows.layout.shape().last().copied().unwrap_or(1));
            let wanted: Vec<_> = sizes.output_batch().chain(sizes.m).collect();
            let shape = rows.layout.shape();
            ensure!(
                shape.len() <= wanted.len(),
                Invalid,
                "rows has shape {shape:?}, but is a vector of indices, or one for each matrix of the batch"
            );
            expect_broadcast("rows", rows, "the output's rows", &wanted)?;
        }
        let up = matmul.given(&Role::Up).map(|(_, up)| &up.layout);
        for (option, given) in [("up", up.is_some()), ("interleaved", matmul.settings.interleaved)] {
            ensure!(
                is_gated || !given,
                Invalid,
                "{option} is for a gated product; use swiglu, geglu, or gate and up in an epilogue"
            );
        }
        ensure!(!is_gated || sizes.n.is_some(), Invalid, "a gated product pairs columns, but B is a vector");
        if let Some(up) = up {
            ensure!(
                !matmul.settings.interleaved,
                Invalid,
                "a separate up weight is not interleaved with the gate's"
            );
            ensure!(
                (up.dtype, up.shape()) == (b.dtype, b.shape()),
                Invalid,
                "up is {} {:?}, but the gate's weight is {} {:?}",
                up.dtype,
                up.shape(),
                b.dtype,
                b.shape()
            );
        } else if is_gated {
            let n = sizes.n.unwrap_or(1);
            ensure!(n % 2 == 0, Invalid, "a gated product pairs B's columns, but B has {n}");
            sizes.n = Some(n / 2);
        }
        Ok(sizes)
    }

    pub(super) fn of_operands(a: &[usize], b: &[usize]) -> Result<Self> {
        let refusal = |why: &str| error!(Invalid, "cannot multiply shapes {a:?} and {b:?}: {why}");
        let (a_batch, m, k) = match *a {
            [] => return Err(refusal("A has no axes")),
            [k] => (&[][..], None, k),
            [ref batch @ .., m, k] => (batch, Some(m), k),
        };
        let (b_batch, rows, n) = match *b {
            [] => return Err(refusal("B has no axes")),
            [k] => (&[][..], k, None),
            [ref batch @ .., k, n] => (batch, k, Some(n)),
        };
        if k != rows {
            let hint = if n == Some(k) { "; B would fit if transposed" } else { "" };
            return Err(refusal(&format!("A has {k} columns and B has {rows} rows{hint}")));
        }
        let size = |batch: &[usize], from_end: usize| {
            batch.iter().rev().nth(from_end).map_or(1, |&size| size as u64)
        };
        let broadcast = |axis| match (size(a_batch, axis), size(b_batch, axis)) {
            (1, size) | (size, 1) => Ok(size),
            (left, right) if left == right => Ok(left),
            (left, right) => Err(refusal(&format!("batches of {left} and {right} do not broadcast"))),
        };
        let batch = (0..a_batch.len().max(b_batch.len())).rev().map(broadcast).collect::<Result<_>>()?;
        Ok(Self { batch, m, n, k, is_grouped: false })
    }

    fn output_batch(&self) -> impl Iterator<Item = usize> {
        self.batch.iter().skip(self.is_grouped.into()).map(|&size| size as usize)
    }

    /// The axes that a result has beside the batch's.
    pub(super) fn axes(&self, reduction: Option<Reduction>) -> [Option<usize>; 2] {
        let span = reduction.map_or([Some(1); 2], |reduction| reduction.span);
        [0, 1].map(|axis| Some([self.m, self.n][axis]? / span[axis]? as usize))
    }

    /// The shape to which an operand broadcasts. One that is halved has both halves of a gated product.
    pub(super) fn operand_shape(&self, is_halved: bool) -> Vec<usize> {
        let columns = if is_halved { Some(self.n.unwrap_or(1).saturating_mul(2)) } else { self.n };
        self.batch.iter().map(|&size| size as usize).chain(self.m).chain(columns).collect()
    }

    pub(super) fn output(&self, dtype: DType, reduction: Option<Reduction>) -> Result<Layout> {
        ensure!(!self.is_grouped || reduction.is_none(), Unsupported, "a grouped product has no reductions");
        let (mut shape, mut rank) = ([0; MAX_RANK], 0);
        for size in self.output_batch().chain(self.axes(reduction).into_iter().flatten()) {
            shape[rank] = size;
            rank += 1;
        }
        Layout::dense(dtype, &shape[..rank])
    }

    /// `region` as a batch of matrices. `sizes` has `None` for an axis that a vector lacks, and any other axis
    /// that is missing or of size 1 is broadcast.
    pub(super) fn matrix(&self, region: &Region, sizes: [Option<usize>; 2]) -> Matrix {
        let mut axes = region.layout.axes().rev();
        let mut stride = |wanted: usize| {
            axes.next().filter(|&(size, _)| size == wanted).map_or(0, |(_, stride)| stride as i64)
        };
        let column = sizes[1].map(&mut stride);
        let row = sizes[0].map(&mut stride);
        let mut batch_strides: Vec<_> = self.batch.iter().rev().map(|&size| stride(size as usize)).collect();
        batch_strides.reverse();
        // A vector is planned as the one row or column of a matrix that holds more.
        let across = |size: Option<usize>, stride: Option<i64>| {
            stride.map_or(1, |stride| stride.wrapping_mul(size.unwrap_or(1) as i64))
        };
        let strides = [row.unwrap_or(across(sizes[1], column)), column.unwrap_or(across(sizes[0], row))];
        Matrix {
            dtype: region.layout.dtype,
            strides,
            batch_strides,
            alignment: alignment(region.address, region.layout.dtype),
        }
    }
}

pub(super) fn expect_broadcast(name: &str, operand: &Region, to: &str, shape: &[usize]) -> Result<()> {
    let given = operand.layout.shape();
    let fits = given.iter().rev().zip(shape.iter().rev()).all(|(given, size)| given == size || *given == 1);
    ensure!(
        fits && given.len() <= shape.len(),
        Invalid,
        "{name} has shape {given:?}, which does not broadcast to {to} {shape:?}"
    );
    Ok(())
}

/// The [`Matrix::alignment`] of elements of `dtype` at `address`. It is never less than an element's size: only the
/// CPU meets such an address, and it needs no alignment.
pub(crate) fn alignment(address: u64, dtype: DType) -> u32 {
    (1 << (address | u64::from(Matrix::MAX_ALIGNMENT)).trailing_zeros()).max(dtype.bytes())
}
