//! Uncompressed Windows bitmaps.

use flowstone_tensor::{DType, Result, Tensor, ensure};

use super::{checked_size, convert_pixel};

const HEADER_BYTES: usize = 34;
/// The values of the `compression` field that mean none.
const UNCOMPRESSED: [i32; 2] = [0, 3];

/// Decodes 8, 24 or 32 bits a pixel into `channels` (0 for the file's own) uint8 channels. As in
/// TensorFlow, 8 bits are a grey level, whatever the palette says.
pub fn decode_bmp(bytes: &[u8], channels: usize) -> Result<Tensor> {
    let length = bytes.len();
    ensure!(length >= HEADER_BYTES, "Incomplete bmp content: it has only {length} bytes");
    ensure!(channels <= 4, "channels must be from 0 to 4, got {channels}");
    let field = |at: usize| i32::from_le_bytes(std::array::from_fn(|byte| bytes[at + byte]));
    let (start, width, height, bits) = (field(10), field(18), field(22), field(28) & 0xffff);
    ensure!([8, 24, 32].contains(&bits), "a BMP must have 8, 24 or 32 bits a pixel, got {bits}");
    ensure!(UNCOMPRESSED.contains(&field(30)), "a compressed BMP is not supported");
    ensure!(start >= 0 && width > 0 && height != 0, "the BMP's header is malformed");
    let (stored, width, rows) = (bits as usize / 8, width as usize, height.unsigned_abs() as usize);
    let shape = [rows, width, if channels == 0 { stored } else { channels }];
    checked_size(&shape)?;
    let stride = (width * stored).next_multiple_of(4);
    let end = start as usize + (rows - 1) * stride + width * stored;
    ensure!(length >= end, "Incomplete bmp content: it has {length} bytes, and needs {end}");
    let mut image = Tensor::scratch(DType::U8, shape)?;
    for (y, row) in image.bytes_mut()?.chunks_mut(width * shape[2]).enumerate() {
        let y = if height > 0 { rows - 1 - y } else { y };
        let source = bytes[start as usize + y * stride..].chunks(stored);
        for (to, from) in row.chunks_mut(shape[2]).zip(source) {
            let (mut pixel, mut converted) = ([0; 4], [0; 4]);
            pixel.iter_mut().zip(from).for_each(|(sample, &byte)| *sample = byte.into());
            pixel[..stored.min(3)].reverse();
            convert_pixel(&pixel[..stored], &mut converted[..to.len()], 255);
            to.iter_mut().zip(converted).for_each(|(byte, sample)| *byte = sample as u8);
        }
    }
    Ok(image)
}
