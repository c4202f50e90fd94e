//! Every op of a model that cannot run, found at once.

use std::collections::{BTreeMap, HashSet};

use flowstone::{AttrValue, Attrs, Device, Graph, Output, Registry};
use serde::Serialize;

use super::report::{Report, Value};

#[derive(Serialize)]
pub(super) struct Unsupported {
    pub(super) op: String,
    /// Why its first node cannot run.
    pub(super) reason: String,
    /// Whether a signature or the likely outputs need it. Files carry ops that never run.
    pub(super) needed: bool,
    /// In a function, as `FUNCTION/NODE`.
    pub(super) nodes: Vec<String>,
}

pub(super) fn find(graph: &Graph, registry: &Registry, report: &Report) -> Vec<Unsupported> {
    let ends = || report.signatures.values().chain([&report.default]);
    let tensor = |value: &Value| graph.output_named(value.tensor.as_ref()?).ok();
    let fed: HashSet<Output> = ends().flat_map(|ends| &ends.inputs).filter_map(tensor).collect();
    let roots = ends().flat_map(|ends| &ends.outputs).filter_map(tensor).map(|output| output.node);
    let needed = graph.needed_by(roots, |output| fed.contains(&output));

    let library = graph.library();
    let needed_nodes = graph.nodes().filter(|(id, _)| needed[id.index()]);
    let mut stack: Vec<_> =
        needed_nodes.flat_map(|(_, node)| callees(node.op(), node.attrs())).collect();
    let mut called = HashSet::new();
    while let Some(name) = stack.pop() {
        if let Some(function) =
            Some(name).filter(|name| library.has_function(name) && called.insert(*name))
        {
            let nodes = library.function(function).into_iter().flat_map(|function| &function.nodes);
            stack.extend(nodes.flat_map(|node| callees(&node.op, &node.attrs)));
        }
    }

    let mut found = BTreeMap::new();
    let mut add = |op: &str, node: String, error: flowstone::Error, needed: bool| {
        let reason = error.message().lines().next().unwrap_or_default().to_owned();
        let entry = Unsupported { op: op.into(), reason, needed, nodes: vec![] };
        let entry = found.entry(op.to_owned()).or_insert(entry);
        entry.needed |= needed;
        entry.nodes.push(node);
    };
    for (id, node) in graph.nodes().filter(|(_, node)| !library.has_function(node.op())) {
        if let Err(error) = registry.check(&node.operation, Device::Cpu) {
            add(node.op(), node.name.to_string(), error, needed[id.index()]);
        }
    }
    for function in library.functions() {
        let name = &function.signature.name;
        for node in function.nodes.iter().filter(|node| !library.has_function(&node.op)) {
            // Types that the caller chooses cannot be checked here.
            let mut values = node.attrs.iter().flat_map(|(_, value)| value.items());
            let is_generic = values.any(|value| matches!(value, AttrValue::Placeholder(_)));
            match registry.check(&library.operation(&node.op, node.attrs.clone()), Device::Cpu) {
                Err(_) if is_generic && registry.spec(&node.op).is_some() => {}
                Err(error) => {
                    add(&node.op, format!("{name}/{}", node.name), error, called.contains(&**name))
                }
                Ok(()) => {}
            }
        }
    }
    found.into_values().collect()
}

/// The names that may be functions which a node calls.
pub(super) fn callees<'a>(op: &'a str, attrs: &'a Attrs) -> impl Iterator<Item = &'a str> {
    attrs.functions().map(|function| function.name.as_str()).chain([op])
}
