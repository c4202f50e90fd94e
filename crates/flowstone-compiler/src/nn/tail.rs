//! What follows a product: changes of shape, constants for each channel, one addend, and an activation.

use std::ops::RangeInclusive;

use flowstone_math::epilogue::{Activation, Addend, Epilogue};
use flowstone_runtime::flow::FlowNode;
use flowstone_runtime::prelude::*;

use super::activation;
use super::pattern::{Operands, Patterns, has_channels_last, other_operand};

/// A channel's scale and offset.
type Term = (f32, f32);

/// What one node does to the result's shape, or requires of it.
#[derive(Clone, PartialEq)]
enum Shaping {
    Reshape(Output),
    Squeeze(i64),
    Expand(i64),
    /// The shape must end in these sizes, and its rank be in the range.
    Channels(Shape, RangeInclusive<usize>),
    Add(Output),
    /// Like `Add`, of what must be a vector along the last of several axes.
    Bias(Output),
}

/// What a layer's kernel can do to its results.
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    pub scales: bool,
    pub adds: bool,
}

/// `activation(result * scales + bias + addend)`.
#[derive(Clone, Default)]
pub(super) struct Tail {
    /// The length of a row of results, if the weights or a constant have shown it.
    channels: Option<usize>,
    shapings: Vec<Shaping>,
    pub scales: Option<Vec<f32>>,
    pub bias: Option<Vec<f32>>,
    pub addend: Option<Output>,
    pub activation: Activation,
}

/// How one call uses the addend.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Adding {
    Nothing,
    /// It is a row, which serves as the bias.
    Row(Output),
    Whole(Output),
    /// Its buffer has become the output.
    InPlace,
}

fn without_leading_ones(dims: &[usize]) -> &[usize] {
    &dims[dims.iter().take_while(|&&dim| dim == 1).count()..]
}

impl Tail {
    pub(super) fn new(channels: Option<usize>) -> Tail {
        Tail { channels, ..Tail::default() }
    }

    /// Takes in what follows the last of `members`, but no node that `is_free` refuses.
    pub(super) fn grow(
        &mut self,
        flow: &Patterns<'_>,
        abilities: Abilities,
        members: &mut Vec<NodeId>,
        is_free: &dyn Fn(NodeId) -> bool,
    ) {
        /// Keeps planning linear in the size of the graph.
        const MOST_MEMBERS: usize = 32;
        while let Some(&end) = members.last().filter(|_| members.len() < MOST_MEMBERS) {
            if let Some((activation, nodes)) = activation::after(flow, end) {
                self.activation = activation;
                return members.extend(nodes);
            }
            let reader = flow.only_reader(end).filter(|&reader| is_free(reader));
            match reader
                .filter(|&reader| self.absorb(flow, reader, end.into(), abilities).is_some())
            {
                Some(reader) => members.push(reader),
                None => return,
            }
        }
    }

    /// Takes in a node that reads `x`, the result so far; or changes nothing and gives `None`.
    pub(super) fn absorb(
        &mut self,
        flow: &Patterns<'_>,
        id: NodeId,
        x: Output,
        abilities: Abilities,
    ) -> Option<()> {
        let (node, op) = (&flow[id], flow.op(id));
        if node.inputs[0] != x && !matches!(op, "Add" | "AddV2" | "Mul") {
            return None;
        }
        let may_scale = abilities.scales && self.addend.is_none();
        let constant = || flow.floats(other_operand(node, x));
        let shaping = match op {
            "Reshape" => Shaping::Reshape(node.inputs[1]),
            "ExpandDims" => Shaping::Expand(flow.integers(node.inputs[1], &[])?[0]),
            "Squeeze" => match node.attr::<Vec<i64>>("squeeze_dims").ok()?[..] {
                [axis] => Shaping::Squeeze(axis),
                _ => return None,
            },
            "BiasAdd" if has_channels_last(node) => match constant() {
                Some(bias) if bias.rank() == 1 => {
                    self.fold(bias, 2..=Shape::MAX_RANK, |b| (1.0, b))?
                }
                None if abilities.adds && self.addend.is_none() && self.bias.is_none() => {
                    self.addend = Some(node.inputs[1]);
                    Shaping::Bias(node.inputs[1])
                }
                _ => return None,
            },
            "Add" | "AddV2" => match constant() {
                Some(term) => self.fold(term, 0..=Shape::MAX_RANK, |b| (1.0, b))?,
                None if abilities.adds && self.addend.is_none() => {
                    Shaping::Add(*self.addend.insert(other_operand(node, x)))
                }
                None => return None,
            },
            "Sub" => self.fold(constant()?, 0..=Shape::MAX_RANK, |b| (1.0, -b))?,
            "Mul" if may_scale => self.fold(constant()?, 0..=Shape::MAX_RANK, |a| (a, 0.0))?,
            "RealDiv" if may_scale => {
                self.fold(constant()?, 0..=Shape::MAX_RANK, |a| (a.recip(), 0.0))?
            }
            _ if may_scale && flow.only_first_output_is_read(id) => {
                let (terms, ranks) = batch_norm_terms(flow, node, op)?;
                self.fold_terms(&terms, &[terms.len()], ranks)?
            }
            _ => return None,
        };
        if self.shapings.last() != Some(&shaping) || !matches!(shaping, Shaping::Channels(..)) {
            self.shapings.push(shaping);
        }
        Some(())
    }

