//! Flowstone's graph passes and code generation.

use flowstone_runtime::Registry;

/// Adds the passes.
pub fn register(_registry: &mut Registry) {}
