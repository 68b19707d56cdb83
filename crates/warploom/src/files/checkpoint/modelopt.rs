//! NVIDIA's Model Optimizer, whose config names an algorithm for the checkpoint or for each layer.

use warploom_core::DType::{E4M3, F32, I8, U8};
use warploom_core::{Result, error};

use super::floats::{self, Coverage};
use super::layer::{ACTIVATION_SCALES, Layer, SCALE_TYPES};
use super::settings::{Settings, Source, Vocabulary};
use crate::QuantizedWeight;

/// `config_groups` restates the algorithm in the terms of compressed-tensors. `pre_quant_scale` announces a tensor,
/// which is refused by its own name.
const KEYS: Vocabulary = Vocabulary {
    read: &[&["quant_algo"], &["group_size"], &["has_zero_point"]],
    implied: &[],
    ignored: &[
        "config_groups quantized_layers ignore exclude_modules producer quant_library pre_quant_scale",
        "kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version",
        "kv_cache_deployment_supported",
    ],
};

/// How a layer's weight is stored.
#[derive(Clone, Copy)]
enum Storage {
    Fp8(Coverage),
    Fp8Blocks,
    Int8,
    Nvfp4,
    Mxfp4,
}

const MX: Coverage = Coverage { columns: Some(32), ..Coverage::ROW };

/// Each algorithm that is read, its storage, and whether it rounds activations to fp8.
const ALGORITHMS: [(&str, Storage, bool); 12] = [
    ("fp8", Storage::Fp8(Coverage::TENSOR), true),
    ("fp8_per_channel_per_token", Storage::Fp8(Coverage::ROW), true),
    ("fp8_pb_wo", Storage::Fp8Blocks, false),
    ("mxfp8", Storage::Fp8(MX), true),
    ("w8a16", Storage::Int8, false),
    ("w8a8_sq_per_channel", Storage::Int8, false),
    ("nvfp4", Storage::Nvfp4, false),
    ("w4a16_nvfp4", Storage::Nvfp4, false),
    ("w4a8_nvfp4_fp8", Storage::Nvfp4, true),
    ("mxfp4", Storage::Mxfp4, false),
    ("w4a16_mxfp4", Storage::Mxfp4, false),
    ("w4a8_mxfp4_fp8", Storage::Mxfp4, true),
];

pub(super) fn schemes(sources: &[Source]) -> Result<Vec<Settings>> {
    let checkpoint = Settings::new(sources, &KEYS)?;
    if checkpoint.get("quant_algo") != "mixed_precision" {
        return Ok(vec![checkpoint]);
    }
    let mut schemes = Vec::new();
    for source in sources {
        for (_, layer) in source.members("quantized_layers")? {
            schemes.push(Settings::new([&layer], &KEYS)?);
        }
    }
    Ok(schemes)
}

pub(super) fn has_fp8_activations(scheme: &Settings) -> bool {
    algorithm(scheme).is_ok_and(|(_, has_fp8_activations)| has_fp8_activations)
}

fn algorithm(scheme: &Settings) -> Result<(Storage, bool)> {
    let name = scheme.one_of("quant_algo", &ALGORITHMS.map(|(name, ..)| name))?;
    let found = ALGORITHMS.into_iter().find(|&(known, ..)| Some(known) == name);
    found
        .map(|(_, storage, rounds)| (storage, rounds))
        .ok_or_else(|| error!(Io, "{}", scheme.cite("quant_algo")))
}

pub(super) fn import(layer: &Layer, scheme: &Settings) -> Result<QuantizedWeight> {
    let (storage, _) = algorithm(scheme)?;
    scheme.one_of("has_zero_point", &["false"])?;
    let second: &[_] = if matches!(storage, Storage::Nvfp4) { &[".weight_scale_2"] } else { &[] };
    layer.expect_only(&[&[".weight", ".weight_scale"], second, ACTIVATION_SCALES].concat())?;
    let scales = |dtypes| layer.part(".weight_scale", dtypes);
    match storage {
        Storage::Fp8(coverage) => {
            floats::scaled_bytes(&layer.part(".weight", &[E4M3])?, scales(floats::FP8_SCALES)?, coverage)
        }
        Storage::Fp8Blocks => {
            let size = if scheme.get("group_size").is_null() { Some(128) } else { scheme.group_size()? };
            let (codes, scales) =
                (layer.part(".weight", &[E4M3])?, scales(SCALE_TYPES)?.into_matrix_of_blocks());
            floats::scaled_bytes(&codes, scales, Coverage { rows: size, columns: size })
        }
        Storage::Int8 => {
            floats::scaled_bytes(&layer.part(".weight", &[I8])?, scales(SCALE_TYPES)?, Coverage::ROW)
        }
        Storage::Nvfp4 => {
            let (codes, whole) =
                (layer.part(".weight", &[U8])?, layer.part(".weight_scale_2", &[F32])?.only_number()?);
            floats::nvfp4(&codes, scales(&[E4M3])?, whole)
        }
        Storage::Mxfp4 => floats::mxfp4(&layer.part(".weight", &[U8])?, scales(&[U8])?),
    }
}
