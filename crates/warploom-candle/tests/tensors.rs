//! The adapter against candle's own operations, on its first GPU if it has one.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use warploom_candle::warploom::{
    Activation, Matmul, Quantization, QuantizedView, QuantizedWeight, TensorView,
};
use warploom_candle::{QMatMul, linear, matmul, product};

/// Small whole numbers, whose products are exact.
fn whole(shape: &[usize]) -> Result<Tensor> {
    let values = (0..shape.iter().product::<usize>()).map(|index| (index * index % 7) as f32 - 3.0);
    Tensor::from_iter(values, &Device::cuda_if_available(0)?)?.reshape(shape)
}

fn numbers(tensor: &Tensor) -> Result<(Vec<usize>, Vec<f32>)> {
    Ok((tensor.dims().to_vec(), tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?))
}

#[test]
fn views_of_every_float_type_multiply_as_their_copies_do() -> Result<()> {
    let all = whole(&[2, 9, 11])?;
    let views =
        |all: &Tensor| Result::Ok((all.narrow(1, 2, 5)?.narrow(2, 1, 7)?, all.get(1)?.narrow(1, 3, 7)?.t()?));
    let (a, b) = views(&all)?;
    let want = numbers(&a.contiguous()?.broadcast_matmul(&b.contiguous()?)?)?;
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F64] {
        let (a, b) = views(&all.to_dtype(dtype)?)?;
        let got = matmul(&a, &b)?;
        assert_eq!((got.dtype(), numbers(&got)?), (dtype, want.clone()));
    }
    Ok(())
}

#[test]
fn a_linear_layer_adds_its_bias_before_its_activation() -> Result<()> {
    let all = whole(&[10, 6])?;
    let (x, weight, bias) = (all.narrow(0, 0, 3)?, all.narrow(0, 3, 6)?, all.get(9)?);
    let want = x.matmul(&weight.t()?)?.broadcast_add(&bias)?.relu()?;
    assert_eq!(numbers(&linear(&x, &weight, Some(&bias), Some(Activation::Relu))?)?, numbers(&want)?);
    Ok(())
}

#[test]
fn a_quantised_weight_lives_in_a_tensor_of_bytes() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let values: Vec<_> = (0..4 * 32).map(|index| (index % 16) as f32 - 5.0).collect();
    let weight = QuantizedWeight::new(
        TensorView::from_slice(&values, [4, 32])?,
        Quantization::INT4.zero_points(true),
    )?;
    let (x, description) = (whole(&[3, 32])?, weight.view().description());
    let data = Tensor::new(weight.view().data().as_bytes()?, x.device())?;
    let got = product([&x, &data], |[x, data]| {
        Ok(Matmul::quantized(x, QuantizedView::from_data(&description, data)?))
    })?;
    assert_eq!(numbers(&got)?, numbers(&x.matmul(&Tensor::from_vec(values, (4, 32), x.device())?.t()?)?)?);
    Ok(())
}

#[test]
fn each_of_candle_s_quantised_types_keeps_its_values_and_multiplies() -> Result<()> {
    use GgmlDType::*;
    let (x, bias) = (whole(&[2, 3, 512])?, whole(&[12])?);
    let plain = Tensor::arange(0.0_f32, 12.0 * 512.0, x.device())?.sqr()?.sin()?.reshape((12, 512))?;
    let is_near = |got: Tensor, want: Tensor| {
        let [distance, size] = [(got - &want)?, want].map(|it| it.abs()?.max_all()?.to_scalar::<f32>());
        Result::Ok(distance? <= 1e-5 * size?)
    };
    for dtype in [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K] {
        let theirs = QTensor::quantize(&plain, dtype)?;
        let (ours, weight) = (QMatMul::from_qtensor(&theirs)?, theirs.dequantize(x.device())?);
        let ids = Tensor::new(&[11_u32, 0, 4], x.device())?;
        assert_eq!(numbers(&ours.embedding(&ids, DType::F32)?)?, numbers(&weight.index_select(&ids, 0)?)?);
        let sums = x.broadcast_matmul(&weight.t()?)?;
        assert!(is_near(ours.forward(&x)?, sums.clone())?, "{dtype:?}");
        assert!(is_near(
            ours.linear(&x, Some(&bias), Some(Activation::Relu))?,
            sums.broadcast_add(&bias)?.relu()?
        )?);
        assert!(is_near(ours.gated(&x, &ours, Activation::Swiglu)?, (sums.silu()? * sums)?)?);
    }
    let refusal =
        QMatMul::from_qtensor(&QTensor::quantize(&plain.to_device(&Device::Cpu)?, Q8K)?).unwrap_err();
    assert!(refusal.to_string().contains("blocks of Q8_K are not read"));
    Ok(())
}

#[test]
fn a_refusal_names_its_cause() -> Result<()> {
    let x = whole(&[2, 3])?;
    let cause = |result: Result<Tensor>| result.unwrap_err().to_string();
    assert!(cause(matmul(&x, &x)).contains("[2, 3] and [2, 3]"));
    assert!(
        cause(linear(&x, Var::from_tensor(&x)?.as_tensor(), None, None))
            .contains("tensor 1 records gradients")
    );
    let short = Tensor::zeros((2, 2), DType::I16, x.device())?;
    assert!(cause(matmul(&short, &x)).contains("multiplies bf16"));
    Ok(())
}
