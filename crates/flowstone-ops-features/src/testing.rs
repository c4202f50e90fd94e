//! Runs tables of cases, one to a line, whose answers `scripts/answer_cases.py` gets from TensorFlow:
//!
//! ```text
//! StringJoin separator="-" | string ["a"] & string "b" => string ["a-b"]
//! $table = HashTableV2 key_dtype="int64" value_dtype="string"
//! LookupTableFindV2 | $table | int64[0,2] [] | string "%ff" => FAILED_PRECONDITION
//! ```
//!
//! Values are JSON, in which a string's `%XX` is a byte, and floats that JSON lacks and complex
//! numbers are strings. `&` joins the tensors of a list. `$name` is the first output of the line
//! that binds it. The types `Example` and `SequenceExample` serialize text protobufs. An answer
//! marked `# fixed` differs from TensorFlow's on purpose, and the script leaves it.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use flowstone_runtime::graph::OpSchema;
use flowstone_runtime::shape::Fact;
use flowstone_runtime::testing::Harness;
use serde_json::Value;

use crate::number::Number;
use crate::prelude::*;

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let mut registry = Registry::new();
    crate::register(&mut registry);
    registry
});

/// Checks each case's answer, that the op's shape rule allows it, and that the op survives the
/// case with any one input spoiled.
#[track_caller]
pub(crate) fn check(table: &str) {
    let (harness, mut bound, mut failures) =
        (Harness::new(crate::register), HashMap::new(), String::new());
    let mut calls = Vec::new();
    for case in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (call, expected) = case.split_once(" =>").map_or((case, ""), |(call, expected)| {
            (call, expected.trim_end_matches("# fixed").trim())
        });
        let (name, call) =
            call.split_once(" = ").filter(|_| call.starts_with('$')).unwrap_or(("", call));
        let call = Call::parse(call, &bound);
        let result = call.run(&harness);
        let is_right = match &result {
            Ok(outputs) if !name.is_empty() => bound.insert(name, outputs[0].clone()).is_none(),
            Ok(outputs) if expected.contains(' ') => {
                outputs.len() == expected.split(" | ").count()
                    && outputs.iter().zip(expected.split(" | ").map(tensor)).all(is_close)
            }
            Ok(outputs) => outputs.is_empty() && expected == "OK",
            Err(error) => error.code().name() == expected,
        };
        if !is_right {
            failures += &format!("{case}\n    got {result:?}\n");
        }
        calls.extend(result.is_ok().then_some(call));
    }
    for call in calls.iter().flat_map(Call::spoiled) {
        let result =
            catch_unwind(AssertUnwindSafe(|| Budget::new(1 << 20).scope(|| call.run(&harness))));
        if result.as_ref().map_or(true, |result| {
            result.as_ref().is_err_and(|error| error.code() == Code::Internal)
        }) {
            failures += &format!("{call:?}\n    got {result:?}\n");
        }
    }
    assert!(failures.is_empty(), "\n{failures}");
}

#[derive(Clone, Debug)]
struct Call<'a> {
    op: &'a str,
    attrs: Attrs,
    inputs: Vec<Tensor>,
}

