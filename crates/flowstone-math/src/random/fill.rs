//! Fills slices from a Philox stream. The result never depends on the number of threads.

use half::{bf16, f16};

use super::{
    Philox, Sampler, normal_block, normal_pair_f32, normal_pair_f64, unit_f32, unit_pair_f64,
};
use crate::pool;

/// Blocks that a stateful op reserves for each element, so that rejection sampling has room.
pub const BLOCKS_RESERVED_PER_ELEMENT: u64 = 256;

/// Elements in a unit of parallel work: a whole number of blocks for every element type.
const TILE: usize = 1024;

/// Fills `out` tile by tile, giving `fill_tile` each tile's first index.
fn for_each_tile<T: Send>(
    out: &mut [T],
    cost: usize,
    fill_tile: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let whole = out.len() / TILE * TILE;
    let (tiles, rest) = out.split_at_mut(whole);
    pool::for_each_rows(tiles, TILE, TILE * cost, &|first, tiles| {
        for (index, tile) in tiles.chunks_mut(TILE).enumerate() {
            fill_tile((first + index) * TILE, tile);
        }
    });
    fill_tile(whole, rest);
}

/// Fills `out` with `N` elements from each block. `cost` is the pool's cost of one element.
pub fn from_blocks<T: Copy + Send, const N: usize>(
    stream: Philox,
    out: &mut [T],
    cost: usize,
    convert: impl Fn([u32; 4]) -> [T; N] + Sync,
) {
    for_each_tile(out, cost, &|first, tile| {
        let mut storage = [[0; 4]; TILE / 2];
        let blocks = &mut storage[..tile.len().div_ceil(N)];
        stream.skipped((first / N) as u64).next_blocks(blocks);
        let (groups, rest) = tile.as_chunks_mut::<N>();
        for (group, block) in groups.iter_mut().zip(blocks.iter()) {
            *group = convert(*block);
        }
        if let Some(last) = blocks.get(groups.len()) {
            rest.copy_from_slice(&convert(*last)[..rest.len()]);
        }
    });
}

/// Fills `out` with normal numbers within two deviations, in groups that each own a stretch of the stream.
fn truncated<T: Send, R: Copy + Into<f64>>(
    stream: Philox,
    out: &mut [T],
    group_len: usize,
    pair: fn(&mut Sampler) -> [R; 2],
    narrow: fn(R) -> T,
) {
    for_each_tile(out, 100, &|first, tile| {
        for (index, group) in tile.chunks_mut(group_len).enumerate() {
            let start = (first + index * group_len) as u64 * BLOCKS_RESERVED_PER_ELEMENT / 4;
            let mut sampler = Sampler::new(stream.skipped(start));
            let accepted = std::iter::repeat_with(|| pair(&mut sampler))
                .flatten()
                .filter(|&x| x.into().abs() < 2.0);
            group.iter_mut().zip(accepted).for_each(|(element, value)| *element = narrow(value));
        }
    });
}

/// A floating-point type that can be drawn at random.
pub trait Random: Sized {
    /// Uniform numbers in `[0, 1)`.
    fn uniform(stream: Philox, out: &mut [Self]);
    /// Standard normal numbers.
    fn normal(stream: Philox, out: &mut [Self]);
    /// Standard normal numbers, redrawn until they lie in `(-2, 2)`.
    fn truncated_normal(stream: Philox, out: &mut [Self]);
}

macro_rules! through_f32 {
    ($type:ty, $unit:expr, $narrow:expr) => {
        impl Random for $type {
            fn uniform(stream: Philox, out: &mut [Self]) {
                from_blocks(stream, out, 4, |block| block.map($unit));
            }
            fn normal(stream: Philox, out: &mut [Self]) {
                from_blocks(stream, out, 50, |block| normal_block(block).map($narrow));
            }
            fn truncated_normal(stream: Philox, out: &mut [Self]) {
                truncated(
                    stream,
                    out,
                    4,
                    |words| normal_pair_f32(words.next_u32(), words.next_u32()),
                    $narrow,
                );
            }
        }
    };
}

through_f32!(f32, unit_f32, |x| x);
// Rounding an f32 could give 1, so the short types take their mantissa straight from the bits.
through_f32!(f16, |bits| f16::from_f32((bits & 0x3ff) as f32 / 1024.0), f16::from_f32);
through_f32!(bf16, |bits| bf16::from_f32((bits & 0x7f) as f32 / 128.0), bf16::from_f32);

impl Random for f64 {
    fn uniform(stream: Philox, out: &mut [Self]) {
        from_blocks(stream, out, 8, unit_pair_f64);
    }
    fn normal(stream: Philox, out: &mut [Self]) {
        from_blocks(stream, out, 100, normal_pair_f64);
    }
    fn truncated_normal(stream: Philox, out: &mut [Self]) {
        truncated(
            stream,
            out,
            2,
            |words| normal_pair_f64(std::array::from_fn(|_| words.next_u32())),
            |x| x,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_join_into_one_stream() {
        let stream = Philox::new(5, 6);
        let mut filled = vec![0f32; 3 * TILE + 7];
        f32::uniform(stream, &mut filled);
        let mut sampler = Sampler::new(stream);
        assert!(filled.iter().all(|&value| value == sampler.next_f32()));
    }

    #[test]
    fn truncated_values_lie_within_two_deviations() {
        let mut filled = vec![9f64; TILE + 3];
        f64::truncated_normal(Philox::new(1, 1), &mut filled);
        assert!(filled.iter().all(|value| value.abs() < 2.0));
    }
}
