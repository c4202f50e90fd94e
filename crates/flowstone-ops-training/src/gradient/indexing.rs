//! Gathers and scatters. Their gradients are dense.

use super::formula::*;

/// Adds up `d` in the shape of the first input, at `indices` along `axis`, after `batch` shared axes.
fn scatter_back<'a>(d: Term<'a>, indices: Term<'a>, axis: Term<'a>, batch: Term<'a>) -> Term<'a> {
    let n = d.node();
    let (shape, swap) = (n.input(0).shape(), n.constant([0, 2, 1, 3]));
    let (batches, outer) =
        (shape.span(d.int(0), batch).product(), shape.span(batch, axis).product());
    let (size, inner) = (shape.take(axis), shape.tail(axis + 1.0).product());
    let count = indices.shape().tail(batch).product();
    let rows = d.reshape(stack(&[batches, outer, count, inner])).with("Transpose", &[swap]);
    let ids =
        indices.int32().reshape(stack(&[batches, count])) + (batches.iota() * size).unsqueeze(1);
    let sums = rows.with("UnsortedSegmentSum", &[ids, batches * size]);
    sums.reshape(stack(&[batches, size, outer, inner])).with("Transpose", &[swap]).reshape(shape)
}

fn gather(n: &Backward, _: usize) -> Result<Term<'_>> {
    let (indices, batch) = (n.input(1), n.attrs().optional::<i32>("batch_dims")?.unwrap_or(0));
    let batch = if batch < 0 { indices.rank() + indices.int(batch) } else { indices.int(batch) };
    let axis =
        if n.op() == "GatherV2" { n.input(2).int32().modulo(n.input(0).rank()) } else { batch };
    Ok(scatter_back(n.gradient(0), indices, axis, batch))
}

pub(super) const RULES: &[Entry] = &[
    ("Gather GatherV2 ResourceGather", gather),
    ("TopK TopKV2", |n, _| {
        let last = n.input(0).rank() - 1.0;
        Ok(scatter_back(n.gradient(0), n.output(1), last, last))
    }),
    ("GatherNd ResourceGatherNd", |n, _| {
        Ok(n.input(1).int32().with("ScatterNd", &[n.gradient(0), n.input(0).shape()]))
    }),
    ("ScatterNd", |n, _| Ok(n.gradient(0).with("GatherNd", &[n.input(0)]))),
    ("TensorScatterUpdate TensorScatterAdd TensorScatterSub", |n, i| {
        let (d, indices) = (n.gradient(0), n.input(1));
        Ok(match (i, n.op()) {
            (0, "TensorScatterUpdate") => d.with(n.op(), &[indices, n.input(2).then("ZerosLike")]),
            (0, _) => d,
            (_, "TensorScatterSub") => -d.with("GatherNd", &[indices]),
            _ => d.with("GatherNd", &[indices]),
        })
    }),
    ("DynamicStitch ParallelDynamicStitch", |n, i| {
        Ok(n.gradient(0).take(n.input(i - n.attr::<usize>("N")?)))
    }),
    ("DynamicPartition", |n, _| {
        let (parts, gradients) = (n.input(1), all_gradients(n));
        let places = alike(n, n.op(), &[parts.then("Size").iota().reshape(parts.shape()), parts]);
        let inputs: Vec<_> =
            (0..gradients.len()).map(|part| places.sibling(part)).chain(gradients).collect();
        Ok(n.build("DynamicStitch", attrs! {}, &inputs).reshape(n.input(0).shape()))
    }),
    ("SparseToDense", |n, i| {
        let d = n.gradient(0);
        let listed = d.with("GatherNd", &[n.input(0).reshape(stack(&[d.int(-1), d.rank()]))]);
        Ok(if i == 2 {
            listed.unbroadcast(n.input(2))
        } else {
            d.unbroadcast(n.input(3)) - listed.unbroadcast(n.input(3))
        })
    }),
    ("SparseFillEmptyRows", |n, i| {
        Ok(n.output(3)
            .with("SparseFillEmptyRowsGrad", &[n.gradient(1)])
            .sibling(usize::from(i == 3)))
    }),
];
