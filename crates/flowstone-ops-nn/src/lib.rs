//! Flowstone's matrix product, convolution and pooling ops.

#![forbid(unsafe_code)]

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(_registry: &mut Registry) {}
