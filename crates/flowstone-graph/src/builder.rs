//! Adding nodes by hand, with the attributes that follow from their inputs inferred.

use std::sync::Arc;

use flowstone_tensor::{DType, PartialShape, Result, Tensor, ensure};

use crate::operation::unknown_op;
use crate::{ArgType, AttrValue, Attrs, Graph, Node, NodeId, OpSchema, Operation, Output};

/// A node under construction; see [`Graph::op`].
#[must_use = "nothing is added until `finish` or `output`"]
pub struct NodeBuilder<'g> {
    graph: &'g mut Graph,
    op: String,
    name: Option<String>,
    device: String,
    arguments: Vec<Vec<Output>>,
    controls: Vec<NodeId>,
    attrs: Attrs,
}

impl Graph {
    /// Starts a node of an op or a function.
    ///
    /// ```
    /// # use flowstone_graph::Graph;
    /// # fn main() -> flowstone_tensor::Result<()> {
    /// let mut graph = Graph::new();
    /// let x = graph.constant([[1f32, 2.0]])?;
    /// let gram = graph.op("MatMul").inputs([x, x]).attr("transpose_a", true).output()?;
    /// assert_eq!(graph.output_name(gram), "MatMul:0");
    /// # Ok(()) }
    /// ```
    pub fn op(&mut self, op: &str) -> NodeBuilder<'_> {
        NodeBuilder {
            graph: self,
            op: op.into(),
            name: None,
            device: String::new(),
            arguments: vec![],
            controls: vec![],
            attrs: Attrs::default(),
        }
    }

    /// Adds an op that needs no attributes, and gives its first output.
    pub fn apply(&mut self, op: &str, inputs: &[Output]) -> Result<Output> {
        self.op(op).inputs(inputs.iter().copied()).output()
    }

    /// Adds a constant.
    pub fn constant(&mut self, value: impl Into<Tensor>) -> Result<Output> {
        let value = value.into();
        self.op("Const").attr("dtype", value.dtype()).attr("value", value).output()
    }

    /// Adds a tensor that runs must feed.
    pub fn placeholder(
        &mut self,
        name: &str,
        dtype: DType,
        shape: impl Into<PartialShape>,
    ) -> Result<Output> {
        self.op("Placeholder").name(name).attr("dtype", dtype).attr("shape", shape.into()).output()
    }
}

impl NodeBuilder<'_> {
    /// Names the node. Without this it is named after its op, with a suffix if need be.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Requests a device.
    pub fn device(mut self, device: impl Into<String>) -> Self {
        self.device = device.into();
        self
    }

    /// Adds an input.
    pub fn input(self, input: impl Into<Output>) -> Self {
        self.input_list([input.into()])
    }

    /// Adds several inputs. If the op takes one list, those that are left over go to it.
    pub fn inputs(self, inputs: impl IntoIterator<Item = Output>) -> Self {
        inputs.into_iter().fold(self, Self::input)
    }

    /// Adds one argument that is a list, for ops that take several lists.
    pub fn input_list(mut self, inputs: impl IntoIterator<Item = Output>) -> Self {
        self.arguments.push(inputs.into_iter().collect());
        self
    }

    /// Makes the node wait for others.
    pub fn after(mut self, nodes: impl IntoIterator<Item = NodeId>) -> Self {
        self.controls.extend(nodes);
        self
    }

    /// Sets an attribute.
    pub fn attr(mut self, name: &str, value: impl Into<AttrValue>) -> Self {
        self.attrs.set(name, value);
        self
    }

    /// Sets several attributes.
    pub fn attrs(self, attrs: &Attrs) -> Self {
        attrs.iter().fold(self, |builder, (name, value)| builder.attr(name, value.clone()))
    }

    /// Adds the node, and gives its first output.
    pub fn output(self) -> Result<Output> {
        self.finish().map(Output::from)
    }

    /// Adds the node.
    pub fn finish(self) -> Result<NodeId> {
        let NodeBuilder { graph, op, name, device, arguments, controls, mut attrs } = self;
        let schema = graph.library.schema(&op).ok_or_else(|| unknown_op(&op))?.clone();
        let types = |inputs: &Vec<Output>| inputs.iter().map(|&input| graph.dtype(input)).collect();
        let types: Vec<Vec<DType>> = arguments.iter().map(types).collect::<Result<_>>()?;
        schema.infer_attrs(&types, &mut attrs)?;
        let operation = Arc::new(Operation::new(schema, attrs)?);
        let name = name.unwrap_or_else(|| graph.unique_name(op.trim_start_matches('_'))).into();
        graph.push(Node { name, device, operation, inputs: arguments.concat(), controls })
    }
}

impl OpSchema {
    /// Adds the type and length attributes that `attrs` lacks and that the inputs' types imply.
    /// `given` has one entry for each argument, or one for each tensor.
    pub fn infer_attrs(&self, given: &[Vec<DType>], attrs: &mut Attrs) -> Result<()> {
        let flat = given.concat();
        let by_argument = given.len() == self.inputs.len() && given.iter().any(|g| g.len() != 1);
        let known: Vec<_> = self.inputs.iter().map(|arg| arg.length(attrs).ok()).collect();
        let open_lists = known.iter().filter(|length| length.is_none()).count().max(1);
        let share = flat.len().saturating_sub(known.iter().flatten().sum()) / open_lists;
        let length =
            |i: usize| if by_argument { given[i].len() } else { known[i].unwrap_or(share) };
        let needed: usize = (0..self.inputs.len()).map(length).sum();
        ensure!(needed == flat.len(), "{} takes {needed} inputs, got {}", self.name, flat.len());
        let mut rest = &flat[..];
        for (i, arg) in self.inputs.iter().enumerate() {
            let types;
            (types, rest) = rest.split_at(length(i));
            let mut infer = |name: &str, value: AttrValue| {
                if attrs.value(name).is_none() {
                    attrs.set(name, value);
                }
            };
            if let Some(count) = &arg.count {
                infer(count, types.len().into());
            }
            match (&arg.types, types.first()) {
                (ArgType::List(name), _) => infer(name, types.to_vec().into()),
                (ArgType::Attr(name), Some(&dtype)) => infer(name, dtype.into()),
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infers_types_and_list_lengths() {
        let mut graph = Graph::new();
        let (x, axis) = (graph.constant([1f64]).unwrap(), graph.constant(0i64).unwrap());
        let joined = graph.apply("ConcatV2", &[x, x, x, axis]).unwrap();
        let node = &graph[joined.node];
        assert_eq!((node.attr("N"), node.attr("Tidx")), (Ok(3), Ok(DType::I64)));
        assert!(graph.apply("Add", &[x, axis]).unwrap_err().message().contains("passed int64"));
        assert!(graph.apply("Add", &[x]).unwrap_err().message().contains("takes 2 inputs"));
    }
}
