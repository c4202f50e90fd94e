//! `total + a * b`, as a loop's gradient gathers it for a weight: the product goes straight into the
//! total, so it needs no buffer of its own and each thread's part stays in that thread's cache.

use std::collections::{HashMap, HashSet};

use flowstone_math::epilogue::{Addend, Epilogue};
use flowstone_math::gemm::{self, Matrix, Right};
use flowstone_runtime::flow::{Flow, Role};
use flowstone_runtime::prelude::*;

use super::exhausted;
use super::pattern::{Fusion, Operands, Patterns, install, other_operand};
use crate::guards::loop_variable;

pub(super) fn run(flow: &mut Flow) -> bool {
    let has_moved_waits = wait_for_factors(flow);
    let Some(patterns) = Patterns::around(flow, &["MatMul"]) else { return false };
    let mut fusions: Vec<_> = flow.ids().filter_map(|id| running_sum(&patterns, id)).collect();
    // Of two products that are added to each other, one stays as it is.
    let mut sums = HashSet::new();
    fusions.retain(|fusion| sums.insert(fusion.members[1]));
    install(flow, fusions) || has_moved_waits
}

/// An optimiser makes each gradient of an op wait for the others. In a loop, whatever waits for a
/// product of computed values can wait for those instead, which leaves the sum its only consumer.
fn wait_for_factors(flow: &mut Flow) -> bool {
    // Any other role may pass on a variable's storage, or be live while its output is dead.
    let is_computed = |value: &Output| {
        matches!(flow[value.node].role, Role::Kernel | Role::Built(_)) && !flow.is_ref(*value)
    };
    let summed_product = |sum: NodeId| {
        let ("Add" | "AddV2", &[total, product]) = (flow[sum].op(), &flow[sum].inputs[..]) else {
            return None;
        };
        loop_variable(flow, flow[total.node].inputs.first()?.node)?;
        let node = &flow[product.node];
        (node.op() == "MatMul" && node.inputs.iter().all(is_computed))
            .then(|| (product.node, node.sources().collect()))
    };
    let stand_ins: HashMap<NodeId, Vec<NodeId>> = flow.ids().filter_map(summed_product).collect();
    for node in flow.nodes.iter_mut().filter(|_| !stand_ins.is_empty()) {
        let waits =
            |control: &NodeId| stand_ins.get(control).cloned().unwrap_or_else(|| vec![*control]);
        node.controls = node.controls.iter().flat_map(waits).collect();
    }
    !stand_ins.is_empty()
}

fn running_sum(flow: &Patterns<'_>, id: NodeId) -> Option<Fusion> {
    let product = flow.made_by(id.into(), &["MatMul"])?;
    let sum_id = flow.only_reader(id)?;
    let sum = flow.made_by(sum_id.into(), &["Add", "AddV2", "AddN"])?;
    let flips: [bool; 2] = [product.attr("transpose_a").ok()?, product.attr("transpose_b").ok()?];
    let (factors, total) = ([product.inputs[0], product.inputs[1]], other_operand(sum, id.into()));
    // The transposed input is what marks a weight's gradient.
    if !flips[0] || sum.inputs.len() != 2 || factors.contains(&total) {
        return None;
    }
    let kernel = move |operands: &mut Operands<'_, '_>| {
        let [a, b] = factors.map(|factor| operands.get(factor).clone());
        let (Some(left), Some(right)) = (matrix(&a, flips[0]), matrix(&b, flips[1])) else {
            return Ok(None);
        };
        let ([rows, depth], [right_depth, columns]) = (left.shape(), right.shape());
        if depth != right_depth || operands.get(total).shape()[..] != [rows, columns] {
            return Ok(None);
        }
        let mut out = operands.ctx.take_unique(operands.position(total))?;
        let epilogue = Epilogue { addend: Addend::Output, ..Epilogue::default() };
        gemm::multiply(left, Right::Plain(right), &epilogue, out.as_mut_slice()?)
            .map_err(exhausted)?;
        Ok(Some(out))
    };
    let operands = vec![factors[0], factors[1], total];
    Some(Fusion {
        op: "FusedRunningSum",
        members: vec![id, sum_id],
        operands,
        kernel: Box::new(kernel),
    })
}

fn matrix(tensor: &Tensor, is_flipped: bool) -> Option<Matrix<'_>> {
    let [rows @ (1..), columns @ (1..)] = tensor.shape()[..] else { return None };
    let matrix = Matrix::new(tensor.as_slice().ok()?, rows, columns);
    Some(if is_flipped { matrix.transposed() } else { matrix })
}
