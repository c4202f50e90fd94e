//! Activation functions, and the gradient kernels of elementwise functions.

use flowstone_math::elementwise::{Binary, Unary};

use crate::arithmetic::unless_zero;
use crate::complex::Conjugate;
use crate::map;
use crate::prelude::*;
use crate::zip::{Pairwise, costly, vectorised, zip};

pub(crate) fn register(registry: &mut Registry) {
    for name in ["Relu", "Relu6"] {
        pure(registry, name, DTypes::REAL | DType::QI8, shapes::same, rectifier);
    }
    pure(registry, "LeakyRelu", DTypes::FLOAT, shapes::same, leaky_relu);
    for name in ["Elu", "Selu", "Softplus", "Softsign"] {
        pure(registry, name, DTypes::FLOAT, shapes::same, smooth);
    }
    let gradients: [(&[&str], DTypes); 3] = [
        (&["ReluGrad", "Relu6Grad"], DTypes::REAL),
        (&["LeakyReluGrad", "EluGrad", "SeluGrad", "SoftplusGrad", "SoftsignGrad"], DTypes::FLOAT),
        (
            &["SigmoidGrad", "TanhGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"],
            INEXACT,
        ),
    ];
    for (names, types) in gradients {
        for name in names {
            pure(registry, name, types, shapes::same, gradient);
        }
    }
    lower_vectors(
        registry,
        &[
            ("LeakyRelu", VectorOp::LeakyRelu),
            ("Relu", VectorOp::Map(Unary::Relu)),
            ("Relu6", VectorOp::Map(Unary::Relu6)),
            ("Elu", VectorOp::Map(Unary::Elu)),
            ("Selu", VectorOp::Map(Unary::Selu)),
            ("Softplus", VectorOp::Map(Unary::Softplus)),
            ("Softsign", VectorOp::Map(Unary::Softsign)),
            ("ReluGrad", VectorOp::Gradient(Binary::ReluGrad)),
            ("Relu6Grad", VectorOp::Gradient(Binary::Relu6Grad)),
            ("SigmoidGrad", VectorOp::Gradient(Binary::SigmoidGrad)),
            ("TanhGrad", VectorOp::Gradient(Binary::TanhGrad)),
        ],
    );
}

fn rectifier(op: &Operation) -> Built {
    let is_capped = op.op() == "Relu6";
    match wide_type(op.attr("T")?) {
        DType::F32 => map::vectorised(op, if is_capped { Unary::Relu6 } else { Unary::Relu }),
        dtype => dispatch!(dtype, [f64, i32, i64, u64], T => {
            let cap = T::from_f64(if is_capped { 6.0 } else { f64::INFINITY });
            map::map(op, move |x: T| x.larger(T::ZERO).smaller(cap))
        }),
    }
}

fn leaky_relu(op: &Operation) -> Built {
    let alpha: f32 = op.attr("alpha")?;
    if op.attr::<DType>("T")? == DType::F64 {
        return map::map(op, move |x: f64| if x > 0.0 { x } else { x * f64::from(alpha) });
    }
    let function = vectorised(Binary::LeakyRelu);
    kernel(move |ctx| function.apply(ctx.take_input(0), Tensor::scalar(alpha)))
}

fn smooth(op: &Operation) -> Built {
    let (single, double): (_, fn(f64) -> f64) = match op.op() {
        "Elu" => (Unary::Elu, |x| if x < 0.0 { x.exp_m1() } else { x }),
        "Selu" => (Unary::Selu, |x| {
            if x < 0.0 { Unary::SELU_DEPTH * x.exp_m1() } else { Unary::SELU_SCALE * x }
        }),
        "Softplus" => (Unary::Softplus, |x| x.larger(0.0) + (-x.abs()).exp().ln_1p()),
        _ => (Unary::Softsign, |x| x / (x.abs() + 1.0)),
    };
    if op.attr::<DType>("T")? == DType::F64 {
        map::costly(op, double)
    } else {
        map::vectorised(op, single)
    }
}

fn gradient(op: &Operation) -> Built {
    let function = gradient_function(op, wide_type(op.attr("T")?))?.into_kernel();
    Ok(Box::new(move |ctx: &mut Context<'_>| {
        same_shape(ctx, 0, 1).and_then(|()| function.compute(ctx))
    }))
}

