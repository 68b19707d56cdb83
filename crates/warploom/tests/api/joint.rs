//! Siblings, and sums of products.

use warploom::DType::{self, BF16, F16, F32};
use warploom::ErrorKind::{Invalid, Unsupported};
use warploom::{Device, Matmul, Quantization, QuantizedView, Result, Siblings, Target, Tensor, TensorView};

use crate::refuses;

fn blank(dtype: DType, shape: [usize; 2]) -> TensorView<'static> {
    TensorView::placeholder(dtype, shape).unwrap()
}

fn linear(m: usize, n: usize, k: usize) -> Matmul<'static> {
    Matmul::new(blank(BF16, [m, k]), blank(BF16, [n, k]).t())
}

fn int4(m: usize, n: usize, k: usize) -> Matmul<'static> {
    Matmul::quantized(
        blank(BF16, [m, k]),
        QuantizedView::placeholder(Quantization::INT4, BF16, [n, k]).unwrap(),
    )
}

#[test]
fn a_layers_three_projections_take_one_main_kernel_on_every_target() -> Result<()> {
    let hopper = [(1, false), (16, false), (4096, false), (1, true), (16, true)].map(|it| ("sm_90a", it));
    let others = ["sm_80", "gfx942", "vulkan"].map(|name| (name, (512, false)));
    for (name, (m, is_int4)) in hopper.into_iter().chain(others) {
        let product = |n| if is_int4 { int4(m, n, 4096) } else { linear(m, n, 4096) };
        let scattered = product(1024)
            .epilogue("scatter(acc, (column // 128 * 4096 + row) * 128 + column % 128)".parse()?);
        let siblings = Siblings::new([product(4096).bias(blank(BF16, [1, 4096])), product(1024), scattered])?;
        let mut names: Vec<_> =
            siblings.emit(&name.parse()?)?.into_iter().map(|kernel| kernel.name).collect();
        names.retain(|kernel| name == "sm_90a" || kernel != "add_slices");
        assert_eq!(names, ["gemm"], "{m} rows on {name}");
    }
    Ok(())
}

#[test]
fn siblings_share_the_kernels_around_the_main_one_too() -> Result<()> {
    let plan: warploom::Plan = "split=4,reduce=global".parse()?;
    let kernels =
        Siblings::new([256, 64].map(|n| linear(4, n, 1024).plan(plan.clone())))?.emit(&"sm_80".parse()?)?;
    assert_eq!(Vec::from_iter(kernels.iter().map(|kernel| &kernel.name)), ["gemm", "add_slices"]);
    Ok(())
}

#[test]
fn batch_invariant_siblings_stay_apart_if_their_joint_width_would_change_their_slices() -> Result<()> {
    let kernels = |widths: [usize; 2]| {
        let siblings = Siblings::new(widths.map(|n| linear(16, n, 4096).batch_invariant(true)))?;
        siblings.emit(&"sm_90a".parse()?).map(|kernels| kernels.len())
    };
    assert_eq!((kernels([6144, 4096])?, kernels([2048, 1024])? > 1), (1, true));
    Ok(())
}

#[test]
fn an_adapter_and_input_gradients_take_one_kernel_on_hopper() -> Result<()> {
    let target: Target = "sm_90a".parse()?;
    for m in [1, 16, 4096] {
        let adapted = linear(m, 4096, 4096).plus(blank(BF16, [m, 8]), blank(BF16, [4096, 8]).t());
        assert_eq!(adapted.emit(&target)?.len(), 1);
    }
    let [dq, dk] = [4096, 1024].map(|k| (blank(BF16, [4096, k]), blank(BF16, [k, 4096])));
    assert_eq!(Matmul::new(dq.0, dq.1).plus(dk.0, dk.1).plus(dk.0, dk.1).emit(&target)?.len(), 1);
    Ok(())
}

#[test]
fn a_sum_is_rounded_once() -> Result<()> {
    for device in ["cpu", "sim:sm_90a", "sim:gfx942"] {
        let device: Device = device.parse()?;
        let full = |value: f32, shape: [usize; 2]| {
            Tensor::from_slice(&Device::cpu(), &vec![value; shape[0] * shape[1]], shape)?
                .to_dtype(BF16)?
                .to_device(&device)
        };
        // Rounded to bf16, the first term would be 2048.
        let (ones, w, b) = (full(1.0, [2, 2056])?, full(1.0, [8, 2056])?, full(-1.0, [8, 2056])?);
        let term = |weight, k| {
            Ok::<_, warploom::Error>((
                ones.view().narrow(1, 0..k)?,
                Tensor::view(weight).narrow(1, 0..k)?.t(),
            ))
        };
        let ([first, second], want) = ([term(&w, 2056)?, term(&b, 2040)?], [16.0; 16]);
        let sum = Matmul::new(first.0, first.1).plus(second.0, second.1).run()?;
        assert_eq!(sum.to_device(&Device::cpu())?.to_dtype(F32)?.to_vec::<f32>()?, want, "{device}");
    }
    Ok(())
}

#[test]
fn weights_that_differ_in_k_or_type_are_refused_with_both() {
    let beside = |other| Siblings::new([linear(4, 8, 128), other]);
    refuses(
        beside(linear(4, 8, 64)),
        Invalid,
        "weight 1 is bf16 with K = 64, but weight 0 is bf16 with K = 128",
    );
    refuses(
        beside(Matmul::new(blank(BF16, [4, 128]), blank(F16, [128, 8]))),
        Invalid,
        "f16 with K = 128, but weight 0 is bf16",
    );
    refuses(beside(int4(4, 8, 128)), Invalid, "int4");
    refuses(Siblings::new([]), Invalid, "no weight");

    let plus = |a, b| linear(4, 8, 128).plus(a, b).outputs();
    refuses(
        plus(blank(BF16, [4, 16]), blank(F16, [16, 8])),
        Invalid,
        "bf16 by f16, but the first multiplies bf16 by bf16",
    );
    refuses(plus(blank(BF16, [4, 16]), blank(BF16, [8, 8])), Invalid, "A has 16 columns and B has 8 rows");
    refuses(
        plus(blank(BF16, [4, 16]), blank(BF16, [16, 9])),
        Invalid,
        "shape [4, 9], but the first has [4, 8]",
    );
    let sum = linear(4, 8, 128).plus(blank(BF16, [4, 16]), blank(BF16, [16, 8]));
    refuses(sum.clone().up(blank(BF16, [128, 8])).outputs(), Invalid, "every product of the sum has an up");
    refuses(sum.gather_rows(blank(DType::I32, [1, 4])).outputs(), Unsupported, "no gathered rows");
}
