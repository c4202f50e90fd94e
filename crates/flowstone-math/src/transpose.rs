//! Permutes the axes of a row-major array.

use crate::broadcast::{Dims, Strides, Walk, dense_strides, gather};
use crate::pool::{self, SharedMut};

/// The walk that visits an array of shape `dims` in the order of its transpose, whose axis `i` is
/// the array's axis `perm[i]`. With [`gather`] it transposes elements that are not `Copy`.
pub fn permuted_walk(dims: &[usize], perm: &[usize]) -> Walk<1> {
    let strides = dense_strides(dims);
    let sizes: Dims = perm.iter().map(|&axis| dims[axis]).collect();
    Walk::new(&sizes, [&perm.iter().map(|&axis| strides[axis]).collect::<Strides>()])
}

/// Writes the transpose of `src`, of shape `dims`, to `dst`, whose axis `i` is the source's axis
/// `perm[i]`. Four-byte cells move through vector registers, and large arrays use the pool.
pub fn transpose<T: bytemuck::Pod + Send + Sync>(
    src: &[T],
    dims: &[usize],
    perm: &[usize],
    dst: &mut [T],
) {
    assert_eq!(src.len(), dst.len());
    let walk = permuted_walk(dims, perm);
    if walk.steps()[0] <= 1 {
        return pool::for_each_chunk(dst, 1, &|first, dst| gather(&walk, src, 0, first, dst));
    }
    let tiling = Tiling::new(&walk);
    let dst = SharedMut::new(dst);
    tiling.for_each(&|tile| {
        let src = &src[tile.src..];
        // SAFETY: tiles cover disjoint parts of the destination, and each piece is used alone.
        let piece = |row: usize, column: usize, len: usize| unsafe {
            let start = tile.dst + row * tiling.dst_step + column;
            dst.slice(start..start + len)
        };
        let (mut fast_rows, mut fast_columns) = (0, 0);
        #[cfg(target_arch = "x86_64")]
        if size_of::<T>() == 4 && align_of::<T>() == 4 && crate::simd::isa().lanes() >= 8 {
            (fast_rows, fast_columns) = (tile.rows / 8 * 8, tile.columns / 8 * 8);
            let piece = |row, column| bytemuck::cast_slice_mut(piece(row, column, 8));
            // SAFETY: every instruction set with eight lanes includes AVX.
            unsafe {
                avx::transpose(
                    bytemuck::cast_slice(src),
                    tiling.src_step,
                    fast_rows,
                    fast_columns,
                    piece,
                )
            };
        }
        for row in 0..tile.rows {
            let first = if row < fast_rows { fast_columns } else { 0 };
            for (column, cell) in (first..).zip(piece(row, first, tile.columns - first)) {
                *cell = src[column * tiling.src_step + row];
            }
        }
    });
}

/// Cuts a transpose into two-dimensional tiles that fit the first-level cache. A tile's rows run
/// along the destination's last axis, and its columns along the source's.
struct Tiling {
    rows: usize,
    columns: usize,
    tile_rows: usize,
    tile_columns: usize,
    /// The source's distance between columns.
    src_step: usize,
    /// The destination's distance between rows.
    dst_step: usize,
    /// Visits the first cell of each matrix, in the source and the destination.
    matrices: Walk<2>,
}

struct Tile {
    src: usize,
    dst: usize,
    rows: usize,
    columns: usize,
}

impl Tiling {
    fn new(walk: &Walk<1>) -> Self {
        let (mut sizes, src): (Dims, Strides) =
            walk.axes().map(|(size, [step])| (size, step)).unzip();
        let dst = dense_strides(&sizes);
        let row_axis =
            src.iter().position(|&step| step == 1).expect("a dense array has a unit stride");
        let column_axis = sizes.len() - 1;
        let [rows, columns] =
            [row_axis, column_axis].map(|axis| std::mem::replace(&mut sizes[axis], 1));
        let tile_rows = (2048 / columns).next_multiple_of(8).max(32).min(rows);
        Self {
            rows,
            columns,
            tile_rows,
            tile_columns: (2048 / tile_rows).next_multiple_of(16).min(columns),
            src_step: src[column_axis] as usize,
            dst_step: dst[row_axis] as usize,
            matrices: Walk::new(&sizes, [&src, &dst]),
        }
    }

    fn for_each(&self, body: &(dyn Fn(Tile) + Sync)) {
        let across = self.columns.div_ceil(self.tile_columns);
        let per_matrix = self.rows.div_ceil(self.tile_rows) * across;
        let cost = 2 * self.tile_rows * self.tile_columns;
        let steps = self.matrices.steps();
        pool::for_each_range(self.matrices.len() * per_matrix, cost, &|tiles| {
            for run in self.matrices.rows(tiles.start / per_matrix..tiles.end.div_ceil(per_matrix))
            {
                for i in 0..run.len {
                    let [src, dst] =
                        [0, 1].map(|side| (run.offsets[side] + i as isize * steps[side]) as usize);
                    let first = (run.start + i) * per_matrix;
                    for tile in tiles.start.saturating_sub(first)..per_matrix.min(tiles.end - first)
                    {
                        let (row, column) =
                            (tile / across * self.tile_rows, tile % across * self.tile_columns);
                        body(Tile {
                            src: src + column * self.src_step + row,
                            dst: dst + row * self.dst_step + column,
                            rows: self.tile_rows.min(self.rows - row),
                            columns: self.tile_columns.min(self.columns - column),
                        });
                    }
                }
            }
        });
    }
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    /// Transposes in squares of eight. `piece(row, column)` gives eight cells of the destination.
    #[target_feature(enable = "avx")]
    pub(super) fn transpose<'a>(
        src: &[f32],
        step: usize,
        rows: usize,
        columns: usize,
        piece: impl Fn(usize, usize) -> &'a mut [f32],
    ) {
        for column in (0..columns).step_by(8) {
            for row in (0..rows).step_by(4) {
                let src = &src[column * step + row..][..7 * step + 4];
                // Loading halves of two columns together saves the shuffles across halves.
                // SAFETY: `i` is below four, so both loads are within the slice.
                let load = |i: usize| unsafe {
                    _mm256_loadu2_m128(src.as_ptr().add((i + 4) * step), src.as_ptr().add(i * step))
                };
                let (a, b, c, d) = (load(0), load(1), load(2), load(3));
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let results = [
                    _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                    _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
                ];
                for (i, result) in results.into_iter().enumerate() {
                    // SAFETY: the slicing checks that there are eight cells.
                    unsafe { _mm256_storeu_ps(piece(row + i, column)[..8].as_mut_ptr(), result) };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::for_each_isa;

    #[test]
    fn transposes_a_matrix() {
        let mut dst = [0u8; 6];
        transpose(&[1, 2, 3, 4, 5, 6], &[2, 3], &[1, 0], &mut dst);
        assert_eq!(dst, [1, 4, 2, 5, 3, 6]);
    }

    #[test]
    fn tiles_agree_with_a_plain_walk() {
        let perms = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        for dims in [[3, 75, 141], [40, 1, 9], [3000, 3, 2], [4, 0, 2], [1, 1, 1]] {
            let src: Vec<u32> = (0..dims.iter().product::<usize>() as u32).collect();
            for perm in perms {
                let mut want = src.clone();
                gather(&permuted_walk(&dims, &perm), &src, 0, 0, &mut want);
                let check = || {
                    let mut got = vec![0; src.len()];
                    transpose(&src, &dims, &perm, &mut got);
                    assert!(got == want, "{dims:?} by {perm:?}");
                };
                for_each_isa(|_| check());
                pool::with_threads(3, check);
            }
        }
    }
}
