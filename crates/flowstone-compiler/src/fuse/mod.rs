//! Fuses elementwise chains, broadcasts, splits and row reductions into single passes over memory.
//!
//! Shapes are unknown here. A region's kernel plans for those that arrive, and runs the original
//! kernels when they don't suit. Each operation stays as the graph has it, so results don't change.

mod cluster;
mod fate;
mod kernel;
mod region;

use std::collections::BTreeMap;
use std::sync::Arc;

use flowstone_runtime::Device;
use flowstone_runtime::flow::{Flow, FlowNode, Role};
use flowstone_runtime::lowering::{Obstacle, Recipe};
use flowstone_runtime::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use kernel::{Fused, FusedOnDevice};
use region::{Member, Region, Task, Value};

/// The nodes that were left alone, by reason.
type Leftovers = BTreeMap<Obstacle, Vec<NodeId>>;

/// Replaces each group of fusable nodes with one node.
pub(crate) fn run(flow: &mut Flow) -> Result<()> {
    let mut leftovers = Leftovers::new();
    let recipes = recipes(flow, &crate::scalars::left_to_native_code(flow)?, &mut leftovers);
    let is_fusable: Vec<bool> = recipes.iter().map(Option::is_some).collect();
    let mut groups = Vec::new();
    if is_fusable.contains(&true) {
        for ids in cluster::clusters(flow, &is_fusable, &fate::fates(flow)?) {
            // A node whose kernel can't be built is left for the executor to report.
            let member = |&id: &NodeId| member(flow, id, recipes[id.index()]?);
            match (ids.len() > 1)
                .then(|| ids.iter().map(member).collect::<Option<Vec<_>>>())
                .flatten()
            {
                Some(members) => groups.push((ids, members)),
                None => leftovers
                    .entry("no neighbour can run at the same time")
                    .or_default()
                    .extend(ids),
            }
        }
    }
    let leftovers: Vec<String> =
        leftovers.iter().map(|(reason, ids)| describe_leftovers(flow, reason, ids)).collect();
    let is_changed = !groups.is_empty();
    replace(flow, groups)?;
    flow.notes.extend(leftovers);
    if is_changed { flow.tidy() } else { Ok(()) }
}

/// The value of a constant, even one that has control inputs.
fn known_value(flow: &Flow, value: Output) -> Option<&Tensor> {
    if let Role::Constant(value) = &flow[value.node].role { Some(value) } else { None }
}

fn recipe_of(flow: &Flow, id: NodeId) -> Option<Result<Recipe, Obstacle>> {
    let node = Some(&flow[id]).filter(|node| matches!(node.role, Role::Kernel))?;
    let constant = |index: usize| known_value(flow, node.inputs[index]);
    match Recipe::of(node, flow.registry().lowering(node)?, &constant)? {
        Ok(Recipe::Reduce { .. } | Recipe::Softmax) if node.device == Device::Gpu => {
            Some(Err("on a GPU, reductions have kernels of their own"))
        }
        recipe => Some(recipe),
    }
}

fn recipes(flow: &Flow, is_native: &[bool], leftovers: &mut Leftovers) -> Vec<Option<Recipe>> {
    let mut recipes: Vec<Option<Recipe>> = Vec::with_capacity(flow.nodes.len());
    for id in flow.ids() {
        let is_bool = |value: Output| flow.dtype(value) == DType::Bool;
        let is_fused = |value: &Output| matches!(recipes.get(value.node.index()), Some(Some(_)));
        // Logic is fused only after a comparison, since a mask is four times the size of a bool.
        let is_plain_logic = || {
            let inputs = &flow[id].inputs;
            is_bool(id.into()) && is_bool(inputs[0]) && !inputs.iter().any(is_fused)
        };
        recipes.push(match recipe_of(flow, id) {
            _ if is_native[id.index()] => None,
            Some(Ok(recipe)) if !is_plain_logic() => Some(recipe),
            Some(Err(obstacle)) => {
                leftovers.entry(obstacle).or_default().push(id);
                None
            }
            _ => None,
        });
    }
    recipes
}

