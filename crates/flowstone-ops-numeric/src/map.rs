//! The kernel of every elementwise function of one tensor.

use flowstone_math::elementwise::{Operand, Unary, unary};

use crate::prelude::*;

/// The work of a call to a scalar function such as `sin`, in the pool's units.
pub(crate) const SCALAR_COST: usize = 64;

/// Computes a run of outputs. The input is `None` when the output holds it.
type Run<T, U> = dyn Fn(Option<&[T]>, &mut [U]) + Send + Sync;

/// A function from wide `T` to `U`, with what it takes to apply it to a tensor of any type.
pub(crate) struct Map<T, U> {
    run: Box<Run<T, U>>,
    cost: usize,
    /// Whether `run` can work in place.
    forwards: bool,
    result_type: DType,
}

impl<T: Element + Copy, U: Element> Map<T, U> {
    fn boxed(op: &Operation, cost: usize, forwards: bool, run: Box<Run<T, U>>) -> Built {
        Ok(Box::new(Map { run, cost, forwards, result_type: op.output_types()[0].dtype }))
    }
}

impl<T: Element + Copy, U: Element> Kernel for Map<T, U> {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        let x = ctx.input(0);
        if x.rank() == 0 && (x.dtype(), self.result_type) == (T::DTYPE, U::DTYPE) {
            let mut out = [U::default()];
            (self.run)(Some(x.as_slice()?), &mut out);
            let [out] = out;
            return ctx.set_output(0, Tensor::scalar(out));
        }
        let owned = match ctx.input(0).dtype() {
            dtype if dtype != T::DTYPE => Some(cast(ctx.input(0), T::DTYPE)?),
            _ if self.forwards => ctx.forward_input(0),
            _ => None,
        };
        let out = match owned {
            Some(mut x) if self.forwards => {
                pool::for_each_chunk(x.as_mut_slice()?, self.cost, &|_, out| (self.run)(None, out));
                x
            }
            x => map_runs(x.as_ref().unwrap_or(ctx.input(0)), self.cost, &|x, out| {
                (self.run)(Some(x), out)
            })?,
        };
        ctx.set_output(0, narrow(out, self.result_type)?)
    }
}

/// The kernel of a vectorised f32 function.
pub(crate) fn vectorised(op: &Operation, function: Unary) -> Built {
    let run = move |x: Option<&[f32]>, out: &mut [f32]| {
        unary(function, x.map_or(Operand::InPlace, Operand::Values), out)
    };
    Map::boxed(op, function.cost(), true, Box::new(run))
}

/// The kernel of a cheap function whose result has the type of its argument.
pub(crate) fn map<T: Element + Copy>(
    op: &Operation,
    f: impl Fn(T) -> T + Send + Sync + 'static,
) -> Built {
    let run = move |x: Option<&[T]>, out: &mut [T]| match x {
        Some(x) => out.iter_mut().zip(x).for_each(|(out, &x)| *out = f(x)),
        None => out.iter_mut().for_each(|out| *out = f(*out)),
    };
    Map::boxed(op, 2, true, Box::new(run))
}

/// The kernel of a cheap function whose result has another type.
pub(crate) fn map_to<T: Element + Copy, U: Element>(
    op: &Operation,
    f: impl Fn(T) -> U + Send + Sync + 'static,
) -> Built {
    let run = move |x: Option<&[T]>, out: &mut [U]| {
        out.iter_mut().zip(x.unwrap_or_default()).for_each(|(out, &x)| *out = f(x));
    };
    Map::boxed(op, 2, false, Box::new(run))
}

/// The kernel of a costly function. Taking a pointer lets all of them share one loop.
pub(crate) fn costly<T: Element + Copy>(op: &Operation, f: fn(T) -> T) -> Built {
    let run = move |x: Option<&[T]>, out: &mut [T]| {
        (0..out.len()).for_each(|i| out[i] = f(x.map_or(out[i], |x| x[i])));
    };
    Map::boxed(op, SCALAR_COST, true, Box::new(run))
}

/// `f` of each element.
#[inline]
pub(crate) fn map_tensor<T: Element + Copy, U: Element>(
    x: &Tensor,
    f: impl Fn(T) -> U + Sync,
) -> Result<Tensor> {
    if x.rank() == 0 {
        return Ok(Tensor::scalar(f(*x.item()?)));
    }
    map_runs(x, 2, &|x: &[T], out: &mut [U]| {
        out.iter_mut().zip(x).for_each(|(out, &x)| *out = f(x))
    })
}

/// `run` of matching runs of `x` and of the result, in parallel if elements of `cost` units repay it.
pub(crate) fn map_runs<T: Element, U: Element>(
    x: &Tensor,
    cost: usize,
    run: &(dyn Fn(&[T], &mut [U]) + Sync),
) -> Result<Tensor> {
    let (values, mut out) = (x.as_slice()?, Tensor::scratch(U::DTYPE, x.shape())?);
    pool::for_each_chunk(out.as_mut_slice()?, cost, &|start, out| {
        run(&values[start..][..out.len()], out)
    });
    Ok(out)
}
