//! Freezing: a model's graph with its variables as constants.

mod copy;

use std::collections::BTreeSet;

use copy::{Copier, Places};
use flowstone_graph::{GraphDef, NodeDef};
use flowstone_runtime::Variable;
use flowstone_tensor::{ResourceHandle, bail};

use crate::{DType, Graph, Model, NodeId, Output, PartialShape, Result, Tensor};

/// The node that TensorFlow's programs, and Flowstone's loader, run to fill a graph's tables.
const TABLE_INITIALIZER: &str = "init_all_tables";

impl Model {
    /// What `outputs` need, with the variables' present values as constants and calls inlined.
    ///
    /// Names are as in [`Model::run`]. The tensors in `inputs` become placeholders. An output that
    /// is named by a signature's key gets a node of that name. The tables' entries come along, and
    /// the node `init_all_tables` loads them. It fails if the outputs change a variable.
    pub fn freeze(&self, inputs: &[&str], outputs: &[&str]) -> Result<Graph> {
        let no_keys = crate::Signature::default();
        let signature = self.default_signature().unwrap_or(&no_keys);
        let inputs = inputs.iter().map(|name| self.resolve(&signature.inputs, name));
        let outputs =
            outputs.iter().map(|&name| Ok((name, self.resolve(&signature.outputs, name)?)));
        self.freeze_tensors(
            &inputs.collect::<Result<Vec<_>>>()?,
            &outputs.collect::<Result<Vec<_>>>()?,
        )
    }

    /// [`Model::freeze`], with the names resolved. Each output comes with the name to give it.
    #[doc(hidden)]
    pub fn freeze_tensors(&self, inputs: &[Output], outputs: &[(&str, Output)]) -> Result<Graph> {
        let source = self.session().graph().read().clone();
        let roots: Vec<_> = outputs
            .iter()
            .map(|output| output.1)
            .filter(|o| !inputs.contains(o))
            .map(|o| o.node)
            .collect();
        let needed = source.needed_by(roots.iter().copied(), |tensor| inputs.contains(&tensor));
        let (mut frozen, mut places) =
            (Graph::with_library(source.library().clone()), Places::default());
        for &input in inputs {
            let (node, dtype) = (&source[input.node], source.dtype(input)?);
            let is_whole = input.index == 0 && !needed[input.node.index()];
            let name = if is_whole {
                node.name.to_string()
            } else {
                format!("{}_{}", node.name, input.index)
            };
            let shape = node.attr("shape").ok().filter(|_| node.op().starts_with("Placeholder"));
            let name = frozen.unique_name(&name);
            places.insert(
                input,
                frozen.placeholder(&name, dtype, shape.unwrap_or(PartialShape::UNKNOWN))?,
            );
        }
        for id in Model::variable_nodes(&source).filter(|id| needed[id.index()]) {
            let value = self.value_of(&source[id].name).map_err(|error| self.explain(error))?;
            let constant = frozen.op("Const").name(&*source[id].name).attr("dtype", value.dtype());
            places.insert(id.into(), constant.attr("value", value).output()?);
        }
        let places =
            Copier::new(&source, places, String::new(), vec![], 0).copy(&mut frozen, &roots)?;
        let mut kept = Vec::new();
        for &(name, tensor) in outputs {
            let (copy, is_tensor_name) = (places[&tensor], source.output_named(name) == Ok(tensor));
            let name = frozen.unique_name(name);
            kept.push(if is_tensor_name {
                copy.node
            } else {
                frozen.op("Identity").name(name).input(copy).finish()?
            });
        }
        let loads = self.load_tables(&mut frozen, &kept)?;
        if !loads.is_empty() {
            kept.push(frozen.op("NoOp").name(TABLE_INITIALIZER).after(loads).finish()?);
        }
        let mut graph = self.session().registry().graph();
        graph.import(pruned(&frozen, kept), &Default::default())?;
        Ok(graph)
    }

    fn value_of(&self, variable: &str) -> Result<Tensor> {
        let value = self.session().run([], &[variable], &[])?.remove(0);
        if value.dtype() != DType::Resource {
            return Ok(value);
        }
        match value.item::<ResourceHandle>()?.get::<Variable>() {
            Ok(variable) => variable.read(),
            Err(_) => bail!(FailedPrecondition, "Attempting to use uninitialized value {variable}"),
        }
    }

    /// Adds a node that fills each table which `roots` need.
    fn load_tables(&self, frozen: &mut Graph, roots: &[NodeId]) -> Result<Vec<NodeId>> {
        let (def, mut seen, mut loads) =
            (pruned(frozen, roots.to_vec()), BTreeSet::new(), Vec::new());
        let is_table = |node: &&NodeDef| {
            ["HashTable", "MutableHashTable"].iter().any(|op| node.op.starts_with(op))
        };
        for node in
            def.nodes.iter().chain(def.functions.iter().flat_map(|f| &f.nodes)).filter(is_table)
        {
            let shared: &str = node.attrs.get("shared_name")?;
            let twin = |graph: &mut Graph| graph.op(&node.op).attrs(&node.attrs).finish();
            // A table that a function makes is found by its shared name, and any other by its node.
            let pair = match shared {
                "" => self.session().graph().read().find(&node.name).zip(frozen.find(&node.name)),
                _ if seen.insert(shared) => {
                    Some((twin(&mut self.session().graph().write())?, twin(frozen)?))
                }
                _ => None,
            };
            loads.extend(
                pair.map(|(table, copy)| self.load_table(frozen, table, copy.into()))
                    .transpose()?,
            );
        }
        Ok(loads)
    }

    /// Adds a node that fills `copy` with the entries that `table` has now.
    fn load_table(&self, frozen: &mut Graph, table: NodeId, copy: Output) -> Result<NodeId> {
        let version = if frozen.dtype(copy)? == DType::Resource { "V2" } else { "" };
        let export = {
            let mut graph = self.session().graph().write();
            let (keys, values): (DType, DType) =
                (graph[table].attr("key_dtype")?, graph[table].attr("value_dtype")?);
            let export = graph.op(&format!("LookupTableExport{version}")).input(table);
            export.attr("Tkeys", keys).attr("Tvalues", values).finish()?
        };
        let plan = self.session().prepare(&[], &[export.output(0), export.output(1)], &[])?;
        let entries = self
            .session()
            .run_plan(&plan, vec![], &Default::default())
            .map_err(|e| self.explain(e))?;
        let entries = entries
            .into_iter()
            .map(|tensor| frozen.constant(tensor))
            .collect::<Result<Vec<_>>>()?;
        frozen.op(&format!("LookupTableImport{version}")).input(copy).inputs(entries).finish()
    }
}

/// The nodes and functions that `roots` need.
fn pruned(graph: &Graph, roots: Vec<NodeId>) -> GraphDef {
    let needed = graph.needed_by(roots, |_| false);
    let nodes: Vec<_> = graph
        .nodes()
        .filter(|(id, _)| needed[id.index()])
        .map(|(id, _)| graph.node_def(id))
        .collect();
    let (mut names, mut unread) = (BTreeSet::new(), Vec::<&NodeDef>::from_iter(&nodes));
    let mut functions = Vec::new();
    while let Some(node) = unread.pop() {
        for name in node.attrs.functions().map(|function| &function.name).chain([&node.op]) {
            if let Some(function) =
                graph.library().function(name).ok().filter(|_| names.insert(name))
            {
                unread.extend(&function.nodes);
                functions.push((**function).clone());
            }
        }
    }
    GraphDef { functions, nodes, ..GraphDef::default() }
}
