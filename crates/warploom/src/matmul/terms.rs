//! Sums of several products.

use warploom_core::OperandId::{A, B};
use warploom_core::expression::Half;
use warploom_core::{OperandId, Slot, Term, ensure};

use super::call::Source;
use super::lower::Binder;
use super::sizes::Sizes;
use super::{Matmul, Role};
use crate::tensor::Region;
use crate::{Result, TensorView};

/// The most products in one sum.
const MOST_TERMS: usize = 16;

impl<'a> Matmul<'a> {
    /// Adds `a @ b` to the product, before alpha, the bias and the epilogue: all terms make one sum, which is rounded
    /// once. The term may have another K, but has the shape and the types of the first. Beside a
    /// [`quantized`](Self::quantized) first term, `b` has the type of `a`.
    ///
    /// ```
    /// use warploom::{Matmul, TensorView};
    ///
    /// let x = TensorView::from_slice(&[1.0_f32, 2.0], [1, 2])?;
    /// let w = TensorView::from_slice(&[1.0_f32, 0.0, 0.0, 1.0], [2, 2])?;
    /// let h = TensorView::from_slice(&[3.0_f32], [1, 1])?;
    /// let adapter = TensorView::from_slice(&[10.0_f32, 100.0], [1, 2])?;
    /// assert_eq!(Matmul::new(x, w).plus(h, adapter).run()?.to_vec::<f32>()?, [31.0, 302.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn plus(self, a: impl Into<TensorView<'a>>, b: impl Into<TensorView<'a>>) -> Self {
        let index = self.further_terms();
        self.with_operand(Role::Term(index, A, 0), a.into()).with_operand(Role::Term(index, B, 0), b.into())
    }

    /// As [`plus`](Self::plus), for a gated product with a separate [`up`](Self::up) weight, which every term then has.
    pub fn plus_gated(
        self,
        a: impl Into<TensorView<'a>>,
        gate: impl Into<TensorView<'a>>,
        up: impl Into<TensorView<'a>>,
    ) -> Self {
        let index = self.further_terms();
        self.plus(a, gate).with_operand(Role::Term(index, B, 1), up.into())
    }

    pub(super) fn further_terms(&self) -> usize {
        self.operands.iter().filter(|(role, _)| matches!(role, Role::Term(_, A, _))).count()
    }

    /// The place among the operands, and the tensor, of the factor `id` in the further term `index`.
    fn factor(&self, index: usize, id: OperandId) -> (usize, &Region<'a>) {
        self.given(&Role::Term(index, id, 0)).expect("a term has both factors")
    }

    /// Refuses further terms that cannot be added to the first, whose operands have these `sizes`.
    pub(super) fn validate_terms(&self, sizes: &Sizes) -> Result<()> {
        let count = 1 + self.further_terms();
        if count == 1 {
            return Ok(());
        }
        ensure!(count <= MOST_TERMS, Invalid, "the sum has {count} products; the limit is {MOST_TERMS}");
        self.expect_no_step("further products to add")?;
        for (role, what) in [
            (Role::Rows, "gathered rows"),
            (Role::Ends, "groups"),
            (Role::KEnds, "groups"),
            (Role::ScaleA, "scales"),
        ] {
            ensure!(self.given(&role).is_none(), Unsupported, "a sum of products takes no {what}");
        }
        let first = [&self.a, if self.settings.encodings[0].is_some() { &self.a } else { &self.b }];
        let [x, weight] = first.map(|factor| factor.layout.dtype);
        for (index, number) in (0..count - 1).zip(1..) {
            let [a, b] = [A, B].map(|id| &self.factor(index, id).1.layout);
            ensure!(
                [a.dtype, b.dtype] == [x, weight],
                Invalid,
                "product {number} of the sum multiplies {} by {}, but the first multiplies {x} by {weight}",
                a.dtype,
                b.dtype
            );
            let own = Sizes::of_operands(a.shape(), b.shape())?;
            ensure!(
                (&own.batch, own.m, own.n) == (&sizes.batch, sizes.m, sizes.n),
                Invalid,
                "product {number} of the sum has shape {:?}, but the first has {:?}",
                own.operand_shape(false),
                sizes.operand_shape(false)
            );
            let up = self.given(&Role::Term(index, B, 1)).map(|(_, up)| (up.layout.dtype, up.layout.shape()));
            ensure!(
                up == self.given(&Role::Up).map(|_| (b.dtype, b.shape())),
                Invalid,
                "either every product of the sum has an up weight like its gate's, or none has; product {number} differs"
            );
        }
        Ok(())
    }

    /// The further terms, whose B has a gate and an up half if the product `is_gated`.
    pub(super) fn bind_terms(&self, binder: &mut Binder, is_gated: bool) -> Vec<Term> {
        let Sizes { m, n, .. } = *binder.sizes;
        let term = |index| {
            let ((of_a, a), (of_b, _)) = (self.factor(index, A), self.factor(index, B));
            let k = a.layout.shape().last().copied();
            let weights = match self.given(&Role::Term(index, B, 1)) {
                Some((of_up, _)) => vec![Source::Given(of_b), Source::Given(of_up)],
                None if is_gated => {
                    [Half::Gate, Half::Up].map(|it| Source::HalfOf(of_b, self.columns(it))).into()
                }
                None => vec![Source::Given(of_b)],
            };
            let a = vec![binder.bind(Slot::Term(index, A, 0), Source::Given(of_a), [m, k])];
            let bind = |(part, source)| binder.bind(Slot::Term(index, B, part), source, [k, n]);
            Term { k: k.unwrap_or(1) as u64, parts: [a, weights.into_iter().enumerate().map(bind).collect()] }
        };
        (0..self.further_terms()).map(term).collect()
    }
}
