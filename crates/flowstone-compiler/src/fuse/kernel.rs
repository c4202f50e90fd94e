//! The kernel of a region: plans for the shapes that it has seen, and a way to do without them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use flowstone_math::elementwise::{Binary, Operand};
use flowstone_math::fused::{Expression, Plan};
use flowstone_runtime::prelude::*;
use flowstone_runtime::{Accelerator, OptLevel};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::region::{Region, Task};

/// How many sets of shapes a region keeps plans for.
const MAX_PLANS: usize = 16;
/// With the cache full, only inputs this long repay a plan that is used once.
const WORTH_A_PLAN: usize = 1 << 16;
/// The work after which a plan is worth translating to machine code, in the pool's units: 1 ms.
const WORTH_COMPILING: usize = 4_000_000;
/// The work of a run besides its arithmetic.
const RUN_COST: usize = 1000;

pub(super) struct Fused {
    region: Region,
    level: OptLevel,
    expression: Expression,
    /// The expression's inputs after the region's own.
    arrays: Vec<Tensor>,
    has_bools: bool,
    cache: [OnceLock<Box<Specialisation>>; MAX_PLANS],
    fallback: OnceLock<Fallback>,
}

struct Specialisation {
    shapes: Vec<Shape>,
    plan: Option<Plan>,
    /// How many more runs are interpreted, plus one; zero once that no longer matters.
    countdown: AtomicUsize,
}

impl Fused {
    pub(super) fn new(region: Region, level: OptLevel) -> Fused {
        let (expression, arrays) = region.expression();
        let border = region.inputs.iter().chain(&region.outputs).map(|value| value.dtype);
        let has_bools =
            border.chain(arrays.iter().map(Tensor::dtype)).any(|dtype| dtype == DType::Bool);
        let (cache, fallback) = Default::default();
        Fused { region, level, expression, arrays, has_bools, cache, fallback }
    }

    fn specialise(&self, ctx: &Context<'_>) -> Specialisation {
        let dims: Vec<&[usize]> =
            ctx.inputs().chain(&self.arrays).map(|input| &input.shape()[..]).collect();
        let plan = Plan::new(&self.expression, &dims);
        let countdown = match (&plan, self.level) {
            (Some(plan), OptLevel::Jit) => {
                WORTH_COMPILING / plan.cost().saturating_add(RUN_COST) + 1
            }
            (_, level) => usize::from(level == OptLevel::JitAlways),
        };
        let shapes = ctx.inputs().map(|input| input.shape().clone()).collect();
        Specialisation { shapes, plan, countdown: countdown.into() }
    }

    fn run(&self, specialisation: &Specialisation, ctx: &mut Context<'_>) -> Result<()> {
        let Specialisation { plan: Some(plan), countdown, .. } = specialisation else {
            return self.run_unfused(ctx);
        };
        if countdown.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            plan.compile();
        }
        let mut outputs = SmallVec::<[Tensor; 4]>::new();
        let mut overwritten = SmallVec::<[usize; 4]>::new();
        for output in plan.outputs() {
            let is_eligible =
                |&input: &usize| input < ctx.num_inputs() && ctx.input(input).dtype() == DType::F32;
            let candidate = output.may_overwrite.filter(is_eligible);
            outputs.push(match candidate.and_then(|input| ctx.forward_input(input)) {
                Some(buffer) => {
                    overwritten.extend(candidate);
                    buffer
                }
                None => Tensor::scratch(DType::F32, &output.dims[..])?,
            });
        }
        {
            let inputs = || ctx.inputs().chain(&self.arrays);
            let mut masks = Vec::new();
            if self.has_bools {
                masks = inputs()
                    .filter(|input| input.dtype() == DType::Bool)
                    .map(to_mask)
                    .collect::<Result<_>>()?;
            }
            let (mut masks, mut operands) = (masks.iter(), SmallVec::<[Operand<'_>; 8]>::new());
            for input in inputs() {
                let input = if input.dtype() == DType::Bool {
                    masks.next().unwrap_or(input)
                } else {
                    input
                };
                operands.push(Operand::Values(input.as_slice()?));
            }
            overwritten.iter().for_each(|&input| operands[input] = Operand::InPlace);
            let mut slices = SmallVec::<[&mut [f32]; 4]>::new();
            for output in &mut outputs {
                slices.push(output.as_mut_slice()?);
            }
            plan.run(&operands, &mut slices);
        }
        for (index, output) in outputs.into_iter().enumerate() {
            let is_bool = self.has_bools && ctx.output_dtype(index) == DType::Bool;
            ctx.set_output(index, if is_bool { from_mask(&output)? } else { output })?;
        }
        Ok(())
    }

    fn run_unfused(&self, ctx: &mut Context<'_>) -> Result<()> {
        self.fallback
            .get_or_init(|| Fallback::new(&self.region, self.region.pieces(self.level)))
            .run(ctx)
    }
}

impl Kernel for Fused {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        for entry in &self.cache {
            let known = entry.get_or_init(|| Box::new(self.specialise(ctx)));
            if ctx.inputs().zip(&known.shapes).all(|(input, shape)| input.shape() == shape) {
                return self.run(known, ctx);
            }
        }
        if ctx.inputs().any(|input| input.len() >= WORTH_A_PLAN) {
            return self.run(&self.specialise(ctx), ctx);
        }
        self.run_unfused(ctx)
    }
}

