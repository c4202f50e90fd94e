//! The four types that this crate computes in, and conversions to and from them.

use std::borrow::Cow;

use num_traits::AsPrimitive;

use crate::prelude::*;

/// The type in which sums of products of `dtype` are formed. Integers wrap alike at any width.
pub(crate) fn wide_type(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 | DType::F32 => DType::F32,
        DType::F64 => DType::F64,
        DType::Complex64 | DType::Complex128 => DType::Complex128,
        _ => DType::I64,
    }
}

/// `x` in its [wide type](wide_type).
#[inline]
pub(crate) fn widen(x: &Tensor) -> Result<Cow<'_, Tensor>> {
    match wide_type(x.dtype()) {
        wide if wide == x.dtype() => Ok(Cow::Borrowed(x)),
        wide => convert(x, wide).map(Cow::Owned),
    }
}

/// Like [`convert`], for a result.
#[inline]
pub(crate) fn narrow(x: Tensor, to: DType) -> Result<Tensor> {
    if x.dtype() == to { Ok(x) } else { convert(&x, to) }
}

/// The numbers of `x` in another type.
pub(crate) fn convert(x: &Tensor, to: DType) -> Result<Tensor> {
    use DType::{BF16, Complex128, F16, F32, F64, I64};
    match (x.dtype(), to) {
        (from, _) if from == to => Ok(x.clone()),
        (F16, F32) => map(x, to, f16::to_f32),
        (BF16, F32) => map(x, to, bf16::to_f32),
        (F32, F16) => map(x, to, f16::from_f32),
        (F32, BF16) => map(x, to, bf16::from_f32),
        (DType::Complex64, Complex128) => {
            map(x, to, |z: Complex32| Complex64::new(z.re.into(), z.im.into()))
        }
        (Complex128, DType::Complex64) => {
            map(x, to, |z: Complex64| Complex32::new(z.re as f32, z.im as f32))
        }
        (F64, Complex128) => map(x, to, |x: f64| Complex64::from(x)),
        (from, _) if to.is_complex() => {
            convert(&convert(x, if from == F64 { Complex128 } else { F64 })?, to)
        }
        (from, F64) => dispatch!(from, real, T => map(x, to, <T as AsPrimitive<f64>>::as_)),
        (F64, _) => dispatch!(to, real, T => map(x, to, <f64 as AsPrimitive<T>>::as_)),
        (from, _) if from.is_float() || to.is_float() => convert(&convert(x, F64)?, to),
        (I64, _) => dispatch!(to, integer, T => map(x, to, <i64 as AsPrimitive<T>>::as_)),
        (from, _) => {
            narrow(dispatch!(from, integer, T => map(x, I64, <T as AsPrimitive<i64>>::as_))?, to)
        }
    }
}

/// A `dtype` tensor of `function` of each element.
pub(crate) fn map<T: Element + Copy, U: Element>(
    x: &Tensor,
    dtype: DType,
    function: impl Fn(T) -> U,
) -> Result<Tensor> {
    let mut out = Tensor::scratch(dtype, x.shape())?;
    for (out, &value) in out.as_mut_slice()?.iter_mut().zip(x.as_slice()?) {
        *out = function(value);
    }
    Ok(out)
}
