//! The ops that every registry has: control flow and function calls.

use flowstone_graph::Operation;
use flowstone_tensor::{Bytes, DType, PartialShape, Result, Tensor, ensure};

use super::Role;
use crate::shape::{self, ShapeContext};
use crate::{Context, Effects, Registry};

/// Ops whose work is in functions.
pub(super) const FUNCTIONAL: [&str; 11] = [
    "BatchFunction",
    "RemoteCall",
    "PartitionedCall",
    "StatefulPartitionedCall",
    "If",
    "StatelessIf",
    "Case",
    "StatelessCase",
    "While",
    "StatelessWhile",
    "For",
];

pub(crate) fn register(registry: &mut Registry) {
    let passing = ["LoopCond", "Enter", "RefEnter", "Exit", "RefExit"];
    for op in passing.into_iter().chain(["NextIteration", "RefNextIteration"]) {
        registry.intrinsic(op).shape(shape::same_as_input);
    }
    for op in ["Switch", "RefSwitch", "_SwitchN"] {
        registry.intrinsic(op).shape(switched_shape);
    }
    for op in ["Merge", "RefMerge"] {
        registry.intrinsic(op).shape(merged_shape);
    }
    for op in FUNCTIONAL.into_iter().chain(["NoOp", "ControlTrigger"]) {
        registry.intrinsic(op);
    }
    registry.op("ToBool").effects(Effects::Pure).shape(shape::scalar).compute([], to_bool);
    registry.op("RefSelect").effects(Effects::Reads).compute([], select_reference);
}

/// The role of a node whose op the executor runs itself.
pub(super) fn role(operation: &Operation) -> Result<Option<Role>> {
    Ok(Some(match operation.op() {
        "NoOp" => Role::NoOp,
        "ControlTrigger" => Role::Trigger,
        "LoopCond" => Role::Identity,
        "Switch" | "RefSwitch" | "_SwitchN" => Role::Switch,
        "Merge" | "RefMerge" => Role::Merge,
        "Enter" | "RefEnter" => Role::Enter { invariant: operation.attr("is_constant")? },
        "Exit" | "RefExit" => Role::Exit,
        "NextIteration" | "RefNextIteration" => Role::Next,
        "Const" => {
            let (value, dtype): (Tensor, DType) =
                (operation.attr("value")?, operation.attr("dtype")?);
            let actual = value.dtype();
            ensure!(actual == dtype, "Type mismatch between value ({actual}) and dtype ({dtype})");
            Role::Constant(value)
        }
        _ => return Ok(None),
    }))
}

fn switched_shape(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    Ok(vec![node.input(0).clone(); node.output_types().len()])
}

fn merged_shape(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    let common = node.inputs.iter().fold(node.input(0).clone(), |all, fact| all.relax(&fact.shape));
    Ok(vec![common, [].into()])
}

/// A scalar is true unless it is zero or an empty string; anything else, unless it is empty.
fn to_bool(ctx: &mut Context<'_>) -> Result<()> {
    let input = ctx.input(0);
    let truth = match input.dtype() {
        _ if input.rank() > 0 => !input.is_empty(),
        DType::String => !input.item::<Bytes>()?.is_empty(),
        dtype if dtype.is_float() => input.to_f64s()?[0] != 0.0,
        _ => input.bytes()?.iter().any(|&byte| byte != 0),
    };
    ctx.set_output(0, truth.into())
}

fn select_reference(ctx: &mut Context<'_>) -> Result<()> {
    let (index, count) = (ctx.scalar_input::<i32>(0)?, ctx.num_inputs() - 1);
    let in_range = usize::try_from(index).is_ok_and(|index| index < count);
    ensure!(in_range, "Index must be in the range [0, {count}) but got {index}");
    ctx.forward_ref(index as usize + 1, 0);
    Ok(())
}
