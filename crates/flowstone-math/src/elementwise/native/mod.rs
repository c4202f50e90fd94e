//! Translates the accumulator machine's programs to AVX-512 or AVX2 code.
//!
//! The functions are defined once, over [`Arithmetic`](crate::simd::Arithmetic). Running them on
//! symbols records their operations, so the code made here gives the interpreter's bits. Cranelift
//! is no help for this, since its vectors stop at 128 bits.

mod generate;
mod trace;
mod x86;

use std::ffi::c_void;
use std::ptr;

use super::machine::{Instruction, Stream};
use crate::simd::{Isa, isa};

/// Takes the streams, the rows, the bytes in a row's whole vectors, the mask of its last partial
/// vector or null, and the constants.
type Entry = unsafe extern "sysv64" fn(*const Stream, usize, usize, *const u32, *const u32);

/// A program as machine code.
#[derive(Debug)]
pub(crate) struct Routine {
    pages: Pages,
    constants: Vec<u32>,
    isa: Isa,
}

impl Routine {
    /// Translates `program` for streams that step as those of `layout` do. Declines if it has a
    /// branch, is very long, or if the processor or the system doesn't allow it.
    pub(crate) fn new(program: &[Instruction], layout: &[Stream]) -> Option<Routine> {
        let isa = Some(isa()).filter(|isa| matches!(isa, Isa::Avx512 | Isa::Avx2))?;
        let (code, constants) = generate::generate(program, layout, isa)?;
        Some(Routine { pages: Pages::executable(&code)?, constants, isa })
    }

    /// Runs the program on each of `rows` by `columns` positions.
    ///
    /// # Safety
    /// As for [`machine::run`](super::machine::run), and the streams must have the given layout.
    #[inline]
    pub(crate) unsafe fn run(&self, streams: &[Stream], rows: usize, columns: usize) {
        /// Any eight in a row are an AVX2 mask.
        static LANE_MASKS: [u32; 16] = [!0, !0, !0, !0, !0, !0, !0, !0, 0, 0, 0, 0, 0, 0, 0, 0];
        let extra = columns & (self.isa.lanes() - 1);
        let bit_mask = (1u32 << extra) - 1;
        let mask = match (extra, self.isa) {
            (0, _) => ptr::null(),
            (_, Isa::Avx512) => &raw const bit_mask,
            _ => LANE_MASKS[8 - extra..].as_ptr(),
        };
        // SAFETY: the pages hold a function of this type, for instructions that the processor has.
        // It touches only the positions for which the caller vouches.
        unsafe {
            let entry = std::mem::transmute::<*mut c_void, Entry>(self.pages.start);
            entry(streams.as_ptr(), rows, (columns - extra) * 4, mask, self.constants.as_ptr());
        }
    }
}

/// Memory that is never writable and executable at once.
#[derive(Debug)]
struct Pages {
    start: *mut c_void,
    len: usize,
}

// SAFETY: the pages are read-only once made, and are unmapped only by their owner.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    fn executable(code: &[u8]) -> Option<Pages> {
        use libc::{MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};
        let (len, flags) = (code.len(), MAP_PRIVATE | MAP_ANON);
        // SAFETY: the mapping is new, ours alone, and `len` bytes long.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), len, PROT_READ | PROT_WRITE, flags, -1, 0);
            let pages = (start != MAP_FAILED).then(|| Pages { start, len })?;
            start.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), len);
            (libc::mprotect(start, len, PROT_READ | PROT_EXEC) == 0).then_some(pages)
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows the routine any more.
        unsafe { libc::munmap(self.start, self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::elementwise::{Binary as B, Unary as U, machine};
    use crate::simd::for_each_isa;

    /// Two rows of `columns`, then a gap that must stay as it is.
    fn check(step: Instruction, columns: usize) {
        let values = [0.5, -2.0, 7.25, f32::NAN, 0.0, -0.0, 1e-40, 95.0, f32::INFINITY, -0.3, 1.5];
        let row_step = columns + 3;
        let x: Vec<f32> = (0..2 * row_step).map(|i| values[i % 11]).collect();
        let y: Vec<f32> = (0..2 * row_step).map(|i| values[i / 11 % 11]).collect();
        let (mut want, mut got) = (vec![9.0; x.len()], vec![9.0; x.len()]);
        let streams = |out: &mut [f32]| {
            let starts = [x.as_ptr(), y.as_ptr(), out.as_mut_ptr()];
            let [x, y, out] = starts.map(|start| Stream { row_step, ..Stream::row(start) });
            [x, y, out, Stream { column_mask: 0, ..x }]
        };
        let program = [Instruction::Load(0), step, Instruction::Store(2)];
        let routine = Routine::new(&program, &streams(&mut got)).expect("a translation");
        // SAFETY: each stream has two rows of `row_step` values.
        unsafe {
            machine::run(&program, &streams(&mut want), 2, columns);
            routine.run(&streams(&mut got), 2, columns);
        }
        for (i, (got, want)) in got.iter().zip(want).enumerate() {
            let is_same = got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan();
            assert!(is_same, "{:?}: {step:?} at {i} of {columns} is {want}, not {got}", isa());
        }
    }

    #[test]
    #[rustfmt::skip]
    fn gives_the_bits_of_the_interpreter() {
        let unary = [
            U::Neg, U::Abs, U::Square, U::Cube, U::Sqrt, U::Rsqrt, U::Reciprocal, U::Relu, U::Relu6,
            U::Floor, U::Ceil, U::Round, U::Sign, U::Softsign, U::Exp, U::Expm1, U::Log, U::Log1p,
            U::Tanh, U::Sigmoid, U::Erf, U::Erfc, U::Softplus, U::Elu, U::Selu,
        ];
        let binary = [
            B::Add, B::Sub, B::Mul, B::Div, B::Maximum, B::Minimum, B::SquaredDifference,
            B::LeakyRelu, B::ReluGrad, B::Relu6Grad, B::SigmoidGrad, B::TanhGrad, B::Less,
            B::LessEqual, B::Equal, B::And, B::Xor,
        ];
        let pairs = binary.map(|op| [Instruction::With(op, 1), Instruction::WithScalar(op, 3)]);
        let steps = [&unary.map(Instruction::Unary)[..], pairs.as_flattened()].concat();
        for_each_isa(|isa| {
            for &step in steps.iter().filter(|_| isa.lanes() >= 8) {
                [0, 5, 64, 251].into_iter().for_each(|columns| check(step, columns));
            }
        });
    }
}
