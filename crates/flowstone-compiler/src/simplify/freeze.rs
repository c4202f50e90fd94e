//! Variables that a flow only reads become constants, so that weights get folded and packed. The
//! plan keeps each one's version, and is made again when that changes.

use std::sync::Arc;

use flowstone_runtime::flow::{Flow, FlowNode, Role, plain_operation};
use flowstone_runtime::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

/// Says whether it changed anything.
pub(super) fn run(flow: &mut Flow) -> Result<bool> {
    if flow.frozen.is_none() || flow.ids().any(|id| may_write_unseen(flow, id)) {
        return Ok(false);
    }
    let mut origins = FxHashMap::<NodeId, Arc<Variable>>::default();
    let (mut written, mut reads) = (FxHashSet::default(), Vec::new());
    for id in flow.ids() {
        if is_variable(&flow[id]) {
            origins.extend(variable_of(flow, id).map(|variable| (id, variable)));
        }
        let node = &flow[id];
        for (position, input) in node.inputs.iter().enumerate() {
            let Some(variable) = origins.get(&input.node).cloned() else { continue };
            let Some(edge) = node.input_types().get(position) else { continue };
            let as_value = !edge.is_ref && edge.dtype != DType::Resource;
            let passes = match node.role {
                Role::Kernel => node.op() == "Identity" || node.op() == "RefIdentity",
                ref role => {
                    matches!(role, Role::Identity | Role::Switch | Role::Enter { .. } | Role::Exit)
                }
            };
            let leaks = || {
                node.output_types().iter().any(|edge| edge.is_ref || edge.dtype == DType::Resource)
            };
            if as_value
                || (node.op() == "ReadVariableOp" && flow.dtype(id.into()) == variable.dtype())
            {
                reads.push((id, as_value.then_some(position), variable));
            } else if passes && position == 0 {
                origins.insert(id, variable);
            } else if flow.effects(id) != Effects::Reads || leaks() {
                written.insert(Arc::as_ptr(&variable));
            }
        }
    }

    let mut changed = false;
    for (reader, position, variable) in reads {
        let version = variable.version();
        // Scalars are counters, rates and flags: they change, and folding them gains nothing.
        let is_weight = |value: &Tensor| value.dtype().is_float() && value.rank() > 0;
        let value = variable.read().ok().filter(is_weight);
        let Some(value) = value.filter(|_| !written.contains(&Arc::as_ptr(&variable))) else {
            continue;
        };
        let (name, handle) =
            (flow[reader].name.clone(), flow[reader].inputs[position.unwrap_or(0)]);
        let mut constant = FlowNode::constant(name.clone(), value);
        constant.controls.push(match flow[handle.node].role {
            Role::Switch => {
                let operation =
                    plain_operation("Identity", &[flow.dtype(handle)], &[flow.dtype(handle)]);
                flow.push(FlowNode::new(name, operation, Role::Identity, vec![handle]))
            }
            _ => handle.node,
        });
        match position {
            Some(position) => flow[reader].inputs[position] = flow.push(constant).into(),
            None => {
                constant.controls.append(&mut flow[reader].controls);
                flow[reader] = constant;
            }
        }
        flow.frozen.get_or_insert_default().push((variable, version));
        changed = true;
    }
    if changed {
        flow.tidy()?;
    }
    Ok(changed)
}

/// A run that waits lets others write in the meantime; functions and fed handles reach anything.
fn may_write_unseen(flow: &Flow, id: NodeId) -> bool {
    let fed_handle =
        matches!(flow[id].role, Role::Feed(_)) && flow.dtype(id.into()) == DType::Resource;
    fed_handle
        || flow.effects(id) == Effects::Blocks
        || flow[id].attrs().functions().next().is_some()
}

pub(super) fn is_variable(node: &FlowNode) -> bool {
    matches!(node.role, Role::Kernel)
        && matches!(node.op(), "VarHandleOp" | "VariableV2" | "Variable")
}

fn variable_of(flow: &Flow, id: NodeId) -> Option<Arc<Variable>> {
    flow.evaluate(id, Vec::new()).ok()?.first()?.item::<ResourceHandle>().ok()?.get().ok()
}
