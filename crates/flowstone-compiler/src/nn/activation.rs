//! Recognises activation functions, be they one op or several.

use std::f32::consts::FRAC_1_SQRT_2;

use flowstone_math::epilogue::Activation;
use flowstone_runtime::prelude::*;

use super::pattern::{Patterns, other_operand};

/// The most nodes that an activation is spelt with.
const MOST_NODES: usize = 10;

/// The activation that is all that reads `x`, and its nodes in order.
pub(super) fn after(flow: &Patterns<'_>, x: NodeId) -> Option<(Activation, Vec<NodeId>)> {
    let Some(reader) = flow.only_reader(x) else { return gated(flow, x) };
    let activation = match flow.op(reader) {
        "Relu" => Activation::RELU,
        "Relu6" => Activation::RELU6,
        "LeakyRelu" => Activation::LeakyRelu(flow[reader].attr("alpha").ok()?),
        "Elu" => Activation::Elu,
        "Tanh" => Activation::Tanh,
        "Sigmoid" => Activation::Sigmoid,
        _ => return None,
    };
    Some((activation, vec![reader]))
}

/// An activation of the form `x * gate(x)`, with its constant factors anywhere.
fn gated(flow: &Patterns<'_>, x: NodeId) -> Option<(Activation, Vec<NodeId>)> {
    let readers = flow.consumers(x);
    let ends = std::iter::successors(*readers.first()?, |&node| flow.only_reader(node));
    ends.take(MOST_NODES).find_map(|end| {
        let mut expression = Expression { flow, x: x.into(), nodes: Vec::new() };
        let activation = expression.activation(end.into())?;
        let mut nodes = expression.nodes;
        nodes.sort_unstable();
        nodes.dedup();
        let is_inside = |reader: &Option<NodeId>| reader.is_some_and(|id| nodes.contains(&id));
        let is_private = |node: NodeId| flow.consumers(node).iter().all(is_inside);
        let is_closed = is_private(x) && nodes.iter().all(|&node| node == end || is_private(node));
        is_closed.then_some((activation, nodes))
    })
}

fn is_near(value: f32, expected: f32) -> bool {
    (value / expected - 1.0).abs() < 2e-6
}

/// A function of `x` that is being matched, and the nodes that it has taken in.
struct Expression<'a> {
    flow: &'a Patterns<'a>,
    x: Output,
    nodes: Vec<NodeId>,
}

impl Expression<'_> {
    fn activation(&mut self, end: Output) -> Option<Activation> {
        let (coefficient, factors) = self.product(end)?;
        let gate = match factors[..] {
            [x, gate] | [gate, x] if x == self.x => gate,
            _ => return None,
        };
        let (activation, expected) = self.gate(gate)?;
        is_near(coefficient, expected).then_some(activation)
    }

    /// The activation with this gate, and the coefficient that it calls for.
    fn gate(&mut self, gate: Output) -> Option<(Activation, f32)> {
        if let Some(argument) = self.argument("Sigmoid", gate) {
            return (argument == self.x).then_some((Activation::Swish, 1.0));
        }
        if let Some(argument) = self.argument("Relu6", gate) {
            return (self.less(argument, 3.0)? == self.x)
                .then_some((Activation::HardSwish, 1.0 / 6.0));
        }
        if let Some(argument) = self.argument("Erfc", gate) {
            return self.is_multiple(argument, -FRAC_1_SQRT_2).then_some((Activation::Gelu, 0.5));
        }
        let odd = self.less(gate, 1.0)?;
        let argument = self.argument("Erf", odd)?;
        self.is_multiple(argument, FRAC_1_SQRT_2).then_some((Activation::Gelu, 0.5))
    }

    /// `value` as a constant times other factors.
    fn product(&mut self, value: Output) -> Option<(f32, Vec<Output>)> {
        let (mut coefficient, mut factors, mut pending) = (1.0, Vec::new(), vec![value]);
        while let Some(value) = pending.pop() {
            if let Some(constant) = self.flow.scalar(value) {
                coefficient *= constant;
                continue;
            }
            let node =
                self.flow.made_by(value, &["Mul", "RealDiv", "Neg"]).filter(|_| value != self.x);
            let Some(node) = node else {
                factors.push(value);
                continue;
            };
            match node.op() {
                "Mul" => pending.push(node.inputs[1]),
                "Neg" => coefficient = -coefficient,
                _ => coefficient /= self.flow.scalar(node.inputs[1])?,
            }
            pending.push(node.inputs[0]);
            self.nodes.push(value.node);
            if self.nodes.len() > MOST_NODES {
                return None;
            }
        }
        Some((coefficient, factors))
    }

    fn is_multiple(&mut self, value: Output, expected: f32) -> bool {
        let product = self.product(value);
        product.is_some_and(|(coefficient, factors)| {
            factors == [self.x] && is_near(coefficient, expected)
        })
    }

    fn argument(&mut self, op: &str, value: Output) -> Option<Output> {
        let argument = self.flow.made_by(value, &[op])?.inputs[0];
        self.nodes.push(value.node);
        Some(argument)
    }

    /// What `sum` adds `constant` to.
    fn less(&mut self, sum: Output, constant: f32) -> Option<Output> {
        let node = self.flow.made_by(sum, &["Add", "AddV2"])?;
        let added = node.inputs.iter().find(|&&input| self.flow.scalar(input) == Some(constant))?;
        self.nodes.push(sum.node);
        Some(other_operand(node, *added))
    }
}
