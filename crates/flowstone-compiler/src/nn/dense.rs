//! Products with constant weights, however the graph spells them.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use flowstone_math::OutOfMemory;
use flowstone_math::epilogue::Epilogue;
use flowstone_math::gemm::{self, Matrix, PackedMatrix, Right};
use flowstone_runtime::prelude::*;

use super::exhausted;
use super::pattern::{Operands, Patterns};
use super::tail::Tail;

/// Contracts the last axes of its input with weights.
pub(super) struct Dense {
    weights: Tensor,
    /// Whether the weights' contracted axes are their last.
    transposed: bool,
    contracted: Shape,
    units: Shape,
    ranks: RangeInclusive<usize>,
    packed: OnceLock<Result<PackedMatrix, OutOfMemory>>,
}

impl Dense {
    /// The product that a node computes of its first input.
    pub(super) fn of(flow: &Patterns<'_>, id: NodeId) -> Option<Dense> {
        let node = &flow[id];
        let weights = flow.floats(*node.inputs.get(1)?).filter(|weights| !weights.is_empty())?;
        let flag = |name: &str| node.attr::<bool>(name).ok();
        let is_matrix = weights.rank() == 2 && flow.dtype(node.inputs[0]) == DType::F32;
        let (transposed, inner, ranks) = match flow.op(id) {
            "MatMul" if is_matrix && !flag("transpose_a")? => (flag("transpose_b")?, 1, 2..=2),
            "BatchMatMulV2" | "BatchMatMulV3" if is_matrix && !flag("adj_x")? => {
                (flag("adj_y")?, 1, 2..=Shape::MAX_RANK)
            }
            "Einsum" if node.inputs.len() == 2 => {
                parse_einsum(node.attr("equation").ok()?, weights.rank())?
            }
            _ => return None,
        };
        let (first, second) =
            weights.shape().split_at(if transposed { weights.rank() - inner } else { inner });
        let (contracted, units) = if transposed { (second, first) } else { (first, second) };
        let (contracted, units, weights) = (contracted.into(), units.into(), weights.clone());
        Some(Dense { weights, transposed, contracted, units, ranks, packed: OnceLock::new() })
    }

    /// The number of results for each row of input.
    #[inline]
    pub(super) fn columns(&self) -> usize {
        self.units.iter().product()
    }

    pub(super) fn run(
        &self,
        operands: &mut Operands<'_, '_>,
        input: Output,
        tail: &Tail,
    ) -> Result<Option<Tensor>> {
        let dims = operands.get(input).shape();
        let Some(rows) =
            dims.strip_suffix(&self.contracted[..]).filter(|_| self.ranks.contains(&dims.len()))
        else {
            return Ok(None);
        };
        let (mut shape, columns) = (Shape::from(rows), self.columns());
        self.units.iter().for_each(|&size| shape.push(size));
        let Some(mut adding) = tail.resolve(operands, &mut shape, columns) else { return Ok(None) };
        let (rows, depth) = (rows.iter().product(), self.contracted.iter().product());
        let right = self.right(rows, tail)?;
        let mut out = Tail::output(operands, input, shape, &mut adding)?;
        let left = Matrix::new(operands.get(input).as_slice()?, rows, depth);
        gemm::multiply(left, right, &tail.epilogue(operands, adding)?, out.as_mut_slice()?)
            .map_err(exhausted)?;
        Ok(Some(out))
    }

    /// The layer's results for whole rows of `input`.
    pub(super) fn multiply(
        &self,
        input: &[f32],
        tail: &Tail,
        epilogue: &Epilogue<'_>,
        out: &mut [f32],
    ) -> Result<()> {
        let depth = self.contracted.iter().product();
        let left = Matrix::new(input, input.len() / depth, depth);
        gemm::multiply(left, self.right(input.len() / depth, tail)?, epilogue, out)
            .map_err(exhausted)
    }

    #[inline]
    fn right(&self, rows: usize, tail: &Tail) -> Result<Right<'_>> {
        let (depth, columns) = (self.contracted.iter().product(), self.columns());
        let strides = if self.transposed { [1, depth] } else { [columns, 1] };
        let weights = Matrix::strided(self.weights.as_slice()?, [depth, columns], strides);
        if self.packed.get().is_none()
            && tail.scales.is_none()
            && !gemm::deserves_packing(rows, &weights)
        {
            return Ok(Right::Plain(weights));
        }
        let packed = self.packed.get_or_init(|| PackedMatrix::new(weights, tail.scales.as_deref()));
        Ok(Right::Packed(packed.as_ref().map_err(|&problem| exhausted(problem))?))
    }
}

/// The subscripts of two inputs and an output, without any ellipsis, if they are plain letters.
pub(super) fn subscripts(equation: &str) -> Option<[&str; 3]> {
    let (inputs, output) = equation.split_once("->")?;
    let (left, right) = inputs.split_once(',')?;
    let is_plain =
        |term: &&str| term.chars().all(|c| c.is_ascii_alphabetic() && term.matches(c).count() == 1);
    Some([left, right, output]).filter(|terms| terms.iter().all(is_plain))
}

/// Whether the weights are transposed, how many axes are contracted, and the input's ranks.
fn parse_einsum(
    equation: &str,
    weights_rank: usize,
) -> Option<(bool, usize, RangeInclusive<usize>)> {
    let open = equation.strip_prefix("...").and_then(|rest| rest.split_once("->..."));
    let closed = open.map_or(equation.into(), |(inputs, output)| format!("{inputs}->{output}"));
    let [input, weights, output] = subscripts(&closed)?;
    let kept = input.chars().take_while(|&letter| !weights.contains(letter)).count();
    let (contracted, units) = (&input[kept..], output.strip_prefix(&input[..kept])?);
    let transposed = weights != [contracted, units].concat();
    let fits =
        weights.len() == weights_rank && (!transposed || weights == [units, contracted].concat());
    let most = if open.is_some() { Shape::MAX_RANK } else { input.len() };
    fits.then_some((transposed, contracted.len(), input.len()..=most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equations_that_are_one_product_are_taken() {
        let cases = [
            ("abc,cde->abde", 3, Some((false, 1, 3..=3))),
            ("abcd,ecd->abe", 3, Some((true, 2, 4..=4))),
            ("...c,cd->...d", 2, Some((false, 1, 1..=Shape::MAX_RANK))),
            ("abc,cd->bad", 2, None),
            ("ab,ab->ab", 2, None),
            ("abc,bd->acd", 2, None),
            ("ab,bc->ac", 3, None),
        ];
        for (equation, rank, expected) in cases {
            assert_eq!(parse_einsum(equation, rank), expected, "{equation}");
        }
    }
}
