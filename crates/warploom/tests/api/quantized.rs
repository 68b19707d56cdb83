//! Quantised weights, scales and groups.

use warploom::DType::*;
use warploom::ErrorKind::{Invalid, Unsupported};
use warploom::{
    Activation, DType, Device, Matmul, Quantization, QuantizedView, QuantizedWeight, Result, Tensor,
    TensorView,
};
use warploom_core::fuzz;

use crate::refuses;

fn random(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    Tensor::random(&Device::cpu(), dtype, shape, seed).unwrap()
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(F64).unwrap().to_vec().unwrap()
}

fn placeholder(dtype: DType, shape: &[usize]) -> TensorView<'static> {
    TensorView::placeholder(dtype, shape).unwrap()
}

/// The root mean square of what quantising in `format` changes in `weight`.
fn error_of(weight: &Tensor, format: Quantization) -> Result<f64> {
    let (before, after) = (numbers(weight), numbers(&QuantizedWeight::new(weight, format)?.dequantize()?));
    Ok((before.iter().zip(after).map(|(x, y)| (x - y).powi(2)).sum::<f64>() / before.len() as f64).sqrt())
}

#[test]
fn each_format_has_the_error_that_its_bits_allow() -> Result<()> {
    let weight = random(F32, &[2, 9, 1000], 1);
    let bounds = "int4 0.1 int8 0.0064 mxfp4 0.116 fp8 0.024 nvfp4 0.09 q4_0 0.084 q4_1 0.077 q5_0 0.043 q5_1 0.039 \
                  q8_0 0.0055 q2_k 0.3 q3_k 0.16 q4_k 0.078 q5_k 0.04 q6_k 0.019 iq4_nl 0.08 iq4_xs 0.081";
    let bounds: Vec<_> = bounds.split_whitespace().collect();
    assert!(Quantization::names().eq(bounds.iter().step_by(2).copied()));
    let mut strays = Vec::new();
    for &[name, bound] in bounds.as_chunks().0 {
        let (error, bound) = (error_of(&weight, name.parse()?)?, bound.parse::<f64>().unwrap());
        strays.extend((!(0.8 * bound..bound).contains(&error)).then_some((name, error)));
    }
    assert_eq!(strays, []);
    Ok(())
}

/// Q4_0's rule gives the last code to a group's extreme, and rounds the others to nearest.
#[test]
fn int4_has_less_error_than_the_rule_of_q4_0_and_keeps_a_lone_weight() -> Result<()> {
    let weight = random(BF16, &[64, 256], 1);
    let squares = |group: &[f64]| {
        let scale =
            group.iter().fold(0.0, |peak: f64, &x| if x.abs() > peak.abs() { x } else { peak }) / -8.0;
        group.iter().map(|x| (x - scale * (x / scale).round().min(7.0)).powi(2)).sum::<f64>()
    };
    let by_the_rule = (numbers(&weight).chunks(32).map(squares).sum::<f64>() / (64.0 * 256.0)).sqrt();
    assert!(error_of(&weight, Quantization::INT4.group_size(32))? < 0.97 * by_the_rule);
    let lone = Tensor::from_slice(&Device::cpu(), &[1.0_f32, 0.0, 0.0, -3.0], [2, 2])?;
    assert_eq!(error_of(&lone, Quantization::INT4)?, 0.0);
    Ok(())
}

#[test]
fn zeros_stay_zeros_and_mxfp4_rounds_ties_to_even() -> Result<()> {
    let zeros = Tensor::zeros(&Device::cpu(), F16, [2, 40])?;
    for format in Quantization::names().map(str::parse).chain([Ok(Quantization::INT8.zero_points(true))]) {
        assert_eq!(numbers(&QuantizedWeight::new(&zeros, format?)?.dequantize()?), [0.0; 80]);
    }
    let ties = TensorView::from_slice(&[0.25_f32, 0.75, -1.25, 1.75, 2.5, -3.5, 5.0, 7.0], [1, 8])?;
    let rounded = QuantizedWeight::new(ties, Quantization::MXFP4)?.dequantize()?;
    assert_eq!(numbers(&rounded), [0.0, 1.0, -1.0, 2.0, 2.0, -4.0, 4.0, 6.0]);
    Ok(())
}

