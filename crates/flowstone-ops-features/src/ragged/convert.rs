//! Ragged tensors as sparse and as padded dense ones.

use super::{Ragged, check_splits, splits_of};
use crate::broadcast;
use crate::number::zeros;
use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    let sparse_shapes = |node: &ShapeContext<'_>| {
        let ragged_rank = node.inputs.len() - 1;
        Ok(shapes::sparse(node.input(ragged_rank).rank().map(|rank| rank + ragged_rank)))
    };
    pure(registry, "RaggedTensorToSparse", sparse_shapes, |_| {
        kernel(|ctx| to_sparse(Ragged::new(&ctx.inputs().collect::<Vec<_>>())?))
    });
    pure(registry, "RaggedTensorToTensor", dense_shape, |node| {
        let kinds: Vec<String> = node.attr("row_partition_types")?;
        ensure!(
            kinds.len() + 3 == node.input_types().len(),
            "row_partition_types needs a name for each partition, got {kinds:?}"
        );
        kernel(move |ctx| to_dense(ctx, partitioned(ctx, &kinds)?))
    });
}

fn longest_row(splits: &[i64]) -> usize {
    splits.windows(2).map(|row| (row[1] - row[0]) as usize).max().unwrap_or(0)
}

/// The smallest dense shape that holds the tensor.
fn bounds(ragged: &Ragged) -> Shape {
    let ragged_sizes = ragged.splits.iter().map(|splits| longest_row(splits));
    [ragged.rows_at(0)]
        .into_iter()
        .chain(ragged_sizes)
        .chain(ragged.values.shape()[1..].iter().copied())
        .collect()
}

fn to_sparse(ragged: Ragged) -> Result<Vec<Tensor>> {
    let (shape, len) = (bounds(&ragged), ragged.values.len());
    let mut indices = Tensor::scratch(DType::I64, [len, shape.rank()])?;
    // The row at each level that holds the current value.
    let mut rows = vec![0; ragged.splits.len()];
    for (mut at, index) in indices.as_mut_slice::<i64>()?.chunks_exact_mut(shape.rank()).enumerate()
    {
        for axis in (rows.len() + 1..shape.rank()).rev() {
            (index[axis], at) = ((at % shape[axis]) as i64, at / shape[axis]);
        }
        for (level, (row, splits)) in rows.iter_mut().zip(&ragged.splits).enumerate().rev() {
            while splits[*row + 1] <= at as i64 {
                *row += 1;
            }
            (index[level + 1], at) = (at as i64 - splits[*row], *row);
        }
        index[0] = at as i64;
    }
    Ok(vec![indices, ragged.values.reshape([len])?, vector(&shape.to_i64s())?])
}

fn dense_shape(node: &ShapeContext<'_>) -> Shapes {
    let ragged_rank = node
        .attr::<Vec<&str>>("row_partition_types")?
        .iter()
        .filter(|&&kind| kind != "FIRST_DIM_SIZE")
        .count();
    let Some([_, inner @ ..]) = node.input(1).dims() else { return Ok(vec![]) };
    let asked =
        if node.input(0).rank() == Some(1) { node.described_by(0) } else { PartialShape::UNKNOWN };
    Ok(vec![PartialShape::new(
        (0..=ragged_rank).map(|axis| asked.dim(axis)).chain(inner.iter().copied()),
    )])
}

