//! Vectors as arrays, for any processor, and for the types that an instruction set has no code for.

use super::Processor;

/// What every processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Processor for Portable {
    const TILE_ROWS: usize = 4;
    const TILE_VECTORS: usize = 2;
    const DOTS_ROWS: usize = 2;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }
}

/// Implements [`Simd`](super::Simd) by loops over arrays.
macro_rules! array_vectors {
    ($isa:ty: $([$element:ty; $lanes:literal]),+) => {$(
        impl $crate::simd::Simd<$element> for $isa {
            type Vector = [$element; $lanes];

            #[inline(always)]
            fn splat(self, value: $element) -> Self::Vector {
                [value; $lanes]
            }

            #[inline(always)]
            fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
                std::array::from_fn(|lane| $crate::number::Number::plus(a[lane], b[lane]))
            }

            #[inline(always)]
            fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
                use $crate::number::Number;
                std::array::from_fn(|lane| a[lane].times(b[lane]).plus(c[lane]))
            }

            #[inline(always)]
            fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
                let half = |first: usize| std::array::from_fn(|lane| [a, b][lane % 2][first + lane / 2]);
                [half(0), half($lanes / 2)]
            }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use array_vectors;

array_vectors!(Portable: [f32; 4], [f64; 2], [i32; 4], [i64; 2]);
