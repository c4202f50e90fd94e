//! One feature's values, gathered from a batch of examples.

use super::wire::{Value, malformed, next_field, varint};
use crate::prelude::*;
use crate::values::grow;

/// The values of some `Feature` messages of one type.
pub(crate) enum Column {
    Strings(Vec<Bytes>),
    Floats(Vec<f32>),
    Integers(Vec<i64>),
}

impl Column {
    pub(crate) fn new(dtype: DType) -> Column {
        match dtype {
            DType::F32 => Column::Floats(Vec::new()),
            DType::I64 => Column::Integers(Vec::new()),
            _ => Column::Strings(Vec::new()),
        }
    }

    fn dtype_and_len(&self) -> (DType, usize) {
        match self {
            Column::Strings(values) => (DType::String, values.len()),
            Column::Floats(values) => (DType::F32, values.len()),
            Column::Integers(values) => (DType::I64, values.len()),
        }
    }

    /// Adds the values of a `Feature` that lies in `source`, and gives their number, or nothing if
    /// it holds no list at all.
    pub(crate) fn read(&mut self, source: &Bytes, mut feature: &[u8]) -> Result<Option<usize>> {
        let (actual, mut list) = match next_field(&mut feature)? {
            None => return Ok(None),
            Some((1, Value::Delimited(list))) => (DType::String, list),
            Some((2, Value::Delimited(list))) => (DType::F32, list),
            Some((3, Value::Delimited(list))) => (DType::I64, list),
            Some(_) => return Err(malformed()),
        };
        let (expected, before) = self.dtype_and_len();
        ensure!(
            actual == expected,
            "Data types don't match. Expected type: {expected}, Actual type: {actual}"
        );
        while let Some(field) = next_field(&mut list)? {
            match (&mut *self, field) {
                (Column::Strings(values), (1, Value::Delimited(text))) => {
                    grow(values, 1)?;
                    values.push(source.slice_ref(text));
                }
                (Column::Floats(values), (1, Value::Fixed32(bytes))) => {
                    values.push(f32::from_le_bytes(bytes))
                }
                (Column::Floats(values), (1, Value::Delimited(packed)))
                    if packed.len() % 4 == 0 =>
                {
                    grow(values, packed.len() / 4)?;
                    values.extend(
                        packed.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)),
                    );
                }
                (Column::Integers(values), (1, Value::Varint(value))) => values.push(value as i64),
                (Column::Integers(values), (1, Value::Delimited(mut packed))) => {
                    grow(values, packed.len())?;
                    while !packed.is_empty() {
                        values.push(varint(&mut packed)? as i64);
                    }
                }
                _ => return Err(malformed()),
            }
        }
        Ok(Some(self.dtype_and_len().1 - before))
    }

    pub(crate) fn into_vector(self) -> Result<Tensor> {
        match self {
            Column::Strings(values) => vector(&values),
            Column::Floats(values) => vector(&values),
            Column::Integers(values) => vector(&values),
        }
    }
}

/// The offsets at which rows of these lengths start, and then their end.
pub(crate) fn splits(dtype: DType, lengths: &[usize]) -> Result<Tensor> {
    let splits = crate::ragged::splits_of(lengths.iter().copied());
    Tensor::from_i64s(dtype, [splits.len()], &splits)
}

/// The tensor of `shape` whose equal rows start with these numbers of `values`, and are filled up
/// by repeating `filler`.
pub(crate) fn padded(
    values: Tensor,
    lengths: &[usize],
    filler: &Tensor,
    shape: Shape,
) -> Result<Tensor> {
    let len = shape.elements()?;
    if values.len() == len {
        return values.reshape(shape);
    }
    let (width, mut from) = (len / lengths.len(), 0);
    let mut output = Tensor::scratch(values.dtype(), shape)?;
    dispatch!(values.dtype(), [f32, i64, Bytes], T => {
        let (values, filler) = (values.as_slice::<T>()?, filler.as_slice::<T>()?);
        for (row, &length) in output.as_mut_slice::<T>()?.chunks_exact_mut(width).zip(lengths) {
            let (given, rest) = row.split_at_mut(length);
            given.clone_from_slice(&values[from..][..length]);
            rest.iter_mut().zip(filler.iter().cycle()).for_each(|(to, filler)| to.clone_from(filler));
            from += length;
        }
    });
    Ok(output)
}
