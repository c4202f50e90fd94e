//! `EditDistance`: Levenshtein distances between the rows of two sparse tensors.

use std::collections::BTreeMap;

use super::{Sparse, position};
use crate::prelude::*;
use crate::values::Key;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "EditDistance", output_shape, |node| {
        let normalize = node.attr("normalize")?;
        kernel(move |ctx| distances(ctx, normalize))
    });
}

fn output_shape(node: &ShapeContext<'_>) -> Shapes {
    let rank = node.described_by(2).rank().and_then(|rank| rank.checked_sub(1));
    Ok(rank.map(shapes::of_rank).into_iter().collect())
}

fn distances(ctx: &Context<'_>, normalize: bool) -> Result<Tensor> {
    let sides @ [hypothesis, truth] = [Sparse::input(ctx, 0)?, Sparse::input(ctx, 3)?];
    truth.check_rank_at_least(2)?;
    ensure!(
        hypothesis.rank() == truth.rank(),
        "truth and hypothesis should have matching ranks, but have shapes {:?} and {:?}",
        truth.shape,
        hypothesis.shape
    );
    let shape: Vec<i64> = hypothesis
        .shape
        .iter()
        .zip(&truth.shape[..truth.rank() - 1])
        .map(|(a, b)| *a.max(b))
        .collect();
    let mut output = Tensor::zeros(DType::F32, Shape::from_i64s(&shape)?)?;
    let mut pairs = BTreeMap::<_, [Vec<Key<'_>>; 2]>::new();
    for (side, sparse) in sides.iter().enumerate() {
        sparse.indices.check_bounds(&shape)?;
        let keys = Key::all(sparse.values)?;
        for (index, entries) in sparse.indices.rows() {
            pairs.entry(position(index, &shape)).or_default()[side] =
                entries.iter().map(|&entry| keys[entry]).collect();
        }
    }
    for (position, [hypothesis, truth]) in pairs {
        let distance = levenshtein(ctx, &hypothesis, &truth)? as f32;
        output.as_mut_slice()?[position] =
            if normalize { distance / truth.len() as f32 } else { distance };
    }
    Ok(output)
}

fn levenshtein(ctx: &Context<'_>, a: &[Key<'_>], b: &[Key<'_>]) -> Result<usize> {
    let mut costs: Vec<usize> = (0..=b.len()).collect();
    for (done, from) in a.iter().enumerate() {
        ctx.step().check()?;
        let mut diagonal = std::mem::replace(&mut costs[0], done + 1);
        for (at, to) in b.iter().enumerate() {
            let cost = (diagonal + usize::from(from != to)).min(costs[at].min(costs[at + 1]) + 1);
            diagonal = std::mem::replace(&mut costs[at + 1], cost);
        }
    }
    Ok(costs[b.len()])
}
