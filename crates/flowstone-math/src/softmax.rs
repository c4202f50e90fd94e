//! Softmax and its logarithm along the rows of an `f32` matrix.

use crate::elementwise::{Operand, Unary, unary};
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

/// Rows that go through each pass together, so that their latencies overlap.
const BATCH: usize = 16;

/// Replaces each vector of a row, which holds at least one, with `f` of it.
///
/// The last vector overlaps the one before it rather than being masked, since a masked store stalls
/// loads near it. `f` also gets the mask of the lanes that are new.
#[inline(always)]
fn update<V: Vector>(row: &mut [f32], mut f: impl FnMut(V, Option<V::Mask>) -> V) {
    let (last_start, overlap) = (row.len() - V::LANES, row.len().wrapping_neg() % V::LANES);
    let last = V::load(&row[last_start..]);
    for part in row.chunks_exact_mut(V::LANES) {
        f(V::load(part), None).store(part);
    }
    if overlap > 0 {
        let is_new = V::lane_indices().ge(V::splat(overlap as f32));
        f(last, Some(is_new)).store(&mut row[last_start..]);
    }
}

/// Subtracts `max` from a row, and returns the sum of the exponentials of the differences. The row
/// is left holding the differences if `LOG`, and otherwise the exponentials.
#[inline(always)]
fn shift_and_sum<V: Vector, const LOG: bool>(row: &mut [f32], max: f32) -> f32 {
    let (blocks, mut rest, mut sum) = (row.len().div_ceil(ROW_BLOCK), row, 0.0);
    for left in (1..=blocks).rev() {
        let (block, after) =
            rest.split_at_mut(if left == 1 { rest.len() } else { rest.len() / left });
        let mut total = V::zero();
        update(
            block,
            #[inline(always)]
            |x: V, is_new| {
                let shifted = x - V::splat(max);
                let e = exp_nonpositive(shifted);
                total = total
                    + if let Some(is_new) = is_new { V::select(is_new, e, V::zero()) } else { e };
                if LOG { shifted } else { e }
            },
        );
        (sum, rest) = (sum + f64::from(total.sum()), after);
    }
    sum as f32
}

#[inline(always)]
fn wide_rows<V: Vector, const LOG: bool>(rows: &mut [f32], len: usize) {
    for rows in rows.chunks_mut(len * (4096 / len).clamp(1, BATCH)) {
        let mut summaries = [0.0; BATCH];
        for (row, max) in rows.chunks(len).zip(&mut summaries) {
            let lanes = fold_row(
                row,
                f32::NEG_INFINITY,
                #[inline(always)]
                |a: V, b| b.max(a),
            );
            *max = lanes.reduce_max();
        }
        for (row, summary) in rows.chunks_mut(len).zip(&mut summaries) {
            let sum = shift_and_sum::<V, LOG>(row, *summary);
            *summary = if LOG { sum.ln() } else { 1.0 / sum };
        }
        for (row, summary) in rows.chunks_mut(len).zip(summaries) {
            update(
                row,
                #[inline(always)]
                |x: V, _| if LOG { x - V::splat(summary) } else { x * V::splat(summary) },
            );
        }
    }
}

/// Rows shorter than a vector share their exponentials' vectors.
fn narrow_rows(rows: &mut [f32], len: usize, is_log: bool) {
    let mut powers = [0.0; 256];
    for rows in rows.chunks_mut(powers.len() / len * len) {
        for row in rows.chunks_mut(len) {
            let max = row.iter().fold(f32::NEG_INFINITY, |max, &x| if x > max { x } else { max });
            row.iter_mut().for_each(|x| *x -= max);
        }
        let powers = &mut powers[..rows.len()];
        unary(Unary::Exp, Operand::Values(rows), powers);
        for (row, powers) in rows.chunks_mut(len).zip(powers.chunks(len)) {
            let sum: f32 = powers.iter().sum();
            let by = if is_log { sum.ln() } else { 1.0 / sum };
            row.iter_mut()
                .zip(powers)
                .for_each(|(x, e)| *x = if is_log { *x - by } else { e * by });
        }
    }
}

multiversion! {
    /// Replaces each row of `len > 0` values with its softmax, on the calling thread.
    pub fn softmax_rows<V>(rows: &mut [f32], len: usize) {
        if len < V::LANES { narrow_rows(rows, len, false) } else { wide_rows::<V, false>(rows, len) }
    }
}

multiversion! {
    fn log_softmax_rows<V>(rows: &mut [f32], len: usize) {
        if len < V::LANES { narrow_rows(rows, len, true) } else { wide_rows::<V, true>(rows, len) }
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
