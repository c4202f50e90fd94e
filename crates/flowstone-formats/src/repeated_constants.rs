//! Constants that list fewer values than their shape holds.
//!
//! Forty bytes can describe terabytes. A file may expand only a little of that as it loads; a
//! larger constant becomes a `Fill`, which costs nothing until a run needs it.

use flowstone_tensor::{DType, Result, bail};

use crate::proto::{AttrEntry, AttrValue, NodeDef, TensorProto, attr_value::Value};
use crate::tensor_proto::{known_shape, listed_count, shape_proto};

/// Once a file has expanded this many bytes, its constants become `Fill` nodes.
const EAGER_BYTES: usize = 16 << 20;
/// An expansion up to this size is no larger than the node that holds it, so it isn't counted.
const NEGLIGIBLE_BYTES: usize = 1 << 10;
/// The most that a file may expand in tensors that `Fill` cannot stand for.
const MAX_BYTES: usize = 1 << 30;

/// The bytes that one file's repeated values have taken so far.
#[derive(Default)]
pub(crate) struct Expansion(usize);

impl Expansion {
    /// Counts a tensor that is about to be read.
    pub(crate) fn admit(&mut self, tensor: &TensorProto) -> Result<()> {
        let total = self.0.saturating_add(repeated_bytes(tensor));
        if total > MAX_BYTES {
            bail!(ResourceExhausted, "it is too large: a file may repeat {MAX_BYTES} bytes in all");
        }
        self.0 = total;
        Ok(())
    }

    /// Turns a large constant of one value into a `Fill`, and returns that node's new inputs.
    pub(crate) fn defer(&self, node: &mut NodeDef) -> Option<[NodeDef; 2]> {
        let entry = node.attr.iter().rev().find(|entry| node.op == "Const" && entry.key == "value");
        let Some(Value::Tensor(tensor)) = &entry?.value.as_ref()?.value else { return None };
        let bytes = repeated_bytes(tensor);
        if bytes == 0 || self.0.saturating_add(bytes) <= EAGER_BYTES || listed_count(tensor) > 1 {
            return None;
        }
        let shape = known_shape(&tensor.tensor_shape).ok()?;
        let dims = TensorProto {
            dtype: DType::I64.number(),
            tensor_shape: shape_proto(&[shape.rank()].into()),
            int64_val: shape.to_i64s(),
            ..Default::default()
        };
        let value = TensorProto { tensor_shape: None, ..(**tensor).clone() };
        let attr = vec![type_attr("T", value.dtype), type_attr("index_type", dims.dtype)];
        // The control inputs go along, since they put a constant into its loop or branch.
        let inputs = [("dims", dims), ("value", value)].map(|(part, tensor)| NodeDef {
            name: format!("{}/_fill_{part}", node.name),
            attr: vec![
                type_attr("dtype", tensor.dtype),
                entry_of("value", Value::Tensor(tensor.into())),
            ],
            ..node.clone()
        });
        node.op = "Fill".into();
        node.attr = attr;
        node.input = inputs.iter().map(|input| input.name.clone()).collect();
        Some(inputs)
    }
}

fn repeated_bytes(tensor: &TensorProto) -> usize {
    if !tensor.tensor_content.is_empty() {
        return 0;
    }
    let len = known_shape(&tensor.tensor_shape).and_then(|shape| shape.elements()).unwrap_or(0);
    let repeats = len.saturating_sub(listed_count(tensor));
    let own = repeats.saturating_mul(DType::from_number(tensor.dtype).size());
    let nested = tensor.variant_val.iter().flat_map(|variant| &variant.tensors);
    let bytes = nested.map(repeated_bytes).fold(own, usize::saturating_add);
    if bytes > NEGLIGIBLE_BYTES { bytes } else { 0 }
}

fn entry_of(key: &str, value: Value) -> AttrEntry {
    AttrEntry { key: key.into(), value: Some(AttrValue { value: Some(value) }) }
}

fn type_attr(key: &str, dtype: i32) -> AttrEntry {
    entry_of(key, Value::Type(dtype))
}