#[test]
fn a_quantised_product_is_that_of_the_dequantised_weight() -> Result<()> {
    let formats =
        [Quantization::INT4.zero_points(true), Quantization::INT8, Quantization::MXFP4, Quantization::FP8];
    for (format, shape) in
        formats.into_iter().flat_map(|format| [(format, &[300][..]), (format, &[2, 5, 300])])
    {
        let (x, bias) = (random(BF16, shape, 1), random(F32, &[38], 2));
        let weight = QuantizedWeight::new(&random(BF16, &[38, 300], 3), format)?;
        let plain = weight.dequantize()?;
        for interleaved in [false, true] {
            let [quantized, plain] = [Matmul::quantized(&x, &weight), Matmul::new(&x, plain.t())]
                .map(|product| product.bias(&bias).activation(Activation::Swiglu).interleaved(interleaved));
            plain.check(&quantized.run()?)?;
            quantized.check(&plain.run()?)?;
        }
    }
    Ok(())
}

#[test]
fn stacked_experts_each_multiply_their_own_rows() -> Result<()> {
    let experts = [1, 2, 3]
        .map(|seed| QuantizedWeight::new(&random(F16, &[20, 70], seed), Quantization::INT4).unwrap());
    let (x, stacked) = (random(F16, &[12, 70], 4), QuantizedWeight::stack(&experts)?);
    let y = Matmul::quantized(&x, &stacked).groups(TensorView::from_slice(&[2, 3, 10], [3])?).run()?;
    for (expert, rows) in experts.iter().zip([0..2, 2..3, 3..10]) {
        let weight = expert.dequantize()?;
        Matmul::new(x.view().narrow(0, rows.clone())?, weight.t()).check(y.view().narrow(0, rows)?)?;
    }
    assert_eq!(numbers(&y)[10 * 20..], [0.0; 2 * 20]);
    Ok(())
}

#[test]
fn scales_of_gathered_rows_go_with_them() -> Result<()> {
    let (a, b) = (TensorView::from_slice(&[1_i8, 2], [2, 1])?, TensorView::from_slice(&[3_i8], [1, 1])?);
    let (scale_a, scale_b) =
        (TensorView::from_slice(&[10_f32, 20.0], [2, 1])?, TensorView::from_slice(&[0.5_f32], [])?);
    let y = Matmul::new(a, b)
        .scales(scale_a, scale_b)
        .gather_rows(TensorView::from_slice(&[1, 0], [2])?)
        .run()?;
    assert_eq!((y.dtype(), numbers(&y)), (BF16, vec![60.0, 15.0]));
    Ok(())
}

#[test]
fn a_weight_is_rebuilt_from_its_data_and_from_nothing_else() -> Result<()> {
    let weight = QuantizedWeight::new(&random(BF16, &[5, 200], 1), Quantization::INT4.zero_points(true))?;
    let (description, data) = (weight.view().description(), weight.view().data());
    assert_eq!(description, "v1 int4 bf16 5x200 group=128 scales=bf16 zeros narrow");
    let rebuilt = QuantizedView::from_data(&format!("{description}\r\n"), data)?;
    assert_eq!(numbers(&rebuilt.dequantize()?), numbers(&weight.dequantize()?));
    for (old, new) in [("v1", "v2"), ("zeros", "zeros sparse"), ("int4", "fp8"), ("4 bf16", "4 i32")] {
        refuses(QuantizedView::from_data(&description.replace(old, new), data), Invalid, "quantise it again");
    }
    refuses(QuantizedView::from_data(&description, data.narrow(0, 0..128)?), Invalid, "u8 [128]");
    refuses(QuantizedView::from_data(&description.replace("200", "400"), data), Invalid, "contiguous bytes");
    Ok(())
}

/// Users save weights, so these numbers must never change. Each weighs every element by its place.
#[test]
fn saved_data_of_version_1_keeps_its_meaning() -> Result<()> {
    for (description, bytes, want) in [
        ("v1 int4 f32 2x5x200 group=128 scales=f16 zeros", 1408, -325149395.1074219),
        ("v1 int4 f32 3x2200 group=2208 scales=bf16", 3584, -34982830.18847656),
        ("v1 int8 f32 17x70 group=32 scales=f32 zeros", 2176, -34922951.38152799),
        ("v1 fp8 f32 3x200 group=128 scales=f32", 896, 2884475.0095248655),
        ("v1 mxfp4 f32 3x70 group=32 scales=bf16", 384, -1841.7579345703125),
    ] {
        // Bytes that make scales of a moderate size in every type.
        let data: Vec<_> =
            (0..bytes).map(|index| [index * 37 % 251, 0x3c + index % 5][index % 2] as u8).collect();
        let weight = QuantizedView::from_data(description, TensorView::from_slice(&data, [bytes])?)?;
        let placed = numbers(&weight.dequantize()?).into_iter().zip(1..);
        let sum: f64 = placed.filter(|(x, _)| !x.is_nan()).map(|(x, place)| x * f64::from(place)).sum();
        assert_eq!(sum, want, "{description}");
    }
    Ok(())
}

