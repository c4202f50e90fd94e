//! Checkpoints of any session, and a model's whole state as files.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flowstone::{
    Bytes, Code, DType, Error, FileAccess, Graph, Model, NodeId, Result, RunOptions, Tensor,
};
use flowstone_formats::files::{self, failure, folder_of, with_suffix};
use flowstone_formats::proto::{SavedModelParts, SaverDef};
use flowstone_formats::{Message, MetaGraph, checkpoint};
use flowstone_runtime::Variable;
use flowstone_tensor::bail;

use crate::session::Session;

/// Adds the nodes that save and restore `variables` under their own names, as `tf.train.Saver`
/// does. The scope's name has their number, so that a graph gains a saver only as it gains them.
fn add_saver(graph: &mut Graph, variables: &[NodeId]) -> Result<SaverDef> {
    let name = |leaf: &str| format!("flowstone_saver_{}/{leaf}", variables.len());
    let saver = SaverDef {
        filename_tensor_name: name("prefix:0"),
        save_tensor_name: name("saved:0"),
        restore_op_name: name("restore_all"),
        version: flowstone_formats::proto::saver_def::CheckpointFormatVersion::V2.into(),
        ..SaverDef::default()
    };
    if graph.find(&saver.restore_op_name).is_some() {
        return Ok(saver);
    }
    let constant = |graph: &mut Graph, leaf, value: Tensor| {
        graph
            .op("Const")
            .name(name(leaf))
            .attr("dtype", DType::String)
            .attr("value", value)
            .output()
    };
    let keys = Tensor::strings([variables.len()], variables.iter().map(|&id| &*graph[id].name))?;
    let dtypes: Vec<DType> =
        variables.iter().map(|&id| graph[id].attr("dtype")).collect::<Result<_>>()?;
    let prefix = constant(graph, "prefix", "model".into())?;
    let whole = Tensor::zeros(DType::String, [variables.len()])?;
    let inputs = [prefix, constant(graph, "keys", keys)?, constant(graph, "slices", whole)?];
    let restored = graph
        .op("RestoreV2")
        .name(name("read"))
        .inputs(inputs)
        .attr("dtypes", dtypes.clone())
        .finish()?;
    let (mut values, mut assignments) = (Vec::new(), Vec::new());
    for (i, (&id, dtype)) in variables.iter().zip(dtypes).enumerate() {
        let (value, assign) = if graph[id].op() == "VarHandleOp" {
            let read = graph.op("ReadVariableOp").name(name(&format!("value_{i}")));
            (read.input(id).attr("dtype", dtype).output()?, "AssignVariableOp")
        } else {
            (id.into(), "Assign")
        };
        values.push(value);
        let assign =
            graph.op(assign).name(name(&format!("assign_{i}"))).input(id).input(restored.output(i));
        assignments.push(assign.attr("validate_shape", true).finish()?);
    }
    let written =
        graph.op("SaveV2").name(name("write")).inputs(inputs).input_list(values).finish()?;
    graph.op("Identity").name(name("saved")).input(prefix).after([written]).finish()?;
    graph.op("NoOp").name(&saver.restore_op_name).after(assignments).finish()?;
    Ok(saver)
}

impl Session {
    fn model_with_saver(&self) -> Option<&Model> {
        self.model.as_ref().filter(|model| model.meta_graph().saver.is_some())
    }

    fn meta_graph(&self) -> MetaGraph {
        self.model.as_ref().map(Model::meta_graph).cloned().unwrap_or_default()
    }

    /// Runs a node of a saver that is made for the graph.
    fn run_new_saver(&self, prefix: &Path, node: fn(&SaverDef) -> &str) -> Result<SaverDef> {
        let mut graph = self.session.graph().write();
        let is_variable = |op: &str| matches!(op, "Variable" | "VariableV2" | "VarHandleOp");
        let variables = Vec::from_iter(
            graph.nodes().filter(|(_, node)| is_variable(node.op())).map(|(id, _)| id),
        );
        if variables.is_empty() {
            bail!(FailedPrecondition, "the graph has no variables to save or restore");
        }
        let saver = add_saver(&mut graph, &variables)?;
        drop(graph);
        // These nodes are ours, and touch only the checkpoint.
        let mut options = RunOptions::default();
        options.files = Some(FileAccess::unrestricted());
        let feed =
            (&*saver.filename_tensor_name, Tensor::string(prefix.as_os_str().as_encoded_bytes()));
        self.session.run_with(&options, [feed], &[], &[node(&saver)])?;
        Ok(saver)
    }

