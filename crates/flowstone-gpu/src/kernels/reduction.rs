//! Reductions over any axes.

use super::kernel;
use crate::prelude::*;
use crate::reduce::Reducer;

pub(super) fn register(registry: &mut Registry) {
    let ops: [(&str, super::Compute); 5] = [
        ("Sum", |gpu, ctx| over_axes(gpu, ctx, Reducer::Sum)),
        ("Mean", |gpu, ctx| over_axes(gpu, ctx, Reducer::Mean)),
        ("Prod", |gpu, ctx| over_axes(gpu, ctx, Reducer::Product)),
        ("Max", |gpu, ctx| over_axes(gpu, ctx, Reducer::Max)),
        ("Min", |gpu, ctx| over_axes(gpu, ctx, Reducer::Min)),
    ];
    for (op, compute) in ops {
        kernel(registry, op, compute).host_memory(&["reduction_indices"]);
    }
    kernel(registry, "BiasAddGrad", |gpu, ctx| {
        let gradient = ctx.input(0);
        require(gradient.rank() >= 2)?;
        let is_last = super::has_channels_last(ctx.operation());
        let channel = if is_last { gradient.rank() - 1 } else { 1 };
        let marked = Vec::from_iter((0..gradient.rank()).map(|axis| axis != channel));
        let sums = gpu.reduce(Reducer::Sum, gradient, &marked)?;
        ctx.set_output(0, sums.reshape([gradient.shape()[channel]])?)
    });
    kernel(registry, "L2Loss", |gpu, ctx| {
        let halves = gpu.map("0.5 * x * x", &[("x", ctx.input(0))])?;
        let sum = gpu.reduce(Reducer::Sum, &halves, &vec![true; halves.rank()])?;
        ctx.set_output(0, sum.reshape([])?)
    });
}

fn over_axes(gpu: &Gpu, ctx: &mut Context<'_>, reducer: Reducer) -> Result<()> {
    let (x, keep_dims) = (ctx.input(0), ctx.operation().attr::<bool>("keep_dims")?);
    let mut marked = vec![false; x.rank()];
    for axis in ctx.input(1).to_i64s()? {
        require(!std::mem::replace(&mut marked[resolve_axis(axis, x.rank())?], true))?;
    }
    let reduced = gpu.reduce(reducer, x, &marked)?;
    let kept = reduced.shape().iter().zip(marked).filter(|(_, is_marked)| keep_dims || !is_marked);
    let shape: Shape = kept.map(|(&size, _)| size).collect();
    ctx.set_output(0, reduced.reshape(shape)?)
}
