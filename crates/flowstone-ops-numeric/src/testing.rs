//! Runs tables of cases written as text, one to a line:
//!
//! ```text
//! Sum keep_dims=true | int8 [[1, 2]] | int32 1 => int8 [[3]]
//! Div | int32 1 | int32 0 => INVALID_ARGUMENT
//! ```
//!
//! The expected results are TensorFlow's.

use flowstone_runtime::testing::Harness;

use crate::prelude::*;

/// Checks each case twice: with inputs that are shared, and with inputs that may be overwritten.
#[track_caller]
pub(crate) fn check(table: &str) {
    let harness = Harness::new(crate::register);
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
            harness.run(op, attrs, parts.map(tensor)),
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
    }
    assert!(failures.is_empty(), "\n{failures}");
}

fn attribute(text: &str) -> AttrValue {
    if let Some(items) = text.strip_prefix('[') {
        return AttrValue::List(items.trim_end_matches(']').split(',').map(attribute).collect());
    }
    let parsed = DType::from_name(text).map(AttrValue::Type);
    let parsed =
        parsed.or(text.parse().ok().map(AttrValue::Bool)).or(text.parse().ok().map(AttrValue::Int));
    parsed.or(text.parse().ok().map(AttrValue::Float)).unwrap_or(text.into())
}

/// Parses a type's name and a value or nested lists of values.
pub(crate) fn tensor(text: &str) -> Tensor {
    let (name, literal) = text.split_once(' ').expect("a type and values");
    let dtype = DType::from_name(name).expect("a type's name");
    let items: Vec<&str> =
        literal.split(['[', ']', ',', ' ']).filter(|item| !item.is_empty()).collect();
    let rank = literal.chars().take_while(|&c| c == '[').count();
    let (mut lists, mut depth) = (vec![0; rank], 0);
    for bracket in literal.matches(['[', ']']) {
        depth = if bracket == "[" { depth + 1 } else { depth - 1 };
        if bracket == "[" {
            lists[depth - 1] += 1;
        }
    }
    lists.push(items.len());
    let shape: Shape = lists.windows(2).map(|pair| pair[1] / pair[0]).collect();
    fn parse<T: Element + std::str::FromStr>(shape: Shape, items: &[&str]) -> Result<Tensor> {
        let value =
            |item: &&str| item.parse().unwrap_or_else(|_| panic!("'{item}' is not a {}", T::DTYPE));
        Tensor::from_slice(shape, &items.iter().map(value).collect::<Vec<T>>())
    }
    let build = || match dtype {
        DType::String => Tensor::strings(shape, items),
        _ => dispatch!(dtype, pod, T => parse::<T>(shape.clone(), &items))?.bitcast(dtype, shape),
    };
    build().expect("a valid literal")
}

fn is_close((got, want): (&Tensor, Tensor)) -> bool {
    let tolerance = match want.dtype() {
        DType::F64 | DType::Complex128 => 1e-8,
        DType::F32 | DType::Complex64 => 1e-5,
        DType::F16 | DType::BF16 => 1e-2,
        _ => return *got == want,
    };
    let values = |x: &Tensor| {
        cast(x, DType::Complex128).and_then(|x| x.as_slice::<Complex64>().map(<[_]>::to_vec))
    };
    let is_near = |(got, want): (Complex64, Complex64)| {
        got == want
            || (got.is_nan() && want.is_nan())
            || (want.is_finite() && (got - want).norm() <= tolerance * (want.norm() + 0.01))
    };
    let pairs = || values(got).into_iter().flatten().zip(values(&want).into_iter().flatten());
    (got.dtype(), got.shape()) == (want.dtype(), want.shape()) && pairs().all(is_near)
}
