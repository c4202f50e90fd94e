//! Attention: a product, a softmax, and another product, with the transposes around them.

use flowstone_math::attention::{self, Head};
use flowstone_math::broadcast::{Strides, broadcast_dims, broadcast_strides, dense_strides};
use flowstone_math::gemm::Matrix;
use flowstone_runtime::flow::Flow;
use flowstone_runtime::prelude::*;

use super::dense::subscripts;
use super::exhausted;
use super::pattern::{Fusion, Operands, Patterns, install, other_operand};

const PRODUCTS: [&str; 4] = ["Einsum", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"];

pub(super) fn run(flow: &mut Flow) -> bool {
    let Some(patterns) = Patterns::around(flow, &["Softmax"]) else { return false };
    let fusions = flow.ids().filter_map(|id| Attention::around(&patterns, id)).collect();
    install(flow, fusions)
}

/// A tensor as a stack of matrices.
#[derive(Clone)]
struct Stack {
    name: Output,
    /// Its axes in the order batch, row, column; `None` for their own order, at any rank.
    axes: Option<Vec<usize>>,
    /// Whether rows and columns are then exchanged.
    transposed: bool,
}

impl Stack {
    /// The tensor whose axes are named by `has`, seen with the axes `wants`.
    fn named(name: Output, has: &str, wants: &str) -> Option<Stack> {
        let axes: Vec<usize> =
            wants.chars().map(|letter| has.find(letter)).collect::<Option<_>>()?;
        (has.len() == axes.len()).then_some(Stack { name, axes: Some(axes), transposed: false })
    }

    /// Reads through a `Transpose` that makes the tensor, which joins `members`.
    fn look_through(&mut self, flow: &Patterns<'_>, members: &mut Vec<NodeId>) -> Option<()> {
        let order = permutation(flow, self.name.node).filter(|_| self.name.index == 0)?;
        let axes = self.axes.clone().unwrap_or_else(|| (0..order.len()).collect());
        self.axes = Some(
            (axes.len() == order.len()).then(|| axes.iter().map(|&axis| order[axis]).collect())?,
        );
        if !members.contains(&self.name.node) {
            members.insert(0, self.name.node);
        }
        self.name = flow[self.name.node].inputs[0];
        Some(())
    }

    fn view<'a>(&self, operands: &'a Operands<'_, '_>) -> Option<View<'a>> {
        let tensor = Some(operands.get(self.name)).filter(|x| x.rank() >= 2 && !x.is_empty())?;
        let (rank, strides) = (tensor.rank(), dense_strides(tensor.shape()));
        let mut axes: Shape =
            self.axes.as_ref().map_or_else(|| (0..rank).collect(), |axes| axes[..].into());
        if axes.len() != rank {
            return None;
        }
        if self.transposed {
            axes.swap(rank - 2, rank - 1);
        }
        Some(View {
            values: tensor.as_slice().ok()?,
            dims: axes.iter().map(|&axis| tensor.shape()[axis]).collect(),
            strides: axes.iter().map(|&axis| strides[axis]).collect(),
        })
    }
}

/// The order of axes that a `Transpose` by constants gives.
fn permutation(flow: &Patterns<'_>, id: NodeId) -> Option<Vec<usize>> {
    let order = flow.made_by(id.into(), &["Transpose"])?.inputs[1];
    let order = flow.integers(order, &[flow.constant(order)?.len()])?;
    let is_complete = (0..order.len() as i64).all(|axis| order.contains(&axis));
    is_complete.then(|| order.iter().map(|&axis| axis as usize).collect())
}

struct View<'a> {
    values: &'a [f32],
    dims: Shape,
    strides: Strides,
}

impl<'a> View<'a> {
    /// The values of one matrix of the stack, and its strides.
    fn part(&self, mut index: usize) -> (&'a [f32], [usize; 2]) {
        let (batch, mut start) = (self.dims.len() - 2, 0);
        for (size, &stride) in self.dims[..batch].iter().zip(&self.strides).rev() {
            start += index % size * stride as usize;
            index /= size;
        }
        (&self.values[start..], [self.strides[batch] as usize, self.strides[batch + 1] as usize])
    }

