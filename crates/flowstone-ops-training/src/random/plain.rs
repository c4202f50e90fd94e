//! Uniform and normal numbers, integers and shuffles.

use flowstone_math::random::fill::{self, Random};
use flowstone_math::random::{Philox, Sampler};
use flowstone_runtime::prelude::*;

use super::{Source, requested_shape};

/// An output of the requested shape, and the stream to fill it from.
fn begin(ctx: &Context<'_>, source: &Source) -> Result<(Tensor, Philox)> {
    let output = Tensor::scratch(ctx.output_dtype(0), requested_shape(ctx)?)?;
    let stream = source.reserve_for(ctx, output.len())?;
    Ok((output, stream))
}

pub(super) fn uniform(ctx: &Context<'_>, source: &Source) -> Result<Tensor> {
    let (mut output, stream) = begin(ctx, source)?;
    dispatch!(output.dtype(), float, T => T::uniform(stream, output.as_mut_slice()?));
    Ok(output)
}

pub(super) fn normal(ctx: &Context<'_>, source: &Source) -> Result<Tensor> {
    let (mut output, stream) = begin(ctx, source)?;
    dispatch!(output.dtype(), float, T => T::normal(stream, output.as_mut_slice()?));
    Ok(output)
}

pub(super) fn truncated_normal(ctx: &Context<'_>, source: &Source) -> Result<Tensor> {
    let (mut output, stream) = begin(ctx, source)?;
    dispatch!(output.dtype(), float, T => T::truncated_normal(stream, output.as_mut_slice()?));
    Ok(output)
}

/// Any bits.
pub(super) fn integers(ctx: &Context<'_>, source: &Source) -> Result<Tensor> {
    let (mut output, stream) = begin(ctx, source)?;
    match output.dtype() {
        DType::I32 | DType::U32 => fill::from_blocks(stream, output.cells_mut()?, 4, |block| block),
        DType::I64 | DType::U64 => fill::from_blocks(stream, output.cells_mut()?, 8, |block| {
            [0, 2].map(|at| u64::from(block[at]) | u64::from(block[at + 1]) << 32)
        }),
        other => bail!(InvalidArgument, "random integers must have 32 or 64 bits, got {other}"),
    }
    Ok(output)
}

/// Integers from `minval` up to `maxval`, with the slight bias of a plain remainder.
pub(super) fn integers_in_range(ctx: &Context<'_>, source: &Source) -> Result<Tensor> {
    let (min, max) = (ctx.named_input("minval")?, ctx.named_input("maxval")?);
    for (name, bound) in [("minval", min), ("maxval", max)] {
        ensure!(bound.rank() == 0, "{name} must be 0-D, got shape {}", bound.shape());
    }
    let mut output = integers(ctx, source)?;
    dispatch!(output.dtype(), [i32, i64, u32, u64], T => {
        let (min, max) = (min.to_scalar::<T>()?, max.to_scalar::<T>()?);
        ensure!(min < max || output.is_empty(), "Need minval < maxval, got {min} >= {max}");
    });
    dispatch!(output.dtype().cell(), [u32, u64], T => {
        let (min, max) = (min.cells::<T>()?[0], max.cells::<T>()?[0]);
        for bits in output.cells_mut::<T>()? {
            *bits = min.wrapping_add(*bits % max.wrapping_sub(min));
        }
    });
    Ok(output)
}

/// The first input's rows in random order.
pub(super) fn shuffle(ctx: &Context<'_>, source: &Source) -> Result<Tensor> {
    let input = ctx.input(0);
    if input.len() <= 1 || input.shape()[0] <= 1 {
        source.reserve(ctx, 0)?;
        return Ok(input.clone());
    }
    let rows = input.shape()[0];
    let mut order: Vec<usize> = (0..rows).collect();
    Sampler::new(source.reserve(ctx, (rows as u64 - 1).div_ceil(4))?).shuffle(&mut order);
    let (mut output, width) = (Tensor::scratch(input.dtype(), input.shape())?, input.len() / rows);
    for (to, from) in order.into_iter().enumerate() {
        output.copy_from(to * width, input, from * width, width)?;
    }
    Ok(output)
}
