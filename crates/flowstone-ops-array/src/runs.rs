//! Moves of whole runs of elements by index: the loops under gathering and scattering.

use smallvec::SmallVec;

use crate::prelude::*;
use crate::region::copy_run;

/// Indices of runs, all in range or else [`SKIPPED`].
pub(crate) type Positions = SmallVec<[usize; 8]>;

/// A position that reads as zeros, and at which nothing is written.
pub(crate) const SKIPPED: usize = usize::MAX;

/// The place of element `flat` in a tensor, as `[1,0]`; empty for a scalar.
fn place(dims: &[usize], mut flat: usize) -> String {
    let mut place = Shape::from(dims);
    for at in place.iter_mut().rev() {
        (*at, flat) = (flat % *at, flat / *at);
    }
    if dims.is_empty() { String::new() } else { place.to_string() }
}

/// The values of `indices` as positions, where negative ones become too large for any tensor.
pub(crate) fn unchecked_positions(indices: &Tensor) -> Result<Positions> {
    let mut positions = Positions::from_elem(0, indices.len());
    dispatch!(indices.dtype(), integer, T => {
        positions.iter_mut().zip(indices.as_slice::<T>()?).for_each(|(at, &index)| *at = index as usize)
    });
    Ok(positions)
}

/// The values of `indices`, which must be below `limit`.
pub(crate) fn positions(indices: &Tensor, limit: usize) -> Result<Positions> {
    let positions = unchecked_positions(indices)?;
    if let Some(bad) = positions.iter().position(|&at| at >= limit) {
        let (place, index) = (place(indices.shape(), bad), positions[bad] as isize);
        bail!(InvalidArgument, "indices{place} = {index} is not in [0, {limit})");
    }
    Ok(positions)
}

/// Whether a node skips indices that are out of range, instead of failing.
pub(crate) fn ignores_bad_indices(node: &Operation) -> Result<bool> {
    match node.attrs().optional("bad_indices_policy")?.unwrap_or("") {
        "" | "DEFAULT" | "ERROR" => Ok(false),
        "IGNORE" => Ok(true),
        other => bail!(
            InvalidArgument,
            "bad_indices_policy must be DEFAULT, ERROR or IGNORE, not '{other}'"
        ),
    }
}

/// The positions of the slices that `indices` names in a tensor of `shape`. It holds tuples of
/// `depth` indices, in the shape `batch`.
pub(crate) fn tuple_positions(
    indices: &Tensor,
    batch: &[usize],
    depth: usize,
    shape: &Shape,
    ignore_bad: bool,
) -> Result<Positions> {
    let (mut positions, count) = (Positions::new(), product(batch));
    // With tuples of no index, there can be far more positions than the input has bytes.
    if positions.try_reserve_exact(count).is_err() {
        bail!(ResourceExhausted, "cannot hold the positions of {batch:?} slices");
    }
    positions.resize(count, 0);
    let bad = dispatch!(indices.dtype(), [i16, u16, i32, i64], T => {
        flatten_tuples(indices.as_slice::<T>()?, &shape[..depth], &mut positions)
    });
    if let Some(at) = bad.filter(|_| !ignore_bad) {
        let tuple = indices.view(at * depth, [depth])?.to_i64s()?;
        bail!(
            InvalidArgument,
            "indices{} = {tuple:?} does not index into shape {shape}",
            place(batch, at)
        );
    }
    Ok(positions)
}

/// Sets the position of each tuple, and gives the first that is out of range.
fn flatten_tuples<T: Copy + Into<i64>>(
    tuples: &[T],
    dims: &[usize],
    positions: &mut [usize],
) -> Option<usize> {
    let mut bad = None;
    for (at, (position, tuple)) in
        positions.iter_mut().zip(tuples.chunks_exact(dims.len().max(1))).enumerate()
    {
        let step = |flat: usize, (&index, &dim): (&T, &usize)| {
            let index = index.into() as usize;
            (index < dim).then(|| flat * dim + index)
        };
        *position = tuple.iter().zip(dims).try_fold(0, step).unwrap_or_else(|| {
            bad.get_or_insert(at);
            SKIPPED
        });
    }
    bad
}

/// A tensor of `shape` that has the source's entries at `positions` along `axis`. The first
/// `batch_axes` axes each have their own equal share of the positions.
pub(crate) fn take(
    source: &Tensor,
    axis: usize,
    batch_axes: usize,
    positions: &[usize],
    shape: Shape,
) -> Result<Tensor> {
    let dims = source.shape();
    let layout = Layout {
        blocks: product(&dims[batch_axes..axis]),
        entries: dims[axis],
        picks: positions.len() / product(&dims[..batch_axes]).max(1),
        run: product(&dims[axis + 1..]),
    };
    layout.gather(source, positions, shape)
}

/// A tensor of `shape` that has the source's runs of `run` elements at `positions`.
pub(crate) fn take_runs(
    source: &Tensor,
    run: usize,
    positions: &[usize],
    shape: Shape,
) -> Result<Tensor> {
    Layout { blocks: 1, entries: 0, picks: positions.len(), run }.gather(source, positions, shape)
}

/// A gather from `[batches, blocks, entries, run]` to `[batches, blocks, picks, run]`.
struct Layout {
    blocks: usize,
    entries: usize,
    picks: usize,
    run: usize,
}

impl Layout {
    fn gather(&self, source: &Tensor, positions: &[usize], shape: Shape) -> Result<Tensor> {
        let mut out = Tensor::scratch(source.dtype(), shape)?;
        dispatch!(source.dtype(), cell, T => {
            let source = source.cells::<T>()?;
            pool::for_each_rows(out.cells_mut::<T>()?, self.run, self.run + 8, &|first, out| {
                self.gather_from(first, source, positions, out)
            });
        });
        Ok(out)
    }

