//! Reductions, scans and segment sums.

use super::formula::*;

/// A value in the shape of a reduction's output, with the reduced axes put back at size one.
fn with_axes(value: Term<'_>) -> Term<'_> {
    let n = value.node();
    let (x, axes) = (n.input(0), n.input(1).int32().flat());
    let places = [axes.modulo(x.rank()), x.shape(), axes.then("OnesLike")];
    value.reshape(x.rank().iota().with("DynamicStitch", &places))
}

fn spread(value: Term<'_>) -> Term<'_> {
    with_axes(value).with("BroadcastTo", &[value.node().input(0).shape()])
}

/// The rows of `values` that the node's segment ids name, and zeros for negative ids.
fn by_segment(values: Term<'_>) -> Term<'_> {
    let ids = values.node().input(1);
    let zeros = values.shape().tail(ids.int(1)).with("Fill", &[values.number(0.0)]).unsqueeze(0);
    zeros
        .with("ConcatV2", &[values, ids.int(0)])
        .take((ids + 1.0).with("Maximum", &[ids.number(0.0)]))
}

/// The node's kind of segment sum, of other values.
fn segment_sum(values: Term<'_>) -> Term<'_> {
    let n = values.node();
    let op = if n.op().starts_with("Unsorted") { "UnsortedSegmentSum" } else { "SegmentSum" };
    values.with(op, &n.inputs()[1..])
}

fn reverse_cumsum(values: Term<'_>) -> Result<Term<'_>> {
    let n = values.node();
    let attrs =
        attrs! { exclusive: n.attr::<bool>("exclusive")?, reverse: !n.attr::<bool>("reverse")? };
    Ok(n.build("Cumsum", attrs, &[values, n.input(1)]))
}

pub(super) const RULES: &[Entry] = &[
    ("Sum", |n, _| Ok(spread(n.gradient(0)))),
    ("Mean", |n, _| {
        let (x, d) = (n.input(0), n.gradient(0));
        let count = x.then("Size").with("FloorDiv", &[d.then("Size").with("Maximum", &[x.int(1)])]);
        Ok(spread(d / count.cast(d.dtype())))
    }),
    // Ties share the gradient equally.
    ("Max Min", |n, _| {
        let x = n.input(0);
        let chosen = x.with("Equal", &[with_axes(n.output(0))]).cast(x.dtype());
        Ok(chosen / chosen.reduce("Sum", n.input(1)) * with_axes(n.gradient(0)))
    }),
    // The product of the others, without dividing by zero.
    ("Prod", |n, _| {
        let (x, axes) = (n.input(0), n.input(1));
        let is_zero = x.with("Equal", &[x.number(0.0)]);
        let (safe, zeros) = (is_zero.with("SelectV2", &[x.number(1.0), x]), is_zero.int32());
        let others = (safe.reduce("Prod", axes) / safe)
            .only(zeros.reduce("Sum", axes).with("Equal", &[zeros]));
        Ok(others.conj() * with_axes(n.gradient(0)))
    }),
    ("EuclideanNorm", |n, _| Ok(n.input(0) * with_axes(n.gradient(0) / n.output(0)))),
    ("L2Loss", |n, _| Ok(n.input(0) * n.gradient(0))),
    ("Cumsum", |n, _| reverse_cumsum(n.gradient(0))),
    ("Cumprod", |n, _| {
        Ok(reverse_cumsum(n.gradient(0) * n.output(0))?.with("DivNoNan", &[n.input(0)]))
    }),
    ("SegmentSum UnsortedSegmentSum", |n, _| Ok(by_segment(n.gradient(0)))),
    ("SegmentMean", |n, _| {
        Ok(by_segment(n.gradient(0).with("DivNoNan", &[segment_sum(n.input(0).then("OnesLike"))])))
    }),
    ("SegmentMax SegmentMin UnsortedSegmentMax UnsortedSegmentMin", |n, _| {
        let x = n.input(0);
        let chosen = x.with("Equal", &[by_segment(n.output(0))]).cast(x.dtype());
        Ok(chosen * by_segment(n.gradient(0).with("DivNoNan", &[segment_sum(chosen)])))
    }),
    (
        "SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN SparseSegmentSumWithNumSegments \
         SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments",
        |n, _| {
            let op = format!("{}Grad", n.op().trim_end_matches("WithNumSegments"));
            Ok(n.gradient(0).with(&op, &[n.input(1), n.input(2), n.input(0).dim(0)]))
        },
    ),
];
