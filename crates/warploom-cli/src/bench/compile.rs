//! Compiling a run's PTX ahead, on every core.
//!
//! NVIDIA's driver compiles one kernel at a time in a process, but keeps the results in a cache on disk. So child
//! processes fill that cache. Whatever goes wrong with them only leaves a kernel to be compiled when it is needed.

use std::io::{self, BufRead, Read, Write};
use std::process::Stdio;
use std::sync::Mutex;
use std::thread;

use indicatif::ProgressBar;

use crate::failure::Outcome;

/// A child takes as long to open the device as to compile a kernel or two.
const KERNELS_PER_CHILD: usize = 2;

pub(super) fn ahead(device: usize, mut kernels: Vec<Vec<u8>>, progress: &ProgressBar) {
    // The longest go first, so that the children end together.
    kernels.sort_unstable_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    kernels.dedup();
    let children =
        thread::available_parallelism().map_or(1, usize::from).min(kernels.len() / KERNELS_PER_CHILD);
    progress.set_length(kernels.len() as u64);
    let queue = Mutex::new(kernels);
    let next = || queue.lock().ok()?.pop();
    if children > 1 {
        thread::scope(|scope| (0..children).for_each(|_| _ = scope.spawn(|| feed(device, &next, progress))));
    }
}

/// Sends a child kernels, each ended by a zero byte, which it answers with a byte of its own.
fn feed(device: usize, next: &dyn Fn() -> Option<Vec<u8>>, progress: &ProgressBar) -> io::Result<()> {
    let mut command = super::child(&["--compile-for", &device.to_string()])?;
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    if let (Some(mut requests), Some(mut answers)) = (child.stdin.take(), child.stdout.take()) {
        _ = std::iter::from_fn(next).try_for_each(|kernel| {
            requests.write_all(&[&kernel[..], &[0]].concat())?;
            answers.read_exact(&mut [0]).map(|()| progress.inc(1))
        });
    }
    child.wait().map(drop)
}

/// The child's side.
pub(super) fn serve(device: usize, out: &mut dyn Write) -> Outcome {
    for kernel in io::stdin().lock().split(0) {
        _ = warploom_driver::precompile_ptx(device, kernel?);
        out.write_all(&[0]).and_then(|()| out.flush())?;
    }
    Ok(())
}
