//! Gives each value a home, and writes each stage's instructions.

use std::sync::OnceLock;

use super::lower::{Program, View, Work, rows_of, width_of};
use super::schedule::Schedule;
use super::{Output, Plan};
use crate::broadcast::{Walk, broadcast_strides};
use crate::elementwise::machine::{Instruction, MAX_BLOCK, Stream};
use crate::elementwise::native::Routine;
use crate::reduce::Reduction;

/// About how many values of its widest stage a phase makes at a time.
const TILE: usize = 2048;
/// The most values in one thread's tiles, and the most that pass between phases.
const MAX_SCRATCH: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Buffer {
    Input(usize),
    Output(usize),
    Constants,
    /// Whole values that pass between phases.
    Shared,
    /// The current tile's rows, private to a thread.
    Tile,
    /// One block of the accumulator, in the same memory as the tiles.
    Spill,
}

/// Where an operand lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) buffer: Buffer,
    pub(super) offset: usize,
    pub(super) row_step: usize,
    /// Whether one value serves the whole row.
    pub(super) is_scalar: bool,
}

impl Place {
    /// How the place is walked, if its buffer begins at `start`.
    #[inline]
    pub(super) fn stream(&self, start: *mut f32) -> Stream {
        let column_mask = if self.is_scalar || self.buffer == Buffer::Spill { 0 } else { !0 };
        Stream { start: start.wrapping_add(self.offset), row_step: self.row_step, column_mask }
    }
}

/// A stage's instructions, and their translation once there is one.
#[derive(Debug)]
pub(super) struct Code {
    pub(super) instructions: Vec<Instruction>,
    pub(super) native: OnceLock<Option<Routine>>,
}

/// The `u16` fields index the phase's places.
#[derive(Debug)]
pub(super) enum Stage {
    /// If `is_flat`, consecutive rows are contiguous in every operand, and run as one.
    Map {
        code: Code,
        width: usize,
        is_flat: bool,
        cost: usize,
    },
    Gather {
        walk: Walk<1>,
        from: u16,
        from_len: usize,
        to: u16,
        width: usize,
    },
    Reduce {
        op: Reduction,
        from: u16,
        to: u16,
        width: usize,
    },
    Softmax {
        from: u16,
        to: u16,
        width: usize,
    },
}

#[derive(Debug, Default)]
pub(super) struct Phase {
    pub(super) rows: usize,
    pub(super) tile_rows: usize,
    /// The work for one row, in the pool's units.
    pub(super) row_cost: usize,
    /// The room that each thread needs for tiles and spills.
    pub(super) private_len: usize,
    pub(super) places: Vec<Place>,
    /// Stages whose results are the same for every tile.
    pub(super) setup: Vec<Stage>,
    pub(super) stages: Vec<Stage>,
}

/// When a step runs: its phase, its stage and its place in the stage.
type Moment = (usize, usize, usize);

struct Slot {
    buffer: Buffer,
    offset: usize,
    len: usize,
    last_use: Moment,
}

struct Emitter<'a> {
    program: &'a Program,
    moments: Vec<Moment>,
    /// The last moment at which each step's value is read.
    last_uses: Vec<Moment>,
    use_counts: Vec<usize>,
    homes: Vec<Option<(Buffer, usize)>>,
    shared_len: usize,
    phase: Phase,
    /// The private memory handed out in this phase.
    slots: Vec<Slot>,
}

pub(super) fn emit(program: &Program, schedule: &Schedule) -> Option<Plan> {
    let mut emitter = Emitter::new(program, schedule);
    let phases = schedule.iter().map(|stages| emitter.phase(stages)).collect::<Option<_>>()?;
    let mut outputs: Vec<Output> = Vec::new();
    for &step in &program.outputs {
        let is_free =
            |input: &usize| outputs.iter().all(|output| output.may_overwrite != Some(*input));
        let may_overwrite = emitter.inputs_done_before(step).find(is_free);
        let step = &program.steps[step];
        outputs.push(Output { dims: step.dims.clone(), may_overwrite, len: step.len() });
    }
    Some(Plan {
        input_lens: program.input_lens.clone(),
        outputs,
        constants: program.constants.clone(),
        phases,
        shared_len: Some(emitter.shared_len).filter(|&len| len <= MAX_SCRATCH)?,
    })
}

