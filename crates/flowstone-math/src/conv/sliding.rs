//! Depthwise 3x3 convolution, with the filter held in registers while it slides over the image.

use std::ptr;

use super::Convolution;
use crate::epilogue::{Addend, Epilogue};
use crate::simd::{self, MAX_LANES, Vector, multiversion};
use crate::window::Axis;

const MOST_ROWS: usize = 16;
/// The values that a band of rows reads.
const BAND_INPUT: usize = 32 << 10;

/// Whether this module handles the depthwise convolution `conv`.
pub(super) fn applies(conv: &Convolution, epilogue: &Epilogue<'_>) -> bool {
    let [z, y, x] = conv.window.axes;
    let fits = |axis: Axis| (axis.size, axis.dilation) == (3, 1) && axis.stride <= 2;
    let whole_vectors = conv.outputs.is_multiple_of(simd::isa().lanes());
    z == Axis::UNIT
        && fits(y)
        && fits(x)
        && whole_vectors
        && matches!(epilogue.addend, Addend::None)
}

/// How many output rows to compute at once, so that their input stays in cache meanwhile.
pub(super) fn band_height(y: &Axis, x: &Axis, channels: usize) -> usize {
    (BAND_INPUT / (y.stride * x.input * channels)).clamp(1, MOST_ROWS)
}

/// Fills `out` with whole output rows from `top`. `line` gives each row of the input image.
pub(super) fn convolve_band<'a>(
    y: &Axis,
    x: &Axis,
    top: usize,
    line: &dyn Fn(usize) -> &'a [f32],
    filter: &[f32],
    epilogue: &Epilogue<'_>,
    out: &mut [f32],
) {
    let channels = filter.len() / 9;
    let rows = out.len() / (x.output * channels);
    let mut lines = [ptr::null(); 2 * MOST_ROWS + 1];
    for (index, start) in lines[..(rows - 1) * y.stride + 3].iter_mut().enumerate() {
        let index = (top * y.stride + index).wrapping_sub(y.pad);
        if index < y.input {
            *start = line(index)[..x.input * channels].as_ptr();
        }
    }
    slide(&Band { lines: &lines, rows, row_stride: y.stride, x: *x }, filter, epilogue, out);
    epilogue.activation.split().1.apply(out);
}

struct Band<'a> {
    /// The start of each input line, or null for padding.
    lines: &'a [*const f32],
    rows: usize,
    row_stride: usize,
    x: Axis,
}

multiversion! {
    fn slide<V>(band: &Band<'_>, filter: &[f32], epilogue: &Epilogue<'_>, out: &mut [f32]) {
        let channels = filter.len() / 9;
        let Axis { input: width, output: count, stride, pad, .. } = band.x;
        assert!(channels.is_multiple_of(V::LANES) && out.len() == band.rows * count * channels);
        let (low, high) = epilogue.activation.split().0.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        let (low, high) = (V::splat(low), V::splat(high));
        for channel in (0..channels).step_by(V::LANES) {
            let bias = match epilogue.bias {
                Some(bias) => V::load(&bias[channel..]),
                None => V::zero(),
            };
            let mut weights = [V::zero(); 9];
            for (tap, weight) in weights.iter_mut().enumerate() {
                // SAFETY: the filter has nine taps of whole vectors.
                *weight = unsafe { V::read(filter.as_ptr().add(tap * channels + channel)) };
            }
            let mut results = Results { next: out[channel..].as_mut_ptr(), step: channels, low, high };
            for row in 0..band.rows {
                let mut columns = Columns::new(&band.lines[row * band.row_stride..][..3], channel, channels, pad, width);
                // Each input column is loaded once, and added to every output whose window holds it.
                let mut near = add_column(bias, columns.next(), &weights, 0);
                if stride == 1 {
                    let column = columns.next();
                    let mut far = add_column(bias, column, &weights, 0);
                    near = add_column(near, column, &weights, 1);
                    for _ in 0..count {
                        let column = columns.next();
                        // SAFETY: `out` holds `count` pixels for each row.
                        unsafe { results.push(add_column(near, column, &weights, 2)) };
                        (near, far) = (add_column(far, column, &weights, 1), add_column(bias, column, &weights, 0));
                    }
                } else {
                    for _ in 0..count {
                        near = add_column(near, columns.next(), &weights, 1);
                        let column = columns.next();
                        // SAFETY: `out` holds `count` pixels for each row.
                        unsafe { results.push(add_column(near, column, &weights, 2)) };
                        near = add_column(bias, column, &weights, 0);
                    }
                }
            }
        }
    }
}

/// Writes one vector of channels to successive pixels.
struct Results<V> {
    next: *mut f32,
    step: usize,
    low: V,
    high: V,
}

impl<V: Vector> Results<V> {
    #[inline(always)]
    unsafe fn push(&mut self, sum: V) {
        // SAFETY: the caller vouches that there is another pixel.
        unsafe { sum.clamp(self.low, self.high).write(self.next) };
        self.next = self.next.wrapping_add(self.step);
    }
}

/// Reads one vector of channels from successive columns of three lines.
struct Columns {
    starts: [*const f32; 3],
    steps: [usize; 3],
    /// Wraps below zero in the left padding.
    next: usize,
    width: usize,
}

impl Columns {
    #[inline(always)]
    fn new(
        lines: &[*const f32],
        channel: usize,
        channels: usize,
        pad: usize,
        width: usize,
    ) -> Self {
        static ZEROS: [f32; MAX_LANES] = [0.0; MAX_LANES];
        let mut columns =
            Self { starts: [ZEROS.as_ptr(); 3], steps: [0; 3], next: pad.wrapping_neg(), width };
        for (tap, line) in lines.iter().enumerate().filter(|(_, line)| !line.is_null()) {
            (columns.starts[tap], columns.steps[tap]) = (line.wrapping_add(channel), channels);
        }
        columns
    }

    #[inline(always)]
    fn next<V: Vector>(&mut self) -> [V; 3] {
        let mut column = [V::zero(); 3];
        if self.next < self.width {
            for ((value, start), step) in column.iter_mut().zip(&mut self.starts).zip(self.steps) {
                // SAFETY: `start` has advanced fewer than `width` pixels along its line.
                *value = unsafe { V::read(*start) };
                *start = start.wrapping_add(step);
            }
        }
        self.next = self.next.wrapping_add(1);
        column
    }
}

#[inline(always)]
fn add_column<V: Vector>(sum: V, column: [V; 3], weights: &[V; 9], tap: usize) -> V {
    column[2].mul_add(
        weights[6 + tap],
        column[1].mul_add(weights[3 + tap], column[0].mul_add(weights[tap], sum)),
    )
}
