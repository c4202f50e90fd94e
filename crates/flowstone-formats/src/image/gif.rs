//! GIF animations.

use flowstone_tensor::{Budget, DType, Error, Result, Tensor, ensure, error};

use super::checked_size;

fn invalid(cause: gif::DecodingError) -> Error {
    error!(InvalidArgument, "Invalid GIF data: {cause}")
}

/// Decodes to uint8 `[frames, height, width, 3]`. As in TensorFlow, the largest frame sets the
/// size, and each frame is drawn over the one before it.
pub fn decode_gif(bytes: &[u8]) -> Result<Tensor> {
    let open = || gif::DecodeOptions::new().read_info(bytes).map_err(invalid);
    let (mut decoder, [mut frames, mut height, mut width]) = (open()?, [0; 3]);
    while let Some(frame) = decoder.next_frame_info().map_err(invalid)? {
        (height, width) = (height.max(frame.height.into()), width.max(frame.width.into()));
        frames += 1;
        checked_size(&[frames, height, width, 3])?;
    }
    ensure!(frames * height * width > 0, "the GIF has no pixels");
    let (mut decoder, frame_size) = (open()?, height * width * 3);
    let _charge = Budget::charge(height * width)?;
    let mut animation = Tensor::zeros(DType::U8, [frames, height, width, 3])?;
    let pixels = animation.bytes_mut()?;
    for start in (0..pixels.len()).step_by(frame_size) {
        let Some(frame) = decoder.next_frame_info().map_err(invalid)? else { break };
        let [top, left, columns] = [frame.top, frame.left, frame.width].map(usize::from);
        let transparent = frame.transparent;
        let mut indices = vec![0; decoder.buffer_size()];
        decoder.read_into_buffer(&mut indices).map_err(invalid)?;
        let palette = decoder.palette().map_err(invalid)?.as_chunks::<3>().0;
        pixels.copy_within(start.saturating_sub(frame_size)..start, start);
        for (at, &index) in indices.iter().enumerate() {
            let (y, x) = (top + at / columns, left + at % columns);
            if y < height && x < width && Some(index) != transparent {
                let colour = palette.get(usize::from(index));
                let colour =
                    colour.ok_or_else(|| error!(InvalidArgument, "no GIF colour {index}"))?;
                pixels[start + (y * width + x) * 3..][..3].copy_from_slice(colour);
            }
        }
    }
    Ok(animation)
}
