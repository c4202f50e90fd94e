//! Flowstone's graph passes and code generation.

mod fuse;
pub mod guards;
#[cfg(all(feature = "jit", target_endian = "little"))]
mod jit;
mod nn;
mod scalars;
mod simplify;

use flowstone_runtime::Registry;

/// Adds the passes.
pub fn register(registry: &mut Registry) {
    registry.add_pass(simplify::run);
    registry.add_placed_pass(nn::run);
    registry.add_placed_pass(fuse::run);
    #[cfg(all(feature = "jit", target_endian = "little"))]
    registry.set_loop_compiler(jit::compile);
}
