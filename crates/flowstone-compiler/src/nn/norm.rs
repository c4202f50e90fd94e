//! Batch normalisations that follow no product.

use flowstone_math::normalize::{Affine, LayerNorm};
use flowstone_math::pool;
use flowstone_runtime::prelude::*;

use super::pattern::{Operands, Patterns};
use super::tail::Tail;

/// A batch normalisation by constants, which the tail holds.
pub(super) fn by_channel(
    operands: &Operands<'_, '_>,
    input: Output,
    tail: &Tail,
) -> Result<Option<Tensor>> {
    let (x, channels) = (operands.get(input), tail.channels().unwrap_or_default());
    let mut shape = x.shape().clone();
    if tail.resolve(operands, &mut shape, channels).is_none() {
        return Ok(None);
    }
    let (zeros, ones) = (vec![0.0; channels], vec![1.0; channels]);
    let (gain, offset) =
        (tail.scales.as_ref().unwrap_or(&ones), tail.bias.as_ref().unwrap_or(&zeros));
    let mut out = Tensor::scratch(DType::F32, shape)?;
    Affine { center: &zeros, gain, offset }.apply(x.as_slice()?, None, out.as_mut_slice()?);
    activate(tail, out)
}

fn activate(tail: &Tail, mut out: Tensor) -> Result<Option<Tensor>> {
    if tail.activation != Default::default() {
        pool::for_each_chunk(out.as_mut_slice()?, 1, &|_, values| tail.activation.apply(values));
    }
    Ok(Some(out))
}

/// A layer normalisation as Keras spells it: the training form of batch normalisation, on one
/// image whose channels come first and are the rows.
pub(super) struct ByRow {
    /// The image, and the scale and offset of each row.
    pub operands: [Output; 3],
    epsilon: f32,
}

impl ByRow {
    pub(super) fn of(flow: &Patterns<'_>, id: NodeId) -> Option<ByRow> {
        let node =
            flow.made_by(id.into(), &["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"])?;
        let fits = node.attr("data_format") == Ok("NCHW")
            && node.attr("is_training") == Ok(true)
            && node.attr("exponential_avg_factor") == Ok(1f32)
            && flow.dtype(node.inputs[1]) == DType::F32
            && flow.only_first_output_is_read(id);
        fits.then_some(ByRow {
            operands: [0, 1, 2].map(|index| node.inputs[index]),
            epsilon: node.attr("epsilon").ok()?,
        })
    }

    pub(super) fn run(&self, operands: &Operands<'_, '_>, tail: &Tail) -> Result<Option<Tensor>> {
        let [x, scale, offset] = self.operands.map(|name| operands.get(name));
        let mut shape = x.shape().clone();
        let [1, rows, height, width] = shape[..] else { return Ok(None) };
        let fits = *scale.shape() == [rows] && *offset.shape() == [rows];
        if !fits || tail.resolve(operands, &mut shape, height.saturating_mul(width)).is_none() {
            return Ok(None);
        }
        let (by_row, by_column) = (
            [scale.as_slice()?, offset.as_slice()?],
            [tail.scales.as_deref(), tail.bias.as_deref()],
        );
        let mut out = Tensor::scratch(DType::F32, shape)?;
        LayerNorm { epsilon: self.epsilon, by_row, by_column }
            .apply(x.as_slice()?, out.as_mut_slice()?);
        activate(tail, out)
    }
}
