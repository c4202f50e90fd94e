//! Flowstone's optimiser, random and summary ops, and the gradient rules of all ops.

#![forbid(unsafe_code)]

mod gradient;
mod optimizer;
mod random;
mod reals;

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(registry: &mut Registry) {
    gradient::register(registry);
    optimizer::register(registry);
    random::register(registry);
}
