//! `total + a * b`, as a loop's gradient gathers it for a weight: the product goes straight into the
//! total, so it needs no buffer of its own and each thread's part stays in that thread's cache.

use flowstone_math::epilogue::{Addend, Epilogue};
use flowstone_math::gemm::{self, Matrix, Right};
use flowstone_runtime::flow::Flow;
use flowstone_runtime::prelude::*;

use super::exhausted;
use super::pattern::{Fusion, Operands, Patterns, install, other_operand};

pub(super) fn run(flow: &mut Flow) -> bool {
    let Some(patterns) = Patterns::around(flow, &["MatMul"]) else { return false };
    let mut fusions: Vec<_> = flow.ids().filter_map(|id| running_sum(&patterns, id)).collect();
    // Of two products that are added to each other, one stays as it is.
    let mut sums = std::collections::HashSet::new();
    fusions.retain(|fusion| sums.insert(fusion.members[1]));
    install(flow, fusions)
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
