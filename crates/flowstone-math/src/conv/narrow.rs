//! Convolutions with too few output channels to fill a vector.
//!
//! Several neighbouring pixels are computed as the channels of one, by a wider filter that holds a
//! shifted copy of the weights for each.

use super::{Convolution, direct};
use crate::epilogue::{Addend, Epilogue};
use crate::gemm::{Matrix, PackedMatrix, Right};
use crate::pool;
use crate::simd::{self, MAX_LANES};
use crate::window::Axis;
use crate::workspace::{Aligned, OutOfMemory, Scratch};

/// How many pixels are taken as one.
fn merged(conv: &Convolution) -> usize {
    (simd::isa().lanes() / conv.outputs).max(1)
}

fn widened(conv: &Convolution) -> Convolution {
    let (mut wide, x, pixels) = (*conv, conv.window.axes[2], merged(conv));
    wide.outputs *= pixels;
    wide.window.axes[2] = Axis {
        output: x.output.div_ceil(pixels),
        size: x.size + (pixels - 1) * x.stride,
        stride: x.stride * pixels,
        ..x
    };
    wide
}

/// Whether this saves enough. The convolution must not be vacuous.
pub(super) fn applies(conv: &Convolution) -> bool {
    let (x, pixels) = (conv.window.axes[2], merged(conv));
    let fits = conv.groups == 1 && x.dilation == 1 && x.stride < x.size && x.output >= 2 * pixels;
    fits && 10 * widened(conv).window.axes[2].size <= 7 * pixels * x.size
        && direct::padding_is_modest(&widened(conv))
}

pub(super) fn pack(
    conv: &Convolution,
    filter: &[f32],
    scales: Option<&[f32]>,
) -> Result<PackedMatrix, OutOfMemory> {
    let (wide, x) = (widened(conv), conv.window.axes[2]);
    let mut weights = Aligned::zeroed(wide.filter_len())?;
    let lines = weights.chunks_mut(wide.window.axes[2].size * conv.inputs * wide.outputs);
    for (to, from) in lines.zip(filter.chunks(x.size * conv.inputs * conv.outputs)) {
        for pixel in 0..merged(conv) {
            let start = pixel * (x.stride * conv.inputs * wide.outputs + conv.outputs);
            for (to, from) in to[start..].chunks_mut(wide.outputs).zip(from.chunks(conv.outputs)) {
                to[..from.len()].copy_from_slice(from);
            }
        }
    }
    let scales = scales.map(|scales| repeated(&scales[..conv.outputs]));
    let matrix = Matrix::new(&weights, wide.patch_len(), wide.outputs);
    PackedMatrix::new(matrix, scales.as_ref().map(|scales| &scales[..]))
}

fn repeated(channels: &[f32]) -> [f32; MAX_LANES] {
    std::array::from_fn(|lane| channels[lane % channels.len()])
}

pub(super) fn convolve(
    conv: &Convolution,
    input: &[f32],
    filter: &PackedMatrix,
    epilogue: &Epilogue<'_>,
    out: &mut [f32],
) -> Result<(), OutOfMemory> {
    let (wide, bias) = (widened(conv), epilogue.bias.map(|bias| repeated(&bias[..conv.outputs])));
    let (bias, filter) =
        (bias.as_ref().map(|bias| &bias[..wide.outputs]), |_| Right::Packed(filter));
    if wide.output_len() == out.len() {
        return direct::convolve(&wide, input, &filter, &Epilogue { bias, ..*epilogue }, out);
    }
    // Each row has a few pixels too many, which are dropped as it is copied.
    let mut long = Scratch::new(wide.output_len())?;
    direct::convolve(&wide, input, &filter, &Epilogue { bias, ..Epilogue::default() }, &mut long)?;
    let [row_len, long_len] = [conv, &wide].map(|conv| conv.window.axes[2].output * conv.outputs);
    pool::for_each_rows(out, row_len, 2 * row_len, &|first, out| {
        for (row, out) in (first..).zip(out.chunks_mut(row_len)) {
            let sums = &long[row * long_len..][..row_len];
            if matches!(epilogue.addend, Addend::None) {
                out.copy_from_slice(sums);
            } else {
                Epilogue { bias: None, ..*epilogue }.begin_row(row * row_len, out);
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
            }
        }
        epilogue.activation.apply(out);
    });
    Ok(())
}
