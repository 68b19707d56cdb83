//! Reading, writing and converting elements in host memory. Bytes are native-endian and need no alignment.
//!
//! The narrow floats are coded here because `half` and the crates for fp8 round an f64 twice or drop its low bits.

use crate::{DType, Scalar};

/// The exact value of the element at the start of `bytes`.
#[inline]
pub fn read(dtype: DType, bytes: &[u8]) -> Scalar {
    use Scalar::{Float, Integer};
    match dtype {
        DType::F64 => Float(f64::from_ne_bytes(first(bytes))),
        DType::F32 | DType::TF32 => Float(f32::from_ne_bytes(first(bytes)).into()),
        DType::F16 => Float(F16.decode(u16::from_ne_bytes(first(bytes)).into())),
        DType::BF16 => Float(f32::from_bits(u32::from(u16::from_ne_bytes(first(bytes))) << 16).into()),
        DType::E4M3 => Float(E4M3.decode(bytes[0].into())),
        DType::E5M2 => Float(E5M2.decode(bytes[0].into())),
        DType::I8 => Integer(bytes[0].cast_signed().into()),
        DType::U8 => Integer(bytes[0].into()),
        DType::I32 => Integer(i32::from_ne_bytes(first(bytes)).into()),
        DType::U32 => Integer(u32::from_ne_bytes(first(bytes)).into()),
        DType::I64 => Integer(i64::from_ne_bytes(first(bytes))),
    }
}

/// The element at the start of `bytes` as an f64, which is exact except for an i64 beyond 2⁵³.
#[inline]
pub fn read_f64(dtype: DType, bytes: &[u8]) -> f64 {
    read(dtype, bytes).to_f64()
}

/// Stores `value` at the start of `bytes`, rounded once to nearest even.
///
/// The fp8 types and the integers saturate, and NaN becomes the integer 0. TF32 is stored as f32.
#[inline]
pub fn write(dtype: DType, value: Scalar, bytes: &mut [u8]) {
    let integer = |min: i64, max: i64| match value {
        Scalar::Integer(integer) => integer.clamp(min, max),
        Scalar::Float(float) => (float.round_ties_even() as i64).clamp(min, max),
    };
    match dtype {
        DType::F64 => put(bytes, value.to_f64().to_ne_bytes()),
        DType::F32 | DType::TF32 => put(bytes, (round_to_odd(value) as f32).to_ne_bytes()),
        DType::F16 => put(bytes, (F16.encode(value) as u16).to_ne_bytes()),
        DType::BF16 => put(bytes, (BF16.encode(value) as u16).to_ne_bytes()),
        DType::E4M3 => bytes[0] = E4M3.encode(value) as u8,
        DType::E5M2 => bytes[0] = E5M2.encode(value) as u8,
        DType::I8 => bytes[0] = integer(i8::MIN.into(), i8::MAX.into()) as u8,
        DType::U8 => bytes[0] = integer(0, u8::MAX.into()) as u8,
        DType::I32 => put(bytes, (integer(i32::MIN.into(), i32::MAX.into()) as i32).to_ne_bytes()),
        DType::U32 => put(bytes, (integer(0, u32::MAX.into()) as u32).to_ne_bytes()),
        DType::I64 => put(bytes, integer(i64::MIN, i64::MAX).to_ne_bytes()),
    }
}

/// [`write()`] for an f64.
#[inline]
pub fn write_f64(dtype: DType, value: f64, bytes: &mut [u8]) {
    write(dtype, Scalar::Float(value), bytes);
}

/// The value that [`write()`] would store.
pub fn round(dtype: DType, value: Scalar) -> Scalar {
    let mut bytes = [0; 8];
    write(dtype, value, &mut bytes);
    read(dtype, &bytes)
}

/// The ends of a floating-point type's range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// The smallest subnormal number, which is also the spacing of all numbers below twice the smallest normal one.
    pub smallest: f64,
    /// The smallest normal number.
    pub smallest_normal: f64,
    /// The largest finite number.
    pub largest: f64,
}

