//! Decoding and encoding JPEG, PNG, GIF and BMP images.

use flowstone_formats::image::{self, Format, JpegEncoding, JpegOptions};
use flowstone_runtime::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    for op in
        ["DecodeImage", "DecodeJpeg", "DecodeAndCropJpeg", "DecodePng", "DecodeGif", "DecodeBmp"]
    {
        registry
            .op(op)
            .effects(Effects::Pure)
            .shape(decoded_shape)
            .kernel(Cpu, [], |node| Decoder::of(node));
    }
    registry.op("ExtractJpegShape").effects(Effects::Pure).shape(|_| Ok(vec![[3].into()])).compute(
        [],
        |ctx| {
            let dims = image::jpeg_shape(&ctx.scalar_input::<Bytes>(0)?)?.map(|dim| dim as i64);
            ctx.set_output(0, Tensor::from_i64s(ctx.output_dtype(0), [3], &dims)?)
        },
    );
    registry.op("EncodeJpeg").effects(Effects::Pure).shape(shape::scalar).kernel(
        Cpu,
        [],
        encode_jpeg,
    );
    registry.op("EncodeJpegVariableQuality").effects(Effects::Pure).shape(shape::scalar).compute(
        [],
        |ctx| {
            let encoding = JpegEncoding {
                quality: quality(ctx.scalar_input::<i32>(1)?.into())?,
                ..Default::default()
            };
            ctx.set_output(0, Bytes::from(image::encode_jpeg(ctx.input(0), &encoding)?).into())
        },
    );
    registry.op("EncodePng").effects(Effects::Pure).shape(encoded_shape).kernel(
        Cpu,
        [],
        encode_png,
    );
}

/// As in TensorFlow, the file decides the format, and the op only the output's rank and type.
struct Decoder {
    options: JpegOptions,
    /// Whether a GIF keeps its axis of frames.
    animated: bool,
}

impl Decoder {
    fn of(node: &Operation) -> Result<Decoder> {
        let (attrs, is_gif) = (node.attrs(), node.op() == "DecodeGif");
        let channels = attrs.optional("channels")?.unwrap_or(3);
        ensure!(matches!(channels, 0 | 1 | 3 | 4), "channels must be 0, 1, 3 or 4, got {channels}");
        let accurate_dct = match attrs.optional("dct_method")?.unwrap_or("") {
            "" | "INTEGER_FAST" => false,
            "INTEGER_ACCURATE" => true,
            other => bail!(
                InvalidArgument,
                "dct_method must be INTEGER_FAST or INTEGER_ACCURATE, not '{other}'"
            ),
        };
        let options = JpegOptions {
            channels,
            ratio: attrs.optional("ratio")?.unwrap_or(1),
            fancy_upscaling: attrs.optional("fancy_upscaling")?.unwrap_or(true),
            try_recover_truncated: attrs.optional("try_recover_truncated")?.unwrap_or(false),
            accurate_dct,
        };
        Ok(Decoder { options, animated: attrs.optional("expand_animations")?.unwrap_or(is_gif) })
    }

    fn decode(&self, op: &str, bytes: &[u8], dtype: DType) -> Result<Tensor> {
        let Some(format) = Format::of(bytes) else {
            bail!(
                InvalidArgument,
                "Unknown image file format in {} bytes. One of JPEG, PNG, GIF, BMP required.",
                bytes.len()
            );
        };
        let suits = match op {
            "DecodeImage" => true,
            "DecodeAndCropJpeg" => format == Format::Jpeg,
            _ => (op == "DecodeBmp") == (format == Format::Bmp),
        };
        ensure!(suits, "{op} cannot decode a {format:?} file: use DecodeImage");
        let channels = self.options.channels;
        let still = match format {
            Format::Jpeg => image::decode_jpeg(bytes, &self.options)?,
            Format::Png => image::decode_png(
                bytes,
                channels,
                if dtype == DType::U8 { dtype } else { DType::U16 },
            )?,
            Format::Bmp => image::decode_bmp(bytes, channels)?,
            Format::Gif => {
                ensure!(
                    channels == 0 || channels == 3,
                    "channels must be 0 or 3 for a GIF, got {channels}"
                );
                let frames = image::decode_gif(bytes)?;
                let count = frames.shape()[0];
                ensure!(
                    self.animated || count == 1 || op == "DecodeImage",
                    "{op} cannot decode a GIF of {count} frames: use DecodeGif"
                );
                return if self.animated { Ok(frames) } else { frames.row(0) };
            }
        };
        let shape =
            if op == "DecodeGif" { still.shape().inserted(0, 1) } else { still.shape().clone() };
        still.reshape(shape)
    }
}

