//! Host allocations whose size the input sets. Where `Vec` would abort the process, these give an error.

use crate::{Error, Result, error};

/// An empty vector with room for `count` elements.
pub fn with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(count).map_err(|_| exhausted::<T>(count))?;
    Ok(vector)
}

/// The vector of `element(index)` for each index below `count`.
pub fn from_fn<T>(count: usize, element: impl FnMut(usize) -> T) -> Result<Vec<T>> {
    let mut vector = with_capacity(count)?;
    vector.extend((0..count).map(element));
    Ok(vector)
}

/// The error for `count` elements of `T` that the host has no room for.
pub fn exhausted<T>(count: usize) -> Error {
    let mebibytes = count as f64 * size_of::<T>() as f64 / f64::from(1 << 20);
    let (amount, unit) = if mebibytes < 1024.0 { (mebibytes, "MiB") } else { (mebibytes / 1024.0, "GiB") };
    error!(OutOfMemory, "cannot allocate {amount:.1} {unit} of host memory")
}
