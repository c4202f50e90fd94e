//! A dense matrix of f64 or complex128, the two types in which decompositions compute.

use std::ops::{Index, IndexMut};

use flowstone_math::gemm;
use num_traits::NumAssign;

use crate::number::{Number, zeros};
use crate::prelude::*;

/// f64 or complex128.
pub(super) trait Field:
    Number + gemm::Scalar + NumAssign + From<f64> + Into<Complex64> + std::ops::Neg<Output = Self>
{
    fn real(self) -> f64 {
        self.into().re
    }

    fn squared(self) -> f64 {
        (self * self.conjugate()).real()
    }

    fn scaled(self, factor: f64) -> Self;

    /// The number of magnitude one in this direction; one for zero.
    fn phase(self) -> Self {
        if self.magnitude() < f64::MIN_POSITIVE {
            Self::one()
        } else {
            // The reciprocal of the very largest numbers is subnormal, which a run flushes to zero.
            let safe = if self.magnitude() > 1.0 { self.scaled(0.25) } else { self };
            safe.scaled(safe.magnitude().recip())
        }
    }
}

impl Field for f64 {
    fn scaled(self, factor: f64) -> f64 {
        self * factor
    }
}

impl Field for Complex64 {
    fn scaled(self, factor: f64) -> Complex64 {
        self * factor
    }
}

/// Row-major.
#[derive(Clone)]
pub(super) struct Matrix<T> {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) data: Vec<T>,
}

impl<T> Index<(usize, usize)> for Matrix<T> {
    type Output = T;

    fn index(&self, (row, column): (usize, usize)) -> &T {
        &self.data[row * self.columns + column]
    }
}

impl<T> IndexMut<(usize, usize)> for Matrix<T> {
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut T {
        &mut self.data[row * self.columns + column]
    }
}

/// `target -= factor * source`.
pub(super) fn subtract<T: Field>(target: &mut [T], factor: T, source: &[T]) {
    target.iter_mut().zip(source).for_each(|(target, &source)| *target -= factor * source);
}

/// The sum of `a * conj(b)`, in four running totals so that it vectorises.
pub(super) fn dot<T: Field>(a: &[T], b: &[T]) -> T {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut totals = [T::zero(); 4];
    a.iter()
        .zip(b)
        .for_each(|(a, b)| (0..4).for_each(|lane| totals[lane] += a[lane] * b[lane].conjugate()));
    a_rest.iter().zip(b_rest).map(|(&a, b)| a * b.conjugate()).chain(totals).fold(T::zero(), T::add)
}

/// Sets `(a, b)` to `(c a + s b, c b - conj(s) a)`, element by element.
pub(super) fn rotate<T: Field>((a, b): (&mut [T], &mut [T]), c: f64, s: T) {
    a.iter_mut()
        .zip(b)
        .for_each(|(a, b)| (*a, *b) = (a.scaled(c) + s * *b, b.scaled(c) - s.conjugate() * *a));
}

impl<T: Field> Matrix<T> {
    pub(super) fn from_fn(
        rows: usize,
        columns: usize,
        entry: impl Fn(usize, usize) -> T,
    ) -> Matrix<T> {
        Matrix {
            rows,
            columns,
            data: (0..rows * columns).map(|at| entry(at / columns, at % columns)).collect(),
        }
    }

    /// Ones on the diagonal. It may be far larger than an op's input, so it can fail.
    pub(super) fn identity(rows: usize, columns: usize) -> Result<Matrix<T>> {
        let mut identity = Matrix { rows, columns, data: zeros(rows.saturating_mul(columns))? };
        (0..rows.min(columns)).for_each(|at| identity[(at, at)] = T::one());
        Ok(identity)
    }

    /// A single row.
    pub(super) fn vector(values: impl IntoIterator<Item = T>) -> Matrix<T> {
        let data: Vec<T> = values.into_iter().collect();
        Matrix { rows: 1, columns: data.len(), data }
    }

    pub(super) fn row(&self, row: usize) -> &[T] {
        &self.data[row * self.columns..][..self.columns]
    }

    pub(super) fn row_mut(&mut self, row: usize) -> &mut [T] {
        &mut self.data[row * self.columns..][..self.columns]
    }

    /// Two different rows.
    pub(super) fn two_rows(&mut self, first: usize, second: usize) -> (&mut [T], &mut [T]) {
        let spans = [first, second].map(|row| row * self.columns..(row + 1) * self.columns);
        self.data.get_disjoint_mut(spans).expect("two rows of the matrix").into()
    }

    pub(super) fn diagonal(&self) -> impl Iterator<Item = T> {
        (0..self.rows.min(self.columns)).map(|at| self[(at, at)])
    }

    pub(super) fn map<U>(&self, f: impl Fn(T) -> U) -> Matrix<U> {
        Matrix {
            rows: self.rows,
            columns: self.columns,
            data: self.data.iter().copied().map(f).collect(),
        }
    }

    /// The conjugate transpose.
    pub(super) fn adjoint(&self) -> Matrix<T> {
        Matrix::from_fn(self.columns, self.rows, |row, column| self[(column, row)].conjugate())
    }

    /// The entries on and below the diagonal, with zeros above.
    pub(super) fn lower(&self) -> Matrix<T> {
        Matrix::from_fn(self.rows, self.columns, |row, column| {
            if column <= row { self[(row, column)] } else { T::zero() }
        })
    }

    pub(super) fn times(&self, other: &Matrix<T>) -> Matrix<T> {
        let mut data = vec![T::zero(); self.rows * other.columns];
        if !data.is_empty() {
            gemm::multiply_scalars(
                gemm::Matrix::new(&self.data, self.rows, self.columns),
                gemm::Matrix::new(&other.data, other.rows, other.columns),
                &mut data,
            );
        }
        Matrix { rows: self.rows, columns: other.columns, data }
    }

    /// Adds a multiple of the identity.
    pub(super) fn shifted(mut self, by: f64) -> Matrix<T> {
        (0..self.rows).for_each(|at| self[(at, at)] += by.into());
        self
    }

    /// The largest sum of magnitudes in a row; NaN if there is one.
    pub(super) fn norm(&self) -> f64 {
        let sums =
            (0..self.rows).map(|row| self.row(row).iter().map(|value| value.magnitude()).sum());
        sums.fold(
            0.0,
            |largest, sum: f64| if sum > largest || sum.is_nan() { sum } else { largest },
        )
    }

    /// This matrix with a norm near one, so that squares neither overflow nor vanish, and the
    /// power of two that restores it.
    pub(super) fn balanced(&self) -> (Matrix<T>, f64) {
        let scale = Some(self.norm().log2().floor().min(1022.0).exp2())
            .filter(|scale| scale.is_normal())
            .unwrap_or(1.0);
        (self.map(|value| value.scaled(scale.recip())), scale)
    }
}
