//! Protobuf's text format, read by translating it to the binary one.
//!
//! Our messages declare only the fields that we use, so a reader must skip the rest of
//! TensorFlow's, and still refuse a mistyped name. The `.proto` files reserve the names to skip.

mod lexer;

use std::collections::HashMap;
use std::sync::LazyLock;

use flowstone_graph::did_you_mean;
use flowstone_tensor::{Bytes, Result, error};
use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorSet};

use crate::wire::{layout, put_varint};
use lexer::Lexer;

/// Protobuf's own limit on nested messages.
const MAX_DEPTH: usize = 100;
const PACKAGE: &str = ".tensorflow";

/// Translates the text of the [`proto`](crate::proto) message named `message`, such as
/// `GraphDef`. Text that ends early is `DATA_LOSS`; other faults name their line.
pub fn to_binary(message: &str, text: &[u8]) -> Result<Bytes> {
    let descriptor = TYPES.messages.get(&format!("{PACKAGE}.{message}"));
    let descriptor = descriptor.ok_or_else(|| error!(NotFound, "no message is named {message}"))?;
    let (mut parser, mut out) = (Parser { lexer: Lexer::new(text), depth: 0 }, Vec::new());
    while parser.lexer.peek().is_some() {
        parser.field(Some(descriptor), &mut out)?;
    }
    Ok(out.into())
}

/// The name of the first field of a text, if it starts like a message.
pub fn first_field(text: &[u8]) -> Option<&str> {
    let mut lexer = Lexer::new(text);
    let name = lexer.word("a field").ok()?;
    matches!(lexer.peek()?, b':' | b'{' | b'<').then_some(name)
}

#[derive(Default)]
struct Types {
    messages: HashMap<String, DescriptorProto>,
    enums: HashMap<String, EnumDescriptorProto>,
}

static TYPES: LazyLock<Types> = LazyLock::new(|| {
    let encoded = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
    let mut types = Types::default();
    for file in FileDescriptorSet::decode(&encoded[..]).expect("the build wrote it").file {
        types.add(PACKAGE, file.message_type, file.enum_type);
    }
    types
});

impl Types {
    fn add(
        &mut self,
        scope: &str,
        messages: Vec<DescriptorProto>,
        enums: Vec<EnumDescriptorProto>,
    ) {
        self.enums.extend(enums.into_iter().map(|e| (format!("{scope}.{}", e.name()), e)));
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.add(&name, message.nested_type.clone(), message.enum_type.clone());
            self.messages.insert(name, message);
        }
    }
}

/// Where a descriptor is `None`, the text is checked and dropped.
struct Parser<'a> {
    lexer: Lexer<'a>,
    depth: usize,
}

impl Parser<'_> {
    fn field(&mut self, message: Option<&DescriptorProto>, out: &mut Vec<u8>) -> Result<()> {
        if self.lexer.eat(b'[') {
            self.expanded_any(message.is_some_and(|message| message.name() == "Any"), out)?;
        } else {
            let name = self.lexer.word("a field's name")?;
            let field = message.map(|message| self.find(message, name)).transpose()?.flatten();
            self.lexer.eat(b':');
            if !self.lexer.eat(b'[') {
                self.value(field, out)?;
            } else if !self.lexer.eat(b']') {
                self.value(field, out)?;
                while self.lexer.eat(b',') {
                    self.value(field, out)?;
                }
                self.lexer.expect(b']')?;
            }
        }
        let _ = self.lexer.eat(b',') || self.lexer.eat(b';');
        Ok(())
    }

    fn find<'d>(
        &self,
        message: &'d DescriptorProto,
        name: &str,
    ) -> Result<Option<&'d FieldDescriptorProto>> {
        let field = message.field.iter().find(|field| field.name() == name);
        if field.is_none() && !message.reserved_name.iter().any(|skipped| skipped == name) {
            let hint = did_you_mean(name, message.field.iter().map(|field| field.name()));
            return Err(self
                .lexer
                .fault(&format!("{} has no field '{name}'{hint}", message.name())));
        }
        Ok(field)
    }

    /// The rest of `[host/type] { ... }`.
    fn expanded_any(&mut self, keep: bool, out: &mut Vec<u8>) -> Result<()> {
        let url = self.lexer.word("a type's URL")?;
        self.lexer.expect(b']')?;
        self.lexer.eat(b':');
        let name = format!(".{}", url.rsplit('/').next().unwrap_or_default());
        let value = self.message(TYPES.messages.get(&name))?;
        if keep {
            put_delimited(out, 1, url.as_bytes());
            put_delimited(out, 2, &value);
        }
        Ok(())
    }

    fn message(&mut self, descriptor: Option<&DescriptorProto>) -> Result<Vec<u8>> {
        let close =
            if self.lexer.eat(b'<') { b'>' } else { self.lexer.expect(b'{').map(|()| b'}')? };
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.lexer.fault(&format!("messages are nested over {MAX_DEPTH} deep")));
        }
        let mut out = Vec::new();
        while !self.lexer.eat(close) {
            self.field(descriptor, &mut out)?;
        }
        self.depth -= 1;
        Ok(out)
    }

    fn value(&mut self, field: Option<&FieldDescriptorProto>, out: &mut Vec<u8>) -> Result<()> {
        let at_message = matches!(self.lexer.peek(), Some(b'{' | b'<'));
        let Some(field) = field else {
            return match () {
                () if at_message => self.message(None).map(drop),
                () if self.lexer.at_string() => self.lexer.string().map(drop),
                () => self.lexer.word("a value").map(drop),
            };
        };
        let number = field.number() as u64;
        match field.r#type() {
            Type::Message => {
                put_delimited(out, number, &self.message(TYPES.messages.get(field.type_name()))?);
            }
            // A message that we declare as bytes, since we never look inside it.
            Type::Bytes if at_message => drop(self.message(None)?),
            Type::Bytes | Type::String => put_delimited(out, number, &self.lexer.string()?),
            _ => {
                let word = self.lexer.word("a value")?;
                put_scalar(out, field, word).ok_or_else(|| {
                    self.lexer
                        .fault(&format!("'{word}' is not a valid value of '{}'", field.name()))
                })?;
            }
        }
        Ok(())
    }
}

