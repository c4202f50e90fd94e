//! Ops whose output is a fixed choice of their first input's elements, and planning them once.

use std::sync::OnceLock;

use crate::prelude::*;
use crate::region::{Region, Transfer};

/// Which elements of a tensor make up an output.
pub(crate) struct Selection {
    shape: Shape,
    source: Source,
}

enum Source {
    /// All of them, in order.
    All,
    /// Consecutive ones from this index on, which need no copy.
    Run(usize),
    Strided(Transfer),
    /// A transpose that moves the last axis: the sizes, and the order of axes.
    Transposed(Box<[Shape; 2]>),
}

impl Selection {
    /// The same elements in another shape.
    pub(crate) fn reshaped(shape: Shape) -> Selection {
        Selection { shape, source: Source::All }
    }

    /// The elements of a region, in `shape`.
    pub(crate) fn of(region: &Region, shape: impl Into<Shape>) -> Result<Selection> {
        let shape = shape.into();
        shape.elements()?;
        let strided = || Source::Strided(Region::whole(region.dims()).transfer(region));
        Ok(Selection { shape, source: region.contiguous_start().map_or_else(strided, Source::Run) })
    }

    /// A tensor of `dtype`, seen in the shape `dims`, with its axes in `order`.
    pub(crate) fn permuted(
        dtype: DType,
        dims: &[usize],
        order: &[usize],
        shape: Shape,
    ) -> Result<Selection> {
        let last_moving = order.iter().rfind(|&&axis| dims[axis] != 1).copied();
        let rows_stay = last_moving == dims.iter().rposition(|&dim| dim != 1);
        if rows_stay || product(dims) < 64 || !DTypes::UNSIGNED.contains(dtype.cell()) {
            return Selection::of(&Region::whole(dims).permuted(order), shape);
        }
        Ok(Selection { shape, source: Source::Transposed(Box::new([dims.into(), order.into()])) })
    }

    /// The selected elements of `input`.
    pub(crate) fn read(&self, input: &Tensor) -> Result<Tensor> {
        let blank = || input.scratch_beside(&self.shape);
        match &self.source {
            Source::All => input.clone().reshape(&self.shape),
            Source::Run(start) => input.view(*start, &self.shape),
            Source::Strided(transfer) => {
                let mut out = blank()?;
                transfer.run(&mut out, input)?;
                Ok(out)
            }
            Source::Transposed(axes) if input.is_on_device() => {
                Region::whole(&axes[0]).permuted(&axes[1]).read(input, &self.shape)
            }
            Source::Transposed(axes) => {
                let mut out = blank()?;
                dispatch!(input.dtype().cell(), [u8, u16, u32, u64], T => {
                    flowstone_math::transpose::transpose::<T>(input.cells()?, &axes[0], &axes[1], out.cells_mut()?)
                });
                Ok(out)
            }
        }
    }

    /// Sets the first output from the first input.
    #[inline]
    pub(crate) fn apply(&self, ctx: &mut Context<'_>) -> Result<()> {
        let out = match self.source {
            Source::All => ctx.take_input(0).reshape(&self.shape)?,
            _ => self.read(ctx.input(0))?,
        };
        ctx.set_output(0, out)
    }
}

/// The kernel of a pure op that makes a plan from its first input's shape and its other inputs.
/// Where those are constant, the plan for the first shape that arrives is kept.
pub(crate) fn planned<P: Send + Sync + 'static>(
    node: &Build<'_>,
    plan: impl Fn(&Context<'_>) -> Result<P> + Send + Sync + 'static,
    run: fn(&P, &mut Context<'_>) -> Result<()>,
) -> Result<Box<dyn Kernel>> {
    let is_reusable =
        (1..node.input_types().len()).all(|index| node.constant_input(index).is_some());
    let kept = OnceLock::<(Shape, P)>::new();
    Ok(Box::new(move |ctx: &mut Context<'_>| match kept.get() {
        Some((shape, plan)) if shape == ctx.input(0).shape() => run(plan, ctx),
        None if is_reusable => {
            let first = (ctx.input(0).shape().clone(), plan(ctx)?);
            let result = run(&first.1, ctx);
            kept.get_or_init(|| first);
            result
        }
        _ => run(&plan(ctx)?, ctx),
    }))
}

/// The kernel of an op that is a [`Selection`].
pub(crate) fn selecting(
    node: &Build<'_>,
    select: impl Fn(&Context<'_>) -> Result<Selection> + Send + Sync + 'static,
) -> Result<Box<dyn Kernel>> {
    planned(node, select, Selection::apply)
}

#[cfg(test)]
mod tests {
    use flowstone_runtime::case_table::tensor;
    use flowstone_runtime::testing::Harness;

    use super::*;

    #[test]
    fn a_kept_plan_serves_only_its_own_shape_and_constant_arguments() {
        let mut graph = Graph::new();
        let x = graph.placeholder("x", DType::I8, PartialShape::UNKNOWN).unwrap();
        let axes = graph.constant([1]).unwrap();
        graph.op("ReverseV2").name("y").inputs([x, axes]).finish().unwrap();
        let axes = graph[axes.node].name.to_string();
        let session = Harness::new(crate::register).session(graph);
        for (x, fed_axis, expected) in [
            ("int8[2,2] ..", None, "int8 [[1, 0], [3, 2]]"),
            ("int8[1,4] ..", None, "int8 [[3, 2, 1, 0]]"),
            ("int8 [[5, 6], [7, 8]]", None, "int8 [[6, 5], [8, 7]]"),
            ("int8[2,2] ..", Some(1), "int8 [[1, 0], [3, 2]]"),
            ("int8[2,2] ..", Some(0), "int8 [[2, 3], [0, 1]]"),
        ] {
            let feeds = [("x", tensor(x))]
                .into_iter()
                .chain(fed_axis.map(|axis| (&axes[..], [axis].into())));
            assert_eq!(session.run(feeds, &["y"], &[]), Ok(vec![tensor(expected)]));
        }
    }
}
