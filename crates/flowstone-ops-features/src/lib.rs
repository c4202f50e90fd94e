//! Flowstone's text, parsing, table, sparse and signal ops.

#![forbid(unsafe_code)]

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(_registry: &mut Registry) {}
