//! Carrying sparse tensors through queues and datasets: serialized, or parked behind a number.

use flowstone_formats::Codec;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Sparse, parts};
use crate::number::zeros;
use crate::parse::serialize;
use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(
        registry,
        "SerializeSparse",
        |_| Ok(vec![[3].into()]),
        |_| kernel(|ctx| pack(&whole(ctx)?, ctx.output_dtype(0))),
    );
    pure(
        registry,
        "SerializeManySparse",
        |_| Ok(vec![PartialShape::new([None, Some(3)])]),
        |_| {
            kernel(|ctx| {
                let rows = unstack(ctx)?;
                pack(&rows.concat(), ctx.output_dtype(0))?.reshape([rows.len(), 3])
            })
        },
    );
    for name in ["DeserializeSparse", "DeserializeManySparse"] {
        pure(registry, name, shapes::any_sparse, |_| kernel(deserialize));
    }
    op(registry, "AddSparseToTensorsMap", Effects::Writes, shapes::scalar, |node| {
        let map = map_of(node)?;
        kernel(move |ctx| Parked::add(&map, vec![whole(ctx)?])?.reshape([]))
    });
    op(registry, "AddManySparseToTensorsMap", Effects::Writes, shapes::vectors, |node| {
        let map = map_of(node)?;
        kernel(move |ctx| Parked::add(&map, unstack(ctx)?))
    });
    op(registry, "TakeManySparseFromTensorsMap", Effects::Writes, shapes::any_sparse, |node| {
        let map = map_of(node)?;
        kernel(move |ctx| {
            stack(
                &Parked::take(&map, vector_input(ctx, 0)?)?.concat(),
                ctx.input(0).shape(),
                ctx.output_dtype(1),
            )
        })
    });
}

/// The parts of the sparse tensor that the inputs are.
fn whole(ctx: &Context<'_>) -> Result<Vec<Tensor>> {
    Sparse::input(ctx, 0).map(|_| ctx.inputs().cloned().collect())
}

/// The parts of each entry of the first dimension of the sparse tensor that the inputs are.
fn unstack(ctx: &Context<'_>) -> Result<Vec<Vec<Tensor>>> {
    let input = Sparse::bounded(ctx, 0)?;
    input.check_rank_at_least(2)?;
    let mut rows: Vec<Vec<usize>> = zeros(input.shape[0] as usize)?;
    input.indices.iter().enumerate().for_each(|(entry, index)| rows[index[0] as usize].push(entry));
    Budget::charge(rows.len().saturating_mul(3 * size_of::<Tensor>()))?;
    let row = |entries: &Vec<usize>| {
        ctx.step().check()?;
        let indices: Vec<i64> =
            entries.iter().flat_map(|&entry| &input.indices.get(entry)[1..]).copied().collect();
        parts(&indices, take(input.values, entries)?, &input.shape[1..])
    };
    rows.iter().map(row).collect()
}

/// Joins sparse tensors, three parts each, under new dimensions `batch`. Their own dimensions grow
/// to the largest.
fn stack(rows: &[Tensor], batch: &[usize], dtype: DType) -> Result<Vec<Tensor>> {
    ensure!(!rows.is_empty(), "Must have at least 1 sparse tensor, got a batch of shape {batch:?}");
    let (mut indices, mut values, mut inner) = (Vec::new(), Vec::new(), vec![0; rows[2].len()]);
    for (at, [row_indices, row_values, row_shape]) in rows.as_chunks().0.iter().enumerate() {
        let row = Sparse::new(row_indices, row_values, row_shape)?;
        ensure!(
            row_values.dtype() == dtype,
            "Requested SparseTensor of type {dtype} but SparseTensor[{at}].values.dtype() == {}",
            row_values.dtype()
        );
        ensure!(
            row.rank() == inner.len(),
            "Inconsistent rank across SparseTensors: {} and, for SparseTensor[{at}], {}",
            inner.len(),
            row.rank()
        );
        inner.iter_mut().zip(row.shape).for_each(|(largest, &size)| *largest = size.max(*largest));
        let place: Vec<i64> = (0..batch.len())
            .map(|axis| (at / batch[axis + 1..].iter().product::<usize>() % batch[axis]) as i64)
            .collect();
        row.indices.iter().for_each(|index| indices.extend(place.iter().chain(index)));
        values.push(row_values);
    }
    parts(&indices, concat(dtype, &values)?, &[Shape::from(batch).to_i64s(), inner].concat())
}

/// A tensor inside a variant.
struct Wrapped(Tensor);

impl VariantValue for Wrapped {
    fn kind(&self) -> &'static str {
        "Tensor"
    }
}

/// A vector of strings or variants, one for each tensor.
fn pack(tensors: &[Tensor], dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::String => vector(
            &tensors.iter().map(|tensor| serialize(tensor, true)).collect::<Result<Vec<_>>>()?,
        ),
        _ => vector(
            &tensors.iter().map(|tensor| Variant::new(Wrapped(tensor.clone()))).collect::<Vec<_>>(),
        ),
    }
}

fn deserialize(ctx: &Context<'_>) -> Result<Vec<Tensor>> {
    let input = ctx.input(0);
    let Some((3, batch)) = input.shape().split_last() else {
        bail!(
            InvalidArgument,
            "Serialized sparse should have 3 as the last dimension, got shape {}",
            input.shape()
        );
    };
    let rows: Result<Vec<Tensor>> = match input.dtype() {
        DType::String => {
            input.as_slice::<Bytes>()?.iter().map(|bytes| Tensor::decode(bytes.clone())).collect()
        }
        _ => input
            .as_slice::<Variant>()?
            .iter()
            .map(|variant| Ok(variant.get::<Wrapped>()?.0.clone()))
            .collect(),
    };
    stack(&rows?, batch, ctx.output_dtype(1))
}

/// Sparse tensors by number, and the next number.
#[derive(Default)]
struct Parked(Mutex<(FxHashMap<i64, Vec<Tensor>>, i64)>);

impl Resource for Parked {
    fn kind(&self) -> &'static str {
        "SparseTensorsMap"
    }
}

fn map_of(node: &Build<'_>) -> Result<ResourceHandle> {
    let name = Some(node.attr::<&str>("shared_name")?)
        .filter(|name| !name.is_empty())
        .unwrap_or(node.node_name());
    Ok(node.resources().handle(node.attr("container")?, name))
}

impl Parked {
    fn add(handle: &ResourceHandle, tensors: Vec<Vec<Tensor>>) -> Result<Tensor> {
        let parked = handle.get_or_create(|| Ok(Parked::default()))?;
        let (map, next) = &mut *parked.0.lock();
        let numbers: Vec<i64> = (*next..).take(tensors.len()).collect();
        *next += tensors.len() as i64;
        map.extend(numbers.iter().copied().zip(tensors));
        vector(&numbers)
    }

    /// Takes all of the tensors, or none.
    fn take(handle: &ResourceHandle, numbers: &[i64]) -> Result<Vec<Vec<Tensor>>> {
        let parked = handle.get_or_create(|| Ok(Parked::default()))?;
        let (map, _) = &mut *parked.0.lock();
        let mut taken = Vec::new();
        for number in numbers {
            let Some(tensor) = map.remove(number) else {
                map.extend(numbers.iter().copied().zip(taken));
                bail!(
                    InvalidArgument,
                    "Unable to find SparseTensor: {number} in map: {}",
                    handle.name()
                );
            };
            taken.push(tensor);
        }
        Ok(taken)
    }
}
