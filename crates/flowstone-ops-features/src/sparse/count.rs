//! Counting values into a sparse tensor, row by row.

use std::collections::BTreeMap;

use super::{Sparse, parts};
use crate::number::{Number, with_number};
use crate::prelude::*;
use crate::ragged::check_splits;

pub(crate) fn register(registry: &mut Registry) {
    for name in ["DenseCountSparseOutput", "SparseCountSparseOutput", "RaggedCountSparseOutput"] {
        pure(registry, name, shapes::any_sparse, |node| {
            let bins = Bins {
                min: node.attr("minlength")?,
                max: node.attr("maxlength")?,
                is_binary: node.attr("binary_output")?,
            };
            kernel(move |ctx| with_number!(ctx.output_dtype(1), count(ctx, bins)))
        });
    }
}

#[derive(Clone, Copy)]
struct Bins {
    min: i64,
    max: i64,
    is_binary: bool,
}

/// The number of rows, unless the input is a vector, and the row of each value.
fn rows(ctx: &Context<'_>, values: &Tensor) -> Result<(Option<i64>, Vec<i64>)> {
    match (ctx.input_name(0), &values.shape()[..]) {
        ("indices", _) => {
            let sparse = Sparse::bounded(ctx, 0)?;
            sparse.check_rank_at_least(1)?;
            let rows = (sparse.rank() > 1).then_some(sparse.shape[0]);
            Ok((rows, sparse.indices.iter().map(|index| rows.map_or(0, |_| index[0])).collect()))
        }
        ("splits", _) => {
            let splits = vector_input::<i64>(ctx, 0)?;
            check_splits(splits, values.len())?;
            Ok((
                Some(splits.len() as i64 - 1),
                (0..values.len() as i64)
                    .map(|at| splits.partition_point(|&split| split <= at) as i64 - 1)
                    .collect(),
            ))
        }
        (_, &[len]) => Ok((None, vec![0; len])),
        (_, &[rows, width]) => {
            Ok((Some(rows as i64), (0..values.len()).map(|at| (at / width) as i64).collect()))
        }
        _ => bail!(
            InvalidArgument,
            "Input must be a 1 or 2-dimensional tensor. Got: {}",
            values.shape()
        ),
    }
}

fn count<T: Number>(ctx: &Context<'_>, bins: Bins) -> Result<Vec<Tensor>> {
    let (values, weights) = (ctx.named_input("values")?, ctx.named_input("weights")?);
    ensure!(
        weights.is_empty() || weights.shape() == values.shape(),
        "Weights and values must have the same shape, got {} and {}",
        weights.shape(),
        values.shape()
    );
    let ((height, rows), one) = (rows(ctx, values)?, T::read(&Tensor::scalar(1))?[0]);
    let (weights, mut totals, mut width) = (T::read(weights)?, BTreeMap::new(), bins.min.max(1));
    for (at, value) in values.to_i64s()?.into_iter().enumerate() {
        ensure!(value >= 0, "Input values must all be non-negative, got {value}");
        if bins.max < 0 || value < bins.max {
            let total: &mut T = totals.entry([rows[at], value]).or_default();
            *total = if bins.is_binary {
                one
            } else {
                total.plus(weights.get(at).copied().unwrap_or(one))
            };
            width = width.max(value.saturating_add(1));
        }
    }
    let shape: Vec<i64> =
        height.into_iter().chain([if bins.max < 0 { width } else { bins.max }]).collect();
    let indices: Vec<i64> =
        totals.keys().flat_map(|index| &index[2 - shape.len()..]).copied().collect();
    let totals: Vec<T> = totals.into_values().collect();
    parts(&indices, T::write(&totals, ctx.output_dtype(1), &[totals.len()])?, &shape)
}