/// A region as one shader.
pub(super) struct FusedOnDevice {
    accelerator: Arc<dyn Accelerator>,
    expression: Expression,
    arrays: Vec<Tensor>,
    fallback: Fallback,
}

impl FusedOnDevice {
    pub(super) fn new(region: &Region, accelerator: Arc<dyn Accelerator>) -> Result<FusedOnDevice> {
        let ((expression, arrays), mut tasks) = (region.expression(), region.tasks());
        let arrays = arrays.iter().map(|array| accelerator.upload_constant(array));
        let arrays = arrays.collect::<Result<_>>()?;
        let constants =
            tasks.iter_mut().flat_map(|task| &mut task.inputs).flat_map(|v| &mut v.constant);
        for constant in constants.filter(|constant| constant.dtype() == DType::F32) {
            *constant = accelerator.upload_constant(constant)?;
        }
        Ok(FusedOnDevice {
            accelerator,
            expression,
            arrays,
            fallback: Fallback::new(region, tasks),
        })
    }
}

impl Kernel for FusedOnDevice {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        let is_done = self.accelerator.evaluate(&self.expression, ctx, &self.arrays)?;
        if is_done { Ok(()) } else { self.fallback.run(ctx) }
    }
}

fn convert<T: Element, U: Element>(x: &Tensor, f: impl Fn(&T) -> U) -> Result<Tensor> {
    let mut out = Tensor::scratch(U::DTYPE, x.shape())?;
    out.as_mut_slice()?.iter_mut().zip(x.as_slice()?).for_each(|(out, x)| *out = f(x));
    Ok(out)
}

fn to_mask(bools: &Tensor) -> Result<Tensor> {
    convert(bools, |&is_set: &bool| if is_set { Binary::TRUE } else { 0.0 })
}

fn from_mask(mask: &Tensor) -> Result<Tensor> {
    convert(mask, |bits: &f32| bits.to_bits() != 0)
}

/// An input's register and whether this is its last read; a constant has none.
type Read = Option<(usize, bool)>;

/// Runs a region through its members' own kernels, which also give its errors their wording and
/// their nodes' names.
struct Fallback {
    /// Each task with its inputs. The first registers hold the region's inputs, and each task
    /// appends its outputs.
    tasks: Vec<(Task, Vec<Read>)>,
    results: Vec<usize>,
}

impl Fallback {
    fn new(region: &Region, pieces: Vec<Task>) -> Fallback {
        let values = region.inputs.iter().chain(pieces.iter().flat_map(|task| &task.outputs));
        let registers: FxHashMap<Output, usize> = values.map(|value| value.id).zip(0..).collect();
        let results: Vec<usize> = region.outputs.iter().map(|value| registers[&value.id]).collect();
        let mut is_read_later = vec![false; registers.len()];
        results.iter().for_each(|&register| is_read_later[register] = true);
        let mut tasks = Vec::new();
        for task in pieces.into_iter().rev() {
            let mut read = |&register: &usize| {
                (register, !std::mem::replace(&mut is_read_later[register], true))
            };
            let mut reads: Vec<_> = task
                .inputs
                .iter()
                .rev()
                .map(|value| registers.get(&value.id).map(&mut read))
                .collect();
            reads.reverse();
            tasks.push((task, reads));
        }
        tasks.reverse();
        Fallback { tasks, results }
    }

    fn run(&self, ctx: &mut Context<'_>) -> Result<()> {
        let mut registers: Vec<Tensor> =
            (0..ctx.num_inputs()).map(|index| ctx.take_input(index)).collect();
        for (task, reads) in &self.tasks {
            let inputs = reads.iter().zip(&task.inputs).map(|(read, value)| match *read {
                Some((register, true)) => std::mem::take(&mut registers[register]),
                Some((register, false)) => registers[register].clone(),
                None => value.constant.clone().expect("only constants have no register"),
            });
            let outputs = task.kernel.run(ctx.step(), inputs.collect())?;
            registers.extend(outputs);
        }
        ctx.set_outputs(
            self.results.iter().map(|&register| std::mem::take(&mut registers[register])),
        )
    }
}
