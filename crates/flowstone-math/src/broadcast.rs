//! NumPy-style broadcasting, and row-by-row walks over strided operands.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::pool;

/// The sizes of a row-major array's axes.
pub type Dims = SmallVec<[usize; 6]>;

/// The distance, in elements, between neighbours along each axis.
pub type Strides = SmallVec<[isize; 6]>;

/// The shape that `a` and `b` broadcast to, or `None` if they are incompatible.
pub fn broadcast_dims(a: &[usize], b: &[usize]) -> Option<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut dims = Dims::from_slice(long);
    for (size, &other) in dims.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(dims)
}

/// The strides of a dense row-major array. They are meaningless if the array is empty.
pub fn dense_strides(dims: &[usize]) -> Strides {
    let mut strides: Strides = smallvec![1; dims.len()];
    for axis in (1..dims.len()).rev() {
        strides[axis - 1] = strides[axis].wrapping_mul(dims[axis] as isize);
    }
    strides
}

/// The strides that read a dense array of shape `dims` as one of rank `rank`, repeating it along
/// missing axes and axes of size one.
pub fn broadcast_strides(dims: &[usize], rank: usize) -> Strides {
    let mut strides: Strides = smallvec![0; rank - dims.len()];
    let dense = dense_strides(dims);
    strides
        .extend(dims.iter().zip(dense).map(|(&size, stride)| if size == 1 { 0 } else { stride }));
    strides
}

/// A walk in row-major order over one index space shared by `N` strided operands.
///
/// Axes that every operand crosses contiguously are merged, so rows are as long as possible.
#[derive(Clone, Debug)]
pub struct Walk<const N: usize> {
    /// Innermost first, and never empty.
    axes: SmallVec<[(usize, [isize; N]); 4]>,
}

impl<const N: usize> Walk<N> {
    /// Plans a walk over `dims`. Each operand has one stride per axis.
    pub fn new(dims: &[usize], strides: [&[isize]; N]) -> Self {
        if dims.contains(&0) {
            return Self { axes: smallvec![(0, [0; N])] };
        }
        let mut axes = SmallVec::<[(usize, [isize; N]); 4]>::new();
        for (axis, &size) in dims.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            let steps = strides.map(|operand| operand[axis]);
            match axes.last_mut() {
                Some((len, inner)) if inner.map(|s| s * *len as isize) == steps => *len *= size,
                _ => axes.push((size, steps)),
            }
        }
        if axes.is_empty() {
            axes.push((1, [0; N]));
        }
        Self { axes }
    }

    /// Plans a walk over `dims` of dense operands whose shapes broadcast to it.
    /// Every step of such a walk is zero or one.
    pub fn broadcast(dims: &[usize], operands: [&[usize]; N]) -> Self {
        let strides = operands.map(|operand| broadcast_strides(operand, dims.len()));
        Self::new(dims, strides.each_ref().map(|s| s.as_slice()))
    }

    /// The number of positions.
    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// Whether there is no position to visit.
    pub fn is_empty(&self) -> bool {
        self.row_len() == 0
    }

    /// The length of a whole row.
    pub fn row_len(&self) -> usize {
        self.axes[0].0
    }

    /// Each operand's stride along a row.
    pub fn steps(&self) -> [isize; N] {
        self.axes[0].1
    }

    /// The merged axes, outermost first: each one's size and its stride in each operand.
    pub fn axes(&self) -> impl Iterator<Item = (usize, [isize; N])> {
        self.axes.iter().rev().copied()
    }

    /// The rows that cover `positions`. The first and the last may be partial.
    pub fn rows(&self, positions: Range<usize>) -> Rows<'_, N> {
        let mut index: Dims = smallvec![0; self.axes.len()];
        let mut offsets = [0; N];
        let mut rest = if positions.is_empty() { 0 } else { positions.start };
        for (index, &(size, steps)) in index.iter_mut().zip(&self.axes) {
            if rest == 0 {
                break;
            }
            (rest, *index) = (rest / size, rest % size);
            advance(&mut offsets, steps, *index as isize);
        }
        Rows { axes: &self.axes, index, offsets, positions }
    }
}

