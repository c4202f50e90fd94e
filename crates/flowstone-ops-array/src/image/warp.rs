//! `ImageProjectiveTransform`: sampling images through a homography.

use super::{image_dims, set_from_f32, size_input, sized_rule, to_f32};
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

impl Warp<'_> {
    /// The source's `[y, x]` for a pixel of an output row, which counts through the batch.
    #[inline]
    fn source(&self, row: usize, column: usize) -> Option<[f32; 2]> {
        let t = &self.transforms[(row / self.size[0]).min(self.transforms.len() - 1)];
        let (y, x) = ((row % self.size[0]) as f32, column as f32);
        let projection = t[6] * x + t[7] * y + 1.0;
        let along = |t: &[f32], len: usize| {
            (self.border)((t[0] * x + t[1] * y + t[2]) / projection, len as f32)
        };
        (projection != 0.0).then(|| [along(&t[3..], self.dims[1]), along(t, self.dims[2])])
    }

    /// The index of the pixel at whole coordinates, if there is one.
    #[inline]
    fn pixel(&self, row: usize, y: f32, x: f32) -> Option<usize> {
        let [_, height, width, _] = self.dims;
        let inside = y >= 0.0 && x >= 0.0 && (y as usize) < height && (x as usize) < width;
        inside.then(|| (row / self.size[0] * height + y as usize) * width + x as usize)
    }

    fn nearest(&self, images: &Tensor, fill: f32, shape: Shape) -> Result<Tensor> {
        let (rows, channels) = (0..shape[0] * shape[1], shape[3]);
        let pick = |row, column| {
            self.source(row, column)
                .and_then(|[y, x]| self.pixel(row, y.round(), x.round()))
                .unwrap_or(SKIPPED)
        };
        let picks: Vec<_> =
            rows.flat_map(|row| (0..self.size[1]).map(move |column| pick(row, column))).collect();
        let mut out = take_runs(images, channels, &picks, shape)?;
        let outside: Vec<_> = (0..picks.len()).filter(|&pixel| picks[pixel] == SKIPPED).collect();
        Update::Assign.scatter(
            &mut out,
            channels,
            &outside,
            &super::from_f32(Tensor::filled([channels], fill)?, images.dtype())?,
        )?;
        Ok(out)
    }

    fn bilinear(&self, pixels: &[f32], fill: f32, out: &mut [f32]) {
        let channels = self.dims[3];
        let (len, outside) = (self.size[1] * channels, vec![fill; channels]);
        pool::for_each_rows(out, len, 16 * len, &|first, out| {
            for (out, row) in out.chunks_exact_mut(len).zip(first..) {
                for (column, out) in out.chunks_exact_mut(channels).enumerate() {
                    let Some([y, x]) = self.source(row, column) else {
                        out.fill(fill);
                        continue;
                    };
                    let (top, left) = (y.floor(), x.floor());
                    let (bottom, right) = (top + 1.0, left + 1.0);
                    let corner = |(y, x)| {
                        self.pixel(row, y, x)
                            .map_or(&outside[..], |at| &pixels[at * channels..][..channels])
                    };
                    let [a, b, c, d] =
                        [(top, left), (top, right), (bottom, left), (bottom, right)].map(corner);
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
        let fill = to_f32(&super::from_f32(fill.into(), images.dtype())?)?.to_scalar()?;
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
