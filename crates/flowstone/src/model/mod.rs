//! [`Model`]: a graph from a file, with its variables, ready to run.

mod files;
mod likely;
mod locate;
mod saver;
mod signature;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use flowstone_formats::MetaGraph;
use flowstone_graph::{ImportOptions, did_you_mean};
use flowstone_runtime::infer_shapes;
use flowstone_tensor::{bail, error};

use crate::{
    Code, DType, Error, FileAccess, Graph, Output, PartialShape, Registry, Result, RunOptions,
    Session, SessionOptions, Tensor,
};
pub use files::ModelFiles;
use files::{find_checkpoint, folder_of_checkpoint, path_tensor, saver};
pub use signature::{Signature, TensorSpec};

const DEFAULT_SIGNATURE: &str = "serving_default";

/// How to load a model. Start from `default()` and set fields.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// Which graph of a SavedModel to load. None mean its only one, or else `serve`.
    pub tags: Vec<String>,
    /// A checkpoint to restore in place of the model's own: its prefix, a file of it, or its folder.
    pub checkpoint: Option<PathBuf>,
    /// The session's settings. The model's own folder is added to the files that it may read.
    pub session: SessionOptions,
    /// The ops to run it with, if not the [built-in](crate::registry) ones.
    pub registry: Option<Arc<Registry>>,
}

/// A loaded model. Any number of threads may run it at once.
///
/// ```
/// # fn main() -> flowstone::Result<()> {
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
/// use flowstone::{Model, Tensor};
///
/// let model = Model::load("examples/digits/model")?;
/// let image = Tensor::filled([1, 8, 8, 1], 0u8)?;
/// let outputs = model.run([("image", image)], &["probabilities"])?;
/// assert_eq!(outputs[0].as_slice::<f32>()?.len(), 10);
/// # Ok(()) }
/// ```
pub struct Model {
    session: Session,
    files: ModelFiles,
    access: FileAccess,
    meta: MetaGraph,
    signatures: BTreeMap<String, Signature>,
    likely: OnceLock<Signature>,
    /// Why some variables or tables may have no value.
    unprepared: Vec<String>,
}

