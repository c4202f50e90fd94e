//! Copies between strided regions of tensors: the loop under slicing, padding, tiling and the like.

use std::ops::Range;

use flowstone_math::broadcast::{Walk, dense_strides};
use flowstone_runtime::tensor::CopyAxis as Axis;
use smallvec::SmallVec;

use crate::prelude::*;
use crate::selection::Selection;

/// Evenly spaced positions in a tensor's elements. Its maker keeps them inside the tensor.
#[derive(Clone, Debug, Default)]
pub(crate) struct Region {
    origin: usize,
    dims: SmallVec<[usize; 6]>,
    strides: SmallVec<[isize; 6]>,
}

/// `len` positions along one axis, `step` apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) step: isize,
}

impl Span {
    pub(crate) fn new(start: usize, len: usize, step: isize) -> Span {
        Span { start, len, step }
    }

    /// The positions of `range`, from last to first.
    pub(crate) fn reversed(range: Range<usize>) -> Span {
        Span::new(range.end.saturating_sub(1), range.len(), -1)
    }
}

impl From<Range<usize>> for Span {
    #[inline]
    fn from(range: Range<usize>) -> Span {
        Span::new(range.start, range.len(), 1)
    }
}

impl Region {
    /// All of a tensor of this shape.
    #[inline]
    pub(crate) fn whole(dims: &[usize]) -> Region {
        Region { origin: 0, dims: dims.iter().copied().collect(), strides: dense_strides(dims) }
    }

    /// A region from its first position, and each axis's size and stride.
    pub(crate) fn new(origin: usize, axes: impl IntoIterator<Item = (usize, isize)>) -> Region {
        let (dims, strides) = axes.into_iter().unzip();
        Region { origin, dims, strides }
    }

    /// A tensor of shape `from`, repeated to fill the shape `to`; `None` if it doesn't broadcast.
    pub(crate) fn broadcast(from: &[usize], to: &[usize]) -> Option<Region> {
        let fits = from.len() <= to.len()
            && from.iter().rev().zip(to.iter().rev()).all(|(&a, &b)| a == 1 || a == b);
        let strides = || flowstone_math::broadcast::broadcast_strides(from, to.len());
        fits.then(|| Region { origin: 0, dims: to.into(), strides: strides() })
    }

    /// The sizes of its axes.
    pub(crate) fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// Keeps only some positions along `axis`.
    #[inline]
    pub(crate) fn narrow(&mut self, axis: usize, span: impl Into<Span>) {
        let (span, stride) = (span.into(), &mut self.strides[axis]);
        self.origin = self.origin.wrapping_add_signed((span.start as isize).wrapping_mul(*stride));
        // A step can be huge, but only where it is never taken.
        *stride = stride.wrapping_mul(if span.len > 1 { span.step } else { 1 });
        self.dims[axis] = span.len;
    }

    /// Like [`Region::narrow`], on a copy.
    pub(crate) fn narrowed(&self, axis: usize, span: impl Into<Span>) -> Region {
        let mut region = self.clone();
        region.narrow(axis, span);
        region
    }

    /// The same positions, with axis `i` being the former axis `order[i]`.
    pub(crate) fn permuted(&self, order: &[usize]) -> Region {
        Region::new(self.origin, order.iter().map(|&axis| (self.dims[axis], self.strides[axis])))
    }

    /// The first position, if the others follow it without gaps.
    pub(crate) fn contiguous_start(&self) -> Option<usize> {
        let mut expected = 1;
        let is_contiguous = self.dims.iter().zip(&self.strides).rev().all(|(&dim, &stride)| {
            let follows = dim == 1 || stride == expected;
            expected = expected.wrapping_mul(dim as isize);
            follows
        });
        if self.dims.contains(&0) { Some(0) } else { is_contiguous.then_some(self.origin) }
    }

    /// The region's elements in `shape`. They share the source's buffer if they are contiguous.
    pub(crate) fn read(&self, source: &Tensor, shape: impl Into<Shape>) -> Result<Tensor> {
        Selection::of(self, shape)?.read(source)
    }

    /// The copy to this region from one of the same sizes.
    pub(crate) fn transfer(&self, from: &Region) -> Transfer {
        debug_assert_eq!(self.dims, from.dims);
        let mut axes = SmallVec::new();
        if !self.dims.contains(&0) {
            let walk = Walk::new(&self.dims, [&self.strides, &from.strides]);
            axes.extend(walk.axes().map(|(len, [to, from])| Axis { len, to, from }));
        }
        Transfer { axes, to: self.origin, from: from.origin }
    }

    /// Sets this region of `target` to the region `from`, of the same sizes, of `source`.
    pub(crate) fn write(&self, target: &mut Tensor, source: &Tensor, from: &Region) -> Result<()> {
        self.transfer(from).run(target, source)
    }

    /// The copy of one element to all of this region.
    pub(crate) fn filling(&self) -> Transfer {
        self.transfer(&Region::new(0, self.dims.iter().map(|&dim| (dim, 0))))
    }
}

/// A copy from one region to another, with its axes merged as far as they can be.
pub(crate) struct Transfer {
    /// None if there is nothing to copy.
    axes: SmallVec<[Axis; 4]>,
    to: usize,
    from: usize,
}

