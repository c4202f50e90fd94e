//! Shaders that compute each element of their results from strided reads of their inputs.

use std::fmt::Write;

use flowstone_math::broadcast::{Strides, broadcast_dims, broadcast_strides, dense_strides};

use crate::copy::host_word;
use crate::launch::coordinates;
use crate::prelude::*;

pub(crate) const FUNCTIONS: &str = include_str!("shaders/functions.wgsl");

/// One way through an input.
pub(crate) struct Read {
    pub(crate) input: usize,
    pub(crate) origin: usize,
    pub(crate) strides: Strides,
}

/// One shader's work. Values are words: the bits of a float, or a mask for a bool.
#[derive(Default)]
pub(crate) struct Pass {
    pub(crate) dims: Shape,
    /// The statements know these as `r0`, `r1` and so on.
    pub(crate) reads: Vec<Read>,
    /// And these as `p.k0`, `p.k1` and so on.
    pub(crate) constants: Vec<u32>,
    pub(crate) statements: String,
    pub(crate) results: Vec<(String, DType)>,
}

impl Pass {
    /// Whether a device has the bindings and parameters for it, and can hold its results.
    pub(crate) fn fits(&self, gpu: &Gpu, inputs: &[&Tensor]) -> bool {
        let is_read = |input: &usize| self.reads.iter().any(|read| read.input == *input);
        let used = (0..inputs.len()).filter(is_read).map(|input| inputs[input]);
        let tensors = used.clone().count() + self.results.len();
        let parameters = (self.reads.len() + 1) * (self.axes().len() + 1) + self.constants.len();
        tensors <= gpu.hardware.most_bindings
            && 4 * (parameters + tensors + 1) <= crate::stream::PARAMETER_BYTES
            && self.dims.elements().is_ok_and(|len| gpu.can_hold(DType::F32, len))
            && used.into_iter().all(|input| gpu.can_hold(input.dtype(), input.len()))
    }

    /// Whether a result may take the place of an input: each thread reads only what it writes.
    pub(crate) fn may_overwrite(&self, input: usize, tensor: &Tensor) -> bool {
        let dense = broadcast_strides(&self.dims, self.dims.len());
        let mut reads = self.reads.iter().filter(|read| read.input == input).peekable();
        self.dims.elements().ok() == Some(tensor.len())
            && reads.peek().is_some()
            && reads.all(|read| read.origin == 0 && read.strides == dense)
    }

    /// The size of each axis and its stride in each read, with axes merged where all reads allow.
    fn axes(&self) -> Vec<(usize, Vec<isize>)> {
        let mut axes: Vec<(usize, Vec<isize>)> = Vec::new();
        for (axis, &size) in self.dims.iter().enumerate().filter(|(_, size)| **size != 1) {
            let strides: Vec<_> = self.reads.iter().map(|read| read.strides[axis]).collect();
            let follows =
                |outer: &[isize]| outer.iter().zip(&strides).all(|(&o, s)| o == s * size as isize);
            match axes.last_mut() {
                Some(last) if follows(&last.1) => *last = (last.0 * size, strides),
                _ => axes.push((size, strides)),
            }
        }
        axes
    }

    /// For each result, the input whose buffer it takes. Those inputs are then no longer unique.
    fn homes(&self, gpu: &Gpu, inputs: &mut [Tensor]) -> Result<Vec<(Tensor, Option<usize>)>> {
        let mut homes = Vec::new();
        for &(_, dtype) in &self.results {
            let is_free = |&index: &usize| {
                let input = &inputs[index];
                (input.dtype() == dtype && input.is_unique() && gpu.holds(input))
                    && self.may_overwrite(index, input)
            };
            homes.push(match (0..inputs.len()).find(is_free) {
                Some(index) => {
                    inputs[index].device_memory_mut()?;
                    (inputs[index].clone().reshape(&self.dims)?, Some(index))
                }
                None => (gpu.scratch(dtype, &self.dims)?, None),
            });
        }
        Ok(homes)
    }