impl Model {
    /// Loads a frozen graph (binary or text), a SavedModel, a folder of numbered SavedModels, or
    /// a checkpoint with its `.meta` file, named by its prefix, any of its files, or its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Model> {
        Model::load_with(path, &ModelOptions::default())
    }

    /// Like [`Model::load`], with options.
    pub fn load_with(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Model> {
        let mut model = Model::open(path.as_ref(), options)?;
        model.initialize(&RunOptions::default())?;
        Ok(model)
    }

    /// Reads a model's graph, and runs nothing.
    #[doc(hidden)]
    pub fn open(path: &Path, options: &ModelOptions) -> Result<Model> {
        let mut files = ModelFiles::find(path, &options.tags)?;
        options.checkpoint.as_ref().map(|path| files.set_checkpoint(path)).transpose()?;
        let (meta, def) = files.read()?;
        if options.checkpoint.is_some() {
            saver(&meta).map_err(|error| files.blame(error))?;
        }
        let registry = options.registry.clone().unwrap_or_else(crate::registry);
        let mut graph = registry.graph();
        graph.import(def, &ImportOptions::default()).map_err(|error| files.blame(error))?;
        let mut settings = options.session.clone();
        files.folders().try_for_each(|folder| settings.files.allow_read(folder))?;
        Ok(Model {
            access: settings.files.clone(),
            session: Session::with_registry(graph, registry, settings)?,
            signatures: signature::declared(&meta)?,
            likely: OnceLock::new(),
            unprepared: vec![],
            files,
            meta,
        })
    }

    /// Gives an [opened](Model::open) model its variables and tables.
    #[doc(hidden)]
    pub fn initialize(&mut self, options: &RunOptions) -> Result<()> {
        let mut options = options.clone();
        options.sole_user = true;
        if self.meta.saver.is_some() && self.checkpoint().is_none() {
            self.unprepared.push(self.files.lack_of_checkpoint());
        }
        let loaded = self.files.initialize(&self.session, &self.meta, &options);
        loaded.map_err(|error| self.explain(error))?;
        for failure in self.files.initialize_locals(&self.session, &self.meta, &options) {
            if matches!(failure.code(), Code::Cancelled | Code::DeadlineExceeded) {
                return Err(failure);
            }
            self.unprepared.push(format!("An initialiser failed as the model loaded: {failure}"));
        }
        Ok(())
    }

    /// Feeds `inputs` and gives `outputs`, in order. Each name is a key of the
    /// [default signature](Model::default_signature), or a tensor's name with or without `:0`.
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, Tensor)>,
        outputs: &[&str],
    ) -> Result<Vec<Tensor>> {
        static NO_KEYS: Signature = Signature { inputs: BTreeMap::new(), outputs: BTreeMap::new() };
        let signature = self.declared_default().unwrap_or(&NO_KEYS);
        self.run_keyed(signature, inputs.into_iter().collect(), outputs)
    }

    /// Runs a signature on inputs by key, and gives all of its outputs by key.
    pub fn call<'a>(
        &self,
        signature: &str,
        inputs: impl IntoIterator<Item = (&'a str, Tensor)>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let signature = self.signature(signature)?;
        let keys: Vec<_> = signature.outputs.keys().map(String::as_str).collect();
        let values = self.run_keyed(signature, inputs.into_iter().collect(), &keys)?;
        Ok(signature.outputs.keys().cloned().zip(values).collect())
    }

    fn run_keyed(
        &self,
        signature: &Signature,
        inputs: Vec<(&str, Tensor)>,
        outputs: &[&str],
    ) -> Result<Vec<Tensor>> {
        let (mut feeds, mut values) = (Vec::new(), Vec::new());
        for (name, value) in inputs {
            feeds.push(self.resolve(&signature.inputs, name)?);
            values.push(value);
        }
        for (spec, value) in signature.inputs.values().filter_map(|s| Some((s, s.default.clone()?)))
        {
            let feed = self.session.graph().read().output_named(&spec.name)?;
            if !feeds.contains(&feed) {
                feeds.push(feed);
                values.push(value);
            }
        }
        let fetches = outputs.iter().map(|name| self.resolve(&signature.outputs, name));
        let plan = self.session.prepare(&feeds, &fetches.collect::<Result<Vec<_>>>()?, &[])?;
        self.session.run_plan(&plan, values, &RunOptions::default()).map_err(|e| self.explain(e))
    }

    /// The tensor that is one of `keys`, or else has this name.
    #[doc(hidden)]
    pub fn resolve(&self, keys: &BTreeMap<String, TensorSpec>, name: &str) -> Result<Output> {
        let graph = self.session.graph().read();
        let bare = name.strip_suffix(":0").unwrap_or(name);
        let by_key = |key| keys.get(key).map(|spec| graph.output_named(&spec.name));
        let by_bare_key = || graph.find(bare).is_none().then(|| by_key(bare)).flatten();
        by_key(name).or_else(by_bare_key).unwrap_or_else(|| {
            graph.output_named(name).map_err(|error| {
                let listed: Vec<_> = keys.keys().take(20).map(|key| format!("'{key}'")).collect();
                match did_you_mean(bare, keys.keys().map(String::as_str)) {
                    _ if keys.is_empty() => error,
                    hint if hint.is_empty() => {
                        error.note(format!("The model has {}.", listed.join(", ")))
                    }
                    hint => Error::new(error.code(), format!("no tensor is named '{name}'{hint}")),
                }
            })
        })
    }

    /// Adds to a run's error what loading knows about its cause.
    #[doc(hidden)]
    pub fn explain(&self, error: Error) -> Error {
        let is_unprepared = matches!(error.code(), Code::FailedPrecondition | Code::NotFound);
        self.unprepared.iter().filter(|_| is_unprepared).take(3).fold(error, Error::note)
    }

    /// The signatures that the model declares, by name. Only SavedModels have any.
    pub fn signatures(&self) -> &BTreeMap<String, Signature> {
        &self.signatures
    }

    /// The signature of this name; the error lists the others.
    pub fn signature(&self, name: &str) -> Result<&Signature> {
        self.signatures.get(name).ok_or_else(|| {
            error!(
                NotFound,
                "there is no signature '{name}'; the model has {}",
                self.signature_names()
            )
        })
    }

    /// `serving_default`, or the only signature. For a model that declares none, the graph's
    /// likely inputs and outputs, by node name.
    pub fn default_signature(&self) -> Result<&Signature> {
        match self.declared_default() {
            Some(signature) => Ok(signature),
            None if self.signatures.is_empty() => Ok(self.likely.get_or_init(|| self.guess(None))),
            None => {
                bail!(InvalidArgument, "choose one of the signatures {}", self.signature_names())
            }
        }
    }

    fn declared_default(&self) -> Option<&Signature> {
        let only = || self.signatures.values().next().filter(|_| self.signatures.len() == 1);
        self.signatures.get(DEFAULT_SIGNATURE).or_else(only)
    }

    fn signature_names(&self) -> String {
        let names: Vec<_> = self.signatures.keys().map(|name| format!("'{name}'")).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }

    /// These outputs, or else the likely ones, with the inputs that they need.
    #[doc(hidden)]
    pub fn guess(&self, outputs: Option<&[Output]>) -> Signature {
        let graph = self.session.graph().read();
        let shapes = infer_shapes(&graph, self.session.registry());
        let outputs = outputs.map_or_else(|| likely::outputs(&graph), <[_]>::to_vec);
        let keyed =
            |&output: &Output| keyed_spec(&graph, output, shapes.fact(output).shape.clone());
        Signature {
            inputs: likely::inputs(&graph, &outputs).iter().map(keyed).collect(),
            outputs: outputs.iter().map(keyed).collect(),
        }
    }

    /// The session that runs it: for targets, run options, queues and metrics.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The prefix of the checkpoint that was restored as it loaded, if there was one.
    pub fn checkpoint(&self) -> Option<&Path> {
        self.files.checkpoint()
    }

    /// Writes the variables as a checkpoint, through the graph's own saver, which may write in
    /// the prefix's folder meanwhile. A crash or a full disk leaves an earlier checkpoint whole.
    pub fn save(&self, prefix: impl AsRef<Path>) -> Result<()> {
        let (prefix, saver) = (prefix.as_ref(), saver(&self.meta)?);
        let mut options = RunOptions::default();
        options.files.insert(self.access.clone()).allow_write(folder_of_checkpoint(prefix))?;
        let feed = (saver.filename_tensor_name.as_str(), path_tensor(prefix));
        let saved = self.session.run_with(&options, [feed], &[&saver.save_tensor_name], &[]);
        saved.map(drop).map_err(|error| self.explain(error))
    }

    /// Reads the variables from a checkpoint: its prefix, one of its files, or its folder.
    pub fn restore(&self, checkpoint: impl AsRef<Path>) -> Result<()> {
        let (prefix, mut options) = (find_checkpoint(checkpoint.as_ref())?, RunOptions::default());
        options.files.insert(self.access.clone()).allow_read(folder_of_checkpoint(&prefix))?;
        self.files.restore(&self.session, &self.meta, &prefix, &options)
    }

    /// What the file says about the graph: its saver, collections and tags.
    #[doc(hidden)]
    pub fn meta_graph(&self) -> &MetaGraph {
        &self.meta
    }

    /// The files that its graph may touch.
    #[doc(hidden)]
    pub fn access(&self) -> &FileAccess {
        &self.access
    }

    /// Where it came from.
    #[doc(hidden)]
    pub fn files(&self) -> &ModelFiles {
        &self.files
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Model").field(&self.files.file()).finish()
    }
}

fn keyed_spec(graph: &Graph, output: Output, shape: PartialShape) -> (String, TensorSpec) {
    let (name, dtype) = (graph.output_name(output), graph.dtype(output).unwrap_or(DType::Invalid));
    (name.strip_suffix(":0").unwrap_or(&name).into(), TensorSpec::new(name, dtype, shape))
}
