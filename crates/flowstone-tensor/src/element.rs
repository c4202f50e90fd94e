//! The Rust types that tensors hold.

use std::fmt::Debug;

use crate::{Bytes, Complex32, Complex64, DType, ResourceHandle, Variant, bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that is a tensor's element. Strings are [`Bytes`].
pub trait Element: sealed::Sealed + Clone + Default + Debug + Send + Sync + 'static {
    /// The data type of a tensor of these.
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

elements! {
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    Complex32 => Complex64, Complex64 => Complex128, bool => Bool,
    Bytes => String, ResourceHandle => Resource, Variant => Variant
}
