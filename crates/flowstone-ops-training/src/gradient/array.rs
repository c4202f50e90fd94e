//! The identity family, and ops that rearrange elements.

use super::formula::*;

/// The part of the gradient that belongs to one of the tensors that were joined.
fn piece<'a>(n: &'a Backward, parts: &[Term<'a>], axis: Term<'a>, index: usize) -> Term<'a> {
    let axis = axis.int32().modulo(parts[0].rank());
    let shapes = parts[0].with("ShapeN", &parts[1..]);
    let shapes: Vec<_> = (0..parts.len()).map(|part| shapes.sibling(part)).collect();
    let sizes = stack(&shapes).with("GatherV2", &[axis, axis.int(1)]);
    n.build("SplitV", attrs! { num_split: parts.len() }, &[n.gradient(0), sizes, axis])
        .sibling(index)
}

fn joined<'a>(n: &'a Backward, axis: Term<'a>) -> Term<'a> {
    match &all_gradients(n)[..] {
        [whole] => *whole,
        parts => n.build("ConcatV2", attrs! {}, &[parts, &[axis]].concat()),
    }
}

/// Two vectors as the columns of a matrix.
pub(super) fn columns<'a>(first: Term<'a>, second: Term<'a>) -> Term<'a> {
    first.node().build("Pack", attrs! { axis: 1 }, &[first, second])
}

fn undo<'a>(n: &'a Backward, inverse: &str) -> Result<Term<'a>> {
    Ok(alike(n, inverse, &[&[n.gradient(0)], &n.inputs()[1..]].concat()))
}

pub(super) const RULES: &[Entry] = &[
    (
        "Identity RefIdentity Snapshot DeepCopy EnsureShape GuaranteeConst PlaceholderWithDefault \
         DebugGradientIdentity DebugGradientRefIdentity DebugIdentityV2 ReadVariableOp",
        |n, _| Ok(n.gradient(0)),
    ),
    ("IdentityN Print", |n, i| Ok(if n.has_gradient(i) { n.gradient(i) } else { n.none() })),
    ("StopGradient Bitcast", |n, _| Ok(n.none())),
    ("PreventGradient", |n, _| {
        bail!(NotFound, "Gradient explicitly disabled. Reason: {}", n.attr::<&str>("message")?)
    }),
    ("CheckNumerics CheckNumericsV2", |n, _| undo(n, n.op())),
    ("Reshape ExpandDims Squeeze", |n, _| Ok(n.gradient(0).reshape(n.input(0).shape()))),
    ("BroadcastTo", |n, _| Ok(n.gradient(0).unbroadcast(n.input(0)))),
    ("Fill", |n, _| Ok(n.gradient(0).unbroadcast(n.input(1)))),
    ("Transpose ConjugateTranspose", |n, _| {
        let order = n.input(1).int32().modulo(n.input(0).rank());
        Ok(n.gradient(0).with(n.op(), &[order.then("InvertPermutation")]))
    }),
    ("Concat", |n, i| Ok(piece(n, &n.inputs()[1..], n.input(0), i - 1))),
    ("ConcatV2", |n, i| {
        let count = n.attr("N")?;
        Ok(piece(n, &n.inputs()[..count], n.input(count), i))
    }),
    ("Split", |n, _| Ok(joined(n, n.input(0)))),
    ("SplitV", |n, _| Ok(joined(n, n.input(2)))),
    ("Pack", |n, i| {
        let attrs = attrs! { num: n.attr::<i64>("N")?, axis: n.attr::<i64>("axis")? };
        Ok(n.build("Unpack", attrs, &[n.gradient(0)]).sibling(i))
    }),
    ("Unpack", |n, _| Ok(alike(n, "Pack", &all_gradients(n)))),
    ("Tile", |n, _| {
        let x = n.input(0);
        let copies = n.gradient(0).reshape(columns(n.input(1).int32(), x.shape()).flat());
        Ok(copies.with("Sum", &[x.rank().iota() * 2.0]))
    }),
    ("Slice", |n, _| {
        let (before, d) = (n.input(1).int32(), n.gradient(0));
        Ok(d.with("Pad", &[columns(before, n.input(0).shape() - d.shape() - before)]))
    }),
    ("StridedSlice", |n, _| {
        let shape = n.input(0).shape().cast(n.input(1).dtype());
        Ok(alike(
            n,
            "StridedSliceGrad",
            &[shape, n.input(1), n.input(2), n.input(3), n.gradient(0)],
        ))
    }),
    ("StridedSliceGrad", |n, _| {
        Ok(alike(n, "StridedSlice", &[n.gradient(0), n.input(1), n.input(2), n.input(3)]))
    }),
    ("TensorStridedSliceUpdate", |n, i| {
        let place = [n.gradient(0), n.input(1), n.input(2), n.input(3)];
        Ok(match i {
            0 => alike(n, n.op(), &[&place[..], &[n.input(4).then("ZerosLike")]].concat()),
            _ => alike(n, "StridedSlice", &place).unbroadcast(n.input(4)),
        })
    }),
    ("Pad PadV2", |n, i| {
        let (d, paddings) = (n.gradient(0), n.input(1).int32());
        let inner = d
            .with("Slice", &[paddings.with("GatherV2", &[d.int(0), d.int(1)]), n.input(0).shape()]);
        Ok(if i == 0 {
            inner
        } else {
            (d - inner.with("Pad", &[paddings])).unbroadcast(n.input(i))
        })
    }),
    ("MirrorPad", |n, _| undo(n, "MirrorPadGrad")),
    ("MirrorPadGrad", |n, _| undo(n, "MirrorPad")),
    ("Reverse ReverseV2 ReverseSequence MatrixBandPart", |n, _| undo(n, n.op())),
    ("Roll", |n, _| Ok(n.gradient(0).with("Roll", &[-n.input(1), n.input(2)]))),
    ("SpaceToBatch", |n, _| undo(n, "BatchToSpace")),
    ("BatchToSpace", |n, _| undo(n, "SpaceToBatch")),
    ("SpaceToBatchND", |n, _| undo(n, "BatchToSpaceND")),
    ("BatchToSpaceND", |n, _| undo(n, "SpaceToBatchND")),
    ("SpaceToDepth", |n, _| undo(n, "DepthToSpace")),
    ("DepthToSpace", |n, _| undo(n, "SpaceToDepth")),
    ("Diag", |n, _| undo(n, "DiagPart")),
    ("DiagPart", |n, _| undo(n, "Diag")),
    ("MatrixDiag", |n, _| undo(n, "MatrixDiagPart")),
    ("MatrixDiagV3", |n, i| {
        let d = n.gradient(0);
        Ok(if i == 0 {
            alike(n, "MatrixDiagPartV3", &[d, n.input(1), d.number(0.0)])
        } else {
            n.none()
        })
    }),
    ("MatrixDiagPart", |n, _| {
        Ok(n.input(0).then("ZerosLike").with("MatrixSetDiag", &[n.gradient(0)]))
    }),
    ("MatrixDiagPartV3", |n, i| {
        let inputs = [n.input(0).then("ZerosLike"), n.gradient(0), n.input(1)];
        Ok(if i == 0 { alike(n, "MatrixSetDiagV3", &inputs) } else { n.none() })
    }),
    ("MatrixSetDiagV3", |n, i| {
        let (d, band) = (n.gradient(0), n.input(2));
        Ok(match i {
            0 => alike(n, n.op(), &[d, n.input(1).then("ZerosLike"), band]),
            _ => alike(n, "MatrixDiagPartV3", &[d, band, d.number(0.0)]),
        })
    }),
];
