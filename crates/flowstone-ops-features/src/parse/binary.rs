//! Raw bytes, base64, compressed strings and serialized tensors.

use std::io::BufRead;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig, general_purpose};
use flowstone_formats::record::Compression;
use flowstone_formats::{Codec, Message};

use crate::prelude::*;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::URL_SAFE,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

pub(crate) fn register(registry: &mut Registry) {
    for name in ["DecodeRaw", "DecodePaddedRaw"] {
        pure(
            registry,
            name,
            |node| Ok(vec![shapes::joined(node.input(0), &shapes::of_rank(1))]),
            |node| {
                let is_little = node.attr("little_endian")?;
                kernel(move |ctx| decode_raw(ctx, is_little))
            },
        );
    }
    pure(registry, "EncodeBase64", shapes::same, |node| {
        let engine = if node.attr("pad")? {
            general_purpose::URL_SAFE
        } else {
            general_purpose::URL_SAFE_NO_PAD
        };
        kernel(move |ctx| {
            rewrite(ctx.input(0), &|bytes, output| output.append(engine.encode(bytes).as_bytes()))
        })
    });
    pure(registry, "DecodeBase64", shapes::same, |_| {
        kernel(|ctx| rewrite(ctx.input(0), &|text, output| output.append(&decode_base64(text)?)))
    });
    pure(registry, "DecodeCompressed", shapes::same, |node| {
        let compression = Compression::from_name(node.attr("compression_type")?)?;
        kernel(move |ctx| {
            rewrite(ctx.input(0), &|bytes, output| decompress(ctx, compression, bytes, output))
        })
    });
    pure(registry, "SerializeTensor", shapes::scalar, |_| {
        kernel(|ctx| serialize(ctx.input(0), false).map(Tensor::scalar))
    });
    pure(
        registry,
        "ParseTensor",
        |_| Ok(vec![]),
        |_| {
            kernel(|ctx| {
                let (tensor, wanted) = (Tensor::decode(ctx.scalar_input(0)?)?, ctx.output_dtype(0));
                ensure!(
                    tensor.dtype() == wanted,
                    "Type mismatch between parsed tensor ({}) and dtype ({wanted})",
                    tensor.dtype()
                );
                Ok(tensor)
            })
        },
    );
}

/// Reads the web-safe alphabet, with whole padding or none.
pub(super) fn decode_base64(text: &[u8]) -> Result<Vec<u8>> {
    ensure!(
        text.len().is_multiple_of(4) || !text.ends_with(b"="),
        "Invalid base64: its padding is incomplete"
    );
    BASE64.decode(text).map_err(|cause| error!(InvalidArgument, "Invalid web-safe base64: {cause}"))
}

/// A tensor's `TensorProto`. With `packs_strings`, strings go into `tensor_content` like numbers.
pub(crate) fn serialize(tensor: &Tensor, packs_strings: bool) -> Result<Bytes> {
    let (mut proto, mut output) = (tensor.to_proto()?, Strings::default());
    if packs_strings && tensor.dtype() == DType::String {
        let (strings, mut content) = (std::mem::take(&mut proto.string_val), Vec::new());
        strings
            .iter()
            .for_each(|text| prost::encoding::encode_varint(text.len() as u64, &mut content));
        strings.iter().for_each(|text| content.extend_from_slice(text));
        proto.tensor_content = content.into();
    }
    output.push(&proto.encode_to_vec())?;
    output.into_vector()?.item().cloned()
}

fn decode_raw(ctx: &Context<'_>, is_little: bool) -> Result<Tensor> {
    let (texts, dtype) = (ctx.input(0).as_slice::<Bytes>()?, ctx.output_dtype(0));
    let size = if ctx.num_inputs() == 2 {
        let size: i32 = ctx.scalar_input(1)?;
        ensure!(size > 0, "fixed_length ({size}) must be greater than zero");
        size as usize
    } else {
        let size = texts.first().map_or(0, Bytes::len);
        if let Some(at) = texts.iter().position(|text| text.len() != size) {
            bail!(
                InvalidArgument,
                "DecodeRaw requires input strings to all be the same size, but element {at} has size {} != {size}",
                texts[at].len()
            );
        }
        size
    };
    let width = dtype.size();
    ensure!(
        size % width == 0,
        "Input to DecodeRaw has length {size} that is not a multiple of {width}, the size of {dtype}"
    );
    let mut output = Tensor::zeros(DType::U8, [texts.len(), size])?;
    for (row, text) in output.bytes_mut()?.chunks_exact_mut(size.max(1)).zip(texts) {
        let common = size.min(text.len());
        row[..common].copy_from_slice(&text[..common]);
    }
    if is_little != cfg!(target_endian = "little") {
        output
            .bytes_mut()?
            .chunks_exact_mut(if dtype.is_complex() { width / 2 } else { width })
            .for_each(<[u8]>::reverse);
    }
    output.bitcast(dtype, ctx.input(0).shape().inserted(ctx.input(0).rank(), size / width))
}

fn decompress(
    ctx: &Context<'_>,
    compression: Compression,
    bytes: &Bytes,
    output: &mut Strings,
) -> Result<()> {
    let mut reader = compression.reader(std::io::Cursor::new(bytes.clone()));
    loop {
        ctx.step().check()?;
        let chunk = reader
            .fill_buf()
            .map_err(|cause| error!(DataLoss, "the compressed string is corrupt: {cause}"))?;
        let len = chunk.len();
        if len == 0 {
            return Ok(());
        }
        output.append(chunk)?;
        reader.consume(len);
    }
}
