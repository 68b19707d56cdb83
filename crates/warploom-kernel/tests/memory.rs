//! The simulator on a host whose memory runs out, wherever in a run that happens. It needs a process to itself.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use warploom_core::{ErrorKind, Result};
use warploom_kernel::sim::{self, Memory, Setup};
use warploom_kernel::{Builder, Program, Space, Target, Type};

/// The system's allocator, which refuses to hold more than a limit.
struct Limited {
    held: AtomicUsize,
    limit: AtomicUsize,
}

#[global_allocator]
static HOST: Limited = Limited { held: AtomicUsize::new(0), limit: AtomicUsize::new(usize::MAX) };

// SAFETY: it passes on to the system's allocator, or fails.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let within =
            |held: usize| held.checked_add(layout.size()).filter(|&sum| sum <= self.limit.load(Relaxed));
        match self.held.fetch_update(Relaxed, Relaxed, within) {
            // SAFETY: passed on to the caller.
            Ok(_) => unsafe { System.alloc(layout) },
            Err(_) => std::ptr::null_mut(),
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.held.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Uploads 2 MiB, and copies them to the start of a sparse allocation of 32 GiB. Gives the last word.
fn copy(program: &Program, target: &Target, input: &[u8]) -> Result<u32> {
    let (mut memory, mut last) = (Memory::default(), [0; 4]);
    let buffers = [memory.allocate_from(input)?, memory.allocate(32 << 30)?];
    memory.clear(buffers[1]);
    sim::run(program, target, &mut memory, &Setup::new(&buffers, &[]))?.into_result()?;
    memory.read(buffers[1] + input.len() as u64 - 4, &mut last).map(|()| u32::from_le_bytes(last))
}

#[test]
fn under_any_limit_a_run_gives_the_right_answer_or_an_out_of_memory_error() {
    let (target, input) = (Target::named("sm_80").unwrap(), vec![7; 2 << 20]);
    let k = Builder::new("copy", &target, 256);
    let own = ((k.block() * 256 + k.thread()) * 16).to(Type::I64);
    let words = k.load_words(Space::ReadOnly, k.tensor(0) + own, 16, true);
    k.store_words(Space::Global, k.tensor(1) + own, 16, &words, true);
    let program = Program { launches: vec![k.finish(512).unwrap()], scratch_bytes: 0 };

    let under = |mebibytes: usize| {
        HOST.limit.store(HOST.held.load(Relaxed) + (mebibytes << 20), Relaxed);
        let outcome = copy(&program, &target, &input).map_err(|why| why.kind());
        HOST.limit.store(usize::MAX, Relaxed);
        outcome
    };
    let mut outcomes: Vec<_> = (1..200).step_by(6).map(under).collect();
    outcomes.dedup();
    assert_eq!(outcomes, [Err(ErrorKind::OutOfMemory), Ok(0x0707_0707)]);
}
