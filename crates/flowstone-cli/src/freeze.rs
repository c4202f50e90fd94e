//! `flowstone freeze`.

use std::path::PathBuf;

use flowstone::{Result, Signature};
use flowstone_formats::{Codec, files};
use flowstone_tensor::ensure;

use crate::model_args::ModelArgs;
use crate::terminal::{say, table};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Keep a signature key or a tensor [default: the signature's outputs, or the likely ones]
    #[arg(short, long = "output", value_name = "NAME")]
    outputs: Vec<String>,
    /// Make a tensor a placeholder, and drop what computes it, such as an input queue
    #[arg(short, long = "input", value_name = "NAME")]
    inputs: Vec<String>,
    /// The signature whose keys the names are [default: serving_default, or the only one]
    #[arg(short, long, value_name = "NAME")]
    signature: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
    /// The GraphDef to write
    #[arg(value_name = "FILE")]
    file: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (model, no_keys) = (args.model.load()?, Signature::default());
    let is_own =
        std::fs::canonicalize(&args.file).ok() == std::fs::canonicalize(model.files().file()).ok();
    ensure!(!is_own, "{} is the model itself; name another file", args.file.display());
    let signature = match &args.signature {
        Some(name) => model.signature(name)?,
        None if args.outputs.is_empty() => {
            model.default_signature().map_err(|e| e.note("Use --signature."))?
        }
        None => model.default_signature().unwrap_or(&no_keys),
    };
    let names = if args.outputs.is_empty() {
        signature.outputs.keys().cloned().collect()
    } else {
        args.outputs
    };
    ensure!(!names.is_empty(), "the graph has no likely outputs; name one with --output");
    let inputs = args.inputs.iter().map(|name| model.resolve(&signature.inputs, name));
    let outputs =
        names.iter().map(|name| Ok((name.as_str(), model.resolve(&signature.outputs, name)?)));
    let graph = model
        .freeze_tensors(&inputs.collect::<Result<Vec<_>>>()?, &outputs.collect::<Result<Vec<_>>>()?)
        .map_err(|error| error.note("--output chooses what to keep."))?;

    let mut def = graph.to_def();
    // TensorFlow refuses a retired op in a graph that claims to be newer than its retirement.
    def.producer = def.producer.min(model.files().read()?.1.producer);
    let bytes = def.encode()?;
    ensure!(
        bytes.len() <= i32::MAX as usize,
        "the graph takes {} bytes; a GraphDef's limit is 2 GiB",
        bytes.len()
    );
    files::replace(&args.file, |out| out.write_all(&bytes).map_err(files::failure(&args.file)))?;

    let placeholders = graph.nodes().filter(|(_, node)| node.op() == "Placeholder");
    let rows = placeholders.map(|(_, node)| ["input".into(), node.name.to_string()]);
    let rows = rows.chain(names.into_iter().map(|name| ["output".into(), name]));
    say(format_args!(
        "wrote {}: {} nodes, {} bytes\n{}",
        args.file.display(),
        graph.len(),
        bytes.len(),
        table(rows)
    ))
}
