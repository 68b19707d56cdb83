//! The tensors of a checkpoint, sharded or not, which are read one at a time.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use warploom_core::{DType, Result, element, ensure, error};

use crate::files::{Array, has_extension, io_error, safetensors};

pub(super) struct Tensors {
    folder: PathBuf,
    /// The file of each tensor, within the folder.
    files: BTreeMap<String, PathBuf>,
}

impl Tensors {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (folder, mut paths) = if fs::metadata(path).map_err(io_error)?.is_dir() {
            let entries = fs::read_dir(path).map_err(io_error)?;
            (path, entries.map(|entry| Ok(entry.map_err(io_error)?.path())).collect::<Result<_>>()?)
        } else {
            (path.parent().unwrap_or(path), vec![path.to_owned()])
        };
        let is_index = |path: &PathBuf| path.to_string_lossy().ends_with(".safetensors.index.json");
        let has_index = paths.iter().any(is_index);
        paths.retain(|path| if has_index { is_index(path) } else { has_extension(path, "safetensors") });
        ensure!(!paths.is_empty(), Io, "a checkpoint is a folder of .safetensors files, and there are none");
        paths.sort();

        let mut files = BTreeMap::new();
        for path in &paths {
            let own = PathBuf::from(path.file_name().unwrap_or_default());
            let found = match has_index {
                true => safetensors::shards(&read_json(path)?),
                false => safetensors::names(path)
                    .map(|all| all.into_iter().map(|name| (name, own.clone())).collect()),
            };
            for (name, file) in found.map_err(|error| within(path, &error))? {
                let twice = || {
                    error!(Invalid, "two files hold {name:?}; give the one to read in place of the folder")
                };
                files.insert(name.clone(), file).map_or(Ok(()), |_| Err(twice()))?;
            }
        }
        Ok(Self { folder: folder.to_owned(), files })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    fs::read(path)
        .map_err(io_error)
        .and_then(|text| safetensors::json(&text))
        .map_err(|error| within(path, &error))
}

/// Puts the name of one of the checkpoint's files in front of the message.
fn within(path: &Path, error: &warploom_core::Error) -> warploom_core::Error {
    crate::files::about(path.file_name().map_or(path, Path::new), error)
}

/// The tensors whose names start with one stem.
pub(super) struct Layer<'a> {
    pub tensors: &'a Tensors,
    pub stem: &'a str,
}

impl Layer<'_> {
    /// The tensor whose name ends so, if there is one. It must hold one of `dtypes`.
    pub(super) fn optional(&self, ending: &str, dtypes: &[DType]) -> Result<Option<Part>> {
        let name = format!("{}{ending}", self.stem);
        let Some(file) = self.tensors.files.get(&name) else { return Ok(None) };
        let array = safetensors::read(&self.tensors.folder.join(file), &name)
            .map_err(|error| within(file, &error))?;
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
        self.optional(ending, dtypes)?
            .ok_or_else(|| error!(Io, "the tensor \"{}{ending}\" is missing", self.stem))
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

    /// The elements of a tensor of i32.
    pub(super) fn words(&self) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(self.bytes())
    }
}