/// A run of consecutive positions along the innermost axis of a [`Walk`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row<const N: usize> {
    /// The row-major position of the first element.
    pub start: usize,
    /// The number of elements.
    pub len: usize,
    /// Where the first element lies in each operand, relative to the operand's position zero.
    pub offsets: [isize; N],
}

/// The iterator of [`Walk::rows`].
pub struct Rows<'a, const N: usize> {
    axes: &'a [(usize, [isize; N])],
    index: Dims,
    offsets: [isize; N],
    positions: Range<usize>,
}

impl<const N: usize> Iterator for Rows<'_, N> {
    type Item = Row<N>;

    #[inline]
    fn next(&mut self) -> Option<Row<N>> {
        if self.positions.is_empty() {
            return None;
        }
        let index = self.index.as_mut_slice();
        let (row_len, steps) = self.axes[0];
        let len = (row_len - index[0]).min(self.positions.len());
        let row = Row { start: self.positions.start, len, offsets: self.offsets };
        self.positions.start += len;
        advance(&mut self.offsets, steps, -(index[0] as isize));
        index[0] = 0;
        for (index, &(size, steps)) in index[1..].iter_mut().zip(&self.axes[1..]) {
            *index += 1;
            if *index < size {
                advance(&mut self.offsets, steps, 1);
                break;
            }
            *index = 0;
            advance(&mut self.offsets, steps, 1 - size as isize);
        }
        Some(row)
    }
}

#[inline]
fn advance<const N: usize>(offsets: &mut [isize; N], steps: [isize; N], count: isize) {
    for (offset, step) in offsets.iter_mut().zip(steps) {
        *offset += step * count;
    }
}

/// Fills `dst` with the elements that `walk` visits in `src`, from position `first` on.
/// Position zero of the walk is `src[origin]`.
pub fn gather<T: Clone>(walk: &Walk<1>, src: &[T], origin: usize, first: usize, dst: &mut [T]) {
    let [step] = walk.steps();
    for row in walk.rows(first..first + dst.len()) {
        let at = origin.wrapping_add_signed(row.offsets[0]);
        let dst = &mut dst[row.start - first..][..row.len];
        match step {
            0 => dst.fill(src[at].clone()),
            1 => dst.clone_from_slice(&src[at..at + row.len]),
            _ => {
                for (i, cell) in dst.iter_mut().enumerate() {
                    cell.clone_from(&src[at.wrapping_add_signed(i as isize * step)]);
                }
            }
        }
    }
}

/// A callback of [`for_each_run`].
pub type RunBody<'a, T, U, const N: usize> = dyn Fn([&[T]; N], &mut [U]) + Sync + 'a;

/// Covers `out`, of shape `dims`, with calls to `body`, in parallel if elements of `cost` units
/// repay it. `body` gets a run of `out` and the matching run of each `(values, shape)` operand,
/// which is either as long or a single value that stands for the whole run.
pub fn for_each_run<T: Clone + Sync, U: Send, const N: usize>(
    operands: [(&[T], &[usize]); N],
    dims: &[usize],
    out: &mut [U],
    cost: usize,
    body: &RunBody<'_, T, U, N>,
) {
    /// Rows are batched into tiles of this many elements when at least four fit.
    const TILE: usize = 2048;
    let total = out.len();
    let is_flat = |values: &[T]| values.len() == total || values.len() == 1;
    if operands.iter().all(|operand| is_flat(operand.0)) {
        return pool::for_each_chunk(out, cost, &|start, out| {
            body(operands.map(|(values, _)| flat_run(values, start, out.len())), out);
        });
    }
    let walk = Walk::broadcast(dims, operands.map(|operand| operand.1));
    let (row_len, steps) = (walk.row_len().max(1), walk.steps());
    // A few rows don't repay making a tile.
    if row_len > TILE / 4 || total <= 16 * row_len {
        return pool::for_each_chunk(out, cost, &|start, out| {
            for row in walk.rows(start..start + out.len()) {
                let run = |i: usize| {
                    &operands[i].0[row.offsets[i] as usize..]
                        [..if steps[i] == 0 { 1 } else { row.len }]
                };
                body(std::array::from_fn(run), &mut out[row.start - start..][..row.len]);
            }
        });
    }
    pool::for_each_rows(out, row_len, cost * row_len, &|first_row, out| {
        let tile_len = (TILE / row_len * row_len).min(out.len());
        let mut tiles = operands.map(|(values, shape)| {
            let tile = || (Walk::broadcast(dims, [shape]), vec![values[0].clone(); tile_len]);
            (!is_flat(values)).then(tile)
        });
        for (index, out) in out.chunks_mut(tile_len).enumerate() {
            let start = first_row * row_len + index * tile_len;
            for (i, tile) in tiles.iter_mut().enumerate() {
                // An operand that is one row gives the same tile every time.
                let is_periodic = steps[i] == 1 && operands[i].0.len() == row_len;
                if let Some((walk, tile)) = tile.as_mut().filter(|_| index == 0 || !is_periodic) {
                    gather(walk, operands[i].0, 0, start, &mut tile[..out.len()]);
                }
            }
            let run = |i: usize| match &tiles[i] {
                Some((_, tile)) => &tile[..out.len()],
                None => flat_run(operands[i].0, start, out.len()),
            };
            body(std::array::from_fn(run), out);
        }
    });
}