fn put_delimited(out: &mut Vec<u8>, number: u64, value: &[u8]) {
    put_varint(out, number << 3 | layout::DELIMITED);
    put_varint(out, value.len() as u64);
    out.extend(value);
}

fn put_scalar(out: &mut Vec<u8>, field: &FieldDescriptorProto, word: &str) -> Option<()> {
    let key = (field.number() as u64) << 3;
    let real = || word.parse::<f64>().ok().or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok());
    let mut fixed = |layout, bytes: &[u8]| {
        put_varint(out, key | layout);
        out.extend(bytes);
        Some(())
    };
    let value = match (field.r#type(), word) {
        (Type::Float, _) => return fixed(layout::FIXED32, &(real()? as f32).to_le_bytes()),
        (Type::Double, _) => return fixed(layout::FIXED64, &real()?.to_le_bytes()),
        (Type::Bool, "true" | "True" | "t" | "1") => 1,
        (Type::Bool, "false" | "False" | "f" | "0") => 0,
        (Type::Int32, _) => i32::try_from(integer(word)?).ok()? as u64,
        (Type::Int64, _) => i64::try_from(integer(word)?).ok()? as u64,
        (Type::Uint32, _) => u32::try_from(integer(word)?).ok()?.into(),
        (Type::Uint64, _) => u64::try_from(integer(word)?).ok()?,
        (Type::Enum, _) => {
            let named = TYPES.enums.get(field.type_name())?.value.iter().find(|v| v.name() == word);
            named.map(|value| value.number()).or_else(|| word.parse().ok())? as u64
        }
        _ => return None,
    };
    put_varint(out, key | layout::VARINT);
    put_varint(out, value);
    Some(())
}

fn integer(word: &str) -> Option<i128> {
    let (sign, digits) = word.strip_prefix('-').map_or((1, word), |digits| (-1, digits));
    let magnitude = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
        [b'0', _, ..] => u64::from_str_radix(digits, 8),
        _ => digits.parse(),
    };
    Some(sign * i128::from(magnitude.ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{decode_message, proto};

    #[test]
    fn reads_every_spelling_of_a_value() {
        let text =
            "\u{feff}# note\r\n# old Mac\rf: [1.5f, -inf, 1e-1], i: -0x10; i: 010 b: t type: 3
            type: DT_HALF s: 'a\\n\\101' \"\\x41\\u00e9\" shape: < dim { name: 'n' size: 2 } >";
        let binary = to_binary("AttrValue.ListValue", text.as_bytes()).unwrap();
        let list: proto::attr_value::ListValue = decode_message(binary).unwrap();
        assert_eq!((list.f, list.i), (vec![1.5, f32::NEG_INFINITY, 0.1], vec![-16, 8]));
        assert_eq!((list.b, list.r#type), (vec![true], vec![3, 19]));
        assert_eq!((&list.s[0][..], list.shape[0].dim[0].size), ("a\nAAé".as_bytes(), 2));
    }

    #[test]
    fn a_fault_is_named() {
        let deep = "debug_info {".to_owned() + &"a {".repeat(10_000);
        let cases = [
            (
                "node {\n inptu: 'x' }",
                "line 2: NodeDef has no field 'inptu'; did you mean 'input'?",
            ),
            ("node { name: x }", "line 1: expected a quoted string, got 'x'"),
            ("node { name: 'x", "truncated"),
            ("versions { producer: 4294967296 }", "not a valid value of 'producer'"),
            (&deep, "nested over 100 deep"),
        ];
        for (text, expected) in cases {
            let error = to_binary("GraphDef", text.as_bytes()).unwrap_err();
            assert!(error.message().contains(expected), "{error}");
        }
    }
}
