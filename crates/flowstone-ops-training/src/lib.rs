//! Flowstone's optimiser, random and summary ops.

#![forbid(unsafe_code)]

mod optimizer;
mod random;
mod reals;

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(registry: &mut Registry) {
    optimizer::register(registry);
    random::register(registry);
}
