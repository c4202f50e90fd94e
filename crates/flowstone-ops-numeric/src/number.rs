//! The few types that arithmetic is compiled for. Every other type is [widened](crate::cast::widen)
//! to one of them, which keeps this crate quick to build.

use crate::prelude::*;

/// f32, f64, i32, i64, u64 or complex128. Integer arithmetic wraps.
pub(crate) trait Number: Element + Copy + PartialEq {
    const ZERO: Self;
    const ONE: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// The quotient, which for integers is truncated, and zero if the divisor is.
    fn over(self, other: Self) -> Self;
    /// The nearest value; integers truncate and saturate.
    fn from_f64(value: f64) -> Self;
}

/// A [`Number`] that is ordered.
pub(crate) trait Real: Number + PartialOrd {
    fn to_f64(self) -> f64;
    /// The remainder of truncated division.
    fn remainder(self, other: Self) -> Self;

    #[inline]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The larger value, or NaN if either is.
    #[inline]
    fn larger(self, other: Self) -> Self {
        if self > other || self.is_nan() { self } else { other }
    }

    /// The smaller value, or NaN if either is.
    #[inline]
    fn smaller(self, other: Self) -> Self {
        if self < other || self.is_nan() { self } else { other }
    }
}

macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) -> $output:ty $body:block)*) => {$(
        #[inline]
        fn $name($($parameters)*) -> $output $body
    )*};
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Number for $integer {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            methods! {
                fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
                fn minus(self, other: Self) -> Self { self.wrapping_sub(other) }
                fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
                fn over(self, other: Self) -> Self { if other == 0 { 0 } else { self.wrapping_div(other) } }
                fn from_f64(value: f64) -> Self { value as Self }
            }
        }

        impl Real for $integer {
            methods! {
                fn to_f64(self) -> f64 { self as f64 }
                fn remainder(self, other: Self) -> Self { self.checked_rem(other).unwrap_or(0) }
            }
        }
    )*};
}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Number for $float {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            methods! {
                fn plus(self, other: Self) -> Self { self + other }
                fn minus(self, other: Self) -> Self { self - other }
                fn times(self, other: Self) -> Self { self * other }
                fn over(self, other: Self) -> Self { self / other }
                fn from_f64(value: f64) -> Self { value as Self }
            }
        }

        impl Real for $float {
            methods! {
                fn to_f64(self) -> f64 { self.into() }
                fn remainder(self, other: Self) -> Self { self % other }
            }
        }
    )*};
}

integers!(i32, i64, u64);
floats!(f32, f64);

impl Number for Complex64 {
    const ZERO: Self = Complex64::new(0.0, 0.0);
    const ONE: Self = Complex64::new(1.0, 0.0);
    methods! {
        fn plus(self, other: Self) -> Self { self + other }
        fn minus(self, other: Self) -> Self { self - other }
        fn times(self, other: Self) -> Self { self * other }
        fn from_f64(value: f64) -> Self { value.into() }
    }

    /// Scaling the divisor first keeps its squared magnitude from overflowing or vanishing.
    fn over(self, other: Self) -> Self {
        let scale = other.re.abs().max(other.im.abs());
        if scale == 0.0 {
            self / scale
        } else if scale.is_infinite() && self.is_finite() {
            Number::ZERO
        } else {
            self / (other / scale) / scale
        }
    }
}

/// The type in which arithmetic on `dtype` is done.
pub(crate) fn wide_type(dtype: DType) -> DType {
    match dtype.storage() {
        DType::F16 | DType::BF16 => DType::F32,
        DType::I8 | DType::I16 | DType::U8 | DType::U16 => DType::I32,
        DType::U32 => DType::I64,
        DType::Complex64 => DType::Complex128,
        wide => wide,
    }
}

/// The lowest and highest finite values of a real type. Those of the 64-bit integers are rounded
/// outwards, so [`Number::from_f64`] makes them exact.
pub(crate) fn finite_range(dtype: DType) -> (f64, f64) {
    let symmetric = |max: f64| (-max, max);
    let values = 2f64.powi(8 * dtype.size() as i32);
    match dtype.storage() {
        DType::F16 => symmetric(f16::MAX.into()),
        DType::BF16 => symmetric(bf16::MAX.into()),
        DType::F32 => symmetric(f32::MAX.into()),
        DType::F64 => symmetric(f64::MAX),
        signed if DTypes::SIGNED.contains(signed) => (-values / 2.0, values / 2.0 - 1.0),
        _ => (0.0, values - 1.0),
    }
}

/// Like `dispatch!`, over the wide types of a kind: `float`, `integer`, `real` or `number`.
macro_rules! with_wide {
    ($dtype:expr, float, $T:ident => $body:expr) => {
        dispatch!($crate::number::wide_type($dtype), [f32, f64], $T => $body)
    };
    ($dtype:expr, integer, $T:ident => $body:expr) => {
        dispatch!($crate::number::wide_type($dtype), [i32, i64, u64], $T => $body)
    };
    ($dtype:expr, inexact, $T:ident => $body:expr) => {
        dispatch!($crate::number::wide_type($dtype), [f32, f64, Complex64], $T => $body)
    };
    ($dtype:expr, real, $T:ident => $body:expr) => {
        dispatch!($crate::number::wide_type($dtype), [f32, f64, i32, i64, u64], $T => $body)
    };
    ($dtype:expr, number, $T:ident => $body:expr) => {
        dispatch!($crate::number::wide_type($dtype), [f32, f64, i32, i64, u64, Complex64], $T => $body)
    };
}
pub(crate) use with_wide;
