//! Computing nodes ahead of time, and finding nodes that compute the same thing.

use flowstone_runtime::flow::{Flow, FlowNode};
use flowstone_runtime::prelude::*;
use rustc_hash::FxHashMap;

/// A folded node may allocate this much, plus a multiple of its inputs: enough to widen weights,
/// and not enough to keep a huge `Fill` in the plan.
const ALLOWANCE: usize = 256 << 10;
const GROWTH: usize = 10;
/// How much larger than its inputs all that a sweep folds may be.
const TOTAL_GROWTH: usize = 1 << 30;
/// Constants up to this size are compared by value.
const SMALL: usize = 64;
/// How many nodes with one op and inputs, but other attributes, are compared with a new one.
const MAX_RIVALS: usize = 8;

#[derive(Default)]
pub(super) struct Folder {
    grown: usize,
    constants: FxHashMap<(DType, Shape, Vec<u8>), NodeId>,
    nodes: FxHashMap<(String, Vec<Output>, Vec<NodeId>), Vec<NodeId>>,
}

impl Folder {
    /// The outputs of a pure node whose inputs are constants. One that fails is left to its run.
    pub(super) fn evaluate(&mut self, flow: &Flow, id: NodeId) -> Option<Vec<Tensor>> {
        let inputs = flow[id].inputs.iter().map(|&input| flow.constant(input).cloned());
        let inputs: Vec<_> = inputs.collect::<Option<_>>()?;
        if inputs.is_empty() || self.grown > TOTAL_GROWTH {
            return None;
        }
        let size = |tensors: &[Tensor]| tensors.iter().map(Tensor::byte_size).sum::<usize>();
        let given = size(&inputs);
        let outputs =
            Budget::new(ALLOWANCE + GROWTH * given).scope(|| flow.evaluate(id, inputs)).ok()?;
        self.grown += size(&outputs).saturating_sub(given);
        let complete = outputs
            .iter()
            .zip(flow[id].output_types())
            .all(|(value, edge)| value.dtype() == edge.dtype);
        complete.then_some(outputs)
    }

    /// The first free constant with this value, which is `id` if none came before.
    pub(super) fn first_constant(&mut self, value: &Tensor, id: NodeId) -> NodeId {
        match (value.byte_size() <= SMALL && !value.is_on_device()).then(|| value.bytes()) {
            Some(Ok(bytes)) => *self
                .constants
                .entry((value.dtype(), value.shape().clone(), bytes.to_vec()))
                .or_insert(id),
            _ => id,
        }
    }

    /// An earlier pure node with the same op, attributes and edges.
    pub(super) fn twin(&mut self, flow: &Flow, id: NodeId) -> Option<NodeId> {
        let node = &flow[id];
        let key = (node.op().to_owned(), node.inputs.clone(), node.controls.clone());
        let rivals = self.nodes.entry(key).or_default();
        let twin = rivals.iter().copied().find(|&rival| {
            flow[rival].is_placed_like(node) && settings(&flow[rival]).eq(settings(node))
        });
        if twin.is_none() && rivals.len() < MAX_RIVALS {
            rivals.push(id);
        }
        twin
    }
}

fn settings(node: &FlowNode) -> impl Iterator<Item = (&str, &AttrValue)> {
    node.attrs().iter().filter(|(name, _)| !name.starts_with('_'))
}
