//! compressed-tensors, whose config has a scheme for each group of layers.

use warploom_core::DType::{E4M3, F32, I8, I32, I64, U8};
use warploom_core::{Code, DType, Result, ensure, error};

use super::floats::{self, Coverage};
use super::layer::{ACTIVATION_SCALES, Layer, Part, SCALE_TYPES};
use super::settings::{Settings, Source, Vocabulary};
use super::words::{Fields, code_of, in_order};
use super::{assemble, encoding};
use crate::QuantizedWeight;
use crate::quantized::Encoding;

const CHECKPOINT: Vocabulary = Vocabulary {
    read: &[&["format"]],
    implied: &[],
    ignored: &[
        "config_groups sparsity_config",
        "version ignore quantization_status global_compression_ratio kv_cache_scheme",
        "run_compressed dequantize use_optimized_inference",
    ],
};

/// A sparse weight that is stored densely just holds zeros.
const SPARSITY: Vocabulary = Vocabulary {
    read: &[&["format"]],
    implied: &[],
    ignored: &["targets ignore global_sparsity sparsity_structure registry_requires_subclass"],
};

const GROUP: Vocabulary = Vocabulary {
    read: &[&["format"]],
    implied: &[],
    ignored: &["weights targets input_activations output_activations"],
};

/// Set in a scheme whose `input_activations` are fp8.
const FP8_ACTIVATIONS: &str = "fp8 activations";

const WEIGHTS: Vocabulary = Vocabulary {
    read: &[
        &["num_bits"],
        &["type"],
        &["symmetric"],
        &["strategy"],
        &["group_size"],
        &["block_structure"],
        &["actorder"],
        &["dynamic"],
    ],
    implied: &[],
    ignored: &["observer observer_kwargs scale_dtype zp_dtype"],
};

pub(super) fn schemes(sources: &[Source]) -> Result<Vec<Settings>> {
    let (checkpoint, mut schemes) = (Settings::new(sources, &CHECKPOINT)?, Vec::new());
    for source in sources {
        if !source.values["sparsity_config"].is_null() {
            let sparsity = source.nested("sparsity_config", &source.values["sparsity_config"]);
            Settings::new([&sparsity], &SPARSITY)?.one_of("format", &["dense"])?;
        }
        for (_, group) in source.members("config_groups")? {
            let (scheme, weights) =
                (checkpoint.with(Settings::new([&group], &GROUP)?), &group.values["weights"]);
            if !weights.is_null() {
                let mut scheme = scheme.with(Settings::new([&group.nested("weights", weights)], &WEIGHTS)?);
                // No tensor would tell a layer of such a scheme from one of another.
                scheme.one_of("dynamic", &["false"])?;
                if scheme.get("format") == "pack-quantized" {
                    scheme.one_of("type", &["int"])?;
                }
                let inputs = &group.values["input_activations"];
                if inputs["type"] == "float" && inputs["num_bits"] == 8 {
                    scheme.set(FP8_ACTIVATIONS);
                }
                schemes.push(scheme);
            }
        }
    }
    Ok(schemes)
}

pub(super) fn has_fp8_activations(scheme: &Settings) -> bool {
    !scheme.get(FP8_ACTIVATIONS).is_null()
}

pub(super) fn import(layer: &Layer, scheme: &Settings) -> Result<QuantizedWeight> {
    const FORMATS: [&str; 8] = [
        "pack-quantized",
        "mxfp4-pack-quantized",
        "nvfp4-pack-quantized",
        "float-quantized",
        "int-quantized",
        "naive-quantized",
        "mxfp8-quantized",
        "mixed-precision",
    ];
    match scheme.one_of("format", &FORMATS)?.ok_or_else(|| error!(Io, "{}", scheme.cite("format")))? {
        "pack-quantized" => packed(layer, scheme),
        "mxfp4-pack-quantized" => mxfp4(layer, scheme),
        "nvfp4-pack-quantized" => nvfp4(layer, scheme),
        // The first mixed checkpoints gave their groups no formats of their own.
        "mixed-precision" if layer.has(".weight_packed") => match scheme.one_of("type", &["int", "float"])? {
            Some("float") if scheme.get("group_size") == 16 => nvfp4(layer, scheme),
            Some("float") => mxfp4(layer, scheme),
            _ => packed(layer, scheme),
        },
        _ => bytes(layer, scheme),
    }
}

/// What each scale covers. Without a strategy, the group's size implies one.
fn coverage(scheme: &Settings) -> Result<Coverage> {
    Ok(match scheme.one_of("strategy", &["tensor", "channel", "group", "block"])? {
        Some("tensor") => Coverage::TENSOR,
        None if scheme.get("group_size").is_null() => Coverage::TENSOR,
        Some("channel") => Coverage::ROW,
        Some("block") => Coverage::block(scheme, "block_structure")?,
        _ => Coverage { columns: scheme.group_size()?, ..Coverage::ROW },
    })
}

/// The layer's zero points, as elements of type `stored`, if its scheme calls for them.
///
/// Some versions save a symmetric layer's, which must all be 0.
fn zero_points(layer: &Layer, scheme: &Settings, stored: DType) -> Result<Option<Part>> {
    const ENDING: &str = ".weight_zero_point";
    if scheme.flag("symmetric")? == Some(false) {
        return layer.part(ENDING, &[stored]).map(Some);
    }
    match layer.optional(ENDING, &[I32, I8, E4M3])? {
        // Packed ones are stored with an offset, and only for a layer that is not symmetric.
        Some(zeros) if zeros.dtype() == I32 || zeros.bytes().iter().any(|&byte| byte != 0) => {
            Err(zeros.contradiction(format_args!("holds zero points, but the layer's scheme is symmetric")))
        }
        _ => Ok(None),
    }
}

