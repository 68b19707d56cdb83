//! Keeping loaded the small programs that serve a product: copies, conversions, routing and clearing.

use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use warploom_driver::{Cache, Loaded};
use warploom_kernel::{Program, Target};

use crate::Result;
use crate::gpu::Gpu;

/// How many programs of one kind stay loaded. One that is forgotten keeps its compiled kernel.
const CAPACITY: usize = 4096;

/// Loaded programs, by the address of their [`Gpu`] and a key.
type ByGpu<K> = Cache<(usize, K), Arc<Loaded<'static>>>;

/// The loaded programs of one kind, for use as a `static`. A `K` is everything that one of them is built from.
pub(crate) struct ProgramCache<K>(LazyLock<ByGpu<K>>);

impl<K: Clone + Eq + Hash> ProgramCache<K> {
    pub(crate) const fn new() -> Self {
        Self(LazyLock::new(|| Cache::new(CAPACITY)))
    }

    /// The program for `key` on `gpu`. If it is new, it is made by `build` and loaded.
    pub(crate) fn get(
        &self,
        gpu: &'static Gpu,
        key: K,
        build: impl FnOnce(&K, &Target) -> Result<Program>,
    ) -> Result<Arc<Loaded<'static>>> {
        let key = (std::ptr::from_ref(gpu).addr(), key);
        let load = || Loaded::new(&*gpu.backend, &build(&key.1, gpu.backend.target())?).map(Arc::new);
        self.0.get_or_make(&key, load)
    }
}
