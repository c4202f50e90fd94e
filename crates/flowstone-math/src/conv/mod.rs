//! Convolution of images stored with their channels last, and its gradients.
//!
//! A filter is laid out as `[taps, inputs / groups, outputs]`. A depthwise convolution is one with
//! a group for each input channel. Every function panics if a slice disagrees with the geometry.

mod chain;
mod depthwise;
mod direct;
mod gradient;
mod narrow;
pub mod scalar;
mod sliding;
#[cfg(test)]
mod tests;
mod winograd;

use std::sync::{Arc, Mutex, PoisonError};

use crate::epilogue::Epilogue;
use crate::gemm::{Matrix, PackedMatrix, Right};
use crate::window::{Axis, Window};
use crate::workspace::{Aligned, OutOfMemory};
pub use chain::{Stage, run_chain};
use winograd::Tiling;

/// The geometry of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution {
    /// Where the filter is applied.
    pub window: Window,
    /// Input channels.
    pub inputs: usize,
    /// Output channels.
    pub outputs: usize,
    /// At least one, and a divisor of both numbers of channels.
    pub groups: usize,
}

/// How a convolution is computed, which decides how its filter is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method(Algorithm);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Algorithm {
    /// One product for each group, whose left operand is the image's patches, read in place.
    Direct,
    /// Like `Direct`, for several pixels at once. Only for packed filters.
    Narrow,
    Winograd(Tiling),
    Depthwise,
    /// For windows so sparse that a padded copy of the input would dwarf the work.
    Scalar,
}

/// A filter in the form that its [`Method`] reads fastest.
pub struct PackedFilter(Packed);

enum Packed {
    Direct(Vec<PackedMatrix>),
    Narrow(PackedMatrix),
    Winograd(Tiling, Aligned),
    Depthwise(Aligned),
    Scalar(Aligned),
}

/// One filter, packed for each method that the shapes of its inputs have called for.
#[derive(Default)]
pub struct PackedFilters(Mutex<Vec<(Algorithm, usize, Arc<PackedFilter>)>>);

impl PackedFilters {
    /// The result of [`Convolution::pack`], whose arguments must be the same in every call.
    pub fn get(
        &self,
        conv: &Convolution,
        filter: &[f32],
        scales: Option<&[f32]>,
    ) -> Result<Arc<PackedFilter>, OutOfMemory> {
        let key = (conv.algorithm(true), conv.groups);
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., packed)) = known.iter().find(|entry| (entry.0, entry.1) == key) {
            return Ok(packed.clone());
        }
        let packed = Arc::new(conv.pack(filter, scales)?);
        known.push((key.0, key.1, packed.clone()));
        Ok(packed)
    }
}

impl Convolution {
    /// The number of values in the input.
    pub fn input_len(&self) -> usize {
        self.window.batch * self.window.input_pixels() * self.inputs
    }

    /// The number of values in the output.
    pub fn output_len(&self) -> usize {
        self.window.batch * self.window.output_pixels() * self.outputs
    }

    /// The number of values in the filter.
    pub fn filter_len(&self) -> usize {
        self.patch_len() * self.outputs
    }

    /// The number of inputs that one output depends on.
    fn patch_len(&self) -> usize {
        self.window.taps() * (self.inputs / self.groups)
    }

    fn with_batch(&self, batch: usize) -> Self {
        Self { window: self.window.with_batch(batch), ..*self }
    }

    /// Whether no product of an input and a weight reaches any output.
    fn is_vacuous(&self) -> bool {
        self.input_len() == 0 || self.output_len() == 0 || self.filter_len() == 0
    }

    /// Whether it is a plain matrix product, with a row for each pixel.
    fn is_pointwise(&self) -> bool {
        let identity =
            |axis: &Axis| (axis.size, axis.stride, axis.pad, axis.input) == (1, 1, 0, axis.output);
        self.groups == 1 && self.window.axes.iter().all(identity)
    }

    fn check(&self, input: usize, filter: usize, output: usize) {
        assert_eq!(
            [input, filter, output],
            [self.input_len(), self.filter_len(), self.output_len()]
        );
    }

