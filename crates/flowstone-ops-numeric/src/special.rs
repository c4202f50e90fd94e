//! Special functions. Those without a vectorised form are computed in double precision.

use flowstone_math::broadcast::for_each_run;
use flowstone_math::elementwise::Unary;
use flowstone_math::special::*;

use crate::map::{SCALAR_COST, costly, vectorised};
use crate::prelude::*;
use crate::zip;

type OfOne = fn(f64) -> f64;
type OfTwo = fn(f64, f64) -> f64;

const OF_ONE: &[(&str, OfOne)] = &[
    ("Erf", libm::erf),
    ("Erfc", libm::erfc),
    ("Erfinv", erfinv),
    ("Ndtri", ndtri),
    ("Lgamma", libm::lgamma),
    ("Digamma", digamma),
    ("BesselI0", bessel_i0),
    ("BesselI0e", bessel_i0e),
    ("BesselI1", bessel_i1),
    ("BesselI1e", bessel_i1e),
    ("BesselJ0", libm::j0),
    ("BesselJ1", libm::j1),
    ("BesselK0", bessel_k0),
    ("BesselK0e", bessel_k0e),
    ("BesselK1", bessel_k1),
    ("BesselK1e", bessel_k1e),
    ("BesselY0", libm::y0),
    ("BesselY1", libm::y1),
    ("Dawsn", dawsn),
    ("Expint", expint),
    ("FresnelCos", fresnel_cos),
    ("FresnelSin", fresnel_sin),
    ("Spence", spence),
];

const OF_TWO: &[(&str, OfTwo)] = &[
    ("Igamma", igamma),
    ("Igammac", igammac),
    ("IgammaGradA", igamma_grad_a),
    ("RandomGammaGrad", gamma_sample_grad),
    ("Polygamma", polygamma),
    ("Zeta", zeta),
];

pub(crate) fn register(registry: &mut Registry) {
    for (name, _) in OF_ONE {
        pure(registry, name, DTypes::FLOAT, shapes::same, |op| {
            match (op.op(), wide_type(op.attr("T")?)) {
                ("Erf", DType::F32) => vectorised(op, Unary::Erf),
                ("Erfc", DType::F32) => vectorised(op, Unary::Erfc),
                _ => costly(op, find(OF_ONE, op)),
            }
        });
    }
    for (name, _) in OF_TWO {
        pure(registry, name, DTypes::FLOAT, shapes::broadcast, |op| {
            Ok(zip::costly(find(OF_TWO, op)))
        });
    }
    pure(registry, "Betainc", DTypes::FLOAT, shapes::broadcast, |_| {
        kernel(|ctx| incomplete_beta([ctx.input(0), ctx.input(1), ctx.input(2)]))
    });
    lower_vectors(
        registry,
        &[("Erf", VectorOp::Map(Unary::Erf)), ("Erfc", VectorOp::Map(Unary::Erfc))],
    );
}

fn find<F: Copy>(table: &[(&str, F)], op: &Operation) -> F {
    table.iter().find(|entry| entry.0 == op.op()).expect("only listed ops are registered").1
}

/// Each argument is a scalar or has the shape of the result.
fn incomplete_beta(args: [&Tensor; 3]) -> Result<Tensor> {
    let shape = args.iter().find(|arg| arg.rank() > 0).unwrap_or(&args[0]).shape();
    for arg in args {
        let fits = arg.rank() == 0 || arg.shape() == shape;
        ensure!(
            fits,
            "Shapes of a, b and x must be equal or scalar, but got {shape} vs. {}",
            arg.shape()
        );
    }
    let values = [args[0].to_f64s()?, args[1].to_f64s()?, args[2].to_f64s()?];
    let operands = [0, 1, 2].map(|i| (&values[i][..], &args[i].shape()[..]));
    let mut out = Tensor::scratch(DType::F64, shape)?;
    for_each_run(operands, shape, out.as_mut_slice::<f64>()?, 8 * SCALAR_COST, &|runs, out| {
        for (i, out) in out.iter_mut().enumerate() {
            let [a, b, x] = runs.map(|run| run[i % run.len()]);
            *out = betainc(a, b, x);
        }
    });
    narrow(out, args[0].dtype())
}

#[cfg(test)]
mod tests {
    #[test]
    fn gives_limits_and_nan_where_tensorflow_does_not() {
        crate::check_cases(
            "
            Erf | float64 [inf, -inf] => float64 [1, -1]
            BesselK0 | float32 [-1] => float32 [NaN]
            ",
        );
    }

    #[test]
    fn matches_tensorflow() {
        crate::check_cases(
            "
            Erf | float32 [-5, 0.5] => float32 [-1, 0.5205]
            Erfc | float64 [3] => float64 [2.2090497e-05]
            Lgamma | float32 [0.5, 10] => float32 [0.572365, 12.8018]
            Digamma | float64 [0.5, -1.5] => float64 [-1.963510026, 0.7031566406]
            Ndtri | float32 [0, 0.975] => float32 [-inf, 1.95996]
            BesselI0e | float32 [-2, 30] => float32 [0.308508, 0.0731459]
            Igamma | float32 [1, 5] | float32 2 => float32 [0.864665, 0.052653]
            Zeta | float64 2 | float64 [1, 3] => float64 [1.644934067, 0.3949340668]
            Betainc | float32 2 | float32 [1, 3] | float32 0.25 => float32 [0.0625, 0.261719]
            ",
        );
    }
}
