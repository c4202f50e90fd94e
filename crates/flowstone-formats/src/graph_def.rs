//! Graphs, functions, nodes, attributes and op schemas as protobuf messages.

use std::io::BufRead;

use flowstone_graph::{
    Arg, ArgType, AttrDef, AttrKind, AttrValue, Attrs, FuncRef, FunctionDef, GraphDef, NodeDef,
    OpSchema,
};
use flowstone_tensor::{Bytes, DType, PartialShape, Result, Tensor, bail};

use crate::proto::attr_value::{ListValue, Value};
use crate::proto::{self, op_def};
use crate::repeated_constants::Expansion;
use crate::{Codec, decode_message, wire};

/// A graph is decoded in pieces of about this size, which stay in the cache.
const PIECE_BYTES: usize = 64 << 10;

/// Reads a binary `GraphDef` piece by piece, so that its weights are in memory only once.
/// Input that ends early is `DATA_LOSS`.
pub fn read_graph_def(source: &mut dyn BufRead) -> Result<GraphDef> {
    let (mut reader, mut graph) = (Reader::default(), empty_graph());
    let (mut buffer, mut more) = (Vec::new(), true);
    while more {
        buffer.clear();
        while more && buffer.len() < PIECE_BYTES {
            more = wire::copy_field(source, &mut buffer)?;
        }
        let piece = Bytes::from(buffer);
        reader.extend_graph(&mut graph, decode_message(piece.clone())?)?;
        // Nothing refers to the piece any more, so this takes its allocation back.
        buffer = piece.into();
    }
    Ok(graph)
}

fn empty_graph() -> GraphDef {
    GraphDef { producer: 0, ..Default::default() }
}

/// Converts the messages of one file.
#[derive(Default)]
struct Reader {
    expansion: Expansion,
}

impl Reader {
    fn extend_graph(&mut self, graph: &mut GraphDef, piece: proto::GraphDef) -> Result<()> {
        graph.nodes.extend(self.nodes(piece.node, "")?);
        let library = piece.library.unwrap_or_default();
        for function in library.function {
            graph.functions.push(self.function(function)?);
        }
        let gradients = library.gradient.into_iter();
        graph.gradients.extend(gradients.map(|pair| (pair.function_name, pair.gradient_func)));
        graph.producer = piece.versions.map_or(graph.producer, |versions| versions.producer);
        Ok(())
    }

    /// `output_suffix` makes a constant's name the name of its value.
    fn nodes(&mut self, protos: Vec<proto::NodeDef>, output_suffix: &str) -> Result<Vec<NodeDef>> {
        let mut nodes = Vec::with_capacity(protos.len());
        for mut node in protos {
            for input in self.expansion.defer(&mut node).into_iter().flatten().enumerate() {
                node.input[input.0].push_str(output_suffix);
                nodes.push(self.node(input.1)?);
            }
            nodes.push(self.node(node)?);
        }
        Ok(nodes)
    }

    fn node(&mut self, proto: proto::NodeDef) -> Result<NodeDef> {
        let proto::NodeDef { name, op, input, device, attr } = proto;
        Ok(NodeDef { name, op, inputs: input, device, attrs: self.attrs(attr)? })
    }

    fn attrs(&mut self, entries: Vec<proto::AttrEntry>) -> Result<Attrs> {
        let read = |entry: proto::AttrEntry| Ok((entry.key, self.attr(entry.value)?));
        entries.into_iter().map(read).collect()
    }

