//! Products whose epilogue has several results.

use warploom_core::expression::Output;

use super::Matmul;
use super::sizes::Sizes;
use crate::tensor::Region;
use crate::{DType, Expr, Result, Tensor, TensorView, TensorViewMut};

impl Matmul<'_> {
    /// A placeholder with the type and shape of each result, or why the shapes do not fit.
    pub fn outputs(&self) -> Result<Vec<TensorView<'static>>> {
        Ok(self.fresh_outputs()?.into_iter().map(TensorView).collect())
    }

    /// Computes every result of the [`epilogue`](Self::epilogue) into a new tensor.
    ///
    /// ```
    /// use warploom::{Matmul, TensorView};
    ///
    /// let a = TensorView::from_slice(&[1.0_f32, -2.0], [2, 1])?;
    /// let b = TensorView::from_slice(&[3.0_f32, 4.0], [1, 2])?;
    /// let results = Matmul::new(a, b).epilogue("relu(acc), row_sum(acc)".parse()?).run_all()?;
    /// assert_eq!(results[0].to_vec::<f32>()?, [3.0, 4.0, 0.0, 0.0]);
    /// assert_eq!(results[1].to_vec::<f32>()?, [7.0, -14.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn run_all(&self) -> Result<Vec<Tensor>> {
        let fresh = self.fresh_outputs()?;
        let device = self.tensors(&fresh[0], &[]).device()?;
        let allocate = |output: &Region| Tensor::uninitialised(device, output.layout);
        let mut outputs = fresh.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        self.run_all_into_new(&mut outputs)?;
        Ok(outputs)
    }

    /// As [`run_into`](Self::run_into), with an output for each result. Only the first may be an operand too.
    pub fn run_all_into<'o>(
        &self,
        outputs: impl IntoIterator<Item = impl Into<TensorViewMut<'o>>>,
    ) -> Result<()> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.into().0).collect();
        let (output, extras) = split(&outputs)?;
        // SAFETY: the outputs came from mutable views.
        unsafe { self.run_regions(output, extras) }
    }

    /// Placeholders for the outputs that [`run_all`](Self::run_all) would allocate.
    pub(super) fn fresh_outputs(&self) -> Result<Vec<Region<'static>>> {
        let expression = self.expression()?;
        let sizes = self.sizes(&expression)?;
        let output = |(index, result): (usize, Output)| {
            let dtype = match self.settings.out_dtype.filter(|_| index == 0) {
                Some(dtype) => dtype,
                None => self.result_type(&expression, &result)?,
            };
            Ok(Region::placeholder(sizes.output(dtype, result.reduction)?))
        };
        expression.outputs()?.into_iter().enumerate().map(output).collect()
    }

    /// The sizes of this product with `expression`, whose partners and heads must fit them.
    pub(super) fn sizes(&self, expression: &Expr) -> Result<Sizes> {
        let sizes = Sizes::of(self, expression.is_gated())?;
        expression.expect_columns(sizes.n.unwrap_or(1) as u64)?;
        Ok(sizes)
    }

    /// The type of a new output for `result` of `expression`.
    pub(super) fn result_type(&self, expression: &Expr, result: &Output) -> Result<DType> {
        Ok(match (result.dtype, result.reduction) {
            (Some(dtype), _) => dtype,
            (None, None) => self.natural_output_type(),
            (None, Some(_)) => self.compile(expression, self.natural_output_type())?.0.dtype,
        })
    }

    /// The type of a new output for the first result, if the caller's own epilogue has one.
    pub(super) fn first_result_type(&self) -> Option<DType> {
        let first = self.settings.epilogue.as_ref()?.outputs().ok()?[0];
        self.result_type(&*self.expression().ok()?, &first).ok()
    }
}

/// The first output and the rest.
pub(super) fn split<'o, 'r>(outputs: &'o [Region<'r>]) -> Result<(&'o Region<'r>, &'o [Region<'r>])> {
    outputs.split_first().ok_or_else(|| warploom_core::error!(Invalid, "no output was given"))
}