    fn fold(
        &mut self,
        constant: &Tensor,
        ranks: RangeInclusive<usize>,
        term: fn(f32) -> Term,
    ) -> Option<Shaping> {
        let len = constant.len();
        if self.channels.is_some_and(|channels| len != 1 && len != channels) {
            return None;
        }
        let terms: Vec<_> = constant.as_slice().ok()?.iter().copied().map(term).collect();
        // Only a broadcasting op may add a single value to every channel.
        let dims = if *ranks.start() > 0 {
            constant.shape()
        } else {
            without_leading_ones(constant.shape())
        };
        self.fold_terms(&terms, dims, constant.rank().max(*ranks.start())..=*ranks.end())
    }

    /// Multiplies each channel by the first of its terms, and adds the second.
    fn fold_terms(
        &mut self,
        terms: &[Term],
        dims: &[usize],
        ranks: RangeInclusive<usize>,
    ) -> Option<Shaping> {
        let channels = self.channels.or((!dims.is_empty()).then_some(terms.len()))?;
        let fits = dims.is_empty()
            || (terms.len() == channels && (dims.len() == 1 || dims.last() != Some(&1)));
        if !fits || terms.is_empty() || !terms.iter().all(|(scale, _)| scale.is_finite()) {
            return None;
        }
        self.channels = Some(channels);
        if terms.iter().any(|&(scale, _)| scale != 1.0) {
            let scales = self.scales.get_or_insert_with(|| vec![1.0; channels]);
            scales.iter_mut().zip(terms.iter().cycle()).for_each(|(old, (scale, _))| *old *= scale);
        }
        if self.bias.is_some() || terms.iter().any(|&(_, offset)| offset != 0.0) {
            let bias = self.bias.get_or_insert_with(|| vec![0.0; channels]).iter_mut();
            bias.zip(terms.iter().cycle())
                .for_each(|(old, (scale, offset))| *old = *old * scale + offset);
        }
        Some(Shaping::Channels(dims.into(), ranks))
    }

    pub(super) fn channels(&self) -> Option<usize> {
        self.channels
    }

    /// What it reads, besides the result.
    pub(super) fn operands(&self) -> impl Iterator<Item = Output> {
        self.shapings.iter().filter_map(|shaping| match shaping {
            Shaping::Reshape(operand) | Shaping::Add(operand) | Shaping::Bias(operand) => {
                Some(*operand)
            }
            _ => None,
        })
    }

    /// Carries the `shape` of a result with rows of `channels` to the end, unless something doesn't fit.
    #[inline]
    pub(super) fn resolve(
        &self,
        operands: &Operands<'_, '_>,
        shape: &mut Shape,
        channels: usize,
    ) -> Option<Adding> {
        if shape.contains(&0) || self.channels.is_some_and(|expected| expected != channels) {
            return None;
        }
        let mut adding = Adding::Nothing;
        for shaping in &self.shapings {
            match *shaping {
                Shaping::Reshape(sizes) => *shape = reshaped(shape, operands.get(sizes))?,
                Shaping::Expand(axis) => {
                    *shape = shape.inserted(resolve_axis(axis, shape.len() + 1).ok()?, 1)
                }
                Shaping::Squeeze(axis) => {
                    *shape = shape.removed(
                        resolve_axis(axis, shape.len()).ok().filter(|&axis| shape[axis] == 1)?,
                    );
                }
                Shaping::Channels(ref dims, ref ranks)
                    if ranks.contains(&shape.len()) && shape.ends_with(dims) => {}
                Shaping::Channels(..) => return None,
                Shaping::Bias(name)
                    if shape.len() < 2
                        || operands.get(name).shape()[..] != shape[shape.len() - 1..] =>
                {
                    return None;
                }
                Shaping::Add(name) | Shaping::Bias(name) => {
                    let addend = operands.get(name).shape();
                    let dims = without_leading_ones(addend);
                    if addend.len() > shape.len() || !shape.ends_with(dims) {
                        return None;
                    }
                    adding = match dims {
                        _ if dims == without_leading_ones(shape) => Adding::Whole(name),
                        &[len] if len == channels && self.bias.is_none() => Adding::Row(name),
                        _ => return None,
                    };
                }
            }
        }
        Some(adding)
    }

