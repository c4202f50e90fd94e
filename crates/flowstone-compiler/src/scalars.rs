//! Which nodes of loops probably work on scalars, and so are better left to native code than fused.

use flowstone_runtime::OptLevel;
use flowstone_runtime::flow::{Flow, FrameId, Frames, Role};
use flowstone_runtime::prelude::*;

/// A wrong guess costs only speed: feeds are taken to have their declared shapes.
pub(crate) fn left_to_native_code(flow: &Flow) -> Result<Vec<bool>> {
    let mut scalar = vec![false; flow.nodes.len()];
    if !cfg!(feature = "jit") || flow.level() < OptLevel::Jit {
        return Ok(scalar);
    }
    for id in flow.ids() {
        let node = &flow[id];
        let mut forward = node.inputs.iter().filter(|input| input.node < id);
        scalar[id.index()] = match &node.role {
            Role::Constant(value) => value.rank() == 0,
            Role::Feed(index) => flow.declared_shapes[*index].rank() == Some(0),
            Role::Switch => scalar[node.inputs[0].node.index()],
            Role::Kernel if flow.registry().lowering(node).is_none() => false,
            Role::Built(_) | Role::Call(_) => false,
            _ => forward.all(|input| scalar[input.node.index()]),
        };
    }
    let frames = Frames::new(flow)?;
    Ok(flow.ids().map(|id| scalar[id.index()] && frames.of(id) != FrameId::ROOT).collect())
}
