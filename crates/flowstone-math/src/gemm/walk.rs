//! Sequences of offsets that nested loops with fixed strides would visit.

use std::mem::MaybeUninit;
use std::ops::Range;

const LEVELS: usize = 4;

/// The offsets of a matrix's rows, or of its columns, when they need more than one stride.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Walk {
    /// The length and stride of each loop, innermost first.
    levels: [(usize, usize); LEVELS],
}

/// Consecutive positions of a walk that lie one step apart.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub offset: usize,
    pub len: usize,
}

impl Walk {
    #[inline]
    pub fn line(len: usize, stride: usize) -> Self {
        Self { levels: [(len, stride), (1, 0), (1, 0), (1, 0)] }
    }

    /// From the lengths and strides of up to four loops, outermost first.
    pub fn nested(loops: &[(usize, usize)]) -> Self {
        let mut levels = [(1usize, 0); LEVELS];
        let mut used = 0;
        for &(len, stride) in loops.iter().rev().filter(|(len, _)| *len != 1) {
            match levels[..used].last_mut() {
                Some(inner) if inner.0.checked_mul(inner.1) == Some(stride) => inner.0 *= len,
                _ => {
                    levels[used] = (len, stride);
                    used += 1;
                }
            }
        }
        Self { levels }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.levels.iter().map(|level| level.0).product()
    }

    /// The stride within a run.
    #[inline]
    pub fn step(&self) -> usize {
        self.levels[0].1
    }

    /// The largest offset, saturated. The walk must not be empty.
    #[inline]
    pub fn reach(&self) -> usize {
        self.levels
            .iter()
            .fold(0, |sum, (len, stride)| sum.saturating_add((len - 1).saturating_mul(*stride)))
    }

    /// The runs that cover `positions`.
    #[inline]
    pub(super) fn runs(&self, positions: Range<usize>) -> impl Iterator<Item = Run> {
        let (mut digits, mut rest) = ([0; LEVELS], positions.start);
        for (digit, &(len, _)) in digits.iter_mut().zip(&self.levels) {
            (*digit, rest) = if rest < len { (rest, 0) } else { (rest % len, rest / len) };
        }
        let mut left = positions.len();
        std::iter::from_fn(move || {
            let offset =
                digits.iter().zip(&self.levels).map(|(digit, level)| digit * level.1).sum();
            let len = left.min(self.levels[0].0 - digits[0]);
            left -= len;
            digits[0] = 0;
            for (digit, level) in digits.iter_mut().zip(&self.levels).skip(1) {
                *digit += 1;
                if *digit < level.0 {
                    break;
                }
                *digit = 0;
            }
            (len > 0).then_some(Run { offset, len })
        })
    }

    /// Fills the front of `room` with the offsets of `positions`.
    #[inline]
    pub(super) fn offsets<'a>(
        &self,
        positions: Range<usize>,
        room: &'a mut [MaybeUninit<usize>],
    ) -> &'a [usize] {
        let (mut len, step) = (0, self.step());
        for run in self.runs(positions) {
            for (index, slot) in room[len..len + run.len].iter_mut().enumerate() {
                slot.write(run.offset + index * step);
            }
            len += run.len;
        }
        // SAFETY: that many were just written.
        unsafe { room[..len].assume_init_ref() }
    }
}
