//! Running sums, products and log-sum-exps along an axis.

use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    for (name, types) in [
        ("Cumsum", DTypes::NUMBER),
        ("Cumprod", DTypes::NUMBER),
        ("CumulativeLogsumexp", DTypes::FLOAT),
    ] {
        pure(registry, name, types, shapes::same, build);
    }
}

#[derive(Clone, Copy)]
struct Scan {
    exclusive: bool,
    reverse: bool,
}

type Function = fn(Scan, &Tensor, usize) -> Result<Tensor>;

fn build(op: &Operation) -> Built {
    let (scan, dtype) =
        (Scan { exclusive: op.attr("exclusive")?, reverse: op.attr("reverse")? }, op.attr("T")?);
    let function: Function = match op.op() {
        "Cumsum" => {
            with_wide!(dtype, number, T => |scan, x, axis| scan.run(x, axis, T::ZERO, T::plus))
        }
        "Cumprod" => {
            with_wide!(dtype, number, T => |scan, x, axis| scan.run(x, axis, T::ONE, T::times))
        }
        _ => |scan, x, axis| scan.run(&cast(x, DType::F64)?, axis, f64::NEG_INFINITY, log_add_exp),
    };
    kernel(move |ctx| {
        let x = ctx.input(0);
        let axis = resolve_axis(integer_input(ctx, 1)?, x.rank())?;
        widened(x, &|x| function(scan, x, axis))
    })
}

fn log_add_exp(x: f64, y: f64) -> f64 {
    let (low, high) = (x.smaller(y), x.larger(y));
    if high.is_infinite() { high } else { high + (low - high).exp().ln_1p() }
}

impl Scan {
    fn run<T: Number>(
        self,
        x: &Tensor,
        axis: usize,
        identity: T,
        combine: impl Fn(T, T) -> T + Sync,
    ) -> Result<Tensor> {
        let (values, mut out) = (x.as_slice::<T>()?, Tensor::scratch(T::DTYPE, x.shape())?);
        let (len, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
        let block = len * inner;
        let start = |step: usize| inner * if self.reverse { len - 1 - step } else { step };
        pool::for_each_rows(out.as_mut_slice::<T>()?, block, 4 * block, &|first, out| {
            for (out, values) in out.chunks_mut(block).zip(values[first * block..].chunks(block)) {
                for i in start(0)..start(0) + inner {
                    out[i] = if self.exclusive { identity } else { values[i] };
                }
                for step in 1..len {
                    let (before, here) = (start(step - 1), start(step));
                    let term = if self.exclusive { before } else { here };
                    (0..inner)
                        .for_each(|i| out[here + i] = combine(out[before + i], values[term + i]));
                }
            }
        });
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_tensorflow() {
        crate::check_cases(
            "
            Cumsum | float32 [[1, 2], [3, 4]] | int32 0 => float32 [[1, 2], [4, 6]]
            Cumsum exclusive=true reverse=true | int32 [1, 2, 3] | int64 -1 => int32 [5, 3, 0]
            Cumprod exclusive=true | float64 [2, 3, 4] | int32 0 => float64 [1, 2, 6]
            CumulativeLogsumexp | float32 [-inf, 0, 1000] | int32 0 => float32 [-inf, 0, 1000]
            Cumsum | float32 [] | int32 0 => float32 []
            Cumsum | float32 [1] | int32 1 => INVALID_ARGUMENT
            ",
        );
    }
}
