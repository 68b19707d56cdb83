//! Work whose size the input sets, on a host that has too little memory for it. None may abort the process.

use std::process::Command;

use warploom::DType::{BF16, F16, F32, I8, I32, U8};
use warploom::ErrorKind::OutOfMemory;
use warploom::{
    DType, Device, Matmul, Quantization, QuantizedView, QuantizedWeight, Result, Tensor, TensorView,
    TensorViewMut,
};
use warploom_core::random::Random;

use crate::refuses;

const MIB: usize = 1 << 20;
/// The limit on a test's data, in MiB.
const CAP: usize = 256;

/// Runs `test` in a process of its own, under the cap.
fn under_the_cap(test: impl FnOnce() -> Result<()>) -> Result<()> {
    const IS_CAPPED: &str = "WARPLOOM_TEST_IS_CAPPED";
    if std::env::var_os(IS_CAPPED).is_some() {
        return test();
    }
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"ulimit -d {} && exec "$0" "$1" --exact --nocapture"#, CAP << 10)]);
    command.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    let ran = command.env(IS_CAPPED, "").env("RAYON_NUM_THREADS", "1").output().unwrap();
    assert!(String::from_utf8_lossy(&ran.stdout).contains("ok. 1 passed"), "{ran:?}");
    Ok(())
}

fn zeros<const RANK: usize>(dtype: DType, shape: [usize; RANK]) -> Result<Tensor> {
    Tensor::zeros(&Device::cpu(), dtype, shape)
}

/// One element that stands for a whole tensor.
fn broadcast<'a, const RANK: usize>(one: &'a Tensor, shape: [usize; RANK]) -> Result<TensorView<'a>> {
    one.view().as_strided(shape, [0; RANK], 0)
}

#[test]
fn quantising_and_checking_report_that_memory_ran_out() -> Result<()> {
    under_the_cap(|| {
        // Each of these fits, but not beside one row in f32 or in f64.
        let row = zeros(F16, [1, 48 * MIB])?;
        refuses(QuantizedWeight::new(&row, Quantization::INT4), OutOfMemory, "host memory");
        let (mut codes, mut scales) = (zeros(I8, [1, 48 * MIB])?, zeros(F32, [1, 1])?);
        refuses(warploom::quantize_activations(&row, &mut codes, &mut scales), OutOfMemory, "host memory");
        refuses(Matmul::new(&row, row.t()).check(&zeros(F16, [1, 1])?), OutOfMemory, "host memory");

        let (one, ends) = (zeros(F32, [1])?, TensorView::placeholder(I32, [1 << 27])?);
        let experts = TensorView::placeholder(F32, [1])?.as_strided([1 << 27, 1, 1], [0; 3], 0)?;
        let grouped = Matmul::new(broadcast(&one, [1, 1])?, experts).groups(ends);
        refuses(grouped.tune(&"sim:sm_80".parse()?, 1), OutOfMemory, "host memory");
        Ok(())
    })
}

/// Memory runs out at another allocation each time, since another share of it is taken beforehand.
#[test]
fn work_succeeds_or_reports_that_memory_ran_out_however_much_is_left() -> Result<()> {
    const COUNT: usize = 1 << 18;
    under_the_cap(|| {
        let (random, one) = (&mut Random::new(1), zeros(BF16, [1])?);
        let (mut succeeded, mut failed) = (0, 0);
        for round in 0..60 {
            let [rows, k] = random.pick(&[[1, COUNT], [COUNT / 8, 8]]);
            let description = format!("v1 int8 bf16 {rows}x{k} group=32 scales=bf16 order");
            let size = QuantizedView::placeholder(Quantization::INT8.group_size(32), BF16, [rows, k])?
                .data()
                .shape()[0];
            let (data, x) = (zeros(U8, [size + (4 * k).next_multiple_of(128)])?, broadcast(&one, [rows, k])?);
            let (mut codes, mut scales) = (zeros(I8, [rows, k])?, zeros(F32, [k.div_ceil(128), rows])?);
            let (vector, sums) = (zeros(F32, [rows])?, zeros(BF16, [2, rows])?);
            // A little is always left, for the allocations whose size is fixed.
            let room = zeros(U8, [MIB / 4 + random.below(5 * MIB as u64) as usize])?;
            let mut ballast = Vec::with_capacity(16 * CAP);
            ballast.extend(std::iter::from_fn(|| zeros(U8, [MIB / 4]).ok()));
            drop(room);
            let outcome = match round % 4 {
                0 => QuantizedWeight::new(x, Quantization::INT4).map(drop),
                1 => QuantizedView::from_data(&description, &data)?.dequantize().map(drop),
                2 => warploom::quantize_activations(x, &mut codes, scales.view_mut().t()),
                _ => {
                    let product = Matmul::new(broadcast(&one, [2, k])?, x.t());
                    product.epilogue("acc, column_sum(acc)".parse()?).check_all([&sums, &vector]).map(drop)
                }
            };
            drop(ballast);
            match outcome {
                Ok(()) => succeeded += 1,
                Err(failure) if failure.kind() == OutOfMemory => failed += 1,
                Err(failure) => return Err(failure),
            }
        }
        assert!(succeeded >= 10 && failed >= 10, "{succeeded} succeeded and {failed} failed");
        Ok(())
    })
}

