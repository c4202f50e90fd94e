//! Images with their channels first or last. The numerical routines want them last.

use std::borrow::Cow;

use flowstone_math::transpose::transpose;

use crate::prelude::*;

/// Where the channels are among an image's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    ChannelsLast,
    /// Just after the batch.
    ChannelsFirst,
}

impl Layout {
    /// From the `data_format` attribute, if the op has one.
    pub(crate) fn of(op: &Operation) -> Result<Layout> {
        Ok(match op.attrs().optional::<&str>("data_format")? {
            None | Some("NHWC" | "NDHWC" | "CHANNELS_LAST") => Layout::ChannelsLast,
            Some("NCHW" | "NCDHW" | "CHANNELS_FIRST") => Layout::ChannelsFirst,
            Some(other) => bail!(InvalidArgument, "data_format {other} is only for GPUs"),
        })
    }

    /// Reorders one item for each axis of this layout, so that the channels' comes last.
    pub(crate) fn order_last<T>(self, items: &mut [T]) {
        if self == Layout::ChannelsFirst && items.len() > 2 {
            items[1..].rotate_left(1);
        }
    }

    /// Undoes [`Layout::order_last`].
    pub(crate) fn order_back<T>(self, items: &mut [T]) {
        if self == Layout::ChannelsFirst && items.len() > 2 {
            items[1..].rotate_right(1);
        }
    }

    /// `image`, which is in this layout, with its channels last.
    #[inline]
    pub(crate) fn to_last(self, image: &Tensor) -> Result<Cow<'_, Tensor>> {
        if self == Layout::ChannelsLast {
            return Ok(Cow::Borrowed(image));
        }
        let mut axes: Shape = (0..image.rank()).collect();
        self.order_last(&mut axes);
        permuted(image, &axes).map(Cow::Owned)
    }

    /// `image`, which has its channels last, in this layout.
    #[inline]
    pub(crate) fn restore(self, image: Tensor) -> Result<Tensor> {
        if self == Layout::ChannelsLast {
            return Ok(image);
        }
        let mut axes: Shape = (0..image.rank()).collect();
        self.order_back(&mut axes);
        permuted(&image, &axes)
    }
}

/// The transpose of a tensor of numbers, whose axis `i` is the source's `axes[i]`.
pub(crate) fn permuted(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let shape: Shape = axes.iter().map(|&axis| x.shape()[axis]).collect();
    if x.is_empty() || axes.iter().filter(|&&axis| x.shape()[axis] != 1).is_sorted() {
        return x.clone().reshape(shape);
    }
    let mut out = Tensor::scratch(x.dtype(), shape)?;
    dispatch!(x.dtype().cell(), [u8, u16, u32, u64, Complex64], T => {
        transpose::<T>(x.cells()?, x.shape(), axes, out.cells_mut()?)
    });
    Ok(out)
}
