//! Stacks, on which a loop keeps its values for its gradient.

use flowstone_runtime::prelude::*;

use crate::per_step::{self, Contents, PerStep};
use crate::{batch, naming};

pub(crate) fn register(registry: &mut Registry) {
    for version in ["", "V2"] {
        let op = |name| format!("Stack{name}{version}");
        registry.op(&op("")).shape(naming::handle_shape).kernel(Cpu, [], create);
        registry.op(&op("Push")).shape(|node| Ok(vec![node.input(1).clone()])).compute([], push);
        registry.op(&op("Pop")).compute([], pop);
        registry.op(&op("Close")).compute([], PerStep::<Stack>::close);
    }
}

struct Stack {
    dtype: DType,
    max_size: usize,
    values: Vec<Tensor>,
}

impl Contents for Stack {
    const KIND: &'static str = "Stack";
    const CONTAINER: &'static str = "_stacks";
}

impl Stack {
    #[inline]
    fn check_dtype(&self, dtype: DType) -> Result<()> {
        ensure!(dtype == self.dtype, "Must have type {} but got {dtype}", self.dtype);
        Ok(())
    }
}

fn create(node: &Build<'_>) -> Result<impl Kernel + use<>> {
    let (dtype, name) = (node.attr("elem_type")?, per_step::name(node, "stack_name")?);
    Ok(move |ctx: &mut Context<'_>| {
        let max_size = if ctx.num_inputs() == 0 { -1 } else { ctx.scalar_input::<i32>(0)? };
        let max_size = usize::try_from(max_size).unwrap_or(i32::MAX as usize);
        ctx.set_output(0, PerStep::create(ctx, &name, Stack { dtype, max_size, values: vec![] })?)
    })
}

fn push(ctx: &mut Context<'_>) -> Result<()> {
    let stack = PerStep::<Stack>::of(ctx)?;
    let value = ctx.take_input(1);
    if ctx.needs_output(0) {
        ctx.set_output(0, value.clone())?;
    }
    stack.with(|stack| {
        stack.check_dtype(value.dtype())?;
        ensure!(
            stack.values.len() < stack.max_size,
            "overflowed its max_size ({})",
            stack.max_size
        );
        batch::push(&mut stack.values, value)
    })
}

fn pop(ctx: &mut Context<'_>) -> Result<()> {
    let value = PerStep::<Stack>::of(ctx)?.with(|stack| {
        stack.check_dtype(ctx.output_dtype(0))?;
        stack.values.pop().ok_or_else(|| error!(InvalidArgument, "is empty when calling Pop()."))
    })?;
    ctx.set_output(0, value)
}
