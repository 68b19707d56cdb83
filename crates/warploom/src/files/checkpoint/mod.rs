//! Quantised layers of published checkpoints. `docs/models.md` lists the formats.
//!
//! Nothing that bears on a layer's values is ignored. Each format lists the settings and the tensors that it knows, and
//! any other is refused by name.

mod compressed;
mod contents;
mod floats;
mod gptq;
mod layer;
mod modelopt;
mod own;
mod settings;
mod words;

use std::path::Path;
use std::sync::Arc;

use warploom_core::{Code, DType, ErrorKind, Result, ensure, error};

use super::gguf::{Gguf, is_gguf};
use super::memo::{Memo, Stamp};
use super::{ArrayFile, Contents, Shards, choose, prefix_path};
use crate::QuantizedWeight;
use crate::quantized::Encoding;
pub use contents::{QuantizedLayer, QuantizedLayers};
use layer::Layer;
use settings::{Settings, Source};

/// A value of `quant_method`, and how its layers are read.
struct Method {
    name: &'static str,
    /// The endings of the tensors that tell its layers from plain ones.
    marks: &'static [&'static str],
    /// Each set of settings that a layer of the checkpoint may follow.
    schemes: fn(&[Source]) -> Result<Vec<Settings>>,
    import: fn(&Layer, &Settings) -> Result<QuantizedWeight>,
    /// Whether a scheme rounds a layer's inputs to fp8.
    has_fp8_activations: fn(&Settings) -> bool,
}

impl Method {
    /// If the tensor called `name` marks a quantised layer: the layer's stem, and whether the layer is a module rather
    /// than a bare parameter.
    fn stem_of<'n>(&self, name: &'n str) -> Option<(&'n str, bool)> {
        self.marks.iter().find_map(|mark| Some((name.strip_suffix(mark)?, mark.starts_with('.'))))
    }
}

const GPTQ: Method = Method {
    name: "gptq",
    marks: &[".qweight"],
    schemes: gptq::schemes,
    import: gptq::import,
    has_fp8_activations: |_| false,
};

const FP8: Method = Method {
    name: "fp8",
    marks: &[".weight_scale_inv", ".weight_scale"],
    schemes: floats::fp8_schemes,
    import: floats::import_fp8,
    has_fp8_activations: |settings| !settings.get("activation_scheme").is_null(),
};

static METHODS: [Method; 9] = [
    GPTQ,
    Method { name: "awq", schemes: gptq::awq_schemes, import: gptq::import_awq, ..GPTQ },
    Method {
        name: "compressed-tensors",
        marks: &[".weight_packed", ".weight_scale"],
        schemes: compressed::schemes,
        import: compressed::import,
        has_fp8_activations: compressed::has_fp8_activations,
    },
    Method {
        name: "mxfp4",
        marks: &["_blocks"],
        schemes: floats::mxfp4_schemes,
        import: floats::import_mxfp4,
        has_fp8_activations: |_| false,
    },
    FP8,
    Method { name: "mxfp8", ..FP8 },
    Method { name: "fbgemm_fp8", has_fp8_activations: |_| true, ..FP8 },
    Method {
        name: "modelopt",
        marks: &[".weight_scale"],
        schemes: modelopt::schemes,
        import: modelopt::import,
        has_fp8_activations: modelopt::has_fp8_activations,
    },
    Method {
        name: "warploom",
        marks: &[".weight_description", "_description"],
        schemes: own::schemes,
        import: own::import,
        has_fp8_activations: |settings| settings.get("activations") == "fp8",
    },
];

