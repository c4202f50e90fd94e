//! Convolutions, with the padding before them and the dilation that `SpaceToBatchND` spells.

use std::sync::Arc;

use flowstone_math::conv::{self, PackedFilters, Stage, run_chain};
use flowstone_math::window::{Axis, Padding, Slide, Window};
use flowstone_runtime::prelude::*;
use smallvec::SmallVec;

use super::exhausted;
use super::pattern::{Operands, Patterns, has_channels_last};
use super::tail::{Adding, Tail};

const NO_PADDING: Padding = Padding::Explicit(0, 0);

/// A two-dimensional convolution of images with their channels last.
pub(super) struct Convolution {
    pub input: Output,
    filter: Output,
    constant: Option<(Tensor, PackedFilters)>,
    depthwise: bool,
    slides: [Slide; 2],
    /// Whether the input lacks a height, which is then one.
    is_sequence: bool,
    /// The paddings of a `SpaceToBatchND`, and the crops of the `BatchToSpaceND` that undoes it.
    blocks: Option<[Output; 2]>,
}

/// The amounts before and after the height and the width, if a `Pad` adds only to those.
pub(super) fn spatial_padding(
    flow: &Patterns<'_>,
    padded: Output,
    rank: usize,
) -> Option<[[usize; 2]; 2]> {
    let amounts = flow.integers(flow.made_by(padded, &["Pad"])?.inputs[1], &[rank, 2])?;
    let (0, 0, 0, 0) = (amounts[0], amounts[1], amounts[2 * rank - 2], amounts[2 * rank - 1])
    else {
        return None;
    };
    pairs(&amounts[2..2 * rank - 2])
}

/// A pair of amounts for the width, or for the height and then the width.
fn pairs(amounts: &[i64]) -> Option<[[usize; 2]; 2]> {
    let mut pairs = [[0; 2]; 2];
    for (place, &amount) in pairs.as_flattened_mut().iter_mut().rev().zip(amounts.iter().rev()) {
        *place = usize::try_from(i32::try_from(amount).ok()?).ok()?;
    }
    Some(pairs)
}

impl Convolution {
    /// The convolution around a node, and the nodes that it stands for.
    pub(super) fn of(flow: &Patterns<'_>, id: NodeId) -> Option<(Convolution, Vec<NodeId>)> {
        let (node, op) = (&flow[id], flow.op(id));
        if !matches!(op, "Conv2D" | "DepthwiseConv2dNative") || !has_channels_last(node) {
            return None;
        }
        let list = |name: &str, len: usize| {
            node.attr::<Vec<usize>>(name).ok().filter(|list| list.len() == len)
        };
        let (strides, dilations) = (list("strides", 4)?, list("dilations", 4)?);
        let slide = |axis: usize| {
            let padding = match node.attr("padding").ok()? {
                "SAME" => Padding::Same,
                "VALID" => NO_PADDING,
                _ => list("explicit_paddings", 8)
                    .map(|all| Padding::Explicit(all[2 * axis], all[2 * axis + 1]))?,
            };
            Some(Slide { stride: strides[axis], dilation: dilations[axis], padding })
        };
        let constant = flow.floats(node.inputs[1]).filter(|filter| filter.rank() == 4);
        let mut conv = Convolution {
            input: node.inputs[0],
            filter: node.inputs[1],
            constant: constant.map(|filter| (filter.clone(), PackedFilters::default())),
            depthwise: op != "Conv2D",
            slides: [slide(1)?, slide(2)?],
            is_sequence: false,
            blocks: None,
        };
        let mut members = vec![id];
        if conv.slides.iter().all(|slide| slide.padding == NO_PADDING) {
            conv.take_preparation(flow, &mut members);
        }
        Some((conv, members))
    }