#[test]
fn of_an_input_that_lies_amid_the_output_only_the_elements_are_copied() -> Result<()> {
    const ROWS: usize = 10_000;
    under_the_cap(|| {
        // 156 MiB, so a copy of the span would not fit.
        let (mut c, w) = (zeros(F32, [ROWS, 4096])?, Tensor::random(&Device::cpu(), F32, [16, 16], 1)?);
        let a = Tensor::random(&Device::cpu(), F32, [ROWS, 16], 2)?;
        c.view_mut().narrow(1, 0..16)?.copy_from_bytes(a.as_bytes()?)?;
        let first = c.as_bytes_mut()?.as_mut_ptr();
        let cpu = Device::cpu();
        // SAFETY: the two blocks of columns lie within `c`, which nothing else uses meanwhile, and share no element.
        let (input, output) = unsafe {
            (
                TensorView::from_raw_parts(&cpu, first.cast(), F32, &[ROWS, 16], &[4096, 1])?,
                TensorViewMut::from_raw_parts(&cpu, first.add(64).cast(), F32, &[ROWS, 16], &[4096, 1])?,
            )
        };
        Matmul::new(input, &w).add(input).run_into(output)?;
        Matmul::new(&a, &w).add(&a).check(c.view().narrow(1, 16..32)?).map(drop)
    })
}

/// The inputs lie in the left half of each row of a matrix, with any strides, and the output in the right half.
#[test]
fn inputs_of_any_strides_may_lie_amid_the_output() -> Result<()> {
    const PITCH: isize = 64;
    let cpu = Device::cpu();
    for seed in 0..200 {
        let random = &mut Random::new(seed);
        let [batch, m, n, k] = [(); 4].map(|()| 1 + random.below(4) as usize);
        let before = Tensor::random(&cpu, F32, [PITCH as usize; 2], seed)?;
        let mut memory = before.to_device(&cpu)?;
        let first = memory.as_bytes_mut()?.as_mut_ptr().cast::<f32>();
        let shapes = [[batch, m, k], [batch, k, n], [batch, m, n]];
        let strides = shapes.map(|_| [(); 3].map(|()| random.pick(&[0, 1, -1, PITCH, -PITCH, 2 * PITCH])));
        let origin = 32 * PITCH as usize + 12;
        let [a, b, add] =
            [0, 1, 2].map(|input| before.view().as_strided(shapes[input], strides[input], origin));
        let want = Matmul::new(a?, b?).add(add?);

        // SAFETY: every view lies within `memory`, which nothing else uses meanwhile, and the output's is its own.
        let ([a, b, add], output) = unsafe {
            let input = |input: usize| {
                TensorView::from_raw_parts(
                    &cpu,
                    first.add(origin).cast(),
                    F32,
                    &shapes[input],
                    &strides[input],
                )
            };
            let (corner, strides) = (first.add(origin - 4 * PITCH as usize + 20), [4 * PITCH, PITCH, 1]);
            (
                [0, 1, 2].map(input),
                TensorViewMut::from_raw_parts(&cpu, corner.cast(), F32, &shapes[2], &strides)?,
            )
        };
        match Matmul::new(a?, b?).add(add?).run_into(output) {
            // One row of an output has no pitch by which it could be told from an input.
            Err(refusal) if batch * m == 1 => {
                assert!(refusal.to_string().contains("overlaps"), "seed {seed}")
            }
            outcome => {
                outcome?;
                want.check(memory.view().as_strided(
                    shapes[2],
                    [4 * PITCH, PITCH, 1],
                    origin - 4 * 64 + 20,
                )?)?;
            }
        }
    }
    Ok(())
}
