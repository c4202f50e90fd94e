//! Convolution, pooling, normalisation, losses and image resizing.

use super::formula::*;

/// A convolution and its two gradients. All three are linear in each operand.
fn convolution(n: &Backward, i: usize) -> Result<Term<'_>> {
    let (base, role) = n.op().split_once("Backprop").unwrap_or((n.op(), ""));
    let version = if base == "Conv3D" { "V2" } else { "" };
    let [to_input, to_filter] =
        ["Input", "Filter"].map(|what| format!("{base}Backprop{what}{version}"));
    let (d, [first, second, third]) = (n.gradient(0), [0, 1, 2].map(|index| n.input(index)));
    Ok(match (role.trim_end_matches("V2"), i) {
        ("", 0) => alike(n, &to_input, &[first.shape(), second, d]),
        ("", _) => alike(n, &to_filter, &[first, second.shape(), d]),
        ("Input", 1) => alike(n, &to_filter, &[d, second.shape(), third]),
        ("Input", _) => alike(n, base, &[d, second]),
        (_, 0) => alike(n, &to_input, &[first.shape(), d, third]),
        _ => alike(n, base, &[first, d]),
    })
}

fn batch_norm(n: &Backward, i: usize) -> Result<Term<'_>> {
    let version = n.op().trim_start_matches("FusedBatchNorm");
    let mut inputs = vec![n.gradient(0), n.input(0), n.input(1)];
    inputs.extend(
        [3, 4].map(|at| if n.attr("is_training") == Ok(true) { n.output(at) } else { n.input(at) }),
    );
    inputs.extend((version == "V3").then(|| n.output(5)));
    Ok(if i < 3 {
        alike(n, &format!("FusedBatchNormGrad{version}"), &inputs).sibling(i)
    } else {
        n.none()
    })
}

fn through_softmax<'a>(d: Term<'a>, softmax: Term<'a>) -> Term<'a> {
    (d - (d * softmax).reduce("Sum", d.int(-1))) * softmax
}

fn cross_entropy(n: &Backward, i: usize) -> Result<Term<'_>> {
    let (logits, d) = (n.input(0), n.gradient(0).unsqueeze(-1));
    let gradient = match i {
        1 => -d * logits.then("LogSoftmax"),
        _ => d * n.output(1),
    };
    // The second output, the softmax less the labels, has a gradient only at the second order.
    let gradient = match (n.has_gradient(1), i) {
        (false, _) => gradient,
        (true, 1) => gradient - n.gradient(1),
        (true, _) => gradient + through_softmax(n.gradient(1), logits.then("Softmax")),
    };
    Ok(gradient.unbroadcast(n.input(i)))
}

/// The gradient of the weights that multiply `parts`, side by side.
fn weights_gradient<'a>(parts: [Term<'a>; 2], d: Term<'a>) -> Term<'a> {
    let joined = parts[0].with("ConcatV2", &[parts[1], d.int(1)]);
    d.node().build("MatMul", attrs! { transpose_a: true }, &[joined, d])
}

/// The inputs and first `outputs` outputs of a recurrent op, and then the gradients of `states`.
fn recurrent_grad<'a>(n: &'a Backward, op: &str, outputs: usize, states: &[usize]) -> Term<'a> {
    let gradients = states.iter().map(|&state| n.gradient(state));
    let inputs = n.inputs().into_iter().chain((0..outputs).map(|at| n.output(at))).chain(gradients);
    alike(n, op, &inputs.collect::<Vec<_>>())
}

fn lstm_cell(n: &Backward, i: usize) -> Result<Term<'_>> {
    let found = recurrent_grad(n, "LSTMBlockCellGrad", 6, &[1, 6]);
    let (gates, x) = (found.sibling(1), n.input(0));
    let to_inputs = |rows| n.build("MatMul", attrs! { transpose_b: true }, &[gates, rows]);
    Ok(match i {
        0 => to_inputs(n.input(3).span(x.int(0), x.dim(1))),
        1 => found,
        2 => to_inputs(n.input(3).tail(x.dim(1))),
        3 => weights_gradient([x, n.input(2)], gates),
        7 => gates.then("BiasAddGrad"),
        peephole => found.sibling(peephole - 2),
    })
}

fn gru_cell(n: &Backward, i: usize) -> Result<Term<'_>> {
    let found = recurrent_grad(n, "GRUBlockCellGrad", 3, &[3]);
    let (candidate, gates, x, state) = (found.sibling(2), found.sibling(3), n.input(0), n.input(1));
    Ok(match i {
        0 | 1 => found.sibling(i),
        2 => weights_gradient([x, state], gates),
        3 => weights_gradient([x, state * n.output(0)], candidate),
        4 => gates.then("BiasAddGrad"),
        _ => candidate.then("BiasAddGrad"),
    })
}