fn member(flow: &Flow, id: NodeId, recipe: Recipe) -> Option<Member> {
    let value =
        |id: Output| Value { id, dtype: flow.dtype(id), constant: known_value(flow, id).cloned() };
    let inputs = flow[id].inputs.iter().copied().map(value).collect();
    let outputs = (0..flow[id].output_types().len()).map(|index| value(id.output(index))).collect();
    Some(Member { recipe, task: Task { kernel: flow.detach(id).ok()?, inputs, outputs } })
}

fn replace(flow: &mut Flow, groups: Vec<(Vec<NodeId>, Vec<Member>)>) -> Result<()> {
    let mut homes: Vec<NodeId> = flow.ids().collect();
    for ((ids, _), home) in groups.iter().zip(flow.nodes.len() as u32..) {
        ids.iter().for_each(|id| homes[id.index()] = NodeId(home));
    }
    let mut needed: FxHashSet<Output> = flow.fetches.iter().copied().collect();
    for id in flow.ids() {
        let is_foreign = |input: &&Output| {
            let home = homes[input.node.index()];
            home != input.node && home != homes[id.index()]
        };
        needed.extend(flow[id].inputs.iter().filter(is_foreign));
    }
    let mut moved = FxHashMap::default();
    for (ids, members) in groups {
        let region = Region::new(members, &|value| needed.contains(&value));
        let (home, name) = (homes[ids[0].index()], flow[ids[ids.len() - 1]].name.clone());
        moved.extend(
            region.outputs.iter().zip(0..).map(|(value, index)| (value.id, home.output(index))),
        );
        // Constants move into the kernel, and leave their control inputs with its node.
        let inputs = ids.iter().flat_map(|&id| &flow[id].inputs);
        let constants =
            inputs.filter(|&&input| known_value(flow, input).is_some()).map(|input| input.node);
        let mut controls: Vec<NodeId> =
            constants.chain(ids.iter().copied()).flat_map(|id| flow[id].controls.clone()).collect();
        controls.retain(|control| homes[control.index()] != home);
        controls.sort_unstable();
        controls.dedup();
        let (operation, inputs) =
            (region.operation(), region.inputs.iter().map(|value| value.id).collect());
        let device = flow[ids[0]].device;
        let kernel: Arc<dyn Kernel> = match flow.accelerator().filter(|_| device == Device::Gpu) {
            Some(gpu) => {
                Arc::new(FusedOnDevice::new(&region, gpu.clone()).map_err(|e| e.at_node(&name))?)
            }
            None => Arc::new(Fused::new(region, flow.level())),
        };
        flow.notes.push(describe_group(flow, &name, &ids));
        flow.push(FlowNode::new(name, operation, Role::Built(kernel), inputs));
        (flow[home].controls, flow[home].device) = (controls, device);
    }
    let reads = flow.nodes.iter_mut().flat_map(|node| &mut node.inputs).chain(&mut flow.fetches);
    reads.for_each(|value| *value = moved.get(value).copied().unwrap_or(*value));
    let waits = flow.nodes.iter_mut().flat_map(|node| &mut node.controls).chain(&mut flow.targets);
    waits.for_each(|id| *id = homes[id.index()]);
    Ok(())
}

fn describe_group(flow: &Flow, name: &str, ids: &[NodeId]) -> String {
    const SHOWN: usize = 12;
    let ops: Vec<&str> = ids.iter().take(SHOWN).map(|&id| flow[id].op()).collect();
    let more = if ids.len() > SHOWN { ", ..." } else { "" };
    format!("fused {} ops into {name}: {}{more}", ids.len(), ops.join(", "))
}

fn describe_leftovers(flow: &Flow, reason: &str, ids: &[NodeId]) -> String {
    let first = &flow[ids[0]];
    let others = if ids.len() > 1 { format!(" and {} more", ids.len() - 1) } else { String::new() };
    format!("did not fuse {} {}{others}: {reason}", first.op(), first.name)
}
