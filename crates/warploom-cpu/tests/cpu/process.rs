//! Products in a process that changes its floating-point mode, forks, interrupts them or runs out of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use warploom_core::DType::*;
use warploom_core::random::{self, Random};
use warploom_core::{
    Code, ErrorKind, Groups, HostInputs, HostMatrix, HostMatrixMut, Matrix, Per, Problem, Slot,
};
use warploom_cpu::{InstructionSet, interruptible};

use crate::arbitrary::{block_scaled, layer, quantized, reduce};
use crate::case::{A, B, Case, on_threads};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod float_mode {
    use std::arch::asm;
    use std::iter::repeat;

    use super::*;

    /// The standard mode, the one that flushes subnormals, and the one that rounds towards zero.
    const MODES: [u32; 3] =
        if cfg!(target_arch = "x86_64") { [0x1f80, 0x9fc0, 0x7f80] } else { [0, 1 << 24, 3 << 22] };

    /// Sets this thread's mode, and gives the one that it had.
    #[cfg(target_arch = "x86_64")]
    fn replace(mode: u32) -> u32 {
        let mut old = 0_u32;
        // SAFETY: the mode is valid, and the tests do no arithmetic of their own under it.
        unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode) };
        old & !0x3f
    }

    #[cfg(target_arch = "aarch64")]
    fn replace(mode: u32) -> u32 {
        let old: u64;
        // SAFETY: the mode is valid, and the tests do no arithmetic of their own under it.
        unsafe { asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) u64::from(mode)) };
        old as u32
    }

    /// Runs the case on three threads that are all in `mode`, and must be so afterwards.
    fn run_in(mode: u32, case: &Case) -> Vec<crate::case::Buffer> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        pool.broadcast(|_| replace(mode));
        let outputs = pool.install(|| case.run(InstructionSet::best()).unwrap());
        assert_eq!(pool.broadcast(|_| replace(MODES[0])), [mode; 3]);
        outputs
    }

    #[test]
    fn threads_that_flush_subnormals_give_the_full_sums() {
        let mut case = Case::new(Problem::dense(F32, &[], [2048, 64, 64]), random::fill);
        case.set(A, repeat(1e-39));
        case.set(B, repeat(1.0));
        let sums = run_in(MODES[1], &case)[0].get(F32);
        assert!(sums.iter().all(|&sum| sum == sums[0] && (sum / 64e-39 - 1.0).abs() < 1e-5), "{}", sums[0]);
    }

    #[test]
    fn no_mode_changes_a_bit_of_any_layer() {
        let mut random = Random::new(6);
        for _ in 0..40 {
            let shape = random.pick(&[[60, 150, 300], [1, 900, 256], [3, 5, 7]]);
            let mut case = Case::new(layer(&mut random, shape), random::fill);
            if random.below(2) == 0 {
                case.set(A, [1e-39, -3e-40, 6e-8, 1e-310].into_iter().cycle().take(shape[2] as usize));
            }
            let [standard, flushing, truncating] = MODES.map(|mode| run_in(mode, &case));
            assert!(standard == flushing && standard == truncating, "{:?}", case.problem);
        }
    }
}

#[cfg(unix)]
#[test]
fn a_child_that_is_forked_during_the_first_threaded_product_multiplies() {
    /// Runs `body` in a child that may take 20 s, and says whether it held.
    fn in_child(body: impl FnOnce() -> bool) -> bool {
        let mut status = -1;
        // SAFETY: the child never returns or unwinds, and the parent lends one integer.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
                libc::_exit(i32::from(!held.unwrap_or(false)));
            }
            libc::waitpid(child, &mut status, 0);
        }
        status == 0
    }
    extern "C" fn multiply(case: *mut libc::c_void) -> *mut libc::c_void {
        // SAFETY: the case outlives every thread of the child.
        _ = unsafe { &*case.cast::<Case>() }.run(InstructionSet::best());
        std::ptr::null_mut()
    }

    let case = Case::new(Problem::dense(F32, &[], [2, 64, 4096]), random::fill);
    let want = case.run(InstructionSet::best()).unwrap();
    for delay in 0..100 {
        // In each new process the first product is still to come. The standard library's threads take a lock as they
        // start, which another test may have held.
        let held = in_child(|| {
            let (mut thread, case_pointer) =
                (std::mem::MaybeUninit::uninit(), (&raw const case).cast_mut().cast());
            // SAFETY: the arguments are valid.
            unsafe { libc::pthread_create(thread.as_mut_ptr(), std::ptr::null(), multiply, case_pointer) };
            std::thread::sleep(std::time::Duration::from_micros(3 * delay));
            in_child(|| case.run(InstructionSet::best()).is_ok_and(|got| got == want))
        });
        assert!(held, "after {} µs", 3 * delay);
    }
}

