//! Tensors whose elements are in an accelerator's memory.
//!
//! Any tensor can be read on the host: the first read downloads its buffer, and keeps the copy.
//! Writing on the host moves the tensor there.

use std::any::Any;

use crate::buffer::Buffer;
use crate::{DType, Result, Shape, Tensor, ensure};

/// An axis of a strided copy: its size, and its strides in the target and the source.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct CopyAxis {
    pub len: usize,
    pub to: isize,
    pub from: isize,
}

/// Plain elements on a device. Positions count elements, and callers keep them in range.
pub trait DeviceMemory: Any + Send + Sync {
    /// Fills `out` with the bytes of the elements from `start` on.
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()>;

    /// A tensor of the same type: on this device if it can be, and otherwise on the host.
    fn allocate(&self, shape: Shape, zeroed: bool) -> Result<Tensor>;

    /// Sets the region at `to` to the region of `source` at `from`, wherever that is.
    fn copy(&self, to: usize, source: &Tensor, from: usize, axes: &[CopyAxis]) -> Result<()>;

    /// Adds `factor` times a float32 tensor to the elements from `start` on.
    fn add(&self, start: usize, value: &Tensor, factor: f32) -> Result<()>;
}

impl Tensor {
    /// A tensor over `memory`, which holds exactly its elements.
    #[doc(hidden)]
    pub fn on_device(dtype: DType, shape: Shape, memory: Box<dyn DeviceMemory>) -> Result<Tensor> {
        let len = shape.elements()?;
        ensure!(dtype.is_pod() && len > 0, "a {dtype}{shape} tensor cannot be on a device");
        let buffer = Some(Buffer::on_device(memory, len * dtype.size(), dtype == DType::Bool)?);
        Ok(Tensor { inline: [0; 2], buffer, len, shape, dtype })
    }

    /// Whether its elements are in a GPU's memory. Results of runs never are.
    #[doc(hidden)]
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.buffer.as_ref().is_some_and(Buffer::is_on_device)
    }

    /// Its device memory, and the position there of its first element.
    #[doc(hidden)]
    #[inline]
    pub fn device_memory(&self) -> Option<(&dyn DeviceMemory, usize)> {
        Some((self.buffer.as_ref()?.device_memory()?, self.inline[0] as usize / self.dtype.size()))
    }

    /// Like [`Tensor::device_memory`], for writing. A shared tensor is copied first.
    #[doc(hidden)]
    pub fn device_memory_mut(&mut self) -> Result<Option<(&dyn DeviceMemory, usize)>> {
        if self.is_on_device() && !self.is_unique() {
            *self = self.deep_copy()?;
        }
        self.buffer.iter_mut().for_each(Buffer::forget_host_copy);
        Ok(self.device_memory())
    }

    /// Copies a region of `source` to a region of this tensor, if this is on a device, and says so.
    #[doc(hidden)]
    pub fn copy_on_device(
        &mut self,
        to: usize,
        source: &Tensor,
        from: usize,
        axes: &[CopyAxis],
    ) -> Result<bool> {
        ensure!(self.dtype == source.dtype, "cannot copy {} to {}", source.dtype, self.dtype);
        let Some((memory, start)) = self.device_memory_mut()? else { return Ok(false) };
        if axes.iter().all(|axis| axis.len > 0) {
            memory.copy(start + to, source, from, axes)?;
        }
        Ok(true)
    }

    /// Like [`Tensor::scratch`] for this tensor's type, in the memory that this tensor is in.
    #[doc(hidden)]
    #[inline]
    pub fn scratch_beside(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        match self.device_memory() {
            Some((memory, _)) => memory.allocate(shape.into(), false),
            None => Tensor::scratch(self.dtype, shape),
        }
    }

    /// Like [`Tensor::zeros`] for this tensor's type, in the memory that this tensor is in.
    #[doc(hidden)]
    pub fn zeros_beside(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        match self.device_memory() {
            Some((memory, _)) => memory.allocate(shape.into(), true),
            None => Tensor::zeros(self.dtype, shape),
        }
    }

    /// The same tensor in host memory. Of a view, only its own elements are downloaded.
    #[doc(hidden)]
    #[inline]
    pub fn into_host(self) -> Result<Tensor> {
        if self.is_on_device() { self.downloaded() } else { Ok(self) }
    }

    #[cold]
    pub(crate) fn downloaded(&self) -> Result<Tensor> {
        let is_new = self.buffer.as_ref().is_some_and(|buffer| !buffer.has_host_copy());
        let Some((memory, start)) = self.device_memory().filter(|_| is_new) else {
            return Tensor::from_bytes(self.dtype, &self.shape, self.bytes()?);
        };
        if self.dtype == DType::Bool {
            let mut bytes = vec![0; self.len];
            memory.read(start, &mut bytes)?;
            return Tensor::from_bytes(self.dtype, &self.shape, &bytes);
        }
        let mut copy = Tensor::scratch(self.dtype, &self.shape)?;
        memory.read(start, copy.bytes_mut()?)?;
        Ok(copy)
    }
}
