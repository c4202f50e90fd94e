//! PNG.

use std::io::Cursor;

use flowstone_tensor::{DType, Result, Tensor, bail, ensure, error};
use png::{BitDepth, ColorType, Transformations};

use super::{checked_size, convert_pixel, dimensions};

/// Decodes into `channels` (0 for the file's own) channels of uint8 or uint16.
pub fn decode_png(bytes: &[u8], channels: usize, dtype: DType) -> Result<Tensor> {
    ensure!(channels <= 4, "channels must be from 0 to 4, got {channels}");
    ensure!(matches!(dtype, DType::U8 | DType::U16), "a PNG holds uint8 or uint16, not {dtype}");
    let invalid = |cause| error!(InvalidArgument, "Invalid PNG data: {cause}");
    let mut decoder = png::Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let mut reader = decoder.read_info().map_err(invalid)?;
    let (info, (colour, depth)) = (reader.info(), reader.output_color_type());
    let (stored, sample_bytes) = (colour.samples(), if depth == BitDepth::Sixteen { 2 } else { 1 });
    let channels = match (channels, info.color_type) {
        (0, ColorType::Indexed) => stored,
        (0, own) => own.samples(),
        _ => channels,
    };
    let shape = [info.height as usize, info.width as usize, channels];
    let pixels = checked_size(&shape)? / channels;
    let mut raw = Tensor::zeros(DType::U8, [pixels * stored * sample_bytes])?;
    reader.next_frame(raw.bytes_mut()?).map_err(invalid)?;
    if (stored, sample_bytes, dtype) == (channels, 1, DType::U8) {
        return raw.reshape(shape);
    }
    let mut image = Tensor::scratch(dtype, shape)?;
    let targets = image.bytes_mut()?.chunks_mut(channels * dtype.size());
    for (from, to) in raw.bytes()?.chunks(stored * sample_bytes).zip(targets) {
        let (mut pixel, mut converted) = ([0; 4], [0; 4]);
        for (sample, bytes) in pixel.iter_mut().zip(from.chunks(sample_bytes)) {
            *sample = bytes.iter().fold(0, |sample, &byte| sample << 8 | u32::from(byte));
        }
        convert_pixel(&pixel[..stored], &mut converted[..channels], (1 << (8 * sample_bytes)) - 1);
        for (bytes, sample) in to.chunks_mut(dtype.size()).zip(converted) {
            let wide = if sample_bytes == 1 { sample * 257 } else { sample } as u16;
            bytes.copy_from_slice(&wide.to_le_bytes()[2 - bytes.len()..]);
        }
    }
    Ok(image)
}

/// Encodes 1 to 4 channels of uint8 or uint16, at a zlib `level` from 0 to 9, or -1 for the default.
pub fn encode_png(image: &Tensor, level: i64) -> Result<Vec<u8>> {
    let [height, width, channels] = dimensions(image)?;
    checked_size(image.shape())?;
    let colour = match channels {
        1 => ColorType::Grayscale,
        2 => ColorType::GrayscaleAlpha,
        3 => ColorType::Rgb,
        4 => ColorType::Rgba,
        _ => bail!(InvalidArgument, "image must have 1, 2, 3, or 4 channels, got {channels}"),
    };
    let (depth, samples): (_, Vec<u8>) = match image.dtype() {
        DType::U16 => (
            BitDepth::Sixteen,
            image.as_slice::<u16>()?.iter().flat_map(|v| v.to_be_bytes()).collect(),
        ),
        _ => (BitDepth::Eight, image.as_slice()?.to_vec()),
    };
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width as u32, height as u32);
    encoder.set_color(colour);
    encoder.set_depth(depth);
    encoder.set_deflate_compression(match level {
        -1 => png::DeflateCompression::default(),
        0 => png::DeflateCompression::NoCompression,
        1..=9 => png::DeflateCompression::Level(level as u8),
        _ => bail!(InvalidArgument, "compression should be in [-1,9], got {level}"),
    });
    let written = encoder.write_header().and_then(|mut writer| {
        writer.write_image_data(&samples)?;
        writer.finish()
    });
    written.map_err(|cause| error!(Internal, "PNG encoding failed: {cause}"))?;
    Ok(file)
}