    /// A tensor for the results: the addend's own, if nothing else reads that, not even `input`.
    #[inline]
    pub(super) fn output(
        operands: &mut Operands<'_, '_>,
        input: Output,
        shape: Shape,
        adding: &mut Adding,
    ) -> Result<Tensor> {
        if let Adding::Whole(addend) = *adding
            && addend != input
            && let Some(tensor) = operands.ctx.forward_input(operands.position(addend))
        {
            *adding = Adding::InPlace;
            return tensor.reshape(shape);
        }
        Tensor::scratch(DType::F32, shape)
    }

    /// All that is left to do once the scales are in the weights.
    #[inline]
    pub(super) fn epilogue<'a>(
        &'a self,
        operands: &'a Operands<'_, '_>,
        adding: Adding,
    ) -> Result<Epilogue<'a>> {
        let mut epilogue = Epilogue {
            bias: self.bias.as_deref(),
            addend: Addend::None,
            activation: self.activation,
        };
        match adding {
            Adding::Nothing => {}
            Adding::Row(name) => epilogue.bias = Some(operands.get(name).as_slice()?),
            Adding::Whole(name) => epilogue.addend = Addend::Values(operands.get(name).as_slice()?),
            Adding::InPlace => epilogue.addend = Addend::Output,
        }
        Ok(epilogue)
    }
}

/// What `Reshape` would make of `shape`, if `sizes` are valid.
fn reshaped(shape: &Shape, sizes: &Tensor) -> Option<Shape> {
    let (len, sizes) =
        (shape.elements().ok()?, sizes.to_i64s().ok().filter(|_| sizes.rank() == 1)?);
    let mut dims: Shape =
        sizes.iter().map(|&size| usize::try_from(size.abs()).ok()).collect::<Option<_>>()?;
    match sizes.iter().enumerate().filter(|(_, size)| **size <= 0).collect::<Vec<_>>()[..] {
        [] => {}
        [(axis, -1)] => dims[axis] = len / dims.elements().ok()?,
        _ => return None,
    }
    (dims.elements().ok()? == len).then_some(dims)
}

/// The scale and offset of each channel, if the node is a batch normalisation by constants, and the
/// ranks that it accepts.
fn batch_norm_terms(
    flow: &Patterns<'_>,
    node: &FlowNode,
    op: &str,
) -> Option<(Vec<Term>, RangeInclusive<usize>)> {
    let (positions, epsilon, scaled, ranks) = match op {
        "FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3"
            if has_channels_last(node) && node.attr("is_training") == Ok(false) =>
        {
            ([1, 2, 3, 4], "epsilon", true, 4..=5)
        }
        "BatchNormWithGlobalNormalization" => {
            ([4, 3, 1, 2], "variance_epsilon", node.attr("scale_after_normalization").ok()?, 4..=4)
        }
        _ => return None,
    };
    let (epsilon, channels) = (node.attr::<f32>(epsilon).ok()?, flow.floats(node.inputs[1])?.len());
    let vector = |index: usize| {
        flow.floats(node.inputs[index])
            .filter(|vector| *vector.shape() == [channels])?
            .as_slice::<f32>()
            .ok()
    };
    let [Some(scale), Some(offset), Some(mean), Some(variance)] = positions.map(vector) else {
        return None;
    };
    let term = |c: usize| {
        let gain = if scaled { scale[c] } else { 1.0 } / (variance[c] + epsilon).sqrt();
        (gain, offset[c] - mean[c] * gain)
    };
    Some(((0..channels).map(term).collect(), ranks))
}
