//! The tensors of one layer of a checkpoint, which are read one at a time.

use std::fmt;

use warploom_core::{DType, Error, Result, element, ensure, error};

use crate::files::{Array, Shards, safetensors};

pub(super) const SCALE_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32];

/// How another library would round a layer's inputs and outputs, or its KV cache. They leave the weight as it is, and
/// Warploom multiplies that by activations which are not rounded.
pub(super) const ACTIVATION_SCALES: &[&str] = &[
    ".input_scale",
    ".input_zero_point",
    ".input_global_scale",
    ".input_scale_ub",
    ".activation_scale",
    ".act_scale",
    ".output_scale",
    ".output_zero_point",
    ".k_scale",
    ".v_scale",
    ".k_bias",
    ".v_bias",
];

/// The tensors whose names start with one stem.
pub(super) struct Layer<'a> {
    pub shards: &'a Shards,
    pub stem: &'a str,
}

impl Layer<'_> {
    pub(super) fn has(&self, ending: &str) -> bool {
        self.shards.has(&format!("{}{ending}", self.stem))
    }

    /// What follows the stem in the name of each of the layer's tensors. A module's endings start with a dot.
    /// Those of a bare parameter, such as the experts' weights, start with an underscore. A tensor that belongs to
    /// another parameter, whose name merely starts with this stem, is left out.
    fn endings(&self) -> impl Iterator<Item = &str> {
        let is_parameter = self.has("") || self.has("_blocks");
        let is_longer_names = |ending: &str| {
            ending
                .rsplit_once('_')
                .is_some_and(|(more, _)| !more.is_empty() && self.has(&format!("{more}_blocks")))
        };
        self.shards.endings(self.stem).filter(move |ending| {
            ending.starts_with('.')
                || is_parameter
                    && ending.starts_with('_')
                    && !ending.contains('.')
                    && !is_longer_names(ending)
        })
    }

    /// The endings of all the layer's tensors except its bias and the bare parameter itself.
    fn weight_endings(&self) -> impl Iterator<Item = &str> {
        self.endings().filter(|ending| &ending[1..] != "bias")
    }

    /// The names of all the layer's tensors but its bias.
    pub(super) fn weight_tensors(&self) -> impl Iterator<Item = String> {
        self.weight_endings().chain(self.has("").then_some("")).map(|ending| format!("{}{ending}", self.stem))
    }

    /// Refuses a tensor of the layer that is neither its bias nor one of `known`.
    pub(super) fn expect_only(&self, known: &[&str]) -> Result<()> {
        let mut unknown = self.weight_endings().filter(|ending| !known.contains(ending));
        unknown.next().map_or(Ok(()), |ending| {
            Err(error!(
                Unsupported,
                "the tensor \"{}{ending:.200}\" is not read, and may change the layer's values", self.stem
            ))
        })
    }

    /// Whether the tensor called `name` holds anything but the wide floats of a weight that is not quantised.
    pub(super) fn holds_codes(&self, name: &str) -> Result<bool> {
        let (dtype, _) = self.shards.read(Some(name), safetensors::measure)?;
        Ok(!dtype.is_some_and(|dtype| dtype.is_float() && dtype.bytes() > 1))
    }

    /// Says why a layer that exists has none of its format's `marks`. Succeeds if there is no such layer.
    pub(super) fn explain_lack_of(&self, marks: &[&str]) -> Result<()> {
        if self.endings().all(|ending| ending[1..].contains('.')) {
            return Ok(());
        }
        let (stem, weight) = (self.stem, format!("{}.weight", self.stem));
        let is_plain = self.has(".weight") && !self.holds_codes(&weight)?;
        let has_state = self.endings().any(|ending| ending.starts_with(".weight") && ending != ".weight");
        ensure!(
            !is_plain || has_state,
            Invalid,
            "{stem:?} is not quantised; read its .weight as a plain array"
        );
        // With only these, it is a layer of a known format that has lost a tensor.
        let remains = [".weight", ".weight_shape", ".qzeros", ".scales", ".g_idx"];
        self.expect_only(&[&remains[..], ACTIVATION_SCALES].concat())?;
        Err(self.missing(marks[if self.has(".weight") { marks.len() - 1 } else { 0 }]))
    }

    /// The tensor whose name has this `ending`, if there is one. It must hold one of `dtypes`.
    pub(super) fn optional(&self, ending: &str, dtypes: &[DType]) -> Result<Option<Part>> {
        let name = format!("{}{ending}", self.stem);
        if !self.shards.has(&name) {
            return Ok(None);
        }
        let array = self.shards.read(Some(&name), safetensors::read_part)?;
        let wanted = dtypes.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
        ensure!(
            dtypes.contains(&array.dtype),
            Unsupported,
            "{name:?} holds {}, but is read only as {wanted}",
            array.dtype
        );
        Ok(Some(Part { name, array }))
    }

    pub(super) fn part(&self, ending: &str, dtypes: &[DType]) -> Result<Part> {
        self.optional(ending, dtypes)?.ok_or_else(|| self.missing(ending))
    }

    fn missing(&self, ending: &str) -> Error {
        error!(Io, "the tensor \"{}{ending}\" is missing", self.stem)
    }
}

/// One tensor of a layer. Its elements are numbered in row-major order.
pub(super) struct Part {
    name: String,
    array: Array,
}

impl Part {
    pub(super) fn dtype(&self) -> DType {
        self.array.dtype
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.array.shape
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.array.bytes
    }

    pub(super) fn matrix(&self) -> Result<[usize; 2]> {
        let (name, shape) = (&self.name, self.shape());
        shape
            .try_into()
            .map_err(|_| error!(Unsupported, "{name:?} has shape {shape:?}, but is read only as a matrix"))
    }

    pub(super) fn shaped(self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape { Ok(self) } else { Err(self.misshapen(&format!("{shape:?}"))) }
    }

    /// A tensor of `[rows, 1, columns, 1]`, which broadcasts over a weight's blocks, as the matrix that it holds.
    pub(super) fn into_matrix_of_blocks(mut self) -> Self {
        if let [rows, 1, columns, 1] = *self.shape() {
            self.array.shape = vec![rows, columns];
        }
        self
    }

    /// The element of a tensor that has one.
    pub(super) fn only_number(&self) -> Result<f64> {
        if self.shape().iter().all(|&size| size == 1) {
            Ok(self.number(0))
        } else {
            Err(self.misshapen("one element"))
        }
    }

    pub(super) fn misshapen(&self, wanted: &str) -> Error {
        self.contradiction(format_args!(
            "has shape {:?}, but the config and the other tensors call for {wanted}",
            self.shape()
        ))
    }

    /// The error that this tensor contradicts the rest of the checkpoint. `how` follows its name.
    pub(super) fn contradiction(&self, how: fmt::Arguments) -> Error {
        error!(Io, "{:?} {how}", self.name)
    }

    pub(super) fn number(&self, index: usize) -> f64 {
        element::read_f64(self.dtype(), &self.bytes()[index * self.dtype().bytes() as usize..])
    }

    /// Reads the elements of a tensor of i32 by their row-major indices.
    pub(super) fn words(&self) -> impl Fn(usize) -> u32 + Copy {
        let (words, _) = self.bytes().as_chunks();
        move |index| u32::from_ne_bytes(words[index])
    }
}