/// Patches of an image whose elements are their own numbers tell where each gradient belongs.
fn patches(n: &Backward, _: usize) -> Result<Term<'_>> {
    let (x, size) = (n.input(0), n.input(0).then("Size"));
    let numbered = (size.iota() + 1.0).reshape(x.shape()).cast(DType::F64);
    let places = alike(n, n.op(), &[numbered]).int32() - 1.0;
    Ok(n.gradient(0).with("UnsortedSegmentSum", &[places, size]).reshape(x.shape()))
}

fn grad_op(n: &Backward) -> String {
    format!("{}Grad", n.op())
}

pub(super) const RULES: &[Entry] = &[
    (
        "Conv2D Conv2DBackpropInput Conv2DBackpropFilter Conv3D Conv3DBackpropInputV2 \
         Conv3DBackpropFilterV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput \
         DepthwiseConv2dNativeBackpropFilter",
        convolution,
    ),
    ("Dilation2D", |n, i| {
        let op = ["Dilation2DBackpropInput", "Dilation2DBackpropFilter"][i];
        Ok(alike(n, op, &[n.input(0), n.input(1), n.gradient(0)]))
    }),
    ("BiasAdd BiasAddV1", |n, i| {
        Ok(if i == 0 { n.gradient(0) } else { alike(n, "BiasAddGrad", &[n.gradient(0)]) })
    }),
    ("BiasAddGrad", |n, _| Ok(alike(n, "BiasAdd", &[n.input(0).then("ZerosLike"), n.gradient(0)]))),
    ("MaxPool MaxPool3D", |n, _| {
        Ok(alike(n, &grad_op(n), &[n.input(0), n.output(0), n.gradient(0)]))
    }),
    ("MaxPoolV2", |n, _| {
        Ok(alike(
            n,
            "MaxPoolGradV2",
            &[n.input(0), n.output(0), n.gradient(0), n.input(1), n.input(2)],
        ))
    }),
    ("MaxPoolWithArgmax", |n, _| {
        Ok(alike(n, "MaxPoolGrad", &[n.input(0), n.output(0), n.gradient(0)]))
    }),
    ("MaxPoolGrad", |n, i| {
        Ok(if i == 2 {
            alike(n, &grad_op(n), &[n.input(0), n.input(1), n.gradient(0)])
        } else {
            n.none()
        })
    }),
    ("AvgPool AvgPool3D", |n, _| Ok(alike(n, &grad_op(n), &[n.input(0).shape(), n.gradient(0)]))),
    ("AvgPoolGrad AvgPool3DGrad", |n, _| {
        Ok(alike(n, n.op().trim_end_matches("Grad"), &[n.gradient(0)]))
    }),
    ("LRN", |n, _| Ok(alike(n, "LRNGrad", &[n.gradient(0), n.input(0), n.output(0)]))),
    ("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norm),
    ("BatchNormWithGlobalNormalization", |n, i| {
        let inputs = [n.input(0), n.input(1), n.input(2), n.input(4), n.gradient(0)];
        Ok(alike(n, &grad_op(n), &inputs).sibling(i))
    }),
    ("ExtractImagePatches ExtractVolumePatches", patches),
    ("LSTMBlockCell", lstm_cell),
    ("GRUBlockCell", gru_cell),
    ("BlockLSTM BlockLSTMV2", |n, i| {
        Ok(recurrent_grad(n, &n.op().replace("LSTM", "LSTMGrad"), 7, &[1, 6]).sibling(i - 1))
    }),
    ("Softmax", |n, _| Ok(through_softmax(n.gradient(0), n.output(0)))),
    ("LogSoftmax", |n, _| {
        let d = n.gradient(0);
        Ok(d - d.reduce("Sum", d.int(-1)) * n.output(0).then("Exp"))
    }),
    ("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", cross_entropy),
    ("CTCLoss CTCLossV2", |n, _| Ok(n.output(1) * n.gradient(0).unsqueeze(-1))),
    ("ResizeBilinear ResizeBicubic", |n, _| {
        Ok(alike(n, &grad_op(n), &[n.gradient(0), n.input(0)]))
    }),
    ("ResizeNearestNeighbor", |n, _| {
        let (x, d) = (n.input(0), n.gradient(0));
        Ok(alike(n, &grad_op(n), &[d, x.shape().span(x.int(1), x.int(3))]))
    }),
    ("CropAndResize", |n, i| {
        let (image, boxes, d) = (n.input(0), [n.input(1), n.input(2)], n.gradient(0));
        let attrs = attrs! { T: image.dtype(), method: n.attr::<&str>("method")? };
        Ok(match i {
            0 => n.build("CropAndResizeGradImage", attrs, &[d, boxes[0], boxes[1], image.shape()]),
            _ => d.with("CropAndResizeGradBoxes", &[image, boxes[0], boxes[1]]),
        })
    }),
];
