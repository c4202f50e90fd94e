//! Reading a model's graph, and giving a session its variables and assets.

use std::collections::BTreeSet;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use flowstone_formats::files::{self, folder_of, with_suffix};
use flowstone_formats::identify::Message;
use flowstone_formats::proto::{SaverDef, VariableDef};
use flowstone_formats::{MetaGraph, checkpoint, read_graph_def, saved_model_meta_graphs, text};
use flowstone_graph::GraphDef;
use flowstone_runtime::{RunOptions, Session};
use flowstone_tensor::{Bytes, Code, Error, Result, Tensor, bail, ensure, error};

use super::locate::{Location, locate};

const INIT_SIGNATURE: &str = "__saved_model_init_op";
/// Where each generation of exporter names the op that runs after a restore, the newest first.
const INIT_COLLECTIONS: [&str; 3] = ["saved_model_main_op", "legacy_init_op", "serving_init_op"];

/// The files of a model, for fronts that keep the graph and the session themselves.
#[doc(hidden)]
#[derive(Debug)]
pub struct ModelFiles {
    location: Location,
    tags: BTreeSet<String>,
}

impl ModelFiles {
    /// Finds the model that `path` names. No tags mean the only meta graph, or else `serve`.
    pub fn find(path: impl AsRef<Path>, tags: &[impl AsRef<str>]) -> Result<ModelFiles> {
        let tags = tags.iter().map(|tag| tag.as_ref().to_owned()).collect();
        Ok(ModelFiles { location: locate(path.as_ref())?, tags })
    }

    /// Takes the variables from another checkpoint: a prefix, one of its files, or its folder.
    pub(super) fn set_checkpoint(&mut self, path: &Path) -> Result<()> {
        self.location.checkpoint = Some(find_checkpoint(path)?);
        Ok(())
    }

    /// The prefix of the checkpoint that a prefix, one of its files, or its folder names.
    pub fn find_checkpoint(path: &Path) -> Result<PathBuf> {
        find_checkpoint(path)
    }

    /// The file that holds the graph.
    pub fn file(&self) -> &Path {
        &self.location.file
    }

