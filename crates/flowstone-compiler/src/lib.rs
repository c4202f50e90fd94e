//! Flowstone's graph passes and code generation.

mod nn;

use flowstone_runtime::Registry;

/// Adds the passes.
pub fn register(registry: &mut Registry) {
    registry.add_pass(nn::run);
}
