//! The Rust types of elements.

use warploom_core::ensure;

use crate::{DType, F8E4M3, F8E5M2, Result, bf16, f16};

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that a tensor can hold.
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

elements!(f64 => F64, f32 => F32, f16 => F16, bf16 => BF16, F8E4M3 => E4M3, F8E5M2 => E5M2);
elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64);

/// Refuses to treat elements of `dtype` as `T`s unless that is how they are stored.
pub(super) fn expect<T: Element>(dtype: DType) -> Result<()> {
    let matches = dtype == T::DTYPE || (dtype, T::DTYPE) == (DType::TF32, DType::F32);
    ensure!(matches, Invalid, "the tensor holds {dtype}, not {}; convert it with to_dtype", T::DTYPE);
    Ok(())
}
