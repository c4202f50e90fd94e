//! The kernel of every elementwise function of two tensors.

use flowstone_math::broadcast::{broadcast_dims, for_each_run};
use flowstone_math::elementwise::{Binary, Operand, binary};

use crate::map::SCALAR_COST;
use crate::prelude::*;

/// Computes a run of outputs from runs that are as long or single values. An input is `None` when
/// the output holds it.
type Run<T, U> = dyn Fn(Option<&[T]>, Option<&[T]>, &mut [U]) + Send + Sync;

/// Rejects values of the second operand.
type Guard<T> = fn(&[T]) -> Result<()>;

/// A function of two tensors of any type that broadcast.
pub(crate) trait Pairwise: Send + Sync {
    /// Computes the result, in the buffer of an operand if one is free.
    fn apply(&self, x: Tensor, y: Tensor) -> Result<Tensor>;

    /// The kernel that applies it to a node's two inputs.
    fn into_kernel(self: Box<Self>) -> Box<dyn Kernel>;
}

/// A function from two wide `T` to `U`.
pub(crate) struct Zip<T, U> {
    run: Box<Run<T, U>>,
    cost: usize,
    /// Whether `run` can work in place. If so, the result has the operands' type.
    forwards: bool,
    guard: Option<Guard<T>>,
}

impl<T: Element, U: Element> Zip<T, U> {
    /// Makes the function fail when `guard` rejects the second operand.
    pub(crate) fn guarded(mut self: Box<Self>, guard: Guard<T>) -> Box<Self> {
        self.guard = Some(guard);
        self
    }

    /// The shape of the result, once the operands are known to be valid.
    #[inline]
    fn check(&self, x: &Tensor, y: &Tensor) -> Result<Shape> {
        let shape = broadcast_shape(x.shape(), y.shape())?;
        match self.guard {
            Some(guard) if !x.is_empty() => guard(y.as_slice()?).map(|()| shape),
            _ => Ok(shape),
        }
    }

    /// Computes `out` from wide operands. The one that is `None` is in `out`.
    fn fill(
        &self,
        x: Option<&Tensor>,
        y: Option<&Tensor>,
        shape: &Shape,
        out: &mut Tensor,
    ) -> Result<()> {
        let out = out.as_mut_slice::<U>()?;
        let (xs, ys) =
            (x.map(Tensor::as_slice::<T>).transpose()?, y.map(Tensor::as_slice::<T>).transpose()?);
        let is_flat = |side: Option<&[T]>| {
            side.is_none_or(|values| values.len() == out.len() || values.len() == 1)
        };
        if is_flat(xs) && is_flat(ys) && pool::task_count(out.len(), self.cost) == 1 {
            (self.run)(xs, ys, out);
            return Ok(());
        }
        let stand_in = [T::default()];
        let operands = [xs.zip(x), ys.zip(y)].map(|side| match side {
            Some((values, tensor)) => (values, &tensor.shape()[..]),
            None => (&stand_in[..], &[][..]),
        });
        for_each_run(operands, shape, out, self.cost, &|[left, right], out| {
            (self.run)(x.and(Some(left)), y.and(Some(right)), out);
        });
        Ok(())
    }
}

impl<T: Element, U: Element> Pairwise for Zip<T, U> {
    fn apply(&self, x: Tensor, y: Tensor) -> Result<Tensor> {
        let dtype = if U::DTYPE == T::DTYPE { x.dtype() } else { U::DTYPE };
        let (mut x, mut y) = (narrow(x, T::DTYPE)?, narrow(y, T::DTYPE)?);
        let shape = self.check(&x, &y)?;
        let is_free =
            |operand: &Tensor| self.forwards && operand.is_unique() && *operand.shape() == shape;
        let out = if is_free(&x) {
            self.fill(None, Some(&y), &shape, &mut x).map(|()| x)
        } else if is_free(&y) {
            self.fill(Some(&x), None, &shape, &mut y).map(|()| y)
        } else {
            let mut out = Tensor::scratch(U::DTYPE, &shape)?;
            self.fill(Some(&x), Some(&y), &shape, &mut out).map(|()| out)
        };
        narrow(out?, dtype)
    }

    fn into_kernel(self: Box<Self>) -> Box<dyn Kernel> {
        self
    }
}

