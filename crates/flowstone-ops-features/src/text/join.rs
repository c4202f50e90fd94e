//! Joining strings: across tensors, along axes, by segment and into n-grams.

use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "StringJoin", join_shape, |node| {
        let separator: Bytes = node.attr("separator")?;
        kernel(move |ctx| join(ctx, &separator))
    });
    pure(registry, "ReduceJoin", reduced_shape, |node| {
        let (separator, keep_dims): (Bytes, bool) =
            (node.attr("separator")?, node.attr("keep_dims")?);
        kernel(move |ctx| {
            reduce_join(ctx.input(0), &ctx.input(1).to_i64s()?, keep_dims, &separator)
        })
    });
    pure(registry, "UnsortedSegmentJoin", segments_shape, |node| {
        let separator: Bytes = node.attr("separator")?;
        kernel(move |ctx| segment_join(ctx, &separator))
    });
    pure(
        registry,
        "StringNGrams",
        |node| Ok(vec![shapes::of_rank(1), node.input(1).clone()]),
        |node| {
            let ngrams = NGrams {
                separator: node.attr("separator")?,
                widths: node.attr("ngram_widths")?,
                left_pad: node.attr("left_pad")?,
                right_pad: node.attr("right_pad")?,
                pad_width: usize::try_from(node.attr::<i32>("pad_width")?).ok(),
                preserve_short: node.attr("preserve_short_sequences")?,
            };
            kernel(move |ctx| ngrams.compute(ctx))
        },
    );
}

fn join_shape(node: &ShapeContext<'_>) -> Shapes {
    let mut others =
        node.inputs.iter().map(|fact| &fact.shape).filter(|shape| shape.rank() != Some(0));
    let first = others.clone().next().cloned().unwrap_or([].into());
    Ok(vec![others.find(|shape| shape.rank().is_some()).cloned().unwrap_or(first)])
}

fn join(ctx: &Context<'_>, separator: &[u8]) -> Result<Tensor> {
    let mut shapes = ctx.inputs().filter(|input| input.rank() > 0).map(Tensor::shape);
    let shape = shapes.next().cloned().unwrap_or_default();
    if let Some(other) = shapes.find(|other| **other != shape) {
        bail!(InvalidArgument, "Input shapes do not match: {shape} vs. {other}");
    }
    let inputs = ctx.inputs().map(Tensor::as_slice::<Bytes>).collect::<Result<Vec<_>>>()?;
    let mut output = Strings::default();
    for at in 0..shape.elements()? {
        output.join(inputs.iter().map(|texts| &texts[at.min(texts.len() - 1)][..]), separator)?;
    }
    output.into_tensor(shape)
}

fn reduced_shape(node: &ShapeContext<'_>) -> Shapes {
    let (Some(dims), Some(axes)) = (node.input(0).dims(), node.integers(1)) else {
        return Ok(vec![]);
    };
    let axes =
        axes.iter().map(|&axis| resolve_axis(axis, dims.len())).collect::<Result<Vec<_>>>()?;
    let kept = node.attr::<bool>("keep_dims")?.then_some(Some(1));
    Ok(vec![PartialShape::new(
        (0..dims.len())
            .filter_map(|axis| if axes.contains(&axis) { kept } else { Some(dims[axis]) }),
    )])
}

fn reduce_join(input: &Tensor, axes: &[i64], keep_dims: bool, separator: &[u8]) -> Result<Tensor> {
    let (dims, texts) = (input.shape(), input.as_slice::<Bytes>()?);
    let mut reduced = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, dims.rank()).map_err(|error| {
            error.context("Invalid reduction dimension").with_code(Code::OutOfRange)
        })?;
        ensure!(!reduced.contains(&axis), "Duplicate reduction dimension {axis}");
        reduced.push(axis);
    }
    let kept: Vec<usize> = (0..dims.rank()).rev().filter(|axis| !reduced.contains(axis)).collect();
    let size =
        |axis| if reduced.contains(&axis) { keep_dims.then_some(1) } else { Some(dims[axis]) };
    let shape: Shape = (0..dims.rank()).filter_map(size).collect();
    if input.is_empty() {
        return Tensor::zeros(DType::String, shape);
    }
    // The offsets that some axes reach, the first of them varying fastest.
    let offsets = |axes: &[usize]| {
        axes.iter().fold(vec![0], |offsets, &axis| {
            let stride: usize = dims[axis + 1..].iter().product();
            (0..dims[axis])
                .flat_map(|index| offsets.iter().map(move |offset| offset + index * stride))
                .collect()
        })
    };
    let (parts, mut output) = (offsets(&reduced), Strings::default());
    for start in offsets(&kept) {
        output.join(parts.iter().map(|part| &texts[start + part][..]), separator)?;
    }
    output.into_tensor(shape)
}

