//! Prepared products with quantised weights.

use warploom::DType::{BF16, F32};
use warploom::ErrorKind::Invalid;
use warploom::{Activation, Device, Matmul, Quantization, QuantizedWeight, Result, Tensor};

use crate::refuses;

/// A weight of 16 x 64 whose elements are about `size`.
fn weight(device: &Device, format: Quantization, size: f32, seed: u64) -> Result<QuantizedWeight> {
    let mut plain = Tensor::random(&Device::cpu(), F32, [16, 64], seed)?;
    plain.as_mut_slice::<f32>()?.iter_mut().for_each(|element| *element *= size);
    QuantizedWeight::new(&plain.to_dtype(BF16)?, format.group_size(32))?.to_device(device)
}

#[test]
fn a_launch_takes_any_quantised_weight_with_the_prepared_parts() -> Result<()> {
    for device in [Device::cpu(), Device::open("sim:sm_80")?] {
        let (x, bias) = (Tensor::random(&device, BF16, [3, 64], 1)?, Tensor::random(&device, BF16, [16], 2)?);
        let mut y = Tensor::zeros(&device, BF16, [3, 16])?;
        let first = weight(&device, Quantization::INT4, 1.0, 3)?;
        let prepared = Matmul::quantized(&x, &first).bias(&bias).prepare()?;
        // The last two need another kernel: one for its scales' range, and one for its codes.
        for (format, size) in
            [(Quantization::INT4, 1.0), (Quantization::INT4, 1e35), (Quantization::MXFP4, 1.0)]
        {
            let other = weight(&device, format, size, 4)?;
            prepared.launch(&x, &other, &[bias.view()], &mut y)?;
            assert_eq!(y.to_bytes()?, Matmul::quantized(&x, &other).bias(&bias).run()?.to_bytes()?);
        }

        let offset = weight(&device, Quantization::INT4.zero_points(true), 1.0, 5)?;
        refuses(prepared.launch(&x, &offset, &[bias.view()], &mut y), Invalid, "zeros");
        refuses(prepared.launch(&x, &x, &[bias.view()], &mut y), Invalid, "b is a plain tensor");
        refuses(prepared.launch(&x, &first, &[], &mut y), Invalid, "1 epilogue operands, not 0");
        let wider = weight(&device, Quantization::INT8, 1.0, 5)?;
        refuses(prepared.launch(&x, &wider, &[bias.view()], &mut y), Invalid, "was prepared as");
    }
    Ok(())
}

#[test]
fn a_gated_launch_takes_the_gate_and_up_as_a_pair() -> Result<()> {
    for device in [Device::cpu(), Device::open("sim:sm_80")?] {
        let (x, shift) =
            (Tensor::random(&device, BF16, [3, 64], 1)?, Tensor::random(&device, BF16, [16], 2)?);
        let mut y = Tensor::zeros(&device, BF16, [3, 16])?;
        let format = Quantization::INT4.zero_points(true);
        let (one, two) = (weight(&device, format, 1.0, 3)?, weight(&device, format, 1.0, 4)?);
        let epilogue = warploom::Expr::acc().activate(Activation::Swiglu) + warploom::Expr::named("shift");
        let product = |gate, up| {
            Matmul::quantized(&x, gate).operand("shift", &shift).up_quantized(up).epilogue(epilogue.clone())
        };

        let prepared = product(&one, &two).prepare()?;
        prepared.launch(&x, (&two, &one), &[shift.view()], &mut y)?;
        assert_eq!(y.to_bytes()?, product(&two, &one).run()?.to_bytes()?);
        refuses(prepared.launch(&x, &one, &[shift.view()], &mut y), Invalid, "a gate and an up");
    }
    Ok(())
}
