//! Bilinear sampling on a grid. It rounds as TensorFlow does, so flat areas keep their value.

use crate::simd::multiversion;

/// From this many channels on, a pixel's channels are worth a vector of their own.
const WIDE: usize = 8;

/// A position between two rows or two columns.
#[derive(Clone, Copy, Debug, Default)]
pub struct Between {
    /// The entry at or before it.
    pub low: usize,
    /// The entry at or after it.
    pub high: usize,
    /// The share of `high`.
    pub weight: f32,
}

impl Between {
    /// The neighbours of `position` among `len` entries, of which there is at least one.
    pub fn new(position: f32, len: usize) -> Between {
        let (floor, entry) = (position.floor(), |at: f32| (at as usize).min(len - 1));
        let ceiling = if floor == position { floor } else { floor + 1.0 };
        Between { low: entry(floor), high: entry(ceiling), weight: position - floor }
    }

    /// The same position, `start` entries further on.
    pub fn after(self, start: usize) -> Between {
        Between { low: start + self.low, high: start + self.high, ..self }
    }

    /// The neighbours with their weights.
    pub fn taps(self) -> [(usize, f32); 2] {
        [(self.low, 1.0 - self.weight), (self.high, self.weight)]
    }
}

/// The values of an image, with channels last.
#[derive(Clone, Copy)]
pub enum Pixels<'a> {
    /// Floats.
    Float(&'a [f32]),
    /// Bytes, which are converted as they are read.
    Byte(&'a [u8]),
}

impl Pixels<'_> {
    /// Fills `out` with a row for each of `rows`, each of a pixel for each of `columns`.
    pub fn sample(
        self,
        [width, channels]: [usize; 2],
        rows: &mut dyn Iterator<Item = Between>,
        columns: &[Between],
        out: &mut [f32],
    ) {
        let (source_len, len) = (width * channels, columns.len() * channels);
        let outputs = out.chunks_exact_mut(len).zip(rows);
        if let (Pixels::Float(pixels), WIDE..) = (self, channels) {
            return outputs.for_each(|(out, row)| {
                blend_wide(
                    [row.low, row.high].map(|y| &pixels[y * source_len..]),
                    row.weight,
                    channels,
                    columns,
                    out,
                );
            });
        }
        let stretch = |row: usize, out: &mut [f32]| match self {
            Pixels::Float(pixels) => {
                stretch_row(&pixels[row * source_len..], [width, channels], columns, out)
            }
            Pixels::Byte(pixels) => {
                stretch_row(&pixels[row * source_len..], [width, channels], columns, out)
            }
        };
        // Neighbouring output rows mostly share their source rows, so two are kept.
        let [mut top, mut bottom] = [(); 2].map(|()| (usize::MAX, vec![0.0; len + 1]));
        for (out, row) in outputs {
            if bottom.0 == row.low && top.0 != row.low {
                std::mem::swap(&mut top, &mut bottom);
            }
            for ((held, values), wanted) in [(&mut top, row.low), (&mut bottom, row.high)] {
                if std::mem::replace(held, wanted) != wanted {
                    stretch(wanted, values);
                }
            }
            blend_rows(&top.1[..len], &bottom.1[..len], row.weight, out);
        }
    }
}

multiversion! {
    fn blend_wide<V>(rows: [&[f32]; 2], down: f32, channels: usize, columns: &[Between], out: &mut [f32]) {
        for (out, column) in out.chunks_exact_mut(channels).zip(columns) {
            let (left, right, across) = (column.low * channels, column.high * channels, V::splat(column.weight));
            for (block, out) in out.chunks_mut(V::LANES).enumerate() {
                let (start, len) = (block * V::LANES, out.len());
                let mut lines = [V::zero(); 2];
                for (line, row) in lines.iter_mut().zip(rows) {
                    let near = V::load_partial(&row[left + start..][..len]);
                    *line = near + (V::load_partial(&row[right + start..][..len]) - near) * across;
                }
                (lines[0] + (lines[1] - lines[0]) * V::splat(down)).store_partial(out);
            }
        }
    }
}

multiversion! {
    fn blend_rows<V>(top: &[f32], bottom: &[f32], down: f32, out: &mut [f32]) {
        for ((out, top), bottom) in out.chunks_mut(V::LANES).zip(top.chunks(V::LANES)).zip(bottom.chunks(V::LANES)) {
            let top = V::load_partial(top);
            (top + (V::load_partial(bottom) - top) * V::splat(down)).store_partial(out);
        }
    }
}

/// `out` has room for one value more than the stretched row.
fn stretch_row<T: Copy + Into<f32>>(
    row: &[T],
    [width, channels]: [usize; 2],
    columns: &[Between],
    out: &mut [f32],
) {
    /// Blends `N` channels at a time, from `first` on.
    #[inline(always)]
    fn stretch<T: Copy + Into<f32>, const N: usize>(
        row: &[T],
        first: usize,
        channels: usize,
        columns: &[Between],
        out: &mut [f32],
    ) {
        for (at, column) in columns.iter().enumerate() {
            let pixel = |x: usize| {
                <[T; N]>::try_from(&row[first + x * channels..][..N])
                    .expect("N values")
                    .map(Into::into)
            };
            let (low, high): ([f32; N], [f32; N]) = (pixel(column.low), pixel(column.high));
            let blended: [f32; N] =
                std::array::from_fn(|i| low[i] + (high[i] - low[i]) * column.weight);
            out[first + at * channels..][..N].copy_from_slice(&blended);
        }
    }
    match channels {
        2 => stretch::<T, 2>(row, 0, 2, columns, out),
        // A fourth lane fills a vector. The next pixel overwrites it.
        3 if row.len() > width * 3 => stretch::<T, 4>(row, 0, 3, columns, out),
        4.. => (0..channels).step_by(4).for_each(|first| {
            stretch::<T, 4>(row, first.min(channels - 4), channels, columns, out)
        }),
        _ => (0..channels).for_each(|first| stretch::<T, 1>(row, first, channels, columns, out)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_channel_count_gives_the_plain_formula_exactly() {
        let grid = [0.0, 0.3, 0.9, 2.0, 1.5, 3.0].map(|position| Between::new(position, 4));
        for channels in [1, 2, 3, 4, 7, 8, 21, 32] {
            let bytes: Vec<u8> = (0..16 * channels).map(|i| (i * i % 251) as u8).collect();
            let floats: Vec<f32> = bytes.iter().map(|&byte| byte.into()).collect();
            let mix = |at: Between, value: &dyn Fn(usize) -> f32| {
                value(at.low) + (value(at.high) - value(at.low)) * at.weight
            };
            let plain = |i: usize| {
                mix(grid[i / channels / 6], &|y| {
                    mix(grid[i / channels % 6], &|x| floats[(y * 4 + x) * channels + i % channels])
                })
            };
            let expected: Vec<_> = (0..36 * channels).map(plain).collect();
            for pixels in [Pixels::Byte(&bytes), Pixels::Float(&floats)] {
                let mut out = vec![f32::NAN; expected.len()];
                pixels.sample([4, channels], &mut grid.into_iter(), &grid, &mut out);
                assert_eq!(out, expected, "{channels} channels");
            }
        }
    }
}
