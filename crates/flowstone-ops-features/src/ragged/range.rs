//! `RaggedRange`: a row of evenly spaced numbers for each start, limit and step.

use num_traits::{Float, Zero};

use super::{Ragged, splits_of};
use crate::number::Number;
use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "RaggedRange", shapes::vectors, |_| {
        kernel(|ctx| match ctx.input(0).dtype() {
            DType::I32 | DType::I64 => ranges::<i128>(ctx, |span, step| {
                if span.signum() == step.signum() {
                    span.unsigned_abs().div_ceil(step.unsigned_abs()) as usize
                } else {
                    0
                }
            }),
            DType::F64 => ranges::<f64>(ctx, float_count),
            _ => ranges::<f32>(ctx, float_count),
        })
    });
}

fn float_count<T: Float>(span: T, step: T) -> usize {
    (span / step).ceil().max(T::zero()).to_usize().unwrap_or(usize::MAX)
}

/// `count` gives the length of a row from the distance to its limit and its step.
fn ranges<T: Number + Zero + std::ops::Sub<Output = T>>(
    ctx: &Context<'_>,
    count: fn(T, T) -> usize,
) -> Result<Vec<Tensor>> {
    let mut vectors = ctx.inputs().filter(|input| input.rank() > 0);
    let rows = vectors.clone().next().map_or(1, Tensor::len);
    ensure!(
        vectors.all(|input| *input.shape() == [rows]),
        "starts, limits, and deltas must be scalars or vectors of the same shape"
    );
    let inputs = [T::read(ctx.input(0))?, T::read(ctx.input(1))?, T::read(ctx.input(2))?];
    let row = |row: usize| inputs.each_ref().map(|values| values[row.min(values.len() - 1)]);
    let lengths = (0..rows).map(row).map(|[start, limit, step]| {
        ensure!(!step.is_zero(), "Requires delta != 0");
        Ok(count(limit - start, step))
    });
    let lengths = lengths.collect::<Result<Vec<_>>>()?;
    let splits = splits_of(lengths.iter().copied());
    let most = if ctx.output_dtype(0) == DType::I32 { i32::MAX.into() } else { i64::MAX };
    ensure!(splits[rows] < most, "Requires ((limit - start) / delta) <= {most} in all");
    let mut values = reserve(splits[rows] as usize)?;
    for ([start, _, step], length) in (0..rows).map(row).zip(lengths) {
        values.extend(std::iter::successors(Some(start), |&value| Some(value + step)).take(length));
    }
    Ragged {
        splits: vec![splits],
        values: T::write(&values, ctx.output_dtype(1), &[values.len()])?,
    }
    .into_outputs(ctx)
}