impl<'a> Call<'a> {
    fn parse(call: &'a str, bound: &HashMap<&str, Tensor>) -> Call<'a> {
        let mut parts = call.split(" | ");
        let head = parts.next().expect("a case has an op");
        let ((op, mut rest), mut attrs) =
            (head.split_once(' ').unwrap_or((head, "")), Attrs::default());
        while let Some((name, after)) = rest.trim_start().split_once('=') {
            let mut values = serde_json::Deserializer::from_str(after).into_iter();
            attrs.set(name, attribute(name, &values.next().expect("a value").expect("JSON")));
            rest = &after[values.byte_offset()..];
        }
        let item = |item| bound.get(item).cloned().unwrap_or_else(|| tensor(item));
        let lists: Vec<Vec<Tensor>> = parts
            .map(|list| list.split(" & ").filter(|&item| item != "-").map(item).collect())
            .collect();
        let types: Vec<_> =
            lists.iter().map(|list| list.iter().map(Tensor::dtype).collect()).collect();
        OpSchema::builtin(op)
            .expect("a known op")
            .infer_attrs(&types, &mut attrs)
            .expect("all inputs");
        Call { op, attrs, inputs: lists.concat() }
    }

    /// The outputs; `INTERNAL` if they contradict the shape rule.
    fn run(&self, harness: &Harness) -> Result<Vec<Tensor>> {
        let operation = &Operation::builtin(self.op, self.attrs.clone())?;
        let rule = REGISTRY.spec(self.op).and_then(|spec| spec.shape_rule()).expect("a shape rule");
        let known = self
            .inputs
            .iter()
            .map(|input| Fact { shape: input.shape().into(), value: Some(input.clone()) });
        let claims = [known.collect(), vec![Fact::default(); self.inputs.len()]].map(|facts| {
            rule(&ShapeContext { operation, inputs: &facts.iter().collect::<Vec<_>>() })
        });
        let outputs = harness.run(self.op, self.attrs.clone(), self.inputs.clone())?;
        let holds = |claims: &Vec<PartialShape>| {
            claims.iter().zip(&outputs).all(|(claim, output)| claim.accepts(output.shape()))
        };
        match claims.iter().find(|claims| !claims.as_ref().is_ok_and(holds)) {
            Some(claims) => bail!(Internal, "the shape rule claims {claims:?} for {outputs:?}"),
            None => Ok(outputs),
        }
    }

    /// This call with one input or integer attribute changed, in each of many ways.
    fn spoiled(&self) -> Vec<Call<'a>> {
        let mut calls = Vec::new();
        for (index, input) in self.inputs.iter().enumerate() {
            for spoiled in spoil(input) {
                calls.push(self.clone());
                calls.last_mut().expect("just pushed").inputs[index] = spoiled;
            }
        }
        for (name, _) in self.attrs.iter().filter(|(_, value)| matches!(value, AttrValue::Int(_))) {
            calls.extend(
                EXTREMES.map(|value| Call {
                    attrs: self.attrs.clone().with(name, value),
                    ..self.clone()
                }),
            );
        }
        calls
    }
}

const EXTREMES: [i64; 7] = [i64::MIN, -1, 0, 1, i32::MAX as i64, 1 << 40, i64::MAX];

/// Tensors of other ranks and sizes, with an extreme first or last number, or with cut strings.
fn spoil(input: &Tensor) -> Vec<Tensor> {
    let shape = input.shape();
    let mut shapes = vec![
        Shape::SCALAR,
        [0].into(),
        [1 << 40, 0].into(),
        [0, 1 << 40].into(),
        shape.inserted(0, 1),
    ];
    shapes.extend(
        (0..shape.rank()).flat_map(|axis| {
            [shape.with(axis, 0), shape.with(axis, shape[axis].saturating_sub(1))]
        }),
    );
    let mut spoiled: Vec<_> = shapes.into_iter().map(|shape| input.view(0, shape)).collect();
    if let Ok(values) = input.to_i64s() {
        for (at, value) in [0, values.len().saturating_sub(1)]
            .into_iter()
            .flat_map(|at| EXTREMES.map(|value| (at, value)))
        {
            let changed: Vec<i64> = (0..values.len())
                .map(|other| if other == at { value } else { values[other] })
                .collect();
            spoiled.push(Tensor::from_i64s(input.dtype(), shape, &changed));
        }
    }
    spoiled
        .extend((0..4).map(|quarters| {
            map(input, |text: &Bytes| Ok(text.slice(..text.len() * quarters / 4)))
        }));
    spoiled.extend([f32::NAN, f32::INFINITY].map(|value| map(input, |_: &f32| Ok(value))));
    spoiled.extend([f64::NAN, f64::INFINITY].map(|value| map(input, |_: &f64| Ok(value))));
    spoiled.into_iter().flatten().collect()
}

