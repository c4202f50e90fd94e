//! The one-line form of an op schema, as in `schemas.txt` and for users' ops:
//!
//! ```text
//! schema    = NAME "(" args ") -> (" args ")" { "; " attribute } [ "; stateful" ]
//! argument  = NAME ": " [ "ref " ] ( [ ATTR " * " ] ( DTYPE | ATTR ) | "list(" ATTR ")" )
//! attribute = NAME ": " ( KIND | "list(" KIND ")" ) [ " in " A "|" B ] [ " min " N ] [ " = " JSON ]
//! ```

use std::str::FromStr;

use flowstone_tensor::{DType, Error, PartialShape, Result, Shape, Tensor, error};
use serde_json::Value;

use crate::{Arg, ArgType, AttrDef, AttrKind, AttrValue, FuncRef, OpSchema};

impl FromStr for OpSchema {
    type Err = Error;

    fn from_str(text: &str) -> Result<OpSchema> {
        let bad = |part: &str| error!(InvalidArgument, "cannot read '{part}' in schema '{text}'");
        let mut parts = text.split(';').map(str::trim);
        let head = parts.next().unwrap_or_default();
        let (name, inputs, outputs) = split_head(head).ok_or_else(|| bad(head))?;
        let args = |list: &str| -> Result<Vec<Arg>> {
            let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
            items.map(|item| argument(item).ok_or_else(|| bad(item))).collect()
        };
        let (inputs, outputs) = (args(inputs)?, args(outputs)?);
        let mut schema = OpSchema { name: name.into(), inputs, outputs, ..Default::default() };
        for part in parts {
            match part {
                "stateful" => schema.stateful = true,
                _ => schema.attrs.push(attribute(part).ok_or_else(|| bad(part))?),
            }
        }
        Ok(schema)
    }
}

impl AttrKind {
    /// The kind in TensorFlow's spelling of a type, and whether that is a list.
    pub fn parse(text: &str) -> Option<(AttrKind, bool)> {
        let kind = match in_list(text).unwrap_or(text) {
            "string" => AttrKind::String,
            "int" => AttrKind::Int,
            "float" => AttrKind::Float,
            "bool" => AttrKind::Bool,
            "type" => AttrKind::Type,
            "shape" => AttrKind::Shape,
            "tensor" => AttrKind::Tensor,
            "func" => AttrKind::Func,
            _ => return None,
        };
        Some((kind, in_list(text).is_some()))
    }
}

fn split_head(head: &str) -> Option<(&str, &str, &str)> {
    let (call, outputs) = head.split_once("->")?;
    let (name, inputs) = call.trim().strip_suffix(')')?.split_once('(')?;
    Some((name, inputs, outputs.trim().strip_prefix('(')?.strip_suffix(')')?))
}

fn in_list(text: &str) -> Option<&str> {
    text.strip_prefix("list(")?.strip_suffix(')')
}

fn split_off<'a>(text: &'a str, separator: &str) -> (&'a str, Option<&'a str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn argument(text: &str) -> Option<Arg> {
    let (name, rest) = text.split_once(": ")?;
    let (is_ref, rest) = rest.strip_prefix("ref ").map_or((false, rest), |rest| (true, rest));
    let (count, rest) = rest.split_once(" * ").map_or((None, rest), |(n, t)| (Some(n.into()), t));
    let types = match (in_list(rest), DType::from_name(rest)) {
        (Some(attr), _) => ArgType::List(attr.into()),
        (None, Some(dtype)) => ArgType::Fixed(dtype),
        (None, None) => ArgType::Attr(rest.into()),
    };
    Some(Arg { name: name.into(), types, count, is_ref })
}

fn attribute(text: &str) -> Option<AttrDef> {
    let (name, rest) = text.split_once(": ")?;
    let (rest, default) = split_off(rest, " = ");
    let (rest, minimum) = split_off(rest, " min ");
    let (rest, allowed) = split_off(rest, " in ");
    let (kind, is_list) = AttrKind::parse(rest)?;
    let default = match default.map(serde_json::from_str::<Value>).transpose().ok()? {
        None => None,
        Some(json) if is_list => Some(AttrValue::List(
            json.as_array()?.iter().map(|item| value(kind, item)).collect::<Option<_>>()?,
        )),
        Some(json) => Some(value(kind, &json)?),
    };
    let allowed = allowed.into_iter().flat_map(|list| list.split('|'));
    let allowed = allowed.filter(|item| kind == AttrKind::String || !item.is_empty());
    Some(AttrDef {
        name: name.into(),
        kind,
        is_list,
        default,
        allowed: allowed.map(|item| value(kind, &item.into())).collect::<Option<_>>()?,
        minimum: minimum.map(str::parse).transpose().ok()?,
    })
}

fn value(kind: AttrKind, json: &Value) -> Option<AttrValue> {
    Some(match kind {
        AttrKind::String => json.as_str()?.into(),
        AttrKind::Int => json.as_i64()?.into(),
        // JSON has no infinity, so that is written as a string.
        AttrKind::Float => (json.as_f64().or_else(|| json.as_str()?.parse().ok())? as f32).into(),
        AttrKind::Bool => json.as_bool()?.into(),
        AttrKind::Type => DType::from_name(json.as_str()?)?.into(),
        AttrKind::Shape if json.is_null() => PartialShape::UNKNOWN.into(),
        AttrKind::Shape => PartialShape::from_i64s(&integers(json)?).into(),
        AttrKind::Tensor => {
            let dtype = DType::from_name(json[0].as_str()?)?;
            let shape = Shape::from_i64s(&integers(&json[1])?).ok()?;
            match &integers(&json[2])?[..] {
                [] => Tensor::zeros(dtype, shape).ok()?.into(),
                values => Tensor::from_i64s(dtype, shape, values).ok()?.into(),
            }
        }
        AttrKind::Func => FuncRef::new(json.as_str()?).into(),
    })
}

fn integers(json: &Value) -> Option<Vec<i64>> {
    json.as_array()?.iter().map(Value::as_i64).collect()
}
