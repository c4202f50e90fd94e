//! Matrix products whose operands are read through functions, so that convolutions are products too.
//!
//! The caller's WGSL defines the left operand in two halves, `row_of(batch, row)` and
//! `step_of(step)`, which `left_at(of_row, of_step)` joins; and `right_at(batch, step, column)`.

use crate::launch::Launch;
use crate::prelude::*;
use crate::reduce::Reducer;

const TILE: usize = 64;
/// Products with no more rows or columns than this aren't tiled.
const THIN: usize = 4;
/// Mesa's software driver silently ends a shader's loops after 65,535 turns in all.
const MOST_STEPS: usize = 8192;
/// A product with less work than this for each step is split along its depth, to fill the device.
const FEW_TILES: usize = 16;
const FEW_THREADS: usize = 16_384;

pub(crate) struct Product {
    pub(crate) batches: usize,
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    pub(crate) columns: usize,
    /// Whether the result is `[row, batch, column]`, as a convolution's groups are.
    pub(crate) batches_side_by_side: bool,
}

impl Product {
    /// Runs it, with the `operands` source and the arguments that `bind` adds for that.
    pub(crate) fn run(
        &self,
        gpu: &Gpu,
        operands: &str,
        shape: Shape,
        bind: impl FnOnce(Launch) -> Result<Launch>,
    ) -> Result<Tensor> {
        let Product { batches, rows, depth, columns, batches_side_by_side } = *self;
        let len = shape.elements()?;
        require(gpu.can_hold(DType::F32, len) && (1..i32::MAX as usize).contains(&depth))?;
        let tiles = batches * rows.div_ceil(TILE) * columns.div_ceil(TILE);
        let is_thin = rows.min(columns) <= THIN;
        let (kernel, wanted_pieces) = match is_thin {
            true => (include_str!("shaders/product_thin.wgsl"), FEW_THREADS / len),
            false => (include_str!("shaders/product_tiled.wgsl"), FEW_TILES / tiles),
        };
        let span = depth.div_ceil(wanted_pieces.max(1)).next_multiple_of(16).clamp(128, MOST_STEPS);
        let pieces = depth.div_ceil(span);
        let (out_batch, out_row) = if batches_side_by_side {
            (columns, batches * columns)
        } else {
            (rows * columns, columns)
        };
        let out = gpu.scratch(DType::F32, [pieces, len])?;
        let launch = bind(gpu.launch(format!("{operands}\n{kernel}")))?
            .numbers(&[
                ("batches", batches),
                ("rows", rows),
                ("depth", depth),
                ("columns", columns),
            ])
            .numbers(&[("span", span), ("out_len", len)])
            .numbers(&[("out_batch", out_batch), ("out_row", out_row)])
            .output("out", &out);
        if is_thin { launch.for_each(out.len()) } else { launch.for_each_group(pieces * tiles) }?;
        gpu.reduce_middle(Reducer::Sum, out, [1, pieces, len])?.reshape(shape)
    }
}