/// Each column's group, and whether the scheme needs that. Some versions save an unused one as all -1.
fn order(layer: &Layer, scheme: &Settings) -> Result<(Option<Part>, bool)> {
    let order = scheme.one_of("actorder", &["group", "dynamic", "true", "weight", "static", "false"])?;
    let is_used = |indices: &Part| indices.bytes().iter().any(|&byte| byte != u8::MAX);
    let indices = layer.optional(".weight_g_idx", &[I32, I64])?.filter(is_used);
    Ok((indices, matches!(order, Some("group" | "dynamic" | "true"))))
}

/// Codes run along K within a row, and zero points along N. Both are signed, plus the default zero point.
fn packed(layer: &Layer, scheme: &Settings) -> Result<QuantizedWeight> {
    let codes = layer.part(".weight_packed", &[I32])?;
    let own = [".weight_packed", ".weight_scale", ".weight_shape", ".weight_zero_point", ".weight_g_idx"];
    layer.expect_only(&[&own[..], ACTIVATION_SCALES].concat())?;
    let shape = layer.part(".weight_shape", &[I32, I64])?;
    ensure!(shape.shape() == [2], Unsupported, "\"{}.weight_shape\" is not a matrix's", layer.stem);
    let (n, k) = (shape.number(0) as usize, shape.number(1) as usize);
    let (code, coverage) = (code_of(scheme, "num_bits")?, coverage(scheme)?);
    let (fields, pitch) = (Fields::of(code), k.div_ceil(Fields::of(code).count));
    let (codes, scales) = (codes.shaped(&[n, pitch])?, layer.part(".weight_scale", SCALE_TYPES)?);
    let encoding = encoding(code, coverage.columns, scales.dtype(), &[n, k])?;
    let (scales, groups) = (coverage.fit(scales, &encoding)?, encoding.groups());

    let zeros = zero_points(layer, scheme, I32)?;
    let zeros = zeros.map(|zeros| zeros.shaped(&[n.div_ceil(fields.count), groups])).transpose()?;
    let zeros = zeros.as_ref().map(Part::words);
    let zero = |row: usize, group: usize| Some(fields.get(zeros?(row / fields.count * groups + group), row));
    let (codes, (indices, needs_indices)) = (codes.words(), order(layer, scheme)?);
    in_order(
        Encoding { has_zeros: zeros.is_some(), ..encoding },
        indices,
        needs_indices,
        |row, k| fields.get(codes(row * pitch + k / fields.count), k),
        |row, group| (scales(row, group) as f32, zero(row, group).unwrap_or_default()),
    )
}

/// The codes of a layer of e2m1, which has this `strategy` and `group_size`, and no tensors but `own`.
fn four_bit_floats(
    layer: &Layer,
    scheme: &Settings,
    strategy: &'static str,
    group_size: &'static str,
    own: &[&str],
) -> Result<Part> {
    let codes = layer.part(".weight_packed", &[U8])?;
    layer.expect_only(&[&[".weight_packed", ".weight_scale"], own, ACTIVATION_SCALES].concat())?;
    for (name, only) in [
        ("num_bits", "4"),
        ("type", "float"),
        ("strategy", strategy),
        ("group_size", group_size),
        ("symmetric", "true"),
    ] {
        scheme.one_of(name, &[only])?;
    }
    scheme.one_of("actorder", &["weight", "static", "false"])?;
    Ok(codes)
}

fn mxfp4(layer: &Layer, scheme: &Settings) -> Result<QuantizedWeight> {
    floats::mxfp4(&four_bit_floats(layer, scheme, "group", "32", &[])?, layer.part(".weight_scale", &[U8])?)
}

/// The global scale divides.
fn nvfp4(layer: &Layer, scheme: &Settings) -> Result<QuantizedWeight> {
    let codes = four_bit_floats(layer, scheme, "tensor_group", "16", &[".weight_global_scale"])?;
    let divisor = layer.part(".weight_global_scale", &[F32])?.only_number()?;
    floats::nvfp4(&codes, layer.part(".weight_scale", &[E4M3])?, divisor.recip())
}

/// One e4m3 or i8 code a byte.
fn bytes(layer: &Layer, scheme: &Settings) -> Result<QuantizedWeight> {
    let is_float = scheme.one_of("type", &["int", "float"])? == Some("float");
    let codes = layer.part(".weight", if is_float { &[E4M3] } else { &[I8] })?;
    layer.expect_only(&[&[".weight", ".weight_scale", ".weight_zero_point"], ACTIVATION_SCALES].concat())?;
    scheme.one_of("num_bits", if is_float { &["8"] } else { &["4", "8"] })?;
    scheme.one_of("symmetric", if is_float { &["true"] } else { &["true", "false"] })?;
    scheme.one_of("actorder", &["weight", "static", "false"])?;
    let (coverage, zeros) = (coverage(scheme)?, zero_points(layer, scheme, I8)?);
    let scales = layer.part(".weight_scale", if is_float { floats::FP8_SCALES } else { SCALE_TYPES })?;
    let Some(zeros) = zeros else { return floats::scaled_bytes(&codes, scales, coverage) };

    let encoding = encoding(Code::Int8, coverage.columns, scales.dtype(), &codes.matrix()?)?;
    let (scales, zeros) = (coverage.fit(scales, &encoding)?, coverage.fit(zeros, &encoding)?);
    let zero = |row, group| (zeros(row, group) as i8).cast_unsigned() ^ Code::Int8.default_zero();
    assemble(
        Encoding { has_zeros: true, ..encoding },
        floats::rows_of_bytes(&codes, Code::Int8),
        |row, group| (scales(row, group) as f32, zero(row, group)),
    )
}
