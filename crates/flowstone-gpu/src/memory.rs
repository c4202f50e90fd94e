//! Tensors in device memory, and their way there and back.
//!
//! Shaders and copies work in 32-bit words, so a narrower element takes a whole one.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use flowstone_runtime::GpuMetrics;
use flowstone_runtime::tensor::{Charge, CopyAxis, DeviceMemory};
use parking_lot::Mutex;
use wgpu::BufferUsages;

use crate::hardware::Hardware;
use crate::pool::{Pool, size_class};
use crate::prelude::*;
use crate::stream::{At, Command};

const COPIED: BufferUsages = BufferUsages::COPY_SRC.union(BufferUsages::COPY_DST);

/// One session's share of a GPU.
#[derive(Clone)]
pub(crate) struct Gpu(Arc<Share>);

pub(crate) struct Share {
    pub(crate) hardware: Arc<Hardware>,
    pub(crate) pool: Mutex<Pool>,
    pub(crate) metrics: Mutex<GpuMetrics>,
}

impl Deref for Gpu {
    type Target = Share;

    fn deref(&self) -> &Share {
        &self.0
    }
}

/// A tensor's buffer.
pub(crate) struct Memory {
    pub(crate) gpu: Gpu,
    pub(crate) buffer: wgpu::Buffer,
    pub(crate) dtype: DType,
    /// Set if the buffer is in host memory, where only copies can reach it.
    swapped: Option<Charge>,
}

/// The words that one element takes.
pub(crate) fn words(dtype: DType) -> usize {
    dtype.size().div_ceil(4)
}

pub(crate) fn bytes_of(dtype: DType, count: usize) -> u64 {
    (count as u64).saturating_mul(4 * words(dtype) as u64)
}

impl Memory {
    pub(crate) fn at(&self, element: usize) -> At {
        (self.buffer.clone(), bytes_of(self.dtype, element))
    }

    pub(crate) fn clear(&self, start: usize, count: usize) -> Result<()> {
        self.gpu.record(Command::Clear { to: self.at(start), size: bytes_of(self.dtype, count) })
    }

    /// Sets elements from `start` on to those of `source`, wherever it is.
    pub(crate) fn fill_from(&self, start: usize, source: &Tensor) -> Result<()> {
        if let Some((memory, from)) = self.gpu.memory_of(source) {
            let size = bytes_of(self.dtype, source.len());
            if memory.swapped.is_some() {
                self.gpu.count(|metrics| metrics.swaps_in += 1);
            }
            return self.gpu.record(Command::Copy {
                to: self.at(start),
                from: memory.at(from),
                size,
            });
        }
        let bytes = source.bytes()?;
        if bytes.iter().all(|&byte| byte == 0) {
            return self.clear(start, source.len());
        }
        self.gpu.count(|metrics| {
            metrics.uploads += 1;
            metrics.bytes_uploaded += bytes.len() as u64;
        });
        let size = self.dtype.size();
        if size >= 4 {
            return self.gpu.write(self.at(start), bytes);
        }
        let mut wide = vec![0; 4 * source.len()];
        for (word, element) in wide.chunks_mut(4).zip(bytes.chunks(size)) {
            word[..size].copy_from_slice(element);
        }
        self.gpu.write(self.at(start), &wide)
    }
}

impl DeviceMemory for Memory {
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        let size = self.dtype.size();
        self.gpu.count(|metrics| {
            metrics.downloads += 1;
            metrics.bytes_downloaded += out.len() as u64;
        });
        self.gpu.read(self.at(start), bytes_of(self.dtype, out.len() / size), |bytes| {
            if size >= 4 {
                return out.copy_from_slice(bytes);
            }
            for (element, word) in out.chunks_mut(size).zip(bytes.chunks(4)) {
                element.copy_from_slice(&word[..size]);
            }
        })
    }

    fn allocate(&self, shape: Shape, zeroed: bool) -> Result<Tensor> {
        match (self.gpu.can_hold(self.dtype, shape.elements()?), zeroed) {
            (true, true) => self.gpu.zeros(self.dtype, shape),
            (true, false) => self.gpu.scratch(self.dtype, shape),
            (false, _) => Tensor::zeros(self.dtype, shape),
        }
    }

    fn copy(&self, to: usize, source: &Tensor, from: usize, axes: &[CopyAxis]) -> Result<()> {
        crate::copy::copy(self, to, source, from, axes)
    }

    fn add(&self, start: usize, value: &Tensor, factor: f32) -> Result<()> {
        const SOURCE: &str = "fn element(i: u32) { set_total(i, total(i) + p.factor * value(i)); }";
        let launch = self.gpu.launch(SOURCE).input("value", value)?.float("factor", factor);
        launch.memory("total", self, start).for_each(value.len())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.swapped.is_none() {
            self.gpu.pool.lock().release(self.buffer.size(), Some(self.buffer.clone()));
        }
    }
}

