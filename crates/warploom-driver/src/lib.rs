//! Devices that run programs, all behind one trait: [`Backend`].
//!
//! A back end only allocates, copies, loads and launches. What to launch is decided elsewhere.
//!
//! This crate is internal. Only what the `warploom` crate re-exports keeps working across releases.
//!
//! Nearly every module calls C, so `unsafe` is allowed throughout.

mod backend;
mod cache;
mod cuda;
mod fork;
mod hip;
mod library;
mod loaded;
mod pool;
mod simulator;
mod vulkan;

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use warploom_core::{Error, Result};

pub use backend::{Allocation, Backend, Bindings, Description, Executable, Stream};
pub use cache::Cache;
pub use cuda::precompile_ptx;
pub use loaded::Loaded;
pub use simulator::simulate;

/// Locks `mutex`, even if it is poisoned: nothing in this crate panics between two changes that belong together.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An interface through which GPUs are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    /// NVIDIA's driver.
    Cuda,
    /// Any vendor's Vulkan driver.
    Vulkan,
    /// AMD's ROCm runtime.
    Hip,
}

impl Api {
    /// Every interface, the preferred one first.
    pub const ALL: [Api; 3] = [Self::Cuda, Self::Vulkan, Self::Hip];

    /// Its devices, in the order of their indices. There are none without a driver, or in a forked process.
    pub fn list(self) -> Vec<Description> {
        let devices = match self {
            _ if fork::expect_no_fork().is_err() => Vec::new(),
            Self::Cuda => cuda::list(),
            Self::Vulkan => vulkan::list(),
            Self::Hip => hip::list(),
        };
        if !devices.is_empty() {
            fork::watch();
        }
        devices
    }

    /// Why [`list`](Self::list) leaves out GPUs that the machine has: their driver is installed but does not start, or
    /// lacks what kernels need. A machine without the driver has no such reason.
    pub fn obstacles(self) -> Vec<Error> {
        match self {
            _ if fork::expect_no_fork().is_err() => Vec::new(),
            Self::Cuda => cuda::obstacle().into_iter().collect(),
            Self::Vulkan => vulkan::obstacles(),
            Self::Hip => hip::obstacle().into_iter().collect(),
        }
    }

    /// Opens a device, or says why it is absent. A process does so once for each, and never closes it.
    pub fn open(self, index: usize) -> Result<Box<dyn Backend>> {
        fork::expect_no_fork()?;
        let backend = match self {
            Self::Cuda => cuda::open(index),
            Self::Vulkan => vulkan::open(index),
            Self::Hip => hip::open(index),
        };
        Ok(Box::new(fork::Guarded::new(backend?)))
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
            Self::Hip => "hip",
        })
    }
}
