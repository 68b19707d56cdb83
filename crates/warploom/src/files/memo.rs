//! Keeping what was parsed from files for as long as they stay unchanged.
//!
//! A checkpoint is read one layer a call, and its index and headers grow with the number of layers. Parsing them for
//! each call would make loading a model quadratic.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use warploom_core::Result;

/// Enough for a layer that straddles two shards, in each of two checkpoints.
const CAPACITY: usize = 4;

/// What changes whenever a file's contents do.
#[derive(PartialEq)]
pub(super) struct Stamp {
    path: PathBuf,
    inode: u64,
    bytes: u64,
    changed: SystemTime,
}

impl Stamp {
    /// `None` if the file is absent, or if it changed so lately that another change might get the same time.
    pub(super) fn of(path: &Path, metadata: &Metadata) -> Option<Self> {
        // Unlike the time of modification, a copy cannot preserve this one.
        #[cfg(unix)]
        let (inode, changed) = {
            use std::os::unix::fs::MetadataExt;
            let since_epoch = Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
            (metadata.ino(), UNIX_EPOCH + since_epoch)
        };
        #[cfg(not(unix))]
        let (inode, changed) = (0, metadata.modified().ok()?);

        // File systems' clocks tick every few milliseconds, or every two seconds where they give no fraction.
        let has_fraction = changed.duration_since(UNIX_EPOCH).ok()?.subsec_nanos() != 0;
        let tick = Duration::from_millis(if has_fraction { 50 } else { 2050 });
        let age = changed.elapsed().unwrap_or_else(|ahead| ahead.duration());
        (age > tick && metadata.is_file()).then(|| Self {
            path: path.to_owned(),
            inode,
            bytes: metadata.len(),
            changed,
        })
    }

    /// The stamps of all of `paths`, or `None` if one has none.
    pub(super) fn all(paths: &[PathBuf]) -> Option<Vec<Self>> {
        paths.iter().map(|path| Self::of(path, &fs::metadata(path).ok()?)).collect()
    }
}

/// The last few values that were parsed, each under a key that holds its files' [`Stamp`]s.
pub(super) struct Memo<K, T>(RwLock<Vec<(K, Arc<T>)>>);

impl<K: PartialEq, T> Memo<K, T> {
    pub(super) const fn new() -> Self {
        Self(RwLock::new(Vec::new()))
    }

    /// The value that is kept under `key`, or else that of `parse`. Without a key nothing is kept.
    ///
    /// It never waits for the lock, whose holder a `fork` may have left behind.
    pub(super) fn get(&self, key: Option<K>, parse: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        if let Ok(kept) = self.0.try_read()
            && let Some((_, value)) = kept.iter().find(|(known, _)| Some(known) == key.as_ref())
        {
            return Ok(Arc::clone(value));
        }
        let value = Arc::new(parse()?);
        if let (Some(key), Ok(mut kept)) = (key, self.0.try_write()) {
            kept.insert(0, (key, Arc::clone(&value)));
            kept.truncate(CAPACITY);
        }
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_file_is_parsed_once_until_it_changes_however_soon_and_however_little() {
        let (folder, memo, parses) = (tempfile::tempdir().unwrap(), Memo::new(), Cell::new(0));
        let paths = [folder.path().join("index")];
        let read = || {
            let parse = || {
                parses.set(parses.get() + 1);
                Ok(fs::read(&paths[0]).unwrap()[0])
            };
            *memo.get(Stamp::all(&paths), parse).unwrap()
        };
        for value in 0..=u8::MAX {
            fs::write(&paths[0], [value]).unwrap();
            assert_eq!(read(), value);
            if value % 100 == 0 {
                while Stamp::all(&paths).is_none() {
                    std::thread::sleep(Duration::from_millis(10));
                }
                let (_, before) = (read(), parses.get());
                assert_eq!((read(), read(), parses.get()), (value, value, before));
            }
        }
    }
}