impl Gpu {
    pub(crate) fn new(hardware: Arc<Hardware>, limit: u64) -> Gpu {
        let pool = Mutex::new(Pool::new(limit));
        Gpu(Arc::new(Share { hardware, pool, metrics: Mutex::default() }))
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut GpuMetrics)) {
        change(&mut self.metrics.lock());
    }

    /// Empty tensors, and those that no shader could address, stay on the host.
    pub(crate) fn can_hold(&self, dtype: DType, len: usize) -> bool {
        dtype.is_pod() && (1..=self.hardware.largest_buffer).contains(&bytes_of(dtype, len))
    }

    /// The memory of a tensor that this session put on the device or swapped out, and the index
    /// of its first element there.
    pub(crate) fn memory_of<'a>(&self, tensor: &'a Tensor) -> Option<(&'a Memory, usize)> {
        let (memory, start) = tensor.device_memory()?;
        let memory = (memory as &dyn Any).downcast_ref::<Memory>()?;
        Arc::ptr_eq(&memory.gpu.0, &self.0).then_some((memory, start))
    }

    pub(crate) fn holds(&self, tensor: &Tensor) -> bool {
        self.memory_of(tensor).is_some_and(|(memory, _)| memory.swapped.is_none())
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<Memory> {
        require(self.can_hold(dtype, len))?;
        let size = size_class(bytes_of(dtype, len)).min(self.hardware.largest_buffer);
        let spare = self.pool.lock().reserve(size)?;
        let create = || self.hardware.buffer(size, BufferUsages::STORAGE | COPIED);
        let buffer = spare.map_or_else(create, Ok).or_else(|_| {
            self.pool.lock().clear();
            self.finish().and_then(|()| create())
        });
        let buffer = buffer.inspect_err(|_| self.pool.lock().release(size, None))?;
        Ok(Memory { gpu: self.clone(), buffer, dtype, swapped: None })
    }

    /// A tensor on the device whose elements are unspecified.
    pub(crate) fn scratch(&self, dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = shape.into();
        let memory = self.allocate(dtype, shape.elements()?)?;
        Tensor::on_device(dtype, shape, Box::new(memory))
    }

    pub(crate) fn zeros(&self, dtype: DType, shape: Shape) -> Result<Tensor> {
        let len = shape.elements()?;
        let memory = self.allocate(dtype, len)?;
        memory.clear(0, len)?;
        Tensor::on_device(dtype, shape, Box::new(memory))
    }

    /// The tensor on the device, copied there unless it is already.
    pub(crate) fn resident(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.holds(tensor) {
            return Ok(tensor.clone());
        }
        let memory = self.allocate(tensor.dtype(), tensor.len())?;
        memory.fill_from(0, tensor)?;
        Tensor::on_device(tensor.dtype(), tensor.shape().clone(), Box::new(memory))
    }

    /// Starts a copy of a device tensor to host memory, and doesn't wait for it.
    pub(crate) fn swap_out(&self, tensor: &Tensor) -> Result<Tensor> {
        let (dtype, size) = (tensor.dtype(), bytes_of(tensor.dtype(), tensor.len()));
        let swapped = Some(Budget::charge(size as usize)?);
        let buffer = self.hardware.buffer(size, BufferUsages::MAP_READ | COPIED)?;
        let memory = Memory { gpu: self.clone(), buffer, dtype, swapped };
        memory.fill_from(0, tensor)?;
        self.count(|metrics| metrics.swaps_out += 1);
        Tensor::on_device(dtype, tensor.shape().clone(), Box::new(memory))
    }
}
