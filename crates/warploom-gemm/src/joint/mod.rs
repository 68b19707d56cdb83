//! Programs of more than one product, each of which needs a plan.

mod siblings;
mod sums;

pub use siblings::build_siblings;
pub use sums::build;
