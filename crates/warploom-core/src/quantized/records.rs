//! The weight formats, each as a record. Every back end works from the record, and none from a format's name.

use crate::DType::{self, E4M3, I8, U8};

/// How a weight is stored, and what its bits mean.
///
/// A weight is `scale · subscale · value + minimum · subminimum`, without the terms that its record lacks. The two
/// factors of the value are multiplied in f32, as the formats' own packages do it.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// What users and descriptions call it.
    pub name: &'static str,
    /// A code's bits in the low plane, which has 2, 4 or 8, and in the high one, which has 0, 1 or 2.
    pub planes: [u32; 2],
    /// What a code stands for, before it is scaled.
    pub values: Values,
    /// The first level of scales.
    pub scales: Scales,
    /// The second level, within a group.
    pub subscales: Option<Subscales>,
    /// Whether a group has a zero point, a minimum or neither.
    pub offset: Offset,
}

/// What the codes of a [`Record`] stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Unsigned integers, less this zero point unless the weight stores its own.
    Integers(u8),
    /// The entries of a table, which ascend from above -128. The first half of them are negative.
    Table(&'static [i8; 16]),
    /// Small floats with a sign, and no infinity.
    Floats(Minifloat),
}

/// A float of a few bits. A code whose number would be past the `largest` is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minifloat {
    /// The bits of its fraction.
    pub fraction: u32,
    /// The bias of its exponent.
    pub bias: i32,
    /// Its largest number.
    pub largest: u32,
}

/// The type of a [`Record`]'s scales, and the size of the groups that share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// f16, bf16 or f32, for groups of any multiple of 32.
    Chosen,
    /// Powers of two for groups of 32, kept as bf16.
    PowersOfTwo,
    /// f16, for groups of this size.
    F16(u64),
    /// One f32 for each row.
    PerRow,
}

/// Small numbers by which a group's scale, and any minimum, are multiplied for each `span` of codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscales {
    /// The codes that share one: 16 or 32.
    pub span: u32,
    /// The bits that the format gives one. Up to 4 are stored in half a byte, and more in a whole one.
    pub bits: u32,
    /// u8, i8 or e4m3.
    pub dtype: DType,
}

/// How a [`Record`]'s groups can be asymmetric about zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offset {
    /// They cannot.
    None,
    /// A weight may store a u8 for each group, which is subtracted from its codes.
    ZeroPoint,
    /// Each group has an f16, which is added to its weights.
    Minimum,
}

const FP4: Values = Values::Floats(Minifloat { fraction: 1, bias: 1, largest: 6 });
const FP8: Values = Values::Floats(Minifloat { fraction: 3, bias: 7, largest: 448 });
const IQ4: Values =
    Values::Table(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

const fn each(span: u32, bits: u32, dtype: DType) -> Option<Subscales> {
    Some(Subscales { span, bits, dtype })
}

macro_rules! records {
    ($($code:ident $name:literal $planes:tt, $values:expr, $scales:expr, $subscales:expr, $offset:ident;)*) => {
        /// Names a weight format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Code {
            $(#[doc = concat!("`", $name, "`.")] $code,)*
        }

        impl Code {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$code),*];

            /// What the format is.
            #[inline]
            pub const fn record(self) -> &'static Record {
                use {Scales::*, Values::Integers};
                match self {
                    $(Self::$code => &const {
                        let (values, scales, subscales) = ($values, $scales, $subscales);
                        Record { name: $name, planes: $planes, values, scales, subscales, offset: Offset::$offset }
                    },)*
                }
            }
        }
    };
}

records! {
    //    name      planes  values         scales       subscales          offset
    Int4  "int4"    [4, 0], Integers(8),   Chosen,      None,              ZeroPoint;
    Int8  "int8"    [8, 0], Integers(128), Chosen,      None,              ZeroPoint;
    E2M1  "mxfp4"   [4, 0], FP4,           PowersOfTwo, None,              None;
    E4M3  "fp8"     [8, 0], FP8,           Chosen,      None,              None;
    Nvfp4 "nvfp4"   [4, 0], FP4,           PerRow,      each(16, 8, E4M3), None;
    Q4_0  "q4_0"    [4, 0], Integers(8),   F16(32),     None,              None;
    Q4_1  "q4_1"    [4, 0], Integers(0),   F16(32),     None,              Minimum;
    Q5_0  "q5_0"    [4, 1], Integers(16),  F16(32),     None,              None;
    Q5_1  "q5_1"    [4, 1], Integers(0),   F16(32),     None,              Minimum;
    Q8_0  "q8_0"    [8, 0], Integers(128), F16(32),     None,              None;
    Q2K   "q2_k"    [2, 0], Integers(0),   F16(256),    each(16, 4, U8),   Minimum;
    Q3K   "q3_k"    [2, 1], Integers(4),   F16(256),    each(16, 6, I8),   None;
    Q4K   "q4_k"    [4, 0], Integers(0),   F16(256),    each(32, 6, U8),   Minimum;
    Q5K   "q5_k"    [4, 1], Integers(0),   F16(256),    each(32, 6, U8),   Minimum;
    Q6K   "q6_k"    [4, 2], Integers(32),  F16(256),    each(16, 8, I8),   None;
    Iq4Nl "iq4_nl"  [4, 0], IQ4,           F16(32),     None,              None;
    Iq4Xs "iq4_xs"  [4, 0], IQ4,           F16(256),    each(32, 6, I8),   None;
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// What the back ends take for granted of a record.
    #[test]
    fn every_record_is_one_that_the_decoders_can_follow() {
        for &code in Code::ALL {
            let Record { name, planes: [low, high], values, scales, subscales, offset } = *code.record();
            assert!([2, 4, 8].contains(&low) && [0, 32, 64].contains(&(high * code.vector())), "{name}");
            let low_bits = |k| (0..low).map(move |bit| (code.place(k).0, code.place(k).1 + bit));
            let high_bits = |k| (0..high).map(move |bit| code.high_place(k) + bit);
            let steps = || 0..code.vector() as usize;
            assert_eq!(BTreeSet::from_iter(steps().flat_map(low_bits)).len(), 128, "{name}");
            assert!(BTreeSet::from_iter(steps().flat_map(high_bits)).into_iter().eq(0..high * code.vector()));

            let is_sound = match values {
                Values::Integers(zero) => code.bits() <= 8 && (zero == 0 || zero.is_power_of_two()),
                Values::Table(table) => {
                    let is_halved = table.is_sorted() && table[0] > i8::MIN && table[7] < 0 && table[8] >= 0;
                    [low, high] == [4, 0] && is_halved && offset == Offset::None
                }
                Values::Floats(_) => high == 0 && offset == Offset::None,
            };
            assert!(is_sound, "{name}");
            assert!(offset != Offset::Minimum || matches!(scales, Scales::F16(_)), "{name}");
            assert!(!code.is_rounded() || (high == 0 && subscales.is_none()), "{name}");
            if let Some(subscales) = subscales {
                let fields = 1 + u32::from(offset == Offset::Minimum);
                assert!(low < 8 && fields * subscales.stored_bits() <= subscales.span / 2, "{name}");
            }
        }
    }
}
