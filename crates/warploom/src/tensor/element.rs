//! The Rust types of elements.

use warploom_core::ensure;

use crate::{DType, Result, bf16, f16};

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that a tensor can hold.
///
/// The 8-bit floats have none. They travel as bytes, or through [`to_dtype`](crate::Tensor::to_dtype).
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// Its name at run time.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f64 => F64, f32 => F32, f16 => F16, bf16 => BF16);
elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64);

/// Refuses to treat elements of `dtype` as `T`s unless that is how they are stored.
pub(super) fn expect<T: Element>(dtype: DType) -> Result<()> {
    let matches = dtype == T::DTYPE || (dtype, T::DTYPE) == (DType::TF32, DType::F32);
    ensure!(matches, Invalid, "the tensor holds {dtype}, not {}; convert it with to_dtype", T::DTYPE);
    Ok(())
}
