//! Numbers that a caller gives keep their value or are refused, and `check` excuses no more than the manual says.

use warploom::DType::{BF16, E4M3, F16, F32};
use warploom::ErrorKind::{Internal, Invalid};
use warploom::{
    DType, Device, Expr, Matmul, Quantization, QuantizedView, QuantizedWeight, Result, Tensor, TensorView,
};
use warploom_core::random::Random;

use crate::refuses;

fn filled(dtype: DType, shape: &[usize], value: f64) -> Tensor {
    let values = vec![value; shape.iter().product()];
    TensorView::from_slice(&values, shape).unwrap().to_dtype(dtype).unwrap()
}

#[test]
fn any_integer_alpha_and_beta_keep_an_i64_product_exact() -> Result<()> {
    let (one, mut random) = (TensorView::from_slice(&[1_i64], [1, 1])?, Random::new(1));
    let ends = [(1 << 53) + 1, i64::MAX, i64::MIN, 0, 1];
    for factor in ends.into_iter().chain((0..200).map(|shift| random.bits() as i64 >> (shift % 64))) {
        assert_eq!(Matmul::new(one, one).integer_alpha(factor).run()?.to_vec::<i64>()?, [factor]);
        let added = Matmul::new(one, one).add(one).integer_beta(factor).run()?;
        assert_eq!(added.to_vec::<i64>()?, [factor.wrapping_add(1)]);
    }
    Ok(())
}

#[test]
fn a_number_that_the_epilogue_would_change_is_refused() -> Result<()> {
    let (integer, float) = (TensorView::from_slice(&[1_i64], [1, 1])?, filled(F32, &[1, 1], 1e15));
    assert_eq!(Matmul::new(integer, integer).alpha(2_f64.powi(62)).run()?.to_vec::<i64>()?, [1 << 62]);
    refuses(Matmul::new(integer, integer).alpha(2_f64.powi(63)).run(), Invalid, "does not fit");
    refuses("acc + 9223372036854775808".parse::<Expr>(), Invalid, "does not fit i64");
    refuses(Matmul::new(&float, &float).alpha(1e-50).run(), Invalid, "alpha is 1e-50, beyond");
    refuses(Matmul::new(&float, &float).add(&float).beta(1e39).run(), Invalid, "beta is 1e39, beyond");
    let beyond_f32 = QuantizedWeight::new(&filled(DType::F64, &[1, 32], 1e39), Quantization::INT8);
    refuses(beyond_f32, Invalid, "beyond f32's range");
    Ok(())
}

#[test]
fn the_check_does_not_excuse_a_weight_that_was_lost() -> Result<()> {
    let x = filled(F16, &[16, 1024], 100.0);
    let weight = QuantizedWeight::new(&filled(F32, &[8, 1024], 1e-5), Quantization::FP8)?;
    // Not even where the description claims that f16 can hold it.
    let claimed = weight.view().description().replace("bounded", "narrow");
    for weight in [weight.view(), QuantizedView::from_data(&claimed, weight.view().data())?] {
        let product = Matmul::quantized(&x, weight);
        product.check(&filled(F16, &[16, 8], 1.024))?;
        for wrong in [0.0, 1.03] {
            refuses(product.check(&filled(F16, &[16, 8], wrong)), Internal, "want 1.02");
        }
    }
    Ok(())
}

#[test]
fn the_check_excuses_flushed_operands_on_gfx90a_alone() -> Result<()> {
    for (dtype, tiny, huge) in [(F16, 1e-6, 1e4), (BF16, 1e-39, 1e37)] {
        let (a, b) = (filled(dtype, &[4, 16], tiny), filled(dtype, &[16, 4], huge));
        let result = |value, device: &str| filled(dtype, &[4, 4], value).to_device(&device.parse()?);
        Matmul::new(&a, &b).check(&result(0.0, "sim:gfx90a")?)?;
        refuses(Matmul::new(&a, &b).check(&result(1.0, "sim:gfx90a")?), Internal, "got 1.0");
        refuses(Matmul::new(&a, &b).check(&result(0.0, "sim:gfx942")?), Internal, "got 0.0");
    }
    Ok(())
}

