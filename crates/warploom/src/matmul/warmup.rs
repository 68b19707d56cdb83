//! Compiling a weight's kernels ahead of the first request.

use super::Matmul;
use crate::{Device, Result};

impl Matmul<'_> {
    /// Compiles on `device` the kernels that this product needs with any number of rows up to A's, so that no later
    /// call waits for the compiler. It runs nothing, so the tensors may be placeholders.
    ///
    /// That takes about a dozen kernels if A is row-major, and B is one weight that is stored as `[N, K]` or
    /// [constant](Self::constant_weight). Other products are planned afresh for each size, and may need more.
    ///
    /// ```
    /// use warploom::{DType, Device, Matmul, Tensor, TensorView};
    ///
    /// let device = Device::best()?;
    /// let weight = Tensor::zeros(&device, DType::BF16, [768, 768])?;
    /// let longest = TensorView::placeholder(DType::BF16, [8192, 768])?;
    /// Matmul::new(longest, weight.t()).warmup(&device)?;
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn warmup(&self, device: &Device) -> Result<()> {
        self.expect_no_step("warm-up; prepare it")?;
        let problem = self.problem()?;
        let Some(gpu) = device.gpu else { return Ok(()) };
        // This also refuses a size that is too large to climb to.
        gpu.build(&problem, gpu.plan(&problem, &self.plan)?)?;
        for rung in warploom_gemm::rungs(problem.m) {
            let plan = gpu.plan(&warploom_gemm::with_rows(&problem, rung), &self.plan)?;
            gpu.build(&warploom_gemm::with_rows(&problem, rung), plan)?;
            // A kernel that reads a vector with a number for each row depends on the powers of two in its length.
            for rows in
                [1, 2, 4, 8].into_iter().filter_map(|fewer| rung.checked_sub(fewer)).filter(|&rows| rows > 1)
            {
                _ = gpu.build(&warploom_gemm::with_rows(&problem, rows), plan);
            }
        }
        Ok(())
    }
}
