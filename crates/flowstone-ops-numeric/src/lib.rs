//! Flowstone's elementwise, reduction, sorting and quantisation ops.
//!
//! Arithmetic is compiled for six types only; the others are widened to one of them and narrowed
//! back. For f32, the loops are the vectorised ones of `flowstone-math`.

#![forbid(unsafe_code)]

mod activation;
mod arithmetic;
mod bias;
mod cast;
mod check;
mod compare;
mod complex;
mod cross;
mod histogram;
mod isotonic;
mod map;
mod number;
mod order;
mod prelude;
mod quantize;
mod reduction;
mod scan;
mod segment;
mod select;
mod sequence;
mod shapes;
mod softmax;
mod sparse_segment;
mod special;
mod unary;
mod zip;

/// Adds this crate's ops to `registry`.
pub fn register(registry: &mut flowstone_runtime::Registry) {
    activation::register(registry);
    arithmetic::register(registry);
    bias::register(registry);
    cast::register(registry);
    check::register(registry);
    compare::register(registry);
    complex::register(registry);
    cross::register(registry);
    histogram::register(registry);
    isotonic::register(registry);
    order::register(registry);
    quantize::register(registry);
    reduction::register(registry);
    scan::register(registry);
    segment::register(registry);
    select::register(registry);
    sequence::register(registry);
    softmax::register(registry);
    sparse_segment::register(registry);
    special::register(registry);
    unary::register(registry);
}

/// Runs a [table of cases](flowstone_runtime::case_table) against this crate's ops.
#[cfg(test)]
#[track_caller]
fn check_cases(table: &str) {
    flowstone_runtime::case_table::check(register, table);
}
