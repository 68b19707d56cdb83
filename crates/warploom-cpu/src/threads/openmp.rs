//! Another library's OpenMP threads, such as PyTorch's.
//!
//! Those spin for milliseconds after each of that library's operators, and so would hold the very cores that threads of
//! our own need. Work that is given to them has no such rival, and finds them awake.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering};

type Region = extern "C" fn(*mut c_void);

/// The entry points that GNU's, LLVM's and Intel's runtimes all have.
pub(crate) struct OpenMp {
    /// A forked child inherits the runtime without its threads, and GNU's would wait for them for ever.
    process: u32,
    parallel: unsafe extern "C" fn(Region, *mut c_void, c_uint, c_uint),
    max_threads: extern "C" fn() -> c_int,
    thread_index: extern "C" fn() -> c_int,
    /// The most threads that the environment allows.
    limit: usize,
}

static LENT: AtomicPtr<OpenMp> = AtomicPtr::new(std::ptr::null_mut());

/// Runs this process's later CPU products on the OpenMP threads of `library`, a shared library that is already loaded.
///
/// Products and that library's own work then never compete for cores, and its number of threads applies to both. A
/// product that is called from a rayon pool still uses that pool.
///
/// Returns whether it did so. It does not if `library` has no OpenMP, in a forked child, or on another system than
/// Linux.
pub fn use_openmp_of(library: &Path) -> bool {
    let found = OpenMp::find(library);
    found.map(|runtime| LENT.store(Box::into_raw(Box::new(runtime)), Ordering::Release)).is_some()
}

impl OpenMp {
    /// The runtime that `process`, which is this one, was told to use.
    pub(super) fn of(process: u32) -> Option<&'static Self> {
        // SAFETY: what is published is never changed or freed.
        unsafe { LENT.load(Ordering::Acquire).as_ref() }.filter(|runtime| runtime.process == process)
    }

    #[cfg(target_os = "linux")]
    fn find(library: &Path) -> Option<Self> {
        use std::ffi::{CStr, CString};
        use std::mem::transmute_copy;
        use std::os::unix::ffi::OsStrExt;

        const FORKED_WITHOUT_EXEC: u32 = 0x40;
        let status = std::fs::read("/proc/self/stat").ok()?;
        let after_name = str::from_utf8(status.rsplit(|&byte| byte == b')').next()?).ok()?;
        if after_name.split_whitespace().nth(6)?.parse::<u32>().ok()? & FORKED_WITHOUT_EXEC != 0 {
            return None;
        }
        let path = CString::new(library.as_os_str().as_bytes()).ok()?;
        // SAFETY: nothing is loaded, so no code runs, and the handle is never closed. OpenMP fixes the functions'
        // types.
        unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let handle = std::ptr::NonNull::new(handle)?.as_ptr();
            let function = |name: &CStr| std::ptr::NonNull::new(libc::dlsym(handle, name.as_ptr()));
            Some(Self {
                process: std::process::id(),
                parallel: transmute_copy(&function(c"GOMP_parallel")?),
                max_threads: transmute_copy(&function(c"omp_get_max_threads")?),
                thread_index: transmute_copy(&function(c"omp_get_thread_num")?),
                limit: super::asked_count().map_or(usize::MAX, std::num::NonZero::get),
            })
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn find(_: &Path) -> Option<Self> {
        None
    }

    pub(super) fn count(&self) -> usize {
        ((self.max_threads)() as usize).clamp(1, self.limit)
    }

    /// The calling thread's index in the team.
    pub(super) fn index(&self) -> usize {
        (self.thread_index)() as usize
    }

    /// Calls `body`, which must not unwind, with the index of each thread. The caller's is 0.
    pub(super) fn on_each(&self, body: &(dyn Fn(usize) + Sync)) {
        extern "C" fn enter(task: *mut c_void) {
            // SAFETY: this is the reference below, which outlives the region.
            unsafe { (*task.cast::<&(dyn Fn() + Sync)>())() }
        }
        let task: &(dyn Fn() + Sync) = &|| body(self.index());
        // The team is always the whole one, since GNU's runtime ends the threads that a smaller one leaves out.
        // SAFETY: `enter` takes this pointer, and the call returns only after every thread has.
        unsafe { (self.parallel)(enter, (&raw const task).cast_mut().cast(), 0, 0) }
    }
}