    fn attr(&mut self, proto: Option<proto::AttrValue>) -> Result<AttrValue> {
        Ok(match proto.and_then(|proto| proto.value) {
            // Old writers left an empty list unset.
            None => AttrValue::List(vec![]),
            Some(Value::S(text)) => Bytes::copy_from_slice(&text).into(),
            Some(Value::I(number)) => number.into(),
            Some(Value::F(number)) => number.into(),
            Some(Value::B(flag)) => flag.into(),
            Some(Value::Type(number)) => DType::from_number(number).into(),
            Some(Value::Shape(shape)) => PartialShape::from_proto(shape)?.into(),
            Some(Value::Tensor(tensor)) => self.tensor(*tensor),
            Some(Value::Placeholder(name)) => AttrValue::Placeholder(name),
            Some(Value::Func(func)) => {
                FuncRef { name: func.name, attrs: self.attrs(func.attr)? }.into()
            }
            Some(Value::List(list)) => {
                let ListValue { s, i, f, b, r#type, shape, tensor, func } = *list;
                let items = (s.into_iter().map(Value::S))
                    .chain(i.into_iter().map(Value::I))
                    .chain(f.into_iter().map(Value::F))
                    .chain(b.into_iter().map(Value::B))
                    .chain(r#type.into_iter().map(Value::Type))
                    .chain(shape.into_iter().map(Value::Shape))
                    .chain(tensor.into_iter().map(|tensor| Value::Tensor(tensor.into())))
                    .chain(func.into_iter().map(Value::Func));
                let read = |item| self.attr(Some(proto::AttrValue { value: Some(item) }));
                AttrValue::List(items.map(read).collect::<Result<_>>()?)
            }
        })
    }

    /// A tensor that can't be read becomes the reason why. Being of the wrong kind, that fails
    /// the runs that need the node, and no others.
    fn tensor(&mut self, proto: proto::TensorProto) -> AttrValue {
        match self.expansion.admit(&proto).and_then(|()| Tensor::from_proto(proto)) {
            Ok(tensor) => tensor.into(),
            Err(cause) => format!("an unreadable tensor: {cause}").into(),
        }
    }

    fn function(&mut self, proto: proto::FunctionDef) -> Result<FunctionDef> {
        let pairs = |entries: Vec<proto::StringEntry>| {
            let mut pairs: Vec<_> = entries.into_iter().map(|e| (e.key, e.value)).collect();
            pairs.sort();
            pairs
        };
        let mut arg_attrs = Vec::new();
        for entry in proto.arg_attr {
            arg_attrs.push((entry.key, self.attrs(entry.value.unwrap_or_default().attr)?));
        }
        arg_attrs.sort_by_key(|(position, _)| *position);
        Ok(FunctionDef {
            signature: self.schema(proto.signature.unwrap_or_default())?,
            nodes: self.nodes(proto.node_def, ":output:0")?,
            ret: pairs(proto.ret),
            control_ret: pairs(proto.control_ret),
            attrs: self.attrs(proto.attr)?,
            arg_attrs,
        })
    }

    fn schema(&mut self, proto: proto::OpDef) -> Result<OpSchema> {
        Ok(OpSchema {
            name: proto.name,
            inputs: proto.input_arg.into_iter().map(read_arg).collect(),
            outputs: proto.output_arg.into_iter().map(read_arg).collect(),
            attrs: proto.attr.into_iter().map(|def| self.attr_def(def)).collect::<Result<_>>()?,
            stateful: proto.is_stateful,
        })
    }

    fn attr_def(&mut self, proto: op_def::AttrDef) -> Result<AttrDef> {
        let op_def::AttrDef { name, r#type, .. } = &proto;
        let Some((kind, is_list)) = AttrKind::parse(r#type) else {
            bail!(InvalidArgument, "attribute '{name}' has unknown type '{type}'");
        };
        Ok(AttrDef {
            name: proto.name,
            kind,
            is_list,
            default: proto.default_value.map(|value| self.attr(Some(value))).transpose()?,
            allowed: self.attr(proto.allowed_values)?.items().to_vec(),
            minimum: proto.has_minimum.then_some(proto.minimum),
        })
    }
}

fn read_arg(proto: op_def::ArgDef) -> Arg {
    let named = |name: String| Some(name).filter(|name| !name.is_empty());
    let types = match (named(proto.type_list_attr), named(proto.type_attr)) {
        (Some(list), _) => ArgType::List(list),
        (None, Some(attr)) => ArgType::Attr(attr),
        (None, None) => ArgType::Fixed(DType::from_number(proto.r#type)),
    };
    let is_ref = proto.is_ref || proto.r#type > DType::REF_OFFSET;
    Arg { name: proto.name, types, count: named(proto.number_attr), is_ref }
}

fn write_arg(arg: &Arg) -> op_def::ArgDef {
    let (name, number_attr) = (arg.name.clone(), arg.count.clone().unwrap_or_default());
    let mut proto = op_def::ArgDef { name, number_attr, is_ref: arg.is_ref, ..Default::default() };
    match &arg.types {
        ArgType::Fixed(dtype) => proto.r#type = dtype.number(),
        ArgType::Attr(name) => proto.type_attr = name.clone(),
        ArgType::List(name) => proto.type_list_attr = name.clone(),
    }
    proto
}

fn write_attr_def(def: &AttrDef) -> Result<op_def::AttrDef> {
    let allowed = (!def.allowed.is_empty()).then(|| AttrValue::List(def.allowed.clone()));
    Ok(op_def::AttrDef {
        name: def.name.clone(),
        r#type: def.type_name(),
        default_value: def.default.as_ref().map(Codec::to_proto).transpose()?,
        has_minimum: def.minimum.is_some(),
        minimum: def.minimum.unwrap_or_default(),
        allowed_values: allowed.as_ref().map(Codec::to_proto).transpose()?,
    })
}

fn write_attrs(attrs: &Attrs) -> Result<Vec<proto::AttrEntry>> {
    let entry = |(key, value): (&str, &AttrValue)| {
        Ok(proto::AttrEntry { key: key.into(), value: Some(value.to_proto()?) })
    };
    attrs.iter().map(entry).collect()
}

fn write_value(value: &AttrValue) -> Result<Value> {
    Ok(match value {
        AttrValue::String(text) => Value::S(text.clone()),
        AttrValue::Int(number) => Value::I(*number),
        AttrValue::Float(number) => Value::F(*number),
        AttrValue::Bool(flag) => Value::B(*flag),
        AttrValue::Type(dtype) => Value::Type(dtype.number()),
        AttrValue::Shape(shape) => Value::Shape(shape.to_proto()?),
        AttrValue::Tensor(tensor) => Value::Tensor(tensor.to_proto()?.into()),
        AttrValue::Placeholder(name) => Value::Placeholder(name.clone()),
        AttrValue::Func(FuncRef { name, attrs }) => {
            Value::Func(proto::NameAttrList { name: name.clone(), attr: write_attrs(attrs)? })
        }
        AttrValue::List(items) => {
            let mut list = ListValue::default();
            for item in items {
                match write_value(item)? {
                    Value::S(text) => list.s.push(text),
                    Value::I(number) => list.i.push(number),
                    Value::F(number) => list.f.push(number),
                    Value::B(flag) => list.b.push(flag),
                    Value::Type(dtype) => list.r#type.push(dtype),
                    Value::Shape(shape) => list.shape.push(shape),
                    Value::Tensor(tensor) => list.tensor.push(*tensor),
                    Value::Func(func) => list.func.push(func),
                    _ => bail!(InvalidArgument, "a list attribute cannot hold {item:?}"),
                }
            }
            Value::List(list.into())
        }
    })
}

fn write_all<T: Codec>(items: &[T]) -> Result<Vec<T::Proto>> {
    items.iter().map(Codec::to_proto).collect()
}

impl Codec for AttrValue {
    type Proto = proto::AttrValue;

    fn from_proto(proto: proto::AttrValue) -> Result<AttrValue> {
        Reader::default().attr(Some(proto))
    }

    fn to_proto(&self) -> Result<proto::AttrValue> {
        Ok(proto::AttrValue { value: Some(write_value(self)?) })
    }
}

impl Codec for NodeDef {
    type Proto = proto::NodeDef;

    fn from_proto(proto: proto::NodeDef) -> Result<NodeDef> {
        Reader::default().node(proto)
    }

    fn to_proto(&self) -> Result<proto::NodeDef> {
        Ok(proto::NodeDef {
            name: self.name.clone(),
            op: self.op.clone(),
            input: self.inputs.clone(),
            device: self.device.clone(),
            attr: write_attrs(&self.attrs).map_err(|error| error.at_node(&self.name))?,
        })
    }
}

impl Codec for OpSchema {
    type Proto = proto::OpDef;

    fn from_proto(proto: proto::OpDef) -> Result<OpSchema> {
        Reader::default().schema(proto)
    }

    fn to_proto(&self) -> Result<proto::OpDef> {
        Ok(proto::OpDef {
            name: self.name.clone(),
            input_arg: self.inputs.iter().map(write_arg).collect(),
            output_arg: self.outputs.iter().map(write_arg).collect(),
            attr: self.attrs.iter().map(write_attr_def).collect::<Result<_>>()?,
            is_stateful: self.stateful,
            control_output: vec![],
        })
    }
}

impl Codec for FunctionDef {
    type Proto = proto::FunctionDef;

    fn from_proto(proto: proto::FunctionDef) -> Result<FunctionDef> {
        Reader::default().function(proto)
    }

    fn to_proto(&self) -> Result<proto::FunctionDef> {
        use proto::function_def::{ArgAttrEntry, ArgAttrs};
        let entries = |pairs: &[(String, String)]| {
            pairs.iter().cloned().map(|(key, value)| proto::StringEntry { key, value }).collect()
        };
        let arg_entry = |(key, attrs): &(u32, Attrs)| {
            Ok(ArgAttrEntry { key: *key, value: Some(ArgAttrs { attr: write_attrs(attrs)? }) })
        };
        let control_output = self.control_ret.iter().map(|(name, _)| name.clone()).collect();
        Ok(proto::FunctionDef {
            signature: Some(proto::OpDef { control_output, ..self.signature.to_proto()? }),
            node_def: write_all(&self.nodes)?,
            ret: entries(&self.ret),
            attr: write_attrs(&self.attrs)?,
            control_ret: entries(&self.control_ret),
            arg_attr: self.arg_attrs.iter().map(arg_entry).collect::<Result<_>>()?,
        })
    }
}

impl Codec for GraphDef {
    type Proto = proto::GraphDef;

    fn from_proto(proto: proto::GraphDef) -> Result<GraphDef> {
        let mut graph = empty_graph();
        Reader::default().extend_graph(&mut graph, proto)?;
        Ok(graph)
    }

    fn to_proto(&self) -> Result<proto::GraphDef> {
        let gradient = self.gradients.iter().cloned();
        let gradient = gradient
            .map(|(function_name, gradient_func)| proto::GradientDef {
                function_name,
                gradient_func,
            })
            .collect();
        Ok(proto::GraphDef {
            node: write_all(&self.nodes)?,
            library: Some(proto::FunctionDefLibrary {
                function: write_all(&self.functions)?,
                gradient,
            }),
            versions: Some(proto::VersionDef { producer: self.producer, min_consumer: 0 }),
        })
    }
}

#[cfg(test)]
mod tests {
    use flowstone_graph::Graph;
    use flowstone_tensor::Code;

    use super::*;
    use crate::text;

    fn parse(text: &str) -> GraphDef {
        GraphDef::decode(text::to_binary("GraphDef", text.as_bytes()).unwrap()).unwrap()
    }

    fn constant(name: &str, size: u64, values: &str) -> String {
        format!(
            "name: '{name}' op: 'Const' attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }}
             attr {{ key: 'value' value {{ tensor {{ dtype: DT_FLOAT float_val: [{values}]
               tensor_shape {{ dim {{ size: {size} }} }} }} }} }}"
        )
    }

    #[test]
    fn a_graph_round_trips_whole_and_in_pieces() {
        let nodes =
            (0..3000).map(|i| format!("node {{ {} }}", constant(&format!("c{i}"), 2, "1, 2")));
        let library = "versions { producer: 27 } library { function {
            signature { name: 'f' input_arg { name: 'x' type_attr: 'T' } attr { name: 'T' type: 'type' } }
            node_def { name: 'n' op: 'NoOp' attr { key: 'a' value { list { i: [1, -1] } } } }
            control_ret { key: 'n' value: 'n' } } }";
        let graph = parse(&(nodes.collect::<String>() + library));
        let bytes = graph.encode().unwrap();
        assert!(bytes.len() > 2 * PIECE_BYTES);
        assert_eq!(read_graph_def(&mut &bytes[..]).unwrap(), graph);
        let cut = read_graph_def(&mut &bytes[..bytes.len() - 1]);
        assert_eq!(cut.unwrap_err().code(), Code::DataLoss);
        assert_eq!(GraphDef::decode(bytes.into()).unwrap(), graph);
    }

    #[test]
    fn every_builtin_schema_round_trips() {
        for schema in OpSchema::builtin_names().filter_map(OpSchema::builtin) {
            let bytes = Bytes::from(schema.encode().unwrap());
            assert_eq!(OpSchema::decode(bytes.clone()).unwrap().encode().unwrap(), bytes);
        }
    }

    #[test]
    fn an_enormous_constant_costs_nothing_until_it_runs() {
        let (filled, listed) = (constant("a", 1 << 40, "1"), constant("b", 1 << 40, "1, 2"));
        let graph =
            Graph::from_def(parse(&format!("node {{ {filled} }} node {{ {listed} }}"))).unwrap();
        let node = |name| &graph[graph.find(name).unwrap()];
        assert_eq!((node("a").op(), node("a").check()), ("Fill", Ok(())));
        assert!(node("b").check().unwrap_err().message().contains("too large"));
    }
}
