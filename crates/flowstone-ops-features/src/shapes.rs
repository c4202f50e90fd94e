//! Shape rules that several of this crate's families share.

use crate::prelude::*;

pub(crate) use flowstone_runtime::shape::{same_as_input as same, scalar};

/// What a shape rule returns.
pub(crate) type Shapes = Result<Vec<PartialShape>>;

/// A shape of which only the rank is known.
pub(crate) fn of_rank(rank: usize) -> PartialShape {
    PartialShape::new(vec![None; rank])
}

/// Every output is a vector.
pub(crate) fn vectors(node: &ShapeContext<'_>) -> Shapes {
    Ok(vec![of_rank(1); node.output_types().len()])
}

/// The dimensions of `front`, then those of `back`.
pub(crate) fn joined(front: &PartialShape, back: &PartialShape) -> PartialShape {
    let both = front.dims().zip(back.dims());
    both.map_or(PartialShape::UNKNOWN, |(front, back)| PartialShape::new([front, back].concat()))
}

/// All but the last `count` dimensions.
pub(crate) fn without_last(shape: &PartialShape, count: usize) -> PartialShape {
    let kept = shape.dims().and_then(|dims| dims.get(..dims.len().checked_sub(count)?));
    kept.map_or(PartialShape::UNKNOWN, |dims| PartialShape::new(dims.iter().copied()))
}

/// The size `back` places from the end, the last being 1.
pub(crate) fn from_end(shape: &PartialShape, back: usize) -> Option<usize> {
    shape.dim(shape.rank()?.checked_sub(back)?)
}

/// The indices, values and dense shape of a sparse tensor of this rank.
pub(crate) fn sparse(rank: Option<usize>) -> Vec<PartialShape> {
    vec![PartialShape::new([None, rank]), of_rank(1), PartialShape::new([rank])]
}

/// The outputs are a sparse matrix.
pub(crate) fn sparse_matrix(_: &ShapeContext<'_>) -> Shapes {
    Ok(sparse(Some(2)))
}

/// The outputs are a sparse tensor of any rank.
pub(crate) fn any_sparse(_: &ShapeContext<'_>) -> Shapes {
    Ok(sparse(None))
}

/// The shapes of `count` sparse tensors: all indices, then all values, then all dense shapes.
pub(crate) fn sparse_lists(count: usize, rank: Option<usize>) -> Vec<PartialShape> {
    sparse(rank).into_iter().flat_map(|shape| vec![shape; count]).collect()
}
