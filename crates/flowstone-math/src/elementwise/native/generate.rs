//! Assigns registers to a trace, and writes its loops.
//!
//! A chain of dependent operations would wait on each one's latency, so every step is written for
//! as many independent vectors as the registers hold.

use smallvec::SmallVec;

use super::trace::{Action, Step, Symbol, trace};
use super::x86::Operand::Register;
use super::x86::{self, Assembler, Condition, Integer, Masking, Operand, RAX};
use crate::elementwise::machine::{Instruction, Stream};
use crate::simd::Isa;

/// Longer code would not stay in the instruction cache.
const MAX_STEPS: usize = 2048;
/// More vectors at a time hide no more latency.
const MAX_UNROLL: u8 = 8;

// The arguments of `Entry`, the loops' counters, and the mask registers of AVX-512.
const STREAMS: u8 = x86::RDI;
const ROWS: u8 = x86::RSI;
const ROW_BYTES: u8 = x86::RDX;
const TAIL: u8 = x86::RCX;
const CONSTANTS: u8 = x86::R8;
const ROW: u8 = x86::R9;
const COLUMN: u8 = x86::R10;
const CHOICE_MASK: u8 = 1;
const TAIL_MASK: u8 = 2;

/// Steps with their registers. The first few registers are scratch; then come the slots, each of
/// which holds one value for `unroll` vectors.
struct Allocation {
    steps: Vec<Step>,
    slots: Vec<u8>,
    scratch: u8,
    unroll: u8,
}

impl Allocation {
    fn new(steps: Vec<Step>, isa: Isa) -> Option<Allocation> {
        let results = |step: &Step| -> SmallVec<[usize; 4]> {
            let index =
                |arg: &Symbol| if let Symbol::Result(index) = *arg { Some(index) } else { None };
            step.args.iter().filter_map(index).collect()
        };
        let mut last_uses: Vec<usize> = (0..steps.len()).collect();
        for (at, step) in steps.iter().enumerate() {
            results(step).into_iter().for_each(|arg| last_uses[arg] = at);
        }
        let (mut slots, mut busy_until, mut scratch) = (Vec::<u8>::new(), Vec::new(), 0);
        for (at, step) in steps.iter().enumerate() {
            // Taking over an argument's slot spares a fused multiply-add its copy.
            let dying = results(step).into_iter().find(|&arg| last_uses[arg] == at);
            let free = dying.map(|arg| usize::from(slots[arg]));
            let slot = free.or_else(|| busy_until.iter().position(|&until| until <= at));
            let slot = slot.unwrap_or_else(|| {
                busy_until.push(at);
                busy_until.len() - 1
            });
            busy_until[slot] = last_uses[at];
            slots.push(slot.try_into().ok()?);
            scratch = scratch.max((step.args.len() - results(step).len()) as u8);
        }
        // AVX2 keeps its masks in the last scratch register.
        let (registers, scratch) =
            if isa == Isa::Avx512 { (32, scratch) } else { (16, scratch + 1) };
        let unroll = (usize::from(registers - scratch) / busy_until.len().max(1)) as u8;
        let unroll = unroll.min(MAX_UNROLL);
        (unroll > 0 && steps.len() <= MAX_STEPS).then_some(Allocation {
            steps,
            slots,
            scratch,
            unroll,
        })
    }

    fn register(&self, step: usize, copy: u8) -> u8 {
        self.scratch + self.slots[step] * self.unroll + copy
    }
}

/// The code of an [`Entry`](super::Entry), and its constants.
pub(super) fn generate(
    program: &[Instruction],
    layout: &[Stream],
    isa: Isa,
) -> Option<(Vec<u8>, Vec<u32>)> {
    if layout.iter().any(|stream| stream.row_step > i32::MAX as usize / 4) {
        return None;
    }
    let choices = [false, true].map(|keeps| Allocation::new(trace(program, layout, keeps)?, isa));
    let allocation = choices.into_iter().flatten().max_by_key(|choice| choice.unroll.min(6))?;
    let assembler = Assembler { code: Vec::new(), is_avx512: isa == Isa::Avx512 };
    let vector_bytes = 4 * isa.lanes() as i32;
    let mut generator = Generator {
        out: assembler,
        constants: Vec::new(),
        allocation: &allocation,
        layout,
        vector_bytes,
    };
    generator.loops();
    Some((generator.out.code, generator.constants))
}

struct Generator<'a> {
    out: Assembler,
    constants: Vec<u32>,
    allocation: &'a Allocation,
    layout: &'a [Stream],
    vector_bytes: i32,
}