    /// `GraphDef`, `MetaGraphDef` or `SavedModel`.
    pub fn kind(&self) -> &'static str {
        self.location.contents.message.name()
    }

    /// The prefix of the checkpoint that holds the variables.
    pub fn checkpoint(&self) -> Option<&Path> {
        self.location.checkpoint.as_deref()
    }

    /// What to tell someone whose variables have no value.
    pub(super) fn lack_of_checkpoint(&self) -> String {
        let advice = match self.location.contents.message {
            Message::SavedModel => "variables/variables.index is missing; copy the whole folder",
            _ => "put one beside it, or name one with --checkpoint",
        };
        format!("No checkpoint was found for {}: {advice}.", self.file().display())
    }

    /// The folders that belong to the model, which its graph may read.
    pub(super) fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let is_elsewhere = self.location.contents.message != Message::SavedModel
            || self.checkpoint() != Some(&folder_of(self.file()).join("variables/variables"));
        let checkpoint = self.checkpoint().filter(|_| is_elsewhere).map(folder_of_checkpoint);
        checkpoint.into_iter().chain([folder_of(self.file()).to_owned()])
    }

    /// Reads the graph, and what the file says about it.
    pub fn read(&self) -> Result<(MetaGraph, GraphDef)> {
        let contents = self.location.contents;
        let read = || match contents.message {
            Message::GraphDef if contents.is_text => {
                Ok((MetaGraph::default(), read_graph_def(&mut &self.binary()?[..])?))
            }
            Message::GraphDef => {
                let mut source = BufReader::with_capacity(64 << 10, files::open(self.file())?.0);
                Ok((MetaGraph::default(), read_graph_def(&mut source)?))
            }
            _ => MetaGraph::decode(self.meta_graph_bytes()?),
        };
        let (mut meta, graph) = read().map_err(|error| self.blame(error))?;
        ensure!(!graph.nodes.is_empty(), "{} has no nodes", self.file().display());
        meta.saver = meta.saver.or_else(|| default_saver(&graph));
        Ok((meta, graph))
    }

    /// Names the graph's file in an error about its contents.
    pub(super) fn blame(&self, error: Error) -> Error {
        let is_cut = error.code() == Code::DataLoss || error.message().contains("truncated");
        let error = error.context(self.file().display());
        if is_cut { error.note("Copy or download the file again.") } else { error }
    }

    /// The binary `MetaGraphDef` that the tags pick, from a SavedModel or a `.meta` file.
    pub fn meta_graph_bytes(&self) -> Result<Bytes> {
        match self.location.contents.message {
            Message::MetaGraphDef => self.binary(),
            Message::SavedModel => self.pick(saved_model_meta_graphs(self.binary()?)?),
            _ => bail!(NotFound, "{} is a bare graph, not a SavedModel", self.file().display()),
        }
    }

    fn binary(&self) -> Result<Bytes> {
        let bytes = files::read(self.file())?;
        let message = self.location.contents.message.name();
        if self.location.contents.is_text { text::to_binary(message, &bytes) } else { Ok(bytes) }
    }

    fn pick(&self, mut graphs: Vec<Bytes>) -> Result<Bytes> {
        if self.tags.is_empty() && graphs.len() == 1 {
            return Ok(graphs.remove(0));
        }
        let serve = BTreeSet::from(["serve".to_owned()]);
        let wanted = if self.tags.is_empty() { &serve } else { &self.tags };
        let mut others = Vec::new();
        for graph in graphs {
            let tags = MetaGraph::tags_of(graph.clone())?;
            if tags.iter().cloned().collect::<BTreeSet<_>>() == *wanted {
                return Ok(graph);
            }
            others.push(format!("'{}'", tags.join(",")));
        }
        if others.is_empty() {
            bail!(DataLoss, "the SavedModel has no graph, so it is probably truncated");
        }
        let (wanted, others) =
            (Vec::from_iter(wanted.iter().cloned()).join(","), others.join(" and "));
        bail!(
            NotFound,
            "Could not find meta graph def matching supplied tags '{wanted}'; there is {others}"
        )
    }

    /// Restores the variables and runs the init op, as TensorFlow's loader does.
    pub fn initialize(
        &self,
        session: &Session,
        meta: &MetaGraph,
        options: &RunOptions,
    ) -> Result<()> {
        if let Some(prefix) = self.checkpoint().filter(|_| meta.saver.is_some()) {
            self.restore(session, meta, prefix, options)?;
        }
        let signature = meta.signatures.get(INIT_SIGNATURE);
        let named = signature.and_then(|signature| signature.outputs.get(INIT_SIGNATURE)?.name());
        let listed =
            || Some(INIT_COLLECTIONS.iter().find_map(|key| meta.nodes(key).first())?.as_str());
        match named.or_else(listed) {
            Some(init) => self.run(session, meta, None, &[init], options),
            None => Ok(()),
        }
    }

    pub(super) fn restore(
        &self,
        session: &Session,
        meta: &MetaGraph,
        prefix: &Path,
        options: &RunOptions,
    ) -> Result<()> {
        let saver = saver(meta)?;
        let feed = (saver.filename_tensor_name.as_str(), path_tensor(prefix));
        self.run(session, meta, Some(feed), &[&saver.restore_op_name], options)
    }

    /// Outside a SavedModel, the script that owned the graph set up its tables and local variables.
    /// Some need files or feeds that only that script had, so this returns what failed.
    pub(super) fn initialize_locals(
        &self,
        session: &Session,
        meta: &MetaGraph,
        options: &RunOptions,
    ) -> Vec<Error> {
        let locals = meta.messages::<VariableDef>("local_variables").unwrap_or_default();
        let mut targets: Vec<&str> = locals.iter().map(|local| &*local.initializer_name).collect();
        targets.extend(meta.nodes("table_initializer").iter().map(String::as_str));
        if targets.is_empty() && session.graph().read().find("init_all_tables").is_some() {
            targets.push("init_all_tables");
        }
        let run = |targets: &[&str]| self.run(session, meta, None, targets, options).err();
        if self.location.contents.message == Message::SavedModel
            || targets.is_empty()
            || run(&targets).is_none()
        {
            return vec![];
        }
        targets.chunks(1).filter_map(run).collect()
    }

    /// Runs nodes with the paths of the assets fed.
    fn run(
        &self,
        session: &Session,
        meta: &MetaGraph,
        feed: Option<(&str, Tensor)>,
        targets: &[&str],
        options: &RunOptions,
    ) -> Result<()> {
        let assets = self.assets(session, meta)?;
        let feeds = assets.iter().map(|(name, path)| (name.as_str(), path.clone()));
        session.run_with(options, feeds.chain(feed), &[], targets).map(drop)
    }

    /// For each asset, the tensor that takes its path, and that path.
    pub fn assets(&self, session: &Session, meta: &MetaGraph) -> Result<Vec<(String, Tensor)>> {
        let (folder, graph) = (folder_of(self.file()), session.graph().read());
        let listed = meta.assets()?.into_iter();
        let mut assets: Vec<_> =
            listed.map(|(name, file)| (name, folder.join("assets").join(file))).collect();
        // A training graph holds the paths of another machine. The file may have come along.
        let moved = |name: &String| {
            let node = &graph[graph.node_named(name).ok()?];
            let path = node.attr::<Tensor>("value").ok()?.to_scalar::<Bytes>().ok()?;
            let leaf = str::from_utf8(&path).ok()?.rsplit(['/', '\\']).next()?;
            let places = [folder.join(leaf), folder.join("assets").join(leaf)];
            Some((name.clone(), places.into_iter().find(|path| path.is_file())?))
        };
        if assets.is_empty() {
            assets.extend(meta.nodes("asset_filepaths").iter().filter_map(moved));
        }
        assets.sort();
        assets.dedup_by(|a, b| a.0 == b.0);
        Ok(assets.into_iter().map(|(name, path)| (name, path_tensor(&path))).collect())
    }
}

