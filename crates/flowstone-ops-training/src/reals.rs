//! Tensors of any real type, from numbers that were computed in double precision.

use flowstone_runtime::prelude::*;
use num_traits::AsPrimitive;

/// Rounds `values` to `dtype`; integers saturate.
pub(crate) fn from_f64s(dtype: DType, shape: impl Into<Shape>, values: &[f64]) -> Result<Tensor> {
    let mut tensor = Tensor::scratch(dtype, shape)?;
    dispatch!(dtype, [f32, f64, f16, bf16, i32, i64], T => {
        tensor.as_mut_slice::<T>()?.iter_mut().zip(values).for_each(|(to, from)| *to = from.as_());
    });
    Ok(tensor)
}

/// A real tensor in another real type.
pub(crate) fn convert(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    from_f64s(dtype, tensor.shape(), &tensor.to_f64s()?)
}
