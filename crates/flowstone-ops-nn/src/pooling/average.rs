//! Average pooling and its gradient.

use flowstone_math::pooling;

use super::{Pooled, Pooling, pooled_shape};
use crate::prelude::*;

pub(super) fn register(registry: &mut Registry) {
    for name in ["AvgPool", "AvgPool3D"] {
        pure(registry, name, pooled_shape, |node| Pooling::kernel(node, average));
    }
    for name in ["AvgPoolGrad", "AvgPool3DGrad"] {
        pure(registry, name, shape::from_input, |node| Pooling::kernel(node, gradient));
    }
}

pub(super) fn average(pooling: &Pooling, ctx: &Context<'_>) -> Result<Tensor> {
    let input = pooling.layout().to_last(ctx.input(0))?;
    let Pooled { window, channels, shape } = pooling.over(input.shape())?;
    let input = convert(
        &input,
        if wide_type(input.dtype()) == DType::F32 { DType::F32 } else { DType::F64 },
    )?;
    let mut out = Tensor::scratch(input.dtype(), shape)?;
    if !out.is_empty() {
        dispatch!(input.dtype(), [f32, f64], T => {
            pooling::average::<T>(&window, channels, input.as_slice()?, out.as_mut_slice()?)
        });
    }
    pooling.layout().restore(narrow(out, ctx.output_dtype(0))?)
}

fn gradient(pooling: &Pooling, ctx: &Context<'_>) -> Result<Tensor> {
    let mut input_shape = ctx.input_of_rank(0, 1)?.to_shape()?;
    pooling.layout().order_last(&mut input_shape);
    let Pooled { window, channels, shape } = pooling.over(&input_shape)?;
    let mut out = Tensor::zeros(wide_type(ctx.output_dtype(0)), input_shape)?;
    if !out.is_empty() {
        let gradient = pooling.image(ctx, 1, &shape)?;
        let gradient = widen(&gradient)?;
        dispatch!(out.dtype(), [f32, f64], T => {
            pooling::average_gradient::<T>(&window, channels, gradient.as_slice()?, out.as_mut_slice()?)
        });
    }
    pooling.layout().restore(narrow(out, ctx.output_dtype(0))?)
}
