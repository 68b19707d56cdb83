//! MXFP4 and NVFP4, and codes of a byte with a scale for each tensor, row or block.

use warploom_core::{Code, DType, Result, ensure, error};

use super::gptq::{CALIBRATION, SELECTION};
use super::layer::{ACTIVATION_SCALES, Layer, Part};
use super::settings::{Settings, Source, Vocabulary};
use super::{assemble, encoding};
use crate::QuantizedWeight;
use crate::quantized::{Encoding, from_e8m0};

/// The types that the scales of fp8 may have. U8 stands for bare exponents (E8M0).
pub(super) const FP8_SCALES: &[DType] = &[DType::F16, DType::BF16, DType::F32, DType::U8];

const MXFP4: Vocabulary =
    Vocabulary { read: &[], implied: &[], ignored: &["modules_to_not_convert dequantize"] };

/// The keys of transformers, vLLM and FBGEMM, and then of gptqmodel.
const FP8: Vocabulary = Vocabulary {
    read: &[
        &["activation_scheme"],
        &["weight_block_size"],
        &["scale_fmt"],
        &["fmt"],
        &["format", "checkpoint_format"],
        &["weight_scale_method"],
        &["weight_scale_semantics"],
        &["bits"],
        &["group_size"],
        &["sym"],
        &["desc_act"],
    ],
    implied: &[],
    ignored: &[
        "activation_scale_ub act_per_tensor weight_per_tensor kv_cache_scheme",
        "ignored_layers modules_to_convert dequantize pack_dtype dynamic",
        CALIBRATION,
        SELECTION,
    ],
};

pub(super) fn mxfp4_schemes(sources: &[Source]) -> Result<Vec<Settings>> {
    Ok(vec![Settings::new(sources, &MXFP4)?])
}

pub(super) fn fp8_schemes(sources: &[Source]) -> Result<Vec<Settings>> {
    let settings = Settings::new(sources, &FP8)?;
    for name in ["fmt", "format"] {
        settings.one_of(name, &["e4m3", "float8_e4m3fn", "fp8"])?;
    }
    for (name, only) in [("bits", "8"), ("group_size", "-1"), ("sym", "true"), ("desc_act", "false")] {
        settings.one_of(name, &[only])?;
    }
    for source in sources {
        for (pattern, Source { place, .. }) in source.members("dynamic")? {
            ensure!(pattern.starts_with("-:"), Unsupported, "{place} is not read, and may change the values");
        }
    }
    Ok(vec![settings])
}

/// gpt-oss's layout, `[experts, N, K / 32, 16]`. A lone expert's weight is `[N, K]`.
pub(super) fn import_mxfp4(layer: &Layer, _: &Settings) -> Result<QuantizedWeight> {
    layer.expect_only(&["_blocks", "_scales"])?;
    let codes = layer.part("_blocks", &[DType::U8])?;
    let [ref experts @ .., n, groups, 16] = *codes.shape() else {
        return Err(codes.misshapen("[.., N, K / 32, 16]"));
    };
    let scales = layer.part("_scales", &[DType::U8])?.shaped(&[experts, &[n, groups]].concat())?;
    microscaled(&[if experts == [1] { &[] } else { experts }, &[n, 32 * groups]].concat(), &codes, &scales)
}

/// A matrix of `codes`, two to a byte, with one of `exponents` for each 32.
pub(super) fn mxfp4(codes: &Part, exponents: Part) -> Result<QuantizedWeight> {
    let [n, bytes] = codes.matrix()?;
    microscaled(&[n, 2 * bytes], codes, &exponents.shaped(&[n, bytes.div_ceil(16)])?)
}

fn microscaled(shape: &[usize], codes: &Part, exponents: &Part) -> Result<QuantizedWeight> {
    let (encoding, exponents) = (encoding(Code::E2M1, Some(32), DType::BF16, shape)?, exponents.bytes());
    let scale = |row, group| (from_e8m0(exponents[row * encoding.groups() + group]), 0);
    assemble(encoding, |row, target| unpack_nibbles(codes, row, target), scale)
}

/// A matrix of `codes`, two to a byte, with one of `scales`, in e4m3, for each 16. All are multiplied by `whole`.
pub(super) fn nvfp4(codes: &Part, scales: Part, whole: f64) -> Result<QuantizedWeight> {
    let [n, bytes] = codes.matrix()?;
    let (k, spans) = (2 * bytes, bytes.div_ceil(8));
    let (encoding, scales) = (encoding(Code::Nvfp4, None, DType::F32, &[n, k])?, scales.shaped(&[n, spans])?);
    QuantizedWeight::from_rows(encoding, |row, unpacked| {
        unpack_nibbles(codes, row, &mut unpacked.codes[..k]);
        for (subscale, &stored) in unpacked.subscales.iter_mut().zip(&scales.bytes()[row * spans..][..spans])
        {
            *subscale = stored;
        }
        unpacked.scales[0] = whole as f32;
    })
}

