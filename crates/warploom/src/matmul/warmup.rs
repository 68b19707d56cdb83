//! Compiling a weight's kernels ahead of the first request.

use warploom_gemm::with_rows;

use super::Matmul;
use crate::{Device, Result};

impl Matmul<'_> {
    /// Compiles on `device` the kernels that this product needs with any number of rows up to A's, so that no later
    /// call waits for the compiler. It runs nothing, so the tensors may be placeholders.
    ///
    /// That takes up to 16 kernels if A and the output are row-major, and neither a plan nor the size is fixed. Other
    /// products are planned afresh for each size, so only the kernels for A's own rows are compiled. Those of
    /// [tuned](Self::tune) plans come on top.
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
        self.warm_up_clearing(gpu)?;
        gpu.build(&problem, gpu.target.plan(&problem, &self.settings.plan)?)?;
        for &rows in gpu.store.rows_like(&problem).range(..=problem.m) {
            // A call ignores a stored plan that does not build.
            let problem = with_rows(&problem, rows);
            _ = gpu.store.find(&problem, &self.settings.plan).map(|plan| gpu.build(&problem, plan));
        }
        let Some(weight) = self.settings.plan.weight_of(&problem) else {
            return Ok(());
        };
        for most in gpu.target.kernel_set(&weight)?.rows_of_each_plan(&gpu.target.0, problem.m) {
            // A kernel that reads a vector with a number for each row depends on the powers of two in its length.
            for rows in [0, 1, 2, 4, 7].map(|fewer| most.saturating_sub(fewer).max(1)) {
                let problem = with_rows(&weight, rows);
                gpu.build(&problem, gpu.target.plan(&problem, &self.settings.plan)?)?;
            }
        }
        gpu.note_warm_up(weight);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::{Arc, Mutex};
    use std::time::Duration;

    use warploom_driver::{Backend, Description, Executable, Stream};
    use warploom_kernel::{Program, Target};

    use super::*;
    use crate::gpu::{Gpu, Ready};
    use crate::{DType, Expr, Plan, TensorView};

    /// A device that notes which kernels it is given, and has no memory.
    struct Recorder(Box<dyn Backend>, Arc<Mutex<HashSet<u128>>>);

    impl Backend for Recorder {
        fn description(&self) -> &Description {
            self.0.description()
        }

        fn target(&self) -> &Target {
            self.0.target()
        }

        fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
            self.1.lock().unwrap().extend(program.launches.iter().map(|launch| launch.kernel.fingerprint()));
            self.0.prepare(program)
        }

        fn allocate(&self, _: u64, _: Stream) -> Result<u64> {
            unreachable!("warming up runs nothing")
        }

        unsafe fn free(&self, _: u64, _: Stream) {}

        unsafe fn upload(&self, _: u64, _: &[u8], _: Stream) -> Result<()> {
            unreachable!()
        }

        unsafe fn download(&self, _: u64, _: &mut [u8], _: Stream) -> Result<()> {
            unreachable!()
        }

        fn synchronize(&self, _: Stream) -> Result<()> {
            unreachable!()
        }

        fn time(&self, _: Stream, _: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
            unreachable!()
        }
    }

    fn matrix(rows: usize, columns: usize) -> TensorView<'static> {
        TensorView::placeholder(DType::BF16, [rows, columns]).unwrap()
    }

    /// How many kernels a warm-up compiles, after which no number of rows may need another. At each of `tuned`, a
    /// plan that the planner never takes is stored first.
    fn kernels_of(tuned: &[usize], product: impl Fn(usize) -> Matmul<'static>) -> usize {
        let (kernels, cache) = (Arc::default(), tempfile::tempdir().unwrap());
        let recorder = Recorder(warploom_driver::simulate("sm_90a").unwrap(), Arc::clone(&kernels));
        let gpu = Gpu::new("recorder".into(), Box::new(recorder), Ok(cache.path().into()));
        for (&m, stages) in tuned.iter().zip(2..) {
            let (problem, odd) = (product(m).problem().unwrap(), format!("atom=mma,stages={stages}"));
            let plan = gpu.target.plan(&problem, &odd.parse().unwrap()).unwrap();
            gpu.store.keep(&problem, &Plan::default(), &plan).unwrap();
        }
        product(8192).warmup(&Device::of(gpu)).unwrap();
        let count = kernels.lock().unwrap().len();
        for m in (1..=40).chain((41..=8192).step_by(67)) {
            let ready = gpu.captured(&product(m).problem().unwrap(), &Plan::default()).unwrap();
            assert_eq!(kernels.lock().unwrap().len(), count, "{m} rows need a new kernel, of {ready:?}");
        }
        count
    }

    #[test]
    fn without_a_warm_up_a_captured_call_may_leave_the_kernel_set_and_later_calls_follow_it() {
        let cache = tempfile::tempdir().unwrap();
        let gpu =
            Gpu::new("cold".into(), warploom_driver::simulate("sm_90a").unwrap(), Ok(cache.path().into()));
        let leaves = |m| {
            let problem = Matmul::new(matrix(m, 1024), matrix(4096, 1024).t()).problem().unwrap();
            let plan = |ready: fn(_, &_, &_) -> Result<Arc<Ready>>| {
                ready(gpu, &problem, &Plan::default()).unwrap().plan
            };
            let [shared, captured, later] = [plan(Gpu::ready), plan(Gpu::captured), plan(Gpu::ready)];
            assert_eq!(later, captured);
            captured != shared
        };
        assert!((300..2000).step_by(100).any(leaves));
    }

    #[test]
    fn sixteen_kernels_serve_any_number_of_rows() {
        assert!(kernels_of(&[], |m| Matmul::new(matrix(m, 4096), matrix(4096, 4096).t())) <= 16);
        assert!(
            kernels_of(&[], |m| Matmul::new(matrix(m, 768), matrix(768, 3072)).bias(matrix(1, 3072))) <= 16
        );
    }

    #[test]
    fn a_warm_up_covers_tuned_plans_and_an_operand_with_a_number_for_each_row() {
        let scaled = |m| Matmul::new(matrix(m, 4096), matrix(1024, 4096).t()).operand("scale", matrix(m, 1));
        kernels_of(&[1, 24], |m| scaled(m).epilogue(Expr::acc() * Expr::named("scale")));
        kernels_of(&[1], |m| Matmul::new(matrix(m, 768), matrix(768, 3072)).bias(matrix(1, 3072)));
    }
}
