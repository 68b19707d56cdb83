//! Which layers of a checkpoint are quantised, for a program that loads a whole model.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use warploom_core::{DType, Result, ensure, error};

use super::layer::Layer;
use super::{Config, settings};
use crate::files::{Shards, prefix_path, safetensors};

/// The endings under which some format keeps codes.
const CODES: [&str; 5] = [".weight", ".qweight", ".qzeros", ".weight_packed", "_blocks"];

/// The quantised part of a safetensors checkpoint.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct QuantizedLayers {
    /// Each of its quantised layers.
    pub layers: Vec<QuantizedLayer>,
    /// Whether its settings round every such layer's activations to fp8.
    pub has_fp8_activations: bool,
}

/// A weight that [`load_quantized`](super::load_quantized) reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizedLayer {
    /// What the weight would be called in a plain checkpoint, such as `model.layers.0.mlp.up_proj.weight`.
    pub name: String,
    /// The tensors that stand for it. A bias is none of them.
    pub tensors: Vec<String>,
    /// The size of those tensors in the files.
    pub bytes: usize,
}

impl QuantizedLayers {
    /// The files beside the weights that may hold a checkpoint's settings. The first is `config.json`.
    pub fn settings_files() -> impl Iterator<Item = &'static str> {
        settings::file_names()
    }

    /// Lists the quantised layers from the headers of `checkpoint`, which is a path as for
    /// [`load_quantized`](super::load_quantized).
    ///
    /// # Errors
    ///
    /// As for [`load_quantized`](super::load_quantized). Codes that belong to no layer are refused, since as a plain
    /// array they would lack their scales.
    pub fn of(checkpoint: impl AsRef<Path>) -> Result<Self> {
        let path = checkpoint.as_ref();
        Self::list(path).map_err(|error| prefix_path(path, &error))
    }

    fn list(path: &Path) -> Result<Self> {
        let shards = Shards::open(path)?;
        let config = Config::of(shards.folder())?;
        let Some(Config { method, schemes }) = &*config else { return Ok(Self::default()) };
        let stems: BTreeSet<_> = shards.names().filter_map(|name| method.stem_of(name)).collect();
        let mut layers = Vec::new();
        for (stem, is_module) in stems {
            let (layer, name) =
                (Layer { shards: &shards, stem }, [stem, if is_module { ".weight" } else { "" }].concat());
            let tensors: Vec<_> = layer.weight_tensors().collect();
            let bytes = tensors.iter().map(|tensor| Ok(shards.read(Some(tensor), safetensors::measure)?.1));
            layers.push(QuantizedLayer { name, bytes: bytes.sum::<Result<_>>()?, tensors });
        }

        let taken: HashSet<_> = layers.iter().flat_map(|layer| &layer.tensors).map(String::as_str).collect();
        for name in shards.names().filter(|name| !taken.contains(name)) {
            let stem = CODES.iter().find_map(|ending| name.strip_suffix(ending));
            if let Some(layer) = stem.map(|stem| Layer { shards: &shards, stem })
                && layer.holds_codes(name)?
            {
                layer.explain_lack_of(method.marks)?;
                return Err(error!(
                    Unsupported,
                    "the tensor {name:?} holds codes of another format than {}", method.name
                ));
            }
            let is_fp8 =
                matches!(shards.read(Some(name), safetensors::measure)?.0, Some(DType::E4M3 | DType::E5M2));
            ensure!(
                !is_fp8,
                Unsupported,
                "the tensor {name:?} holds fp8, but is no part of a layer that is read"
            );
        }
        let has_fp8_activations = !layers.is_empty() && schemes.iter().all(method.has_fp8_activations);
        Ok(Self { layers, has_fp8_activations })
    }
}
