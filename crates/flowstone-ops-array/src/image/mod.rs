//! Ops on batches of images, `[batch, height, width, channels]`. They compute in f32.

mod colour;
mod crop;
mod draw;
mod filter;
mod glimpse;
mod resize;
mod suppression;
mod warp;

use flowstone_math::bilinear::Pixels;
use num_traits::AsPrimitive;

use crate::prelude::*;

/// The greatest height or width to resize from or to: f32 coordinates are exact up to here.
const MAX_SIDE: usize = 1 << 24;

pub(crate) fn register(registry: &mut Registry) {
    colour::register(registry);
    crop::register(registry);
    draw::register(registry);
    glimpse::register(registry);
    resize::register(registry);
    suppression::register(registry);
    warp::register(registry);
}

fn converted<A: Element + AsPrimitive<B>, B: Element + Copy>(
    input: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    let (mut out, values) = (Tensor::scratch(dtype, input.shape())?, input.as_slice::<A>()?);
    out.as_mut_slice::<B>()?.iter_mut().zip(values).for_each(|(out, value)| *out = value.as_());
    Ok(out)
}

fn to_f32(input: &Tensor) -> Result<Tensor> {
    if input.dtype() == DType::F32 {
        return Ok(input.clone());
    }
    dispatch!(input.dtype(), real, T => converted::<T, f32>(input, DType::F32))
}

/// Calls `sample` with the values of `images` in a type that it can read.
fn with_pixels(images: &Tensor, sample: impl FnOnce(Pixels<'_>)) -> Result<()> {
    match images.dtype() {
        DType::U8 => sample(Pixels::Byte(images.as_slice()?)),
        _ => sample(Pixels::Float(to_f32(images)?.as_slice()?)),
    }
    Ok(())
}

/// Integers truncate.
fn from_f32(values: Tensor, dtype: DType) -> Result<Tensor> {
    if dtype == DType::F32 {
        return Ok(values);
    }
    dispatch!(dtype, real, T => converted::<f32, T>(&values, dtype))
}

fn set_from_f32(ctx: &mut Context<'_>, values: Tensor) -> Result<()> {
    ctx.set_output(0, from_f32(values, ctx.output_dtype(0))?)
}

/// The sizes of an input that is a batch of images.
fn image_dims(ctx: &Context<'_>, index: usize) -> Result<[usize; 4]> {
    let dims = ctx.input_of_rank(index, 4)?.shape();
    Ok([dims[0], dims[1], dims[2], dims[3]])
}

fn check_sides(what: &str, sides: [usize; 2]) -> Result<[usize; 2]> {
    ensure!(
        sides.iter().all(|side| (1..=MAX_SIDE).contains(side)),
        "{what} must have a height and width from 1 to {MAX_SIDE}, got {sides:?}"
    );
    Ok(sides)
}

/// The height and width that an input gives.
fn size_input(ctx: &Context<'_>, index: usize) -> Result<[usize; 2]> {
    let (name, size) = (ctx.input_name(index), ctx.input(index).to_shape()?);
    let [height, width] = size[..] else {
        bail!(InvalidArgument, "{name} must have two elements, got {size}")
    };
    check_sides(name, [height, width])
}

/// The shape of the first input's images, at the size that input `SIZE` gives.
fn sized_rule<const SIZE: usize>(node: &ShapeContext<'_>) -> Shapes {
    let ([batch, _, _, channels], size) = (node.dims(0)?, node.described_by(SIZE));
    one_shape([batch, size.dim(0), size.dim(1), channels])
}

/// The shape of the second input, of which the output is the gradient.
fn gradient_rule(node: &ShapeContext<'_>) -> Shapes {
    Ok(vec![node.input(1).clone()])
}
