//! Building tensors whose size the data decides, within the memory limit.
//!
//! Ops that rearrange values work out positions and leave the moving to [`take`], so they are
//! compiled once for all types.

use std::borrow::Cow;

use flowstone_runtime::tensor::Charge;

use crate::prelude::*;

/// An empty vector with room for `len` items, or `RESOURCE_EXHAUSTED`.
pub(crate) fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    grow(&mut items, len)?;
    Ok(items)
}

/// Makes room for `more` items, or fails with `RESOURCE_EXHAUSTED`.
#[inline]
pub(crate) fn grow<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    if items.capacity() - items.len() >= more {
        return Ok(());
    }
    let bytes = items.len().saturating_add(more).saturating_mul(size_of::<T>());
    Budget::charge(bytes)?;
    items.try_reserve(more).map_err(|_| error!(ResourceExhausted, "cannot allocate {bytes} bytes"))
}

/// `values` as a tensor of rank 1.
pub(crate) fn vector<T: Element>(values: &[T]) -> Result<Tensor> {
    Tensor::from_slice([values.len()], values)
}

/// A string as text for a message.
pub(crate) fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

/// The vector of the elements at `positions`.
pub(crate) fn take(values: &Tensor, positions: &[usize]) -> Result<Tensor> {
    take_rows(values, 1, positions, None)?.reshape([positions.len()])
}

/// The position that makes [`take_rows`] use its filler.
pub(crate) const ABSENT: usize = usize::MAX;

/// The matrix of the runs of `width` elements at `positions`. Where one is [`ABSENT`], element `i`
/// of the result is element `i` of `filler`, which repeats as often as is needed.
pub(crate) fn take_rows(
    values: &Tensor,
    width: usize,
    positions: &[usize],
    filler: Option<&Tensor>,
) -> Result<Tensor> {
    fn copy<T: Clone>(
        output: &mut [T],
        values: &[T],
        width: usize,
        positions: &[usize],
        filler: &[T],
    ) {
        for (row, (output, &position)) in output.chunks_exact_mut(width).zip(positions).enumerate()
        {
            match (position, filler) {
                (ABSENT, [filler]) => output.fill(filler.clone()),
                (ABSENT, _) => {
                    output.clone_from_slice(&filler[row * width % filler.len()..][..width])
                }
                _ if width == 1 => output[0] = values[position].clone(),
                _ => output.clone_from_slice(&values[position * width..][..width]),
            }
        }
    }
    let mut output = Tensor::scratch(values.dtype(), [positions.len(), width])?;
    if !output.is_empty() {
        dispatch!(values.dtype(), cell, T => {
            copy::<T>(output.cells_mut()?, values.cells()?, width, positions, filler.map_or(Ok(&[][..]), Tensor::cells)?)
        });
    }
    Ok(output)
}

/// The vector of all the elements of `parts`, in order.
pub(crate) fn concat(dtype: DType, parts: &[&Tensor]) -> Result<Tensor> {
    let len = parts.iter().fold(0, |len: usize, part| len.saturating_add(part.len()));
    let (mut output, mut at) = (Tensor::scratch(dtype, [len])?, 0);
    for part in parts {
        output.copy_from(at, part, 0, part.len())?;
        at += part.len();
    }
    Ok(output)
}

/// Appends tensors that come in groups, such as sparse ones, part by part.
pub(crate) fn extend_by_part(outputs: &mut Vec<Tensor>, mut groups: Vec<Vec<Tensor>>) {
    for part in 0..groups.first().map_or(0, Vec::len) {
        outputs.extend(groups.iter_mut().map(|group| std::mem::take(&mut group[part])));
    }
}

/// Strings written one after another into one buffer, which their tensor shares.
#[derive(Default)]
pub(crate) struct Strings {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

/// Text that counts against the memory limit while any string of it lives.
struct Charged(Vec<u8>, #[expect(dead_code, reason = "held for its drop")] Charge);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Strings {
    /// Adds to the current string.
    #[inline]
    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        grow(&mut self.bytes, bytes.len())?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// Adds `count` copies of a byte to the current string.
    pub(crate) fn repeat(&mut self, byte: u8, count: usize) -> Result<()> {
        grow(&mut self.bytes, count)?;
        self.bytes.resize(self.bytes.len() + count, byte);
        Ok(())
    }

    /// Ends the current string.
    #[inline]
    pub(crate) fn end(&mut self) -> Result<()> {
        grow(&mut self.ends, 1)?;
        self.ends.push(self.bytes.len());
        Ok(())
    }

    /// Adds a whole string.
    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.append(bytes)?;
        self.end()
    }

    /// Adds the string of `parts` with `separator` between them.
    pub(crate) fn join<'a>(
        &mut self,
        parts: impl IntoIterator<Item = &'a [u8]>,
        separator: &[u8],
    ) -> Result<()> {
        for (index, part) in parts.into_iter().enumerate() {
            if index > 0 {
                self.append(separator)?;
            }
            self.append(part)?;
        }
        self.end()
    }

    /// The number of ended strings.
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn into_vector(self) -> Result<Tensor> {
        let mut output = Tensor::scratch(DType::String, [self.len()])?;
        let charge = Budget::charge(self.bytes.len())?;
        let (bytes, mut start) = (Bytes::from_owner(Charged(self.bytes, charge)), 0);
        for (text, end) in output.as_mut_slice::<Bytes>()?.iter_mut().zip(self.ends) {
            (*text, start) = (bytes.slice(start..end), end);
        }
        Ok(output)
    }

    pub(crate) fn into_tensor(self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.into_vector()?.reshape(shape)
    }
}

/// An element of any plain type or a string, for comparing. Integers and strings keep their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key<'a> {
    Integer(i64),
    Bytes(&'a [u8]),
}

impl Key<'_> {
    /// The keys of a tensor's elements.
    pub(crate) fn all(tensor: &Tensor) -> Result<Vec<Key<'_>>> {
        Ok(match tensor.dtype() {
            DType::String => {
                tensor.as_slice::<Bytes>()?.iter().map(|text| Key::Bytes(text)).collect()
            }
            dtype if dtype.is_integer() && dtype != DType::U64 => {
                tensor.to_i64s()?.into_iter().map(Key::Integer).collect()
            }
            dtype => tensor.bytes()?.chunks(dtype.size()).map(Key::Bytes).collect(),
        })
    }
}

impl std::fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Key::Integer(value) => value.fmt(f),
            Key::Bytes(text) => lossy(text).fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_counts_against_the_memory_limit_while_it_lives() {
        let budget = Budget::new(3000);
        let make = || {
            let mut strings = Strings::default();
            strings.push(&[b'a'; 2000])?;
            strings.into_vector()
        };
        let first = budget.scope(make).unwrap();
        assert_eq!(budget.scope(make).unwrap_err().code(), Code::ResourceExhausted);
        drop(first);
        assert!(budget.scope(make).is_ok());
    }
}