impl Limits {
    /// The limits of `dtype`.
    ///
    /// # Panics
    ///
    /// If it is an integer type.
    pub fn of(dtype: DType) -> Self {
        let format = match dtype {
            DType::F64 => {
                return Self {
                    smallest: f64::from_bits(1),
                    smallest_normal: f64::MIN_POSITIVE,
                    largest: f64::MAX,
                };
            }
            DType::F32 => const { FloatFormat::ieee(8, 23) },
            DType::TF32 => TF32,
            DType::F16 => F16,
            DType::BF16 => BF16,
            DType::E4M3 => E4M3,
            DType::E5M2 => E5M2,
            _ => panic!("{dtype} is no floating-point type"),
        };
        let [smallest, smallest_normal, largest] =
            [1, 1 << format.fraction_bits, format.largest].map(|code| format.decode(code));
        Self { smallest, smallest_normal, largest }
    }

    /// The distance from 1 to the next number. Rounding a normal number changes it by at most half of this share.
    pub fn epsilon(self) -> f64 {
        self.smallest / self.smallest_normal
    }
}

/// Converts densely packed operands as [`write()`] does, except that TF32 keeps only its 10 fraction bits.
///
/// # Panics
///
/// If the two buffers hold different numbers of elements.
pub fn convert(from: DType, source: &[u8], to: DType, target: &mut [u8]) {
    if from == to {
        return target.copy_from_slice(source);
    }
    let sources = source.chunks_exact(from.bytes() as usize);
    let targets = target.chunks_exact_mut(to.bytes() as usize);
    assert_eq!(sources.len(), targets.len(), "converting {from} to {to} keeps the number of elements");
    for (source, target) in sources.zip(targets) {
        match to {
            DType::TF32 => put(target, (TF32.encode(read(from, source)) << 13).to_ne_bytes()),
            _ => write(to, read(from, source), target),
        }
    }
}

fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("the buffer covers the element")
}

fn put<const N: usize>(bytes: &mut [u8], element: [u8; N]) {
    bytes[..N].copy_from_slice(&element);
}

/// An f64 that every narrower float rounds as it would `value`: an i64's lost bits stay as one odd bit.
#[inline]
fn round_to_odd(value: Scalar) -> f64 {
    const LOST: i64 = (1 << 11) - 1;
    match value {
        Scalar::Integer(wide) if wide.unsigned_abs() > 1 << 53 && wide & LOST != 0 => {
            (wide & !LOST | (LOST + 1)) as f64
        }
        _ => value.to_f64(),
    }
}

/// A binary floating-point format. `largest` and `infinity` are the bits of those numbers, without the sign.
struct FloatFormat {
    exponent_bits: u32,
    fraction_bits: u32,
    largest: u32,
    infinity: Option<u32>,
    saturates: bool,
}

const TF32: FloatFormat = FloatFormat::ieee(8, 10);
const F16: FloatFormat = FloatFormat::ieee(5, 10);
const BF16: FloatFormat = FloatFormat::ieee(8, 7);
const E5M2: FloatFormat = FloatFormat { saturates: true, ..FloatFormat::ieee(5, 2) };
const E4M3: FloatFormat =
    FloatFormat { largest: 0x7e, infinity: None, saturates: true, ..FloatFormat::ieee(4, 3) };

impl FloatFormat {
    const fn ieee(exponent_bits: u32, fraction_bits: u32) -> Self {
        let infinity = ((1 << exponent_bits) - 1) << fraction_bits;
        Self {
            exponent_bits,
            fraction_bits,
            largest: infinity - 1,
            infinity: Some(infinity),
            saturates: false,
        }
    }