impl<T: Element, U: Element> Kernel for Zip<T, U> {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        let (x, y) = (ctx.input(0), ctx.input(1));
        if x.dtype() != T::DTYPE {
            let (x, y) = (ctx.take_input(0), ctx.take_input(1));
            return ctx.set_output(0, self.apply(x, y)?);
        }
        if x.rank() == 0 && y.rank() == 0 {
            let (x, y, mut out) = (x.as_slice()?, y.as_slice()?, [U::default()]);
            self.guard.map_or(Ok(()), |guard| guard(y))?;
            (self.run)(Some(x), Some(y), &mut out);
            let [out] = out;
            return ctx.set_output(0, Tensor::scalar(out));
        }
        let shape = self.check(x, y)?;
        let candidates: &[usize] = if self.forwards { &[0, 1] } else { &[] };
        let (mut out, held) = ctx.forward_or_allocate(candidates, U::DTYPE, shape.clone())?;
        let [x, y] = [0, 1].map(|index| (held != Some(index)).then(|| ctx.input(index)));
        self.fill(x, y, &shape, &mut out)?;
        ctx.set_output(0, out)
    }
}

/// The shape that two shapes broadcast to.
#[inline]
pub(crate) fn broadcast_shape(x: &Shape, y: &Shape) -> Result<Shape> {
    if y.is_empty() || x == y {
        return Ok(x.clone());
    } else if x.is_empty() {
        return Ok(y.clone());
    }
    match broadcast_dims(x, y) {
        Some(dims) => Ok(dims[..].into()),
        None => bail!(InvalidArgument, "Incompatible shapes: {x} vs. {y}"),
    }
}

/// A vectorised f32 function.
pub(crate) fn vectorised(function: Binary) -> Box<Zip<f32, f32>> {
    let run = move |x: Option<&[f32]>, y: Option<&[f32]>, out: &mut [f32]| {
        let [x, y] = [x, y].map(|side| side.map_or(Operand::InPlace, Operand::Values));
        binary(function, x, y, out);
    };
    from_runs(1, run)
}

/// A function that takes whole runs, and can work in place.
pub(crate) fn from_runs<T>(
    cost: usize,
    run: impl Fn(Option<&[T]>, Option<&[T]>, &mut [T]) + Send + Sync + 'static,
) -> Box<Zip<T, T>> {
    Box::new(Zip { run: Box::new(run), cost, forwards: true, guard: None })
}

/// A cheap function whose result has the type of its arguments.
pub(crate) fn zip<T: Element + Copy>(
    f: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Box<Zip<T, T>> {
    from_runs(2, move |x, y, out| {
        staged(x, y, out, &|x, y, out| zip_run(x, y, out, |&x, &y| f(x, y)))
    })
}

/// A costly function. Taking a pointer lets all of them share one loop.
pub(crate) fn costly<T: Element + Copy>(f: fn(T, T) -> T) -> Box<Zip<T, T>> {
    let mut zip = zip(f);
    zip.cost = SCALAR_COST;
    zip
}

/// A cheap function that never works in place.
pub(crate) fn zip_to<T: Element, U: Element>(
    f: impl Fn(&T, &T) -> U + Send + Sync + 'static,
) -> Box<Zip<T, U>> {
    let run = move |x: Option<&[T]>, y: Option<&[T]>, out: &mut [U]| {
        zip_run(x.unwrap_or_default(), y.unwrap_or_default(), out, &f);
    };
    Box::new(Zip { run: Box::new(run), cost: 2, forwards: false, guard: None })
}

#[inline]
fn zip_run<T, U>(x: &[T], y: &[T], out: &mut [U], f: impl Fn(&T, &T) -> U) {
    match (x, y) {
        (_, [y]) if x.len() == out.len() => {
            out.iter_mut().zip(x).for_each(|(out, x)| *out = f(x, y))
        }
        ([x], [y]) => out.fill_with(|| f(x, y)),
        ([x], _) => out.iter_mut().zip(y).for_each(|(out, y)| *out = f(x, y)),
        _ => out.iter_mut().zip(x.iter().zip(y)).for_each(|(out, (x, y))| *out = f(x, y)),
    }
}

type Loop<'a, T> = &'a dyn Fn(&[T], &[T], &mut [T]);

/// Runs a loop that can't work in place, by copying an operand that the output holds piece by piece.
#[inline]
fn staged<T: Copy + Default>(x: Option<&[T]>, y: Option<&[T]>, out: &mut [T], run: Loop<'_, T>) {
    #[inline(never)]
    fn in_pieces<T: Copy + Default>(sides: [Option<&[T]>; 2], out: &mut [T], run: Loop<'_, T>) {
        const PIECE: usize = 64;
        let mut held = [T::default(); PIECE];
        for (index, out) in out.chunks_mut(PIECE).enumerate() {
            held[..out.len()].copy_from_slice(out);
            let [x, y] = sides.map(|side| match side {
                None => &held[..out.len()],
                Some(single @ [_]) => single,
                Some(values) => &values[index * PIECE..][..out.len()],
            });
            run(x, y, out);
        }
    }
    match (x, y) {
        (Some(x), Some(y)) => run(x, y, out),
        _ => in_pieces([x, y], out, run),
    }
}
