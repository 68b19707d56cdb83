//! The kernel sets of the weights that a target has seen: in memory, and for a real device on disk too.
//!
//! A search for a set takes longer than loading a kernel that the driver has cached. A stored set only saves that
//! search, so one that cannot be read or written is no error.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use warploom_core::Problem;
use warploom_driver::Cache;
use warploom_gemm::KernelSet;
use warploom_kernel::Target;

use crate::Result;

/// Far more kinds of weight than a model has. Weights share `FILES` files, which bounds the folder's size.
const KEPT: usize = 512;
const FILES: u64 = 4096;
const LONGEST_FILE: u64 = 1 << 14;

pub(crate) struct KernelSets {
    remembered: Cache<Problem, Arc<KernelSet>>,
    folder: Option<PathBuf>,
}

impl KernelSets {
    pub(crate) fn new(folder: Option<PathBuf>) -> Self {
        Self { remembered: Cache::new(KEPT), folder }
    }

    pub(crate) fn of(&self, weight: &Problem, target: &Target) -> Result<Arc<KernelSet>> {
        let search = || KernelSet::new(weight, target).inspect(|set| _ = self.keep(set, weight, target));
        self.remembered
            .get_or_make(weight, || self.find(weight, target).map_or_else(search, Ok).map(Arc::new))
    }

    /// A weight's file and its first line. Each release, and each planner, has sets of its own.
    fn entry(&self, weight: &Problem, target: &Target) -> Option<(PathBuf, String)> {
        let mut hasher = DefaultHasher::new();
        (KernelSet::planner(), target, weight).hash(&mut hasher);
        let (key, version) = (hasher.finish(), env!("CARGO_PKG_VERSION"));
        let path = self.folder.as_ref()?.join(format!("{}.txt", key % FILES));
        Some((path, format!("warploom {version} kernel set {key:016x}\n")))
    }

    fn find(&self, weight: &Problem, target: &Target) -> Option<KernelSet> {
        let (path, heading) = self.entry(weight, target).filter(|(path, _)| path.is_file())?;
        let text = io::read_to_string(File::open(path).ok()?.take(LONGEST_FILE)).ok()?;
        KernelSet::from_text(text.strip_prefix(&heading)?, weight, target)
    }

    fn keep(&self, set: &KernelSet, weight: &Problem, target: &Target) -> Option<()> {
        let (path, heading) = self.entry(weight, target)?;
        fs::create_dir_all(path.parent()?).and_then(|()| fs::write(&path, heading + &set.text())).ok()
    }
}

#[cfg(test)]
mod tests {
    use warploom_core::{DType, fuzz};

    use super::*;

    #[test]
    fn a_stored_set_is_the_one_that_a_search_gives_or_if_damaged_is_absent() {
        let (folder, target) = (tempfile::tempdir().unwrap(), Target::named("sm_90a").unwrap());
        let weight = |n| warploom_gemm::weight_of(&Problem::dense(DType::BF16, &[], [1, n, 768])).unwrap();
        let sets = KernelSets::new(Some(folder.path().join("kernel-sets")));
        let searched = sets.of(&weight(512), &target).unwrap().text();
        assert_eq!(sets.find(&weight(512), &target).unwrap().text(), searched);

        let (path, _) = sets.entry(&weight(512), &target).unwrap();
        let whole = fs::read_to_string(&path).unwrap();
        fs::copy(&path, sets.entry(&weight(520), &target).unwrap().0).unwrap();
        assert!(sets.find(&weight(520), &target).is_none());
        let cuts =
            whole.match_indices('\n').map(|(end, _)| whole[..=end].to_owned()).filter(|cut| *cut != whole);
        for damaged in cuts.chain([String::new(), whole.replacen("e-", "1e-", 1)]) {
            fs::write(&path, &damaged).unwrap();
            assert!(sets.find(&weight(512), &target).is_none(), "{damaged}");
        }
        for damaged in fuzz::damaged(&[&whole], "yes no mma fma sync async plain direct cluster", 200) {
            fs::write(&path, &damaged).unwrap();
            // A change that leaves the estimates as they were gives another set, which is as legal.
            let found = sets.find(&weight(512), &target);
            assert!(found.is_none_or(|set| damaged.ends_with(set.text().as_bytes())));
        }
        // A file in the folder's place keeps even the superuser from writing there.
        assert_eq!(KernelSets::new(Some(path)).of(&weight(512), &target).unwrap().text(), searched);
    }
}
