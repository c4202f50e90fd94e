//! The box-shaped parts in which partitioned variables are saved.

use std::ops::Range;

use flowstone_tensor::{Result, Shape, Tensor, ensure, error};

use crate::proto::{TensorSliceProto, tensor_slice_proto::Extent};

/// A box within a tensor of a known shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    full: Shape,
    /// `None` is a whole axis, which TensorFlow's keys tell from a range that covers it.
    extents: Vec<Option<Range<usize>>>,
}

impl Slice {
    /// All of a tensor.
    pub fn whole(shape: &Shape) -> Slice {
        Slice { full: shape.clone(), extents: vec![None; shape.rank()] }
    }

    /// Reads a `shape_and_slice` input such as `4 6 0,2:-`. An empty one means no slice.
    pub fn parse(text: &str) -> Result<Option<Slice>> {
        let words: Vec<_> = text.split_whitespace().collect();
        let Some((extents, sizes)) = words.split_last() else { return Ok(None) };
        let extent = |text: &str| match text.split_once(',') {
            Some((start, length)) => {
                Some(Extent { start: start.parse().ok()?, length: Some(length.parse().ok()?) })
            }
            None => (text == "-").then(Extent::default),
        };
        let sizes = sizes.iter().map(|size| size.parse().ok()).collect::<Option<Vec<i64>>>();
        let (sizes, extent) =
            sizes.zip(extents.split(':').map(extent).collect()).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "expected a shape and a slice like '4 6 0,2:-', got '{text}'"
                )
            })?;
        Slice::from_proto(&TensorSliceProto { extent }, &Shape::from_i64s(&sizes)?).map(Some)
    }

    pub(super) fn from_proto(proto: &TensorSliceProto, full: &Shape) -> Result<Slice> {
        full.elements()?;
        let rank = proto.extent.len();
        ensure!(rank == full.rank(), "a slice of rank {rank} does not fit shape {full}");
        let extent = |(&Extent { start, length }, &size): (&Extent, &usize)| {
            let Some(length) = length.filter(|&length| length != -1) else { return Ok(None) };
            let end = start.saturating_add(length);
            let fits = 0 <= start && start <= end && end as usize <= size;
            ensure!(fits, "the slice {start},{length} lies outside shape {full}");
            Ok(Some(start as usize..end as usize))
        };
        let extents = proto.extent.iter().zip(full.iter()).map(extent).collect::<Result<_>>()?;
        Ok(Slice { full: full.clone(), extents })
    }

    pub(super) fn to_proto(&self) -> TensorSliceProto {
        let extent = |range: &Option<Range<usize>>| Extent {
            start: range.as_ref().map_or(0, |range| range.start as i64),
            length: range.as_ref().map(|range| range.len() as i64),
        };
        TensorSliceProto { extent: self.extents.iter().map(extent).collect() }
    }

    /// The shape of the whole tensor.
    pub fn full_shape(&self) -> &Shape {
        &self.full
    }

    /// The shape of the box.
    pub fn shape(&self) -> Shape {
        (0..self.full.rank()).map(|axis| self.range(axis).len()).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.shape().iter().product()
    }

    pub(super) fn is_whole(&self) -> bool {
        self.extents.iter().all(Option::is_none)
    }

    fn range(&self, axis: usize) -> Range<usize> {
        self.extents[axis].clone().unwrap_or(0..self.full[axis])
    }

    /// What two slices of one tensor share.
    pub(super) fn overlap(&self, other: &Slice) -> Slice {
        let shared = |axis| {
            let (ours, theirs) = (self.range(axis), other.range(axis));
            Some(ours.start.max(theirs.start)..ours.end.min(theirs.end))
        };
        Slice { full: self.full.clone(), extents: (0..self.full.rank()).map(shared).collect() }
    }

    /// Copies into `target`, which holds this slice, what `source`, which holds `from`, has of it.
    pub(super) fn fill(&self, target: &mut Tensor, from: &Slice, source: &Tensor) -> Result<()> {
        let shared = self.overlap(from);
        let shape = shared.shape();
        let run = shape.last().map_or(1, |&run| run.max(1));
        for first in (0..shared.len()).step_by(run) {
            let offset_in = |slice: &Slice| {
                let (mut rest, mut offset, mut stride) = (first, 0, 1);
                for axis in (0..shape.rank()).rev() {
                    let position = shared.range(axis).start + rest % shape[axis];
                    offset += (position - slice.range(axis).start) * stride;
                    (rest, stride) = (rest / shape[axis], stride * slice.range(axis).len());
                }
                offset
            };
            target.copy_from(offset_in(self), source, offset_in(from), run)?;
        }
        Ok(())
    }

    /// The key of this slice of a tensor, in an encoding whose bytes sort as its parts do.
    pub(super) fn key(&self, name: &str) -> Vec<u8> {
        let mut key = vec![0];
        for byte in name.bytes() {
            key.push(byte);
            key.extend((byte == 0).then_some(0xff));
        }
        key.extend([0, 1]);
        match self.full.rank() {
            0 => key.push(0),
            rank => key.extend([1, rank as u8]),
        }
        for Extent { start, length } in self.to_proto().extent {
            put_ordered(&mut key, start);
            put_ordered(&mut key, length.unwrap_or(-1));
        }
        key
    }
}

/// A big-endian number whose first bits, one for each of its bytes, are inverted.
fn put_ordered(key: &mut Vec<u8>, value: i64) {
    let magnitude = if value < 0 { !value } else { value };
    let length = (i64::BITS - magnitude.leading_zeros()) as usize / 7 + 1;
    let header = ((1i128 << length) - 1) << (7 * length);
    key.extend(&(i128::from(value) ^ header).to_be_bytes()[16 - length..]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_tensorflows() {
        let slice = Slice::parse("70000 3 64,8192:-").unwrap().unwrap();
        assert_eq!(slice.key("w"), b"\0w\0\x01\x01\x02\xc0\x40\xe0\x20\x00\x80\x7f");
    }

    #[test]
    fn a_malformed_slice_is_refused() {
        for text in ["4", "4 2,3", "4 -1,2", "4 4 -", "x -", "4 1", "4 9223372036854775807,2"] {
            assert!(Slice::parse(text).is_err(), "{text}");
        }
    }
}