fn attribute(name: &str, value: &Value) -> AttrValue {
    match value {
        Value::Array(items)
            if name.contains("shape")
                && !(name.ends_with("shapes") && items.iter().all(Value::is_array)) =>
        {
            PartialShape::new(items.iter().map(|size| size.as_u64().map(|size| size as usize)))
                .into()
        }
        Value::Array(items) => AttrValue::List(
            items.iter().map(|item| attribute(name.trim_end_matches('s'), item)).collect(),
        ),
        Value::String(text) => DType::from_name(text).map_or(text.as_str().into(), AttrValue::Type),
        Value::Bool(flag) => (*flag).into(),
        number => number
            .as_i64()
            .map_or_else(|| (number.as_f64().expect("a number") as f32).into(), AttrValue::Int),
    }
}

/// Parses a type, perhaps a shape, and a value or nested lists of values.
fn tensor(text: &str) -> Tensor {
    let (head, json) = text.split_once(' ').expect("a type and values");
    let (name, sizes) = head.split_at(head.find('[').unwrap_or(head.len()));
    let (mut items, mut shape) =
        (vec![serde_json::from_str::<Value>(json).expect("JSON")], Shape::SCALAR);
    while let Some(Value::Array(first)) = items.first() {
        shape.push(first.len());
        items = items
            .iter()
            .flat_map(|list| list.as_array().expect("lists of one depth"))
            .cloned()
            .collect();
    }
    let shape = serde_json::from_str::<Vec<usize>>(sizes).map_or(shape, Shape::from);
    let words: Vec<String> =
        items.iter().map(|item| item.as_str().map_or(item.to_string(), Into::into)).collect();
    fn parse<T: std::str::FromStr>(words: &[String]) -> Vec<T> {
        words
            .iter()
            .map(|word| word.parse().unwrap_or_else(|_| panic!("cannot parse '{word}'")))
            .collect()
    }
    let built = match DType::from_name(name) {
        None => Tensor::strings(
            shape,
            words.iter().map(|text| {
                flowstone_formats::text::to_binary(name, text.as_bytes()).expect("a text protobuf")
            }),
        ),
        Some(DType::String) => Tensor::strings(shape, words.iter().map(|text| unescape(text))),
        Some(DType::Bool) => Tensor::from_slice(shape, &parse::<bool>(&words)),
        Some(dtype) if dtype.is_integer() => i128::write(&parse(&words), dtype, &shape),
        Some(dtype) if dtype.is_float() => f64::write(&parse(&words), dtype, &shape),
        Some(dtype) => Complex64::write(&parse(&words), dtype, &shape),
    };
    built.expect("a valid literal")
}

fn unescape(text: &str) -> Vec<u8> {
    let mut pieces = text.split('%');
    let first = pieces.next().unwrap_or_default().bytes();
    first
        .chain(pieces.flat_map(|piece| {
            [u8::from_str_radix(&piece[..2], 16).expect("two hexadecimal digits")]
                .into_iter()
                .chain(piece.bytes().skip(2))
        }))
        .collect()
}

fn is_close((got, want): (&Tensor, Tensor)) -> bool {
    let tolerance = match want.dtype() {
        DType::F64 | DType::Complex128 => 1e-8,
        DType::F32 | DType::Complex64 => 1e-4,
        DType::F16 | DType::BF16 => 1e-2,
        _ => return *got == want,
    };
    let values = |tensor| Complex64::read(tensor).expect("numbers").into_owned();
    let is_near = |(got, want): (Complex64, Complex64)| {
        got == want
            || (got.is_nan() && want.is_nan())
            || (want.is_finite() && (got - want).norm() <= tolerance * (want.norm() + 0.1))
    };
    (got.dtype(), got.shape()) == (want.dtype(), want.shape())
        && values(got).into_iter().zip(values(&want)).all(is_near)
}