impl<'a> Emitter<'a> {
    fn new(program: &'a Program, schedule: &Schedule) -> Self {
        let count = program.steps.len();
        let (mut moments, mut use_counts) = (vec![(0, 0, 0); count], vec![0; count]);
        let mut last_uses = moments.clone();
        for (phase, stages) in schedule.iter().enumerate() {
            for (stage, steps) in stages.iter().enumerate() {
                for (position, &step) in steps.iter().enumerate() {
                    moments[step] = (phase, stage, position);
                    last_uses[step] = moments[step];
                    for arg in &program.steps[step].args {
                        last_uses[arg.step] = moments[step];
                        use_counts[arg.step] += 1;
                    }
                }
            }
        }
        let given = |work: Work| match work {
            Work::Input(index) => Some((Buffer::Input(index), 0)),
            Work::Constant(index) => Some((Buffer::Constants, index)),
            _ => None,
        };
        let mut homes: Vec<_> = program.steps.iter().map(|step| given(step.work)).collect();
        for (index, &step) in program.outputs.iter().enumerate() {
            homes[step] = Some((Buffer::Output(index), 0));
        }
        let (phase, slots) = Default::default();
        Self { program, moments, last_uses, use_counts, homes, shared_len: 0, phase, slots }
    }

    /// The inputs of `step`'s shape whose every element is read before `step` writes that element.
    fn inputs_done_before(&self, step: usize) -> impl Iterator<Item = usize> {
        let steps = &self.program.steps;
        steps.iter().enumerate().filter_map(move |(id, input)| match input.work {
            Work::Input(index)
                if steps[step].work.is_chainable()
                    && input.dims == steps[step].dims
                    && self.last_uses[id] <= self.moments[step] =>
            {
                // A phase that gathers the input, or reads it as its one row, has other rows than
                // `step`, so it is an earlier one.
                Some(index)
            }
            _ => None,
        })
    }

    fn phase(&mut self, stages: &[Vec<usize>]) -> Option<Phase> {
        let steps = &self.program.steps;
        let members = || stages.iter().flatten().map(|&step| &steps[step]);
        let widest = members()
            .flat_map(|step| step.args.iter().map(|arg| arg.width).chain([step.width]))
            .max()?;
        let rows: usize = steps[stages[0][0]].rows.iter().product();
        self.phase = Phase { rows, tile_rows: (TILE / widest).clamp(1, rows), ..Phase::default() };
        self.slots.clear();
        for stage in stages {
            let first = &steps[stage[0]];
            let is_setup = self.is_setup(stage[0]);
            let stage = match first.work {
                Work::Gather | Work::Reduce(_) | Work::Softmax => self.single_stage(stage[0])?,
                _ => self.map_stage(stage)?,
            };
            if is_setup { &mut self.phase.setup } else { &mut self.phase.stages }.push(stage);
        }
        let mut phase = std::mem::take(&mut self.phase);
        // A lone flat stage needs no tiles, and threads can divide it anywhere.
        if let ([], [Stage::Map { width, is_flat: true, .. }]) =
            (&phase.setup[..], &mut phase.stages[..])
        {
            let rows = std::mem::replace(&mut phase.rows, 1);
            (*width, phase.row_cost) = (*width * rows, phase.row_cost.saturating_mul(rows));
        }
        (phase.private_len <= MAX_SCRATCH).then_some(phase)
    }

    fn is_setup(&self, id: usize) -> bool {
        let steps = &self.program.steps;
        steps[id].work == Work::Spread && rows_of(&steps[steps[id].args[0].step].dims).is_empty()
    }

    fn single_stage(&mut self, id: usize) -> Option<Stage> {
        let step = &self.program.steps[id];
        let (arg, source) = (step.args[0], &self.program.steps[step.args[0].step]);
        let (from, to, width) = (self.operand(arg, arg.width)?, self.destination(id)?, arg.width);
        let (stage, cost) = match step.work {
            Work::Reduce(op) => (Stage::Reduce { op, from, to, width }, 1),
            Work::Softmax => (Stage::Softmax { from, to, width }, crate::softmax::COST),
            _ => {
                let rank = step.dims.len();
                let strides =
                    broadcast_strides(&source.dims[source.dims.len().saturating_sub(rank)..], rank);
                let walk = Walk::new(&step.dims, [&strides]);
                (Stage::Gather { walk, from, from_len: source.len() - arg.offset, to, width }, 1)
            }
        };
        self.phase.row_cost += cost * width;
        Some(stage)
    }

