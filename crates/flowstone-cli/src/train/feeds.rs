//! The `--input` flags of training: batches of arrays, fixed values, and replaced paths.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flowstone::{Attrs, DType, Model, NodeId, Output, PartialShape, Result, Signature, Tensor};
use flowstone_graph::{FunctionDef, Library, Operation};
use flowstone_math::random::{Philox, Sampler};
use flowstone_tensor::ensure;

use crate::call::wanted;
use crate::inputs::{self, Assignment};
use crate::model_args::ModelArgs;

/// The values that steps are fed.
pub(super) struct Feeds {
    /// What each step gets: scalars whole, and a batch of rows of the others.
    arrays: Vec<(Output, Tensor)>,
    batches: Option<Batches>,
    /// The string constants that were given new values.
    pub(super) paths: Vec<NodeId>,
}

/// An endless run of row numbers: all of them in each epoch, in a new order.
struct Batches {
    size: usize,
    order: Vec<usize>,
    epoch: Option<u64>,
}

/// Whether a tensor is a string that is fixed for the whole of training, as a path is.
fn holds_path(model: &Model, tensor: Output) -> bool {
    let graph = model.session().graph().read();
    let node = &graph[tensor.node];
    let is_scalar = node.attr::<PartialShape>("shape").is_ok_and(|shape| shape.rank() == Some(0));
    graph.dtype(tensor) == Ok(DType::String)
        && (node.op() == "Const" || node.op().starts_with("Placeholder") && is_scalar)
}

fn resolve(model: &Model, name: &str) -> Result<Output> {
    model.resolve(&Signature::default().inputs, name)
}

/// Opens the model, letting its graph read the paths that replace its own.
pub(super) fn open_with_paths(args: &ModelArgs, assignments: &[Assignment]) -> Result<Model> {
    let (model, mut options) = (args.open()?, args.options()?);
    let mut is_unchanged = true;
    for Assignment { name, value } in assignments {
        if holds_path(&model, resolve(&model, name)?) {
            let is_literal =
                |part: &&std::ffi::OsStr| !part.to_string_lossy().contains(['*', '?', '[']);
            let literal: PathBuf = Path::new(value).iter().take_while(is_literal).collect();
            options.session.files.allow_read(Path::new(".").join(literal))?;
            is_unchanged = false;
        }
    }
    if is_unchanged { Ok(model) } else { Model::open(&args.path, &options) }
}

impl Feeds {
    /// Reads the values. Paths and scalar placeholders become constants, for the runners see no feeds.
    pub(super) fn read(
        model: &Model,
        assignments: &[Assignment],
        batch_size: Option<NonZeroUsize>,
    ) -> Result<Feeds> {
        let mut feeds = Feeds { arrays: vec![], batches: None, paths: vec![] };
        let mut groups: Vec<(Output, Vec<&str>)> = Vec::new();
        for Assignment { name, value } in assignments {
            let tensor = resolve(model, name)?;
            match groups.iter_mut().find(|group| group.0 == tensor) {
                Some(group) => group.1.push(value),
                None => groups.push((tensor, vec![value])),
            }
        }
        for (tensor, values) in groups {
            let mut wanted = wanted(model, &Signature::default(), tensor)?;
            if holds_path(model, tensor) {
                let (is_scalar, count) = (wanted.shape.rank() == Some(0), values.len());
                ensure!(
                    count == 1 || !is_scalar,
                    "'{}' holds one path or pattern, got {count}",
                    wanted.name
                );
                let paths = Tensor::strings(if is_scalar { vec![] } else { vec![count] }, values)?;
                replace_in_functions(model, tensor.node, &paths)?;
                make_constant(model, tensor.node, paths)?;
                feeds.paths.push(tensor.node);
                continue;
            }
            if let Some((size, [rows, rest @ ..])) = batch_size.zip(wanted.shape.dims()) {
                let takes = rows.unwrap_or(size.get());
                ensure!(
                    takes == size.get(),
                    "'{}' takes batches of {takes}, but --batch-size is {size}",
                    wanted.name
                );
                wanted.shape = PartialShape::new([&[None], rest].concat());
            }
            let value =
                inputs::read(&values, &wanted, model).map_err(|error| match batch_size {
                    None if wanted.shape.dim(0).is_some() => {
                        error.note("--batch-size cuts an array into batches.")
                    }
                    _ => error,
                })?;
            let is_placeholder =
                model.session().graph().read()[tensor.node].op().starts_with("Placeholder");
            match is_placeholder && value.rank() == 0 {
                true => make_constant(model, tensor.node, value)?,
                false => feeds.arrays.push((tensor, value)),
            }
        }
        feeds.batches = batch_size.map(|size| feeds.plan_batches(model, size.get())).transpose()?;
        Ok(feeds)
    }

