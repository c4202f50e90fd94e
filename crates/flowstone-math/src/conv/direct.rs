//! Convolution as a product whose left operand is the input's patches, read where they lie.

use super::Convolution;
use crate::epilogue::Epilogue;
use crate::gemm::{self, Left, Matrix, Product, Right, Walk};
use crate::pool;
use crate::workspace::{OutOfMemory, Scratch, try_for_each};

fn padded_len(conv: &Convolution) -> usize {
    let pixels = conv
        .window
        .axes
        .iter()
        .fold(conv.window.batch, |len, axis| len.saturating_mul(axis.span()));
    pixels.saturating_mul(conv.inputs)
}

/// Whether a padded copy of the input is small beside the input, or beside all of its patches.
pub(super) fn padding_is_modest(conv: &Convolution) -> bool {
    let patches = (conv.output_len() / conv.outputs)
        .saturating_mul(conv.window.taps())
        .saturating_mul(conv.inputs);
    padded_len(conv) / 4 <= conv.input_len().max(patches)
}

/// The input as a matrix with a row for each output pixel and a column for each weight of a group.
pub(super) struct Patches<'a> {
    input: &'a [f32],
    padded: Option<Scratch>,
    group_inputs: usize,
    pixels: Walk,
    weights: Walk,
}

impl<'a> Patches<'a> {
    pub fn new(conv: &Convolution, input: &'a [f32]) -> Result<Self, OutOfMemory> {
        let axes = conv.window.axes;
        let inside = axes.iter().all(|axis| axis.pad == 0 && axis.span() <= axis.input);
        let padded = if inside { None } else { Some(pad(conv, input)?) };
        let [depth, height, width] = axes.map(|axis| if inside { axis.input } else { axis.span() });
        let (pixel, line, plane) = (conv.inputs, width * conv.inputs, height * width * conv.inputs);
        let ([z, y, x], group_inputs) = (axes, conv.inputs / conv.groups);
        let along = |len, apart: usize, stride| (len, apart.saturating_mul(stride));
        let pixels = Walk::nested(&[
            (conv.window.batch, depth * plane),
            along(z.output, z.stride, plane),
            along(y.output, y.stride, line),
            along(x.output, x.stride, pixel),
        ]);
        let weights = Walk::nested(&[
            along(z.size, z.dilation, plane),
            along(y.size, y.dilation, line),
            along(x.size, x.dilation, pixel),
            (group_inputs, 1),
        ]);
        Ok(Self { input, padded, group_inputs, pixels, weights })
    }

    pub fn group(&self, group: usize) -> Left<'_> {
        let data = &self.padded.as_deref().unwrap_or(self.input)[group * self.group_inputs..];
        Left { data, rows: self.pixels, depth: self.weights }
    }
}

/// Copies the part of the input that the windows cover, with zeros for their padding.
fn pad(conv: &Convolution, input: &[f32]) -> Result<Scratch, OutOfMemory> {
    let [z, y, x] = conv.window.axes;
    let mut padded = Scratch::new(padded_len(conv))?;
    let (depth, height, line_len) = (z.span(), y.span(), x.span() * conv.inputs);
    let before = x.pad.min(x.span()) * conv.inputs;
    let copied = (x.input * conv.inputs).min(line_len - before);
    pool::for_each_rows(&mut padded, line_len, line_len, &|first, lines| {
        for (index, line) in (first..).zip(lines.chunks_exact_mut(line_len)) {
            let (image, plane) =
                (index / height / depth, (index / height % depth).wrapping_sub(z.pad));
            let row = (index % height).wrapping_sub(y.pad);
            if plane < z.input && row < y.input {
                let source = ((image * z.input + plane) * y.input + row) * x.input * conv.inputs;
                line[..before].fill(0.0);
                line[before..before + copied].copy_from_slice(&input[source..source + copied]);
                line[before + copied..].fill(0.0);
            } else {
                line.fill(0.0);
            }
        }
    });
    Ok(padded)
}

pub(super) fn convolve<'a>(
    conv: &Convolution,
    input: &[f32],
    filter: &(dyn Fn(usize) -> Right<'a> + Sync),
    epilogue: &Epilogue<'_>,
    out: &mut [f32],
) -> Result<(), OutOfMemory> {
    if conv.is_pointwise() {
        return gemm::multiply(
            Matrix::new(input, input.len() / conv.inputs, conv.inputs),
            filter(0),
            epilogue,
            out,
        );
    }
    let (image, out) = (conv.with_batch(1), pool::SharedMut::new(out));
    let parts = batch_parts(conv);
    try_for_each(parts, &|part| {
        let images = pool::share(conv.window.batch, parts, part);
        let input = &input[images.start * image.input_len()..images.end * image.input_len()];
        let patches = Patches::new(&conv.with_batch(images.len()), input)?;
        let start = images.start * image.output_len();
        // SAFETY: each part has its own images.
        let out = unsafe { out.slice(start..images.end * image.output_len()) };
        (0..conv.groups).try_for_each(|group| {
            let column = group * (conv.outputs / conv.groups);
            let epilogue = epilogue.starting_at(start + column, column);
            Product {
                left: patches.group(group),
                right: filter(group),
                epilogue,
                out_stride: conv.outputs,
            }
            .run(&mut out[column..])
        })
    })
}

/// Into how many parts to cut a batch, so that each part's padded copy is used while in cache.
fn batch_parts(conv: &Convolution) -> usize {
    const PART_LEN: usize = 64 << 10;
    let (batch, threads) = (conv.window.batch, pool::threads());
    let parts = (conv.input_len() / PART_LEN.max(conv.filter_len())).min(batch) / threads * threads;
    if conv.window.taps() > 1 && parts > 0 && (batch.is_multiple_of(parts) || batch >= 4 * threads)
    {
        parts
    } else {
        1
    }
}