#[test]
fn what_cannot_be_quantised_is_refused() -> Result<()> {
    let new = |dtype, shape: &[usize], format| QuantizedWeight::new(&random(dtype, shape, 0), format);
    refuses(new(I8, &[4, 64], Quantization::INT4), Invalid, "holds i8");
    refuses(new(F32, &[64], Quantization::INT4), Invalid, "[.., N, K]");
    refuses(new(F32, &[0, 64], Quantization::INT4), Invalid, "not empty");
    refuses(new(F32, &[4, 64], Quantization::INT4.group_size(48)), Invalid, "multiple of 32");
    refuses(new(F32, &[4, 64], Quantization::INT4.group_size(0)), Invalid, "multiple of 32");
    refuses(new(F32, &[4, 64], Quantization::MXFP4.group_size(64)), Invalid, "groups of 32");
    refuses(new(F32, &[4, 64], Quantization::FP8.zero_points(true)), Invalid, "zero points");
    refuses("nf4".parse::<Quantization>(), Invalid, "int4, int8, mxfp4, fp8, nvfp4, q4_0");
    refuses(new(F32, &[4, 512], "q4_k".parse::<Quantization>()?.group_size(64)), Invalid, "groups of 256");
    for name in ["q4_0", "q4_1", "q4_k", "q6_k"] {
        let huge = TensorView::from_slice(&[1.0_f32, 2.0, -1e12, 3.0], [2, 2])?;
        refuses(QuantizedWeight::new(huge, name.parse()?), Invalid, &format!("beyond {name}'s range"));
    }
    for bad in [f32::NAN, -f32::NAN, f32::NEG_INFINITY] {
        let weight = [1.0, 2.0, bad, 3.0];
        refuses(
            QuantizedWeight::new(TensorView::from_slice(&weight, [2, 2])?, Quantization::INT4),
            Invalid,
            "row 1",
        );
    }
    Ok(())
}

#[test]
fn what_does_not_fit_a_quantised_weight_is_refused() -> Result<()> {
    let weight = |format| QuantizedView::placeholder(format, BF16, [8, 256]);
    let (gate, other) = (weight(Quantization::INT4)?, weight(Quantization::INT8)?);
    let product = |dtype, k| Matmul::quantized(placeholder(dtype, &[2, k]), gate);
    refuses(product(BF16, 128).output_shape(), Invalid, "[2, 128] and [256, 8]");
    refuses(product(F64, 256).output_shape(), Invalid, "takes f16, bf16 or f32");
    let gated = product(BF16, 256).activation(Activation::Swiglu);
    refuses(gated.clone().up_quantized(other).output_shape(), Invalid, "up is v1 int8");
    refuses(gated.up(placeholder(U8, &[128, 8])).output_shape(), Invalid, "only one of");
    refuses(QuantizedWeight::stack([gate, other]), Invalid, "weight 1 is v1 int8");
    Ok(())
}

