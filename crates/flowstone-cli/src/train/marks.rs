//! What a training graph says about itself: its train op, loss and step number.

use flowstone::{Graph, Model, NodeId, Output, Result};
use flowstone_tensor::bail;

/// The most candidates that an error lists.
const MAX_LISTED: usize = 12;

/// The one node in the `train_op` collection, or else the one last node after the optimisers.
pub(super) fn train_op(model: &Model, graph: &Graph) -> Result<NodeId> {
    let listed = model.meta_graph().nodes("train_op").iter().map(|name| graph.node_named(name));
    let mut candidates = listed.collect::<Result<Vec<_>>>()?;
    if candidates.is_empty() {
        candidates = last_after_optimizers(graph);
    }
    candidates.dedup();
    let names =
        candidates.iter().take(MAX_LISTED).map(|&id| format!("\n--target {}", graph[id].name));
    match candidates[..] {
        [only] => Ok(only),
        [] => bail!(
            FailedPrecondition,
            "{} has no optimiser, so it was probably exported for inference; train the .meta file \
             of a training checkpoint, or name a node with --target",
            model.files().file().display()
        ),
        _ => bail!(
            InvalidArgument,
            "the graph has several train ops; choose one or more:{}",
            String::from_iter(names)
        ),
    }
}

fn last_after_optimizers(graph: &Graph) -> Vec<NodeId> {
    let mut readers = vec![Vec::new(); graph.len()];
    for (id, node) in graph.nodes() {
        node.sources().for_each(|source| readers[source.index()].push(id));
    }
    let is_optimizer = |op: &str| {
        op.trim_start_matches("Resource").trim_start_matches("Sparse").starts_with("Apply")
    };
    let mut stack: Vec<_> =
        graph.nodes().filter(|(_, node)| is_optimizer(node.op())).map(|(id, _)| id).collect();
    let mut is_after = vec![false; graph.len()];
    while let Some(id) = stack.pop() {
        if !std::mem::replace(&mut is_after[id.index()], true) {
            stack.extend(&readers[id.index()]);
        }
    }
    graph
        .nodes()
        .map(|(id, _)| id)
        .filter(|id| is_after[id.index()] && readers[id.index()].is_empty())
        .collect()
}

/// The only entry of the `losses` collection, a node named as a loss, or what the gradients start at.
/// `is_free` tells whether a step can fetch a node without needing more than it does.
pub(super) fn loss(
    model: &Model,
    graph: &Graph,
    needed: &[bool],
    is_free: &dyn Fn(NodeId) -> bool,
) -> Option<Output> {
    let listed = model.meta_graph().nodes("losses");
    let listed = listed.iter().filter(|_| listed.len() == 1).map(String::as_str);
    let usable = |name: &str| {
        let loss = graph.output_named(name).ok()?;
        (graph.dtype(loss).ok()?.is_float() && is_free(loss.node)).then_some(loss)
    };
    // TensorFlow names the gradient of `x` as `gradients/x_grad/..`, and builds the loss's first.
    let differentiated =
        graph.nodes().filter(|(id, _)| needed[id.index()]).filter_map(|(_, node)| {
            let (_, rest) = node
                .name
                .rsplit_once("gradients/")
                .or_else(|| node.name.split_once("gradients_1/"))?;
            Some(rest.split_once("_grad/")?.0)
        });
    listed.chain(["total_loss", "loss", "cost"]).chain(differentiated.take(1)).find_map(usable)
}

/// The number in a checkpoint's name, as in `model.ckpt-1200`.
pub(super) fn step_in_name(prefix: &std::path::Path) -> Option<u64> {
    prefix.to_str()?.rsplit_once('-')?.1.parse().ok()
}

/// The value of `global_step`, or else the number of the model's own checkpoint, or else zero.
pub(super) fn first_step(model: &Model) -> Result<u64> {
    let Some(variable) = model.session().graph().read().find("global_step") else {
        return Ok(model.checkpoint().and_then(step_in_name).unwrap_or(0));
    };
    let mut graph = model.session().graph().write();
    let value = match graph[variable].op() {
        "VarHandleOp" => {
            let dtype: flowstone::DType = graph[variable].attr("dtype")?;
            graph.op("ReadVariableOp").input(variable).attr("dtype", dtype).output()?
        }
        "Variable" | "VariableV2" => variable.into(),
        _ => return Ok(0),
    };
    let name = graph.output_name(value);
    drop(graph);
    let values = model.session().run([], &[&name], &[])?[0].to_f64s()?;
    Ok(values.first().map_or(0, |&step| step as u64))
}
