//! From a run-time [`DType`](crate::DType) to a Rust type.

/// Evaluates `body` with `T` bound to the Rust type that stores `dtype`, or returns
/// `UNIMPLEMENTED` from the enclosing function when it isn't listed.
///
/// The list is a bracketed list of Rust types, or one of `float` (with the halves), `integer`,
/// `real`, `number`, `pod`, `all` and `cell`. Each type is a copy of `body`: keep it small.
///
/// `cell` is for moving data: it has one type per element width, for use with
/// [`Tensor::cells`](crate::Tensor::cells).
///
/// ```
/// # use flowstone_tensor::*;
/// fn first(x: &Tensor) -> Result<String> {
///     Ok(dispatch!(x.dtype(), [f32, i32], T => x.as_slice::<T>()?[0].to_string()))
/// }
/// assert_eq!(first(&Tensor::scalar(3)).unwrap(), "3");
/// ```
#[macro_export]
macro_rules! dispatch {
    ($dtype:expr, [$($rust:ty),+], $T:ident => $body:expr) => {{
        let dtype: $crate::DType = $dtype;
        match dtype.storage() {
            $(<$rust as $crate::Element>::DTYPE => {
                type $T = $rust;
                $body
            })+
            _ => $crate::bail!(Unimplemented, "{dtype} is not supported here"),
        }
    }};
    ($dtype:expr, float, $T:ident => $body:expr) => {
        $crate::dispatch!($dtype, [f32, f64, $crate::f16, $crate::bf16], $T => $body)
    };
    ($dtype:expr, integer, $T:ident => $body:expr) => {
        $crate::dispatch!($dtype, [i8, i16, i32, i64, u8, u16, u32, u64], $T => $body)
    };
    ($dtype:expr, real $(+ [$($more:ty),+])?, $T:ident => $body:expr) => {
        $crate::dispatch!($dtype, [
            f32, f64, $crate::f16, $crate::bf16, i8, i16, i32, i64, u8, u16, u32, u64 $($(, $more)+)?
        ], $T => $body)
    };
    ($dtype:expr, number, $T:ident => $body:expr) => {
        $crate::dispatch!($dtype, real + [$crate::Complex32, $crate::Complex64], $T => $body)
    };
    ($dtype:expr, pod, $T:ident => $body:expr) => {
        $crate::dispatch!($dtype, real + [$crate::Complex32, $crate::Complex64, bool], $T => $body)
    };
    ($dtype:expr, all, $T:ident => $body:expr) => {
        $crate::dispatch!($dtype, real + [
            $crate::Complex32, $crate::Complex64, bool,
            $crate::Bytes, $crate::ResourceHandle, $crate::Variant
        ], $T => $body)
    };
    ($dtype:expr, cell, $T:ident => $body:expr) => {
        $crate::dispatch!($crate::DType::cell($dtype), [
            u8, u16, u32, u64, $crate::Complex64, bool,
            $crate::Bytes, $crate::ResourceHandle, $crate::Variant
        ], $T => $body)
    };
}

use crate::{DType, DTypes};

impl DType {
    /// The type that stands for this one when data is only moved: the unsigned integer of a
    /// number's width. Types with invalid bit patterns stand for themselves.
    #[inline]
    pub const fn cell(self) -> DType {
        if !DTypes::NUMBER.union(DTypes::QUANTIZED).contains(self) {
            return self;
        }
        match self.size() {
            1 => DType::U8,
            2 => DType::U16,
            4 => DType::U32,
            8 => DType::U64,
            _ => self,
        }
    }
}
