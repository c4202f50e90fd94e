//! Lengths, case, stripping and substrings.

use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "StringLength", shapes::same, |node| {
        let in_characters = node.attr::<&str>("unit")? == "UTF8_CHAR";
        kernel(move |ctx| {
            map(ctx.input(0), |text: &Bytes| {
                Ok(if in_characters { character_starts(text).count() } else { text.len() } as i32)
            })
        })
    });
    pure(registry, "StringLower", shapes::same, |node| {
        change_case(node, <[u8]>::to_ascii_lowercase, str::to_lowercase)
    });
    pure(registry, "StringUpper", shapes::same, |node| {
        change_case(node, <[u8]>::to_ascii_uppercase, str::to_uppercase)
    });
    pure(registry, "StringStrip", shapes::same, |_| {
        kernel(|ctx| map(ctx.input(0), |text: &Bytes| Ok(text.slice_ref(trim(text)))))
    });
    pure(registry, "Substr", shape::broadcast, |node| {
        let cut =
            if node.attr::<&str>("unit")? == "UTF8_CHAR" { cut_characters } else { cut_bytes };
        kernel(move |ctx| substrings(ctx, cut))
    });
}

/// Whether C's `isspace` holds. Rust's ASCII whitespace lacks the vertical tab.
pub(crate) fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

/// `text` without leading whitespace.
pub(crate) fn trim_start(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| is_space(byte)).count()..]
}

/// `text` without leading and trailing whitespace.
pub(crate) fn trim(text: &[u8]) -> &[u8] {
    trim_start(&text[..text.len() - text.iter().rev().take_while(|byte| is_space(byte)).count()])
}

/// The offsets of the bytes that aren't UTF-8 continuations.
pub(crate) fn character_starts(text: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
    (0..text.len()).filter(|&at| text[at] & 0xc0 != 0x80)
}

fn change_case(
    node: &Build<'_>,
    ascii: fn(&[u8]) -> Vec<u8>,
    unicode: fn(&str) -> String,
) -> Built {
    let encoding: &str = node.attr("encoding")?;
    ensure!(
        matches!(encoding, "" | "utf-8"),
        "only utf-8 or '' (no encoding) is supported, received {encoding}"
    );
    let is_unicode = !encoding.is_empty();
    kernel(move |ctx| {
        rewrite(ctx.input(0), &|text, output| match is_unicode {
            true => output.append(unicode(&lossy(text)).as_bytes()),
            false => output.append(&ascii(text)),
        })
    })
}

/// The part of a text at a position, which counts from the end if negative, and of a length.
type Cut = fn(&Bytes, i64, i64) -> Option<Bytes>;

fn cut_bytes(text: &Bytes, position: i64, length: i64) -> Option<Bytes> {
    let start = if position < 0 { position + text.len() as i64 } else { position };
    let rest = text.get(usize::try_from(start).ok()?..)?;
    // A negative length becomes a huge one, and takes the rest.
    Some(text.slice_ref(&rest[..rest.len().min(length as usize)]))
}

fn cut_characters(text: &Bytes, position: i64, length: i64) -> Option<Bytes> {
    let after = |text: &[u8], count: usize| character_starts(text).chain([text.len()]).nth(count);
    let start = match usize::try_from(position) {
        Ok(position) => after(text, position)?,
        Err(_) if length < 0 => return None,
        Err(_) => character_starts(text).nth_back(!position as usize)?,
    };
    let rest = &text[start..];
    Some(text.slice_ref(&rest[..after(rest, length.max(0) as usize).unwrap_or(rest.len())]))
}

fn substrings(ctx: &Context<'_>, cut: Cut) -> Result<Tensor> {
    let (input, spans) = (ctx.input(0), ctx.input(1).shape());
    ensure!(
        spans == ctx.input(2).shape(),
        "pos and len should have the same shape, got: {spans} vs. {}",
        ctx.input(2).shape()
    );
    let shape = crate::broadcast::common_shape(input.shape(), spans)?;
    let (texts, positions, lengths) =
        (input.as_slice::<Bytes>()?, ctx.input(1).to_i64s()?, ctx.input(2).to_i64s()?);
    let mut output = Tensor::scratch(DType::String, &shape)?;
    for (at, output) in output.as_mut_slice::<Bytes>()?.iter_mut().enumerate() {
        let text = &texts[crate::broadcast::source(at, &shape, input.shape())];
        let span = crate::broadcast::source(at, &shape, spans);
        *output = cut(text, positions[span], lengths[span]).ok_or_else(|| {
            error!(
                InvalidArgument,
                "pos {} out of range for string b'{}' at index {at}",
                positions[span],
                text.escape_ascii()
            )
        })?;
    }
    Ok(output)
}
