//! Running out of the host's memory with an error.
//!
//! A run grows by countless small allocations, any of which would abort the process if it failed. So it counts them
//! roughly, and every few megabytes makes sure that the host could still give it far more than that.

use warploom_core::{Result, ensure};

#[derive(Default)]
pub(super) struct Headroom {
    /// The bytes that may still be allocated before the next probe.
    allowance: u64,
}

impl Headroom {
    const ALLOWANCE: u64 = 4 << 20;
    const MARGIN: u64 = 32 << 20;

    /// Announces that about `bytes` are going to be allocated.
    #[inline]
    pub(super) fn take(&mut self, bytes: u64) -> Result<()> {
        match self.allowance.checked_sub(bytes) {
            Some(left) => self.allowance = left,
            None => self.probe(bytes)?,
        }
        Ok(())
    }

    #[cold]
    fn probe(&mut self, bytes: u64) -> Result<()> {
        let (wanted, mut probe) = (bytes.saturating_add(Self::MARGIN), Vec::<u8>::new());
        let is_there = usize::try_from(wanted).is_ok_and(|wanted| probe.try_reserve_exact(wanted).is_ok());
        // Or the compiler drops the allocation, and takes it to have succeeded.
        std::hint::black_box(probe);
        ensure!(
            is_there,
            OutOfMemory,
            "the host has too little memory to simulate this. Use smaller tensors."
        );
        self.allowance = Self::ALLOWANCE;
        Ok(())
    }
}