/// Activations take the incoming gradient first, and the other functions their own result.
fn gradient_function(op: &Operation, dtype: DType) -> Result<Box<dyn Pairwise>> {
    Ok(match (op.op(), dtype) {
        ("ReluGrad", DType::F32) => vectorised(Binary::ReluGrad),
        ("Relu6Grad", DType::F32) => vectorised(Binary::Relu6Grad),
        ("SigmoidGrad", DType::F32) => vectorised(Binary::SigmoidGrad),
        ("TanhGrad", DType::F32) => vectorised(Binary::TanhGrad),
        (name @ ("ReluGrad" | "Relu6Grad"), _) => dispatch!(dtype, [f64, i32, i64, u64], T => {
            let cap = (name == "Relu6Grad").then_some(T::from_f64(6.0));
            let is_active = move |x: T| x > T::ZERO && cap.is_none_or(|cap| x < cap);
            zip(move |dy: T, x| dy.times(if is_active(x) { T::ONE } else { T::ZERO }))
        }),
        ("LeakyReluGrad", _) => with_wide!(dtype, float, T => {
            let alpha = T::from(op.attr::<f32>("alpha")?);
            zip(move |dy: T, x| if x > 0.0 { dy } else { dy * alpha })
        }),
        ("EluGrad", _) => {
            with_wide!(dtype, float, T => zip(|dy: T, y| if y < 0.0 { (y + 1.0) * dy } else { dy }))
        }
        ("SeluGrad", _) => with_wide!(dtype, float, T => {
            let (scale, depth) = (T::from_f64(Unary::SELU_SCALE), T::from_f64(Unary::SELU_DEPTH));
            zip(move |dy: T, y| dy * if y < 0.0 { y + depth } else { scale })
        }),
        ("SoftplusGrad", _) => {
            with_wide!(dtype, float, T => costly(|dy: T, x| dy / ((-x).exp() + 1.0)))
        }
        ("SoftsignGrad", _) => {
            with_wide!(dtype, float, T => zip(|dy: T, x| dy / (x.abs() + 1.0).powi(2)))
        }
        ("SigmoidGrad", _) => {
            dispatch!(dtype, [f64, Complex64], T => zip(|y: T, dy| dy * y * (1.0 - y)))
        }
        ("TanhGrad", _) => {
            dispatch!(dtype, [f64, Complex64], T => zip(|y: T, dy| dy * (1.0 - y * y)))
        }
        ("SqrtGrad", _) => with_wide!(dtype, inexact, T => {
            zip(|y: T, dy| unless_zero(dy, (0.5 * dy).over(y.conjugate())))
        }),
        ("RsqrtGrad", _) => with_wide!(dtype, inexact, T => {
            zip(|y: T, dy| unless_zero(dy, -0.5 * (dy * y.conjugate()) * (y * y).conjugate()))
        }),
        _ => {
            with_wide!(dtype, inexact, T => zip(|y: T, dy| unless_zero(dy, -dy * (y * y).conjugate())))
        }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_tensorflow() {
        crate::check_cases(
            "
            Relu | float32 [-1, 0, 2, NaN] => float32 [0, 0, 2, NaN]
            Relu | int8 [-1, 100] => int8 [0, 100]
            Relu6 | float64 [-1, 3, 7] => float64 [0, 3, 6]
            Relu6 | float16 [[-1], [6.5]] => float16 [[0], [6]]
            LeakyRelu alpha=1.5 | float32 [-2, 2] => float32 [-3, 2]
            LeakyRelu alpha=0.25 | float64 -2 => float64 -0.5
            Elu | float32 [-100, -0.00001, 3] => float32 [-1, -1.00136e-05, 3]
            Selu | float64 [-1, 1] => float64 [-1.111330738, 1.050700987]
            Softplus | float32 [-100, 0, 100] => float32 [0, 0.693147, 100]
            Softsign | bfloat16 [-3, 1] => bfloat16 [-0.75, 0.5]
            ReluGrad | float32 [1, 2, 3] | float32 [-1, 0, 1] => float32 [0, 0, 3]
            ReluGrad | float32 [1, 2] | float32 [1] => INVALID_ARGUMENT
            Relu6Grad | float64 [1, 2, 3] | float64 [0, 3, 6] => float64 [0, 2, 0]
            LeakyReluGrad alpha=0.5 | float32 [4, 4] | float32 [0, 1] => float32 [2, 4]
            EluGrad | float32 [2, 2] | float32 [-0.5, 1] => float32 [1, 2]
            SeluGrad | float32 [2, 2] | float32 [-0.5, 1] => float32 [2.5162, 2.1014]
            SoftplusGrad | float32 [2, 2] | float32 [-100, 1] => float32 [0, 1.46212]
            SoftsignGrad | float64 [2, 2] | float64 [-3, 1] => float64 [0.125, 0.5]
            SigmoidGrad | complex64 [1+2i] | complex64 [3-1i] => complex64 [10-10i]
            TanhGrad | float32 [0.5] | float32 [2] => float32 [1.5]
            SqrtGrad | float32 [4] | float32 [2] => float32 [0.25]
            SqrtGrad | float32 [0, 0] | float32 [0, 1] => float32 [0, inf]
            RsqrtGrad | float32 [inf] | float32 [0] => float32 [0]
            InvGrad | float64 [inf] | float64 [0] => float64 [0]
            RsqrtGrad | complex128 [1+2i] | complex128 [3-1i] => complex128 [15.5-8.5i]
            ReciprocalGrad | float64 [4] | float64 [2] => float64 [-32]
            ",
        );
    }
}
