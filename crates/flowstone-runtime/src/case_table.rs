//! Tests of ops as tables of text, one case to a line: the op and its attributes, its inputs, and
//! then its outputs or a status code.
//!
//! ```text
//! Sum keep_dims=true | int8 [[1, 2]] | int32 1 => int8 [[3]]
//! Div | int32 1 | int32 0 => INVALID_ARGUMENT
//! Reshape | int8[2,3] .. | int32 [-1] => int8[6] ..
//! ```
//!
//! A shape may follow a type's name. Then the values may be flat, or `..` to count from zero.

use flowstone_graph::{AttrValue, Attrs, OpSchema, Operation};
use flowstone_tensor::{
    Complex32, Complex64, DType, Element, PartialShape, Result, Shape, Tensor, dispatch, ensure,
};

use crate::Registry;
use crate::shape::{Fact, ShapeContext};
use crate::testing::Harness;

/// Panics unless each case holds, both with inputs that are shared and with inputs that may be
/// overwritten, and the op's shape rule agrees with the outputs however little it is told.
#[track_caller]
pub fn check(register: fn(&mut Registry), table: &str) {
    let (harness, mut registry) = (Harness::new(register), Registry::new());
    register(&mut registry);
    let mut failures = String::new();
    for case in table.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (call, expected) = case.split_once(" => ").expect("a case has an arrow");
        let mut parts = call.split(" | ");
        let mut words = parts.next().expect("a case has an op").split(' ');
        let op = words.next().expect("a case has an op");
        let attrs: Attrs =
            words.filter_map(|word| word.split_once('=')).map(|(k, v)| (k, attribute(v))).collect();
        let inputs: Vec<Tensor> = parts.clone().map(tensor).collect();
        let results = [
            harness.run(op, attrs.clone(), inputs.clone()),
            harness.run(op, attrs.clone(), parts.map(tensor)),
        ];
        let is_right = |result: &&Result<Vec<Tensor>>| match (result, expected.contains(' ')) {
            (Ok(got), true) => {
                got.len() == expected.split(" | ").count()
                    && got.iter().zip(expected.split(" | ").map(tensor)).all(is_close)
            }
            (Err(error), false) => error.code().name() == expected,
            _ => false,
        };
        if let Some(wrong) = results.iter().find(|result| !is_right(result)) {
            failures += &format!("{case}\n    got {wrong:?}\n");
        }
        // Where the op fails its rule may too, but must not panic.
        let ruled = check_rule(&registry, op, attrs, &inputs, results[0].as_deref().unwrap_or(&[]));
        if let (Err(error), Ok(_)) = (ruled, &results[0]) {
            failures += &format!("{case}\n    its shape rule: {error}\n");
        }
    }
    assert!(failures.is_empty(), "\n{failures}");
}

fn check_rule(
    registry: &Registry,
    op: &str,
    mut attrs: Attrs,
    inputs: &[Tensor],
    outputs: &[Tensor],
) -> Result<()> {
    let Some(rule) = registry.spec(op).and_then(|spec| spec.shape) else { return Ok(()) };
    let types: Vec<_> = inputs.iter().map(|input| vec![input.dtype()]).collect();
    OpSchema::builtin(op).expect("a built-in op").infer_attrs(&types, &mut attrs)?;
    let operation = &Operation::builtin(op, attrs)?;
    let fact = |input: &Tensor, knowledge| Fact {
        shape: match knowledge {
            0 => PartialShape::UNKNOWN,
            1 => PartialShape::new(vec![None; input.rank()]),
            _ => input.shape().into(),
        },
        value: (knowledge == 3).then(|| input.clone()),
    };
    for (first, others) in (0..4).flat_map(|first| (0..4).map(move |others| (first, others))) {
        let facts: Vec<_> = (0..)
            .zip(inputs)
            .map(|(i, input)| fact(input, if i == 0 { first } else { others }))
            .collect();
        let shapes = rule(&ShapeContext { operation, inputs: &facts.iter().collect::<Vec<_>>() })?;
        for (shape, output) in shapes.iter().zip(outputs) {
            ensure!(
                shape.accepts(output.shape()),
                "gave {shape} for {} from {facts:?}",
                output.shape()
            );
        }
    }
    Ok(())
}

