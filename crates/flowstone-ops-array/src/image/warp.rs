//! `ImageProjectiveTransform`: sampling images through a homography.

use super::{from_f32, image_dims, set_from_f32, size_input, sized_rule, to_f32};
use crate::prelude::*;
use crate::runs::{SKIPPED, Update, take_runs};

pub(super) fn register(registry: &mut Registry) {
    for op in ["ImageProjectiveTransformV2", "ImageProjectiveTransformV3"] {
        pure(registry, op, sized_rule::<2>).kernel(Cpu, [], transform);
    }
}

/// Maps a coordinate onto an axis of the given size, or leaves it outside.
type Border = fn(f32, f32) -> f32;

fn clamp(at: f32, len: f32) -> f32 {
    at.min(len - 1.0).max(0.0)
}

fn reflect(at: f32, len: f32) -> f32 {
    let turn = at % (2.0 * len);
    let reflected = match turn {
        _ if turn < -len => turn + 2.0 * len,
        _ if at < 0.0 => -turn - 1.0,
        _ if turn >= len => 2.0 * len - turn - 1.0,
        _ => turn,
    };
    clamp(reflected, len)
}

/// As in TensorFlow, turns are counted in lengths of `len - 1` but made in lengths of `len`.
fn wrap(at: f32, len: f32) -> f32 {
    let turns = (at / (len - 1.0)).trunc();
    let wrapped = match at {
        ..0.0 => at + len * (1.0 - turns),
        _ if at > len - 1.0 => at - len * turns,
        _ => at,
    };
    clamp(wrapped, len)
}

struct Warp<'a> {
    transforms: &'a [[f32; 8]],
    border: Border,
    dims: [usize; 4],
    size: [usize; 2],
}

/// `f32::floor` is a call to the C library on the oldest x86-64.
#[inline]
fn floor(x: f32) -> f32 {
    let truncated = x as i64 as f32;
    if truncated > x { truncated - 1.0 } else { truncated }
}

impl Warp<'_> {
    /// The source's `[y, x]` for each pixel of an output row, which counts through the batch.
    fn sources(&self, row: usize) -> impl Iterator<Item = Option<[f32; 2]>> {
        let t = &self.transforms[(row / self.size[0]).min(self.transforms.len() - 1)];
        let (y, [height, width]) =
            ((row % self.size[0]) as f32, [1, 2].map(|axis| self.dims[axis] as f32));
        (0..self.size[1] as i32).map(move |column| {
            let x = column as f32;
            let projection = t[6] * x + t[7] * y + 1.0;
            let along = |t: &[f32], len: f32| match (t[0] * x + t[1] * y + t[2]) / projection {
                at if at >= 0.0 && at <= len - 1.0 => at,
                at => (self.border)(at, len),
            };
            (projection != 0.0).then(|| [along(&t[3..], height), along(t, width)])
        })
    }

    /// The index in its image of the pixel at these coordinates, if there is one.
    #[inline]
    fn pixel(&self, y: i64, x: i64) -> Option<usize> {
        let ([_, height, width, _], y, x) = (self.dims, y as usize, x as usize);
        (y < height && x < width).then(|| y * width + x)
    }

    fn first_pixel(&self, row: usize) -> usize {
        row / self.size[0] * self.dims[1] * self.dims[2]
    }

    fn nearest(&self, images: &Tensor, fill: f32, shape: Shape) -> Result<Tensor> {
        let (mut picks, channels) = (Vec::new(), shape[3]);
        for row in 0..shape[0] * shape[1] {
            let first = self.first_pixel(row);
            let known =
                self.sources(row).map(|source| source.filter(|[y, x]| !y.is_nan() && !x.is_nan()));
            let pixels = known.map(|source| {
                source.and_then(|[y, x]| self.pixel(y.round() as i64, x.round() as i64))
            });
            picks.extend(pixels.map(|pixel| pixel.map_or(SKIPPED, |pixel| first + pixel)));
        }
        let mut out = take_runs(images, channels, &picks, shape)?;
        let outside: Vec<_> = (0..picks.len()).filter(|&pixel| picks[pixel] == SKIPPED).collect();
        let fill = from_f32(Tensor::filled([channels], fill)?, images.dtype())?;
        Update::Assign.scatter(&mut out, channels, &outside, &fill)?;
        Ok(out)
    }

    fn bilinear(&self, pixels: &[f32], fill: f32, out: &mut [f32]) {
        let channels = self.dims[3];
        let (len, outside) = (self.size[1] * channels, vec![fill; channels]);
        pool::for_each_rows(out, len, 16 * len, &|first, out| {
            for (out, row) in out.chunks_exact_mut(len).zip(first..) {
                let image = &pixels[self.first_pixel(row) * channels..];
                let corner = |y, x| {
                    self.pixel(y, x).map_or(&outside[..], |at| &image[at * channels..][..channels])
                };
                for (out, source) in out.chunks_exact_mut(channels).zip(self.sources(row)) {
                    let Some([y, x]) = source else {
                        out.fill(fill);
                        continue;
                    };
                    let (top, left) = (floor(y), floor(x));
                    let (bottom, right) = (top + 1.0, left + 1.0);
                    let (y0, x0, y1, x1) = (top as i64, left as i64, bottom as i64, right as i64);
                    let (a, b, c, d) =
                        (corner(y0, x0), corner(y0, x1), corner(y1, x0), corner(y1, x1));
                    for (i, out) in out.iter_mut().enumerate() {
                        let across = |near: f32, far: f32| (right - x) * near + (x - left) * far;
                        *out = (bottom - y) * across(a[i], b[i]) + (y - top) * across(c[i], d[i]);
                    }
                }
            }
        });
    }
}