#[test]
fn scales_and_offsets_of_the_wrong_shape_are_refused_with_the_right_ones() {
    let product = |dtype, b: &[usize]| Matmul::new(placeholder(dtype, &[5, 300]), placeholder(dtype, b));
    let scaled = |a: &[usize], b: &[usize]| {
        product(E4M3, &[300, 200]).scales(placeholder(F32, a), placeholder(F32, b))
    };
    assert_eq!(scaled(&[5, 3], &[3, 2]).output_shape(), Ok(vec![5, 200]));
    refuses(scaled(&[5, 2], &[3, 2]).output_shape(), Invalid, "[5, 1], [5, 3] or [1, 3]");
    refuses(scaled(&[3], &[3, 2]).output_shape(), Invalid, "scale_a has shape [3]");
    refuses(scaled(&[5, 3], &[2, 3]).output_shape(), Invalid, "[1, 200], [3, 200] or [3, 2]");
    refuses(scaled(&[2, 5, 3], &[3, 2]).output_shape(), Invalid, "does not broadcast");
    refuses(scaled(&[5, 3], &[3, 2]).activation(Activation::Swiglu).prepare(), Unsupported, "[3, 200]");
    let (one, half) = (placeholder(F32, &[]), placeholder(F16, &[]));
    refuses(product(BF16, &[300, 8]).scales(one, one).output_shape(), Invalid, "hold bf16");
    refuses(product(I8, &[300, 8]).scales(one, half).output_shape(), Invalid, "scale_b holds f16");

    let grouped = |dtype, ends: &[usize]| product(E4M3, &[3, 300, 8]).groups(placeholder(dtype, ends));
    refuses(grouped(I64, &[3]).output_shape(), Invalid, "a vector of i32");
    refuses(grouped(I32, &[4]).output_shape(), Invalid, "there are 4 offsets");
    refuses(
        grouped(I32, &[3]).scales(one, placeholder(F32, &[3, 8])).output_shape(),
        Invalid,
        "axis for the groups",
    );
}

#[test]
fn a_damaged_description_is_refused_or_gives_a_weight_that_multiplies() {
    let samples = [
        "v1 int4 bf16 5x200 group=128 scales=bf16 zeros moderate",
        "v1 fp8 f16 2x3x64 group=32 scales=f32",
        "v1 int8 f32 4x64 group=32 scales=f16 zeros order",
        "v1 q3_k f32 3x300 group=256 scales=f16 narrow",
    ];
    let noise = random(F32, &[1024], 1);
    let multiply = |description: &str| {
        // The data's size is a multiple of 128 bytes, and only the right one is taken.
        let of_size = |size: usize| {
            QuantizedView::from_data(description, TensorView::from_slice(&noise.as_bytes()?[..size], [size])?)
        };
        let weight = (128..=4096).step_by(128).map(of_size).reduce(Result::or).unwrap()?;
        weight.dequantize()?;
        Matmul::quantized(&random(F16, &weight.shape()[weight.shape().len() - 1..], 2), weight).run()
    };
    let damaged = fuzz::damaged_text(
        &samples,
        "x int mxfp nvfp q k fp f bf i u e4m3 zeros order moderate bounded narrow",
        1000,
    );
    assert!(damaged.filter(|text| fuzz::is_taken(&multiply(text), text)).count() > 20);
}

/// The CPU takes 4-bit codes 128 at a time where both the groups and K allow, and otherwise 32 at a time.
#[test]
fn a_few_rows_meet_each_4_bit_code_whatever_the_group_and_the_depth() -> Result<()> {
    let int4 = Quantization::INT4.zero_points(true);
    for format in [int4.group_size(32), int4.group_size(64), int4, int4.whole_rows(), Quantization::MXFP4] {
        for (dtype, k) in [(BF16, 128), (BF16, 250), (BF16, 288), (BF16, 384), (F16, 384)] {
            let (x, weight) = (random(dtype, &[3, k], 1), random(dtype, &[21, k], 2));
            let weight = QuantizedWeight::new(&weight, format)?;
            let got = numbers(&Matmul::quantized(&x, &weight).out_dtype(F32).run()?);
            let (x, weight) = (numbers(&x), numbers(&weight.dequantize()?));
            for (index, got) in got.into_iter().enumerate() {
                let pairs = x[index / 21 * k..][..k].iter().zip(&weight[index % 21 * k..]);
                let want: f64 = pairs.map(|(x, weight)| x * weight).sum();
                assert!((got - want).abs() < 1e-4, "{format:?}, {dtype}, K = {k}: {got}, not {want}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_gated_weight_with_long_runs_of_codes_has_a_plan_where_shared_memory_is_small() -> Result<()> {
    let weight = QuantizedWeight::new(&random(F32, &[1024, 512], 1), "q2_k".parse::<Quantization>()?)?;
    for (target, dtype, rows) in [("sm_75", BF16, 3), ("vulkan", F32, 700)] {
        let product = Matmul::quantized(TensorView::placeholder(dtype, [rows, 512])?, &weight);
        product.activation(Activation::Swiglu).best_plan(&target.parse()?)?;
    }
    Ok(())
}
