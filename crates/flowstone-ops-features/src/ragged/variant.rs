//! Ragged tensors inside variants, as `map_fn`, loops and datasets carry them.

use std::borrow::Cow;

use flowstone_formats::EncodedVariant;

use super::{Ragged, splits_of};
use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    let encoded_shape = |node: &ShapeContext<'_>| {
        Ok(vec![shapes::of_rank(node.attr::<bool>("batched_input")?.into())])
    };
    pure(registry, "RaggedTensorToVariant", encoded_shape, |node| {
        let is_batched = node.attr("batched_input")?;
        kernel(move |ctx| encode(Ragged::new(&ctx.inputs().collect::<Vec<_>>())?, is_batched))
    });
    let decoded_shapes =
        |node: &ShapeContext<'_>| Ok(vec![shapes::of_rank(1); node.output_types().len() - 1]);
    pure(registry, "RaggedTensorFromVariant", decoded_shapes, |node| {
        let inner_rank = node.attr("input_ragged_rank")?;
        kernel(move |ctx| decode(ctx, inner_rank)?.into_outputs(ctx))
    });
    pure(
        registry,
        "RaggedTensorToVariantGradient",
        |node| Ok(vec![node.described_by(2)]),
        |_| kernel(gradient),
    );
}

impl VariantValue for Ragged {
    fn kind(&self) -> &'static str {
        "RaggedTensorVariant"
    }

    fn zeros_like(&self) -> Result<Variant> {
        Ok(Variant::new(Ragged {
            splits: self.splits.clone(),
            values: Tensor::zeros(self.values.dtype(), self.values.shape())?,
        }))
    }

    fn add(
        &self,
        other: &Variant,
        add: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Variant> {
        let other = unwrap(other)?;
        ensure!(
            self.splits == other.splits && self.values.shape() == other.values.shape(),
            "Can't add RaggedTensorVariants with different row_splits or shapes."
        );
        Ok(Variant::new(Ragged {
            splits: self.splits.clone(),
            values: add(&self.values, &other.values)?,
        }))
    }
}

fn unwrap(variant: &Variant) -> Result<Cow<'_, Ragged>> {
    match variant.get::<EncodedVariant>() {
        Ok(encoded) if encoded.type_name == "RaggedTensorVariant" => {
            Ragged::new(&encoded.tensors.iter().collect::<Vec<_>>()).map(Cow::Owned)
        }
        _ => variant.get().map(Cow::Borrowed),
    }
}

fn encode(ragged: Ragged, is_batched: bool) -> Result<Tensor> {
    if !is_batched {
        return Ok(Tensor::scalar(Variant::new(ragged)));
    }
    ensure!(ragged.values.rank() > 0, "a scalar cannot be unbatched");
    let mut output = Tensor::scratch(DType::Variant, [ragged.rows_at(0)])?;
    for (row, output) in output.as_mut_slice()?.iter_mut().enumerate() {
        let mut component = ragged.select(std::iter::once(row..row + 1).collect())?;
        if component.splits.is_empty() {
            component.values = component.values.row(0)?;
        } else {
            component.splits.remove(0);
        }
        *output = Variant::new(component);
    }
    Ok(output)
}

/// `inner_rank` is the ragged rank of the components, or -1 to work it out.
fn decode(ctx: &Context<'_>, inner_rank: i64) -> Result<Ragged> {
    let (input, rank, dtype) =
        (ctx.input(0), ctx.num_outputs() - 1, ctx.output_dtype(ctx.num_outputs() - 1));
    // A vector of dense tensors may also be stacked into a dense one.
    let is_stacked = rank == 0 && input.rank() == 1 && inner_rank <= 0;
    let implied = rank
        .checked_sub(input.rank())
        .filter(|&implied| inner_rank < 0 || implied as i64 == inner_rank);
    let Some(inner_rank) = implied.or(is_stacked.then_some(0)) else {
        bail!(
            InvalidArgument,
            "output_ragged_rank ({rank}) must be equal to input_ragged_rank ({inner_rank}) + encoded_ragged.dims() ({})",
            input.rank()
        );
    };
    let components = input.as_slice()?.iter().map(unwrap).collect::<Result<Vec<_>>>()?;
    let first = components.first().map_or([0].into(), |first| first.values.shape().clone());
    for component in &components {
        let (values, found) = (&component.values, component.splits.len());
        ensure!(
            found == inner_rank,
            "Encoded input RaggedTensorVariant has ragged_rank={found}. Expected ragged_rank={inner_rank}."
        );
        ensure!(
            values.dtype() == dtype,
            "Expected values Tensor dtype: {dtype}, found: {}",
            values.dtype()
        );
        let fits = if is_stacked || input.rank() == 0 {
            *values.shape() == first
        } else {
            values.rank() > 0 && values.shape().get(1..) == first.get(1..)
        };
        ensure!(
            fits,
            "All flat_values must have compatible shapes, got {first} and {}",
            values.shape()
        );
    }
    if input.rank() == 0 {
        return Ok(components[0].clone().into_owned());
    }
    let values =
        concat(dtype, &components.iter().map(|component| &component.values).collect::<Vec<_>>())?;
    if is_stacked {
        return Ok(Ragged {
            splits: vec![],
            values: if components.is_empty() {
                values
            } else {
                values.reshape(first.inserted(0, components.len()))?
            },
        });
    }
    let mut splits = vec![splits_of(components.iter().map(|component| component.rows_at(0)))];
    for level in 0..inner_rank {
        splits.push(splits_of(
            components
                .iter()
                .flat_map(|component| component.splits[level].windows(2))
                .map(|row| (row[1] - row[0]) as usize),
        ));
    }
    let rows = splits[inner_rank].last().map_or(0, |&end| end as usize);
    Ragged { splits, values: values.reshape(first.with(0, rows))? }.grouped(input.shape())
}

/// The values of all components, with zeros for those that have no gradient.
fn gradient(ctx: &Context<'_>) -> Result<Tensor> {
    let (splits, shape, dtype) =
        (ctx.input(1).to_i64s()?, ctx.input(2).to_shape()?, ctx.output_dtype(0));
    let (mut output, mut at) = (Tensor::zeros(dtype, &shape)?, 0usize);
    for (row, variant) in ctx.input(0).as_slice::<Variant>()?.iter().enumerate() {
        let len = if variant.value().is_some() {
            let values = &unwrap(variant)?.values;
            output.copy_from(at, values, 0, values.len())?;
            values.len()
        } else if let Some(&[start, end]) = splits.get(row..row + 2) {
            (end.wrapping_sub(start) as usize).saturating_mul(shape.iter().skip(1).product())
        } else {
            output.len() / ctx.input(0).len()
        };
        at = at.saturating_add(len);
    }
    ensure!(
        at == output.len(),
        "the gradients hold {at} values, but the shape {shape} needs {}",
        output.len()
    );
    Ok(output)
}
