//! Sparse tensors.

use crate::prelude::*;

/// The sparse matrix whose rows hold, from their left, these numbers of `values`.
pub(crate) fn from_row_lengths(lengths: &[usize], values: Tensor) -> Result<Vec<Tensor>> {
    let mut indices = Tensor::scratch(DType::I64, [values.len(), 2])?;
    let places = (0..)
        .zip(lengths)
        .flat_map(|(row, &length)| (0..length as i64).map(move |column| [row, column]));
    indices
        .as_mut_slice::<i64>()?
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(places)
        .for_each(|(index, place)| *index = place);
    let widest = lengths.iter().max().copied().unwrap_or(0);
    Ok(vec![indices, values, [lengths.len() as i64, widest as i64].into()])
}
