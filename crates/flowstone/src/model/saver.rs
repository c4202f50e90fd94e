//! A saver for graphs that have none, or only one for TensorFlow's first checkpoint format.

use std::path::Path;

use flowstone_formats::proto::saver_def::CheckpointFormatVersion;
use flowstone_formats::proto::{SaveSliceInfoDef, SaverDef, VariableDef};
use flowstone_tensor::ensure;

use super::Model;
use crate::{DType, Graph, NodeId, Output, Result, Tensor};

impl Model {
    /// The graph's variable nodes, of both kinds.
    #[doc(hidden)]
    pub fn variable_nodes(graph: &Graph) -> impl Iterator<Item = NodeId> {
        let is_variable = |op| matches!(op, "Variable" | "VariableV2" | "VarHandleOp");
        graph.nodes().filter(move |(_, node)| is_variable(node.op())).map(|(id, _)| id)
    }

    /// Makes [`Model::save`] write V2 checkpoints, adding a saver if need be. Gives the `.meta` file
    /// that goes with them: the graph as the model's file has it, with that saver.
    #[doc(hidden)]
    pub fn prepare_to_save(&mut self) -> Result<Vec<u8>> {
        let (_, mut def) = self.files.read()?;
        let mut graph = self.session.graph().write();
        let is_v1 = graph.nodes().any(|(_, node)| matches!(node.op(), "Save" | "SaveSlices"));
        let is_v2 = |saver: &SaverDef| saver.version() == CheckpointFormatVersion::V2 || !is_v1;
        if !self.meta.saver.as_ref().is_some_and(is_v2) {
            let first = graph.len();
            let (globals, locals) =
                (self.meta.messages("variables")?, self.meta.messages("local_variables")?);
            self.meta.saver = Some(add_saver(&mut graph, &globals, &locals, self.files.file())?);
            def.nodes.extend(graph.nodes().skip(first).map(|(id, _)| graph.node_def(id)));
        }
        self.meta.encode(&def)
    }
}

/// `3 4 0,2:0,4` is the first two rows of a 3 by 4 tensor.
fn slice_spec(slice: &SaveSliceInfoDef) -> String {
    let sizes = slice.full_shape.iter().map(|size| format!("{size} "));
    let spans =
        slice.var_offset.iter().zip(&slice.var_shape).map(|(start, len)| format!("{start},{len}"));
    sizes.collect::<String>() + &spans.collect::<Vec<_>>().join(":")
}

/// Saves every variable but the local ones, under the names that `tf.train.Saver` would use.
fn add_saver(
    graph: &mut Graph,
    globals: &[VariableDef],
    locals: &[VariableDef],
    file: &Path,
) -> Result<SaverDef> {
    let describes = |def: &VariableDef, id| graph.node_named(&def.variable_name) == Ok(id);
    let is_local = |id: &NodeId| locals.iter().any(|def| describes(def, *id));
    let variables: Vec<_> = Model::variable_nodes(graph).filter(|id| !is_local(id)).collect();
    ensure!(!variables.is_empty(), "{} has no variables", file.display());
    let key = |&id: &NodeId| {
        let slice = globals
            .iter()
            .find(|def| describes(def, id))
            .and_then(|def| def.save_slice_info_def.as_ref());
        slice.map_or((graph[id].name.to_string(), String::new()), |slice| {
            (slice.full_name.clone(), slice_spec(slice))
        })
    };
    let (names, slices): (Vec<_>, Vec<_>) = variables.iter().map(key).unzip();
    let dtypes =
        variables.iter().map(|&id| graph[id].attr("dtype")).collect::<Result<Vec<DType>>>()?;
    let are_handles: Vec<_> = variables.iter().map(|&id| graph[id].op() == "VarHandleOp").collect();

    let is_free = |scope: &String| graph.nodes().all(|(_, node)| !node.name.starts_with(scope));
    let scopes =
        (0..).map(|number| if number == 0 { "save/".into() } else { format!("save_{number}/") });
    let scope = scopes.into_iter().find(is_free).expect("names never run out");
    let mut add =
        |op: &str, name: &str, inputs: &[Output], attrs: crate::Attrs, after: &[NodeId]| {
            let name = graph.unique_name(&format!("{scope}{name}"));
            let node = graph.op(op).name(&name).inputs(inputs.iter().copied()).attrs(&attrs);
            node.after(after.iter().copied()).finish().map(|id| (id, name))
        };
    let none = crate::Attrs::default;
    let mut text = |name, value: Tensor| {
        add("Const", name, &[], none().with("dtype", DType::String).with("value", value), &[])
    };
    let (path, path_name) = text("Const", "model".into())?;
    let names = text("tensor_names", Tensor::strings([names.len()], names)?)?.0;
    let slices = text("shape_and_slices", Tensor::strings([slices.len()], slices)?)?.0;
    let mut inputs = [path, names, slices].map(Output::from).to_vec();
    let (restored, _) =
        add("RestoreV2", "RestoreV2", &inputs, none().with("dtypes", dtypes.clone()), &[])?;
    let mut assignments = Vec::new();
    for (index, (variable, dtype)) in
        variables.into_iter().map(Output::from).zip(dtypes).enumerate()
    {
        let pair = [variable, restored.output(index)];
        let assign = if are_handles[index] { "AssignVariableOp" } else { "Assign" };
        inputs.push(match are_handles[index] {
            true => add("ReadVariableOp", "Read", &[variable], none().with("dtype", dtype), &[])?
                .0
                .into(),
            false => variable,
        });
        assignments.push(add(assign, assign, &pair, none(), &[])?.0);
    }
    let (save, _) = add("SaveV2", "SaveV2", &inputs, none(), &[])?;
    Ok(SaverDef {
        filename_tensor_name: path_name + ":0",
        save_tensor_name: add("Identity", "control_dependency", &[path.into()], none(), &[save])?.1
            + ":0",
        restore_op_name: add("NoOp", "restore_all", &[], none(), &assignments)?.1,
        version: CheckpointFormatVersion::V2.into(),
        ..SaverDef::default()
    })
}