/// Reads the weight of the layer called `name`, such as `model.layers.0.mlp.up_proj`, from a GPTQ, AWQ,
/// compressed-tensors, Model Optimizer, MXFP4 or fp8 checkpoint, or one that Warploom saved. Only that layer's bytes
/// are read, and the result is on the CPU. The layer's bias, if it has one, is a plain array of the checkpoint.
///
/// `checkpoint` is a folder with `config.json` and safetensors files, or one such file or index in it. Its index,
/// headers and settings are parsed again only after they change, so a model may be loaded one layer a call. It may also
/// be a GGUF file, or any file of a split one, where a name is such as `blk.0.ffn_up.weight`.
///
/// # Errors
///
/// [`ErrorKind::Unsupported`] names a format, a setting or a tensor of the layer that is not read.
/// [`ErrorKind::Io`] is for files that are missing, damaged or at odds with each other, and [`ErrorKind::Invalid`] for
/// a `name` that is no quantised layer's.
pub fn load_quantized(checkpoint: impl AsRef<Path>, name: &str) -> Result<QuantizedWeight> {
    let path = checkpoint.as_ref();
    let weight =
        if is_gguf(path) { Gguf::open(path).and_then(|model| model.weight(name)) } else { load(path, name) };
    weight.map_err(|error| prefix_path(path, &error))
}

impl ArrayFile {
    /// Whether `name` is a quantised layer or its codes, which [`load_quantized`] will read or refuse. Taken as a plain
    /// array, it would lack its scales.
    #[doc(hidden)]
    pub fn has_quantized(&self, name: &str) -> bool {
        let folder = match &self.contents {
            Contents::Npy(_) | Contents::Npz(_) => return false,
            Contents::Gguf(model) => return model.has_quantized(name),
            Contents::Safetensors(_) => self.path.with_file_name(""),
            Contents::Checkpoint(shards) => shards.folder().to_owned(),
        };
        let (names, stem) = (self.names(), name.strip_suffix(".weight").unwrap_or(name));
        let endings: Vec<_> = names.iter().filter_map(|tensor| tensor.strip_prefix(stem)).collect();
        let has = |start: &str| endings.iter().any(|ending| ending.starts_with(start));
        let holds_codes = |ending: &str| {
            let array = self.array(Some(&format!("{stem}{ending}")));
            array.is_ok_and(|array| !array.dtype.is_float() || array.dtype.bytes() == 1)
        };
        let has_settings = || !Source::read(&Source::files(&folder)).is_ok_and(|sources| sources.is_empty());
        if stem == name && endings.contains(&"") {
            return has("_scale") && holds_codes("") && has_settings();
        }
        let has_others = endings.iter().any(|it| it.starts_with('.') && ![".weight", ".bias"].contains(it));
        METHODS.iter().flat_map(|method| method.marks).any(|mark| endings.contains(mark))
            || has(".weight.")
            || holds_codes(".weight") && (has_others || has_settings())
    }
}

/// A checkpoint's method, and its schemes with no two alike.
struct Config {
    method: &'static Method,
    schemes: Vec<Settings>,
}

impl Config {
    /// `None` if the folder's files name no method.
    fn of(folder: &Path) -> Result<Arc<Option<Self>>> {
        static PARSED: Memo<Vec<Stamp>, Option<Config>> = Memo::new();
        let files = Source::files(folder);
        PARSED.get(Stamp::all(&files), || Self::parse(&Source::read(&files)?))
    }

    fn parse(sources: &[Source]) -> Result<Option<Self>> {
        let Some(name) = settings::method(sources)? else {
            let Some(Source { place, .. }) = sources.first() else { return Ok(None) };
            return Err(error!(Unsupported, "the format cannot be told, since {place} has no quant_method"));
        };
        let method = METHODS.iter().find(|method| method.name == name).ok_or_else(|| {
            let known = METHODS.each_ref().map(|method| method.name).join(", ");
            error!(Unsupported, "its quant_method is {name:.200?}; those that are read are {known}")
        })?;
        let mut schemes: Vec<Settings> = Vec::new();
        for scheme in (method.schemes)(sources)? {
            if !schemes.iter().any(|earlier| earlier.has_same_values(&scheme)) {
                ensure!(
                    schemes.len() < MOST_SCHEMES,
                    Unsupported,
                    "its config has over {MOST_SCHEMES} schemes"
                );
                schemes.push(scheme);
            }
        }
        Ok(Some(Self { method, schemes }))
    }

