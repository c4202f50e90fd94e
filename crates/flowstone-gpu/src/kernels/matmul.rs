//! `MatMul`, `BatchMatMul` and `Einsum`.

use flowstone_math::broadcast::{broadcast_dims, broadcast_strides};

use super::kernel;
use crate::prelude::*;
use crate::product::Product;

const OPERANDS: &str = "
fn row_of(batch: u32, row: u32) -> vec3<i32> { return vec3(i32(batch * p.a_batch + row * p.a_row)); }
fn step_of(step: u32) -> vec3<i32> { return vec3(i32(step * p.a_step)); }
fn left_at(of_row: vec3<i32>, of_step: vec3<i32>) -> f32 { return left(u32(of_row.x + of_step.x)); }
fn right_at(batch: u32, step: u32, column: u32) -> f32 {
    return right(batch * p.b_batch + step * p.b_step + column * p.b_column);
}";

pub(super) fn register(registry: &mut Registry) {
    kernel(registry, "MatMul", |gpu, ctx| {
        require(ctx.inputs().all(|input| input.rank() == 2))?;
        with_flags(gpu, ctx, ["transpose_a", "transpose_b"])
    });
    kernel(registry, "BatchMatMul", |gpu, ctx| {
        let batch = |index: usize| ctx.input(index).shape().split_last_chunk::<2>().map(|s| s.0);
        require(batch(0) == batch(1))?;
        with_flags(gpu, ctx, ["adj_x", "adj_y"])
    });
    let batched: super::Compute = |gpu, ctx| with_flags(gpu, ctx, ["adj_x", "adj_y"]);
    kernel(registry, "BatchMatMulV2", batched);
    let types = ["Ta", "Tb", "Tout"].map(|attr| (attr, DType::F32.into()));
    super::constrained(registry.op("BatchMatMulV3"), types, batched);
    kernel(registry, "Einsum", einsum).only_if(|node| node.input_types().len() == 2);
}

fn with_flags(gpu: &Gpu, ctx: &mut Context<'_>, flags: [&str; 2]) -> Result<()> {
    let [a, b] = flags.map(|flag| ctx.operation().attr(flag));
    ctx.set_output(0, multiply(gpu, (ctx.input(0), a?), (ctx.input(1), b?))?)
}

/// A stack of matrices: its batch axes, and each matrix's sizes and strides once transposed.
fn matrices(tensor: &Tensor, transposed: bool) -> Result<(&[usize], [usize; 2], [usize; 2])> {
    let (batch, &[rows, columns]) = tensor.shape().split_last_chunk().ok_or_else(declined)?;
    Ok(match transposed {
        false => (batch, [rows, columns], [columns, 1]),
        true => (batch, [columns, rows], [1, columns]),
    })
}

/// The products of two stacks of matrices, each perhaps transposed, whose batch axes broadcast.
fn multiply(gpu: &Gpu, a: (&Tensor, bool), b: (&Tensor, bool)) -> Result<Tensor> {
    let (a_batch, [rows, depth], [a_row, a_step]) = matrices(a.0, a.1)?;
    let (b_batch, [b_depth, columns], [b_step, b_column]) = matrices(b.0, b.1)?;
    let batch = broadcast_dims(a_batch, b_batch).ok_or_else(declined)?;
    require(depth == b_depth && !a.0.is_empty() && !b.0.is_empty())?;
    let shape = Shape::from([&batch[..], &[rows, columns]].concat());
    let batches = shape.elements()? / (rows * columns);
    // An operand with one matrix, or one for each result, is read in place.
    let spread = |tensor: &Tensor, size: usize| match tensor.len() / size {
        1 => Ok((tensor.clone(), 0)),
        count if count == batches => Ok((tensor.clone(), size)),
        _ => {
            let dims = [&batch[..], &tensor.shape()[tensor.rank() - 2..]].concat();
            let strides = broadcast_strides(tensor.shape(), dims.len());
            gpu.gathered(tensor, &dims, &strides).map(|spread| (spread, size))
        }
    };
    let ((left, a_batch), (right, b_batch)) =
        (spread(a.0, rows * depth)?, spread(b.0, depth * columns)?);
    // Matrices that share a right operand are one taller matrix, which fills tiles better.
    let is_stacked = b_batch == 0 && !a.1;
    let (batches, rows) = if is_stacked { (1, batches * rows) } else { (batches, rows) };
    let product = Product { batches, rows, depth, columns, batches_side_by_side: false };
    product.run(gpu, OPERANDS, shape, |launch| {
        launch
            .numbers(&[("a_batch", a_batch), ("a_row", a_row), ("a_step", a_step)])
            .numbers(&[("b_batch", b_batch), ("b_step", b_step), ("b_column", b_column)])
            .input("left", &left)?
            .input("right", &right)
    })
}

