//! Quantised layers of published checkpoints. `docs/quantized.md` lists the formats.

mod floats;
mod integers;
mod layer;

use std::path::Path;

use serde_json::Value;
use warploom_core::{Result, ensure, error};

use super::{ArrayFile, Shards, about, choose, json, within};
use crate::QuantizedWeight;
use crate::quantized::Encoding;
use layer::Layer;

/// Reads one layer, given the checkpoint's settings.
type Importer = fn(&Layer, &Value) -> Result<QuantizedWeight>;

/// Each method, the tensor that marks its layers, and its importer.
const METHODS: [(&str, &str, Importer); 5] = [
    ("gptq", ".qweight", integers::gptq),
    ("awq", ".qweight", integers::awq),
    ("compressed-tensors", ".weight_packed", integers::compressed_tensors),
    ("mxfp4", "_blocks", floats::mxfp4),
    ("fp8", ".weight_scale_inv", floats::fp8),
];

/// Reads the layer called `name`, such as `model.layers.0.mlp.up_proj`, from a GPTQ, AWQ, compressed-tensors, MXFP4
/// or block-scaled fp8 checkpoint. Only that layer's bytes are read, and the result is on the CPU.
///
/// `checkpoint` is a folder with `config.json` and safetensors files, or one such file or index in it.
pub fn load_quantized(checkpoint: impl AsRef<Path>, name: &str) -> Result<QuantizedWeight> {
    let path = checkpoint.as_ref();
    load(path, name).map_err(|error| about(path, &error))
}

impl ArrayFile {
    /// Whether `name` is that of a layer for [`load_quantized`], whose arrays' names go on from it.
    #[doc(hidden)]
    pub fn has_quantized(&self, name: &str) -> bool {
        let (names, stem) = (self.names(), name.strip_suffix(".weight").unwrap_or(name));
        METHODS.iter().any(|(_, mark, _)| names.contains(&format!("{stem}{mark}")))
    }
}

fn load(path: &Path, name: &str) -> Result<QuantizedWeight> {
    let shards = Shards::open(path)?;
    let (method, settings) = settings(shards.folder())?;
    let Some(&(_, mark, import)) = METHODS.iter().find(|(known, ..)| known.eq_ignore_ascii_case(&method))
    else {
        let known = METHODS.map(|(known, ..)| known).join(", ");
        return Err(error!(Unsupported, "its quant_method is {method:?}; those that are read are {known}"));
    };
    let layers: Vec<_> = shards.names().filter_map(|tensor| tensor.strip_suffix(mark)).collect();
    ensure!(!layers.is_empty(), Io, "its config says {method}, but no tensor's name ends in {mark}");
    let stem = [mark, ".weight"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
    let is_plain =
        !layers.contains(&stem) && shards.names().any(|it| it.strip_suffix(".weight") == Some(stem));
    ensure!(!is_plain, Invalid, "{stem:?} is not quantised; read its .weight as a plain array");
    import(&Layer { shards: &shards, stem: choose(layers, Some(stem))? }, &settings)
}

/// The method and its settings. Before `config.json` held them, GPTQ and AWQ each had a file of their own.
fn settings(folder: &Path) -> Result<(String, Value)> {
    let places = [
        ("config.json", "/quantization_config", None),
        ("config.json", "/text_config/quantization_config", None),
        ("quantize_config.json", "", Some("gptq")),
        ("quant_config.json", "", Some("awq")),
    ];
    for (file, pointer, implied) in places.into_iter().filter(|(file, ..)| folder.join(file).exists()) {
        let config = json::config(&folder.join(file)).map_err(|error| within(file.as_ref(), &error))?;
        if let Some(settings) = config.pointer(pointer)
            && let Some(method) = settings["quant_method"].as_str().or(implied)
        {
            return Ok((method.to_owned(), settings.clone()));
        }
    }
    Err(error!(
        Io,
        "the format cannot be told from the tensors alone; it needs a config.json with quantization_config.quant_method"
    ))
}

/// A weight from each row's codes, one a byte, and each row's and group's scale and zero point.
fn assemble(
    encoding: Encoding,
    codes: impl Fn(usize, &mut [u8]) + Sync,
    groups: impl Fn(usize, usize) -> (f32, u8),
) -> Result<QuantizedWeight> {
    let mut weight = QuantizedWeight::zeros(encoding)?;
    warploom_cpu::pack(encoding.code, encoding.sizes().2, weight.lines()?, &codes);
    weight.set_groups(groups)?;
    Ok(weight)
}