    /// Takes in whichever of `Pad`, `SpaceToBatchND` and `ExpandDims` lead to the input, in that order.
    fn take_preparation(&mut self, flow: &Patterns<'_>, members: &mut Vec<NodeId>) {
        let is_height =
            |axis: Output| matches!(flow.integers(axis, &[]).as_deref(), Some([1 | -3]));
        let expansion =
            flow.made_by(self.input, &["ExpandDims"]).filter(|node| is_height(node.inputs[1]));
        let mut source = expansion.map_or(self.input, |node| node.inputs[0]);
        let (rank, mut before) = (4 - usize::from(expansion.is_some()), Vec::new());
        if let Some(after) = self.take_blocks(flow, source, members[0], rank) {
            members.extend(after);
            before.push(source.node);
            source = flow[source.node].inputs[0];
        }
        if let Some(amounts) = spatial_padding(flow, source, rank) {
            for (slide, [before, after]) in self.slides.iter_mut().zip(amounts) {
                slide.padding = Padding::Explicit(before, after);
            }
            before.insert(0, source.node);
            source = flow[source.node].inputs[0];
        }
        if !before.is_empty() {
            before.extend(expansion.map(|_| self.input.node));
            members.splice(0..0, before);
            (self.input, self.is_sequence) = (source, expansion.is_some());
        }
    }

    /// Turns blocks that `split` makes into dilations, and gives the nodes that join them after `conv`.
    fn take_blocks(
        &mut self,
        flow: &Patterns<'_>,
        split: Output,
        conv: NodeId,
        rank: usize,
    ) -> Option<Vec<NodeId>> {
        let split = flow.made_by(split, &["SpaceToBatchND"])?;
        let mut after = vec![flow.only_reader(conv)?];
        if rank == 3 {
            let axes: Vec<i64> =
                flow.made_by(after[0].into(), &["Squeeze"])?.attr("squeeze_dims").ok()?;
            after.push(flow.only_reader(after[0]).filter(|_| matches!(axes[..], [1 | -3]))?);
        }
        let join = flow.made_by((*after.last()?).into(), &["BatchToSpaceND"])?;
        let blocks = flow.integers(split.inputs[1], &[rank - 2])?;
        let is_dense = self.slides.iter().all(|slide| (slide.stride, slide.dilation) == (1, 1));
        let are_sizes = blocks.iter().all(|&block| (1..=i32::MAX.into()).contains(&block));
        if !is_dense || !are_sizes || flow.integers(join.inputs[1], &[rank - 2])? != blocks {
            return None;
        }
        for (slide, &block) in self.slides.iter_mut().rev().zip(blocks.iter().rev()) {
            slide.dilation = block as usize;
        }
        self.blocks = Some([split.inputs[2], join.inputs[2]]);
        Some(after)
    }

    fn channels_of(&self, filter: &[usize]) -> Option<usize> {
        if self.depthwise { filter[2].checked_mul(filter[3]) } else { Some(filter[3]) }
    }

    /// The number of output channels, if the filter is constant.
    pub(super) fn channels(&self) -> Option<usize> {
        self.channels_of(self.constant.as_ref()?.0.shape())
    }

    /// Whether it is depthwise, with a constant filter.
    pub(super) fn is_depthwise(&self) -> bool {
        self.depthwise && self.constant.is_some()
    }

    /// Whether it only mixes each pixel's channels, with a constant filter.
    pub(super) fn is_pointwise(&self) -> bool {
        let is_single = |(filter, _): &(Tensor, _)| filter.shape().starts_with(&[1, 1]);
        !self.depthwise && self.constant.as_ref().is_some_and(is_single)
    }

    /// What it reads, besides its input.
    pub(super) fn operands(&self) -> impl Iterator<Item = Output> {
        self.constant
            .is_none()
            .then_some(self.filter)
            .into_iter()
            .chain(self.blocks.into_iter().flatten())
    }

