//! Flowstone's variables, stacks, queues and lists.

#![forbid(unsafe_code)]

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(_registry: &mut Registry) {}
