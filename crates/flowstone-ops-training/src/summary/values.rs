//! From tensors to the entries of a summary. Inputs go by name, since the ops order them differently.

use std::sync::{Arc, LazyLock};

use flowstone_formats::image::encode_png;
use flowstone_formats::proto::HistogramProto;
use flowstone_formats::proto::summary::value::Value as Content;
use flowstone_formats::proto::summary::{Audio, Image, Value};
use flowstone_formats::{Codec, decode_message};
use flowstone_runtime::Function;
use flowstone_runtime::graph::{Body, Library};
use flowstone_runtime::prelude::*;

/// The upper ends of TensorFlow's histogram buckets, each a tenth wider than the one before.
static BUCKET_LIMITS: LazyLock<Vec<f64>> = LazyLock::new(|| {
    let growing = std::iter::successors(Some(1e-12), |limit| Some(limit * 1.1));
    let positive: Vec<f64> = growing.take_while(|&limit| limit < 1e20).chain([f64::MAX]).collect();
    positive.iter().rev().map(|limit| -limit).chain([0.0]).chain(positive.iter().copied()).collect()
});

pub(super) fn text(ctx: &Context<'_>, input: &str) -> Result<String> {
    let bytes: Bytes = ctx.scalar_input(ctx.operation().input_range(input)?.start)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn entry(tag: String, content: Content) -> Value {
    Value { tag, value: Some(content), ..Value::default() }
}

pub(super) fn scalars(ctx: &Context<'_>) -> Result<Vec<Value>> {
    let [tags, values] = [2, 1].map(|from_end| ctx.input(ctx.num_inputs() - from_end));
    let (left, right) = (tags.shape(), values.shape());
    ensure!(left == right, "tags and values are not the same shape: {left} != {right}");
    let scalar = |(tag, value): (&Bytes, f64)| {
        entry(String::from_utf8_lossy(tag).into(), Content::SimpleValue(value as f32))
    };
    Ok(tags.as_slice()?.iter().zip(values.to_f64s()?).map(scalar).collect())
}

pub(super) fn histogram(ctx: &Context<'_>) -> Result<Vec<Value>> {
    let (tag, limits) = (text(ctx, "tag")?, &*BUCKET_LIMITS);
    let mut histogram = HistogramProto { min: f64::MAX, max: f64::MIN, ..Default::default() };
    let mut counts = vec![0.0; limits.len()];
    for value in ctx.named_input("values")?.to_f64s()? {
        let kind = if value.is_nan() { "Nan" } else { "Infinity" };
        ensure!(value.is_finite(), "{kind} in summary histogram for: {tag}");
        counts[limits.partition_point(|&limit| limit <= value).min(limits.len() - 1)] += 1.0;
        (histogram.min, histogram.max) = (histogram.min.min(value), histogram.max.max(value));
        histogram.num += 1.0;
        histogram.sum += value;
        histogram.sum_squares += value * value;
    }
    // A run of empty buckets becomes one.
    let is_kept = |&at: &usize| counts[at] > 0.0 || counts.get(at + 1) != Some(&0.0);
    (histogram.bucket_limit, histogram.bucket) =
        (0..limits.len()).filter(is_kept).map(|at| (limits[at], counts[at])).unzip();
    Ok(vec![entry(tag, Content::Histo(histogram))])
}

/// One entry for each of the first few rows of the `tensor` input.
fn each_row(
    ctx: &Context<'_>,
    kind: &str,
    limit: &str,
    content: &dyn Fn(Tensor) -> Result<Content>,
) -> Result<Vec<Value>> {
    let (tag, batch, limit) =
        (text(ctx, "tag")?, ctx.named_input("tensor")?, ctx.operation().attr(limit)?);
    let one = |row: usize| {
        let tag = if limit > 1 { format!("{tag}/{kind}/{row}") } else { format!("{tag}/{kind}") };
        Ok(entry(tag, content(batch.row(row)?)?))
    };
    (0..batch.shape()[0].min(limit)).map(one).collect()
}

pub(super) fn images(ctx: &Context<'_>) -> Result<Vec<Value>> {
    let shape = ctx.named_input("tensor")?.shape();
    let &[_, height, width, channels @ (1 | 3 | 4)] = &shape[..] else {
        bail!(InvalidArgument, "Tensor must be 4-D with last dim 1, 3, or 4, not {shape}");
    };
    let bad_color =
        ctx.named_input("bad_color").cloned().or_else(|_| ctx.operation().attr("bad_color"))?;
    let bad_color = bad_color.as_slice::<u8>()?;
    ensure!(bad_color.len() >= channels, "bad_color must have at least {channels} elements");
    each_row(ctx, "image", "max_images", &|image| {
        let pixels = if image.dtype() == DType::U8 {
            image
        } else {
            to_pixels(&image, &bad_color[..channels])?
        };
        let [height, width, colorspace] = [height, width, channels].map(|size| size as i32);
        let encoded_image_string = encode_png(&pixels, -1)?.into();
        Ok(Content::Image(Image { height, width, colorspace, encoded_image_string }))
    })
}

/// Stretches an image over the range of a byte, with zero in the middle if any value is negative.
fn to_pixels(image: &Tensor, bad_color: &[u8]) -> Result<Tensor> {
    let values = image.to_f64s()?;
    let is_finite = |pixel: &&[f64]| pixel.iter().all(|value| value.is_finite());
    let finite = || values.chunks(bad_color.len()).filter(is_finite).flatten();
    let largest = finite().fold(0f64, |largest, value| largest.max(value.abs())) as f32;
    let (span, offset) =
        if finite().any(|&value| value < 0.0) { (127.0, 128.0) } else { (255.0, 0.0) };
    let scale = if largest < 1e-6 { 0.0 } else { span / largest };
    let convert = |pixel: &[f64]| match is_finite(&pixel) {
        true => pixel.iter().map(|&value| (value as f32 * scale + offset) as u8).collect(),
        false => bad_color.to_vec(),
    };
    Tensor::from_slice(
        image.shape(),
        &values.chunks(bad_color.len()).flat_map(convert).collect::<Vec<_>>(),
    )
}

pub(super) fn audio(ctx: &Context<'_>) -> Result<Vec<Value>> {
    let shape = ctx.named_input("tensor")?.shape();
    ensure!(matches!(shape.rank(), 2 | 3), "Tensor must be 3-D or 2-D, got: {shape}");
    let sample_rate: f32 = match ctx.named_input("sample_rate") {
        Ok(rate) => rate.to_scalar()?,
        Err(_) => ctx.operation().attr("sample_rate")?,
    };
    ensure!(sample_rate > 0.0, "sample_rate must be > 0, got {sample_rate}");
    let (frames, channels, encoder) =
        (shape[1], shape.get(2).copied().unwrap_or(1), wav_encoder()?);
    each_row(ctx, "audio", "max_outputs", &|clip| {
        let inputs =
            vec![clip.reshape([frames, channels])?, (sample_rate.round().max(1.0) as i32).into()];
        Ok(Content::Audio(Audio {
            sample_rate,
            num_channels: channels as i64,
            length_frames: frames as i64,
            encoded_audio_string: ctx.step().call(&encoder, inputs)?[0].to_scalar()?,
            content_type: "audio/wav".into(),
        }))
    })
}

/// `EncodeWav`, which belongs to another family of ops.
fn wav_encoder() -> Result<Function> {
    let mut graph = Graph::new();
    let clip = graph.placeholder("clip", DType::F32, PartialShape::UNKNOWN)?;
    let arguments = vec![clip, graph.placeholder("rate", DType::I32, [])?];
    let results = vec![graph.apply("EncodeWav", &arguments)?];
    let mut library = Library::default();
    library.add_function(
        Body { graph, arguments, results, control_results: vec![] }.to_function("encode")?,
    )?;
    Function::new(&Arc::new(library), FuncRef::new("encode"))
}

pub(super) fn tensor(ctx: &Context<'_>) -> Result<Vec<Value>> {
    let content = Content::Tensor(ctx.named_input("tensor")?.to_proto()?);
    if ctx.num_inputs() == 1 {
        return Ok(vec![Value {
            node_name: ctx.node_name().into(),
            ..entry(String::new(), content)
        }]);
    }
    let metadata = Some(decode_message(ctx.scalar_input(ctx.num_inputs() - 1)?)?);
    Ok(vec![Value { metadata, ..entry(text(ctx, "tag")?, content) }])
}
