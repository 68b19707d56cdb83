//! Products whose rows fall into groups, each with its own weight, and those whose steps of K do.

use warploom_core::ensure;

use super::sizes::Sizes;
use super::{Matmul, Role};
use crate::{DType, Result, TensorView};

impl<'a> Matmul<'a> {
    /// Divides the rows of A, which is `[M, K]`, among the matrices of B, which is `[G, K, N]`. The result is `[M, N]`.
    ///
    /// `ends` holds G of i32 on the product's device: group `g` has the rows from `ends[g - 1]`, or 0, up to
    /// `ends[g]`. The host never reads them. An end counts as no less than the one before it and no more than M, and
    /// [`run_into`](Self::run_into) leaves the rows after the last alone; in a new result they are zeros. The epilogue's
    /// operands broadcast to `[G, M, N]`, so a bias for each group is `[G, 1, N]`, and its `batch` is the group.
    ///
    /// ```
    /// use warploom::{Matmul, TensorView};
    ///
    /// let tokens = TensorView::from_slice(&[1.0_f32, 2.0, 3.0], [3, 1])?;
    /// let experts = TensorView::from_slice(&[10.0_f32, 20.0, 30.0], [3, 1, 1])?;
    /// let ends = TensorView::from_slice(&[2_i32, 2, 3], [3])?;
    /// let y = Matmul::new(tokens, experts).groups(ends).run()?;
    /// assert_eq!(y.to_vec::<f32>()?, [10.0, 20.0, 90.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn groups(self, ends: impl Into<TensorView<'a>>) -> Self {
        self.with_operand(Role::Ends, ends.into())
    }

    /// Divides the steps of K among groups, each of which sums only over its own. A is `[M, K]`, B is `[K, N]`, and the
    /// result is `[G, M, N]`. That is the gradient of the weights of a product in [`groups`](Self::groups), and `ends`
    /// means what it does there. An empty group's sums are zeros.
    ///
    /// ```
    /// use warploom::{Matmul, TensorView};
    ///
    /// let tokens = TensorView::from_slice(&[1.0_f32, 2.0, 3.0], [3, 1])?;
    /// let gradient = TensorView::from_slice(&[10.0_f32, 10.0, 100.0], [3, 1])?;
    /// let ends = TensorView::from_slice(&[2_i32, 2, 3], [3])?;
    /// let of_experts = Matmul::new(tokens.t(), gradient).groups_along_k(ends).run()?;
    /// assert_eq!(of_experts.to_vec::<f32>()?, [30.0, 0.0, 300.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn groups_along_k(self, ends: impl Into<TensorView<'a>>) -> Self {
        self.with_operand(Role::KEnds, ends.into())
    }

    /// Makes the groups the batch, if there are any.
    pub(super) fn group(&self, sizes: &mut Sizes) -> Result<()> {
        let along_k = self.given(&Role::KEnds);
        let Some((_, ends)) = along_k.or(self.given(&Role::Ends)) else { return Ok(()) };
        let (dtype, shape, a) = (ends.layout.dtype, ends.layout.shape(), self.a.layout.shape());
        ensure!(
            dtype == DType::I32 && shape.len() == 1,
            Invalid,
            "the groups' offsets are {dtype} {shape:?}, but must be a vector of i32"
        );
        ensure!(a.len() == 2, Invalid, "A has shape {a:?}, but that of a grouped product is [M, K]");
        let count = shape[0] as u64;
        if along_k.is_some() {
            let (b, others) = (self.b.layout.shape(), [Role::Ends, Role::Rows, Role::ScaleA]);
            ensure!(b.len() == 2, Invalid, "B has shape {b:?}, but with groups along K it is [K, N]");
            ensure!(
                self.settings.encodings[0].is_none() && others.iter().all(|role| self.given(role).is_none()),
                Unsupported,
                "groups along K take plain matrices, with no scales and no gathered or grouped rows"
            );
            sizes.batch = vec![count];
            return Ok(());
        }
        ensure!(
            sizes.n.is_some() && (sizes.batch == [count] || (sizes.batch.is_empty() && count == 1)),
            Invalid,
            "there are {count} offsets, so B needs {count} matrices along its first of three axes, not {:?}",
            sizes.batch
        );
        (sizes.batch, sizes.is_grouped) = (vec![count], true);
        Ok(())
    }
}
