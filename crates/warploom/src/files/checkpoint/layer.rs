//! The tensors of one layer of a checkpoint, which are read one at a time.

use warploom_core::{DType, Result, element, ensure, error};

use crate::files::{Array, Shards, safetensors};

/// The tensors whose names start with one stem.
pub(super) struct Layer<'a> {
    pub shards: &'a Shards,
    pub stem: &'a str,
}

impl Layer<'_> {
    /// The tensor whose name ends so, if there is one. It must hold one of `dtypes`.
    pub(super) fn optional(&self, ending: &str, dtypes: &[DType]) -> Result<Option<Part>> {
        let name = format!("{}{ending}", self.stem);
        if !self.shards.has(&name) {
            return Ok(None);
        }
        let array = self.shards.read(Some(&name), safetensors::read_part)?;
        let wanted = dtypes.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
        ensure!(
            dtypes.contains(&array.dtype),
            Io,
            "{name:?} holds {}, but this format's holds {wanted}",
            array.dtype
        );
        Ok(Some(Part { name, array }))
    }

    pub(super) fn part(&self, ending: &str, dtypes: &[DType]) -> Result<Part> {
        self.optional(ending, dtypes)?.ok_or_else(|| self.missing(ending))
    }

    pub(super) fn missing(&self, ending: &str) -> warploom_core::Error {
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
        self.shape().try_into().map_err(|_| self.misshapen("that of a matrix"))
    }

    pub(super) fn shaped(self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape { Ok(self) } else { Err(self.misshapen(&format!("{shape:?}"))) }
    }

    pub(super) fn misshapen(&self, wanted: &str) -> warploom_core::Error {
        error!(
            Io,
            "{:?} has shape {:?}, but the config and the other tensors call for {wanted}",
            self.name,
            self.shape()
        )
    }

    pub(super) fn number(&self, index: usize) -> f64 {
        element::read_f64(self.dtype(), &self.bytes()[index * self.dtype().bytes() as usize..])
    }

    /// Reads the elements of a tensor of i32 by their numbers.
    pub(super) fn words(&self) -> impl Fn(usize) -> u32 + Copy {
        let (words, _) = self.bytes().as_chunks();
        move |index| u32::from_ne_bytes(words[index])
    }
}