fn flat_run<T>(values: &[T], start: usize, len: usize) -> &[T] {
    if values.len() == 1 { values } else { &values[start..start + len] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broadcasts_shapes() {
        let dims = |a: &[usize], b: &[usize]| broadcast_dims(a, b).map(|d| d.to_vec());
        assert_eq!(dims(&[], &[]), Some(vec![]));
        assert_eq!(dims(&[3, 1], &[2, 1, 4]), Some(vec![2, 3, 4]));
        assert_eq!(dims(&[1], &[0]), Some(vec![0]));
        assert_eq!(dims(&[2], &[0]), None);
        assert_eq!(dims(&[2, 3], &[2]), None);
    }

    #[test]
    fn merges_axes_that_all_operands_cross_contiguously() {
        let walk = Walk::broadcast(&[2, 3, 1, 4], [&[2, 3, 1, 4], &[3, 1, 4]]);
        assert_eq!((walk.len(), walk.row_len(), walk.steps()), (24, 12, [1, 1]));
        assert_eq!(Walk::broadcast(&[], [&[]]).len(), 1);
        assert!(Walk::broadcast(&[3, 0], [&[3, 1]]).is_empty());
    }

    #[test]
    fn gathers_any_range_with_any_strides() {
        let src: Vec<i32> = (0..12).collect();
        let walk = Walk::new(&[2, 2, 3], [&[0, -1, 4]]);
        let all = [3, 7, 11, 2, 6, 10, 3, 7, 11, 2, 6, 10];
        for first in 0..=12 {
            for end in first..=12 {
                let mut dst = vec![0; end - first];
                gather(&walk, &src, 3, first, &mut dst);
                assert_eq!(dst, all[first..end]);
            }
        }
    }

    #[test]
    fn runs_pair_up_the_elements_that_broadcasting_does() {
        let shapes: [[&[usize]; 2]; 6] = [
            [&[9000, 3], &[3]],
            [&[70, 1, 5], &[90, 1]],
            [&[40, 1], &[1000]],
            [&[7], &[]],
            [&[0, 3], &[3]],
            [&[4, 1], &[4]],
        ];
        for shape in shapes {
            let dims = broadcast_dims(shape[0], shape[1]).unwrap();
            let values = shape.map(|s| (0..s.iter().product()).collect::<Vec<usize>>());
            let mut got = vec![[0; 2]; dims.iter().product()];
            for_each_run(
                [0, 1].map(|i| (&values[i][..], shape[i])),
                &dims,
                &mut got,
                4,
                &|runs, out| {
                    out.iter_mut()
                        .enumerate()
                        .for_each(|(i, pair)| *pair = runs.map(|r| r[i % r.len()]));
                },
            );
            for i in 0..2 {
                let mut want = vec![0; got.len()];
                gather(&Walk::broadcast(&dims, [shape[i]]), &values[i], 0, 0, &mut want);
                assert!(got.iter().map(|pair| pair[i]).eq(want), "{shape:?}");
            }
        }
    }
}
