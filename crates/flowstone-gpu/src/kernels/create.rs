//! Tensors that are made on the device: filled with one value, or gathered by index.

use super::{constrained, indices_below, kernel};
use crate::prelude::*;

pub(super) fn register(registry: &mut Registry) {
    kernel(registry, "Fill", |gpu, ctx| {
        require(ctx.input(0).rank() == 1 && ctx.input(1).rank() == 0)?;
        ctx.set_output(0, filled(gpu, &ctx.input(0).to_shape()?, ctx.input(1))?)
    })
    .host_memory(&["dims"]);
    kernel(registry, "ZerosLike", |gpu, ctx| {
        ctx.set_output(0, gpu.zeros(DType::F32, ctx.input(0).shape().clone())?)
    })
    .any_memory(&["x"]);
    kernel(registry, "OnesLike", |gpu, ctx| {
        ctx.set_output(0, filled(gpu, ctx.input(0).shape(), &1f32.into())?)
    })
    .any_memory(&["x"]);
    constrained(registry.op("GatherV2"), [("Tparams", DType::F32.into())], gather)
        .host_memory(&["indices", "axis"])
        .only_if(|node| node.attr::<i64>("batch_dims") == Ok(0));
}

fn filled(gpu: &Gpu, shape: &Shape, value: &Tensor) -> Result<Tensor> {
    match shape.elements()? {
        0 => Tensor::zeros(DType::F32, shape),
        1 => value.clone().reshape(shape),
        _ => gpu.gathered(value, shape, &vec![0; shape.len()]),
    }
}

/// Indices are checked on the host, since a shader has no way to fail.
fn gather(gpu: &Gpu, ctx: &mut Context<'_>) -> Result<()> {
    const SOURCE: &str = "fn element(i: u32) {
        let line = i / p.inner;
        let picked = line / p.picks * p.len + indices_bits(line % p.picks);
        set_out_bits(i, x_bits(picked * p.inner + i % p.inner));
    }";
    let (x, indices) = (ctx.input(0), ctx.input(1));
    let axis = resolve_axis(ctx.input_of_rank(2, 0)?.to_i64()?, x.rank())?;
    let (before, len, after) = (&x.shape()[..axis], x.shape()[axis], &x.shape()[axis + 1..]);
    let picks = indices_below(indices, len)?;
    let out = gpu.scratch(DType::F32, [before, indices.shape(), after].concat())?;
    gpu.launch(SOURCE)
        .numbers(&[("inner", after.iter().product()), ("picks", picks.len()), ("len", len)])
        .input("x", x)?
        .input("indices", &picks)?
        .output("out", &out)
        .for_each(out.len())?;
    ctx.set_output(0, out)
}
