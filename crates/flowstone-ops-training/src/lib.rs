//! Flowstone's optimiser and random ops.

#![forbid(unsafe_code)]

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(_registry: &mut Registry) {}
