//! Flowstone's text, parsing, table, sparse, ragged, signal and linear algebra ops.

#![forbid(unsafe_code)]

mod broadcast;
mod hash;
mod number;
mod prelude;
mod ragged;
mod shapes;
mod sparse;
mod text;
mod values;

/// Adds this crate's ops to `registry`.
pub fn register(registry: &mut flowstone_runtime::Registry) {
    text::register(registry);
}
