//! The order of a GPU's work: commands are gathered, and submitted in batches.

use std::collections::VecDeque;
use std::sync::mpsc;

use wgpu::{Buffer, BufferUsages};

use crate::hardware::{Hardware, Pipeline};
use crate::prelude::*;

/// The room for one shader's parameters, in bytes: a multiple of every binding alignment.
pub(crate) const PARAMETER_BYTES: usize = 1024;
/// A batch is large enough to repay a submission, and small enough to start the device early.
const BATCH: usize = 64;
/// Uploads are staged in host memory until their batch has run.
const MOST_STAGED_BYTES: usize = 64 << 20;
/// The host stays this close to the device, so that timeouts hold and freed memory returns.
const MOST_IN_FLIGHT: usize = 4;

/// A place in a buffer, in bytes.
pub(crate) type At = (Buffer, u64);

pub(crate) enum Command {
    Shade { pipeline: Pipeline, parameters: Vec<u32>, buffers: Vec<Buffer>, grid: [u32; 2] },
    Copy { to: At, from: At, size: u64 },
    Clear { to: At, size: u64 },
}

pub(crate) struct Stream {
    commands: Vec<Command>,
    staged_bytes: usize,
    parameters: Buffer,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    submissions: u64,
}

impl Stream {
    pub(crate) fn new(device: &wgpu::Device) -> Stream {
        let parameters = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: (BATCH * PARAMETER_BYTES) as u64,
            usage: BufferUsages::UNIFORM | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        let (commands, in_flight) = Default::default();
        Stream { commands, staged_bytes: 0, parameters, in_flight, submissions: 0 }
    }

    fn submit(&mut self, hardware: &Hardware) -> Result<()> {
        hardware.check()?;
        if self.commands.is_empty() && self.staged_bytes == 0 {
            return Ok(());
        }
        let mut encoder = hardware.device.create_command_encoder(&Default::default());
        let mut words = vec![0u32; self.commands.len() * PARAMETER_BYTES / 4];
        let mut pass = None;
        for (index, command) in self.commands.iter().enumerate() {
            if !matches!(command, Command::Shade { .. }) {
                pass = None;
            }
            match command {
                Command::Copy { to, from, size } => {
                    encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *size)
                }
                Command::Clear { to, size } => encoder.clear_buffer(&to.0, to.1, Some(*size)),
                Command::Shade { pipeline, parameters, buffers, grid } => {
                    let offset = index * PARAMETER_BYTES;
                    words[offset / 4..][..parameters.len()].copy_from_slice(parameters);
                    let pass = pass.get_or_insert_with(|| {
                        encoder.begin_compute_pass(&Default::default()).forget_lifetime()
                    });
                    pass.set_pipeline(&pipeline.program);
                    pass.set_bind_group(0, &self.bind(hardware, pipeline, offset, buffers), &[]);
                    pass.dispatch_workgroups(grid[0], grid[1], 1);
                }
            }
        }
        drop(pass);
        hardware.queue.write_buffer(&self.parameters, 0, bytemuck::cast_slice(&words));
        self.in_flight.extend(hardware.queue.submit([encoder.finish()]));
        self.commands.clear();
        (self.staged_bytes, self.submissions) = (0, self.submissions + 1);
        if self.in_flight.len() > MOST_IN_FLIGHT {
            hardware.wait(self.in_flight.pop_front())?;
        }
        hardware.check()
    }

    fn bind(
        &self,
        hardware: &Hardware,
        pipeline: &Pipeline,
        offset: usize,
        buffers: &[Buffer],
    ) -> wgpu::BindGroup {
        let parameters = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.parameters,
            offset: offset as u64,
            size: wgpu::BufferSize::new(PARAMETER_BYTES as u64),
        });
        let resources =
            [parameters].into_iter().chain(buffers.iter().map(Buffer::as_entire_binding));
        let entry = |(resource, binding)| wgpu::BindGroupEntry { binding, resource };
        let entries: Vec<_> = resources.zip(0..).map(entry).collect();
        let layout = &pipeline.layout;
        let group = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
        hardware.device.create_bind_group(&group)
    }
}

impl Gpu {
    /// Works on the stream, and counts the submissions that this makes.
    fn streaming<T>(&self, work: impl FnOnce(&mut Stream, &Hardware) -> Result<T>) -> Result<T> {
        self.hardware.check()?;
        let mut stream = self.hardware.stream.lock();
        let before = stream.submissions;
        let result = work(&mut stream, &self.hardware);
        self.count(|metrics| metrics.submissions += stream.submissions - before);
        result
    }

    pub(crate) fn record(&self, command: Command) -> Result<()> {
        self.streaming(|stream, hardware| {
            stream.commands.push(command);
            if stream.commands.len() == BATCH { stream.submit(hardware) } else { Ok(()) }
        })
    }

    pub(crate) fn write(&self, to: At, bytes: &[u8]) -> Result<()> {
        self.streaming(|stream, hardware| {
            // A write runs ahead of its batch, whose commands may still use the buffer.
            if !stream.commands.is_empty() || stream.staged_bytes > MOST_STAGED_BYTES {
                stream.submit(hardware)?;
            }
            stream.staged_bytes += bytes.len();
            hardware.attempt(|| hardware.queue.write_buffer(&to.0, to.1, bytes))
        })
    }

    pub(crate) fn read(&self, from: At, size: u64, receive: impl FnOnce(&[u8])) -> Result<()> {
        let staging =
            self.hardware.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        self.record(Command::Copy { to: (staging.clone(), 0), from, size })?;
        self.streaming(Stream::submit)?;
        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |outcome| _ = sender.send(outcome));
        self.hardware.wait(None)?;
        // Another thread's wait may be the one that delivers the answer.
        let view = mapped.recv().ok().and_then(|_| staging.get_mapped_range(..).ok());
        receive(&view.ok_or_else(|| error!(Unavailable, "cannot read the GPU's memory"))?);
        Ok(())
    }

    /// Returns when all the work recorded so far is done.
    pub(crate) fn finish(&self) -> Result<()> {
        let last = self.streaming(|stream, hardware| {
            stream.submit(hardware).map(|()| stream.in_flight.back().cloned())
        })?;
        let Some(last) = last else { return Ok(()) };
        self.hardware.wait(Some(last))
    }
}
