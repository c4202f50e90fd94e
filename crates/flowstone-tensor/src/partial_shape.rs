//! Shapes of which the rank or some sizes are unknown.

use std::fmt;

use crate::{Result, Shape, ensure};

/// What is known about a shape before a run. The default knows nothing.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct PartialShape(Option<Vec<Option<usize>>>);

impl PartialShape {
    /// A shape of unknown rank.
    pub const UNKNOWN: PartialShape = PartialShape(None);

    /// A shape of known rank; `None` is an unknown size.
    pub fn new(dims: impl IntoIterator<Item = Option<usize>>) -> PartialShape {
        PartialShape(Some(dims.into_iter().collect()))
    }

    /// A shape of known rank; a negative size is unknown.
    pub fn from_i64s(dims: &[i64]) -> PartialShape {
        PartialShape::new(dims.iter().map(|&dim| usize::try_from(dim).ok()))
    }

    /// The sizes, with -1 for an unknown one, if the rank is known.
    pub fn to_i64s(&self) -> Option<Vec<i64>> {
        Some(self.dims()?.iter().map(|dim| dim.map_or(-1, |dim| dim as i64)).collect())
    }

    /// The sizes, if the rank is known.
    pub fn dims(&self) -> Option<&[Option<usize>]> {
        self.0.as_deref()
    }

    /// The rank, if known.
    pub fn rank(&self) -> Option<usize> {
        self.dims().map(<[_]>::len)
    }

    /// The size on `axis`, if it exists and is known.
    pub fn dim(&self, axis: usize) -> Option<usize> {
        *self.dims()?.get(axis)?
    }

    /// The shape, if all of it is known.
    pub fn to_shape(&self) -> Option<Shape> {
        self.dims()?.iter().copied().collect()
    }

    /// Whether a tensor of this shape fits.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        self.dims().is_none_or(|dims| {
            dims.len() == shape.len()
                && dims.iter().zip(shape).all(|(known, dim)| known.is_none_or(|k| k == *dim))
        })
    }

    /// What the two know together; fails when they disagree.
    pub fn merge(&self, other: &PartialShape) -> Result<PartialShape> {
        let (Some(ours), Some(theirs)) = (self.dims(), other.dims()) else {
            return Ok(if self.0.is_some() { self } else { other }.clone());
        };
        let agree = |(a, b): (&Option<usize>, &Option<usize>)| a.is_none() || b.is_none() || a == b;
        ensure!(
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(agree),
            "Incompatible shapes: {self} vs. {other}"
        );
        Ok(PartialShape::new(ours.iter().zip(theirs).map(|(a, b)| a.or(*b))))
    }

    /// What holds for both: the shape of a value that may be either.
    pub fn relax(&self, other: &PartialShape) -> PartialShape {
        match (self.dims(), other.dims()) {
            (Some(ours), Some(theirs)) if ours.len() == theirs.len() => {
                PartialShape::new(ours.iter().zip(theirs).map(|(a, b)| a.filter(|_| a == b)))
            }
            _ => PartialShape::UNKNOWN,
        }
    }
}

impl From<&Shape> for PartialShape {
    fn from(shape: &Shape) -> PartialShape {
        PartialShape::new(shape.iter().copied().map(Some))
    }
}

impl<const N: usize> From<[usize; N]> for PartialShape {
    fn from(dims: [usize; N]) -> PartialShape {
        PartialShape::new(dims.map(Some))
    }
}

impl fmt::Display for PartialShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(dims) = self.dims() else { return f.write_str("<unknown>") };
        let size = |dim: &Option<usize>| dim.map_or("?".into(), |dim| dim.to_string());
        write!(f, "[{}]", dims.iter().map(size).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for PartialShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_adds_knowledge_and_relaxing_drops_it() {
        let (a, b) = (PartialShape::from_i64s(&[2, -1, 4]), PartialShape::from_i64s(&[-1, 3, 4]));
        assert_eq!(a.merge(&b), Ok([2, 3, 4].into()));
        assert_eq!(a.relax(&b).to_string(), "[?,?,4]");
        assert!(a.merge(&[3, 3, 4].into()).is_err());
        assert!(a.accepts(&[2, 7, 4]) && !a.accepts(&[2, 7]));
    }
}
