//! A tensor's dimensions, inline up to rank 4.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

use crate::{Result, ensure, error};

const INLINE_RANK: usize = 4;

/// The dimensions of a tensor; it dereferences to `[usize]`.
#[derive(Clone)]
pub struct Shape(Dims);

// Whole words copy faster than a tag byte and a rank byte with padding between.
#[derive(Clone)]
#[repr(u32)]
enum Dims {
    Inline(u32, [usize; INLINE_RANK]),
    Heap(Vec<usize>),
}

impl Shape {
    /// The shape of a scalar.
    pub const SCALAR: Shape = Shape(Dims::Inline(0, [0; INLINE_RANK]));
    /// The shape of an empty vector.
    pub(crate) const EMPTY: Shape = Shape(Dims::Inline(1, [0; INLINE_RANK]));
    /// TensorFlow's limit on dimensions.
    pub const MAX_RANK: usize = 254;

    /// A shape from signed sizes, which must not be negative.
    pub fn from_i64s(dims: &[i64]) -> Result<Shape> {
        let size = |&dim| {
            usize::try_from(dim)
                .map_err(|_| error!(InvalidArgument, "Dimension {dim} must be >= 0 in {dims:?}"))
        };
        dims.iter().map(size).collect()
    }

    /// The sizes as signed numbers.
    pub fn to_i64s(&self) -> Vec<i64> {
        self.iter().map(|&dim| dim as i64).collect()
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.len()
    }

    /// The number of elements. It fails if the non-zero sizes overflow, so any product of a
    /// tensor's dimensions is safe to compute unchecked.
    #[inline]
    pub fn elements(&self) -> Result<usize> {
        ensure!(self.len() <= Self::MAX_RANK, "rank {} is above {}", self.len(), Self::MAX_RANK);
        let (mut product, mut empty) = (1usize, false);
        for &dim in self.iter() {
            empty |= dim == 0;
            product = product.saturating_mul(dim.max(1));
        }
        ensure!(product <= isize::MAX as usize, "Shape {self} has more than 2^63 - 1 elements");
        Ok(if empty { 0 } else { product })
    }

    /// Appends a dimension.
    #[inline]
    pub fn push(&mut self, dim: usize) {
        match &mut self.0 {
            Dims::Inline(rank, dims) if (*rank as usize) < INLINE_RANK => {
                dims[*rank as usize] = dim;
                *rank += 1;
            }
            Dims::Inline(_, dims) => self.0 = Dims::Heap([&dims[..], &[dim]].concat()),
            Dims::Heap(dims) => dims.push(dim),
        }
    }

    /// This shape with a new dimension before `axis`.
    pub fn inserted(&self, axis: usize, dim: usize) -> Shape {
        self[..axis].iter().chain(&[dim]).chain(&self[axis..]).copied().collect()
    }

    /// This shape without `axis`.
    pub fn removed(&self, axis: usize) -> Shape {
        self[..axis].iter().chain(&self[axis + 1..]).copied().collect()
    }

    /// This shape with another size on `axis`.
    #[inline]
    pub fn with(&self, axis: usize, dim: usize) -> Shape {
        let mut shape = self.clone();
        shape[axis] = dim;
        shape
    }
}

impl Default for Shape {
    fn default() -> Shape {
        Shape::SCALAR
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        match &self.0 {
            Dims::Inline(rank, dims) => &dims[..(*rank as usize).min(INLINE_RANK)],
            Dims::Heap(dims) => dims,
        }
    }
}

impl DerefMut for Shape {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        match &mut self.0 {
            Dims::Inline(rank, dims) => &mut dims[..(*rank as usize).min(INLINE_RANK)],
            Dims::Heap(dims) => dims,
        }
    }
}

impl Extend<usize> for Shape {
    #[inline]
    fn extend<I: IntoIterator<Item = usize>>(&mut self, dims: I) {
        dims.into_iter().for_each(|dim| self.push(dim));
    }
}

impl FromIterator<usize> for Shape {
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(dims: I) -> Shape {
        let mut shape = Shape::SCALAR;
        shape.extend(dims);
        shape
    }
}

impl From<&[usize]> for Shape {
    #[inline]
    fn from(dims: &[usize]) -> Shape {
        // Whole arrays stay in registers; pushing one size at a time stalls the copy that follows.
        Shape(match *dims {
            [] => Dims::Inline(0, [0; INLINE_RANK]),
            [a] => Dims::Inline(1, [a, 0, 0, 0]),
            [a, b] => Dims::Inline(2, [a, b, 0, 0]),
            [a, b, c] => Dims::Inline(3, [a, b, c, 0]),
            [a, b, c, d] => Dims::Inline(4, [a, b, c, d]),
            _ => Dims::Heap(dims.to_vec()),
        })
    }
}

impl<const N: usize> From<[usize; N]> for Shape {
    #[inline]
    fn from(dims: [usize; N]) -> Shape {
        dims[..].into()
    }
}

impl From<Vec<usize>> for Shape {
    fn from(dims: Vec<usize>) -> Shape {
        dims[..].into()
    }
}

impl From<&Shape> for Shape {
    #[inline]
    fn from(shape: &Shape) -> Shape {
        shape.clone()
    }
}

impl PartialEq for Shape {
    #[inline]
    fn eq(&self, other: &Shape) -> bool {
        // A call to `memcmp` costs more than comparing a few sizes.
        self.len() == other.len() && self.iter().zip(other.iter()).all(|(a, b)| a == b)
    }
}

impl Eq for Shape {}

impl<const N: usize> PartialEq<[usize; N]> for Shape {
    fn eq(&self, other: &[usize; N]) -> bool {
        self[..] == other[..]
    }
}

impl Hash for Shape {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self[..].hash(state);
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grows_past_the_inline_rank() {
        let shape = Shape::from([1, 2, 3, 4]).inserted(1, 9);
        assert_eq!(shape, [1, 9, 2, 3, 4]);
        assert_eq!(shape.removed(0).elements(), Ok(216));
    }

    #[test]
    fn a_zero_does_not_hide_an_overflow() {
        assert_eq!(Shape::from([0, 1 << 20]).elements(), Ok(0));
        assert!(Shape::from([0, 1 << 40, 1 << 40]).elements().is_err());
        assert!(Shape::from_i64s(&[2, -1]).is_err());
    }
}