    /// The geometry for an input of this shape, which becomes the output's; `None` unless all fits.
    fn resolve(&self, operands: &Operands<'_, '_>, shape: &mut Shape) -> Option<conv::Convolution> {
        let filter =
            self.constant.as_ref().map_or_else(|| operands.get(self.filter), |(filter, _)| filter);
        if self.is_sequence {
            *shape = Some(&*shape).filter(|shape| shape.len() == 3)?.inserted(1, 1);
        }
        let (&[batch, height, width, inputs], &[rows, columns, depth, _]) =
            (&shape[..], &filter.shape()[..])
        else {
            return None;
        };
        let (outputs, slides) =
            (self.channels_of(filter.shape())?, self.slides_for(operands, [height, width])?);
        if filter.is_empty()
            || shape.contains(&0)
            || inputs % depth != 0
            || (self.depthwise && inputs != depth)
        {
            return None;
        }
        let groups = if self.depthwise { inputs } else { inputs / depth };
        let axes = [Axis::UNIT, slides[0].axis(height, rows)?, slides[1].axis(width, columns)?];
        *shape = [batch, axes[1].output, axes[2].output, outputs].into();
        if self.is_sequence && self.blocks.is_some() {
            *shape = Some(&*shape).filter(|shape| shape[1] == 1)?.removed(1);
        }
        let fits = outputs % groups == 0 && shape.elements().is_ok();
        fits.then_some(conv::Convolution {
            window: Window { batch, axes },
            inputs,
            outputs,
            groups,
        })
    }

    /// The slides, with what the blocks pad and don't crop again.
    fn slides_for(&self, operands: &Operands<'_, '_>, lengths: [usize; 2]) -> Option<[Slide; 2]> {
        let (Some(blocks), mut slides) = (self.blocks, self.slides) else {
            return Some(self.slides);
        };
        let read = |name: Output| {
            let amounts = Some(operands.get(name))
                .filter(|x| *x.shape() == [2 - usize::from(self.is_sequence), 2]);
            pairs(&amounts?.to_i64s().ok()?)
        };
        let (pads, crops) = (read(blocks[0])?, read(blocks[1])?);
        for (axis, slide) in slides.iter_mut().enumerate() {
            let Padding::Explicit(before, after) = slide.padding else { return None };
            let (before, after) = (before + pads[axis][0], after + pads[axis][1]);
            if !(before + lengths[axis] + after).is_multiple_of(slide.dilation) {
                return None;
            }
            slide.padding = Padding::Explicit(
                before.checked_sub(crops[axis][0])?,
                after.checked_sub(crops[axis][1])?,
            );
        }
        Some(slides)
    }
}

/// Runs convolutions that feed one another. Only the last may have an addend, and only a lone one
/// a filter that varies.
pub(super) fn run(
    layers: &[(Convolution, Tail)],
    operands: &mut Operands<'_, '_>,
) -> Result<Option<Tensor>> {
    let input = layers[0].0.input;
    let (mut shape, mut adding) = (operands.get(input).shape().clone(), Adding::Nothing);
    let mut geometries = SmallVec::<[conv::Convolution; 3]>::new();
    for (conv, tail) in layers {
        let Some(geometry) = conv.resolve(operands, &mut shape) else { return Ok(None) };
        let Some(resolved) = tail.resolve(operands, &mut shape, geometry.outputs) else {
            return Ok(None);
        };
        geometries.push(geometry);
        adding = resolved;
    }
    if let [(conv @ Convolution { constant: None, .. }, tail)] = layers {
        let mut out = Tensor::scratch(DType::F32, shape)?;
        let (input, filter) =
            (operands.get(input).as_slice()?, operands.get(conv.filter).as_slice()?);
        geometries[0]
            .run(input, filter, &tail.epilogue(operands, adding)?, out.as_mut_slice()?)
            .map_err(exhausted)?;
        return Ok(Some(out));
    }
    let mut filters = SmallVec::<[Arc<conv::PackedFilter>; 3]>::new();
    for ((conv, tail), geometry) in layers.iter().zip(&geometries) {
        let Some((filter, packed)) = &conv.constant else { return Ok(None) };
        filters.push(
            packed.get(geometry, filter.as_slice()?, tail.scales.as_deref()).map_err(exhausted)?,
        );
    }
    let mut out = Tail::output(operands, input, shape, &mut adding)?;
    let mut stages = SmallVec::<[Stage<'_>; 3]>::new();
    for (index, (_, tail)) in layers.iter().enumerate() {
        let epilogue = tail
            .epilogue(operands, if index + 1 == layers.len() { adding } else { Adding::Nothing })?;
        stages.push(Stage { conv: geometries[index], filter: &filters[index], epilogue });
    }
    run_chain(&stages, operands.get(input).as_slice()?, out.as_mut_slice()?).map_err(exhausted)?;
    Ok(Some(out))
}