#[test]
fn the_check_covers_the_reductions_of_an_empty_product() -> Result<()> {
    let (a, b) = (filled(F32, &[0, 4], 1.0), filled(F32, &[4, 3], 1.0));
    let product = Matmul::new(&a, &b).epilogue("acc, column_max(acc)".parse()?);
    let mut results = product.run_all()?;
    assert_eq!(product.check_all(&results)?.checked, 3);
    results[1] = Tensor::zeros(&Device::cpu(), F32, [3])?;
    refuses(product.check_all(&results), Internal, "want -inf");
    Ok(())
}

#[test]
fn only_a_weight_beyond_the_range_of_the_activations_is_multiplied_in_f32() -> Result<()> {
    let target = "sm_90a".parse()?;
    for (dtype, size, activations, is_fast) in [
        (F32, 1e-3, F16, true),
        (F32, 1e-5, F16, false),
        (F32, 1e-5, BF16, true),
        (BF16, 1e5, F16, false),
        (F16, 1e-7, F16, true),
        (F16, 0.02, BF16, true),
    ] {
        let weight = QuantizedWeight::new(&filled(dtype, &[128, 128], size), Quantization::FP8)?;
        let x = TensorView::placeholder(activations, [64, 128])?;
        let plan = Matmul::quantized(x, &weight).plan("atom=wgmma,loader=tma".parse()?).best_plan(&target);
        assert_eq!(plan.is_ok(), is_fast, "{activations} by {weight:?}: {plan:?}");
    }
    Ok(())
}

/// A tile that is repaired gets other last bits in all of its rows.
#[test]
fn a_tiny_element_has_no_tile_at_an_edge_repaired() -> Result<()> {
    let (device, cpu) = (Device::open("sim:sm_90a")?, Device::cpu());
    let (mut values, b) = (
        Tensor::random(&cpu, F32, [60, 128], 1)?.to_vec::<f32>()?,
        Tensor::random(&device, F32, [128, 60], 2)?,
    );
    let mut other_rows = |first: f32| -> Result<Vec<f32>> {
        values[0] = first;
        let a = Tensor::from_slice(&device, &values, [60, 128])?;
        let product = Matmul::new(&a, &b).plan("planes=yes,tile=64x64x32,swap=no".parse()?).run()?;
        Ok(product.to_vec::<f32>()?.split_off(60))
    };
    let ordinary = other_rows(1.0)?;
    assert!(other_rows(1e-12)? == ordinary && other_rows(f32::INFINITY)? != ordinary);
    Ok(())
}

#[test]
fn a_batch_invariant_row_is_scaled_alike_in_one_block_of_rows_and_in_two() -> Result<()> {
    for device in [Device::cpu(), "sim:sm_90a".parse()?] {
        let random = |dtype, shape: &[usize]| Tensor::random(&device, dtype, shape, 1);
        let (a, b, bias) = (random(E4M3, &[130, 128])?, random(E4M3, &[24, 128])?, random(F32, &[24])?);
        let (scale_a, scale_b) = (random(F32, &[2, 1])?, random(F32, &[1, 24])?);
        let first_rows = |m: usize| {
            let (a, scale_a) = (a.view().narrow(0, 0..m)?, scale_a.view().narrow(0, 0..m.div_ceil(128))?);
            let product = Matmul::new(a, b.t()).scales(scale_a, &scale_b).bias(&bias).batch_invariant(true);
            assert!(product.problem()?.is_block_scaled());
            product.out_dtype(F32).run()?.view().narrow(0, 0..5)?.to_bytes()
        };
        assert_eq!(first_rows(5)?, first_rows(130)?, "{device}");
    }
    Ok(())
}
