//! Splitting strings into a sparse matrix of tokens.

use super::edit::{is_space, trim_start};
use crate::prelude::*;
use crate::sparse::from_row_lengths;
use crate::values::grow;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "StringSplit", shapes::sparse_matrix, |node| {
        let skip_empty = node.attr("skip_empty")?;
        kernel(move |ctx| {
            split(ctx, &|text, delimiters, tokens| at_any_of(text, delimiters, skip_empty, tokens))
        })
    });
    pure(registry, "StringSplitV2", shapes::sparse_matrix, |node| {
        let limit = usize::try_from(node.attr::<i64>("maxsplit")?).unwrap_or(usize::MAX);
        kernel(move |ctx| {
            split(ctx, &|text, separator, tokens| like_python(text, separator, limit, tokens))
        })
    });
}

/// Adds the tokens of a text, given the op's second input.
type Tokenize<'a> = dyn for<'t> Fn(&'t [u8], &[u8], &mut Vec<&'t [u8]>) + 'a;

fn split(ctx: &Context<'_>, tokenize: &Tokenize<'_>) -> Result<Vec<Tensor>> {
    let (texts, separator) = (vector_input::<Bytes>(ctx, 0)?, ctx.scalar_input::<Bytes>(1)?);
    let (mut tokens, mut lengths) = (Vec::new(), Vec::with_capacity(texts.len()));
    for text in texts {
        let before = tokens.len();
        grow(&mut tokens, text.len() + 1)?;
        tokenize(text, &separator, &mut tokens);
        lengths.push(tokens.len() - before);
    }
    let mut values = Tensor::scratch(DType::String, [tokens.len()])?;
    let sources =
        texts.iter().zip(&lengths).flat_map(|(text, &length)| std::iter::repeat_n(text, length));
    for ((value, token), source) in
        values.as_mut_slice::<Bytes>()?.iter_mut().zip(tokens).zip(sources)
    {
        *value = source.slice_ref(token);
    }
    from_row_lengths(&lengths, values)
}

fn at_any_of<'t>(text: &'t [u8], delimiters: &[u8], skip_empty: bool, tokens: &mut Vec<&'t [u8]>) {
    if delimiters.is_empty() {
        tokens.extend(text.chunks(1));
    } else if !text.is_empty() {
        tokens.extend(
            text.split(|byte| delimiters.contains(byte))
                .filter(|token| !(skip_empty && token.is_empty())),
        );
    }
}

fn like_python<'t>(mut text: &'t [u8], separator: &[u8], limit: usize, tokens: &mut Vec<&'t [u8]>) {
    if separator.is_empty() && limit > 0 {
        text = trim_start(text);
    }
    for _ in 0..limit {
        let end = match separator {
            [] if text.is_empty() => return,
            [] => Some(text.iter().position(is_space).unwrap_or(text.len())),
            &[byte] => text.iter().position(|&other| other == byte),
            _ => text.windows(separator.len()).position(|window| window == separator),
        };
        let Some(end) = end else { break };
        tokens.push(&text[..end]);
        text = if separator.is_empty() {
            trim_start(&text[end..])
        } else {
            &text[end + separator.len()..]
        };
    }
    tokens.push(text);
}
