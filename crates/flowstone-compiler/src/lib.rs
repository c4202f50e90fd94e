//! Flowstone's graph passes and code generation.

mod fuse;
pub mod guards;
mod nn;
mod simplify;

use flowstone_runtime::Registry;

/// Adds the passes.
pub fn register(registry: &mut Registry) {
    registry.add_pass(simplify::run);
    registry.add_pass(nn::run);
    registry.add_pass(fuse::run);
}
