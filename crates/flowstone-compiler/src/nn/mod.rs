//! Fusions of neural-network layers: a product or convolution with what surrounds it, separable
//! blocks, attention, simple recurrences, and the input products of recurrent cells.
//!
//! Shapes are unknown here, so each fused kernel checks them on every call, and leaves the work to
//! the original nodes when they aren't the usual ones.

mod activation;
mod attention;
mod convolution;
mod counted;
mod dense;
mod layer;
mod norm;
mod pattern;
mod pooling;
mod recurrent;
mod running_sum;
mod scan;
mod tail;
mod unfused;

use flowstone_runtime::flow::Flow;
use flowstone_runtime::prelude::*;

pub(crate) fn run(flow: &mut Flow) -> Result<()> {
    let passes: [fn(&mut Flow) -> bool; 6] =
        [pooling::run, scan::run, recurrent::run, attention::run, layer::run, running_sum::run];
    for pass in passes {
        if pass(flow) {
            flow.tidy()?;
        }
    }
    Ok(())
}

fn exhausted(problem: flowstone_math::OutOfMemory) -> Error {
    error!(ResourceExhausted, "{problem}")
}
