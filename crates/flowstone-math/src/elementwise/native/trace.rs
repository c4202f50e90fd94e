//! Records a program's vector operations by running it on symbols.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use smallvec::SmallVec;

use super::x86::{self, Opcode};
use crate::elementwise::machine::{Instruction, Stream};
use crate::simd::Arithmetic;

/// Stands for a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symbol {
    /// These bits in every lane.
    Constant(u32),
    /// A stream's one value for the row, in every lane.
    Scalar(u16),
    /// The result of the step with this index.
    Result(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Action {
    Load(u16),
    Store(u16),
    /// An instruction with one or two sources.
    Plain(Opcode),
    Round {
        mode: u8,
    },
    Shift {
        is_left: bool,
        places: u8,
    },
    MulAdd {
        is_negated: bool,
    },
    /// Compares the first two arguments, and picks the third where that holds and else the fourth.
    Select {
        predicate: u8,
    },
}

pub(super) struct Step {
    pub(super) action: Action,
    pub(super) args: SmallVec<[Symbol; 4]>,
}

/// A mask is computed only as part of a selection, so it never occupies a register for long.
#[derive(Clone, Copy)]
enum Test {
    Compare(u8, Symbol, Symbol),
    Both(usize, usize),
    Not(usize),
}

thread_local! {
    static STEPS: RefCell<Vec<Step>> = const { RefCell::new(Vec::new()) };
    static TESTS: RefCell<Vec<Test>> = const { RefCell::new(Vec::new()) };
}

/// The steps of `program` for one vector. With `keeps_spills`, values that the program parks in
/// fixed streams stay in registers instead.
pub(super) fn trace(
    program: &[Instruction],
    layout: &[Stream],
    keeps_spills: bool,
) -> Option<Vec<Step>> {
    let (mut kept, mut block) = (vec![None; layout.len()], [Symbol::zero()]);
    let is_complete = program.iter().all(|&instruction| {
        let load =
            |stream| kept[usize::from(stream)].unwrap_or_else(|| record(Action::Load(stream), &[]));
        match instruction {
            Instruction::Load(stream) => block = [load(stream)],
            Instruction::Splat(stream) => block = [Symbol::Scalar(stream)],
            Instruction::Store(stream)
                if keeps_spills && layout[usize::from(stream)].is_fixed() =>
            {
                kept[usize::from(stream)] = Some(block[0]);
            }
            Instruction::Store(stream) => _ = record(Action::Store(stream), &block),
            Instruction::Unary(op) => {
                return op.apply(block[0]).map(|value| block = [value]).is_some();
            }
            Instruction::With(op, stream) => op.apply(&mut block, |_| load(stream)),
            Instruction::WithScalar(op, stream) => op.apply(&mut block, |_| Symbol::Scalar(stream)),
        }
        true
    });
    TESTS.take();
    Some(STEPS.take()).filter(|_| is_complete)
}

fn record(action: Action, args: &[Symbol]) -> Symbol {
    STEPS.with_borrow_mut(|steps| {
        steps.push(Step { action, args: args.into() });
        Symbol::Result(steps.len() - 1)
    })
}

fn test(test: Test) -> usize {
    TESTS.with_borrow_mut(|tests| {
        tests.push(test);
        tests.len() - 1
    })
}

macro_rules! of_two {
    ($($method:ident: $opcode:ident),*) => {$(
        fn $method(self, other: Self) -> Self {
            record(Action::Plain(x86::$opcode), &[self, other])
        }
    )*};
}

macro_rules! operators {
    ($($operator:ident $method:ident: $opcode:ident),*) => {$(
        impl $operator for Symbol {
            type Output = Self;
            of_two!($method: $opcode);
        }
    )*};
}

operators!(Add add: ADD, Sub sub: SUB, Mul mul: MUL, Div div: DIV);

impl Neg for Symbol {
    type Output = Self;

    fn neg(self) -> Self {
        self.xor(Self::splat(-0.0))
    }
}

#[rustfmt::skip]
impl Arithmetic for Symbol {
    type Mask = usize;

    of_two!(min: MIN, max: MAX, and: AND, or: OR, xor: XOR, int_add: INT_ADD, int_sub: INT_SUB);

    fn splat(value: f32) -> Self { Symbol::Constant(value.to_bits()) }
    fn sqrt(self) -> Self { record(Action::Plain(x86::SQRT), &[self]) }
    fn to_int(self) -> Self { record(Action::Plain(x86::TO_INT), &[self]) }
    fn int_to_float(self) -> Self { record(Action::Plain(x86::TO_FLOAT), &[self]) }
    fn round(self) -> Self { record(Action::Round { mode: x86::TO_NEAREST }, &[self]) }
    fn floor(self) -> Self { record(Action::Round { mode: x86::DOWN }, &[self]) }
    fn ceil(self) -> Self { record(Action::Round { mode: x86::UP }, &[self]) }
    fn eq(self, other: Self) -> usize { test(Test::Compare(x86::EQUAL, self, other)) }
    fn lt(self, other: Self) -> usize { test(Test::Compare(x86::LESS, self, other)) }
    fn le(self, other: Self) -> usize { test(Test::Compare(x86::LESS_EQUAL, self, other)) }
    fn mask_and(a: usize, b: usize) -> usize { test(Test::Both(a, b)) }
    fn mask_not(mask: usize) -> usize { test(Test::Not(mask)) }

    fn mask_or(a: usize, b: usize) -> usize {
        Self::mask_not(Self::mask_and(Self::mask_not(a), Self::mask_not(b)))
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        record(Action::MulAdd { is_negated: false }, &[self, factor, addend])
    }

    fn neg_mul_add(self, factor: Self, addend: Self) -> Self {
        record(Action::MulAdd { is_negated: true }, &[self, factor, addend])
    }

    fn shift_left(self, places: u32) -> Self {
        record(Action::Shift { is_left: true, places: places as u8 }, &[self])
    }

    fn shift_right(self, places: u32) -> Self {
        record(Action::Shift { is_left: false, places: places as u8 }, &[self])
    }

    fn select(mask: usize, yes: Self, no: Self) -> Self {
        match TESTS.with_borrow(|tests| tests[mask]) {
            Test::Compare(predicate, a, b) => record(Action::Select { predicate }, &[a, b, yes, no]),
            Test::Both(a, b) => Self::select(a, Self::select(b, yes, no), no),
            Test::Not(mask) => Self::select(mask, no, yes),
        }
    }
}
