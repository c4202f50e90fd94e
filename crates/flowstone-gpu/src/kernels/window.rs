//! The geometry of a window that slides over images, as shaders take it: with the channels last.

use flowstone_math::window::{Axis, Padding, Slide};

use super::{dims, has_channels_last};
use crate::launch::Launch;
use crate::prelude::*;

pub(super) const SOURCE: &str = include_str!("../shaders/window.wgsl");
/// One thread loops over the taps, and Mesa's software driver ends loops after 65,535 turns.
pub(super) const MOST_TAPS: usize = 16_384;

pub(super) fn has_plain_layout(node: &Operation) -> bool {
    matches!(node.attr::<&str>("data_format"), Ok("NHWC" | "NCHW"))
}

/// An attribute with entries for each axis, in the order of NHWC. A missing one is empty.
pub(super) fn per_axis(node: &Operation, name: &str) -> Result<Vec<usize>> {
    let mut values: Vec<usize> = node.attrs().optional(name)?.unwrap_or_default();
    if !has_channels_last(node) {
        let width = values.len() / 4;
        values[width..].rotate_left(width);
    }
    Ok(values)
}

/// Sets the output to what `work` makes of the first input, both with their channels last.
pub(super) fn with_channels_last(
    gpu: &Gpu,
    ctx: &mut Context<'_>,
    work: impl FnOnce(&Context<'_>, &Tensor) -> Result<Tensor>,
) -> Result<()> {
    let image = ctx.input(0);
    require(image.rank() == 4 && !image.is_empty())?;
    let out = match has_channels_last(ctx.operation()) {
        true => work(ctx, image)?,
        false => gpu.permuted(&work(ctx, &gpu.permuted(image, &[0, 2, 3, 1])?)?, &[0, 3, 1, 2])?,
    };
    ctx.set_output(0, out)
}

pub(super) struct Window {
    pub(super) images: usize,
    pub(super) y: Axis,
    pub(super) x: Axis,
    pub(super) channels: usize,
}

impl Window {
    /// A window of `sizes` over images of shape `input`, from attributes that the CPU's kernel took.
    pub(super) fn of(node: &Operation, input: &[usize], sizes: [usize; 2]) -> Result<Window> {
        let [images, height, width, channels] = dims(input)?;
        let list = |name| per_axis(node, name);
        let (strides, dilations) = (dims::<4>(&list("strides")?)?, list("dilations")?);
        let (explicit, is_same) =
            (list("explicit_paddings")?, node.attr::<&str>("padding")? == "SAME");
        require(strides[0] == 1 && strides[3] == 1 && !input.contains(&0))?;
        let axis = |index: usize, len: usize| {
            let pad = |side: usize| explicit.get(2 * index + side).copied().unwrap_or(0);
            let padding = if is_same { Padding::Same } else { Padding::Explicit(pad(0), pad(1)) };
            let dilation = dilations.get(index).copied().unwrap_or(1);
            let axis =
                Slide { stride: strides[index], dilation, padding }.axis(len, sizes[index - 1]);
            // Positions are 32-bit numbers in a shader.
            let reach =
                |a: &Axis| [a.output, a.size].map(|n| n.saturating_mul(a.stride.max(dilation)));
            let is_small = |a: &Axis| reach(a).into_iter().chain([a.pad]).all(|n| n < 1 << 29);
            axis.filter(|axis| axis.output > 0 && axis.size > 0 && is_small(axis))
                .ok_or_else(declined)
        };
        Ok(Window { images, y: axis(1, height)?, x: axis(2, width)?, channels })
    }

    pub(super) fn taps(&self) -> usize {
        self.y.size * self.x.size
    }

    pub(super) fn output_shape(&self, channels: usize) -> Shape {
        [self.images, self.y.output, self.x.output, channels].into()
    }

    pub(super) fn bind(&self, mut launch: Launch) -> Launch {
        for (name, Axis { input, output, size, stride, dilation, pad }) in
            [("y", self.y), ("x", self.x)]
        {
            let fields = ["input", "output", "size", "stride", "dilation", "pad"];
            for (field, value) in fields.iter().zip([input, output, size, stride, dilation, pad]) {
                launch = launch.number(&format!("{name}_{field}"), value);
            }
        }
        launch.number("channels", self.channels)
    }
}
