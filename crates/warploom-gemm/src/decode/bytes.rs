//! From a word of codes to e4m3, exactly and with no scale, for the 8-bit tensor cores.
//!
//! A lane's codes stay in the order in which they are stored, and the activations are put in that order instead.

use warploom_core::Code;
use warploom_kernel::{Type, Value};

use super::BYTES;

/// Where in its run of 32 a fragment of `code` has `step` of K.
pub(crate) fn place(code: Code, step: u32) -> u32 {
    let (byte, shift) = code.place(step as usize);
    byte as u32 + 4 * shift
}

/// What the e4m3 numbers for `code` must be multiplied by. As e4m3, an integer up to 15 is itself times 2^-9.
pub(crate) fn correction(code: Code) -> f64 {
    if code.bits() == 4 { 512.0 } else { 1.0 }
}

/// The codes that start `shift` bits into each byte of `word`, as e4m3. Integers may have a stored `zero` point.
pub(crate) fn numbers<'k>(code: Code, word: Value<'k>, shift: u32, zero: Option<Value<'k>>) -> Value<'k> {
    if code.bits() == 8 {
        return word;
    }
    let codes = (word >> shift) & (0xF * BYTES);
    let zeros = zero.unwrap_or(word.builder().constant(Type::U32, u32::from(code.default_zero()))) * BYTES;
    // With 128 added, no byte borrows. `below` is then the sign and the magnitude of a number that is not positive.
    let below = zeros + 0x80 * BYTES - codes;
    let above =
        zero.map_or((word >> shift) & (7 * BYTES), |_| (codes + 0x80 * BYTES - zeros) & (0x7F * BYTES));
    let is_below = below.permute(0, 0xBA98);
    below & is_below | above & !is_below
}
