//! The gradient rules of the built-in ops, and `SymbolicGradient`.
//!
//! In a rule, `n` is the node and `i` is the input whose gradient is wanted. Inputs that are
//! integers are never asked for. Complex gradients follow TensorFlow's convention, with conjugates.

mod array;
mod elementwise;
mod formula;
mod indexing;
mod linear;
mod nn;
mod reduction;
mod state;

use std::sync::OnceLock;

use flowstone_runtime::Function;
use flowstone_runtime::gradient::{Backward, Term, symbolic_gradient};
use flowstone_runtime::prelude::*;

/// Names of ops, separated by spaces, and their rule.
type Entry = (&'static str, for<'a> fn(&'a Backward, usize) -> Result<Term<'a>>);

pub(crate) fn register(registry: &mut Registry) {
    elementwise::register(registry);
    let families = [
        array::RULES,
        elementwise::RULES,
        indexing::RULES,
        linear::RULES,
        nn::RULES,
        reduction::RULES,
        state::RULES,
    ];
    for &(ops, rule) in families.into_iter().flatten() {
        ops.split_whitespace().for_each(|op| _ = registry.op(op).gradient(rule));
    }
    registry.op("SymbolicGradient").effects(Effects::Reads).kernel(Cpu, [], |node| {
        let (library, function) = (node.library().clone(), OnceLock::new());
        Ok(move |ctx: &mut Context<'_>| {
            let function = function.get_or_init(|| {
                let (library, name) =
                    symbolic_gradient(ctx.step().registry(), &library, ctx.operation())?;
                Function::new(&library, name)
            });
            let inputs = ctx.take_input_list("input")?;
            let outputs = ctx.step().call(function.as_ref().map_err(Error::clone)?, inputs)?;
            ctx.set_outputs(outputs)
        })
    });
}
