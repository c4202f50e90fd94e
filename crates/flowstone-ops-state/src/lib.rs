//! Flowstone's variables, stacks, queues and lists.
//!
//! Besides [`register`], it offers what the input pipeline's ops share with these.

#![forbid(unsafe_code)]

mod accumulator;
mod arithmetic;
mod barrier;
pub mod batch;
mod devices;
mod diagnostics;
mod list;
mod monitor;
mod mutex;
pub mod naming;
mod nested;
mod optional;
mod per_step;
mod queue;
mod session_tensor;
mod stack;
mod staging;
mod tensor_array;
mod tensor_map;
#[cfg(test)]
mod testing;
mod variable;

use flowstone_runtime::Registry;
use flowstone_runtime::tensor::Tensor;
pub use optional::Optional;
pub use queue::{QueueRef, Watch};

/// The components of one element of a queue. A pair needs no allocation.
pub type Tuple = smallvec::SmallVec<[Tensor; 2]>;

/// Adds this crate's ops.
pub fn register(registry: &mut Registry) {
    accumulator::register(registry);
    barrier::register(registry);
    diagnostics::register(registry);
    list::register(registry);
    mutex::register(registry);
    optional::register(registry);
    queue::register(registry);
    session_tensor::register(registry);
    stack::register(registry);
    staging::register(registry);
    tensor_array::register(registry);
    tensor_map::register(registry);
    variable::register(registry);
    devices::register(registry);
}