    fn map_stage(&mut self, stage: &[usize]) -> Option<Stage> {
        let steps = &self.program.steps;
        let width = steps[stage[0]].width;
        let (mut code, mut touched, mut quarter_cost) = (Vec::new(), Vec::new(), 4);
        let mut held = None;
        for (position, &id) in stage.iter().enumerate() {
            let (first, second) = self.ordered_args(id, held);
            if Some(first.step) != held {
                let place = self.operand(first, width)?;
                touched.push(place);
                code.push(if self.is_scalar(place) {
                    Instruction::Splat(place)
                } else {
                    Instruction::Load(place)
                });
            }
            match (steps[id].work, second) {
                (Work::Unary(op), _) => {
                    code.push(Instruction::Unary(op));
                    quarter_cost += 4 * op.cost() - 3;
                }
                (Work::Binary(op), Some(second)) => {
                    let place = self.operand(second, width)?;
                    touched.push(place);
                    let with = if self.is_scalar(place) {
                        Instruction::WithScalar
                    } else {
                        Instruction::With
                    };
                    code.push(with(op, place));
                    quarter_cost += 1;
                }
                _ => {}
            }
            held = Some(id);
            let is_chained = stage
                .get(position + 1)
                .is_some_and(|&next| self.ordered_args(next, held).0.step == id);
            if self.homes[id].is_some() || self.use_counts[id] > usize::from(is_chained) {
                let place = self.destination(id)?;
                touched.push(place);
                code.push(Instruction::Store(place));
            }
        }
        let is_flat =
            touched.iter().map(|&place| self.phase.places[usize::from(place)]).all(|place| {
                place.buffer == Buffer::Spill
                    || place.row_step == if place.is_scalar { 0 } else { width }
            });
        let cost = quarter_cost / 4;
        self.phase.row_cost = self.phase.row_cost.saturating_add(cost.saturating_mul(width));
        let code = Code { instructions: code, native: OnceLock::new() };
        Some(Stage::Map { code, width, is_flat, cost })
    }

    /// The argument for the accumulator and the other one, given the step that it already holds.
    fn ordered_args(&self, id: usize, held: Option<usize>) -> (View, Option<View>) {
        let step = &self.program.steps[id];
        match (step.work, &step.args[..]) {
            (Work::Binary(op), &[x, y]) if op.commutes() && Some(y.step) == held => (y, Some(x)),
            (_, args) => (args[0], args.get(1).copied()),
        }
    }

    fn is_scalar(&self, place: u16) -> bool {
        self.phase.places[usize::from(place)].is_scalar
    }

    /// The place from which a stage `width` wide reads `view`.
    fn operand(&mut self, view: View, width: usize) -> Option<u16> {
        let (buffer, offset) = self.homes[view.step].expect("a value is stored before it is read");
        let dims = &self.program.steps[view.step].dims;
        let is_one_row = rows_of(dims).is_empty();
        let row_step = if is_one_row || buffer == Buffer::Spill { 0 } else { width_of(dims) };
        let is_scalar = view.width == 1 && (width > 1 || is_one_row) && buffer != Buffer::Spill;
        self.intern(Place { buffer, offset: offset + view.offset, row_step, is_scalar })
    }

    /// The place to which step `id` writes, in the most local memory that all its readers see.
    fn destination(&mut self, id: usize) -> Option<u16> {
        let step = &self.program.steps[id];
        let (now, last) = (self.moments[id], self.last_uses[id]);
        let (buffer, offset) = match self.homes[id] {
            Some(home) => home,
            None if step.work.is_chainable() && (last.0, last.1) == (now.0, now.1) => {
                self.slot(Buffer::Spill, MAX_BLOCK, now, last)
            }
            None if last.0 == now.0 && self.phase.rows > 1 => {
                let len = (self.phase.tile_rows * step.width).next_multiple_of(16);
                // Tiles change hands only between stages, and those of the setup never do.
                let (from, until) = match self.is_setup(id) {
                    true => ((0, 0, 0), (usize::MAX, 0, 0)),
                    false => ((now.0, now.1, 0), (last.0, last.1, usize::MAX)),
                };
                self.slot(Buffer::Tile, len, from, until)
            }
            None => {
                let offset = self.shared_len;
                self.shared_len = offset.checked_add(step.len().next_multiple_of(16))?;
                (Buffer::Shared, offset)
            }
        };
        self.homes[id] = Some((buffer, offset));
        let row_step = if buffer == Buffer::Spill { 0 } else { step.width };
        self.intern(Place { buffer, offset, row_step, is_scalar: false })
    }

    /// Private memory for `len` values from one moment until another.
    fn slot(&mut self, buffer: Buffer, len: usize, from: Moment, until: Moment) -> (Buffer, usize) {
        let is_free =
            |slot: &&mut Slot| (slot.buffer, slot.len) == (buffer, len) && slot.last_use < from;
        if let Some(slot) = self.slots.iter_mut().find(is_free) {
            slot.last_use = until;
            return (buffer, slot.offset);
        }
        let offset = self.phase.private_len;
        self.phase.private_len = offset.saturating_add(len);
        self.slots.push(Slot { buffer, offset, len, last_use: until });
        (buffer, offset)
    }

    fn intern(&mut self, place: Place) -> Option<u16> {
        let places = &mut self.phase.places;
        let index = places.iter().position(|known| *known == place).unwrap_or_else(|| {
            places.push(place);
            places.len() - 1
        });
        index.try_into().ok()
    }
}
