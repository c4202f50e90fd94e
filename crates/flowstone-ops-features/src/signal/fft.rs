//! The `FFT` family, over the last one, two or three axes.

use super::fourier::{Plan, Plans, Transform};
use crate::number::{Number, zeros};
use crate::prelude::*;

/// How many columns are transformed together, so that whole cache lines are used.
const COLUMNS: usize = 8;

pub(crate) fn register(registry: &mut Registry) {
    for axes in ["", "2D", "3D"] {
        for kind in ["FFT", "IFFT", "BatchFFT", "BatchIFFT", "RFFT", "IRFFT"] {
            pure(registry, &format!("{kind}{axes}"), output_shape, |node| {
                let (spec, plans) = (Spec::of(node), Plans::default());
                let types = [node.input_dtype(0), node.output_dtype(0)];
                ensure!(
                    types[0].size().abs_diff(types[1].size())
                        == if spec.is_real { types[0].size().min(types[1].size()) } else { 0 },
                    "{} cannot turn {} into {}",
                    node.op(),
                    types[0],
                    types[1]
                );
                kernel(move |ctx| spec.compute(ctx, &plans))
            });
        }
    }
}

#[derive(Clone, Copy)]
struct Spec {
    rank: usize,
    is_inverse: bool,
    /// Whether the signal is real, so that the last axis holds only half of the spectrum.
    is_real: bool,
}

fn output_shape(node: &ShapeContext<'_>) -> Shapes {
    let spec = Spec::of(node);
    if !spec.is_real {
        return shapes::same(node);
    }
    let lengths = node.described_by(1);
    let sizes = (0..spec.rank).map(|axis| {
        lengths.dim(axis).map(|len| if spec.is_inverse { len } else { spec.bins(axis, len) })
    });
    Ok(vec![shapes::joined(
        &shapes::without_last(node.input(0), spec.rank),
        &PartialShape::new(sizes),
    )])
}

impl Spec {
    fn of(node: &Operation) -> Spec {
        let name = node.op();
        Spec {
            rank: 1 + usize::from(name.ends_with("2D")) + 2 * usize::from(name.ends_with("3D")),
            is_inverse: name.contains('I'),
            is_real: name.contains('R'),
        }
    }

    /// The size of the spectrum on one of the transformed axes.
    fn bins(self, axis: usize, len: usize) -> usize {
        if self.is_real && axis + 1 == self.rank && len > 0 { len / 2 + 1 } else { len }
    }

    fn compute(self, ctx: &Context<'_>, plans: &Plans) -> Result<Tensor> {
        let (input, dtype) = (ctx.input(0), ctx.output_dtype(0));
        ensure!(
            input.rank() >= self.rank,
            "Input must have rank of at least {} but got: {}",
            self.rank,
            input.shape()
        );
        let (batch, given) = input.shape().split_at(input.rank() - self.rank);
        let lengths = if self.is_real { ctx.input(1).to_shape()? } else { given.into() };
        ensure!(
            lengths.rank() == self.rank,
            "fft_length must have shape [{}], got {lengths}",
            self.rank
        );
        let bins: Shape =
            lengths.iter().enumerate().map(|(axis, &len)| self.bins(axis, len)).collect();
        let (used, produced) = if self.is_inverse { (&bins, &lengths) } else { (&lengths, &bins) };
        ensure!(
            given.iter().zip(&used[..]).all(|(given, used)| *given == 0 || given >= used),
            "the input's last dimensions must be at least {used}, but its shape is {}",
            input.shape()
        );
        let shape: Shape = [batch, produced].concat().into();
        if input.is_empty() || shape.elements()? == 0 {
            return Tensor::zeros(dtype, shape);
        }
        let (starts, len, width) =
            (row_starts(input.shape(), used), lengths[self.rank - 1], bins[self.rank - 1]);
        let mut data: Vec<Complex64> = zeros(starts.len() * width)?;
        if self.is_real && !self.is_inverse {
            let (plan, samples) = (plans.get(len, Transform::Real)?, f64::read(input)?);
            pool::for_each_rows(&mut data, width, plan.cost(), &|first, rows| {
                let mut scratch = plan.scratch();
                rows.chunks_exact_mut(width).zip(&starts[first..]).for_each(|(row, start)| {
                    plan.real(|at| samples[start + at], row, &mut scratch)
                });
            });
        } else {
            let values = Complex64::read(input)?;
            data.chunks_exact_mut(width)
                .zip(&starts)
                .for_each(|(row, &start)| row.copy_from_slice(&values[start..][..width]));
        }
        let transform = if self.is_inverse { Transform::Inverse } else { Transform::Forward };
        for axis in 0..self.rank - usize::from(self.is_real) {
            along_axis(
                &*plans.get(bins[axis], transform)?,
                &mut data,
                bins[axis],
                bins[axis + 1..].iter().product(),
            );
        }
        let scale = 1.0 / lengths.elements()? as f64;
        if self.is_real && self.is_inverse {
            let (plan, mut samples) =
                (plans.get(len, Transform::RealInverse)?, zeros(starts.len() * len)?);
            pool::for_each_rows(&mut samples, len, plan.cost(), &|first, rows| {
                let mut scratch = plan.scratch();
                for (row, bins) in
                    rows.chunks_exact_mut(len).zip(data[first * width..].chunks_exact(width))
                {
                    plan.real_inverse(bins, scale, row, &mut scratch);
                }
            });
            return f64::write(&samples, dtype, &shape);
        }
        if self.is_inverse {
            data.iter_mut().for_each(|value| *value *= scale);
        }
        Complex64::write(&data, dtype, &shape)
    }
}

/// The offsets of the innermost rows that remain when the last axes are cut to `sizes`.
fn row_starts(shape: &[usize], sizes: &[usize]) -> Vec<usize> {
    let (batch, given) = shape.split_at(shape.len() - sizes.len());
    let mut starts: Vec<usize> = (0..batch.iter().product()).collect();
    for (axis, (&given, &size)) in given.iter().zip(sizes).enumerate() {
        let kept = if axis + 1 == sizes.len() { 1 } else { size };
        starts =
            starts.iter().flat_map(|start| (0..kept).map(move |at| start * given + at)).collect();
    }
    starts
}

/// Transforms the middle axis of data shaped `[_, len, stride]`.
fn along_axis(plan: &Plan, data: &mut [Complex64], len: usize, stride: usize) {
    pool::for_each_rows(data, len * stride, plan.cost() * stride, &|_, blocks| {
        if stride == 1 {
            return plan.complex(blocks);
        }
        let mut columns = vec![Complex::ZERO; len * stride.min(COLUMNS)];
        for block in blocks.chunks_exact_mut(len * stride) {
            for first in (0..stride).step_by(COLUMNS) {
                let columns = &mut columns[..len * COLUMNS.min(stride - first)];
                exchange(block, first, columns, len);
                plan.complex(columns);
                exchange(block, first, columns, len);
            }
        }
    });
}

/// Swaps the columns from `first` on of a block of `len` rows with the rows of `columns`.
fn exchange(block: &mut [Complex64], first: usize, columns: &mut [Complex64], len: usize) {
    for (at, row) in block.chunks_exact_mut(block.len() / len).enumerate() {
        for (value, column) in row[first..].iter_mut().zip(columns.chunks_exact_mut(len)) {
            std::mem::swap(value, &mut column[at]);
        }
    }
}
