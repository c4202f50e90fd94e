//! Gives each term its shape, and turns the terms into steps over rows.

use smallvec::{SmallVec, smallvec};

use super::{Expression, MAX_TERMS, Term};
use crate::broadcast::{Dims, broadcast_dims};
use crate::elementwise::{Binary, Unary};
use crate::reduce::{ROW_BLOCK, Reduction};

/// Rows shorter than this waste vector lanes, so their operands are spread out into whole tiles.
const NARROW: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Work {
    Input(usize),
    /// An index into the program's constants.
    Constant(usize),
    Copy,
    Unary(Unary),
    Binary(Binary),
    /// A copy that makes its argument dense, in a stage of its own.
    Spread,
    /// A copy that repeats its argument along some of the leading axes.
    Gather,
    Reduce(Reduction),
    Softmax,
}

impl Work {
    /// Whether the value exists before the plan runs.
    pub(super) fn is_given(self) -> bool {
        matches!(self, Work::Input(_) | Work::Constant(_))
    }

    /// Whether it can share a stage with other work.
    pub(super) fn is_chainable(self) -> bool {
        matches!(self, Work::Copy | Work::Unary(_) | Work::Binary(_))
    }
}

/// Some consecutive columns of a step's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct View {
    pub(super) step: usize,
    pub(super) offset: usize,
    pub(super) width: usize,
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) work: Work,
    pub(super) args: SmallVec<[View; 2]>,
    /// The shape that consumers see.
    pub(super) dims: Dims,
    /// The leading axes that the step runs over. They are those of `dims`, except for a reduction
    /// that drops its axis.
    pub(super) rows: Dims,
    /// The number of values that it makes in each row.
    pub(super) width: usize,
}

impl Step {
    pub(super) fn len(&self) -> usize {
        self.dims.iter().product()
    }
}

#[derive(Debug, Default)]
pub(super) struct Program {
    pub(super) steps: Vec<Step>,
    pub(super) constants: Vec<f32>,
    pub(super) input_lens: Vec<usize>,
    /// A distinct, computed step for each output.
    pub(super) outputs: Vec<usize>,
}

/// All axes but the last, without leading ones.
pub(super) fn rows_of(dims: &[usize]) -> &[usize] {
    let rows = dims.split_last().map_or(dims, |(_, rows)| rows);
    &rows[rows.iter().take_while(|&&size| size == 1).count()..]
}

pub(super) fn width_of(dims: &[usize]) -> usize {
    dims.last().copied().unwrap_or(1)
}

fn checked_len(dims: &[usize]) -> Option<usize> {
    let len = dims.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
    (1..=isize::MAX as usize / 4).contains(&len).then_some(len)
}

pub(super) fn lower(expression: &Expression, inputs: &[&[usize]]) -> Option<Program> {
    if expression.terms.len() > MAX_TERMS {
        return None;
    }
    let input_lens = inputs.iter().map(|dims| checked_len(dims)).collect::<Option<_>>()?;
    let mut program = Program { input_lens, ..Program::default() };
    let mut views = Vec::with_capacity(expression.terms.len());
    for &term in &expression.terms {
        views.push(program.lower_term(term, &views, inputs)?);
    }
    for &term in &expression.outputs {
        let mut view = *views.get(term)?;
        let is_own =
            !program.steps[view.step].work.is_given() && !program.outputs.contains(&view.step);
        if !is_own || !program.is_whole(view) {
            view = program.push(Work::Copy, smallvec![view], program.dims(view));
        }
        program.outputs.push(view.step);
    }
    Some(program)
}

