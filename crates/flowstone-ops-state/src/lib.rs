//! Flowstone's variables, stacks, queues and lists.

#![forbid(unsafe_code)]

mod arithmetic;
mod diagnostics;
mod naming;
mod variable;

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(registry: &mut Registry) {
    diagnostics::register(registry);
    variable::register(registry);
}
