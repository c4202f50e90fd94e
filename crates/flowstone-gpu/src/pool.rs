//! A session's device memory: its limit, and the buffers that wait to be used again.

use rustc_hash::FxHashMap;

use crate::prelude::*;

pub(crate) struct Pool {
    pub(crate) limit: u64,
    pub(crate) in_use: u64,
    pub(crate) peak: u64,
    spare: FxHashMap<u64, Vec<wgpu::Buffer>>,
    spare_bytes: u64,
}

/// Sizes come in eight steps for each doubling, so that similar tensors share buffers.
pub(crate) fn size_class(bytes: u64) -> u64 {
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(256))
}

impl Pool {
    pub(crate) fn new(limit: u64) -> Pool {
        Pool { limit, in_use: 0, peak: 0, spare: FxHashMap::default(), spare_bytes: 0 }
    }

    /// Counts `size` bytes as in use, and gives a spare buffer of that size if there is one.
    /// Otherwise it makes room for a new one.
    pub(crate) fn reserve(&mut self, size: u64) -> Result<Option<wgpu::Buffer>> {
        let Pool { limit, in_use, .. } = *self;
        if in_use + size > limit {
            bail!(
                ResourceExhausted,
                "allocating {size} bytes on the GPU beside the {in_use} in use would pass its \
                 memory limit of {limit} bytes"
            );
        }
        self.in_use += size;
        self.peak = self.peak.max(self.in_use);
        let buffer = self.spare.get_mut(&size).and_then(Vec::pop);
        if buffer.is_some() {
            self.spare_bytes -= size;
        } else if self.in_use + self.spare_bytes > limit.min(4 * self.peak) {
            self.clear();
        }
        Ok(buffer)
    }

    /// Ends a reservation, and keeps its buffer if it got one.
    pub(crate) fn release(&mut self, size: u64, buffer: Option<wgpu::Buffer>) {
        self.in_use -= size;
        if let Some(buffer) = buffer {
            self.spare.entry(size).or_default().push(buffer);
            self.spare_bytes += size;
        }
    }

    pub(crate) fn clear(&mut self) {
        self.spare.clear();
        self.spare_bytes = 0;
    }
}

#[test]
fn a_size_class_wastes_at_most_an_eighth() {
    assert_eq!([1, 256, 257, 4096, 4097].map(size_class), [256, 256, 512, 4096, 4608]);
    assert!((2048..100_000).all(|size| (size..=size + size / 8).contains(&size_class(size))));
}
