//! Programmatic dependent launch, by which a kernel starts while the one before it ends.

use warploom_kernel::{Builder, Capability};

/// Where the target can, lets the next kernel in the stream start beside this one.
pub(crate) fn let_next_kernel_start(k: &Builder) {
    if k.target().has(Capability::DependentLaunch) {
        k.launch_dependents();
    }
}

/// Waits for the previous kernel's writes. It must come before a thread touches global memory that is not constant.
#[track_caller]
pub(crate) fn await_previous_kernel(k: &Builder) {
    if k.target().has(Capability::DependentLaunch) {
        k.wait_for_previous();
    }
}