impl Kernel for Decoder {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        let dtype = ctx.output_dtype(0);
        let mut pixels =
            self.decode(ctx.operation().op(), &ctx.scalar_input::<Bytes>(0)?, dtype)?;
        if ctx.num_inputs() == 2 {
            pixels = crop(&pixels, &ctx.input(1).to_shape()?)?;
        }
        let pixels = match (pixels.dtype(), dtype) {
            (DType::U8, DType::U16) => rescale(&pixels, |x: u8| u16::from(x) << 8)?,
            (DType::U8, DType::F32) => rescale(&pixels, |x: u8| f32::from(x) * (1.0 / 255.0))?,
            (DType::U16, DType::F32) => rescale(&pixels, |x: u16| f32::from(x) * (1.0 / 65535.0))?,
            _ => pixels,
        };
        ctx.set_output(0, pixels)
    }
}

fn rescale<A: Element + Copy, B: Element>(
    pixels: &Tensor,
    convert: impl Fn(A) -> B,
) -> Result<Tensor> {
    let mut out = Tensor::scratch(B::DTYPE, pixels.shape())?;
    out.as_mut_slice()?.iter_mut().zip(pixels.as_slice()?).for_each(|(out, &x)| *out = convert(x));
    Ok(out)
}

fn crop(pixels: &Tensor, window: &Shape) -> Result<Tensor> {
    let dims = pixels.shape();
    let [top, left, height, width] = window[..] else {
        bail!(InvalidArgument, "crop_window must have four elements, got {window}")
    };
    ensure!(
        height * width > 0 && top + height <= dims[0] && left + width <= dims[1],
        "crop_window {window} is not inside an image of shape {dims}"
    );
    let (mut out, len) =
        (Tensor::scratch(pixels.dtype(), [height, width, dims[2]])?, width * dims[2]);
    (0..height).try_for_each(|row| {
        out.copy_from(row * len, pixels, ((top + row) * dims[1] + left) * dims[2], len)
    })?;
    Ok(out)
}

fn decoded_shape(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    let decoder = Decoder::of(node)?;
    let channels = Some(decoder.options.channels).filter(|&channels| channels != 0);
    Ok(vec![match node.op() {
        "DecodeGif" => PartialShape::new([None, None, None, channels]),
        _ if decoder.animated => PartialShape::UNKNOWN,
        _ => PartialShape::new([None, None, channels]),
    }])
}

fn quality(value: i64) -> Result<u8> {
    ensure!((0..=100).contains(&value), "quality must be in [0,100], got {value}");
    Ok(value as u8)
}

fn encode_jpeg(node: &Build<'_>) -> Result<impl Kernel + use<>> {
    let density = |name| {
        let value: i64 = node.attr(name)?;
        u16::try_from(value)
            .map_err(|_| error!(InvalidArgument, "{name} must be in [0,65535], got {value}"))
    };
    let encoding = JpegEncoding {
        quality: quality(node.attr("quality")?)?,
        progressive: node.attr("progressive")?,
        optimize_size: node.attr("optimize_size")?,
        chroma_downsampling: node.attr("chroma_downsampling")?,
        density_per_cm: node.attr::<&str>("density_unit")? == "cm",
        density: [density("x_density")?, density("y_density")?],
        xmp_metadata: node.attr::<Bytes>("xmp_metadata")?.into(),
    };
    let format: String = node.attr("format")?;
    Ok(move |ctx: &mut Context<'_>| {
        let pixels = ctx.input_of_rank(0, 3)?;
        let channels = pixels.shape()[2];
        ensure!(
            matches!((&format[..], channels), ("", _) | ("grayscale", 1) | ("rgb", 3)),
            "format '{format}' does not suit {channels} channels"
        );
        ctx.set_output(0, Bytes::from(image::encode_jpeg(pixels, &encoding)?).into())
    })
}

