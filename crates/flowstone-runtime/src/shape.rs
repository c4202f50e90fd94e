//! Shape rules: what is known of an op's outputs before it runs.
//!
//! A rule must never claim what a run could contradict; unknown is always right. For a resource
//! variable's handle, "the shape" is that of the variable.

use std::ops::Deref;

use flowstone_graph::Operation;
use flowstone_tensor::{PartialShape, Result, Tensor, bail, ensure};

/// Gives the shapes of a node's outputs; those left out are unknown.
pub type ShapeRule = fn(&ShapeContext<'_>) -> Result<Vec<PartialShape>>;

/// What is known about a tensor before a run.
#[derive(Clone, Debug, Default)]
pub struct Fact {
    /// Its shape.
    pub shape: PartialShape,
    /// Its value, if that is constant.
    pub value: Option<Tensor>,
}

/// A node as its shape rule sees it. It dereferences to the [`Operation`], for `attr`.
pub struct ShapeContext<'a> {
    /// The op and its attributes.
    pub operation: &'a Operation,
    /// What is known of each input.
    pub inputs: &'a [&'a Fact],
}

impl Deref for ShapeContext<'_> {
    type Target = Operation;

    fn deref(&self) -> &Operation {
        self.operation
    }
}

impl ShapeContext<'_> {
    /// The shape of an input.
    pub fn input(&self, index: usize) -> &PartialShape {
        &self.inputs[index].shape
    }

    /// The value of an input, if it is constant.
    pub fn value(&self, index: usize) -> Option<&Tensor> {
        self.inputs[index].value.as_ref()
    }

    /// The value of an integer input, if it is constant.
    pub fn integers(&self, index: usize) -> Option<Vec<i64>> {
        self.value(index)?.to_i64s().ok()
    }

    /// The sizes of an input that must have this rank.
    pub fn dims<const RANK: usize>(&self, index: usize) -> Result<[Option<usize>; RANK]> {
        let shape = self.input(index);
        let Some(dims) = shape.dims() else { return Ok([None; RANK]) };
        ensure!(dims.len() == RANK, "Shape must be rank {RANK} but is {shape} for input {index}");
        Ok(std::array::from_fn(|axis| dims[axis]))
    }

    /// The shape that an input, a vector of sizes, describes.
    pub fn described_by(&self, index: usize) -> PartialShape {
        match (self.integers(index), self.input(index).dim(0)) {
            (Some(dims), _) => PartialShape::from_i64s(&dims),
            (None, Some(rank)) if rank <= flowstone_tensor::Shape::MAX_RANK => {
                PartialShape::new(vec![None; rank])
            }
            _ => PartialShape::UNKNOWN,
        }
    }
}

/// The first output has the first input's shape.
pub fn same_as_input(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    Ok(vec![node.input(0).clone()])
}

/// Each output has the shape of the input at its position.
pub fn same_as_inputs(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    Ok(node.inputs.iter().map(|fact| fact.shape.clone()).collect())
}

/// Every output is a scalar.
pub fn scalar(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    Ok(vec![[].into(); node.output_types().len()])
}

/// The first output has the shape in the `shape` attribute.
pub fn from_attr(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    Ok(vec![node.attr("shape")?])
}

/// The first input lists the first output's sizes.
pub fn from_input(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    Ok(vec![node.described_by(0)])
}

/// The first output has the shape to which all inputs broadcast.
pub fn broadcast(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    let mut shapes = node.inputs.iter().map(|fact| &fact.shape);
    Ok(vec![shapes.try_fold([].into(), |all, shape| broadcast_pair(&all, shape))?])
}

/// The shape to which two shapes broadcast.
pub fn broadcast_pair(a: &PartialShape, b: &PartialShape) -> Result<PartialShape> {
    let (Some(left), Some(right)) = (a.dims(), b.dims()) else { return Ok(PartialShape::UNKNOWN) };
    let rank = left.len().max(right.len());
    let at = |dims: &[Option<usize>], axis: usize| {
        (axis + dims.len()).checked_sub(rank).map_or(Some(1), |axis| dims[axis])
    };
    let dims = (0..rank).map(|axis| match (at(left, axis), at(right, axis)) {
        (Some(1), other) | (other, Some(1)) => Ok(other),
        (Some(x), Some(y)) if x != y => bail!(InvalidArgument, "Incompatible shapes: {a} vs. {b}"),
        (x, y) => Ok(x.or(y)),
    });
    Ok(PartialShape::new(dims.collect::<Result<Vec<_>>>()?))
}

/// An axis in `0..rank`, from one that may count from the end.
#[inline]
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is not in the range [{}, {rank})", -rank);
    Ok(if axis < 0 { axis + rank } else { axis } as usize)
}