/// Fills `target` with a `row` of `codes`, whose bytes hold two each, the even one low.
fn unpack_nibbles(codes: &Part, row: usize, target: &mut [u8]) {
    let stored = &codes.bytes()[row * target.len() / 2..];
    for (pair, byte) in target.as_chunks_mut().0.iter_mut().zip(stored) {
        *pair = [byte & 15, byte >> 4];
    }
}

/// How many rows and columns of a weight share one scale. `None` is all of them.
#[derive(Clone, Copy)]
pub(super) struct Coverage {
    pub(super) rows: Option<usize>,
    pub(super) columns: Option<usize>,
}

impl Coverage {
    pub(super) const TENSOR: Self = Self { rows: None, columns: None };
    pub(super) const ROW: Self = Self { rows: Some(1), columns: None };

    /// The block that the setting `name` gives. Partial blocks at the edges hide its size from the shapes.
    pub(super) fn block(settings: &Settings, name: &str) -> Result<Self> {
        match serde_json::from_value::<[usize; 2]>(settings.get(name).clone()) {
            Ok([rows, columns]) if rows > 0 && columns > 0 => {
                Ok(Self { rows: Some(rows), columns: Some(columns) })
            }
            _ => Err(error!(Io, "{}; it needs two sizes", settings.cite(name))),
        }
    }

    /// Checks that `part` has one element for each block of `weight`. The result gives the element for a row and a
    /// group.
    pub(super) fn fit(self, part: Part, weight: &Encoding) -> Result<impl Fn(usize, usize) -> f64 + use<>> {
        let (n, groups) = (weight.rows(), weight.groups());
        let rows = self.rows.unwrap_or(n);
        let shape = [n.div_ceil(rows), groups];
        // Packages differ in whether they keep the last axes when those have one element.
        let kept = part.shape().len().min(2);
        let kept = if shape[kept..].iter().all(|&size| size == 1) { kept } else { 2 };
        let part = part.shaped(&shape[..kept])?;
        Ok(move |row: usize, group: usize| part.number(row / rows * groups + group))
    }
}

/// Scales multiply, even under the name `weight_scale_inv`, unless gptqmodel's setting says that they divide.
pub(super) fn import_fp8(layer: &Layer, settings: &Settings) -> Result<QuantizedWeight> {
    let divides = settings.one_of("weight_scale_semantics", &["multiplier", "inverse"])? == Some("inverse");
    let ending =
        if divides || layer.has(".weight_scale_inv") { ".weight_scale_inv" } else { ".weight_scale" };
    layer.expect_only(&[&[".weight", ending], ACTIVATION_SCALES].concat())?;
    let codes = layer.part(".weight", &[DType::E4M3])?;
    let [n, _] = codes.matrix()?;
    settings.one_of("scale_fmt", &["float", "ue8m0"])?;
    let scales = layer.part(ending, FP8_SCALES)?;

    let has_blocks = !settings.get("weight_block_size").is_null();
    let methods: &[_] = if has_blocks { &["block"] } else { &["block", "row", "tensor"] };
    let coverage = match settings.one_of("weight_scale_method", methods)? {
        Some("tensor") => Coverage::TENSOR,
        Some("row") => Coverage::ROW,
        None if !has_blocks && scales.shape().iter().all(|&size| size == 1) => Coverage::TENSOR,
        None if !has_blocks && (scales.shape() == [n] || scales.shape() == [n, 1]) => Coverage::ROW,
        _ => Coverage::block(settings, "weight_block_size")?,
    };
    bytes(&codes, scales, coverage, divides)
}

/// A matrix of `codes` in e4m3 or i8, with no zero points, which `scales` multiply.
pub(super) fn scaled_bytes(codes: &Part, scales: Part, coverage: Coverage) -> Result<QuantizedWeight> {
    bytes(codes, scales, coverage, false)
}

fn bytes(codes: &Part, scales: Part, coverage: Coverage, divides: bool) -> Result<QuantizedWeight> {
    let ([n, k], are_exponents) = (codes.matrix()?, scales.dtype() == DType::U8);
    let dtype = match (divides, are_exponents) {
        // The reciprocal of a 16-bit scale needs more bits.
        (true, _) => DType::F32,
        (false, true) => DType::BF16,
        (false, false) => scales.dtype(),
    };
    let code = if codes.dtype() == DType::I8 { Code::Int8 } else { Code::E4M3 };
    let encoding = encoding(code, coverage.columns, dtype, &[n, k])?;
    let scales = coverage.fit(scales, &encoding)?;
    let scale = |row, group| {
        let scale =
            if are_exponents { from_e8m0(scales(row, group) as u8) } else { scales(row, group) as f32 };
        (if divides { scale.recip() } else { scale }, 0)
    };
    assemble(encoding, rows_of_bytes(codes, code), scale)
}

/// Copies a row of a matrix of `codes`. Adding the default zero point to an i8 flips its sign bit.
pub(super) fn rows_of_bytes(codes: &Part, code: Code) -> impl Fn(usize, &mut [u8]) + Sync {
    move |row, target| {
        let (stored, offset) = (&codes.bytes()[row * target.len()..], code.default_zero());
        target.iter_mut().zip(stored).for_each(|(target, stored)| *target = stored ^ offset);
    }
}