fn transform(node: &Build<'_>) -> Result<impl Kernel + use<>> {
    let border: Border = match node.attr("fill_mode")? {
        "CONSTANT" => |at, _| at,
        "NEAREST" => clamp,
        "REFLECT" => reflect,
        "WRAP" => wrap,
        other => bail!(
            InvalidArgument,
            "fill_mode must be CONSTANT, NEAREST, REFLECT or WRAP, not '{other}'"
        ),
    };
    let nearest = match node.attr("interpolation")? {
        "NEAREST" => true,
        "BILINEAR" => false,
        other => bail!(InvalidArgument, "interpolation must be NEAREST or BILINEAR, not '{other}'"),
    };
    Ok(move |ctx: &mut Context<'_>| {
        let (images, dims, transforms, size) =
            (ctx.input(0), image_dims(ctx, 0)?, ctx.input(1), size_input(ctx, 2)?);
        let shape = transforms.shape();
        ensure!(
            *shape == [1, 8] || *shape == [dims[0], 8],
            "transforms must have shape [1,8] or [{},8], got {shape}",
            dims[0]
        );
        let fill = if ctx.num_inputs() == 4 { ctx.scalar_input::<f32>(3)? } else { 0.0 };
        let warp = Warp { transforms: transforms.as_slice()?.as_chunks().0, border, dims, size };
        let mut out = Tensor::scratch(DType::F32, [dims[0], size[0], size[1], dims[3]])?;
        if out.is_empty() {
            return set_from_f32(ctx, out);
        }
        if nearest {
            return ctx.set_output(0, warp.nearest(images, fill, out.shape().clone())?);
        }
        // The fill is rounded to the images' type before it is blended.
        let fill = to_f32(&from_f32(fill.into(), images.dtype())?)?.to_scalar()?;
        warp.bilinear(to_f32(images)?.as_slice()?, fill, out.as_mut_slice()?);
        set_from_f32(ctx, out)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warps() {
        check(
            "ImageProjectiveTransformV3 interpolation=BILINEAR | float32[1,1,3,1] .. | float32 [[1, 0, 0.5, 0, 1, 0, 0, 0]] | int32 [1, 3] | float32 8 => float32[1,1,3,1] [0.5, 1.5, 5]
             ImageProjectiveTransformV3 interpolation=NEAREST | uint8[1,2,2,1] .. | float32 [[0, 1, 0, 1, 0, 0, 0, 0]] | int32 [2, 3] | float32 8 => uint8[1,2,3,1] [0, 2, 8, 1, 3, 8]
             ImageProjectiveTransformV2 interpolation=NEAREST fill_mode=REFLECT | int32[1,1,3,1] .. | float32 [[1, 0, -2, 0, 1, 0, 0, 0]] | int32 [1, 7] => int32[1,1,7,1] [1, 0, 0, 1, 2, 2, 1]
             ImageProjectiveTransformV2 interpolation=NEAREST fill_mode=WRAP | int32[1,1,3,1] .. | float32 [[1, 0, -2, 0, 1, 0, 0, 0]] | int32 [1, 7] => int32[1,1,7,1] [2, 2, 0, 1, 2, 0, 0]
             ImageProjectiveTransformV2 interpolation=NEAREST | int32[1,1,3,1] .. | float32[2,8] .. | int32 [1, 1] => INVALID_ARGUMENT",
        );
    }
}
