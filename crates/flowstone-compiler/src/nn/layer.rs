//! Gives each product, convolution and normalisation its tail, and joins separable blocks.

use flowstone_runtime::flow::Flow;
use flowstone_runtime::prelude::*;
use rustc_hash::FxHashMap;

use super::convolution::{self, Convolution};
use super::dense::Dense;
use super::norm::{self, ByRow};
use super::pattern::{Fusion, Patterns, install};
use super::tail::{Abilities, Tail};

const HEADS: [&str; 7] = [
    "MatMul",
    "BatchMatMul",
    "Einsum",
    "Conv2D",
    "DepthwiseConv2dNative",
    "FusedBatchNorm",
    "BatchNorm",
];

/// Convolutions that run as one kernel.
struct Chain {
    layers: Vec<(Convolution, Tail)>,
    members: Vec<NodeId>,
}

struct Planner<'a> {
    flow: Patterns<'a>,
    taken: Vec<bool>,
    fusions: Vec<Fusion>,
    /// By their last node, so that the next convolution can find them.
    chains: FxHashMap<NodeId, Chain>,
}

pub(super) fn run(flow: &mut Flow) -> bool {
    let Some(patterns) = Patterns::around(flow, &HEADS) else { return false };
    let taken = vec![false; flow.nodes.len()];
    let mut planner =
        Planner { flow: patterns, taken, fusions: Vec::new(), chains: FxHashMap::default() };
    for id in flow.ids() {
        if !planner.taken[id.index()]
            && HEADS.iter().any(|head| planner.flow.op(id).starts_with(head))
        {
            planner.plan(id);
        }
    }
    let mut fusions = planner.fusions;
    fusions.extend(planner.chains.into_values().map(Chain::into_fusion));
    install(flow, fusions)
}

impl Planner<'_> {
    fn plan(&mut self, id: NodeId) {
        let input = self.flow[id].inputs[0];
        let normalizing = Abilities { scales: true, adds: false };
        let (mut tail, mut members) = (Tail::new(None), vec![id]);
        if let Some((conv, mut members)) = Convolution::of(&self.flow, id) {
            let mut tail = Tail::new(conv.channels());
            self.grow(
                &mut tail,
                Abilities { scales: conv.channels().is_some(), adds: true },
                &mut members,
            );
            self.add_convolution(conv, tail, members);
        } else if let Some(dense) = Dense::of(&self.flow, id) {
            tail = Tail::new(Some(dense.columns()));
            self.grow(&mut tail, Abilities { scales: true, adds: true }, &mut members);
            let operands = [input].into_iter().chain(tail.operands()).collect();
            self.fusions.push(Fusion {
                op: "FusedDense",
                members,
                operands,
                kernel: Box::new(move |operands| dense.run(operands, input, &tail)),
            });
        } else if let Some(norm) = ByRow::of(&self.flow, id) {
            self.grow(&mut tail, normalizing, &mut members);
            let operands = norm.operands.into_iter().chain(tail.operands()).collect();
            self.fusions.push(Fusion {
                op: "FusedLayerNorm",
                members,
                operands,
                kernel: Box::new(move |operands| norm.run(operands, &tail)),
            });
        } else if tail.absorb(&self.flow, id, input, normalizing).is_some() {
            self.grow(&mut tail, normalizing, &mut members);
            let operands = [input].into_iter().chain(tail.operands()).collect();
            self.fusions.push(Fusion {
                op: "FusedScale",
                members,
                operands,
                kernel: Box::new(move |operands| norm::by_channel(operands, input, &tail)),
            });
        }
    }

    fn grow(&mut self, tail: &mut Tail, abilities: Abilities, members: &mut Vec<NodeId>) {
        tail.grow(&self.flow, abilities, members, &|id| !self.taken[id.index()]);
        members.iter().for_each(|member| self.taken[member.index()] = true);
    }

    /// Continues the chain that feeds only `conv`, if they are stages of a separable block.
    fn add_convolution(&mut self, conv: Convolution, tail: Tail, members: Vec<NodeId>) {
        let (source, end) = (conv.input.node, members[members.len() - 1]);
        let is_private = self.flow.only_reader(source) == Some(members[0])
            && members.iter().all(|&id| {
                id == end
                    || self
                        .flow
                        .consumers(id)
                        .iter()
                        .all(|reader| reader.is_some_and(|reader| members.contains(&reader)))
            });
        let continues = |chain: &Chain| match &chain.layers[..] {
            [.., (_, tail)] if tail.addend.is_some() => false,
            [(first, _)] if first.is_pointwise() => conv.is_depthwise(),
            [.., (last, _)] => last.is_depthwise() && conv.is_pointwise(),
            [] => false,
        };
        let joins = is_private && self.chains.get(&source).is_some_and(continues);
        let earlier = joins.then(|| self.chains.remove(&source)).flatten();
        let mut chain = earlier.unwrap_or(Chain { layers: Vec::new(), members: Vec::new() });
        chain.layers.push((conv, tail));
        chain.members.extend(members);
        self.chains.insert(end, chain);
    }
}

impl Chain {
    fn into_fusion(self) -> Fusion {
        let Chain { layers, members } = self;
        let others = layers.iter().flat_map(|(conv, tail)| conv.operands().chain(tail.operands()));
        let operands = [layers[0].0.input].into_iter().chain(others).collect();
        let op = if layers.len() == 1 { "FusedConvolution" } else { "FusedSeparable" };
        Fusion {
            op,
            members,
            operands,
            kernel: Box::new(move |operands| convolution::run(&layers, operands)),
        }
    }
}
