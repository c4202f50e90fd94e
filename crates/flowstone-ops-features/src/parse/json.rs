//! `DecodeJSONExample`: an `Example` in protobuf's JSON form, to its binary form.

use prost::encoding::{WireType, encode_key, encode_varint};
use serde_json::Value;

use super::binary::decode_base64;
use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "DecodeJSONExample", shapes::same, |_| {
        kernel(|ctx| {
            rewrite(ctx.input(0), &|json, output| {
                output.append(
                    &example(json).map_err(|error| error.context("Error while parsing JSON"))?,
                )
            })
        })
    });
}

/// Appends a field that is a message or a string.
fn put(message: &mut Vec<u8>, number: u32, bytes: &[u8]) {
    encode_key(number, WireType::LengthDelimited, message);
    encode_varint(bytes.len() as u64, message);
    message.extend_from_slice(bytes);
}

/// The members of an object that aren't null.
fn members(object: &Value) -> Result<impl Iterator<Item = (&String, &Value)>> {
    let members = object
        .as_object()
        .ok_or_else(|| error!(InvalidArgument, "expected an object, got {object}"))?;
    Ok(members.iter().filter(|(_, value)| !value.is_null()))
}

/// The value of a message's only field.
fn only<'a>(message: &'a Value, field: &str) -> Result<Option<&'a Value>> {
    members(message)?.try_fold(None, |_, (name, value)| {
        ensure!(name == field, "expected the field '{field}', got '{name}'");
        Ok(Some(value))
    })
}

fn example(json: &[u8]) -> Result<Vec<u8>> {
    let json: Value =
        serde_json::from_slice(json).map_err(|cause| error!(InvalidArgument, "{cause}"))?;
    let (mut example, mut map) = (Vec::new(), Vec::new());
    let Some(features) = only(&json, "features")? else { return Ok(example) };
    for (key, value) in only(features, "feature")?.map(members).transpose()?.into_iter().flatten() {
        let mut entry = Vec::new();
        put(&mut entry, 1, key.as_bytes());
        put(
            &mut entry,
            2,
            &feature(value).map_err(|error| error.context(format_args!("feature '{key}'")))?,
        );
        put(&mut map, 1, &entry);
    }
    put(&mut example, 1, &map);
    Ok(example)
}

/// Appends a value to a list, if it is of the list's type.
type Put = fn(&Value, &mut Vec<u8>) -> Option<()>;

fn feature(json: &Value) -> Result<Vec<u8>> {
    let mut feature = Vec::new();
    for (kind, list) in members(json)? {
        ensure!(feature.is_empty(), "a feature holds only one list");
        let (number, encode): (_, Put) = match kind.as_str() {
            "bytesList" | "bytes_list" => (1, put_bytes),
            "floatList" | "float_list" => (2, put_float),
            "int64List" | "int64_list" => (3, put_integer),
            _ => bail!(InvalidArgument, "expected bytesList, floatList or int64List, got '{kind}'"),
        };
        let mut values = Vec::new();
        for value in only(list, "value")?.map_or(&[][..], |value| {
            value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
        }) {
            encode(value, &mut values)
                .ok_or_else(|| error!(InvalidArgument, "a {kind} cannot hold {value}"))?;
        }
        put(&mut feature, number, &values);
    }
    Ok(feature)
}

fn put_bytes(value: &Value, list: &mut Vec<u8>) -> Option<()> {
    put(
        list,
        1,
        &decode_base64(value.as_str()?.replace('+', "-").replace('/', "_").as_bytes()).ok()?,
    );
    Some(())
}

fn put_float(value: &Value, list: &mut Vec<u8>) -> Option<()> {
    let value = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    encode_key(1, WireType::ThirtyTwoBit, list);
    ((value as f32).is_finite() == value.is_finite())
        .then(|| list.extend((value as f32).to_le_bytes()))
}

fn put_integer(value: &Value, list: &mut Vec<u8>) -> Option<()> {
    let whole = || {
        value
            .as_f64()
            .filter(|value| value.fract() == 0.0 && value.abs() < i64::MAX as f64)
            .map(|value| value as i64)
    };
    encode_key(1, WireType::Varint, list);
    encode_varint(
        value.as_i64().or_else(whole).or_else(|| value.as_str()?.parse().ok())? as u64,
        list,
    );
    Some(())
}