/// Runs a product whose inputs all repeat a few bytes, so that it can be of any size.
fn run_on_zeros(mut problem: Problem) -> warploom_core::Result<()> {
    let row_bytes = problem.b.format.packing().map(|_| problem.shape(B)[1]);
    problem.change_matrices(|slot, matrix| {
        if !matches!(slot, Slot::Output | Slot::Extra(_)) {
            matrix.strides = [0, i64::from(slot == B && row_bytes.is_some())];
            matrix.batch_strides.fill(0);
        }
    });
    let zeros = vec![0; row_bytes.unwrap_or(0) as usize + 8];
    let mut output = vec![0; (8 * problem.batch_count() * problem.m * problem.n) as usize];
    let data = HostMatrix { bytes: &zeros, origin: 0 };
    let operands = problem.further_inputs().map(|_| Some(data)).collect();
    let inputs = HostInputs { a: data, b: data, operands, scalars: &[] };
    warploom_cpu::run(&problem, &inputs, vec![HostMatrixMut { bytes: &mut output, origin: 0 }])
}

#[test]
fn a_product_that_would_take_hours_stops_when_asked() {
    let endless = [
        Problem::dense(F32, &[], [100, 100, 1 << 40]),
        Problem::dense(I8, &[1000], [1, 1, 1 << 40]),
        block_scaled(Problem::dense(E4M3, &[], [3, 100, 1 << 40]), [1, 1]),
        quantized(BF16, Code::Int4, 128, &[], [1, 1 << 20, 1 << 26]),
        quantized(F16, Code::Int8, 128, &[], [3, 1 << 19, 1 << 26]),
    ];
    for problem in endless {
        let asked = Cell::new(0);
        let should_stop = || {
            // A signal handler may multiply too.
            run_on_zeros(Problem::dense(F32, &[], [40, 40, 40])).unwrap();
            asked.replace(asked.get() + 1) == 1
        };
        let error = interruptible(should_stop, || run_on_zeros(problem)).unwrap_err();
        assert_eq!((error.kind(), asked.get()), (ErrorKind::Interrupted, 2));
    }
    // The next product is not affected, and a short one never asks.
    interruptible(|| unreachable!(), || run_on_zeros(Problem::dense(F32, &[], [2, 2, 2]))).unwrap();
}

thread_local! {
    /// How many more large allocations this thread is granted.
    static ALLOWANCE: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Whatever a product allocates regardless of its input is smaller.
const LARGE: usize = 8 << 10;

struct Rationed;

// SAFETY: it is the system's allocator, except that it may refuse.
unsafe impl GlobalAlloc for Rationed {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let is_refused = layout.size() >= LARGE && ALLOWANCE.replace(ALLOWANCE.get().saturating_sub(1)) == 0;
        // SAFETY: passed on to the caller.
        if is_refused { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Rationed = Rationed;

#[test]
fn each_large_allocation_that_fails_is_an_error() {
    let mut random = Random::new(7);
    let shapes = [[5000, 3, 33], [3, 5000, 33], [3, 3, 9000], [1, 3, 9024]];
    let mut problems: Vec<_> = (0..100).map(|index| layer(&mut random, shapes[index % 4])).collect();
    for per in [Per::Row, Per::Column, Per::Matrix] {
        problems.push(Problem::dense(F32, &[3000], [2, 2, 2]));
        reduce(problems.last_mut().unwrap(), per);
    }
    let mut groups = Problem::dense(F32, &[3000], [2, 2, 2]);
    groups.a.rows.groups = Some(Groups { ends: Matrix::dense(I32, &[3000], [1, 1]) });
    (groups.a.data_mut().batch_strides, groups.output.batch_strides) = (vec![0], vec![0]);
    for problem in problems.into_iter().chain([groups]) {
        let case = Case::new(problem, random::fill);
        let want = case.run(InstructionSet::best()).unwrap();
        // An allocation that cannot fail aborts the test. Each try has a new thread, which has kept no scratch.
        let try_with = |allowance| {
            on_threads(1, || {
                let mut outputs = case.outputs();
                ALLOWANCE.set(allowance);
                let outcome = case.run_into(InstructionSet::best(), &mut outputs);
                ALLOWANCE.set(usize::MAX);
                outcome
                    .map(|()| outputs)
                    .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::OutOfMemory))
            })
        };
        assert!(try_with(0).is_err(), "{:?}", case.problem);
        assert!((1..8).find_map(|allowance| try_with(allowance).ok()) == Some(want), "{:?}", case.problem);
    }
}
