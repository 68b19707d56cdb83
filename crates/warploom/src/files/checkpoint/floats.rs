//! MXFP4 and block-scaled fp8.

use serde_json::Value;
use warploom_core::{Code, DType, Result, error};

use super::assemble;
use super::layer::{Layer, Part};
use crate::QuantizedWeight;
use crate::quantized::Encoding;

/// gpt-oss's layout, `[experts, N, K / 32, 16]`. A lone expert's weight is `[N, K]`.
pub(super) fn mxfp4(layer: &Layer, _: &Value) -> Result<QuantizedWeight> {
    let codes = layer.part("_blocks", &[DType::U8])?;
    let [ref experts @ .., n, groups, 16] = *codes.shape() else {
        return Err(codes.misshapen("[.., N, K / 32, 16]"));
    };
    let scales = layer.part("_scales", &[DType::U8])?.shaped(&[experts, &[n, groups]].concat())?;
    microscaled(&[if experts == [1] { &[] } else { experts }, &[n, 32 * groups]].concat(), &codes, &scales)
}

/// Two codes to a byte, the even one low, and an exponent for each 32.
pub(super) fn microscaled(shape: &[usize], codes: &Part, scales: &Part) -> Result<QuantizedWeight> {
    let encoding = Encoding::plain(Code::E2M1, Some(32), DType::BF16, shape)?;
    let (codes, exponents, pitch) = (codes.bytes(), scales.bytes(), encoding.sizes().2 / 2);
    let row = |row: usize, target: &mut [u8]| {
        for (pair, byte) in target.as_chunks_mut().0.iter_mut().zip(&codes[row * pitch..]) {
            *pair = [byte & 15, byte >> 4];
        }
    };
    assemble(encoding, row, |row, group| (power_of_two(exponents[row * encoding.groups() + group]), 0))
}

/// What an E8M0 byte stands for, which a bf16 holds exactly.
fn power_of_two(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

/// The scales multiply, despite their name. The block's size comes from the config, since partial blocks at the edges
/// hide it from the shapes.
pub(super) fn fp8(layer: &Layer, settings: &Value) -> Result<QuantizedWeight> {
    let block = &settings["weight_block_size"];
    let size = |axis: usize| block[axis].as_u64().filter(|&size| size > 0).map(|size| size as usize);
    let refusal = || error!(Io, "its config has {block} for weight_block_size, which needs two sizes");
    let (rows, columns) = size(0).zip(size(1)).ok_or_else(refusal)?;
    let codes = layer.part(".weight", &[DType::E4M3])?;
    let [n, k] = codes.matrix()?;
    let scales = layer.part(".weight_scale_inv", &[DType::F32, DType::BF16, DType::F16])?;
    let encoding = Encoding::plain(Code::E4M3, Some(columns), scales.dtype(), &[n, k])?;
    let (codes, scales) = (codes.bytes(), scales.shaped(&[n.div_ceil(rows), encoding.groups()])?);
    let scale = |row: usize, group| (scales.number(row / rows * encoding.groups() + group) as f32, 0);
    assemble(encoding, |row, target| target.copy_from_slice(&codes[row * k..][..k]), scale)
}
