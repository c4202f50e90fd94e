//! Zeros around a rectified image change no maximum, so max pooling can do without their copy.

use flowstone_math::pooling;
use flowstone_math::window::{Axis, Padding, Slide, Window};
use flowstone_runtime::flow::Flow;
use flowstone_runtime::prelude::*;

use super::convolution::spatial_padding;
use super::pattern::{Fusion, Operands, Patterns, has_channels_last, install};

pub(super) fn run(flow: &mut Flow) -> bool {
    let Some(patterns) = Patterns::around(flow, &["MaxPool"]) else { return false };
    let fusions = flow.ids().filter_map(|id| padded_pooling(&patterns, id)).collect();
    install(flow, fusions)
}

fn padded_pooling(flow: &Patterns<'_>, id: NodeId) -> Option<Fusion> {
    let node = flow.made_by(id.into(), &["MaxPool"]).filter(|node| has_channels_last(node))?;
    let (amounts, padded) = (spatial_padding(flow, node.inputs[0], 4)?, node.inputs[0].node);
    let input = flow[padded].inputs[0];
    flow.made_by(input, &["Relu", "Relu6"])?;
    let spatial = |name: &str| match node.attr::<Vec<usize>>(name).ok()?[..] {
        [1, rows, columns, 1] => Some([rows, columns]),
        _ => None,
    };
    let (sizes, strides) = (spatial("ksize")?, spatial("strides")?);
    let reaches_image = (0..2).all(|axis| amounts[axis].iter().all(|&amount| amount < sizes[axis]));
    let axis = move |axis: usize, length: usize| {
        let padding = Padding::Explicit(amounts[axis][0], amounts[axis][1]);
        Slide { stride: strides[axis], dilation: 1, padding }.axis(length, sizes[axis])
    };
    let kernel = move |operands: &mut Operands<'_, '_>| {
        let x = operands.get(input);
        let [batch, height, width, channels] = x.shape()[..] else { return Ok(None) };
        let (Some(rows), Some(columns), false) = (axis(0, height), axis(1, width), x.is_empty())
        else {
            return Ok(None);
        };
        let mut out = Tensor::scratch(DType::F32, [batch, rows.output, columns.output, channels])?;
        let window = Window { batch, axes: [Axis::UNIT, rows, columns] };
        pooling::max(&window, channels, x.as_slice()?, out.as_mut_slice()?);
        Ok(Some(out))
    };
    let fusion = Fusion {
        op: "FusedMaxPool",
        members: vec![padded, id],
        operands: vec![input],
        kernel: Box::new(kernel),
    };
    (reaches_image && node.attr("padding") == Ok("VALID")).then_some(fusion)
}
