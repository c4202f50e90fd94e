//! Vectorised elementwise functions of `f32`.
//!
//! [`unary`] and [`binary`] run on the calling thread. For broadcasting and threads, call them from
//! [`for_each_run`](crate::broadcast::for_each_run).

mod functions;
pub(crate) mod machine;

pub use functions::{Binary, Unary};
use machine::{Instruction, Stream};

/// An argument of an elementwise function.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// One value for each output, or a single value for all.
    Values(&'a [f32]),
    /// What the output holds before the call.
    InPlace,
}

impl Operand<'_> {
    #[inline]
    fn stream(self, out: Stream, len: usize) -> Stream {
        match self {
            Operand::InPlace => out,
            Operand::Values(values) if values.len() == len => Stream::row(values.as_ptr()),
            Operand::Values([value]) => Stream::fixed(value),
            Operand::Values(values) => panic!("{} operands for {len} outputs", values.len()),
        }
    }
}

/// Sets each element of `out` to `op` of `x`.
#[inline]
pub fn unary(op: Unary, x: Operand<'_>, out: &mut [f32]) {
    let (len, to) = (out.len(), out.as_mut_ptr());
    let streams = [x.stream(Stream::row(to), len), Stream::row(to)];
    // SAFETY: each stream is as long as `out` or is only splatted, and only `out` is written.
    unsafe {
        if op.is_cheap() || streams[0].is_fixed() {
            let load =
                if streams[0].is_fixed() { Instruction::Splat(0) } else { Instruction::Load(0) };
            machine::run(&[load, Instruction::Unary(op), Instruction::Store(1)], &streams, 1, len);
        } else {
            functions::map_costly(op, streams[0].start, to, len);
        }
    }
}

/// Sets each element of `out` to `op` of `x` and `y`.
#[inline]
pub fn binary(op: Binary, x: Operand<'_>, y: Operand<'_>, out: &mut [f32]) {
    let (len, to) = (out.len(), Stream::row(out.as_mut_ptr()));
    let streams = [x.stream(to, len), y.stream(to, len), to];
    let program = [
        if streams[0].is_fixed() { Instruction::Splat(0) } else { Instruction::Load(0) },
        if streams[1].is_fixed() {
            Instruction::WithScalar(op, 1)
        } else {
            Instruction::With(op, 1)
        },
        Instruction::Store(2),
    ];
    // SAFETY: each stream is as long as `out` or is only splatted, and only `out` is written.
    unsafe { machine::run(&program, &streams, 1, len) }
}

#[cfg(test)]
mod tests;