    /// Runs it, writing over those `inputs` that are unique.
    pub(crate) fn run(&self, gpu: &Gpu, inputs: &mut [Tensor]) -> Result<Vec<Tensor>> {
        let (homes, axes) = (self.homes(gpu, inputs)?, self.axes());
        let dense = dense_strides(&Vec::from_iter(axes.iter().map(|axis| axis.0)));
        let (mut body, mut numbers) = (coordinates(axes.len()), Vec::new());
        let mut bound = Vec::new();
        for (index, read) in self.reads.iter().enumerate() {
            let input = &inputs[read.input];
            let mut value = format!("p.r{index}");
            if let Some(bits) = host_word(input)? {
                numbers.push((format!("r{index}"), bits as usize));
            } else {
                numbers.push((format!("r{index}"), read.origin));
                let strides = axes.iter().map(|axis| axis.1[index]);
                if strides.clone().eq(dense.iter().copied()) {
                    value += " + i";
                } else {
                    for (axis, stride) in strides.enumerate().filter(|(_, stride)| *stride != 0) {
                        let _ = write!(value, " + c{axis} * p.r{index}_{axis}");
                        numbers.push((format!("r{index}_{axis}"), stride as usize));
                    }
                }
                value = match homes.iter().position(|home| home.1 == Some(read.input)) {
                    Some(result) => format!("y{result}_bits({value})"),
                    None => {
                        bound.extend(Some(read.input).filter(|input| !bound.contains(input)));
                        format!("x{}_bits({value})", read.input)
                    }
                };
            }
            let _ = match input.dtype() {
                DType::Bool => writeln!(body, "let r{index} = mask({value} != 0u);"),
                _ => writeln!(body, "let r{index} = {value};"),
            };
        }
        body += &self.statements;
        for (index, (value, dtype)) in self.results.iter().enumerate() {
            let narrowing = if *dtype == DType::Bool { " & 1u" } else { "" };
            let _ = writeln!(body, "set_y{index}_bits(i, ({value}){narrowing});");
        }
        let mut launch = gpu.launch(format!("{FUNCTIONS}\nfn element(i: u32) {{\n{body}}}"));
        let sizes = axes.iter().enumerate().map(|(at, axis)| (format!("size{at}"), axis.0));
        let constants = self.constants.iter().enumerate();
        let constants = constants.map(|(at, &bits)| (format!("k{at}"), bits as usize));
        for (name, value) in numbers.into_iter().chain(sizes).chain(constants) {
            launch = launch.number(&name, value);
        }
        for input in bound {
            launch = launch.input(&format!("x{input}"), &inputs[input])?;
        }
        for (index, (result, _)) in homes.iter().enumerate() {
            launch = launch.output(&format!("y{index}"), result);
        }
        launch.for_each(self.dims.elements()?)?;
        Ok(homes.into_iter().map(|home| home.0).collect())
    }
}

impl Gpu {
    /// Runs WGSL `statements` over float `inputs`, which broadcast and have these `names`, and
    /// gives the `results`. Inputs that are unique may be overwritten.
    pub(crate) fn map_many(
        &self,
        (names, inputs): (&[&str], &mut [Tensor]),
        statements: &str,
        results: &[&str],
    ) -> Result<Vec<Tensor>> {
        let mut pass = Pass::default();
        for input in inputs.iter() {
            require(input.dtype() == DType::F32)?;
            pass.dims = broadcast_dims(&pass.dims, input.shape()).ok_or_else(declined)?[..].into();
        }
        for (input, name) in names.iter().enumerate() {
            let strides = broadcast_strides(inputs[input].shape(), pass.dims.len());
            pass.reads.push(Read { input, origin: 0, strides });
            let _ = writeln!(pass.statements, "var {name} = bitcast<f32>(r{input});");
        }
        pass.statements += statements;
        let bits = |result: &&str| (format!("bitcast<u32>({result})"), DType::F32);
        pass.results = results.iter().map(bits).collect();
        require(pass.fits(self, &Vec::from_iter(&*inputs)))?;
        pass.run(self, inputs)
    }

    /// One `formula` of named float tensors, which broadcast.
    pub(crate) fn map(&self, formula: &str, inputs: &[(&str, &Tensor)]) -> Result<Tensor> {
        let (names, mut inputs): (Vec<_>, Vec<_>) =
            inputs.iter().map(|&(name, input)| (name, input.clone())).unzip();
        Ok(self.map_many((&names, &mut inputs), "", &[formula])?.swap_remove(0))
    }
}
