//! Small helpers for sizes and coordinates.

pub(crate) fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A pair in the order of its axes, with `along` at index `axis` and `across` at the other.
pub(crate) fn oriented<T>(axis: usize, along: T, across: T) -> [T; 2] {
    if axis == 0 { [along, across] } else { [across, along] }
}
