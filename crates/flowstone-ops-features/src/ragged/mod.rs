//! Ragged tensors: values, and for each ragged dimension the offsets at which its rows start.

use crate::prelude::*;

/// Fails unless `splits` rise from 0 to `len`.
pub(crate) fn check_splits(splits: &[i64], len: usize) -> Result<()> {
    let (Some(&first), Some(&last)) = (splits.first(), splits.last()) else {
        bail!(InvalidArgument, "Ragged splits may not be empty")
    };
    ensure!(first == 0, "First split value must be 0, got {first}");
    ensure!(splits.is_sorted(), "Ragged splits must be sorted");
    ensure!(last == len as i64, "Last split value must be the number of values, {len}, got {last}");
    Ok(())
}
