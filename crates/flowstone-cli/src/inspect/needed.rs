//! The parts of a model that its outputs need.

use std::collections::HashSet;

use flowstone::{Attrs, Graph, Output};

use super::report::{Ends, Value};

pub(super) struct Needed<'a> {
    /// By node id.
    pub(super) nodes: Vec<bool>,
    pub(super) functions: HashSet<&'a str>,
}

impl<'a> Needed<'a> {
    pub(super) fn by(graph: &'a Graph, ends: &[&Ends]) -> Needed<'a> {
        let tensor = |value: &Value| graph.output_named(value.tensor.as_ref()?).ok();
        let fed: HashSet<Output> =
            ends.iter().flat_map(|ends| &ends.inputs).filter_map(tensor).collect();
        let roots = ends.iter().flat_map(|ends| &ends.outputs).filter_map(tensor);
        let nodes =
            graph.needed_by(roots.map(|output| output.node), |output| fed.contains(&output));
        let needed = graph.nodes().filter(|(id, _)| nodes[id.index()]);
        let mut stack: Vec<_> =
            needed.flat_map(|(_, node)| callees(node.op(), node.attrs())).collect();
        let (library, mut functions) = (graph.library(), HashSet::new());
        while let Some(name) = stack.pop() {
            if library.has_function(name) && functions.insert(name) {
                let body = library.function(name).into_iter().flat_map(|function| &function.nodes);
                stack.extend(body.flat_map(|node| callees(&node.op, &node.attrs)));
            }
        }
        Needed { nodes, functions }
    }
}

/// The names that may be functions which a node calls.
pub(super) fn callees<'a>(op: &'a str, attrs: &'a Attrs) -> impl Iterator<Item = &'a str> {
    attrs.functions().map(|function| function.name.as_str()).chain([op])
}
