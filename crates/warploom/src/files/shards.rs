//! A checkpoint whose arrays lie in one or more safetensors files.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use warploom_core::{Result, ensure, error};

use super::memo::{Memo, Stamp};
use super::{choose, has_extension, io_error, json, prefix_file_name, safetensors};

/// The file of each array.
#[derive(Debug)]
pub(super) struct Shards {
    folder: PathBuf,
    /// Within the folder.
    files: BTreeMap<String, PathBuf>,
}

impl Shards {
    /// Reads the names in a folder, an index or a single file. A folder's index speaks for all its files.
    pub(super) fn open(path: &Path) -> Result<Arc<Self>> {
        static PARSED: Memo<Vec<Stamp>, Shards> = Memo::new();
        if fs::metadata(path).map_err(io_error)?.is_dir() {
            let paths = Self::list(path)?;
            return PARSED.get(Stamp::all(&paths), || Self::join(path, &paths));
        }
        let parse = || Ok(Self { folder: path.with_file_name(""), files: contents(path)? });
        PARSED.get(Stamp::all(&[path.to_owned()]), parse)
    }

    /// The indexes in `folder`, or else its files of arrays.
    fn list(folder: &Path) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(folder).map_err(io_error)?.map(|entry| Ok(entry?.path()));
        let mut paths: Vec<_> = entries.collect::<Result<_, _>>().map_err(io_error)?;
        // macOS leaves a hidden `._model.safetensors` beside each file that it copies to another system.
        paths.retain(|path| !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"."));
        let is_index = |path: &PathBuf| path.to_string_lossy().ends_with(".safetensors.index.json");
        let has_index = paths.iter().any(is_index);
        paths.retain(|path| if has_index { is_index(path) } else { has_extension(path, "safetensors") });
        ensure!(!paths.is_empty(), Io, "a checkpoint is a folder of .safetensors files, and there are none");
        paths.sort();
        Ok(paths)
    }

    fn join(folder: &Path, paths: &[PathBuf]) -> Result<Self> {
        let mut files = BTreeMap::new();
        for path in paths {
            for (name, file) in contents(path).map_err(|error| prefix_file_name(path, &error))? {
                let is_new = !files.contains_key(&name);
                ensure!(is_new, Invalid, "two files hold {name:?}; give one of them in place of the folder");
                files.insert(name, file);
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

    /// What follows `prefix` in each name that starts with it.
    pub(super) fn endings<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let following = self.files.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        following.map_while(move |(name, _)| name.strip_prefix(prefix))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Gives `read` the file and the name of the wanted array, or of the only one.
    pub(super) fn read<T>(&self, name: Option<&str>, read: impl Fn(&Path, &str) -> Result<T>) -> Result<T> {
        let name = name.filter(|name| self.has(name)).map_or_else(|| choose(self.names(), name), Ok)?;
        let path = self.folder.join(&self.files[name]);
        read(&path, name).map_err(|error| prefix_file_name(&path, &error))
    }
}

/// The arrays that an index or a file of arrays names, each with its file.
fn contents(path: &Path) -> Result<BTreeMap<String, PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: Option<BTreeMap<String, PathBuf>>,
    }

    if !has_extension(path, "json") {
        let own = PathBuf::from(path.file_name().unwrap_or_default());
        return Ok(safetensors::names_in(path)?.into_iter().map(|name| (name, own.clone())).collect());
    }
    let Index { weight_map } = json::parse(&json::read(path, safetensors::LONGEST_HEADER)?)?;
    let files =
        weight_map.ok_or_else(|| error!(Io, "this is not a safetensors index: it has no weight_map"))?;
    for file in files.values() {
        let stays_inside =
            file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(
            stays_inside && file.file_name().is_some(),
            Io,
            "the shard {file:?} is not in the index's folder"
        );
    }
    Ok(files)
}