    /// The part of `values`, a matrix with a column for each output channel, that is `group`'s.
    fn group_columns<'a>(&self, values: &'a [f32], group: usize) -> Matrix<'a> {
        let width = self.outputs / self.groups;
        Matrix::strided(
            &values[group * width..],
            [values.len() / self.outputs, width],
            [self.outputs, 1],
        )
    }

    fn algorithm(&self, packed: bool) -> Algorithm {
        if self.is_vacuous() {
            Algorithm::Scalar
        } else if self.groups > 1 && self.groups == self.inputs {
            Algorithm::Depthwise
        } else if let Some(tiling) = winograd::choose(self, packed) {
            Algorithm::Winograd(tiling)
        } else if packed && narrow::applies(self) {
            Algorithm::Narrow
        } else if direct::padding_is_modest(self) {
            Algorithm::Direct
        } else {
            Algorithm::Scalar
        }
    }

    /// The best method for this geometry when the filter is packed once and used many times.
    pub fn method(&self) -> Method {
        Method(self.algorithm(true))
    }

    /// Packs `filter`, multiplying each output channel by its value in `scales`.
    ///
    /// The result serves any convolution with the same filter shape, strides and
    /// [`method`](Self::method).
    pub fn pack(
        &self,
        filter: &[f32],
        scales: Option<&[f32]>,
    ) -> Result<PackedFilter, OutOfMemory> {
        assert_eq!(filter.len(), self.filter_len());
        let scaled = || {
            let mut copy = Aligned::zeroed(filter.len())?;
            copy.copy_from_slice(filter);
            copy.iter_mut()
                .zip(scales.unwrap_or_default().iter().cycle())
                .for_each(|(weight, scale)| *weight *= scale);
            Ok(copy)
        };
        let pack_group = |group| {
            let scales = scales.map(|scales| &scales[group * (self.outputs / self.groups)..]);
            PackedMatrix::new(self.group_columns(filter, group), scales)
        };
        Ok(PackedFilter(match self.algorithm(true) {
            Algorithm::Direct => {
                Packed::Direct((0..self.groups).map(pack_group).collect::<Result<_, _>>()?)
            }
            Algorithm::Winograd(tiling) => {
                let mut packed = Aligned::zeroed(tiling.filter_len(self))?;
                tiling.pack(self, filter, scales, &mut packed);
                Packed::Winograd(tiling, packed)
            }
            Algorithm::Narrow => Packed::Narrow(narrow::pack(self, filter, scales)?),
            Algorithm::Depthwise => Packed::Depthwise(scaled()?),
            Algorithm::Scalar => Packed::Scalar(scaled()?),
        }))
    }

    /// Sets `out` to `epilogue(input * filter)`, with a filter from [`pack`](Self::pack).
    pub fn run_packed(
        &self,
        input: &[f32],
        filter: &PackedFilter,
        epilogue: &Epilogue<'_>,
        out: &mut [f32],
    ) -> Result<(), OutOfMemory> {
        self.check(input.len(), self.filter_len(), out.len());
        match &filter.0 {
            Packed::Direct(groups) => {
                direct::convolve(self, input, &|group| Right::Packed(&groups[group]), epilogue, out)
            }
            Packed::Winograd(tiling, filter) => tiling.convolve(self, input, filter, epilogue, out),
            Packed::Narrow(filter) => narrow::convolve(self, input, filter, epilogue, out),
            Packed::Depthwise(filter) => depthwise::convolve(self, input, filter, epilogue, out),
            Packed::Scalar(filter) => {
                self.run_scalar(input, filter, epilogue, out);
                Ok(())
            }
        }
    }

    /// Sets `out` to `epilogue(input * filter)`.
    pub fn run(
        &self,
        input: &[f32],
        filter: &[f32],
        epilogue: &Epilogue<'_>,
        out: &mut [f32],
    ) -> Result<(), OutOfMemory> {
        self.check(input.len(), filter.len(), out.len());
        match self.algorithm(false) {
            Algorithm::Direct | Algorithm::Narrow => direct::convolve(
                self,
                input,
                &|group| Right::Plain(self.group_columns(filter, group)),
                epilogue,
                out,
            ),
            Algorithm::Winograd(tiling) => {
                let mut packed = crate::workspace::Scratch::new(tiling.filter_len(self))?;
                tiling.pack(self, filter, None, &mut packed);
                tiling.convolve(self, input, &packed, epilogue, out)
            }
            Algorithm::Depthwise => depthwise::convolve(self, input, filter, epilogue, out),
            Algorithm::Scalar => {
                self.run_scalar(input, filter, epilogue, out);
                Ok(())
            }
        }
    }

    fn run_scalar(&self, input: &[f32], filter: &[f32], epilogue: &Epilogue<'_>, out: &mut [f32]) {
        for (pixel, out) in out.chunks_exact_mut(self.outputs.max(1)).enumerate() {
            epilogue.begin_row(pixel * self.outputs, out);
        }
        scalar::add_convolution(self, input, filter, out);
        epilogue.activation.apply(out);
    }
}
