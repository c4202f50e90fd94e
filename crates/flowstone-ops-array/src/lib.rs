//! Flowstone's ops that create, reshape and move data, and its image ops.
//!
//! Data moves by element width, through a few loops that all ops share.

#![forbid(unsafe_code)]

mod constant;
mod identity;
mod prelude;
mod reshape;

/// Adds this crate's ops to `registry`.
pub fn register(registry: &mut flowstone_runtime::Registry) {
    constant::register(registry);
    identity::register(registry);
    reshape::register(registry);
}