impl Program {
    fn lower_term(&mut self, term: Term, views: &[View], inputs: &[&[usize]]) -> Option<View> {
        let view = |id: usize| views.get(id).copied();
        let is_last = |axis: i64, dims: &[usize]| {
            !dims.is_empty() && (axis == -1 || axis == dims.len() as i64 - 1)
        };
        Some(match term {
            Term::Input(index) => {
                self.intern(Work::Input(index), smallvec![], (*inputs.get(index)?).into())
            }
            Term::Constant(value) => {
                let known =
                    self.constants.iter().position(|known| known.to_bits() == value.to_bits());
                let index = known.unwrap_or_else(|| {
                    self.constants.push(value);
                    self.constants.len() - 1
                });
                self.intern(Work::Constant(index), smallvec![], Dims::new())
            }
            Term::Unary(op, x) => self.map(Work::Unary(op), &[view(x)?], self.dims(view(x)?)),
            Term::Binary(op, pairing, x, y) => {
                let (x, y) = (view(x)?, view(y)?);
                let (x_dims, y_dims) = (self.dims(x), self.dims(y));
                let is_valid = pairing.accepts(&x_dims, &y_dims);
                let dims = broadcast_dims(&x_dims, &y_dims).filter(|_| is_valid)?;
                checked_len(&dims)?;
                if op == Binary::Mul && x == y {
                    self.map(Work::Unary(Unary::Square), &[x], dims)
                } else {
                    self.map(Work::Binary(op), &[x, y], dims)
                }
            }
            Term::Reduce { op, input, axis, keep_dims } => {
                let x = view(input)?;
                let mut dims = self.dims(x);
                if !is_last(axis, &dims) || x.width > ROW_BLOCK {
                    return None;
                }
                *dims.last_mut()? = 1;
                let mut result = self.push(Work::Reduce(op), smallvec![x], dims);
                if !keep_dims {
                    let dims = &mut self.steps[result.step].dims;
                    dims.pop();
                    result.width = width_of(dims);
                }
                result
            }
            Term::Softmax(x) => {
                let dims = Some(self.dims(view(x)?)).filter(|dims| !dims.is_empty())?;
                self.push(Work::Softmax, smallvec![view(x)?], dims)
            }
            Term::Part { input, axis, index, count } => {
                let x = view(input)?;
                if !is_last(axis, &self.dims(x)) || index >= count || x.width % count != 0 {
                    return None;
                }
                let width = x.width / count;
                View { step: x.step, offset: x.offset + index * width, width }
            }
        })
    }

    /// Adds an elementwise step, and whatever its arguments need to be read along its rows.
    fn map(&mut self, work: Work, args: &[View], dims: Dims) -> View {
        let (rows, width) = (rows_of(&dims), width_of(&dims));
        let args = args.iter().map(|&arg| {
            let mut arg = arg;
            let own_rows = rows_of(&self.steps[arg.step].dims);
            let is_one_row = own_rows.is_empty();
            if !is_one_row && own_rows != rows {
                let dims = rows.iter().copied().chain([arg.width]).collect();
                arg = self.intern(Work::Gather, smallvec![arg], dims);
            }
            let is_flat =
                if is_one_row { arg.width == 1 } else { arg.width == width && self.is_whole(arg) };
            if width < NARROW && !rows.is_empty() && !is_flat {
                arg = self.intern(Work::Spread, smallvec![arg], dims.clone());
            }
            arg
        });
        let args = args.collect();
        self.push(work, args, dims)
    }

    fn intern(&mut self, work: Work, args: SmallVec<[View; 2]>, dims: Dims) -> View {
        match self.steps.iter().position(|s| s.work == work && s.args == args && s.dims == dims) {
            Some(step) => View { step, offset: 0, width: width_of(&dims) },
            None => self.push(work, args, dims),
        }
    }

    fn push(&mut self, work: Work, args: SmallVec<[View; 2]>, dims: Dims) -> View {
        let width = width_of(&dims);
        self.steps.push(Step { work, args, rows: rows_of(&dims).into(), width, dims });
        View { step: self.steps.len() - 1, offset: 0, width }
    }

    pub(super) fn dims(&self, view: View) -> Dims {
        let mut dims = self.steps[view.step].dims.clone();
        if let Some(last) = dims.last_mut() {
            *last = view.width;
        }
        dims
    }

    pub(super) fn is_whole(&self, view: View) -> bool {
        view.width == width_of(&self.steps[view.step].dims)
    }
}
