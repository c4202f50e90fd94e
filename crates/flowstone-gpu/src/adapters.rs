//! The machine's GPUs.

use std::sync::OnceLock;

use flowstone_runtime::GpuInfo;
use wgpu::DeviceType;

use crate::prelude::*;

/// The GPUs that have a driver, with the one that sessions use first.
pub fn devices() -> Vec<GpuInfo> {
    adapters().map_or(Vec::new(), |adapters| adapters.iter().map(describe).collect())
}

pub(crate) fn adapters() -> Result<&'static [wgpu::Adapter]> {
    static FOUND: OnceLock<(u32, Vec<wgpu::Adapter>)> = OnceLock::new();
    let (process, adapters) = FOUND.get_or_init(|| {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
        adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        (std::process::id(), adapters)
    });
    // A driver's threads don't survive a fork, so waiting for them would never end.
    if *process != std::process::id() {
        bail!(FailedPrecondition, "a forked process cannot use a GPU that its parent has opened");
    }
    Ok(adapters)
}

pub(crate) fn describe(adapter: &wgpu::Adapter) -> GpuInfo {
    let (found, mut info) = (adapter.get_info(), GpuInfo::default());
    info.name = found.name;
    info.driver = format!("{:?}, {} {}", found.backend, found.driver, found.driver_info);
    info.is_software = found.device_type == DeviceType::Cpu;
    info.memory = heap_size(adapter).unwrap_or(adapter.limits().max_buffer_size);
    info.largest_tensor = largest_buffer(&adapter.limits());
    info
}

/// Shaders index words with 32-bit signed numbers, which also bounds a buffer.
pub(crate) fn largest_buffer(limits: &wgpu::Limits) -> u64 {
    limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 32) & !255
}

#[cfg(not(target_vendor = "apple"))]
fn heap_size(adapter: &wgpu::Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are only queried, while the adapter keeps them alive.
    let properties = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = adapter.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = properties.memory_heaps_as_slice().iter();
    heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0).map(|heap| heap.size).max()
}

/// Metal shares the machine's memory, and its largest buffer is about what a process may use.
#[cfg(target_vendor = "apple")]
fn heap_size(_: &wgpu::Adapter) -> Option<u64> {
    None
}
