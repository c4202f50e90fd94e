//! The nodes behind a fused kernel. They run for inputs that the kernel declines, and so give
//! every error and unusual broadcast exactly as the graph would.

use flowstone_runtime::flow::{Detached, Flow};
use flowstone_runtime::prelude::*;

enum Source {
    Input(usize),
    Constant(Tensor),
    /// An earlier member, and one of its outputs.
    Member(usize, usize),
}

/// Pure nodes, ready to run one after another.
pub(super) struct Unfused(Vec<(Detached, Vec<Source>)>);

impl Unfused {
    /// Each of `members` must follow those that it reads. What else they read, apart from
    /// constants, is added to `inputs`: the inputs of the fused node.
    pub(super) fn new(
        flow: &Flow,
        members: &[NodeId],
        inputs: &mut Vec<Output>,
    ) -> Result<Unfused> {
        let mut source = |input: &Output| {
            if let Some(member) = members.iter().position(|&member| member == input.node) {
                return Source::Member(member, input.index as usize);
            }
            if let Some(value) = flow.constant(*input) {
                return Source::Constant(value.clone());
            }
            Source::Input(inputs.iter().position(|other| other == input).unwrap_or_else(|| {
                inputs.push(*input);
                inputs.len() - 1
            }))
        };
        let member = |&id: &NodeId| {
            Ok((flow.detach(id)?, flow[id].inputs.iter().map(&mut source).collect()))
        };
        members.iter().map(member).collect::<Result<_>>().map(Unfused)
    }

    /// The first output of the last member, from the fused node's inputs.
    pub(super) fn run(&self, ctx: &Context<'_>) -> Result<Tensor> {
        let mut outputs: Vec<Vec<Tensor>> = Vec::with_capacity(self.0.len());
        for (node, sources) in &self.0 {
            let inputs = sources.iter().map(|source| match source {
                Source::Input(index) => ctx.input(*index).clone(),
                Source::Constant(value) => value.clone(),
                Source::Member(member, index) => outputs[*member][*index].clone(),
            });
            outputs.push(node.run(ctx.step(), inputs.collect())?);
        }
        Ok(outputs.swap_remove(self.0.len() - 1).swap_remove(0))
    }
}
