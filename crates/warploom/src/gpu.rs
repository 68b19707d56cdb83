//! An open GPU, real or simulated.

use std::sync::{Mutex, PoisonError};

use warploom_driver::Backend;

use crate::Result;

/// A back end and what is kept for it. Like the driver's own context, it lasts as long as the process.
pub(crate) struct Gpu {
    pub(crate) name: String,
    pub(crate) backend: Box<dyn Backend>,
}

impl Gpu {
    /// The GPU of this name, which is opened if nobody has asked for it before.
    pub(crate) fn named(
        name: String,
        open: impl FnOnce() -> Result<Box<dyn Backend>>,
    ) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());
        let mut gpus = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.name == name) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self { name, backend: open()? }));
        gpus.push(gpu);
        Ok(gpu)
    }
}
