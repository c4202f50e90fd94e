//! `DecodeCSV`: records of RFC 4180, one tensor to a column.

use super::numeral::parse_all;
use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(
        registry,
        "DecodeCSV",
        |node| Ok(vec![node.input(0).clone(); node.output_types().len()]),
        |node| {
            let dialect = Dialect::new(node)?;
            kernel(move |ctx| dialect.decode(ctx))
        },
    );
}

struct Dialect {
    delimiter: u8,
    has_quotes: bool,
    missing: Bytes,
    /// The columns to keep, in order; all of them if there are none.
    selected: Vec<usize>,
}

impl Dialect {
    fn new(node: &Build<'_>) -> Result<Dialect> {
        let [delimiter] = node.attr::<Bytes>("field_delim")?[..] else {
            bail!(InvalidArgument, "field_delim should be only 1 char")
        };
        let selected: Vec<usize> = node.attr("select_cols")?;
        ensure!(
            selected.is_empty() || selected.len() == node.output_types().len(),
            "select_cols should match output size"
        );
        ensure!(
            selected.is_sorted_by(|a, b| a < b),
            "select_cols should be strictly increasing indices, got {selected:?}"
        );
        Ok(Dialect {
            delimiter,
            has_quotes: node.attr("use_quote_delim")?,
            missing: node.attr("na_value")?,
            selected,
        })
    }

    fn decode(&self, ctx: &Context<'_>) -> Result<Vec<Tensor>> {
        let (records, width) = (ctx.input(0), ctx.num_outputs());
        let mut fields = reserve(records.len().saturating_mul(width))?;
        for (index, record) in records.as_slice::<Bytes>()?.iter().enumerate() {
            self.split(record, &mut fields)
                .map_err(|error| error.context(format_args!("record {index}")))?;
            let count = fields.len() - index * width;
            ensure!(count == width, "Expect {width} fields but have {count} in record {index}");
        }
        let column = |(column, default): (usize, &Tensor)| {
            ensure!(
                default.rank() <= 1 && default.len() <= 1,
                "There should only be 1 default per field but field {column} has shape {}",
                default.shape()
            );
            let field = |record: usize| &fields[record * width + column];
            let given = |record: usize| {
                Some(&field(record)[..]).filter(|text| !text.is_empty() && self.missing != text)
            };
            let dtype = default.dtype();
            let mut output = match dtype {
                DType::String => Tensor::from_slice(
                    records.shape(),
                    &(0..records.len()).map(|record| field(record).clone()).collect::<Vec<_>>(),
                )?,
                _ => parse_all(dtype, records.shape(), &given, &|record| {
                    error!(
                        InvalidArgument,
                        "Field {column} in record {record} is not a valid {dtype}: {}",
                        lossy(field(record))
                    )
                })?,
            };
            for record in (0..records.len()).filter(|&record| given(record).is_none()) {
                ensure!(
                    !default.is_empty(),
                    "Field {column} is required but missing in record {record}!"
                );
                output.copy_from(record, default, 0, 1)?;
            }
            Ok(output)
        };
        ctx.inputs().skip(1).enumerate().map(column).collect()
    }

    /// Adds the selected fields of a record.
    fn split(&self, record: &Bytes, fields: &mut Vec<Bytes>) -> Result<()> {
        let is_wanted = |column: usize| {
            self.selected.is_empty() || self.selected.binary_search(&column).is_ok()
        };
        let (mut rest, mut column) = (&record[..], 0);
        while let Some(&first) = rest.first() {
            let (field, after) = match first {
                b'\n' | b'\r' => {
                    rest = &rest[1..];
                    continue;
                }
                b'"' if self.has_quotes => self.quoted(&rest[1..])?,
                _ => {
                    let (field, after) = rest.split_at(
                        rest.iter().position(|&byte| byte == self.delimiter).unwrap_or(rest.len()),
                    );
                    let is_plain = |&byte: &u8| {
                        byte != b'\n' && byte != b'\r' && !(self.has_quotes && byte == b'"')
                    };
                    ensure!(
                        field.iter().all(is_plain),
                        "Unquoted fields cannot have quotes/CRLFs inside"
                    );
                    (record.slice_ref(field), after)
                }
            };
            fields.extend(is_wanted(column).then_some(field));
            if self.selected.last() == Some(&column) {
                return Ok(());
            }
            (rest, column) = (after.get(1..).unwrap_or_default(), column + 1);
        }
        fields
            .extend((record.last() == Some(&self.delimiter) && is_wanted(column)).then(Bytes::new));
        Ok(())
    }

    /// The field that follows an opening quote, and the rest from its delimiter on.
    fn quoted<'a>(&self, mut rest: &'a [u8]) -> Result<(Bytes, &'a [u8])> {
        let mut field = Vec::new();
        loop {
            rest = match rest {
                [] => bail!(
                    InvalidArgument,
                    "Quoted field has to end with quote followed by delim or end"
                ),
                [b'"', after @ ..] if after.first().is_none_or(|&next| next == self.delimiter) => {
                    return Ok((field.into(), after));
                }
                [byte @ b'"', b'"', after @ ..] | [byte @ (..b'"' | b'#'..), after @ ..] => {
                    field.push(*byte);
                    after
                }
                _ => bail!(
                    InvalidArgument,
                    "Quote inside a string has to be escaped by another quote"
                ),
            };
        }
    }
}