    fn matrix(&self, index: usize) -> Matrix<'a> {
        let ((values, strides), rank) = (self.part(index), self.dims.len());
        Matrix::strided(values, [self.dims[rank - 2], self.dims[rank - 1]], strides)
    }
}

struct Attention {
    /// The queries, keys and values, each with a row for each position.
    stacks: [Stack; 3],
    scale: f32,
    mask: Option<Output>,
    /// The result's axes among the batch axes, the queries' and the values' columns.
    order: Option<Vec<usize>>,
}

impl Attention {
    fn around(flow: &Patterns<'_>, softmax: NodeId) -> Option<Fusion> {
        let mut scores = flow.made_by(softmax.into(), &["Softmax"])?.inputs[0];
        let (mix, mut mask, mut scale) = (flow.only_reader(softmax)?, None, 1.0);
        let mut members = vec![softmax, mix];
        let is_scores = |value: &&Output| {
            flow.made_by(**value, &PRODUCTS).is_some()
                || scaling(flow, **value).is_some_and(|(x, _)| flow.made_by(x, &PRODUCTS).is_some())
        };
        if let Some(sum) = flow.made_by(scores, &["Add", "AddV2"]) {
            members.insert(0, scores.node);
            scores = *sum.inputs.iter().find(is_scores)?;
            mask = Some(other_operand(sum, scores));
        }
        if let Some((unscaled, factor)) = scaling(flow, scores) {
            members.insert(0, scores.node);
            (scores, scale) = (unscaled, factor);
        }
        members.insert(0, scores.node);
        if members.windows(2).any(|pair| flow.only_reader(pair[0]) != Some(pair[1])) {
            return None;
        }
        let [queries, keys] = scoring(flow, scores)?;
        let (values, mut order) = mixing(flow, mix, softmax.into())?;
        let mut stacks = [queries, keys, values];
        stacks.iter_mut().for_each(|stack| _ = stack.look_through(flow, &mut members));
        let transpose = flow.only_reader(mix).and_then(|id| Some((id, permutation(flow, id)?)));
        if let Some((id, after)) =
            transpose.filter(|(_, after)| order.is_none() && queries_place(after).is_some())
        {
            members.push(id);
            order = Some(after);
        }
        let operands: Vec<Output> = stacks.iter().map(|stack| stack.name).chain(mask).collect();
        if operands
            .iter()
            .any(|&operand| flow.dtype(operand) != DType::F32 || members.contains(&operand.node))
        {
            return None;
        }
        let attention = Attention { stacks, scale, mask, order };
        Some(Fusion {
            op: "FusedAttention",
            members,
            operands,
            kernel: Box::new(move |operands| attention.run(operands)),
        })
    }

    fn run(&self, operands: &Operands<'_, '_>) -> Result<Option<Tensor>> {
        let Some(([queries, keys, values], mask)) = self.views(operands) else { return Ok(None) };
        let rank = queries.dims.len();
        let dims = queries.dims.with(rank - 1, values.dims[rank - 1]);
        let (shape, place) = match &self.order {
            None => (dims.clone(), Some(rank - 2)),
            Some(order) if order.len() != rank => return Ok(None),
            Some(order) => (order.iter().map(|&axis| dims[axis]).collect(), queries_place(order)),
        };
        let Some(place) = place else { return Ok(None) };
        let head = |index: usize| Head {
            queries: queries.matrix(index),
            keys: keys.matrix(index),
            values: values.matrix(index),
            mask: mask.as_ref().map(|mask| mask.part(index)),
        };
        let (count, interleaved) =
            (dims[..rank - 2].iter().product(), dims[place..rank - 2].iter().product());
        let mut out = Tensor::scratch(DType::F32, shape)?;
        let attention = attention::Attention { count, head: &head, scale: self.scale, interleaved };
        attention.run(out.as_mut_slice()?).map_err(exhausted)?;
        Ok(Some(out))
    }

