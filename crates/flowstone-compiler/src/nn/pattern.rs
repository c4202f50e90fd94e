//! Finding groups of nodes, and putting one kernel in their place.

use std::ops::Deref;
use std::sync::Arc;

use flowstone_runtime::flow::{Flow, FlowNode, Role, plain_operation};
use flowstone_runtime::prelude::*;

use super::unfused::Unfused;

/// A flow with its edges listed forwards too.
pub(super) struct Patterns<'a> {
    flow: &'a Flow,
    consumers: Vec<Vec<Option<NodeId>>>,
}

impl Deref for Patterns<'_> {
    type Target = Flow;

    fn deref(&self) -> &Flow {
        self.flow
    }
}

impl<'a> Patterns<'a> {
    /// `None` if the flow has none of `ops`, which spares listing its edges.
    pub(super) fn around(flow: &'a Flow, ops: &[&str]) -> Option<Patterns<'a>> {
        let found = flow.nodes.iter().any(|node| ops.iter().any(|op| node.op().starts_with(op)));
        found.then(|| Patterns { flow, consumers: flow.consumers() })
    }

    /// The op of a node that runs its own CPU kernel and whose first output is `f32`; otherwise empty.
    pub(super) fn op(&self, id: NodeId) -> &'a str {
        let node = &self.flow[id];
        let plain = matches!(node.role, Role::Kernel)
            && node.device == Cpu
            && self.dtype(id.into()) == DType::F32;
        if plain { node.op() } else { "" }
    }

    /// The node that makes `value` as its first output, if its op is one of `ops`.
    pub(super) fn made_by(&self, value: Output, ops: &[&str]) -> Option<&'a FlowNode> {
        (value.index == 0 && ops.contains(&self.op(value.node))).then(|| &self.flow[value.node])
    }

    /// Whatever reads or waits for a node, once for each edge; `None` is a result of the run.
    pub(super) fn consumers(&self, id: NodeId) -> &[Option<NodeId>] {
        &self.consumers[id.index()]
    }

    /// The one node that needs this one, if all it needs is the first output, once.
    pub(super) fn only_reader(&self, id: NodeId) -> Option<NodeId> {
        let &[Some(reader)] = self.consumers(id) else { return None };
        self[reader].inputs.contains(&id.into()).then_some(reader)
    }

    /// Whether nothing reads any output of a node but the first.
    pub(super) fn only_first_output_is_read(&self, id: NodeId) -> bool {
        let is_other = |value: &Output| value.node == id && value.index != 0;
        self.consumers(id).iter().all(|reader| match reader {
            Some(reader) => !self[*reader].inputs.iter().any(is_other),
            None => !self.fetches.iter().any(is_other),
        })
    }

    /// The value of an `f32` constant.
    pub(super) fn floats(&self, value: Output) -> Option<&'a Tensor> {
        self.flow.constant(value).filter(|value| value.dtype() == DType::F32)
    }

    /// The value of an `f32` constant of rank zero.
    pub(super) fn scalar(&self, value: Output) -> Option<f32> {
        self.floats(value).filter(|value| value.rank() == 0)?.to_scalar().ok()
    }

    /// The value of an integer constant of this shape.
    pub(super) fn integers(&self, value: Output, shape: &[usize]) -> Option<Vec<i64>> {
        self.constant(value).filter(|value| value.shape()[..] == *shape)?.to_i64s().ok()
    }
}

/// Whether a node's images have their channels last.
pub(super) fn has_channels_last(node: &Operation) -> bool {
    node.attr::<&str>("data_format")
        .is_ok_and(|format| format.ends_with('C') && !format.contains('_'))
}

/// The operand of a binary op that isn't `value`.
pub(super) fn other_operand(node: &FlowNode, value: Output) -> Output {
    node.inputs[usize::from(node.inputs[0] == value)]
}

/// The inputs of a fused kernel, by the names that they had when it was planned.
pub(super) struct Operands<'a, 'b> {
    pub ctx: &'a mut Context<'b>,
    names: &'a [Output],
}

impl Operands<'_, '_> {
    #[inline]
    pub(super) fn position(&self, name: Output) -> usize {
        self.names.iter().take_while(|&&other| other != name).count()
    }

    #[inline]
    pub(super) fn get(&self, name: Output) -> &Tensor {
        self.ctx.input(self.position(name))
    }
}

/// A kernel that gives `None`, having taken no input, if their shapes don't suit it.
type Fast = Box<dyn Fn(&mut Operands<'_, '_>) -> Result<Option<Tensor>> + Send + Sync>;

/// Nodes that one kernel can stand for.
pub(super) struct Fusion {
    /// What plans and traces call it.
    pub op: &'static str,
    /// Each follows those that it reads, and the last one's first output is the result.
    pub members: Vec<NodeId>,
    /// What the kernel reads.
    pub operands: Vec<Output>,
    pub kernel: Fast,
}

/// Overwrites the last member of each fusion, and says whether there were any.
pub(super) fn install(flow: &mut Flow, fusions: Vec<Fusion>) -> bool {
    let built: Vec<_> = fusions.into_iter().filter_map(|fusion| fusion.build(flow)).collect();
    let changed = !built.is_empty();
    built.into_iter().for_each(|(id, node)| flow[id] = node);
    changed
}

impl Fusion {
    /// `None` if a member has no kernel, which it should report itself.
    fn build(self, flow: &Flow) -> Option<(NodeId, FlowNode)> {
        let Fusion { op, members, operands, kernel } = self;
        let mut inputs = Vec::new();
        for operand in operands {
            if !inputs.contains(&operand) {
                inputs.push(operand);
            }
        }
        let (unfused, last) = (Unfused::new(flow, &members, &mut inputs).ok()?, *members.last()?);
        let names = inputs.clone();
        let kernel = move |ctx: &mut Context<'_>| {
            let output = match kernel(&mut Operands { ctx, names: &names })? {
                Some(output) => output,
                None => unfused.run(ctx)?,
            };
            ctx.set_output(0, output)
        };
        let dtypes: Vec<DType> = inputs.iter().map(|&input| flow.dtype(input)).collect();
        let operation = plain_operation(op, &dtypes, &[DType::F32]);
        let mut node = FlowNode::new(
            flow[last].name.clone(),
            operation,
            Role::Built(Arc::new(kernel)),
            inputs,
        );
        node.controls = members.iter().flat_map(|&id| &flow[id].controls).copied().collect();
        node.controls.retain(|control| !members.contains(control));
        Some((last, node))
    }
}