/// The tensor that the values and the partitions of `RaggedTensorToTensor` describe.
fn partitioned(ctx: &Context<'_>, kinds: &[String]) -> Result<Ragged> {
    let (values, mut rows, mut levels) = (ctx.input(1), None, Vec::new());
    for (at, (kind, partition)) in kinds.iter().zip(ctx.inputs().skip(3)).enumerate() {
        let splits = match (kind.as_str(), rows) {
            ("FIRST_DIM_SIZE", _) if at == 0 => {
                rows = Some(Shape::from_i64s(&[partition.to_i64()?])?[0]);
                continue;
            }
            ("ROW_SPLITS", _) => partition.to_i64s()?,
            ("VALUE_ROWIDS", Some(rows)) => {
                let (ids, mut lengths) = (partition.to_i64s()?, zeros::<usize>(rows)?);
                ensure!(
                    ids.is_sorted() && ids.iter().all(|&id| (id as usize) < rows),
                    "value_rowids must be sorted and lie in [0, {rows})"
                );
                ids.iter().for_each(|&id| lengths[id as usize] += 1);
                splits_of(lengths)
            }
            _ => bail!(InvalidArgument, "Cannot handle {kind} as partition {at}"),
        };
        let end = splits.last().map_or(0, |&end| end as usize);
        check_splits(&splits, end)?;
        let count = splits.len() - 1;
        ensure!(
            rows.is_none_or(|rows| rows == count),
            "partition {at} has {count} rows, but the one before it has {} values",
            rows.unwrap_or(0)
        );
        rows = Some(end);
        levels.push(splits);
    }
    ensure!(!levels.is_empty(), "a ragged tensor needs a row partition");
    ensure!(
        values.shape().first() == rows.as_ref(),
        "the partitions describe {} values, got shape {}",
        rows.unwrap_or(0),
        values.shape()
    );
    Ok(Ragged { splits: levels, values: values.clone() })
}

fn to_dense(ctx: &Context<'_>, ragged: Ragged) -> Result<Tensor> {
    let (mut shape, default, inner) =
        (bounds(&ragged), ctx.input(2), Shape::from(&ragged.values.shape()[1..]));
    let asked = ctx.input(0).to_i64s()?;
    if ctx.input(0).rank() > 0 || asked != [-1] {
        ensure!(
            *ctx.input(0).shape() == [shape.rank()] && asked.iter().all(|&size| size >= -1),
            "shape {asked:?} is incompatible with a ragged tensor of rank {}",
            shape.rank()
        );
        shape
            .iter_mut()
            .zip(&asked)
            .filter(|(_, asked)| **asked >= 0)
            .for_each(|(size, &asked)| *size = asked as usize);
        ensure!(
            shape.ends_with(&inner),
            "shape {asked:?} is incompatible with values of shape {}",
            ragged.values.shape()
        );
    }
    let fits = broadcast::common_shape(default.shape(), &inner).is_ok_and(|common| common == inner);
    ensure!(
        fits,
        "default_value.shape={} and rt_input.flat_values.shape={} are incompatible",
        default.shape(),
        ragged.values.shape()
    );
    let (mut output, width) = (Tensor::scratch(default.dtype(), &shape)?, ragged.width());
    if output.is_empty() {
        return Ok(output);
    }
    // For each row at the current level, the place in the output that it keeps, if any.
    let mut places: Vec<Option<usize>> =
        (0..ragged.rows_at(0)).map(|row| (row < shape[0]).then_some(row)).collect();
    let (innermost, outer) = ragged.splits.split_last().expect("there is a partition");
    for (splits, &size) in outer.iter().zip(&shape[1..]) {
        let row = |(row, place): (&[i64], Option<usize>)| {
            (0..(row[1] - row[0]) as usize)
                .map(move |at| place.filter(|_| at < size).map(|place| place * size + at))
        };
        places = splits.windows(2).zip(places).flat_map(row).collect();
    }
    let filler = take(
        default,
        &(0..width).map(|at| broadcast::source(at, &inner, default.shape())).collect::<Vec<_>>(),
    )?;
    dispatch!(default.dtype(), cell, T => {
        output.cells_mut::<T>()?.iter_mut().zip(filler.cells::<T>()?.iter().cycle()).for_each(|(to, from)| to.clone_from(from));
    });
    let size = shape[ragged.splits.len()];
    for (row, place) in innermost.windows(2).zip(places) {
        if let Some(place) = place {
            output.copy_from(
                place * size * width,
                &ragged.values,
                row[0] as usize * width,
                size.min((row[1] - row[0]) as usize) * width,
            )?;
        }
    }
    Ok(output)
}
