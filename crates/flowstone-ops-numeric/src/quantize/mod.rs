//! Quantisation: to and from integers, and simulated in floating point.

mod eight_bit;
mod fake;
mod integer;
mod round_trip;

use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    eight_bit::register(registry);
    fake::register(registry);
    integer::register(registry);
    round_trip::register(registry);
}

/// How a tensor's elements divide among ranges: all share one, or each slice of an axis has its own.
#[derive(Clone, Copy)]
struct Channels {
    count: usize,
    /// The number of consecutive elements in one channel.
    run: usize,
}

impl Channels {
    /// An `axis` of -1 means one range for the whole tensor.
    fn new(x: &Tensor, axis: i64) -> Result<Channels> {
        if axis == -1 {
            return Ok(Channels { count: 1, run: x.len() });
        }
        let axis = usize::try_from(axis).ok().filter(|&axis| axis < x.rank()).ok_or_else(|| {
            error!(
                InvalidArgument,
                "axis must be -1 or below the input's rank, {}, but is {axis}",
                x.rank()
            )
        })?;
        Ok(Channels { count: x.shape()[axis], run: x.shape()[axis + 1..].iter().product() })
    }

    /// The channel of each element in turn.
    fn of_elements(self) -> impl Iterator<Item = usize> {
        (0..self.count)
            .cycle()
            .flat_map(move |channel| std::iter::repeat_n(channel, self.run.max(1)))
    }

    /// Each channel's range, from tensors with one value for each.
    fn ranges<T: Element + Copy>(self, low: &Tensor, high: &Tensor) -> Result<Vec<(T, T)>> {
        for bound in [low, high] {
            ensure!(
                bound.rank() <= 1 && bound.len() == self.count,
                "each end of the range must have {} values, but one has shape {}",
                self.count,
                bound.shape()
            );
        }
        Ok(low
            .as_slice::<T>()?
            .iter()
            .copied()
            .zip(high.as_slice::<T>()?.iter().copied())
            .collect())
    }

    /// `f` of each element and of its channel's entry in `settings`.
    fn map<T: Element + Copy, U: Element, S: Sync>(
        self,
        x: &Tensor,
        settings: &[S],
        f: impl Fn(T, &S) -> U + Sync,
    ) -> Result<Tensor> {
        if let [only] = settings {
            return crate::map::map_tensor(x, |x| f(x, only));
        }
        let mut out = Tensor::scratch(U::DTYPE, x.shape())?;
        for ((out, &x), channel) in
            out.as_mut_slice()?.iter_mut().zip(x.as_slice()?).zip(self.of_elements())
        {
            *out = f(x, &settings[channel]);
        }
        Ok(out)
    }
}

/// The scale of a symmetric quantisation: the largest that keeps both ends of `range` within
/// `levels`. Also tells whether the low end is the one that limits it.
fn symmetric_scale<T: num_traits::Float>(range: (T, T), levels: (T, T)) -> (T, bool) {
    let scale =
        |level: T, end: T| if level * end > T::zero() { level / end } else { T::max_value() };
    let (low, high) = (scale(levels.0, range.0), scale(levels.1, range.1));
    if low < high { (low, true) } else { (high, false) }
}
