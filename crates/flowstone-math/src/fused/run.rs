//! Runs a plan.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use smallvec::SmallVec;

use super::Plan;
use super::emit::{Buffer, Code, Phase, Stage};
use crate::broadcast::gather;
use crate::elementwise::Operand;
use crate::elementwise::machine::{self, MAX_BLOCK, Stream};
use crate::elementwise::native::Routine;
use crate::pool;
use crate::reduce::{Reduction, reduce_rows};
use crate::softmax::softmax_rows;

impl Plan {
    /// The work of one run, in the pool's units.
    pub fn cost(&self) -> usize {
        let costs = self.phases.iter().map(|phase| phase.rows.saturating_mul(phase.row_cost));
        costs.fold(0, usize::saturating_add)
    }

    /// Translates the elementwise stages to machine code, where the processor and the system allow.
    /// Later runs are faster, and give the same bits.
    pub fn compile(&self) {
        for phase in &self.phases {
            let layout = phase.places.iter().map(|place| place.stream(std::ptr::null_mut()));
            let layout: Streams = layout.collect();
            for stage in &phase.stages {
                if let Stage::Map { code, .. } = stage {
                    code.native.get_or_init(|| Routine::new(&code.instructions, &layout));
                }
            }
        }
    }

    /// Computes the outputs, in parallel if they are large.
    ///
    /// An input may be [`Operand::InPlace`] if an output [may overwrite](super::Output::may_overwrite)
    /// it and holds its values. Panics if a length differs from the planned shape's.
    pub fn run(&self, inputs: &[Operand<'_>], outputs: &mut [&mut [f32]]) {
        assert_eq!(inputs.len(), self.input_lens.len());
        assert!(
            outputs
                .iter()
                .map(|output| output.len())
                .eq(self.outputs.iter().map(|output| output.len))
        );
        let mut starts = SmallVec::<[*mut f32; 16]>::new();
        for output in outputs {
            starts.push(output.as_mut_ptr());
        }
        for (index, input) in inputs.iter().enumerate() {
            starts.push(match input {
                Operand::Values(values) => {
                    assert_eq!(values.len(), self.input_lens[index]);
                    values.as_ptr().cast_mut()
                }
                Operand::InPlace => {
                    let output =
                        self.outputs.iter().position(|output| output.may_overwrite == Some(index));
                    starts[output.expect("an output may overwrite the input")]
                }
            });
        }
        let (outputs, inputs) = starts.split_at(self.outputs.len());
        let shared = Scratch::new(self.shared_len);
        let memory = Memory { inputs, outputs, constants: &self.constants, shared: shared.start };
        for phase in &self.phases {
            match phase.rows {
                1 => memory.run_single_row(phase),
                rows => pool::for_each_range(rows, phase.row_cost, &|rows| {
                    memory.run_tiles(phase, rows)
                }),
            }
        }
    }
}

/// The buffers of one run, each as long as the plan expects.
struct Memory<'a> {
    inputs: &'a [*mut f32],
    outputs: &'a [*mut f32],
    constants: &'a [f32],
    shared: *mut f32,
}

// SAFETY: the threads of a loop write to disjoint rows, or disjoint columns, and read only those
// and what earlier loops wrote.
unsafe impl Sync for Memory<'_> {}

type Streams = SmallVec<[Stream; 24]>;

