//! The public API as a user meets it. Whether products are right is the conformance suite's question.

mod authors;
mod banks;
mod devices;
mod epilogues;
mod extremes;
#[cfg(feature = "files")]
mod gguf;
mod joint;
mod kernels;
mod matrices;
#[cfg(target_os = "linux")]
mod memory;
mod numbers;
mod prepared;
mod products;
mod quantized;
mod tensors;
mod tutorial;
mod views;

use std::fmt::Debug;

use warploom::{ErrorKind, Result};

/// Asserts that `result` is an error of this kind, on one line that holds `words`.
#[track_caller]
fn refuses<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    let message = error.to_string();
    assert!(error.kind() == kind && message.contains(words) && !message.contains('\n'), "{error:?}");
}