    /// The stacks and the mask, if the stacks agree without broadcasting.
    fn views<'a>(
        &self,
        operands: &'a Operands<'_, '_>,
    ) -> Option<([View<'a>; 3], Option<View<'a>>)> {
        let [Some(queries), Some(keys), Some(values)] =
            self.stacks.each_ref().map(|stack| stack.view(operands))
        else {
            return None;
        };
        let rank = queries.dims.len();
        let agree = [keys.dims.len(), values.dims.len()] == [rank; 2]
            && keys.dims == queries.dims.with(rank - 2, keys.dims[rank - 2])
            && keys.dims[..rank - 1] == values.dims[..rank - 1];
        let dims = agree.then(|| queries.dims.with(rank - 1, keys.dims[rank - 2]))?;
        let mask = match self.mask.map(|name| operands.get(name)) {
            Some(mask) if broadcast_dims(mask.shape(), &dims)?[..] != dims[..] => return None,
            Some(mask) => Some(View {
                values: mask.as_slice().ok()?,
                dims,
                strides: broadcast_strides(mask.shape(), rank),
            }),
            None => None,
        };
        Some(([queries, keys, values], mask))
    }
}

/// Where the queries' axis is in `order`, if all other axes keep theirs and it isn't the last.
fn queries_place(order: &[usize]) -> Option<usize> {
    let queries = order.len().checked_sub(2)?;
    let place = order[..=queries].iter().position(|&axis| axis == queries)?;
    order.iter().filter(|&&axis| axis != queries).is_sorted().then_some(place)
}

/// What `value` is a constant multiple of, and the factor.
fn scaling(flow: &Patterns<'_>, value: Output) -> Option<(Output, f32)> {
    let node = flow.made_by(value, &["Mul", "RealDiv"])?;
    match (node.op(), flow.scalar(node.inputs[0]), flow.scalar(node.inputs[1])) {
        ("Mul", _, Some(factor)) => Some((node.inputs[0], factor)),
        ("Mul", Some(factor), _) => Some((node.inputs[1], factor)),
        (_, _, divisor) => Some((node.inputs[0], divisor?.recip())),
    }
}

/// The queries and keys whose products are `scores`.
fn scoring(flow: &Patterns<'_>, scores: Output) -> Option<[Stack; 2]> {
    let node = flow.made_by(scores, &PRODUCTS).filter(|node| node.inputs.len() == 2)?;
    if node.op() != "Einsum" {
        let stack =
            |index: usize, transposed| Stack { name: node.inputs[index], axes: None, transposed };
        return Some([
            stack(0, node.attr("adj_x").ok()?),
            stack(1, !node.attr::<bool>("adj_y").ok()?),
        ]);
    }
    let terms = subscripts(node.attr("equation").ok()?)?;
    let (batch, positions) = terms[2].split_at(terms[2].len().checked_sub(2)?);
    let depth = terms[0].chars().find(|&letter| !terms[2].contains(letter))?;
    let stack = |position: &str| {
        let index = usize::from(!terms[0].contains(position));
        Stack::named(node.inputs[index], terms[index], &format!("{batch}{position}{depth}"))
    };
    Some([stack(&positions[..1])?, stack(&positions[1..])?])
}

/// The values that the node `mix` weights, and the order of its result's axes.
fn mixing(
    flow: &Patterns<'_>,
    mix: NodeId,
    weights: Output,
) -> Option<(Stack, Option<Vec<usize>>)> {
    let node = flow.made_by(mix.into(), &PRODUCTS).filter(|node| node.inputs.len() == 2)?;
    let (name, index) = (other_operand(node, weights), usize::from(node.inputs[0] != weights));
    if node.op() != "Einsum" {
        let values = Stack { name, axes: None, transposed: node.attr("adj_y").ok()? };
        return (index == 0 && node.attr("adj_x") == Ok(false)).then_some((values, None));
    }
    let terms = subscripts(node.attr("equation").ok()?)?;
    let (batch, positions) = terms[index].split_at(terms[index].len().checked_sub(2)?);
    let width = terms[1 - index].chars().find(|&letter| !terms[index].contains(letter))?;
    let values =
        Stack::named(name, terms[1 - index], &format!("{batch}{}{width}", &positions[1..]))?;
    let order = Stack::named(name, &format!("{batch}{}{width}", &positions[..1]), terms[2])?.axes?;
    queries_place(&order).map(|_| (values, Some(order)))
}
