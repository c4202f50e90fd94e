//! Flowstone's file, checkpoint, reader and dataset ops.

#![forbid(unsafe_code)]

mod checkpoint;
mod file;

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(registry: &mut Registry) {
    checkpoint::register(registry);
    file::register(registry);
}