impl Memory<'_> {
    /// Points `streams` at the phase's places, for a tile that starts at `row` and `column`.
    #[inline]
    fn locate(
        &self,
        phase: &Phase,
        private: &Scratch,
        row: usize,
        column: usize,
        streams: &mut Streams,
    ) {
        streams.clear();
        streams.extend(phase.places.iter().map(|place| {
            let (start, row) = match place.buffer {
                Buffer::Input(index) => (self.inputs[index], row),
                Buffer::Output(index) => (self.outputs[index], row),
                Buffer::Constants => (self.constants.as_ptr().cast_mut(), 0),
                Buffer::Shared => (self.shared, row),
                Buffer::Tile | Buffer::Spill => (private.start, 0),
            };
            let first = place.stream(start);
            Stream { start: first.at(row, column), ..first }
        }));
    }

    fn run_tiles(&self, phase: &Phase, rows: Range<usize>) {
        let (private, mut streams) = (Scratch::new(phase.private_len), Streams::new());
        for first in rows.clone().step_by(phase.tile_rows) {
            let count = phase.tile_rows.min(rows.end - first);
            self.locate(phase, &private, first, 0, &mut streams);
            let setup = if first == rows.start { &phase.setup[..] } else { &[] };
            for stage in setup.iter().chain(&phase.stages) {
                // SAFETY: the streams are the phase's places at rows that belong to this task.
                unsafe { run_stage(stage, &streams, first, count) };
            }
        }
    }

    /// Runs a phase whose values are all outside tiles, dividing long stages by column.
    fn run_single_row(&self, phase: &Phase) {
        let (private, mut streams) = (Scratch::new(phase.private_len), Streams::new());
        self.locate(phase, &private, 0, 0, &mut streams);
        for stage in &phase.stages {
            match stage {
                Stage::Map { code, width, cost, .. } if pool::task_count(*width, *cost) > 1 => {
                    pool::for_each_range(width.div_ceil(MAX_BLOCK), cost * MAX_BLOCK, &|blocks| {
                        let columns =
                            blocks.start * MAX_BLOCK..(blocks.end * MAX_BLOCK).min(*width);
                        let (private, mut streams) =
                            (Scratch::new(phase.private_len), Streams::new());
                        self.locate(phase, &private, 0, columns.start, &mut streams);
                        // SAFETY: the streams are the phase's places at columns that belong to this task.
                        unsafe { code.run(&streams, 1, columns.len()) };
                    });
                }
                // SAFETY: the streams are the phase's places at its only row.
                _ => unsafe { run_stage(stage, &streams, 0, 1) },
            }
        }
    }
}

impl Code {
    /// # Safety
    /// As for [`machine::run`], with streams that are the phase's places.
    #[inline]
    unsafe fn run(&self, streams: &[Stream], rows: usize, columns: usize) {
        // SAFETY: the caller vouches for the streams, and the routine was made for their layout.
        unsafe {
            match self.native.get() {
                Some(Some(routine)) => routine.run(streams, rows, columns),
                _ => machine::run(&self.instructions, streams, rows, columns),
            }
        }
    }
}

/// Runs a stage on `rows` rows from `first` on.
///
/// # Safety
/// `streams` must be the phase's places at row `first`, and no other thread may use those rows.
unsafe fn run_stage(stage: &Stage, streams: &[Stream], first: usize, rows: usize) {
    let stream = |place: u16| streams[usize::from(place)];
    // SAFETY: the plan sized each place for its stage. Only a map may write where it reads.
    unsafe {
        match *stage {
            Stage::Map { ref code, width, is_flat: true, .. } => code.run(streams, 1, rows * width),
            Stage::Map { ref code, width, .. } => code.run(streams, rows, width),
            Stage::Gather { ref walk, from, from_len, to, width } => {
                // The source has rows of its own, so undo the move to this tile's first row.
                let start = stream(from).start.wrapping_sub(first * stream(from).row_step);
                let to = from_raw_parts_mut(stream(to).start, rows * width);
                gather(walk, from_raw_parts(start, from_len), 0, first * width, to);
            }
            Stage::Reduce { op, from, to, width } => {
                let Stream { start, row_step, .. } = stream(from);
                let to = from_raw_parts_mut(stream(to).start, rows);
                reduce_rows(
                    op,
                    from_raw_parts(start, (rows - 1) * row_step + width),
                    width,
                    row_step,
                    to,
                );
                if op == Reduction::Mean {
                    to.iter_mut().for_each(|sum| *sum /= width as f32);
                }
            }
            Stage::Softmax { from, to, width } => {
                let to = from_raw_parts_mut(stream(to).start, rows * width);
                for (row, to) in to.chunks_mut(width).enumerate() {
                    to.copy_from_slice(from_raw_parts(stream(from).at(row, 0), width));
                }
                softmax_rows(to, width);
            }
        }
    }
}

/// Aligned working memory, which returns to its thread's spares when dropped.
struct Scratch {
    memory: Vec<f32>,
    start: *mut f32,
}

thread_local! {
    static SPARE_SCRATCH: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

impl Scratch {
    #[inline]
    fn new(len: usize) -> Self {
        if len == 0 {
            return Self { memory: Vec::new(), start: std::ptr::null_mut() };
        }
        let mut memory = SPARE_SCRATCH.with_borrow_mut(Vec::pop).unwrap_or_default();
        if memory.len() < len + 16 {
            memory = vec![0.0; len + 16];
        }
        let start = memory.as_mut_ptr();
        Self { memory, start: start.wrapping_add(start.align_offset(64).min(16)) }
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if !self.memory.is_empty() {
            SPARE_SCRATCH.with_borrow_mut(|spares| spares.push(std::mem::take(&mut self.memory)));
        }
    }
}
