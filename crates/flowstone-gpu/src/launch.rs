//! One call of a shader. Its declarations are written from the names of its arguments.
//!
//! A number `n` is `p.n`. A tensor `x` gives `x(i)` and `x_bits(i)`; a written one also gives
//! `set_x(i, value)` and `set_x_bits(i, bits)`.

use std::fmt::Write;

use crate::memory::{Memory, words};
use crate::prelude::*;
use crate::stream::{Command, PARAMETER_BYTES};

/// The threads of a group.
pub(crate) const LANES: usize = 256;
/// The most groups along one side of a grid that every device takes.
const GRID_SIDE: usize = 65_535;

pub(crate) struct Launch {
    gpu: Gpu,
    source: String,
    fields: String,
    parameters: Vec<u32>,
    /// Each buffer, and whether it is written.
    buffers: Vec<(wgpu::Buffer, bool)>,
    /// Uploaded inputs, which must stay out of the pool until the call is recorded.
    held: Vec<Tensor>,
}

impl Gpu {
    pub(crate) fn launch(&self, source: impl Into<String>) -> Launch {
        let (fields, parameters, buffers, held) = Default::default();
        Launch { gpu: self.clone(), source: source.into(), fields, parameters, buffers, held }
    }
}

impl Launch {
    fn parameter(mut self, name: &str, kind: &str, bits: u32) -> Launch {
        let _ = write!(self.fields, "{name}: {kind}, ");
        self.parameters.push(bits);
        self
    }

    /// A `u32`. A negative stride wraps, and so does the arithmetic on it.
    pub(crate) fn number(self, name: &str, value: usize) -> Launch {
        self.parameter(name, "u32", value as u32)
    }

    pub(crate) fn numbers(self, numbers: &[(&str, usize)]) -> Launch {
        numbers.iter().fold(self, |launch, &(name, value)| launch.number(name, value))
    }

    pub(crate) fn float(self, name: &str, value: f32) -> Launch {
        self.parameter(name, "f32", value.to_bits())
    }

    /// A tensor to read, which is uploaded if it is on the host.
    pub(crate) fn input(mut self, name: &str, tensor: &Tensor) -> Result<Launch> {
        let (gpu, tensor) = (self.gpu.clone(), self.gpu.resident(tensor)?);
        self.held.push(tensor.clone());
        let (memory, start) = gpu.memory_of(&tensor).expect("a resident tensor has memory");
        Ok(self.bind(name, memory, start, false))
    }

    /// A tensor to write, whose memory no input shares.
    pub(crate) fn output(self, name: &str, tensor: &Tensor) -> Launch {
        let (memory, start) = self.gpu.memory_of(tensor).expect("outputs are on the device");
        self.memory(name, memory, start)
    }

    pub(crate) fn memory(self, name: &str, memory: &Memory, start: usize) -> Launch {
        self.bind(name, memory, start, true)
    }

    fn bind(mut self, name: &str, memory: &Memory, start: usize, is_written: bool) -> Launch {
        self.buffers.push((memory.buffer.clone(), is_written));
        let (binding, word) = (self.buffers.len(), format!("{name}_words[p.{name}_start + i]"));
        let access = if is_written { "read_write" } else { "read" };
        let _ = write!(
            self.source,
            "\n@group(0) @binding({binding}) var<storage, {access}> {name}_words: array<u32>;
            fn {name}_bits(i: u32) -> u32 {{ return {word}; }}
            fn {name}(i: u32) -> f32 {{ return bitcast<f32>({word}); }}"
        );
        if is_written {
            let _ = write!(
                self.source,
                "\nfn set_{name}_bits(i: u32, bits: u32) {{ {word} = bits; }}
                fn set_{name}(i: u32, number: f32) {{ {word} = bitcast<u32>(number); }}"
            );
        }
        self.number(&format!("{name}_start"), start * words(memory.dtype))
    }

    /// Calls the shader's `element(i)` for each `i` below `count`.
    pub(crate) fn for_each(self, count: usize) -> Result<()> {
        let call = "let i = group * LANES + lane; if i < p.count { element(i); }";
        self.number("count", count).run(count.div_ceil(LANES), call)
    }

    /// Calls the shader's `work(group, lane)` in `groups` groups of [`LANES`] threads.
    pub(crate) fn for_each_group(self, groups: usize) -> Result<()> {
        self.number("groups", groups).run(groups, "if group < p.groups { work(group, lane); }")
    }

    fn run(self, groups: usize, call: &str) -> Result<()> {
        let Launch { gpu, mut source, fields, parameters, buffers, held: _held } = self;
        require(buffers.len() <= gpu.hardware.most_bindings)?;
        require(4 * parameters.len() <= PARAMETER_BYTES && groups <= i32::MAX as usize)?;
        let _ = write!(
            source,
            "\nconst LANES = {LANES}u;
            struct Parameters {{ {fields} }}
            @group(0) @binding(0) var<uniform> p: Parameters;
            @compute @workgroup_size(LANES) fn main(
                @builtin(workgroup_id) place: vec3<u32>,
                @builtin(num_workgroups) grid: vec3<u32>,
                @builtin(local_invocation_index) lane: u32,
            ) {{ let group = place.y * grid.x + place.x; {call} }}"
        );
        let pipeline = gpu.hardware.pipeline(source, buffers.iter().map(|buffer| buffer.1))?;
        let rows = groups.div_ceil(GRID_SIDE).max(1);
        let grid = [groups.div_ceil(rows) as u32, rows as u32];
        let buffers = buffers.into_iter().map(|buffer| buffer.0).collect();
        gpu.count(|metrics| metrics.kernels += 1);
        gpu.record(Command::Shade { pipeline, parameters, buffers, grid })
    }
}

/// Statements that take `i` apart into `c0`, `c1` and so on, along axes of sizes `p.size0`...
pub(crate) fn coordinates(rank: usize) -> String {
    let mut text = String::from("var rest = i;");
    for axis in (1..rank).rev() {
        let _ = write!(text, " let c{axis} = rest % p.size{axis}; rest /= p.size{axis};");
    }
    text + " let c0 = rest;\n"
}
