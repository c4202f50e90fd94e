//! Character encodings: bytes to characters with their offsets, and back.

use encoding_rs::DecoderResult;

use crate::prelude::*;

/// Takes the offset at which a character starts, and the character unless its bytes are malformed.
pub(crate) type Sink<'a> = dyn FnMut(usize, Option<char>) -> Result<()> + 'a;

#[derive(Clone, Copy)]
pub(crate) enum ByteOrder {
    Big,
    Little,
    /// As a byte-order mark says, and big-endian without one.
    Marked,
}

#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Utf8,
    /// UTF-16 or UTF-32, by the bytes in a unit.
    Units(usize, ByteOrder),
    /// ASCII or Latin-1: each byte up to this one is its own code point.
    Direct(u8),
    Legacy(&'static encoding_rs::Encoding),
}

impl Encoding {
    /// The encoding with this name, in which case and punctuation don't matter.
    pub(crate) fn named(name: &str) -> Result<Encoding> {
        let plain: String = name.chars().filter(char::is_ascii_alphanumeric).collect();
        Ok(match plain.to_ascii_lowercase().as_str() {
            "utf8" => Encoding::Utf8,
            "utf16" => Encoding::Units(2, ByteOrder::Marked),
            "utf16be" => Encoding::Units(2, ByteOrder::Big),
            "utf16le" => Encoding::Units(2, ByteOrder::Little),
            "utf32" => Encoding::Units(4, ByteOrder::Marked),
            "utf32be" => Encoding::Units(4, ByteOrder::Big),
            "utf32le" => Encoding::Units(4, ByteOrder::Little),
            "ascii" | "usascii" => Encoding::Direct(0x7f),
            "latin1" | "iso88591" => Encoding::Direct(0xff),
            _ => {
                let labels = [name, &name.replace('_', "-"), &plain];
                let known = labels.iter().find_map(|label| {
                    encoding_rs::Encoding::for_label_no_replacement(label.as_bytes())
                });
                Encoding::Legacy(known.ok_or_else(|| {
                    error!(InvalidArgument, "Could not create converter for input encoding: {name}")
                })?)
            }
        })
    }

    pub(crate) fn decode(self, text: &[u8], sink: &mut Sink<'_>) -> Result<()> {
        match self {
            Encoding::Utf8 => decode_utf8(text, sink),
            Encoding::Units(width, order) => decode_units(text, width, order, sink),
            Encoding::Direct(last) => text
                .iter()
                .enumerate()
                .try_for_each(|(at, &byte)| sink(at, (byte <= last).then_some(byte.into()))),
            Encoding::Legacy(encoding) => decode_legacy(text, encoding, sink),
        }
    }

    /// Appends a character in one of the output encodings: UTF-8, UTF-16-BE or UTF-32-BE.
    pub(crate) fn encode(self, c: char, output: &mut Strings) -> Result<()> {
        match self {
            Encoding::Units(2, _) => c
                .encode_utf16(&mut [0; 2])
                .iter()
                .try_for_each(|unit| output.append(&unit.to_be_bytes())),
            Encoding::Units(..) => output.append(&u32::from(c).to_be_bytes()),
            _ => output.append(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}

fn decode_utf8(text: &[u8], sink: &mut Sink<'_>) -> Result<()> {
    let mut start = 0;
    for chunk in text.utf8_chunks() {
        chunk.valid().char_indices().try_for_each(|(at, c)| sink(start + at, Some(c)))?;
        if !chunk.invalid().is_empty() {
            sink(start + chunk.valid().len(), None)?;
        }
        start += chunk.valid().len() + chunk.invalid().len();
    }
    Ok(())
}

fn decode_units(text: &[u8], width: usize, order: ByteOrder, sink: &mut Sink<'_>) -> Result<()> {
    const MARK: Option<u32> = Some(0xfeff);
    let unit = |at: usize, is_little: bool| {
        let (bytes, shift) =
            (text.get(at..at + width)?.iter(), |unit: u32, &byte: &u8| unit << 8 | u32::from(byte));
        Some(if is_little { bytes.rev().fold(0, shift) } else { bytes.fold(0, shift) })
    };
    let (is_little, mut at) = match order {
        ByteOrder::Marked if unit(0, true) == MARK => (true, width),
        ByteOrder::Marked if unit(0, false) == MARK => (false, width),
        order => (matches!(order, ByteOrder::Little), 0),
    };
    // The first character's bytes include the mark.
    let mut start = 0;
    while at < text.len() {
        let (code, units) = match (unit(at, is_little), unit(at + width, is_little)) {
            (Some(high @ 0xd800..0xdc00), Some(low @ 0xdc00..0xe000)) if width == 2 => {
                (Some(0x10000 + ((high & 0x3ff) << 10 | low & 0x3ff)), 2)
            }
            (code, _) => (code, 1),
        };
        sink(start, code.and_then(char::from_u32))?;
        at += units * width;
        start = at;
    }
    Ok(())
}

/// Feeds the decoder a byte at a time, which shows where each character ends.
fn decode_legacy(
    text: &[u8],
    encoding: &'static encoding_rs::Encoding,
    sink: &mut Sink<'_>,
) -> Result<()> {
    let (mut decoder, mut start, mut at) = (encoding.new_decoder_without_bom_handling(), 0, 0);
    loop {
        let (mut decoded, byte) = (String::with_capacity(16), &text[at..text.len().min(at + 1)]);
        let (result, read) =
            decoder.decode_to_string_without_replacement(byte, &mut decoded, byte.is_empty());
        let fault = matches!(result, DecoderResult::Malformed(..)).then_some(None);
        at += read;
        for c in decoded.chars().map(Some).chain(fault) {
            sink(std::mem::replace(&mut start, at), c)?;
        }
        if byte.is_empty() && result == DecoderResult::InputEmpty {
            return Ok(());
        }
    }
}