    fn gather_from<T: Element>(
        &self,
        first: usize,
        source: &[T],
        positions: &[usize],
        mut out: &mut [T],
    ) {
        let Layout { blocks, entries, picks, run } = *self;
        let (mut block, mut skip) = (first / picks, first % picks);
        while !out.is_empty() {
            let positions = &positions[block / blocks * picks..][skip..picks];
            let source = &source[block * entries * run..];
            let (now, later) = out.split_at_mut(out.len().min(positions.len() * run));
            if run == 1 {
                now.iter_mut()
                    .zip(positions)
                    .for_each(|(out, &at)| *out = source.get(at).cloned().unwrap_or_default());
            } else {
                for (out, &at) in now.chunks_exact_mut(run).zip(positions) {
                    if at == SKIPPED {
                        out.fill(T::default())
                    } else {
                        copy_run(out, &source[at * run..][..run])
                    }
                }
            }
            (out, block, skip) = (later, block + 1, 0);
        }
    }
}

/// How an update meets the value that is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Update {
    Assign,
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

impl Update {
    /// Updates the target's runs of `run` elements at `positions`, in order. `values` has a run for
    /// each position, or one run for all.
    pub(crate) fn scatter(
        self,
        target: &mut Tensor,
        run: usize,
        positions: &[usize],
        values: &Tensor,
    ) -> Result<()> {
        let dtype = target.dtype();
        ensure!(
            dtype == values.dtype(),
            "cannot update a {dtype} tensor with {} values",
            values.dtype()
        );
        if run == 0 || positions.is_empty() {
            return Ok(());
        }
        macro_rules! combine {
            ($types:tt, $slice:ident, $slice_mut:ident, |$a:ident, $b:ident| $value:expr) => {
                dispatch!(if stringify!($slice) == "cells" { dtype.cell() } else { dtype }, $types, T => {
                    scatter_with::<T>(target.$slice_mut()?, run, positions, values.$slice()?, |target, values| {
                        for (target, &$b) in target.iter_mut().zip(values) {
                            let $a = *target;
                            *target = $value;
                        }
                    })
                })
            };
        }
        use Update::*;
        let is_integer = dtype.storage().is_integer();
        match self {
            Assign => {
                dispatch!(dtype, cell, T => scatter_with::<T>(target.cells_mut()?, run, positions, values.cells()?, copy_run))
            }
            Add if dtype == DType::String => {
                scatter_with::<Bytes>(
                    target.as_mut_slice()?,
                    run,
                    positions,
                    values.as_slice()?,
                    |target, values| {
                        target
                            .iter_mut()
                            .zip(values)
                            .for_each(|(a, b)| *a = [&a[..], b].concat().into());
                    },
                );
            }
            Add | Max if dtype == DType::Bool => {
                combine!([bool], as_slice, as_mut_slice, |a, b| a | b)
            }
            Min if dtype == DType::Bool => combine!([bool], as_slice, as_mut_slice, |a, b| a & b),
            // Wrapping arithmetic gives the same bits for signed and unsigned types.
            Add if is_integer => {
                combine!([u8, u16, u32, u64], cells, cells_mut, |a, b| a.wrapping_add(b))
            }
            Sub if is_integer => {
                combine!([u8, u16, u32, u64], cells, cells_mut, |a, b| a.wrapping_sub(b))
            }
            Mul if is_integer => {
                combine!([u8, u16, u32, u64], cells, cells_mut, |a, b| a.wrapping_mul(b))
            }
            Div if is_integer => {
                ensure!(!integers(values)?.contains(&0), "updates must not contain 0");
                combine!(integer, as_slice, as_mut_slice, |a, b| a.wrapping_div(b))
            }
            Add => combine!(
                [f32, f64, f16, bf16, Complex32, Complex64],
                as_slice,
                as_mut_slice,
                |a, b| a + b
            ),
            Sub => combine!(
                [f32, f64, f16, bf16, Complex32, Complex64],
                as_slice,
                as_mut_slice,
                |a, b| a - b
            ),
            Mul => combine!(
                [f32, f64, f16, bf16, Complex32, Complex64],
                as_slice,
                as_mut_slice,
                |a, b| a * b
            ),
            Div => combine!(
                [f32, f64, f16, bf16, Complex32, Complex64],
                as_slice,
                as_mut_slice,
                |a, b| a / b
            ),
            Min => combine!(real, as_slice, as_mut_slice, |a, b| if b < a { b } else { a }),
            Max => combine!(real, as_slice, as_mut_slice, |a, b| if b > a { b } else { a }),
        }
        Ok(())
    }
}

fn scatter_with<T>(
    target: &mut [T],
    run: usize,
    positions: &[usize],
    values: &[T],
    update: fn(&mut [T], &[T]),
) {
    for (&at, values) in positions.iter().zip(values.chunks_exact(run).cycle()) {
        if at != SKIPPED {
            update(&mut target[at * run..][..run], values);
        }
    }
}

/// The sums of the source's entries along `axis`, into `len` entries: `i` goes to `destination(i)`.
pub(crate) fn fold_axis(
    source: &Tensor,
    axis: usize,
    len: usize,
    destination: &dyn Fn(usize) -> usize,
) -> Result<Tensor> {
    let dims = source.shape();
    let mut out = Tensor::zeros(source.dtype(), dims.with(axis, len))?;
    if !source.is_empty() {
        let entries = |block| (0..dims[axis]).map(move |i| block * len + destination(i));
        let positions: Positions = (0..product(&dims[..axis])).flat_map(entries).collect();
        Update::Add.scatter(&mut out, product(&dims[axis + 1..]), &positions, source)?;
    }
    Ok(out)
}
