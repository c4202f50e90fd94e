//! An accumulator machine that runs a chain of elementwise functions in one pass.
//!
//! The accumulator is a block of vectors that stays in registers from one instruction to the next,
//! so a chain touches memory only for its operands, and each dispatch is shared by up to 256 values.

use std::mem::MaybeUninit;

use super::functions::{Binary, Unary, map_costly};
use crate::simd::{MAX_LANES, Vector, multiversion};

/// The most values that the accumulator holds.
pub(crate) const MAX_BLOCK: usize = 16 * MAX_LANES;

/// One step of a program. The numbers are indices of [`Stream`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Instruction {
    Load(u16),
    /// Loads one value into every lane.
    Splat(u16),
    Store(u16),
    Unary(Unary),
    /// The accumulator is the first argument and the stream the second.
    With(Binary, u16),
    WithScalar(Binary, u16),
}

/// Where an operand's value for each row and column lies.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Stream {
    pub(crate) start: *mut f32,
    pub(crate) row_step: usize,
    /// Zero if every block of a row uses the same address, and otherwise all ones.
    pub(crate) column_mask: usize,
}

impl Stream {
    pub(super) fn row(start: *const f32) -> Self {
        Self { start: start.cast_mut(), row_step: 0, column_mask: !0 }
    }

    pub(super) fn fixed(start: *const f32) -> Self {
        Self { start: start.cast_mut(), row_step: 0, column_mask: 0 }
    }

    pub(super) fn is_fixed(&self) -> bool {
        self.column_mask == 0
    }

    #[inline(always)]
    pub(crate) fn at(&self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.row_step + (column & self.column_mask))
    }
}

/// Runs `program` on each of `rows` by `columns` positions.
///
/// # Safety
/// Every stream that the program names must exist, and be valid at every position for the use made
/// of it. A fixed stream that is loaded or stored must hold [`MAX_BLOCK`] values.
#[inline]
pub(crate) unsafe fn run(program: &[Instruction], streams: &[Stream], rows: usize, columns: usize) {
    run_unchecked(program, streams, rows, columns);
}

multiversion! {
    fn run_unchecked<V>(program: &[Instruction], streams: &[Stream], rows: usize, columns: usize) {
        for row in 0..rows {
            let mut at = Block { program, streams, row, column: 0 };
            // SAFETY: each block lies within the row, for which the caller of `run` vouches.
            unsafe {
                if V::REGISTERS >= 32 {
                    at.run_while_whole::<V, 16>(columns);
                } else {
                    at.run_while_whole::<V, 8>(columns);
                }
                at.run_while_whole::<V, 4>(columns);
                while at.column < columns {
                    at.run::<V, 1>((columns - at.column).min(V::LANES));
                    at.column += V::LANES;
                }
            }
        }
    }
}

struct Block<'a> {
    program: &'a [Instruction],
    streams: &'a [Stream],
    row: usize,
    column: usize,
}

#[repr(align(64))]
struct Spill<T>(MaybeUninit<T>);

impl Block<'_> {
    #[inline(always)]
    unsafe fn run_while_whole<V: Vector, const N: usize>(&mut self, columns: usize) {
        while self.column + N * V::LANES <= columns {
            // SAFETY: the block lies within the row.
            unsafe { self.run::<V, N>(V::LANES) };
            self.column += N * V::LANES;
        }
    }

    /// Runs the program on `N` vectors. A single vector has only its first `lanes` lanes.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the block in registers")]
    unsafe fn run<V: Vector, const N: usize>(&self, lanes: usize) {
        let mut block = [V::zero(); N];
        // SAFETY: the caller vouches for the streams at this block's positions.
        unsafe {
            macro_rules! address {
                ($stream:expr) => {
                    self.streams.get_unchecked(usize::from($stream)).at(self.row, self.column)
                };
            }
            macro_rules! read {
                ($from:expr, $i:expr) => {
                    if N == 1 {
                        V::read_partial($from, lanes)
                    } else {
                        V::read($from.add($i * V::LANES))
                    }
                };
            }
            for instruction in self.program {
                match *instruction {
                    Instruction::Load(stream) => {
                        let from = address!(stream);
                        for i in 0..N {
                            block[i] = read!(from, i);
                        }
                    }
                    Instruction::Splat(stream) => block = [V::splat(*address!(stream)); N],
                    Instruction::Store(stream) if N == 1 && lanes < V::LANES => {
                        block[0].write_partial(address!(stream), lanes);
                    }
                    Instruction::Store(stream) => {
                        let to = address!(stream);
                        for i in 0..N {
                            block[i].write(to.add(i * V::LANES));
                        }
                    }
                    Instruction::Unary(op) => {
                        if !op.apply_cheap(&mut block) {
                            let mut spill = Spill(MaybeUninit::<[V; N]>::uninit());
                            let values = spill.0.as_mut_ptr().cast::<f32>();
                            for i in 0..N {
                                block[i].write(values.add(i * V::LANES));
                            }
                            map_costly(op, values, values, N * V::LANES);
                            for i in 0..N {
                                block[i] = V::read(values.add(i * V::LANES));
                            }
                        }
                    }
                    Instruction::With(op, stream) => {
                        let from = address!(stream);
                        op.apply(
                            &mut block,
                            #[inline(always)]
                            |i| read!(from, i),
                        );
                    }
                    Instruction::WithScalar(op, stream) => {
                        let value = V::splat(*address!(stream));
                        op.apply(
                            &mut block,
                            #[inline(always)]
                            |_| value,
                        );
                    }
                }
            }
        }
    }
}
