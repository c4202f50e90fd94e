//! Feature crosses: for each example, every way to pick one value from each column.

use super::{Sparse, from_row_lengths};
use crate::hash;
use crate::number::zeros;
use crate::prelude::*;
use crate::ragged::{check_splits, splits_of};

const SEPARATOR: Bytes = Bytes::from_static(b"_X_");

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "SparseCross", shapes::sparse_matrix, |node| {
        let method = Method::from_attrs(node)?;
        kernel(move |ctx| sparse_cross(ctx, &method))
    });
    pure(registry, "SparseCrossV2", shapes::sparse_matrix, |_| {
        kernel(|ctx| sparse_cross(ctx, &Method::Join(ctx.scalar_input(ctx.num_inputs() - 1)?)))
    });
    pure(registry, "SparseCrossHashed", shapes::sparse_matrix, |_| {
        kernel(|ctx| {
            let salt = ctx.named_input("salt")?;
            let &[first, second] = salt.as_slice()? else {
                bail!(
                    InvalidArgument,
                    "Input \"salt\" must have length 2, got shape {}",
                    salt.shape()
                )
            };
            let strong =
                ctx.named_input("strong_hash")?.to_scalar::<bool>()?.then_some([first, second]);
            sparse_cross(
                ctx,
                &Method::Hash {
                    seed: None,
                    strong,
                    buckets: ctx.named_input("num_buckets")?.to_scalar()?,
                },
            )
        })
    });
    pure(registry, "RaggedCross", shapes::vectors, |node| {
        let (method, order): (_, String) = (Method::from_attrs(node)?, node.attr("input_order")?);
        kernel(move |ctx| {
            let (lengths, values) = cross(ctx, &ordered_columns(ctx, &order)?, &method)?;
            Ok(vec![
                values,
                Tensor::from_i64s(ctx.output_dtype(1), [lengths.len() + 1], &splits_of(lengths))?,
            ])
        })
    });
}

/// How the picked values become one.
enum Method {
    Join(Bytes),
    /// `SparseCrossHashed` is the op without a seed, and the only one with a strong hash.
    Hash {
        seed: Option<u64>,
        strong: Option<[i64; 2]>,
        buckets: i64,
    },
}

impl Method {
    fn from_attrs(node: &Operation) -> Result<Method> {
        let hash = Method::Hash {
            seed: Some(node.attr::<i64>("hash_key")? as u64),
            strong: None,
            buckets: node.attr("num_buckets")?,
        };
        Ok(if node.output_types().iter().any(|edge| edge.dtype == DType::String) {
            Method::Join(SEPARATOR)
        } else {
            hash
        })
    }
}

/// An input's values, and where those of each example start.
struct Column<'a> {
    values: &'a Tensor,
    splits: Vec<i64>,
    is_sparse: bool,
}

