//! Each element type as a Rust type, so that a loop is compiled for it and vectorises.

use warploom_core::{DType, element};

use crate::number::Number;
use crate::simd::{MAX_LANES, Processor, lanes};

/// How one element lies in memory. The slices are exactly one element long.
pub(crate) trait Stored {
    const DTYPE: DType;
    const BYTES: usize = Self::DTYPE.bytes() as usize;

    fn read<T: Number>(bytes: &[u8]) -> T;

    /// Converts the first elements of `bytes`. A fixed count becomes straight vector code, which suits short rows too.
    #[inline(always)]
    fn read_vector<T: Number>(_: impl Processor, bytes: &[u8]) -> [T; MAX_LANES] {
        let bytes = &bytes[..MAX_LANES * Self::BYTES];
        lanes!(|lane| Self::read(&bytes[lane * Self::BYTES..][..Self::BYTES]))
    }

    /// Rounds once, as [`element::write`] does.
    #[inline(always)]
    fn write<T: Number>(value: T, bytes: &mut [u8]) {
        if T::DTYPE == Self::DTYPE {
            bytes.copy_from_slice(bytemuck::bytes_of(&value));
        } else {
            element::write(Self::DTYPE, value.to_scalar(), bytes);
        }
    }
}

/// Evaluates `$body` with `$stored` naming the [`Stored`] type of a [`DType`].
macro_rules! with_stored {
    ($dtype:expr, |$stored:ident| $body:expr) => {{
        use $crate::stored::{Bf16, E4m3, E5m2, F16};
        with_stored!($dtype, $stored, $body, F64: f64, F32 | TF32: f32, F16: F16, BF16: Bf16, E4M3: E4m3,
            E5M2: E5m2, I8: i8, U8: u8, I32: i32, U32: u32, I64: i64)
    }};
    ($dtype:expr, $stored:ident, $body:expr, $($($name:ident)|+: $type:ty),+) => {
        match $dtype {
            $($(warploom_core::DType::$name)|+ => {
                type $stored = $type;
                $body
            })+
            _ => unreachable!("every type has a case"),
        }
    };
}
pub(crate) use with_stored;

macro_rules! primitives {
    ($($type:ty: $dtype:ident by $convert:ident),+) => {$(
        impl Stored for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn read<T: Number>(bytes: &[u8]) -> T {
                T::$convert(bytemuck::pod_read_unaligned::<Self>(bytes).into())
            }
        }
    )+};
}

primitives!(f64: F64 by from_f64, f32: F32 by from_f32);
primitives!(i8: I8 by from_i64, u8: U8 by from_i64, i32: I32 by from_i64, u32: U32 by from_i64, i64: I64 by from_i64);

pub(crate) struct Bf16;
pub(crate) struct F16;
pub(crate) struct E4m3;
pub(crate) struct E5m2;

impl Stored for Bf16 {
    const DTYPE: DType = DType::BF16;

    #[inline(always)]
    fn read<T: Number>(bytes: &[u8]) -> T {
        T::from_f32(f32::from_bits(read_half(bytes) << 16))
    }

    #[inline(always)]
    fn write<T: Number>(value: T, bytes: &mut [u8]) {
        write_half::<T, 7>(Self::DTYPE, value, bytes);
    }
}

impl Stored for F16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn read<T: Number>(bytes: &[u8]) -> T {
        T::from_f32(widen::<5, 10>(read_half(bytes), 0x7c00))
    }

    #[inline(always)]
    fn read_vector<T: Number>(processor: impl Processor, bytes: &[u8]) -> [T; MAX_LANES] {
        read_as_f16(processor, bytemuck::pod_read_unaligned(&bytes[..MAX_LANES * Self::BYTES]), 1.0)
    }

    #[inline(always)]
    fn write<T: Number>(value: T, bytes: &mut [u8]) {
        write_half::<T, 10>(Self::DTYPE, value, bytes);
    }
}

impl Stored for E4m3 {
    const DTYPE: DType = DType::E4M3;

    #[inline(always)]
    fn read<T: Number>(bytes: &[u8]) -> T {
        T::from_f32(widen::<4, 3>(bytes[0].into(), 0x7f))
    }

    /// With the sign left in place and the rest one place down, these are the f16 bits of a 256th of the number.
    #[inline(always)]
    fn read_vector<T: Number>(processor: impl Processor, bytes: &[u8]) -> [T; MAX_LANES] {
        let bytes = &bytes[..MAX_LANES];
        let halves = lanes!(|lane| {
            let bits = (i16::from(bytes[lane].cast_signed()) << 7).cast_unsigned() & !0x4000;
            // Only NaN's bits, all ones, carry into the exponent's top bit.
            bits | (bits + 0x80) & 0x4000
        });
        read_as_f16(processor, halves, 256.0)
    }
}

impl Stored for E5m2 {
    const DTYPE: DType = DType::E5M2;

    #[inline(always)]
    fn read<T: Number>(bytes: &[u8]) -> T {
        T::from_f32(widen::<5, 2>(bytes[0].into(), 0x7c))
    }

