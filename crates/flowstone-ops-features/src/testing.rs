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

use flowstone_runtime::graph::OpSchema;
use flowstone_runtime::shape::Fact;
use flowstone_runtime::testing::Harness;
use serde_json::Value;

use crate::number::Number;
use crate::prelude::*;

/// Checks each case's answer, and that the op's shape rule allows it.
#[track_caller]
pub(crate) fn check(table: &str) {
    let (harness, mut bound, mut failures) =
        (Harness::new(crate::register), HashMap::new(), String::new());
    for case in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (call, expected) = case.split_once(" =>").map_or((case, ""), |(call, expected)| {
            (call, expected.trim_end_matches("# fixed").trim())
        });
        let (name, call) =
            call.split_once(" = ").filter(|_| call.starts_with('$')).unwrap_or(("", call));
        let result = run(&harness, call, &bound);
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
    }
    assert!(failures.is_empty(), "\n{failures}");
}

fn run(harness: &Harness, call: &str, bound: &HashMap<&str, Tensor>) -> Result<Vec<Tensor>> {
    let mut parts = call.split(" | ");
    let head = parts.next().expect("a case has an op");
    let (op, mut rest) = head.split_once(' ').unwrap_or((head, ""));
    let (schema, mut attrs) = (OpSchema::builtin(op).expect("a known op"), Attrs::default());
    while let Some((name, after)) = rest.trim_start().split_once('=') {
        let mut values = serde_json::Deserializer::from_str(after).into_iter();
        attrs.set(name, attribute(name, &values.next().expect("a value").expect("JSON")));
        rest = &after[values.byte_offset()..];
    }
    let argument = |text: &str| {
        text.split(" & ")
            .filter(|&item| item != "-")
            .map(|item| bound.get(item).cloned().unwrap_or_else(|| tensor(item)))
            .collect()
    };
    let arguments: Vec<Vec<Tensor>> = parts.map(argument).collect();
    schema.infer_attrs(
        &arguments.iter().map(|list| list.iter().map(Tensor::dtype).collect()).collect::<Vec<_>>(),
        &mut attrs,
    )?;
    let outputs = harness.run(op, attrs.clone(), arguments.concat())?;
    check_shapes(&Operation::builtin(op, attrs)?, &arguments.concat(), &outputs)
        .map_err(|error| error.with_code(Code::Internal))?;
    Ok(outputs)
}

fn check_shapes(operation: &Operation, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
    let mut registry = Registry::new();
    crate::register(&mut registry);
    let rule = registry
        .spec(operation.op())
        .and_then(|spec| spec.shape_rule())
        .expect("every op has a shape rule");
    let known =
        inputs.iter().map(|input| Fact { shape: input.shape().into(), value: Some(input.clone()) });
    for facts in [known.collect(), vec![Fact::default(); inputs.len()]] {
        let claims = rule(&ShapeContext { operation, inputs: &facts.iter().collect::<Vec<_>>() })?;
        ensure!(
            claims.iter().zip(outputs).all(|(claim, output)| claim.accepts(output.shape())),
            "the shape rule claims {claims:?} for {outputs:?}"
        );
    }
    Ok(())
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
