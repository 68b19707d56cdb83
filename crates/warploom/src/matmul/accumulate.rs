//! Products over other operations than plus and times.

use std::fmt;
use std::sync::Arc;

use warploom_core::ensure;

use super::Matmul;
use crate::Result;
use crate::kernel::Accumulate;

/// A caller's accumulate step.
#[derive(Clone)]
pub(super) struct Step(pub(super) Arc<dyn Accumulate + Send + Sync>);

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Step")
    }
}

impl Matmul<'_> {
    /// Sums with `step` in place of multiply-add. The epilogue then applies as usual.
    ///
    /// It runs on every GPU and in the simulator, but not on the CPU. Each run plans and builds the kernel again,
    /// though it is compiled only once, so [`prepare`](Self::prepare) a product that runs often.
    ///
    /// ```
    /// use warploom::kernel::MinPlus;
    /// use warploom::{Device, Matmul, Tensor};
    ///
    /// let none = f32::INFINITY;
    /// let edges = [0.0, 2.0, 9.0, none, 0.0, 3.0, none, none, 0.0];
    /// let edges = Tensor::from_slice(&Device::open("sim:sm_80")?, &edges, [3, 3])?;
    /// let paths = Matmul::new(&edges, &edges).accumulate(MinPlus).run()?;
    /// assert_eq!(paths.to_vec::<f32>()?, [0.0, 2.0, 5.0, none, 0.0, 3.0, none, none, 0.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn accumulate(self, step: impl Accumulate + Send + Sync + 'static) -> Self {
        Self { step: Some(Step(Arc::new(step))), ..self }
    }

    /// Refuses something that is defined only for sums of products.
    pub(super) fn expect_no_step(&self, what: &str) -> Result<()> {
        ensure!(
            self.step.is_none(),
            Unsupported,
            "a product with an accumulate step of its own has no {what}"
        );
        Ok(())
    }
}