    const fn sign(&self) -> u32 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    /// The exponent of the smallest normal number.
    const fn min_exponent(&self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    #[inline]
    fn decode(&self, bits: u32) -> f64 {
        let code = bits & (self.sign() - 1);
        let magnitude = if code <= self.largest {
            let binade = (code >> self.fraction_bits).saturating_sub(1);
            let units = code - (binade << self.fraction_bits);
            f64::from(units) * power_of_two(self.min_exponent() + binade as i32 - self.fraction_bits as i32)
        } else if Some(code) == self.infinity {
            f64::INFINITY
        } else {
            f64::NAN
        };
        f64::from_bits(magnitude.to_bits() | u64::from(bits != code) << 63)
    }

    #[inline]
    fn encode(&self, value: Scalar) -> u32 {
        let value = round_to_odd(value);
        if value.is_nan() {
            return self.sign() - 1;
        }
        let magnitude = value.abs().min(power_of_two(128));
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(self.min_exponent());
        // The last place of this number is the format's, so adding it rounds, and leaves a count of units.
        let shifter = power_of_two(exponent - self.fraction_bits as i32 + 52);
        let units = ((magnitude + shifter).to_bits() - shifter.to_bits()) as u32;
        let code = (((exponent - self.min_exponent()) as u32) << self.fraction_bits) + units;
        code.min(self.largest + u32::from(!self.saturates))
            | (self.sign() * u32::from(value.is_sign_negative()))
    }
}

/// 2 to the power of `exponent`, which is from -1022 to 1023.
pub const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;
    use DType::{BF16, E4M3, E5M2, F16, F32, I8, I32, I64, TF32, U8, U32};

    fn rounded(dtype: DType, value: f64) -> f64 {
        round(dtype, Scalar::Float(value)).to_f64()
    }

    #[test]
    fn narrow_floats_round_once_to_nearest_even_between_all_neighbours() {
        for (dtype, largest) in [(F16, 0x7bff_u16), (BF16, 0x7f7f), (E4M3, 0x7e), (E5M2, 0x7b)] {
            let value = |code: u16| match dtype.bytes() {
                1 => read_f64(dtype, &[code as u8]),
                _ => read_f64(dtype, &code.to_ne_bytes()),
            };
            for code in 0..largest {
                let (low, high) = (value(code), value(code + 1));
                let tie = low.midpoint(high);
                let even = if code % 2 == 0 { low } else { high };
                let got = [low, tie.next_down(), tie, tie.next_up(), -high].map(|x| rounded(dtype, x));
                assert_eq!(got, [low, low, even, high, -high], "{dtype} {code:#x}");
            }
        }
    }

    #[test]
    fn extremes_overflow_or_saturate_by_type() {
        let cases = [
            (F16, 65519.9, 65504.0),
            (F16, 65520.0, f64::INFINITY),
            (F16, 6e-8, power_of_two(-24)),
            (BF16, -1e300, f64::NEG_INFINITY),
            (E4M3, f64::INFINITY, 448.0),
            (E4M3, 0.002, power_of_two(-9)),
            (E5M2, -1e9, -57344.0),
            (I8, 127.5, 127.0),
            (I8, -2.5, -2.0),
            (U8, -3.0, 0.0),
            (I32, f64::NAN, 0.0),
            (U32, 1e10, u32::MAX.into()),
        ];
        for (dtype, value, want) in cases {
            assert_eq!(rounded(dtype, value), want, "{value} as {dtype}");
        }
        for &dtype in DType::ALL {
            assert_eq!(rounded(dtype, f64::NAN).is_nan(), dtype.is_float(), "{dtype}");
        }
    }

    #[test]
    fn limits_are_those_of_the_formats() {
        let limits = |dtype| {
            let Limits { smallest, smallest_normal, largest } = Limits::of(dtype);
            [smallest, smallest_normal, largest]
        };
        assert_eq!(limits(F32), [f32::from_bits(1), f32::MIN_POSITIVE, f32::MAX].map(f64::from));
        assert_eq!(limits(F16), [power_of_two(-24), power_of_two(-14), 65504.0]);
        assert_eq!(limits(E4M3), [power_of_two(-9), power_of_two(-6), 448.0]);
    }

    #[test]
    fn wide_integers_stay_exact_or_round_once() {
        let past_a_tie = -((1 << 60) + (1 << 36) + 1);
        assert_eq!(round(I64, Scalar::Integer(past_a_tie)), Scalar::Integer(past_a_tie));
        assert_eq!(round(F32, Scalar::Integer(past_a_tie)).to_f64(), -(power_of_two(60) + power_of_two(37)));
    }

    #[test]
    fn an_operand_converted_to_tf32_keeps_ten_fraction_bits() {
        let mut target = [0; 4];
        convert(F32, &1.0007_f32.to_ne_bytes(), TF32, &mut target);
        assert_eq!(read_f64(TF32, &target), 1.0 + power_of_two(-10));
    }
}
