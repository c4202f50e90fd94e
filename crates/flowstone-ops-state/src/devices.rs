//! The ops whose kernels serve every device. Containers live on the host, and hold tensors that
//! may be anywhere.

use flowstone_runtime::Device;
use flowstone_runtime::prelude::*;

use crate::naming::{self, Unnamed};
use crate::stack;

pub(crate) fn register(registry: &mut Registry) {
    stacks(registry);
    // An input pipeline's elements would otherwise fill the device, only to be batched on the host.
    registry
        .op("QueueEnqueueV2")
        .on_any_device([])
        .host_memory(&["handle"])
        .any_memory(&["components"]);
    for op in ["QueueDequeueV2", "QueueCloseV2"] {
        registry.op(op).on_any_device([]).host_memory(&["handle"]);
    }
    registry.op("QueueSizeV2").on_any_device([]).host_memory(&["handle", "size"]);
    registry.op("QueueIsClosedV2").on_any_device([]).host_memory(&["handle", "is_closed"]);

    let float = |attr| [(attr, DTypes::from(DType::F32))];
    for op in ["PushBack", "PopBack", "SetItem", "GetItem", "FromTensor", "Stack", "Gather"]
        .into_iter()
        .chain(["Scatter", "ScatterV2", "ScatterIntoExistingList", "Split", "Concat", "ConcatV2"])
    {
        registry
            .op(&format!("TensorList{op}"))
            .on_any_device(float("element_dtype"))
            .host_memory(&["element_shape", "lengths", "leading_dims"]);
    }
    for version in ["V2", "V3"] {
        let typed = ["Write", "Scatter", "Split"].map(|op| (op, "T"));
        for (op, attr) in
            typed.into_iter().chain(["Read", "Gather", "Concat"].map(|op| (op, "dtype")))
        {
            let spec = registry.op(&format!("TensorArray{op}{version}"));
            spec.on_any_device(float(attr)).host_memory(&["flow_in", "flow_out", "lengths"]);
        }
    }
    // These only make handles and flows, but the ops above are colocated with them.
    for op in
        ["TensorArrayV3", "TensorArrayGradV3", "TensorArrayGradWithShape", "TensorArraySizeV3"]
    {
        registry.op(op).on_any_device([]).host_memory(&["flow", "flow_in", "flow_out"]);
    }
    registry.op("OptionalFromValue").on_any_device([]).any_memory(&["components"]);
    registry.op("OptionalGetValue").on_any_device([]);

    for op in ["Variable", "VariableV2", "ReadVariableOp"] {
        registry.op(op).kernel(Device::Default, float("dtype"), variable_on_device);
    }
    // Restoring a variable doesn't upload it, since only the host may ever read it.
    registry.op("Assign").on_any_device(float("T")).any_memory(&["value"]);
    registry.op("AssignVariableOp").on_any_device(float("dtype")).any_memory(&["value"]);
    for op in ["AssignAdd", "AssignSub"] {
        registry.op(op).on_any_device(float("T"));
        registry.op(&format!("{op}VariableOp")).on_any_device(float("dtype"));
    }
    registry.op("IsVariableInitialized").on_any_device([]).host_memory(&["is_initialized"]);
}

fn stacks(registry: &mut Registry) {
    let on_host = DTypes::of(&[DType::I32, DType::Bool]);
    for version in ["", "V2"] {
        let op = |name| format!("Stack{name}{version}");
        registry.op(&op("")).on_any_device([]).host_memory(&["max_size", "handle"]);
        registry.op(&op("Close")).on_any_device([]).host_memory(&["handle"]);
        registry
            .op(&op("Push"))
            .kernel(Device::Default, [("T", DTypes::NUMBER)], stack::swapping_push)
            .host_memory(&["handle"])
            .on_any_device([("T", on_host)])
            .host_memory(&["handle", "elem", "output"]);
        registry
            .op(&op("Pop"))
            .on_any_device([("elem_type", DTypes::NUMBER)])
            .host_memory(&["handle"])
            .on_any_device([("elem_type", on_host)])
            .host_memory(&["handle", "elem"]);
    }
}

/// A variable that was restored or assigned on the host moves to the device when it is first read.
fn variable_on_device(node: &Build<'_>) -> Result<impl Kernel + use<>> {
    let on_cpu = node.cpu_kernel()?;
    let own = node
        .input_types()
        .is_empty()
        .then(|| naming::handle(node, Unnamed::AfterNode))
        .transpose()?;
    Ok(move |ctx: &mut Context<'_>| {
        let variable = own.as_ref().map_or_else(|| ctx.variable(0), ResourceHandle::get);
        if let (Ok(variable), Some(gpu)) = (variable, ctx.step().accelerator()) {
            variable.relocate(|value| gpu.upload(value))?;
        }
        on_cpu.compute(ctx)
    })
}
