//! Functions of single elements.

use std::f64::consts::{FRAC_2_SQRT_PI, TAU};

use super::formula::*;

/// The gradient, from the input `x`, the output `y`, and the output's gradient `d`.
type Unary = for<'a> fn(Term<'a>, Term<'a>, Term<'a>) -> Term<'a>;

/// The gradient before broadcasting is undone, from both inputs, the output, and its gradient.
type Binary = for<'a> fn([Term<'a>; 4]) -> Term<'a>;

fn square(x: Term<'_>) -> Term<'_> {
    x.then("Square")
}

#[rustfmt::skip]
const UNARY: &[(&str, Unary)] = &[
    ("Neg", |_, _, d| -d),
    ("Square", |x, _, d| d * x * 2.0),
    ("Sqrt", |_, y, d| y.conj().with("SqrtGrad", &[d])),
    ("Rsqrt", |_, y, d| y.conj().with("RsqrtGrad", &[d])),
    ("Reciprocal", |_, y, d| -d * square(y)),
    ("Inv", |_, y, d| -d * square(y)),
    ("Exp", |_, y, d| d * y),
    ("Expm1", |x, _, d| d * x.then("Exp")),
    ("Log", |x, _, d| d / x),
    ("Log1p", |x, _, d| d / (x + 1.0)),
    ("Sin", |x, _, d| d * x.then("Cos")),
    ("Cos", |x, _, d| -d * x.then("Sin")),
    ("Tan", |_, y, d| d * (square(y) + 1.0)),
    ("Asin", |x, _, d| d / (1.0 - square(x)).then("Sqrt")),
    ("Acos", |x, _, d| -d / (1.0 - square(x)).then("Sqrt")),
    ("Atan", |x, _, d| d / (square(x) + 1.0)),
    ("Sinh", |x, _, d| d * x.then("Cosh")),
    ("Cosh", |x, _, d| d * x.then("Sinh")),
    ("Tanh", |_, y, d| y.with("TanhGrad", &[d])),
    ("Asinh", |_, y, d| d / y.then("Cosh")),
    ("Acosh", |_, y, d| d / y.then("Sinh")),
    ("Atanh", |x, _, d| d / (1.0 - square(x))),
    ("Sigmoid", |_, y, d| y.with("SigmoidGrad", &[d])),
    ("Abs", |x, _, d| d * x.then("Sign")),
    ("Sign", |_, _, d| d.then("ZerosLike")),
    ("Conj", |_, _, d| d.conj()),
    ("Erf", |x, _, d| d * FRAC_2_SQRT_PI * (-square(x)).then("Exp")),
    ("Erfc", |x, _, d| d * -FRAC_2_SQRT_PI * (-square(x)).then("Exp")),
    ("Erfinv", |_, y, d| d / FRAC_2_SQRT_PI * square(y).then("Exp")),
    ("Ndtri", |_, y, d| d * TAU.sqrt() * (square(y) * 0.5).then("Exp")),
    ("Lgamma", |x, _, d| d * x.then("Digamma")),
    ("Digamma", |x, _, d| d * x.number(1.0).with("Polygamma", &[x])),
    ("Relu", |_, y, d| d.with("ReluGrad", &[y])),
    ("Relu6", |_, y, d| d.with("Relu6Grad", &[y])),
    ("LeakyRelu", |x, _, d| alike(x.node(), "LeakyReluGrad", &[d, x])),
    ("Elu", |_, y, d| d.with("EluGrad", &[y])),
    ("Selu", |_, y, d| d.with("SeluGrad", &[y])),
    ("Softplus", |x, _, d| d * x.then("Sigmoid")),
    ("Softsign", |x, _, d| d / square(x.then("Abs") + 1.0)),
];

#[rustfmt::skip]
const BINARY: &[(&str, Binary, Binary)] = &[
    ("Add AddV2", |[.., d]| d, |[.., d]| d),
    ("Sub", |[.., d]| d, |[.., d]| -d),
    ("Mul", |[_, b, _, d]| d * b, |[a, _, _, d]| d * a),
    ("MulNoNan", |[_, b, _, d]| d.with("MulNoNan", &[b]), |[a, _, _, d]| a.with("MulNoNan", &[d])),
    ("Div RealDiv", |[_, b, _, d]| d / b, |[_, b, y, d]| -d * (y / b)),
    ("DivNoNan", |[_, b, _, d]| d.with("DivNoNan", &[b]), |[_, b, y, d]| -d * y.with("DivNoNan", &[b])),
    ("FloorMod", |[.., d]| d, |[a, b, _, d]| -d * a.with("FloorDiv", &[b])),
    ("SquaredDifference", |[a, b, _, d]| d * 2.0 * (a - b), |[a, b, _, d]| d * -2.0 * (a - b)),
    ("Maximum", |[a, b, _, d]| d.only(a.with("GreaterEqual", &[b])), |[a, b, _, d]| d.only(a.with("Less", &[b]))),
    ("Minimum", |[a, b, _, d]| d.only(a.with("LessEqual", &[b])), |[a, b, _, d]| d.only(a.with("Greater", &[b]))),
    ("Pow", |[a, b, _, d]| d * b * a.with("Pow", &[b - 1.0]), |[a, _, y, d]| d * y * log_of_base(a)),
    ("Atan2", |[a, b, _, d]| d * b / (square(a) + square(b)), |[a, b, _, d]| -d * a / (square(a) + square(b))),
    ("Xlogy", |[a, b, _, d]| d * is_nonzero(a).with("Xlogy", &[b]), |[a, b, _, d]| d * a.with("Xdivy", &[b])),
    ("Xlog1py", |[a, b, _, d]| d * is_nonzero(a).with("Xlog1py", &[b]), |[a, b, _, d]| d * a.with("Xdivy", &[b + 1.0])),
    ("Xdivy", |[a, b, _, d]| d * is_nonzero(a).with("Xdivy", &[b]), |[a, b, _, d]| -d * a.with("Xdivy", &[square(b)])),
    ("Complex", |[a, .., d]| part(d, "Real", a), |[a, .., d]| part(d, "Imag", a)),
    // Gradient kernels, so that gradients can be differentiated again.
    ("TanhGrad", |[y, g, _, d]| d * -2.0 * g * y, |[y, .., d]| y.with("TanhGrad", &[d])),
    ("SigmoidGrad", |[y, g, _, d]| d * g * (1.0 - y * 2.0), |[y, .., d]| y.with("SigmoidGrad", &[d])),
    ("SqrtGrad", |[y, _, z, d]| -d * z / y, |[y, .., d]| d * 0.5 / y),
    ("RsqrtGrad", |[y, g, _, d]| d * -1.5 * g * square(y), |[y, .., d]| y.with("RsqrtGrad", &[d])),
    ("ReluGrad Relu6Grad LeakyReluGrad", |[_, x, _, d]| alike(x.node(), x.node().op(), &[d, x]), |[.., d]| d.then("ZerosLike")),
    ("EluGrad SeluGrad", |[_, y, _, d]| d.with(y.node().op(), &[y]), |[g, y, _, d]| (d * g).only(y.with("Less", &[y.number(0.0)]))),
];

fn is_nonzero(x: Term<'_>) -> Term<'_> {
    x.with("NotEqual", &[x.number(0.0)]).cast(x.dtype())
}

/// The logarithm where it exists, and zero elsewhere.
fn log_of_base(x: Term<'_>) -> Term<'_> {
    let exists =
        x.with(if x.dtype().is_complex() { "NotEqual" } else { "Greater" }, &[x.number(0.0)]);
    exists.with("SelectV2", &[x, x.number(1.0)]).then("Log")
}

/// `Real` or `Imag`, in the type of `like`.
pub(super) fn part<'a>(z: Term<'a>, op: &str, like: Term<'a>) -> Term<'a> {
    z.node().build(op, attrs! { Tout: like.dtype() }, &[z])
}

/// A complex number of the first input's type.
fn complex<'a>(re: Term<'a>, im: Term<'a>) -> Term<'a> {
    re.node().build("Complex", attrs! { Tout: re.node().input(0).dtype() }, &[re, im])
}

pub(super) fn register(registry: &mut Registry) {
    for &(op, rule) in UNARY {
        registry
            .op(op)
            .gradient(move |n, _| Ok(rule(n.input(0).conj(), n.output(0).conj(), n.gradient(0))));
    }
    for &(ops, first, second) in BINARY {
        for op in ops.split_whitespace() {
            registry.op(op).gradient(move |n, i| {
                let [a, b, y] = [n.input(0), n.input(1), n.output(0)].map(Formula::conj);
                Ok([first, second][i]([a, b, y, n.gradient(0)]).unbroadcast(n.input(i)))
            });
        }
    }
}

pub(super) const RULES: &[Entry] = &[
    (
        "Floor Ceil Round Rint FloorDiv TruncateDiv ZerosLike OnesLike OneHot Range LinSpace",
        |n, _| Ok(n.none()),
    ),
    ("AddN AccumulateNV2", |n, _| Ok(n.gradient(0))),
    ("Cast", |n, _| Ok(n.gradient(0).cast(n.input(0).dtype()))),
    ("Real", |n, _| Ok(complex(n.gradient(0), n.gradient(0).number(0.0)))),
    ("Imag", |n, _| Ok(complex(n.gradient(0).number(0.0), n.gradient(0)))),
    ("ComplexAbs", |n, _| {
        let scale = n.gradient(0).with("DivNoNan", &[n.output(0)]);
        Ok(complex(scale, scale.number(0.0)) * n.input(0))
    }),
    ("Angle", |n, _| Ok(complex(n.gradient(0).number(0.0), n.gradient(0)) / n.input(0).conj())),
    ("Select SelectV2", |n, i| {
        let (d, zeros) = (n.gradient(0), n.gradient(0).then("ZerosLike"));
        let sides = if i == 1 { [d, zeros] } else { [zeros, d] };
        Ok(n.input(0).with(n.op(), &sides).unbroadcast(n.input(i)))
    }),
    ("ClipByValue", |n, i| {
        let [below, above] =
            [("Less", 1), ("Greater", 2)].map(|(op, at)| n.input(0).with(op, &[n.input(at)]));
        let chosen = [below.with("LogicalOr", &[above]).then("LogicalNot"), below, above][i];
        Ok(n.gradient(0).only(chosen).unbroadcast(n.input(i)))
    }),
    (
        "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel",
        |n, i| {
            let inputs = [vec![n.gradient(0)], n.inputs()].concat();
            Ok(alike(n, &format!("{}Gradient", n.op()), &inputs).sibling(i))
        },
    ),
    ("QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3", |n, i| {
        Ok(if i == 0 { n.gradient(0) } else { n.none() })
    }),
];
