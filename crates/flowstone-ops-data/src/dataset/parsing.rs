//! Datasets that parse CSV and `Example` records, through the ops that do so for tensors.

use flowstone_runtime::prelude::*;

use super::{Arguments, Call, Cursor, Dataset, cursor, define, files, is_interruption, mapping};
use crate::records::Layout;

pub(super) fn register(registry: &mut Registry) {
    define(registry, &["CSVDataset", "CSVDatasetV2"], csv);
    define(registry, &["ParseExampleDataset", "ParseExampleDatasetV2"], examples);
}

fn csv(args: &Arguments<'_>) -> Result<Dataset> {
    let (has_header, has_quotes): (bool, bool) =
        (args.scalar("header")?, args.scalar("use_quote_delim")?);
    let decode = csv_decoder(args)?;
    files::records(args, Layout::Lines { skipped: 0 }, move |lines| {
        let (mut records, decode, mut skips_header) =
            (csv_records(lines, has_quotes)?, decode.clone(), has_header);
        cursor(move |step| {
            if skips_header {
                let header = records.next(step);
                skips_header = header.as_ref().is_err_and(|error| is_interruption(error, step));
                ensure!(header?.is_some(), "Can't read header of file");
            }
            records.with_next(step, |record| decode.apply(step, record))
        })
    })
}

fn csv_decoder(args: &Arguments<'_>) -> Result<Call> {
    let defaults = args.list("record_defaults")?;
    let columns = |name| args.optional(name).map_or(Ok(vec![]), Tensor::to_i64s);
    let (mut selected, excluded) = (columns("select_cols")?, columns("exclude_cols")?);
    if !excluded.is_empty() {
        ensure!(selected.is_empty(), "Either select_cols or exclude_cols should be empty");
        selected = (0..).filter(|column| !excluded.contains(column)).take(defaults.len()).collect();
    }
    let attrs = Attrs::default()
        .with("field_delim", args.scalar::<Bytes>("field_delim")?)
        .with("use_quote_delim", args.scalar::<bool>("use_quote_delim")?)
        .with("na_value", args.scalar::<Bytes>("na_value")?)
        .with("select_cols", selected);
    args.built_call(attrs.clone(), &[DType::String], defaults, |graph, inputs| {
        let node = graph.op("DecodeCSV").inputs(inputs.to_vec()).attrs(&attrs).finish()?;
        Ok((0..inputs.len() - 1).map(|index| node.output(index)).collect())
    })
}

/// Each record is one line, or several if a quoted field holds line breaks.
fn csv_records(mut lines: Cursor, has_quotes: bool) -> Result<Cursor> {
    let (mut record, mut in_quotes) = (vec![], false);
    cursor(move |step| {
        while let Some(line) = lines.next(step)? {
            let line = line[0].item::<Bytes>()?;
            record.extend_from_slice(line);
            in_quotes ^= has_quotes && line.iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
            if !in_quotes {
                return Ok(Some(vec![Bytes::from(std::mem::take(&mut record)).into()]));
            }
            record.push(b'\n');
        }
        let is_unclosed = std::mem::take(&mut in_quotes);
        ensure!(!is_unclosed, "Reached end of file without closing quoted field in record");
        Ok(None)
    })
}

fn examples(args: &Arguments<'_>) -> Result<Dataset> {
    let attrs = args.attrs();
    let parse = args.built_call(
        Attrs::default(),
        &[DType::String],
        args.list("dense_defaults")?,
        |graph, inputs| {
            let (serialized, defaults) = (inputs[0], &inputs[1..]);
            let keys: [Vec<Bytes>; 3] =
                [attrs.get("sparse_keys")?, attrs.get("dense_keys")?, attrs.get("ragged_keys")?];
            let lists = [&vec![], &keys[0], &keys[1], &keys[2]]
                .map(|list| graph.constant(Tensor::vector(list)));
            let mut parser =
                graph.op("ParseExampleV2").input(serialized).attr("num_sparse", keys[0].len());
            parser = parser
                .inputs(lists.into_iter().collect::<Result<Vec<_>>>()?)
                .input_list(defaults.to_vec());
            for name in [
                "sparse_types",
                "Tdense",
                "dense_shapes",
                "ragged_value_types",
                "ragged_split_types",
            ] {
                parser = parser
                    .attr(name, attrs.value(name).cloned().unwrap_or(AttrValue::List(vec![])));
            }
            let parser = parser.finish()?;
            let operation = graph[parser].operation.clone();
            let output = |name, index: usize| {
                let position = operation.output_range(name)?.nth(index);
                position
                    .map(|position| parser.output(position))
                    .ok_or_else(|| error!(InvalidArgument, "each key needs one type"))
            };
            // Components come in the order of their keys, a sparse or ragged one as one variant.
            let mut components = vec![];
            for (index, key) in keys[0].iter().enumerate() {
                let parts = [
                    output("sparse_indices", index)?,
                    output("sparse_values", index)?,
                    output("sparse_shapes", index)?,
                ];
                components.push((
                    key,
                    graph
                        .op("SerializeSparse")
                        .inputs(parts)
                        .attr("out_type", DType::Variant)
                        .output()?,
                ));
            }
            for (index, key) in keys[1].iter().enumerate() {
                components.push((key, output("dense_values", index)?));
            }
            for (index, key) in keys[2].iter().enumerate() {
                let parts = [output("ragged_row_splits", index)?, output("ragged_values", index)?];
                components.push((
                    key,
                    graph
                        .op("RaggedTensorToVariant")
                        .inputs(parts)
                        .attr("batched_input", false)
                        .output()?,
                ));
            }
            components.sort_by_key(|(key, _)| *key);
            Ok(components.into_iter().map(|(_, component)| component).collect())
        },
    )?;
    mapping::map_with(args, parse, true)
}