    /// Writes the variables, and gives the meta graph that can read them.
    fn save_variables(&self, prefix: &Path) -> Result<MetaGraph> {
        let folder = folder_of(prefix);
        fs::create_dir_all(folder).map_err(failure(folder))?;
        let mut meta = self.meta_graph();
        match self.model_with_saver() {
            Some(model) => model.save(prefix)?,
            None => meta.saver = Some(self.run_new_saver(prefix, |saver| &saver.save_tensor_name)?),
        }
        Ok(meta)
    }

    fn encode(&self, meta: &MetaGraph) -> Result<Vec<u8>> {
        meta.encode(&self.session.graph().read().to_def())
    }
}

/// Writes a checkpoint with its `.meta` file, and lists it in its folder's `checkpoint` file.
pub(crate) fn save(session: &Session, prefix: &Path, max_to_keep: usize) -> Result<()> {
    let (encoded, file) =
        (session.encode(&session.save_variables(prefix)?)?, with_suffix(prefix, ".meta"));
    files::replace(&file, |out| out.write_all(&encoded).map_err(failure(&file)))?;
    checkpoint::record(prefix, max_to_keep)
}

pub(crate) fn restore(session: &Session, path: &Path) -> Result<()> {
    match session.model_with_saver() {
        Some(model) => model.restore(path),
        None => {
            let prefix = flowstone::ModelFiles::find_checkpoint(path)?;
            session.run_new_saver(&prefix, |saver| &saver.restore_op_name).map(drop)
        }
    }
}

/// Fills an empty folder with the graph, the variables as they are now, and the assets. Gives the
/// name by which to load them.
pub(crate) fn export(session: &Session, folder: &Path) -> Result<&'static str> {
    let model = session
        .model
        .as_ref()
        .ok_or_else(|| Error::new(Code::Unimplemented, "only a model can be exported"))?;
    let is_saved_model = model.files().kind() == "SavedModel";
    let (prefix, file) = if is_saved_model {
        ("variables/variables", "saved_model.pb")
    } else {
        ("model", "model.meta")
    };
    let handles = session.session.resources().handles();
    let has_values = handles
        .iter()
        .any(|handle| handle.get::<Variable>().is_ok_and(|variable| variable.is_initialized()));
    let meta =
        match has_values || model.checkpoint().is_some() && session.model_with_saver().is_some() {
            true => session.save_variables(&folder.join(prefix))?,
            false => session.meta_graph(),
        };
    let mut encoded = session.encode(&meta)?;
    if is_saved_model {
        encoded =
            SavedModelParts { saved_model_schema_version: 1, meta_graphs: vec![encoded.into()] }
                .encode_to_vec();
    }
    fs::write(folder.join(file), encoded).map_err(failure(folder))?;
    for (_, path) in model.files().assets(&session.session, &meta)? {
        let source = Path::new(OsStr::from_bytes(path.item::<Bytes>()?));
        // Some models list assets that they never read, and that were never shipped with them.
        if !source.exists() {
            continue;
        }
        let own = source.strip_prefix(folder_of(model.files().file())).ok();
        let plain = |path: &&Path| {
            path.components().all(|part| matches!(part, std::path::Component::Normal(_)))
        };
        let Some(relative) = own.filter(plain) else {
            bail!(InvalidArgument, "the asset {} is outside the model's folder", source.display());
        };
        let (source, copy) = (model.access().check_read(source)?, folder.join(relative));
        fs::create_dir_all(folder_of(&copy))
            .and_then(|()| fs::copy(&source, &copy))
            .map_err(failure(&source))?;
    }
    Ok(file)
}