/// The prefix of the checkpoint that a prefix, one of its files, or its folder names.
pub(super) fn find_checkpoint(path: &Path) -> Result<PathBuf> {
    let prefix = match path.is_dir() {
        true => checkpoint::latest(path)?.unwrap_or_else(|| path.join("variables/variables")),
        false => checkpoint::prefix_of(path).unwrap_or_else(|| path.to_owned()),
    };
    if !checkpoint::exists(&prefix) {
        bail!(NotFound, "there is no checkpoint at {}", path.display());
    }
    Ok(prefix)
}

pub(super) fn folder_of_checkpoint(prefix: &Path) -> PathBuf {
    folder_of(&with_suffix(prefix, ".index")).to_owned()
}

pub(super) fn saver(meta: &MetaGraph) -> Result<&SaverDef> {
    let missing =
        || error!(FailedPrecondition, "the graph has no ops that save and restore variables");
    meta.saver.as_ref().ok_or_else(missing)
}

pub(super) fn path_tensor(path: &Path) -> Tensor {
    Tensor::string(path.as_os_str().as_encoded_bytes())
}

/// The nodes that `tf.train.Saver()` makes, in a file that doesn't say so.
fn default_saver(graph: &GraphDef) -> Option<SaverDef> {
    let restore = graph.nodes.iter().find(|node| node.name == "save/restore_all")?;
    let is_sharded = graph.nodes.iter().any(|node| node.name == "save/Identity");
    let saved = if is_sharded { "save/Identity:0" } else { "save/control_dependency:0" };
    Some(SaverDef {
        filename_tensor_name: "save/Const:0".into(),
        save_tensor_name: saved.into(),
        restore_op_name: restore.name.clone(),
        ..SaverDef::default()
    })
}