/// The attribute that a word of a table stands for.
pub fn attribute(text: &str) -> AttrValue {
    if let Some(items) = text.strip_prefix('[') {
        return AttrValue::List(items.trim_end_matches(']').split(',').map(attribute).collect());
    }
    let parsed = DType::from_name(text).map(AttrValue::Type);
    let parsed =
        parsed.or(text.parse().ok().map(AttrValue::Bool)).or(text.parse().ok().map(AttrValue::Int));
    parsed.or(text.parse().ok().map(AttrValue::Float)).unwrap_or(text.into())
}

fn items(literal: &str) -> impl Iterator<Item = &str> {
    literal.split(['[', ']', ',', ' ']).filter(|item| !item.is_empty())
}

fn nested_shape(literal: &str) -> Shape {
    let rank = literal.chars().take_while(|&c| c == '[').count();
    let (mut lists, mut depth) = (vec![0; rank], 0);
    for bracket in literal.matches(['[', ']']) {
        depth = if bracket == "[" { depth + 1 } else { depth - 1 };
        if bracket == "[" {
            lists[depth - 1] += 1;
        }
    }
    lists.push(items(literal).count());
    lists.windows(2).map(|pair| pair[1] / pair[0]).collect()
}

/// Parses a tensor as a table writes it.
pub fn tensor(text: &str) -> Tensor {
    fn parse<T: Element + std::str::FromStr>(shape: Shape, values: &[String]) -> Result<Tensor> {
        let value = |item: &String| {
            item.parse().unwrap_or_else(|_| panic!("'{item}' is not a {}", T::DTYPE))
        };
        Tensor::from_slice(shape, &values.iter().map(value).collect::<Vec<T>>())
    }
    let (name, literal) = text.split_once(' ').expect("a type and values");
    let (name, shape) = match name.split_once('[') {
        Some((name, dims)) => (name, items(dims).map(|dim| dim.parse().expect("a size")).collect()),
        None => (name, nested_shape(literal)),
    };
    let dtype = DType::from_name(name).expect("a type's name");
    let values: Vec<String> = match literal {
        ".." => (0..shape.iter().product()).map(|i: usize| i.to_string()).collect(),
        _ => items(literal).map(Into::into).collect(),
    };
    let build = || match dtype {
        DType::String => Tensor::strings(shape, values),
        _ => dispatch!(dtype, pod, T => parse::<T>(shape.clone(), &values))?.bitcast(dtype, shape),
    };
    build().expect("a valid literal")
}

fn complex_values(tensor: &Tensor) -> Result<Vec<Complex64>> {
    let widen = |z: &Complex32| Complex64::new(z.re.into(), z.im.into());
    Ok(match tensor.dtype() {
        DType::Complex128 => tensor.as_slice()?.to_vec(),
        DType::Complex64 => tensor.as_slice()?.iter().map(widen).collect(),
        _ => tensor.to_f64s()?.into_iter().map(Into::into).collect(),
    })
}

fn is_close((got, want): (&Tensor, Tensor)) -> bool {
    let tolerance = match want.dtype() {
        DType::F64 | DType::Complex128 => 1e-8,
        DType::F32 | DType::Complex64 => 1e-5,
        DType::F16 | DType::BF16 => 1e-2,
        _ => return *got == want,
    };
    let is_near = |(got, want): (Complex64, Complex64)| {
        got == want
            || (got.is_nan() && want.is_nan())
            || (want.is_finite() && (got - want).norm() <= tolerance * (want.norm() + 0.01))
    };
    let values = |tensor| complex_values(tensor).into_iter().flatten();
    (got.dtype(), got.shape()) == (want.dtype(), want.shape())
        && values(got).zip(values(&want)).all(is_near)
}
