//! Flowstone's text, parsing, table, sparse, ragged, signal and linear algebra ops.

#![forbid(unsafe_code)]

mod broadcast;
mod ctc;
mod hash;
mod linalg;
mod number;
mod parse;
mod prelude;
mod ragged;
mod shapes;
mod signal;
mod sparse;
mod table;
#[cfg(test)]
mod testing;
mod text;
mod values;

/// Adds this crate's ops to `registry`.
pub fn register(registry: &mut flowstone_runtime::Registry) {
    ctc::register(registry);
    linalg::register(registry);
    parse::register(registry);
    ragged::register(registry);
    signal::register(registry);
    sparse::register(registry);
    table::register(registry);
    text::register(registry);
}
