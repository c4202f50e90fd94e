//! Translation of axes and sizes between two data formats, such as `NHWC` and `NCHW`.

use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "DataFormatDimMap", shape::same_as_input, map_axes);
    pure(registry, "DataFormatVecPermute", shape::same_as_input, permute_sizes);
}

/// The letters of the source and destination formats.
fn formats(op: &Operation) -> Result<[Vec<char>; 2]> {
    let (source, target) = (op.attr::<&str>("src_format")?, op.attr::<&str>("dst_format")?);
    let [from, to]: [Vec<char>; 2] = [source, target].map(|format| format.chars().collect());
    ensure!(
        matches!(from.len(), 4 | 5) && to.len() == from.len(),
        "both formats must be of length 4 or 5, but are {source} and {target}"
    );
    ensure!(
        from.iter().all(|&letter| source.matches(letter).count() == 1 && to.contains(&letter)),
        "Destination and source format must determine a permutation, got {source} and {target}"
    );
    Ok([from, to])
}

fn position(format: &[char], letter: char) -> usize {
    format.iter().take_while(|&&other| other != letter).count()
}

fn map_axes(node: &Build<'_>) -> Built {
    let [from, to] = formats(node)?;
    single(move |ctx| {
        let (x, rank) = (ctx.input(0), from.len() as i64);
        let map = |axis: i64| position(&to, from[axis.rem_euclid(rank) as usize]) as i64;
        let axes: Vec<i64> = x.to_i64s()?.into_iter().map(map).collect();
        Tensor::from_i64s(x.dtype(), x.shape(), &axes)
    })
}

fn permute_sizes(node: &Build<'_>) -> Built {
    let formats = formats(node)?;
    single(move |ctx| {
        let (x, [mut from, mut to]) = (ctx.input(0), formats.clone());
        let (&[len] | &[len, 2]) = &x.shape()[..] else {
            bail!(InvalidArgument, "input must be a vector or have two columns: {}", x.shape());
        };
        if len == from.len() - 2 {
            let is_spatial = |letter: &char| "HW".contains(*letter) || (len == 3 && *letter == 'D');
            from.retain(is_spatial);
            to.retain(is_spatial);
        }
        ensure!(
            len == from.len(),
            "input must have one entry for each axis or each spatial axis: {}",
            x.shape()
        );
        let (mut out, width) = (Tensor::scratch(x.dtype(), x.shape())?, x.len() / len);
        for (index, &letter) in to.iter().enumerate() {
            out.copy_from(index * width, x, position(&from, letter) * width, width)?;
        }
        Ok(out)
    })
}
