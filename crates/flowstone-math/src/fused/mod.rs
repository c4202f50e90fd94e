//! Evaluates a graph of elementwise functions and row reductions in one pass over memory.
//!
//! An [`Expression`] is specialised on its inputs' shapes into a [`Plan`]. Every value is seen as
//! rows along its last axis. Values with the same rows form a *phase*, which runs a few rows at a
//! time so that its intermediates stay in the first-level cache. Within a phase, values of the same
//! width form a *stage*, whose intermediates stay in registers.
//!
//! A plan applies the same functions in the same order as separate calls would, so its results are
//! equal to theirs.

mod emit;
mod lower;
mod run;
mod schedule;

use crate::broadcast::Dims;
use crate::elementwise::{Binary, Unary};
use crate::reduce::Reduction;

/// The index of an earlier [`Term`].
pub type TermId = usize;

/// The most terms in an expression that can be planned.
pub const MAX_TERMS: usize = 1024;

/// What a binary term demands of its operands' shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// They broadcast.
    Broadcast,
    /// They are equal.
    Same,
    /// The second is a scalar, or they are equal.
    SameOrScalar,
    /// The second is a vector as long as the last axis of the first, which has at least two axes.
    Bias,
}

impl Pairing {
    /// Whether it allows these shapes, given that they broadcast.
    pub fn accepts(self, x: &[usize], y: &[usize]) -> bool {
        match self {
            Pairing::Broadcast => true,
            Pairing::Same => x == y,
            Pairing::SameOrScalar => y.is_empty() || x == y,
            Pairing::Bias => x.len() >= 2 && y == &x[x.len() - 1..],
        }
    }
}

/// One value of an [`Expression`]. Negative axes count from the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    /// The input with this index.
    Input(usize),
    /// A scalar.
    Constant(f32),
    /// An elementwise function of one value.
    Unary(Unary, TermId),
    /// An elementwise function of two values.
    Binary(Binary, Pairing, TermId, TermId),
    /// A reduction along one axis.
    Reduce {
        /// How values combine.
        op: Reduction,
        /// What is reduced.
        input: TermId,
        /// The reduced axis.
        axis: i64,
        /// Whether the axis remains, with size one.
        keep_dims: bool,
    },
    /// The softmax along the last axis.
    Softmax(TermId),
    /// One of several equal parts along an axis.
    Part {
        /// What is split.
        input: TermId,
        /// The split axis.
        axis: i64,
        /// Which part.
        index: usize,
        /// How many parts there are.
        count: usize,
    },
}

/// A computation over `f32` arrays of any shape.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expression {
    /// The values, each after those that it uses.
    pub terms: Vec<Term>,
    /// The terms whose values are results.
    pub outputs: Vec<TermId>,
}

/// One result of a [`Plan`].
#[derive(Clone, Debug)]
pub struct Output {
    /// Its shape.
    pub dims: Dims,
    /// An input of the same shape whose memory it may overwrite.
    pub may_overwrite: Option<usize>,
    len: usize,
}

/// An [`Expression`] specialised on the shapes of its inputs.
#[derive(Debug)]
pub struct Plan {
    input_lens: Vec<usize>,
    outputs: Vec<Output>,
    constants: Vec<f32>,
    phases: Vec<emit::Phase>,
    /// The room for values that pass between phases.
    shared_len: usize,
}

impl Plan {
    /// Plans `expression` for inputs of the given shapes.
    ///
    /// Declines when the shapes are invalid for it, or don't suit fusion: a value is empty, an axis
    /// isn't the last, or rows are too long for the cache.
    pub fn new(expression: &Expression, inputs: &[&[usize]]) -> Option<Self> {
        let program = lower::lower(expression, inputs)?;
        emit::emit(&program, &schedule::schedule(&program))
    }

    /// The results, in the expression's order.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }
}

#[cfg(test)]
mod tests;