/// A label for each axis. Those under an ellipsis count down to -1, so that they align on the right.
fn labels(term: &str, rank: usize) -> Result<Vec<i64>> {
    let letters = |text: &str| text.bytes().map(i64::from).collect::<Vec<_>>();
    require(term.replacen("...", "", 1).bytes().all(|byte| byte.is_ascii_alphabetic()))?;
    let labels = match term.split_once("...") {
        None => letters(term),
        Some((before, after)) => {
            let hidden = rank as i64 - (before.len() + after.len()) as i64;
            [letters(before), (-hidden..0).collect(), letters(after)].concat()
        }
    };
    let is_distinct = (0..labels.len()).all(|at| !labels[..at].contains(&labels[at]));
    require(labels.len() == rank && is_distinct).map(|()| labels)
}

/// Equations that are one batched product between transposes. The CPU takes traces and sums.
fn einsum(gpu: &Gpu, ctx: &mut Context<'_>) -> Result<()> {
    let (a, b, equation) = (ctx.input(0), ctx.input(1), ctx.operation().attr::<&str>("equation")?);
    let [left, right, "", result] = equation.split([',', '-', '>']).collect::<Vec<_>>()[..] else {
        return Err(declined());
    };
    require(equation == format!("{left},{right}->{result}"))?;
    let (left, right) = (labels(left, a.rank())?, labels(right, b.rank())?);
    let hidden = left.iter().chain(&right).map(|&label| (-label).max(0)).max().unwrap_or(0);
    let result = labels(result, result.replacen("...", "", 1).len() + hidden as usize)?;
    let among = |labels: &[i64], wanted: [bool; 3]| -> Vec<i64> {
        let fits = |label: &i64| [&left, &right, &result].map(|set| set.contains(label)) == wanted;
        labels.iter().copied().filter(fits).collect()
    };
    let (batch, summed) = (among(&result, [true; 3]), among(&left, [true, true, false]));
    let (rows, columns) = (among(&left, [true, false, true]), among(&right, [false, true, true]));
    let order = |from: &[i64], to: &[i64]| {
        let order = to.iter().map(|label| from.iter().position(|own| own == label));
        order
            .collect::<Option<Vec<_>>>()
            .filter(|order| order.len() == from.len())
            .ok_or_else(declined)
    };
    let sizes = |tensor: &Tensor, own: &[i64], group: &[i64]| -> Vec<usize> {
        let axes = group.iter().filter_map(|label| own.iter().position(|own| own == label));
        axes.map(|axis| tensor.shape()[axis]).collect()
    };
    require(
        [&batch, &summed].iter().all(|group| sizes(a, &left, group) == sizes(b, &right, group)),
    )?;
    // An operand whose last two groups lie the other way round is read transposed, with no copy.
    let operand = |tensor: &Tensor, own: &[i64], first: &[i64], second: &[i64]| {
        let transposed = own == [&batch, second, first].concat();
        let groups = if transposed { [&batch, second, first] } else { [&batch, first, second] };
        let dims = groups.map(|group| sizes(tensor, own, group).iter().product::<usize>());
        let arranged = gpu.permuted(tensor, &order(own, &groups.concat())?)?;
        Result::<_>::Ok((arranged.reshape(dims)?, transposed))
    };
    require(!a.is_empty() && !b.is_empty())?;
    let last_order = order(&[&batch[..], &rows, &columns].concat(), &result)?;
    let (x, y) = (operand(a, &left, &rows, &summed)?, operand(b, &right, &summed, &columns)?);
    let dims = [sizes(a, &left, &batch), sizes(a, &left, &rows), sizes(b, &right, &columns)];
    let product = multiply(gpu, (&x.0, x.1), (&y.0, y.1))?.reshape(dims.concat())?;
    ctx.set_output(0, gpu.permuted(&product, &last_order)?)
}
