//! Strings to code points and back.

use super::encoding::Encoding;
use crate::prelude::*;
use crate::ragged::check_splits;
use crate::values::grow;

pub(crate) fn register(registry: &mut Registry) {
    for name in ["UnicodeDecode", "UnicodeDecodeWithOffsets"] {
        pure(registry, name, shapes::vectors, |node| {
            let decoder = Decoder::new(node)?;
            kernel(move |ctx| decode(ctx, &decoder))
        });
    }
    pure(registry, "UnicodeTranscode", shapes::same, |node| {
        let (decoder, encoding) =
            (Decoder::new(node)?, Encoding::named(node.attr("output_encoding")?)?);
        kernel(move |ctx| {
            rewrite(ctx.input(0), &|text, output| {
                decoder.read(text, &mut |_, c| encoding.encode(c, output))
            })
        })
    });
    pure(
        registry,
        "UnicodeEncode",
        |node| Ok(vec![PartialShape::new([node.input(1).dim(0).and_then(|n| n.checked_sub(1))])]),
        |node| {
            let (errors, encoding) =
                (Errors::new(node)?, Encoding::named(node.attr("output_encoding")?)?);
            kernel(move |ctx| encode(ctx, errors, encoding))
        },
    );
}

/// What becomes of something that isn't a character.
#[derive(Clone, Copy)]
struct Errors {
    is_strict: bool,
    /// Without one, it is dropped.
    replacement: Option<char>,
}

impl Errors {
    fn new(node: &Build<'_>) -> Result<Errors> {
        let (policy, code): (&str, i64) = (node.attr("errors")?, node.attr("replacement_char")?);
        let replacement = u32::try_from(code).ok().and_then(char::from_u32);
        ensure!(replacement.is_some(), "replacement_char {code} is out of unicode codepoint range");
        Ok(Errors {
            is_strict: policy == "strict",
            replacement: replacement.filter(|_| policy != "ignore"),
        })
    }
}

struct Decoder {
    encoding: Encoding,
    errors: Errors,
    replaces_controls: bool,
}

impl Decoder {
    fn new(node: &Build<'_>) -> Result<Decoder> {
        Ok(Decoder {
            encoding: Encoding::named(node.attr("input_encoding")?)?,
            errors: Errors::new(node)?,
            replaces_controls: node.attr("replace_control_characters")?,
        })
    }

    /// Gives each character and the offset at which it starts.
    fn read(&self, text: &[u8], sink: &mut dyn FnMut(usize, char) -> Result<()>) -> Result<()> {
        self.encoding.decode(text, &mut |at, c| {
            ensure!(
                c.is_some() || !self.errors.is_strict,
                "Invalid formatting on input string, at byte {at}"
            );
            let c = c.filter(|&c| !self.replaces_controls || c >= ' ').or(self.errors.replacement);
            c.map_or(Ok(()), |c| sink(at, c))
        })
    }
}

fn decode(ctx: &Context<'_>, decoder: &Decoder) -> Result<Vec<Tensor>> {
    let (mut splits, mut codes, mut starts) = (vec![0], Vec::new(), Vec::new());
    let has_offsets = ctx.num_outputs() == 3;
    for text in ctx.input(0).as_slice::<Bytes>()? {
        grow(&mut codes, text.len())?;
        decoder.read(text, &mut |at, c| {
            codes.push(c as i32);
            starts.extend(has_offsets.then_some(at as i64));
            Ok(())
        })?;
        splits.push(codes.len() as i64);
    }
    let mut outputs =
        vec![Tensor::from_i64s(ctx.output_dtype(0), [splits.len()], &splits)?, vector(&codes)?];
    outputs.extend(has_offsets.then(|| vector(&starts)).transpose()?);
    Ok(outputs)
}

fn encode(ctx: &Context<'_>, errors: Errors, encoding: Encoding) -> Result<Tensor> {
    let (codes, splits) = (vector_input::<i32>(ctx, 0)?, ctx.input_of_rank(1, 1)?.to_i64s()?);
    check_splits(&splits, codes.len())?;
    let mut output = Strings::default();
    for row in splits.windows(2) {
        for &code in &codes[row[0] as usize..row[1] as usize] {
            let c = char::from_u32(code as u32);
            ensure!(
                c.is_some() || !errors.is_strict,
                "Code point {code} is out of range for Unicode"
            );
            if let Some(c) = c.or(errors.replacement) {
                encoding.encode(c, &mut output)?;
            }
        }
        output.end()?;
    }
    output.into_vector()
}
