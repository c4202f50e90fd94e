//! Hot loops as native code, through Cranelift.
//!
//! Scalars live in registers, and conditionals over them become selects. The other ops, on tensors,
//! lists, stacks, queues and variables, are calls to their kernels. Whatever is unusual, such as
//! the last iteration, a wait or a division by zero, goes back to the executor.

mod arithmetic;
mod emit;
mod liveness;
mod plan;
mod run;

use flowstone_runtime::native::{LoopView, NativeLoop};

pub(crate) fn compile(view: &LoopView) -> Result<Box<dyn NativeLoop>, String> {
    let plan = plan::Plan::new(view)?;
    let code = emit::Code::new(view, &plan).map_err(|error| format!("Cranelift: {error}"))?;
    Ok(Box::new(run::Native { plan, code }))
}
