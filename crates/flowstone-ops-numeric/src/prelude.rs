//! What every file of this crate imports: ways to register ops, and checks on inputs.

pub(crate) use flowstone_math::pool;
pub(crate) use flowstone_runtime::lowering::VectorOp;
pub(crate) use flowstone_runtime::prelude::*;
use flowstone_runtime::shape::ShapeRule;

pub(crate) use crate::cast::{cast, narrow, widen, widened};
pub(crate) use crate::number::{Number, Real, wide_type, with_wide};
pub(crate) use crate::shapes;

/// Floats and complex numbers.
pub(crate) const INEXACT: DTypes = DTypes::FLOAT.union(DTypes::COMPLEX);

/// A kernel, or why a node can't have one.
pub(crate) type Built = Result<Box<dyn Kernel>>;

/// Registers a pure op whose attribute `T` must be among `types`.
pub(crate) fn pure(
    registry: &mut Registry,
    name: &str,
    types: DTypes,
    shape: ShapeRule,
    build: fn(&Operation) -> Built,
) {
    constrained(registry, name, [("T", types)], shape, build);
}

/// Registers a pure op with any constraints on its type attributes.
pub(crate) fn constrained<const N: usize>(
    registry: &mut Registry,
    name: &str,
    constraints: [(&'static str, DTypes); N],
    shape: ShapeRule,
    build: fn(&Operation) -> Built,
) {
    registry
        .op(name)
        .effects(Effects::Pure)
        .shape(shape)
        .kernel(Cpu, constraints, move |node| build(node));
}

/// Tells the compiler which operation on single elements each op is, for `types` and bool.
pub(crate) fn lower_elements(registry: &mut Registry, types: DTypes, ops: &[(&str, ElementOp)]) {
    for &(name, op) in ops {
        registry.op(name).lowering(Lowering::Element(op), types | DType::Bool);
    }
}

/// Tells the compiler which vector operation each op is on f32.
pub(crate) fn lower_vectors(registry: &mut Registry, ops: &[(&str, VectorOp)]) {
    for &(name, op) in ops {
        let types = if matches!(op, VectorOp::Reduce(_)) {
            DTypes::INDEX | DType::F32
        } else {
            DType::F32.into()
        };
        registry.op(name).lowering(Lowering::Vector(op), types);
    }
}

/// The kernel of an op with one output.
pub(crate) fn kernel(
    compute: impl Fn(&mut Context<'_>) -> Result<Tensor> + Send + Sync + 'static,
) -> Built {
    Ok(Box::new(move |ctx: &mut Context<'_>| {
        compute(ctx).and_then(|output| ctx.set_output(0, output))
    }))
}

/// The kernel of an op with several outputs.
pub(crate) fn kernel_of_many<const N: usize>(
    compute: impl Fn(&mut Context<'_>) -> Result<[Tensor; N]> + Send + Sync + 'static,
) -> Built {
    Ok(Box::new(move |ctx: &mut Context<'_>| {
        compute(ctx).and_then(|outputs| ctx.set_outputs(outputs))
    }))
}

/// Fails unless two inputs have one shape.
#[inline]
pub(crate) fn same_shape(ctx: &Context<'_>, first: usize, second: usize) -> Result<()> {
    let (a, b) = (ctx.input(first).shape(), ctx.input(second).shape());
    ensure!(
        a == b,
        "'{}' and '{}' must have the same shape, but have {a} vs. {b}",
        ctx.input_name(first),
        ctx.input_name(second)
    );
    Ok(())
}

/// An input that is a scalar of any integer type.
pub(crate) fn integer_input(ctx: &Context<'_>, index: usize) -> Result<i64> {
    ctx.input_of_rank(index, 0)?.to_i64()
}

/// An input that is a count.
pub(crate) fn size_input(ctx: &Context<'_>, index: usize) -> Result<usize> {
    let size = integer_input(ctx, index)?;
    ensure!(size >= 0, "{} must be non-negative, but is {size}", ctx.input_name(index));
    Ok(size as usize)
}