impl Generator<'_> {
    fn loops(&mut self) {
        self.out.integer(Integer::Xor, ROW, Register(ROW));
        let next_row = self.out.code.len();
        self.out.integer(Integer::Compare, ROW, Register(ROWS));
        let finish = self.out.jump_if(Condition::NotBelow);
        self.out.integer(Integer::Xor, COLUMN, Register(COLUMN));
        let unroll = self.allocation.unroll;
        for vectors in [unroll].into_iter().chain([4, 2, 1].into_iter().filter(|&n| n < unroll)) {
            let (top, end) =
                (self.out.code.len(), Operand::at(COLUMN, i32::from(vectors) * self.vector_bytes));
            self.out.integer(Integer::Address, RAX, end);
            self.out.integer(Integer::Compare, RAX, Register(ROW_BYTES));
            let too_few = self.out.jump_if(Condition::Above);
            self.block(vectors, false);
            self.out.integer(Integer::Address, COLUMN, end);
            self.out.jump_back(top);
            self.out.land(too_few);
        }
        self.out.integer(Integer::Test, TAIL, Register(TAIL));
        let no_tail = self.out.jump_if(Condition::Zero);
        if self.out.is_avx512 {
            self.out.load_mask(TAIL_MASK, Operand::at(TAIL, 0));
        }
        self.block(1, true);
        self.out.land(no_tail);
        self.out.integer(Integer::Address, ROW, Operand::at(ROW, 1));
        self.out.jump_back(next_row);
        self.out.land(finish);
        self.out.leave();
    }

    /// Every step, for some vectors from the current column on.
    fn block(&mut self, vectors: u8, is_partial: bool) {
        let allocation = self.allocation;
        for (index, step) in allocation.steps.iter().enumerate() {
            let (mut args, mut scratch) = ([0; 4], 0..allocation.scratch);
            for (register, &arg) in args.iter_mut().zip(&step.args) {
                if let Some(from) = self.shared_value(arg) {
                    *register = scratch.next().expect("scratch registers were counted");
                    self.out.vector(x86::BROADCAST, *register, 0, from);
                }
            }
            if let Action::Load(stream) | Action::Store(stream) = step.action {
                self.point_at_row(stream);
            }
            for copy in 0..vectors {
                for (register, &arg) in args.iter_mut().zip(&step.args) {
                    if let Symbol::Result(step) = arg {
                        *register = allocation.register(step, copy);
                    }
                }
                self.step(step, allocation.register(index, copy), args, copy, is_partial);
            }
        }
    }

    /// Where the value lies, if all lanes of all vectors share it.
    fn shared_value(&mut self, symbol: Symbol) -> Option<Operand> {
        match symbol {
            Symbol::Result(_) => None,
            Symbol::Scalar(stream) => {
                self.point_at_row(stream);
                Some(Operand::at(RAX, 0))
            }
            Symbol::Constant(bits) => {
                let index =
                    self.constants.iter().position(|&known| known == bits).unwrap_or_else(|| {
                        self.constants.push(bits);
                        self.constants.len() - 1
                    });
                Some(Operand::at(CONSTANTS, 4 * index as i32))
            }
        }
    }

    /// Leaves the address of a stream's current row in `rax`.
    fn point_at_row(&mut self, stream: u16) {
        let start = Operand::at(STREAMS, i32::from(stream) * size_of::<Stream>() as i32);
        match self.layout[usize::from(stream)].row_step {
            0 => self.out.integer(Integer::Move, RAX, start),
            row_step => {
                self.out.integer(Integer::Multiply, RAX, Register(ROW));
                self.out.code.extend((4 * row_step as i32).to_le_bytes());
                self.out.integer(Integer::Add, RAX, start);
            }
        }
    }

    fn step(&mut self, step: &Step, to: u8, [a, b, c, d]: [u8; 4], copy: u8, is_partial: bool) {
        let out = &mut self.out;
        match step.action {
            Action::Load(stream) => self.transfer(stream, to, true, copy, is_partial),
            Action::Store(stream) => self.transfer(stream, a, false, copy, is_partial),
            Action::Plain(opcode) if step.args.len() == 1 => out.vector(opcode, to, 0, Register(a)),
            Action::Plain(opcode) => out.vector(opcode, to, a, Register(b)),
            Action::Round { mode } => {
                out.vector(x86::ROUND, to, 0, Register(a));
                out.code.push(mode);
            }
            Action::Shift { is_left, places } => {
                // The direction takes the place of the destination, which moves to the next field.
                out.vector(x86::SHIFT, if is_left { 6 } else { 2 }, to, Register(a));
                out.code.push(places);
            }
            Action::MulAdd { is_negated } if to == a || to == b => {
                let other = if to == a { b } else { a };
                out.vector(x86::SCALE_AND_ADD[usize::from(is_negated)], to, other, Register(c));
            }
            Action::MulAdd { is_negated } => {
                if to != c {
                    out.vector(x86::MOVE, to, 0, Register(c));
                }
                out.vector(x86::ACCUMULATE[usize::from(is_negated)], to, a, Register(b));
            }
            Action::Select { predicate } => {
                let mask = if out.is_avx512 { CHOICE_MASK } else { self.allocation.scratch - 1 };
                out.vector(x86::COMPARE, mask, a, Register(b));
                out.code.push(predicate);
                if out.is_avx512 {
                    out.masked(
                        x86::AVX512_BLEND,
                        to,
                        d,
                        Register(c),
                        Masking { register: mask, zeroes: false },
                    );
                } else {
                    out.vector(x86::AVX2_BLEND, to, d, Register(c));
                    out.code.push(mask << 4);
                }
            }
        }
    }

    /// Loads or stores one vector of the row at `rax`.
    fn transfer(&mut self, stream: u16, register: u8, is_load: bool, copy: u8, is_partial: bool) {
        let is_fixed = self.layout[usize::from(stream)].is_fixed();
        let offset = i32::from(copy) * self.vector_bytes;
        let memory = Operand::Memory { base: RAX, index: (!is_fixed).then_some(COLUMN), offset };
        let opcode = if is_load { x86::LOAD } else { x86::STORE };
        if is_fixed || !is_partial {
            self.out.vector(opcode, register, 0, memory);
        } else if self.out.is_avx512 {
            self.out.masked(
                opcode,
                register,
                0,
                memory,
                Masking { register: TAIL_MASK, zeroes: is_load },
            );
        } else {
            let mask = self.allocation.scratch - 1;
            let opcode = if is_load { x86::AVX2_MASKED_LOAD } else { x86::AVX2_MASKED_STORE };
            self.out.vector(x86::LOAD, mask, 0, Operand::at(TAIL, 0));
            self.out.vector(opcode, register, mask, memory);
        }
    }
}