    fn plan_batches(&self, model: &Model, size: usize) -> Result<Batches> {
        let graph = model.session().graph().read();
        let counts = self.arrays.iter().filter_map(|(tensor, value)| {
            Some((graph.output_name(*tensor), *value.shape().first()?))
        });
        let counts: Vec<_> = counts.collect();
        ensure!(!counts.is_empty(), "--batch-size needs --input arrays to take rows from");
        let (first, rows) = &counts[0];
        ensure!(*rows > 0, "'{first}' has no rows");
        for (name, count) in &counts {
            ensure!(count == rows, "'{first}' has {rows} rows, but '{name}' has {count}");
        }
        Ok(Batches { size, order: (0..*rows).collect(), epoch: None })
    }

    pub(super) fn is_fed(&self, tensor: Output) -> bool {
        self.arrays.iter().any(|array| array.0 == tensor)
    }

    pub(super) fn tensors(&self) -> Vec<Output> {
        self.arrays.iter().map(|array| array.0).collect()
    }

    /// The values for the step after `step`. They depend only on its number, so resuming skips nothing.
    pub(super) fn batch(&mut self, step: u64) -> Result<Vec<Tensor>> {
        let values = self.arrays.iter().map(|array| &array.1);
        let Some(batches) = &mut self.batches else { return Ok(values.cloned().collect()) };
        let size = batches.size;
        let blank = |value: &Tensor| match value.rank() {
            0 => Ok(value.clone()),
            _ => Tensor::scratch(value.dtype(), value.shape().with(0, size)),
        };
        let mut batch = values.clone().map(blank).collect::<Result<Vec<_>>>()?;
        for place in 0..size {
            let row = batches.row(step.wrapping_mul(size as u64).wrapping_add(place as u64));
            for (to, from) in batch.iter_mut().zip(values.clone()).filter(|pair| pair.1.rank() > 0)
            {
                let width = to.len() / size;
                to.copy_from(place * width, from, row * width, width)?;
            }
        }
        Ok(batch)
    }
}

impl Batches {
    fn row(&mut self, position: u64) -> usize {
        let rows = self.order.len() as u64;
        if self.epoch.replace(position / rows) != Some(position / rows) {
            self.order.iter_mut().zip(0..).for_each(|(row, number)| *row = number);
            Sampler::new(Philox::scrambled(position / rows, 0)).shuffle(&mut self.order);
        }
        self.order[(position % rows) as usize]
    }
}

/// A one-shot iterator's function has its own copy of each constant that its dataset reads.
fn replace_in_functions(model: &Model, constant: NodeId, new: &Tensor) -> Result<()> {
    let mut graph = model.session().graph().write();
    let Some(old) = graph[constant].attrs().value("value").cloned() else { return Ok(()) };
    let mut library = Library::default();
    for function in graph.library().functions() {
        let mut function = FunctionDef::clone(function);
        for node in function.nodes.iter_mut().filter(|node| node.attrs.value("value") == Some(&old))
        {
            node.attrs.set("value", new.clone());
        }
        library.add_function(function)?;
    }
    graph
        .library()
        .gradients()
        .iter()
        .for_each(|(function, gradient)| library.set_gradient(function, gradient));
    *graph.library_mut() = library;
    Ok(())
}

fn make_constant(model: &Model, id: NodeId, value: Tensor) -> Result<()> {
    let attrs = Attrs::default().with("dtype", value.dtype()).with("value", value);
    let constant = Arc::new(Operation::builtin("Const", attrs)?);
    model
        .session()
        .graph()
        .write()
        .edit(id, |node| (node.operation, node.inputs) = (constant, vec![]))
}

#[test]
fn every_epoch_has_every_row_in_its_own_order() {
    let mut batches = Batches { size: 3, order: vec![0; 20], epoch: None };
    let mut epoch =
        |number: u64| (0..20).map(|at| batches.row(20 * number + at)).collect::<Vec<_>>();
    let (mut first, second) = (epoch(0), epoch(1));
    assert!(first != second && first == epoch(0));
    first.sort_unstable();
    assert_eq!(first, Vec::from_iter(0..20));
}