    /// Reads a layer under the scheme that its tensors fit. A config picks a layer's scheme by regular expressions and
    /// by the classes of a model's modules, which are not known here. So where several fit, they must agree.
    fn import(&self, layer: &Layer) -> Result<QuantizedWeight> {
        let (mut found, mut refusals) = (None::<QuantizedWeight>, Vec::new());
        for scheme in &self.schemes {
            match ((self.method.import)(layer, scheme), &found) {
                (Ok(weight), None) => found = Some(weight),
                (Ok(other), Some(first)) => ensure!(
                    are_equal(first, &other)?,
                    Unsupported,
                    "{:?} fits two of the config's schemes, as {} and as {}; leave only its own in the config",
                    layer.stem,
                    first.view().description(),
                    other.view().description()
                ),
                (Err(refusal), _) if refusal.kind() == ErrorKind::OutOfMemory => return Err(refusal),
                (Err(refusal), _) => refusals.push(refusal),
            }
        }
        // Tensors that fit none of the schemes that are read probably follow one that is not.
        let likeliest = refusals.into_iter().min_by_key(|refusal| refusal.kind() != ErrorKind::Unsupported);
        found.ok_or_else(|| likeliest.unwrap_or_else(|| error!(Io, "its config quantises no weights")))
    }
}

/// Whether two weights have the same values. Decoding them is the last resort, since it takes their full size.
fn are_equal(first: &QuantizedWeight, second: &QuantizedWeight) -> Result<bool> {
    let [one, other] = [first.view(), second.view()];
    let are_same =
        one.description() == other.description() && one.data().as_bytes()? == other.data().as_bytes()?;
    Ok(are_same || first.dequantize()?.as_bytes()? == second.dequantize()?.as_bytes()?)
}

/// Each layer is tried under every scheme. Mixed checkpoints have a handful.
const MOST_SCHEMES: usize = 256;

fn load(path: &Path, name: &str) -> Result<QuantizedWeight> {
    let shards = Shards::open(path)?;
    let config = Config::of(shards.folder())?;
    let marks = config.as_ref().as_ref().map_or(&[".weight_scale"][..], |config| config.method.marks);
    let stem = marks.iter().chain(&[".weight"]).find_map(|ending| name.strip_suffix(ending)).unwrap_or(name);
    let layer = Layer { shards: &shards, stem };
    match (&*config, marks.iter().any(|mark| layer.has(mark))) {
        (Some(config), true) => config.import(&layer),
        // Every package that writes a `weight_scale` for a row or for a whole weight multiplies by it.
        (None, true) if layer.has(".weight") => floats::import_fp8(&layer, &Settings::default()),
        (None, _) => Err(error!(
            Io,
            "the format cannot be told from the tensors alone; it needs a config.json with quantization_config.quant_method"
        )),
        (Some(Config { method, .. }), false) => {
            layer.explain_lack_of(method.marks)?;
            let stems = shards.names().filter_map(|name| Some(method.stem_of(name)?.0));
            let stems: std::collections::BTreeSet<_> = stems.collect();
            ensure!(
                !stems.is_empty(),
                Io,
                "its config says {}, but no tensor's name ends in {}",
                method.name,
                marks[0]
            );
            Err(choose(stems, Some(stem)).expect_err("the stem has none of the marks"))
        }
    }
}

/// The encoding of a stored weight whose scales are of type `scales`. `group` is `None` for whole rows.
fn encoding(code: Code, group: Option<usize>, scales: DType, shape: &[usize]) -> Result<Encoding> {
    Encoding::plain(code, group, scales, shape).map_err(|refusal| match refusal.kind() {
        ErrorKind::Invalid => error!(Unsupported, "{refusal}"),
        _ => refusal,
    })
}

/// A weight from each row's codes, one a byte, and each row's and group's scale and zero point.
fn assemble(
    encoding: Encoding,
    codes: impl Fn(usize, &mut [u8]) + Sync,
    groups: impl Fn(usize, usize) -> (f32, u8) + Sync,
) -> Result<QuantizedWeight> {
    QuantizedWeight::from_rows(encoding, |row, unpacked| {
        codes(row, &mut unpacked.codes[..encoding.sizes().2]);
        for (group, (scale, zero)) in unpacked.scales.iter_mut().zip(&mut unpacked.zeros).enumerate() {
            let stored = groups(row, group);
            (*scale, *zero) = (stored.0, stored.1.into());
        }
    })
}
