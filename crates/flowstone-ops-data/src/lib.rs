//! Flowstone's file, checkpoint, reader and dataset ops.

#![forbid(unsafe_code)]

mod checkpoint;
mod dataset;
mod file;
mod image;
mod reader;
mod records;

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(registry: &mut Registry) {
    checkpoint::register(registry);
    dataset::register(registry);
    file::register(registry);
    image::register(registry);
    reader::register(registry);
}
