//! Bilinear sampling on a grid. It rounds as TensorFlow does, so flat areas keep their value.

use crate::prelude::*;

/// A position between two rows or two columns.
#[derive(Clone, Copy, Default)]
pub(super) struct Between {
    pub(super) low: usize,
    pub(super) high: usize,
    /// The share of `high`.
    pub(super) weight: f32,
}

impl Between {
    /// The neighbours of `position` among `len` entries.
    pub(super) fn new(position: f32, len: usize) -> Between {
        let entry = |at: f32| (at as usize).min(len - 1);
        Between {
            low: entry(position.floor()),
            high: entry(position.ceil()),
            weight: position - position.floor(),
        }
    }

    /// The neighbours with their weights.
    pub(super) fn taps(self) -> [(usize, f32); 2] {
        [(self.low, 1.0 - self.weight), (self.high, self.weight)]
    }
}

/// Images of f32 or, without converting them first, of u8.
#[derive(Clone, Copy)]
pub(super) enum Pixels<'a> {
    Float(&'a [f32]),
    Byte(&'a [u8]),
}

impl<'a> Pixels<'a> {
    /// `input` in a type that can be sampled.
    pub(super) fn prepare(input: &Tensor) -> Result<Tensor> {
        if input.dtype() == DType::U8 { Ok(input.clone()) } else { super::to_f32(input) }
    }

    pub(super) fn new(prepared: &'a Tensor) -> Result<Pixels<'a>> {
        Ok(if prepared.dtype() == DType::U8 {
            Pixels::Byte(prepared.as_slice()?)
        } else {
            Pixels::Float(prepared.as_slice()?)
        })
    }

    /// Fills `out` with a row for each of `rows`, which count through the whole batch of images.
    pub(super) fn sample(
        self,
        [width, channels]: [usize; 2],
        rows: &mut dyn Iterator<Item = Between>,
        columns: &[Between],
        out: &mut [f32],
    ) {
        let stretch = |row: usize, out: &mut [f32]| match self {
            Pixels::Float(pixels) => {
                stretch_row(&pixels[row * width * channels..], channels, columns, out)
            }
            Pixels::Byte(pixels) => {
                stretch_row(&pixels[row * width * channels..], channels, columns, out)
            }
        };
        // Neighbouring output rows mostly share their source rows, so two are kept.
        let len = columns.len() * channels;
        let (mut top, mut bottom) = ((usize::MAX, vec![0.0; len]), (usize::MAX, vec![0.0; len]));
        for (out, row) in out.chunks_exact_mut(len).zip(rows) {
            if bottom.0 == row.low && top.0 != row.low {
                std::mem::swap(&mut top, &mut bottom);
            }
            for ((held, values), wanted) in [(&mut top, row.low), (&mut bottom, row.high)] {
                if std::mem::replace(held, wanted) != wanted {
                    stretch(wanted, values);
                }
            }
            blend(&top.1, &bottom.1, row.weight, out);
        }
    }
}

#[inline(always)]
fn blend<T: Copy + Into<f32>>(low: &[T], high: &[T], weight: f32, out: &mut [f32]) {
    for ((out, &low), &high) in out.iter_mut().zip(low).zip(high) {
        *out = low.into() + (high.into() - low.into()) * weight;
    }
}

fn stretch_row<T: Copy + Into<f32>>(
    row: &[T],
    channels: usize,
    columns: &[Between],
    out: &mut [f32],
) {
    #[inline(always)]
    fn stretch<T: Copy + Into<f32>>(
        row: &[T],
        channels: usize,
        columns: &[Between],
        out: &mut [f32],
    ) {
        for (out, column) in out.chunks_exact_mut(channels).zip(columns) {
            let pixel = |at: usize| &row[at * channels..][..channels];
            blend(pixel(column.low), pixel(column.high), column.weight, out);
        }
    }
    // Constant counts unroll the loop over channels.
    match channels {
        1 => stretch(row, 1, columns, out),
        2 => stretch(row, 2, columns, out),
        3 => stretch(row, 3, columns, out),
        4 => stretch(row, 4, columns, out),
        _ => stretch(row, channels, columns, out),
    }
}
