//! `IsotonicRegression`: the nearest non-increasing sequence to each row.

use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "IsotonicRegression", DTypes::REAL, shapes::same, |op| {
        let dtype = op.attr("output_dtype")?;
        kernel_of_many(move |ctx| {
            let mut values = cast(ctx.input(0), DType::F64)?;
            let Some(&len) = values.shape().last() else {
                bail!(InvalidArgument, "input must have at least one dimension");
            };
            let mut segments = Tensor::scratch(DType::I32, values.shape())?;
            let rows = values.as_mut_slice()?.chunks_mut(len.max(1));
            for (row, segments) in rows.zip(segments.as_mut_slice()?.chunks_mut(len.max(1))) {
                pool_violators(row, segments);
            }
            Ok([narrow(values, dtype)?, segments])
        })
    });
}

/// Merges neighbours until their means fall, and gives each value its run's mean and number.
fn pool_violators(row: &mut [f64], segments: &mut [i32]) {
    let mut runs: Vec<(f64, usize)> = Vec::new();
    let mean = |(sum, count): (f64, usize)| sum / count as f64;
    for &value in &*row {
        let mut run = (value, 1);
        while let Some(before) = runs.pop_if(|before| mean(*before) < mean(run)) {
            run = (run.0 + before.0, run.1 + before.1);
        }
        runs.push(run);
    }
    let mut start = 0;
    for (number, run) in (0..).zip(runs) {
        row[start..start + run.1].fill(mean(run));
        segments[start..start + run.1].fill(number);
        start += run.1;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_tensorflow() {
        crate::check_cases(
            "
            IsotonicRegression | float32 [[3, 1, 2], [1, 1, 0]] => float32 [[3, 1.5, 1.5], [1, 1, 0]] | int32 [[0, 1, 1], [0, 1, 2]]
            IsotonicRegression output_dtype=float64 | int32 [1, 2, 4] => float64 [2.333333333, 2.333333333, 2.333333333] | int32 [0, 0, 0]
            ",
        );
    }
}