fn segments_shape(node: &ShapeContext<'_>) -> Shapes {
    let Some(row) = node.input(0).dims().and_then(|dims| dims.get(node.input(1).rank()?..)) else {
        return Ok(vec![]);
    };
    let count = node.integers(2).and_then(|count| usize::try_from(*count.first()?).ok());
    Ok(vec![PartialShape::new([&[count], row].concat())])
}

fn segment_join(ctx: &Context<'_>, separator: &[u8]) -> Result<Tensor> {
    let (input, ids, count) = (ctx.input(0), ctx.input(1), ctx.input_of_rank(2, 0)?.to_i64()?);
    ensure!(count >= 0, "Number of segments must be non-negative but got {count}");
    let Some(row) = input.shape().strip_prefix(&ids.shape()[..]) else {
        bail!(
            InvalidArgument,
            "data.shape = {} does not start with segment_ids.shape = {}",
            input.shape(),
            ids.shape()
        );
    };
    let (texts, width, ids) =
        (input.as_slice::<Bytes>()?, row.iter().product::<usize>(), ids.to_i64s()?);
    if let Some(id) = ids.iter().find(|id| !(0..count).contains(id)) {
        bail!(
            InvalidArgument,
            "segment_ids are not allowed to exceed num_segments or to have negative values, got {id}"
        );
    }
    let mut output = Tensor::zeros(DType::String, Shape::from(row).inserted(0, count as usize))?;
    let mut order: Vec<usize> = (0..ids.len()).collect();
    order.sort_by_key(|&row| ids[row]);
    for segment in order.chunk_by(|&a, &b| ids[a] == ids[b]) {
        let mut joined = Strings::default();
        for column in 0..width {
            // Like TensorFlow, it puts no separator after leading empty strings.
            let parts = segment.iter().map(|row| &texts[row * width + column][..]);
            joined.join(parts.skip_while(|part| part.is_empty()), separator)?;
        }
        output.copy_from(ids[segment[0]] as usize * width, &joined.into_vector()?, 0, width)?;
    }
    Ok(output)
}

struct NGrams {
    separator: Bytes,
    widths: Vec<i32>,
    left_pad: Bytes,
    right_pad: Bytes,
    /// The most padding on each side. Without a limit it is one less than the n-gram's width.
    pad_width: Option<usize>,
    preserve_short: bool,
}

impl NGrams {
    fn compute(&self, ctx: &Context<'_>) -> Result<Vec<Tensor>> {
        ensure!(
            self.widths.iter().all(|&width| width > 0),
            "ngram_widths must contain positive values, got {:?}",
            self.widths
        );
        let (tokens, splits) = (ctx.input(0).as_slice::<Bytes>()?, ctx.input(1).to_i64s()?);
        let (mut output, mut ends) = (Strings::default(), vec![0; splits.len()]);
        if !splits.is_empty() {
            crate::ragged::check_splits(&splits, tokens.len())?;
        }
        for (row, end) in
            splits.windows(2).zip(ends.iter_mut().skip(1)).filter(|_| !tokens.is_empty())
        {
            let (row, before) = (&tokens[row[0] as usize..row[1] as usize], output.len());
            for &width in &self.widths {
                self.write(ctx, row, width as usize, &mut output)?;
            }
            if self.preserve_short && !row.is_empty() && output.len() == before {
                let padding = self.pad_width.ok_or_else(|| {
                    error!(InvalidArgument, "pad_width should be >= 0 when preserve_short_sequences is true and there are no ngram_widths")
                })?;
                self.write(ctx, row, row.len() + 2 * padding, &mut output)?;
            }
            *end = output.len() as i64;
        }
        Ok(vec![
            output.into_vector()?,
            Tensor::from_i64s(ctx.output_dtype(1), ctx.input(1).shape(), &ends)?,
        ])
    }

    /// Adds each run of `width` tokens of the padded row.
    fn write(
        &self,
        ctx: &Context<'_>,
        row: &[Bytes],
        width: usize,
        output: &mut Strings,
    ) -> Result<()> {
        let padding = self.pad_width.unwrap_or(width).min(width - 1);
        let token = |at: usize| {
            at.checked_sub(padding)
                .map_or(&self.left_pad, |at| row.get(at).unwrap_or(&self.right_pad))
        };
        for start in 0..(row.len() + 2 * padding + 1).saturating_sub(width) {
            if start % 1024 == 1023 || width > 1024 {
                ctx.step().check()?;
            }
            output.join((start..start + width).map(|at| &token(at)[..]), &self.separator)?;
        }
        Ok(())
    }
}