impl Transfer {
    pub(crate) fn run(&self, target: &mut Tensor, source: &Tensor) -> Result<()> {
        let on_device =
            |target: &mut Tensor| target.copy_on_device(self.to, source, self.from, &self.axes);
        if !(self.axes.is_empty() || target.is_on_device() && on_device(target)?) {
            dispatch!(target.dtype(), cell, T => {
                copy_on_pool::<T>(&self.axes, target.cells_mut()?, self.to, source.cells()?, self.from)
            });
        }
        Ok(())
    }
}

fn copy_on_pool<T: Element>(axes: &[Axis], target: &mut [T], to: usize, source: &[T], from: usize) {
    let (outer, inner) = (axes[0], &axes[1..]);
    let cost = inner.iter().map(|axis| axis.len).product::<usize>();
    let reach = || inner.iter().map(|axis| (axis.len - 1) as isize * axis.to).sum::<isize>();
    // Threads take runs of the outer axis, so each must write to a stretch of its own.
    if pool::task_count(outer.len, cost) == 1
        || axes.iter().any(|axis| axis.to <= 0)
        || reach() >= outer.to
    {
        return copy(axes, target, to, source, from);
    }
    let stride = outer.to as usize;
    let target = &mut target[to..=to + (outer.len - 1) * stride + reach() as usize];
    pool::for_each_rows(target, stride, cost, &|first, target| {
        let mut axes = SmallVec::<[Axis; 6]>::from_slice(axes);
        axes[0].len = target.len().div_ceil(stride);
        copy(&axes, target, 0, source, from.wrapping_add_signed(first as isize * outer.from));
    });
}

fn copy<T: Clone>(axes: &[Axis], target: &mut [T], mut to: usize, source: &[T], mut from: usize) {
    let (rows, row) = match *axes {
        [row] => (Axis { len: 1, ..row }, row),
        [rows, row] => (rows, row),
        _ => (axes[0], axes[0]),
    };
    for _ in 0..rows.len {
        match (row.to, row.from) {
            _ if axes.len() > 2 => copy(&axes[1..], target, to, source, from),
            (1, 1) => copy_run(&mut target[to..to + row.len], &source[from..from + row.len]),
            (1, 0) => target[to..to + row.len].fill(source[from].clone()),
            (1, -1) => {
                let backwards = source[from + 1 - row.len..=from].iter().rev();
                target[to..to + row.len]
                    .iter_mut()
                    .zip(backwards)
                    .for_each(|(a, b)| a.clone_from(b));
            }
            _ => {
                for i in 0..row.len as isize {
                    target[to.wrapping_add_signed(i * row.to)]
                        .clone_from(&source[from.wrapping_add_signed(i * row.from)]);
                }
            }
        }
        (to, from) = (to.wrapping_add_signed(rows.to), from.wrapping_add_signed(rows.from));
    }
}

/// Copies between slices of one length. A short one takes two overlapping moves of fixed size,
/// which cost less than a call to `memcpy`.
#[inline]
pub(crate) fn copy_run<T: Clone>(target: &mut [T], source: &[T]) {
    #[inline]
    fn both_ends<T: Clone>(count: usize, target: &mut [T], source: &[T]) {
        let last = target.len() - count;
        target[..count].clone_from_slice(&source[..count]);
        target[last..][..count].clone_from_slice(&source[last..][..count]);
    }
    match target.len() {
        1 => target[0].clone_from(&source[0]),
        2..=4 => both_ends(2, target, source),
        5..=8 => both_ends(4, target, source),
        9..=16 => both_ends(8, target, source),
        _ => target.clone_from_slice(source),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_copies_match_plain_indexing_on_any_number_of_threads() {
        let dims = [41, 300, 23];
        let source = Tensor::vector(&(0..product(&dims) as i32).collect::<Vec<_>>());
        let spans = [
            [Span::new(1, 40, 1), Span::new(0, 300, 1), Span::new(2, 19, 1)],
            [Span::reversed(0..41), Span::new(5, 98, 3), Span::reversed(0..23)],
            [Span::new(0, 41, 1), Span::new(0, 300, 1), Span::new(20, 3, 1)],
            [Span::new(0, 21, 2), Span::reversed(1..300), Span::new(22, 11, -2)],
        ];
        for (spans, threads) in spans.into_iter().flat_map(|spans| [(spans, 1), (spans, 3)]) {
            let mut region = Region::whole(&dims);
            spans.iter().enumerate().for_each(|(axis, &span)| region.narrow(axis, span));
            let along = |axis: usize| {
                (0..spans[axis].len as i32)
                    .map(move |i| spans[axis].start as i32 + i * spans[axis].step as i32)
            };
            let rows = along(0).flat_map(|i| along(1).map(move |j| i * 300 + j));
            let expected: Vec<_> =
                rows.flat_map(|row| along(2).map(move |k| row * 23 + k)).collect();
            pool::with_threads(threads, || {
                let values = region.read(&source, region.dims()).unwrap();
                assert_eq!(values.as_slice::<i32>().unwrap(), expected);
                let mut target = Tensor::filled([source.len()], -1).unwrap();
                region.write(&mut target, &values, &Region::whole(region.dims())).unwrap();
                let written =
                    target.as_slice::<i32>().unwrap().iter().zip(0..).filter(|&(&x, i)| x == i);
                assert_eq!(written.count(), expected.len());
            });
        }
    }
}