impl<'a> Column<'a> {
    fn sparse(input: Sparse<'a>) -> Result<Column<'a>> {
        ensure!(
            input.rank() == 2,
            "a crossed sparse tensor must be a matrix, got shape {:?}",
            input.shape
        );
        input.indices.check_bounds(&input.shape[..1])?;
        ensure!(
            input.indices.iter().is_sorted_by_key(|index| index[0]),
            "the rows of a crossed sparse tensor must be in order"
        );
        let mut lengths: Vec<usize> = zeros(input.shape[0] as usize)?;
        input.indices.iter().for_each(|index| lengths[index[0] as usize] += 1);
        Ok(Column { values: input.values, splits: splits_of(lengths), is_sparse: true })
    }

    fn dense(values: &'a Tensor) -> Result<Column<'a>> {
        let [rows, width] = values.shape()[..] else {
            bail!(
                InvalidArgument,
                "Dense inputs should be a matrix but received shape {}",
                values.shape()
            )
        };
        let mut splits = reserve(rows + 1)?;
        splits.extend((0..=rows).map(|row| (row * width) as i64));
        Ok(Column { values, splits, is_sparse: false })
    }

    fn ragged(values: &'a Tensor, splits: &Tensor) -> Result<Column<'a>> {
        ensure!(
            values.rank() == 1 && splits.rank() == 1,
            "tf.ragged.cross only supports inputs with rank=2"
        );
        let splits = splits.to_i64s()?;
        check_splits(&splits, values.len())?;
        Ok(Column { values, splits, is_sparse: false })
    }

    fn row(&self, row: usize) -> std::ops::Range<usize> {
        self.splits[row] as usize..self.splits[row + 1] as usize
    }

    fn texts(&self) -> Result<Vec<Bytes>> {
        match self.values.as_slice::<i64>() {
            Ok(values) => Ok(values.iter().map(|value| value.to_string().into()).collect()),
            Err(_) => Ok(self.values.as_slice()?.to_vec()),
        }
    }

    fn hashes(&self, is_seeded: bool, strong: Option<[i64; 2]>) -> Result<Vec<u64>> {
        let hash = |bytes: &[u8]| {
            strong.map_or_else(|| hash::fingerprint(bytes), |key| hash::strong(key, bytes))
        };
        Ok(match self.values.as_slice::<i64>() {
            Ok(values) if is_seeded || (strong.is_none() && !self.is_sparse) => {
                values.iter().map(|&value| value as u64).collect()
            }
            // TensorFlow hashes only the low half.
            Ok(values) => values.iter().map(|&value| hash(&(value as u32).to_le_bytes())).collect(),
            Err(_) => self.values.as_slice::<Bytes>()?.iter().map(|text| hash(text)).collect(),
        })
    }
}

fn sparse_cross(ctx: &Context<'_>, method: &Method) -> Result<Vec<Tensor>> {
    let sparse =
        Sparse::list(ctx, ["indices", "values", "shapes"])?.into_iter().map(Column::sparse);
    let columns: Vec<_> = sparse
        .chain(ctx.input_list("dense_inputs")?.into_iter().map(Column::dense))
        .collect::<Result<_>>()?;
    let (lengths, values) = cross(ctx, &columns, method)?;
    from_row_lengths(&lengths, values)
}

/// `order` has an `R`, `S` or `D` for each ragged, sparse or dense column.
fn ordered_columns<'a>(ctx: &'a Context<'_>, order: &str) -> Result<Vec<Column<'a>>> {
    let mut ragged =
        ctx.input_list("ragged_values")?.into_iter().zip(ctx.input_list("ragged_row_splits")?);
    let mut sparse =
        Sparse::list(ctx, ["sparse_indices", "sparse_values", "sparse_shape"])?.into_iter();
    let mut dense = ctx.input_list("dense_inputs")?.into_iter();
    let mismatch = || error!(InvalidArgument, "input_order '{order}' does not match the inputs");
    let columns = order.chars().map(|kind| {
        let column = match kind {
            'R' => ragged.next().map(|(values, splits)| Column::ragged(values, splits)),
            'S' => sparse.next().map(Column::sparse),
            'D' => dense.next().map(Column::dense),
            _ => None,
        };
        column.ok_or_else(mismatch)?
    });
    let columns = columns.collect::<Result<_>>()?;
    if ragged.len() + sparse.len() + dense.len() == 0 { Ok(columns) } else { Err(mismatch()) }
}

/// The number of crosses in each example, and all of them.
fn cross(
    ctx: &Context<'_>,
    columns: &[Column<'_>],
    method: &Method,
) -> Result<(Vec<usize>, Tensor)> {
    let rows = columns.first().map_or(0, |column| column.splits.len() - 1);
    if let Some(other) = columns.iter().find(|column| column.splits.len() - 1 != rows) {
        bail!(InvalidArgument, "Expected batch size {rows} got {}", other.splits.len() - 1);
    }
    let lengths: Vec<usize> = (0..rows)
        .map(|row| {
            columns
                .iter()
                .fold(1, |count: usize, column| count.saturating_mul(column.row(row).len()))
        })
        .collect();
    let mut hashed = reserve::<i64>(
        lengths.iter().fold(0, |total: usize, &length| total.saturating_add(length)),
    )?;
    let each_pick = |visit: &mut dyn FnMut(&[usize]) -> Result<()>| {
        let mut pick = vec![0; columns.len()];
        for (row, &length) in lengths.iter().enumerate() {
            for mut number in 0..length {
                if number % 4096 == 4095 {
                    ctx.step().check()?;
                }
                for (pick, choices) in
                    pick.iter_mut().zip(columns.iter().map(|column| column.row(row))).rev()
                {
                    (*pick, number) =
                        (choices.start + number % choices.len(), number / choices.len());
                }
                visit(&pick)?;
            }
        }
        Ok::<_, Error>(())
    };
    let values = match *method {
        Method::Join(ref separator) => {
            let (texts, mut output) = (
                columns.iter().map(Column::texts).collect::<Result<Vec<_>>>()?,
                Strings::default(),
            );
            each_pick(&mut |pick| {
                output.join(pick.iter().zip(&texts).map(|(&at, texts)| &texts[at][..]), separator)
            })?;
            output.into_vector()?
        }
        Method::Hash { seed, strong, buckets } => {
            let hashes = columns
                .iter()
                .map(|column| column.hashes(seed.is_some(), strong))
                .collect::<Result<Vec<_>>>()?;
            let modulus = if buckets > 0 { buckets } else { i64::MAX } as u64;
            each_pick(&mut |pick| {
                let picked = pick.iter().zip(&hashes).map(|(&at, hashes)| hashes[at]);
                hashed.extend(
                    seed.into_iter()
                        .chain(picked)
                        .reduce(hash::concatenate)
                        .map(|hash| (hash % modulus) as i64),
                );
                Ok(())
            })?;
            vector(&hashed)?
        }
    };
    Ok((lengths, values))
}