    #[inline(always)]
    fn read_vector<T: Number>(processor: impl Processor, bytes: &[u8]) -> [T; MAX_LANES] {
        let bytes = &bytes[..MAX_LANES];
        read_as_f16(processor, lanes!(|lane| u16::from(bytes[lane]) << 8), 1.0)
    }
}

#[inline(always)]
fn read_as_f16<T: Number>(
    processor: impl Processor,
    halves: [u16; MAX_LANES],
    multiplier: f32,
) -> [T; MAX_LANES] {
    let wide = processor.widen_f16(halves);
    lanes!(|lane| T::from_f32(wide[lane] * multiplier))
}

/// Widens f16 bits without an instruction for it.
#[inline(always)]
pub(crate) fn widen_f16(halves: [u16; MAX_LANES]) -> [f32; MAX_LANES] {
    lanes!(|lane| widen::<5, 10>(halves[lane].into(), 0x7c00))
}

#[inline(always)]
fn read_half(bytes: &[u8]) -> u32 {
    bytemuck::pod_read_unaligned::<u16>(bytes).into()
}

/// What must be added to the exponent field of a narrow float to make it that of an f32.
const fn rebias(exponent_bits: u32) -> u32 {
    (128 - (1 << (exponent_bits - 1))) << 23
}

/// Decodes a narrow float, whose codes from `not_finite` on are infinity if their fraction is 0, else NaN.
#[inline(always)]
fn widen<const EXPONENT: u32, const FRACTION: u32>(bits: u32, not_finite: u32) -> f32 {
    let sign = bits >> (EXPONENT + FRACTION) << 31;
    let code = bits & ((1 << (EXPONENT + FRACTION)) - 1);
    let normal = (code << (23 - FRACTION)) + rebias(EXPONENT);
    let magnitude = if code >= not_finite {
        normal | f32::INFINITY.to_bits()
    } else if code < 1 << FRACTION {
        let unit = f32::from_bits(rebias(EXPONENT) - ((FRACTION - 1) << 23));
        (code.cast_signed() as f32 * unit).to_bits()
    } else {
        normal
    };
    f32::from_bits(magnitude | sign)
}

/// Stores a 16-bit float. Only f32 has the short way: anything else would round twice on it.
#[inline(always)]
fn write_half<T: Number, const FRACTION: u32>(dtype: DType, value: T, bytes: &mut [u8]) {
    if T::DTYPE != DType::F32 {
        return element::write(dtype, value.to_scalar(), bytes);
    }
    let value: f32 = bytemuck::cast(value);
    let (magnitude, dropped, rebias) = (value.abs().to_bits(), 23 - FRACTION, rebias(15 - FRACTION));
    let code = if value.is_nan() {
        0x7fff
    } else if rebias > 0 && magnitude < rebias + (1 << 23) {
        // The last place of this number is the smallest subnormal, so adding it rounds.
        let shifter = rebias + ((dropped + 1) << 23);
        (value.abs() + f32::from_bits(shifter)).to_bits() - shifter
    } else {
        let to_nearest_even = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
        ((magnitude - rebias + to_nearest_even) >> dropped).min(0x7fff >> FRACTION << FRACTION)
    };
    bytes.copy_from_slice(&((code | value.to_bits() >> 31 << 15) as u16).to_ne_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{InstructionSet, with_isa};

    const NARROW: [DType; 4] = [DType::F16, DType::BF16, DType::E4M3, DType::E5M2];

    fn same(x: f64, y: f64) -> bool {
        x.to_bits() == y.to_bits() || (x.is_nan() && y.is_nan())
    }

    #[test]
    fn every_narrow_code_reads_as_in_core() {
        for dtype in NARROW {
            for bytes in (0..=u16::MAX).map(u16::to_ne_bytes) {
                let got: f64 = with_stored!(dtype, |S| S::read(&bytes[..dtype.bytes() as usize]));
                assert!(same(got, element::read_f64(dtype, &bytes)), "{dtype} {bytes:x?}");
            }
        }
    }

    #[test]
    fn a_vector_of_them_reads_the_same_with_every_instruction_set() {
        let codes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
        for (dtype, set) in
            NARROW.into_iter().flat_map(|dtype| InstructionSet::available().map(move |set| (dtype, set)))
        {
            let size = dtype.bytes() as usize;
            for bytes in codes.chunks(MAX_LANES * size) {
                let got: [f32; _] = with_isa!(set, |isa| with_stored!(dtype, |S| S::read_vector(isa, bytes)));
                for (got, code) in got.into_iter().zip(bytes.chunks(size)) {
                    assert!(
                        same(got.into(), element::read_f64(dtype, code)),
                        "{dtype} {code:x?} with {set:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn f32_rounds_as_in_core_at_and_around_every_tie() {
        for dtype in NARROW {
            for bits in (0..1_u32 << 20).flat_map(|high| [high << 12, (high << 12) + 1, (high << 12) + 0xfff])
            {
                let (value, mut got, mut want) = (f32::from_bits(bits), [0; 2], [0; 2]);
                with_stored!(dtype, |S| S::write(value, &mut got[..dtype.bytes() as usize]));
                element::write_f64(dtype, value.into(), &mut want);
                assert!(
                    same(element::read_f64(dtype, &got), element::read_f64(dtype, &want)),
                    "{value} as {dtype}"
                );
            }
        }
    }
}
