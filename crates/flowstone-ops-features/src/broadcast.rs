//! Broadcasting by position, for ops whose work on each element outweighs finding it.

use crate::prelude::*;

/// The shape to which two shapes broadcast.
pub(crate) fn common_shape(a: &Shape, b: &Shape) -> Result<Shape> {
    Ok(shape::broadcast_pair(&a.into(), &b.into())?
        .to_shape()
        .expect("known shapes give a known shape"))
}

/// The position in a tensor of shape `from` that lands at `position` once it is broadcast `to`.
pub(crate) fn source(mut position: usize, to: &[usize], from: &[usize]) -> usize {
    let (mut source, mut stride) = (0, 1);
    for (&from, &to) in from.iter().rev().zip(to.iter().rev()) {
        if from != 1 {
            source += position % to * stride;
        }
        (position, stride) = (position / to, stride * from);
    }
    source
}