fn encode_png(node: &Build<'_>) -> Result<impl Kernel + use<>> {
    let level: i64 = node.attr("compression")?;
    ensure!((-1..=9).contains(&level), "compression should be in [-1,9], got {level}");
    Ok(move |ctx: &mut Context<'_>| {
        let (images, shape) = (ctx.input(0), ctx.input(0).shape());
        ensure!(
            shape.len() >= 3 && !images.is_empty(),
            "images must be at least 3-dimensional and not empty, got {shape}"
        );
        let (batch, dims) = shape.split_at(shape.len() - 3);
        let mut files = Tensor::zeros(DType::String, batch)?;
        for (index, file) in files.as_mut_slice::<Bytes>()?.iter_mut().enumerate() {
            *file = image::encode_png(
                &images.view(index * dims.iter().product::<usize>(), dims)?,
                level,
            )?
            .into();
        }
        ctx.set_output(0, files)
    })
}

fn encoded_shape(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    let batch =
        |dims: &[Option<usize>]| PartialShape::new(dims[..dims.len().saturating_sub(3)].to_vec());
    Ok(node.input(0).dims().map(batch).into_iter().collect())
}

#[cfg(test)]
mod tests {
    use flowstone_runtime::case_table::tensor;
    use flowstone_runtime::testing::{Harness, assert_close, attrs};

    use super::*;

    #[test]
    fn the_file_decides_the_format_and_the_op_the_output() {
        let harness = Harness::new(register);
        let files = harness
            .eval("EncodePng", attrs! {}, [tensor("uint8[2,1,2,1] [9, 9, 51, 255]")])
            .unwrap();
        let decode = |op, attrs| {
            harness.eval(op, attrs, [files.row(1).unwrap()]).map_err(|error| error.code())
        };
        assert_eq!(decode("DecodeJpeg", attrs! {}), Ok(tensor("uint8[1,2,1] [51, 255]")));
        assert_eq!(
            decode("DecodeGif", attrs! {}),
            Ok(tensor("uint8[1,1,2,3] [51, 51, 51, 255, 255, 255]"))
        );
        assert_close(
            &decode("DecodeImage", attrs! { dtype: DType::F32 }).unwrap(),
            &tensor("float32[1,2,1] [0.2, 1]"),
            1e-6,
        );
        assert_eq!(decode("DecodeBmp", attrs! {}), Err(Code::InvalidArgument));
        assert_eq!(decode("DecodePng", attrs! { channels: 2 }), Err(Code::InvalidArgument));
        assert!(harness.eval("DecodeImage", attrs! {}, ["<html>".into()]).is_err());
    }

    #[test]
    fn a_crop_is_part_of_the_whole_image() {
        let harness = Harness::new(register);
        let file = harness.eval("EncodeJpeg", attrs! {}, [tensor("uint8[9,8,3] ..")]).unwrap();
        assert_eq!(
            harness.eval("ExtractJpegShape", attrs! {}, [file.clone()]),
            Ok([9, 8, 3].into())
        );
        let whole = harness.eval("DecodeJpeg", attrs! {}, [file.clone()]).unwrap();
        let crop = |window: [i32; 4]| {
            harness.eval("DecodeAndCropJpeg", attrs! {}, [file.clone(), window.into()])
        };
        assert_eq!(crop([4, 2, 1, 5]), whole.view((4 * 8 + 2) * 3, [1, 5, 3]));
        assert!(crop([4, 4, 1, 5]).is_err() && crop([0, 0, 0, 1]).is_err());
    }
}
