//! Prepared calls, calls from several threads, and kernels and accumulate steps of the caller's own.

use warploom::DType::{self, F16, F32, F64, I8, I32, U32};
use warploom::kernel::{Arguments, Kernel, MinPlus};
use warploom::{ErrorKind, Matmul, Plan, Result, Tensor, bf16};
use warploom_core::ensure;

use crate::case::compare;
use crate::operand::{Operand, Values, numbers};
use crate::{Scale, Suite};

super::rows![
    a_prepared_call_takes_less_aligned_tensors,
    preparing_changes_no_bits,
    threads_share_no_scratch,
    a_kernel_for_another_target_is_refused,
    min_plus_ignores_the_padding,
];

fn a_prepared_call_takes_less_aligned_tensors(suite: &Suite) -> Result<()> {
    let (m, n, k) = (24, 32, 64);
    let memory = Tensor::random(&suite.device, F16, [n * k + 64], 1)?;
    let mut outputs = Tensor::zeros(&suite.device, F16, [m * n + 64])?;
    let inputs = |shifts: [usize; 4]| -> Result<_> {
        let view = |shape: [usize; 2], shift| memory.view().as_strided(shape, [shape[1] as isize, 1], shift);
        Ok((view([m, k], shifts[0])?, view([n, k], shifts[1])?.t(), view([1, n], shifts[2])?))
    };
    let (a, b, bias) = inputs([0; 4])?;
    let prepared = Matmul::new(a, b).bias(bias).prepare()?;
    for shifts in [[0; 4], [64; 4], [8; 4], [1, 0, 0, 0], [0, 2, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]] {
        let (a, b, bias) = inputs(shifts)?;
        let mut output = outputs.view_mut().as_strided([m, n], [n as isize, 1], shifts[3])?;
        prepared.launch(a, b, &[bias], &mut output)?;
        Matmul::new(a, b).bias(bias).check(output.view())?;
    }
    Ok(())
}

/// Preparing may replace the plan that a weight shares among all numbers of rows.
fn preparing_changes_no_bits(suite: &Suite) -> Result<()> {
    let (n, k, counts): (_, _, &[usize]) = if suite.scale == Scale::Full {
        (1408, 768, &[70, 330, 564, 900, 1500, 2300])
    } else {
        (24, 128, &[70])
    };
    let weight = Tensor::random(&suite.device, F16, [n, k], 1)?;
    for &m in counts {
        let a = Tensor::random(&suite.device, F16, [m, k], 2)?;
        let product = Matmul::new(&a, weight.t()).out_dtype(F32);
        let (before, mut output) =
            (product.run()?.to_vec::<f32>()?, Tensor::zeros(&suite.device, F32, [m, n])?);
        product.prepare()?.launch(&a, weight.t(), &[], &mut output)?;
        let agree = output.to_vec::<f32>()? == before && product.run()?.to_vec::<f32>()? == before;
        ensure!(agree, Internal, "preparing a product of {m} rows changed its bits");
    }
    Ok(())
}

fn threads_share_no_scratch(suite: &Suite) -> Result<()> {
    let (n, k, rounds) = if suite.scale == Scale::Full { (128, 16384, 1000) } else { (32, 1024, 4) };
    let filled = |value, shape: [usize; 2]| {
        Tensor::from_slice(&suite.device, &vec![bf16::from_f32(value); shape[0] * shape[1]], shape)
    };
    let split: Plan = if suite.device.is_cpu() { "" } else { "split=4,reduce=global" }.parse()?;
    let (b, plans) = (filled(1.0, [k, n])?, [Plan::default(), split]);
    let repeat = |value: f32| {
        let a = filled(value, [1, k])?;
        let run = |round: usize| Matmul::new(&a, &b).plan(plans[round % 2].clone()).run();
        let products = (0..rounds).map(run).collect::<Result<Vec<_>>>()?;
        products.iter().try_for_each(|product| compare(product.view(), |_| k as f64 * f64::from(value)))
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| repeat(2.0));
        repeat(1.0).and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

#[expect(unsafe_code, reason = "only its author can launch a kernel")]
fn a_kernel_for_another_target_is_refused(suite: &Suite) -> Result<()> {
    let is_sm_75 = suite.device.info().target.is_some_and(|target| target == "sm_75");
    let kernel = Kernel::build("empty", &if is_sm_75 { "sm_80" } else { "sm_75" }.parse()?, 1, 32, |_| {})?;
    let unused = Tensor::zeros(&suite.device, F32, [1])?;
    // SAFETY: the kernel does nothing.
    let outcome = unsafe { kernel.launch(Arguments::new().input("unused", &unused)) };
    let is_refused =
        outcome.as_ref().is_err_and(|why| matches!(why.kind(), ErrorKind::Invalid | ErrorKind::Unsupported));
    ensure!(is_refused, Internal, "{kernel:?} gave {outcome:?}, not a refusal");
    Ok(())
}

/// Every length is positive, so a sum that starts at zero or meets a padding of zeros comes out too short.
fn min_plus_ignores_the_padding(suite: &Suite) -> Result<()> {
    if suite.device.is_cpu() {
        let refusal = min_plus(suite, F32, [2, 3, 4], "").err().map(|refusal| refusal.kind());
        ensure!(refusal == Some(ErrorKind::Unsupported), Internal, "the CPU gave {refusal:?}, not a refusal");
        return Ok(());
    }
    let has_f64 =
        Matmul::new(&Tensor::zeros(&suite.device, F64, [1])?, &Tensor::zeros(&suite.device, F64, [1])?)
            .prepare()
            .is_ok();
    for dtype in [F32, F16, I8, I32, U32].into_iter().chain(has_f64.then_some(F64)) {
        min_plus(suite, dtype, [37, 21, 45], "")?;
    }
    for plan in
        ["threads=single", "threads=block,schedule=interleaved", "stages=1,transpose=no", "loaders=1+1"]
    {
        match min_plus(suite, F32, [40, 24, 52], plan) {
            Err(refusal) if plan.starts_with("loaders") && refusal.kind() == ErrorKind::Unsupported => {}
            outcome => outcome?,
        }
    }
    min_plus(suite, F32, [3, 5, 0], "")
}

fn min_plus(suite: &Suite, dtype: DType, [m, n, k]: [usize; 3], plan: &str) -> Result<()> {
    let a = Operand::dense(dtype, &[m, k], Values::Each(|index| (1 + index * 37 % 101) as f64));
    let b = Operand::dense(dtype, &[k, n], Values::Each(|index| (1 + index * 53 % 103) as f64));
    let (left, right) = (a.buffer()?.to_device(&suite.device)?, b.buffer()?.to_device(&suite.device)?);
    let (left, right) = (a.view(&left)?, b.view(&right)?);
    let paths = Matmul::new(left, right).accumulate(MinPlus).plan(plan.parse()?).run()?;
    let (left, right) = (numbers(left)?, numbers(right)?);
    compare(paths.view(), |index| {
        (0..k).map(|via| left[index / n * k + via] + right[via * n + index % n]).fold(f64::INFINITY, f64::min)
    })
}
