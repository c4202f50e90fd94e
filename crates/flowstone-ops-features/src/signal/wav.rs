//! WAV files of 16-bit PCM samples, the only kind that TensorFlow reads and writes.

use crate::prelude::*;

const FULL_SCALE: f32 = 32768.0;
const PCM: u16 = 1;
const EXTENSIBLE: u16 = 0xfffe;
const HEADER_SIZE: u32 = 44;

pub(crate) fn register(registry: &mut Registry) {
    pure(
        registry,
        "DecodeWav",
        |node| Ok(vec![PartialShape::new(desired(node)?), [].into()]),
        |node| {
            let desired = desired(node)?;
            kernel(move |ctx| decode(&ctx.scalar_input::<Bytes>(0)?, desired))
        },
    );
    pure(registry, "EncodeWav", shapes::scalar, |_| {
        kernel(|ctx| encode(ctx.input_of_rank(0, 2)?, ctx.scalar_input(1)?))
    });
}

/// The numbers of samples and channels to give, where they aren't the file's.
fn desired(node: &Operation) -> Result<[Option<usize>; 2]> {
    let sizes: [i64; 2] = [node.attr("desired_samples")?, node.attr("desired_channels")?];
    ensure!(
        sizes.iter().all(|&size| size >= -1),
        "desired_samples and desired_channels must be -1 or more, got {sizes:?}"
    );
    Ok(sizes.map(|size| size.try_into().ok()))
}

/// The `fmt ` chunk and the `data` chunk that follows it.
fn chunks(file: &[u8]) -> Result<(&[u8], &[u8])> {
    let is_wav = file.starts_with(b"RIFF") && file.get(8..12) == Some(b"WAVE");
    ensure!(
        is_wav,
        "Header mismatch: expected a RIFF WAVE file, but it starts with '{}'",
        file[..file.len().min(12)].escape_ascii()
    );
    let (mut rest, mut format) = (&file[12..], None);
    while let Some((&[a, b, c, d, ref size @ ..], after)) = rest.split_first_chunk::<8>() {
        let (name, size) = ([a, b, c, d], u32::from_le_bytes(*size) as usize);
        ensure!(
            size <= after.len(),
            "the WAV file is truncated: its '{}' chunk has {} of {size} bytes",
            name.escape_ascii(),
            after.len()
        );
        match (&name, format) {
            (b"fmt ", _) => format = Some(&after[..size]),
            (b"data", Some(format)) => return Ok((format, &after[..size])),
            _ => {}
        }
        rest = after.get(size.next_multiple_of(2)..).unwrap_or_default();
    }
    bail!(
        InvalidArgument,
        "No {} chunk found in WAV",
        if format.is_some() { "data" } else { "format" }
    )
}

fn decode(file: &[u8], [length, width]: [Option<usize>; 2]) -> Result<Vec<Tensor>> {
    let (format, data) = chunks(file)?;
    let words: Vec<u16> =
        format.as_chunks().0.iter().take(20).map(|&word| u16::from_le_bytes(word)).collect();
    let [encoding, channels, rate_low, rate_high, _, _, _, bits, ..] = words[..] else {
        bail!(
            InvalidArgument,
            "Bad format chunk size for WAV: Expected 16 or more, but got {}",
            format.len()
        );
    };
    let encoding =
        if encoding == EXTENSIBLE { words.get(12).copied().unwrap_or(encoding) } else { encoding };
    ensure!(encoding == PCM, "Bad audio format for WAV: Expected 1 (PCM), but got {encoding}");
    ensure!(bits == 16, "Can only read 16-bit WAV files, but received {bits}");
    ensure!(channels > 0, "Bad number of channels for WAV: Expected at least 1, but got 0");
    let frames = data.as_chunks::<2>().0.chunks_exact(channels.into());
    let width = width.unwrap_or(channels.into());
    let mut audio = Tensor::zeros(DType::F32, [length.unwrap_or(frames.len()), width])?;
    for (output, frame) in audio.as_mut_slice::<f32>()?.chunks_exact_mut(width.max(1)).zip(frames) {
        for (channel, output) in output.iter_mut().enumerate() {
            *output =
                f32::from(i16::from_le_bytes(frame[channel.min(frame.len() - 1)])) / FULL_SCALE;
        }
    }
    Ok(vec![audio, Tensor::scalar(i32::from(rate_high) << 16 | i32::from(rate_low))])
}

fn encode(audio: &Tensor, sample_rate: i32) -> Result<Tensor> {
    let channels = audio.shape()[1];
    ensure!(sample_rate > 0, "sample_rate must be positive, got: {sample_rate}");
    ensure!(
        (1..=u16::MAX.into()).contains(&channels),
        "num_channels must be in (0, 2^16), got: {channels}"
    );
    ensure!(
        audio.len() <= (u32::MAX - HEADER_SIZE) as usize / 2,
        "{} samples do not fit in a WAV file",
        audio.len()
    );
    let (size, channels, rate) = (2 * audio.len() as u32, channels as u32, sample_rate as u32);
    let name = |name: &[u8; 4]| u32::from_le_bytes(*name);
    let riff = [name(b"RIFF"), size + HEADER_SIZE - 8, name(b"WAVE")];
    let format = [
        name(b"fmt "),
        16,
        u32::from(PCM) | channels << 16,
        rate,
        rate.wrapping_mul(2 * channels),
        (2 * channels) & 0xffff | 16 << 16,
    ];
    let mut file = Strings::default();
    riff.iter()
        .chain(&format)
        .chain(&[name(b"data"), size])
        .try_for_each(|word| file.append(&word.to_le_bytes()))?;
    audio.as_slice::<f32>()?.iter().try_for_each(|sample| {
        file.append(&((sample * FULL_SCALE).round() as i16).to_le_bytes())
    })?;
    file.end()?;
    file.into_tensor([])
}
