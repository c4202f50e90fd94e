//! Softmax and its logarithm along the rows of an `f32` matrix.

use crate::pool;
use crate::reduce::{ROW_BLOCK, fold_row};
use crate::simd::{Vector, multiversion};
use crate::transcendental::exp_nonpositive;

/// The work for one element, in the pool's units.
pub(crate) const COST: usize = 4;

/// Writes the softmax of each row of `len` values to `dst`, in parallel. Without `src` it works in place.
pub fn softmax(src: Option<&[f32]>, len: usize, dst: &mut [f32]) {
    in_parallel(softmax_rows, src, len, dst);
}

/// Like [`softmax`], but writes logarithms.
pub fn log_softmax(src: Option<&[f32]>, len: usize, dst: &mut [f32]) {
    in_parallel(log_softmax_rows, src, len, dst);
}

fn in_parallel(rows: fn(&mut [f32], usize), src: Option<&[f32]>, len: usize, dst: &mut [f32]) {
    pool::for_each_rows(dst, len, COST * len, &|first, dst| {
        let batch = len * (2048 / len).max(1);
        for (index, dst) in dst.chunks_mut(batch).enumerate() {
            if let Some(src) = src {
                dst.copy_from_slice(&src[first * len + index * batch..][..dst.len()]);
            }
            rows(dst, len);
        }
    });
}

/// Subtracts the row's maximum from it, and returns the sum of the exponentials of the differences.
/// The row is left holding the exponentials if `KEEP_EXP`, and otherwise the differences.
#[inline(always)]
fn shift_and_sum<V: Vector, const KEEP_EXP: bool>(row: &mut [f32]) -> f32 {
    let max = fold_row(
        row,
        f32::NEG_INFINITY,
        #[inline(always)]
        |a: V, b| b.max(a),
    );
    let max = V::splat(max.reduce_max());
    let mut sum = 0.0;
    for block in row.chunks_mut(ROW_BLOCK) {
        let mut total = V::zero();
        let mut parts = block.chunks_exact_mut(V::LANES);
        for part in &mut parts {
            let shifted = V::load(part) - max;
            let e = exp_nonpositive(shifted);
            total = total + e;
            if KEEP_EXP { e } else { shifted }.store(part);
        }
        let part = parts.into_remainder();
        if !part.is_empty() {
            let shifted = V::load_padded(part, f32::NEG_INFINITY) - max;
            let e = exp_nonpositive(shifted);
            total = total + e;
            if KEEP_EXP { e } else { shifted }.store_partial(part);
        }
        sum += f64::from(total.sum());
    }
    sum as f32
}

/// Replaces each `x` of the row with `x * scale + offset`.
#[inline(always)]
fn rescale<V: Vector>(row: &mut [f32], scale: f32, offset: f32) {
    let (scale, offset) = (V::splat(scale), V::splat(offset));
    let mut parts = row.chunks_exact_mut(V::LANES);
    for part in &mut parts {
        V::load(part).mul_add(scale, offset).store(part);
    }
    let part = parts.into_remainder();
    V::load_partial(part).mul_add(scale, offset).store_partial(part);
}

multiversion! {
    /// Replaces each row of `len > 0` values with its softmax, on the calling thread.
    pub fn softmax_rows<V>(rows: &mut [f32], len: usize) {
        for row in rows.chunks_mut(len) {
            let sum = shift_and_sum::<V, true>(row);
            rescale::<V>(row, 1.0 / sum, 0.0);
        }
    }
}

multiversion! {
    fn log_softmax_rows<V>(rows: &mut [f32], len: usize) {
        for row in rows.chunks_mut(len) {
            let sum = shift_and_sum::<V, false>(row);
            rescale::<V>(row, 1.0, -sum.ln());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::for_each_isa;

    #[test]
    fn matches_scalar_code() {
        for len in [1, 10, 64, 131, 9001] {
            let src: Vec<f32> = (0..3 * len).map(|i| 1000.0 + (i * 7 % 23) as f32).collect();
            for_each_isa(|isa| {
                let (mut plain, mut logs) = (src.clone(), vec![0.0; src.len()]);
                softmax(None, len, &mut plain);
                log_softmax(Some(&src), len, &mut logs);
                for (index, row) in src.chunks(len).enumerate() {
                    let log_sum =
                        row.iter().map(|&x| f64::from(x - 1000.0).exp()).sum::<f64>().ln();
                    for (at, &x) in (index * len..).zip(row) {
                        let want = f64::from(x - 1000.0) - log_sum;
                        assert!((f64::from(logs[at]) - want).abs() < 1e-4, "{isa:?}, {len}");
                        assert!((f64::from(plain[at]).ln() - want).abs() < 1e-4, "{isa:?}, {len}");
                    }
                }
            });
        }
    }

    #[test]
    fn handles_values_that_are_not_finite() {
        for_each_isa(|_| {
            let mut rows = [f32::NEG_INFINITY, 3.0, f32::NAN, 0.0, f32::INFINITY, 0.0];
            softmax(None, 2, &mut rows);
            assert_eq!(rows[..2], [0.0, 1.0]);
            assert!(rows[2..].iter().all(|x| x.is_nan()));
        });
    }
}
