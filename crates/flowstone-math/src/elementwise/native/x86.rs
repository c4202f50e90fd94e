//! Encodes the few x86-64 instructions that routines use, at the full width of AVX-512 or AVX2.

/// A vector instruction: its opcode map, its implied prefix and its opcode byte.
#[derive(Clone, Copy)]
pub(super) struct Opcode(u8, u8, u8);

pub(super) const LOAD: Opcode = Opcode(1, 0, 0x10);
pub(super) const STORE: Opcode = Opcode(1, 0, 0x11);
pub(super) const MOVE: Opcode = Opcode(1, 0, 0x28);
pub(super) const SQRT: Opcode = Opcode(1, 0, 0x51);
pub(super) const AND: Opcode = Opcode(1, 0, 0x54);
pub(super) const OR: Opcode = Opcode(1, 0, 0x56);
pub(super) const XOR: Opcode = Opcode(1, 0, 0x57);
pub(super) const ADD: Opcode = Opcode(1, 0, 0x58);
pub(super) const MUL: Opcode = Opcode(1, 0, 0x59);
pub(super) const TO_FLOAT: Opcode = Opcode(1, 0, 0x5b);
pub(super) const SUB: Opcode = Opcode(1, 0, 0x5c);
pub(super) const MIN: Opcode = Opcode(1, 0, 0x5d);
pub(super) const DIV: Opcode = Opcode(1, 0, 0x5e);
pub(super) const MAX: Opcode = Opcode(1, 0, 0x5f);
pub(super) const COMPARE: Opcode = Opcode(1, 0, 0xc2);
pub(super) const TO_INT: Opcode = Opcode(1, 1, 0x5b);
pub(super) const SHIFT: Opcode = Opcode(1, 1, 0x72);
pub(super) const INT_SUB: Opcode = Opcode(1, 1, 0xfa);
pub(super) const INT_ADD: Opcode = Opcode(1, 1, 0xfe);
pub(super) const BROADCAST: Opcode = Opcode(2, 1, 0x18);
pub(super) const ROUND: Opcode = Opcode(3, 1, 0x08);
/// `to = to * first + second`, plain and with the product negated.
pub(super) const SCALE_AND_ADD: [Opcode; 2] = [Opcode(2, 1, 0xa8), Opcode(2, 1, 0xac)];
/// `to += first * second`, plain and with the product negated.
pub(super) const ACCUMULATE: [Opcode; 2] = [Opcode(2, 1, 0xb8), Opcode(2, 1, 0xbc)];
pub(super) const AVX2_MASKED_LOAD: Opcode = Opcode(2, 1, 0x2c);
pub(super) const AVX2_MASKED_STORE: Opcode = Opcode(2, 1, 0x2e);
pub(super) const AVX2_BLEND: Opcode = Opcode(3, 1, 0x4a);
pub(super) const AVX512_BLEND: Opcode = Opcode(2, 1, 0x65);

// The immediates of `ROUND` and `COMPARE`.
pub(super) const TO_NEAREST: u8 = 8;
pub(super) const DOWN: u8 = 9;
pub(super) const UP: u8 = 10;
pub(super) const EQUAL: u8 = 0;
pub(super) const LESS: u8 = 0x11;
pub(super) const LESS_EQUAL: u8 = 0x12;

pub(super) const RAX: u8 = 0;
pub(super) const RCX: u8 = 1;
pub(super) const RDX: u8 = 2;
pub(super) const RSI: u8 = 6;
pub(super) const RDI: u8 = 7;
pub(super) const R8: u8 = 8;
pub(super) const R9: u8 = 9;
pub(super) const R10: u8 = 10;

/// The operand of an instruction that may be in memory.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(u8),
    Memory { base: u8, index: Option<u8>, offset: i32 },
}

impl Operand {
    pub(super) fn at(base: u8, offset: i32) -> Operand {
        Operand::Memory { base, index: None, offset }
    }

    /// The bits of the register numbers that the prefix carries: X, then B.
    fn extension(self) -> u8 {
        match self {
            Operand::Register(number) => number >> 3,
            Operand::Memory { base, index, .. } => index.unwrap_or(0) >> 3 << 1 | base >> 3,
        }
    }
}

/// An operation on a 64-bit register and another operand; the value is its opcode.
#[derive(Clone, Copy)]
pub(super) enum Integer {
    Add = 0x03,
    Xor = 0x33,
    Compare = 0x3b,
    /// Takes a 32-bit immediate.
    Multiply = 0x69,
    Test = 0x85,
    Move = 0x8b,
    Address = 0x8d,
}

/// When a jump is taken, after an unsigned comparison; the value is its opcode.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    NotBelow = 0x83,
    Zero = 0x84,
    Above = 0x87,
}

/// The AVX-512 mask register that an instruction obeys, and whether it zeroes the other lanes.
#[derive(Clone, Copy, Default)]
pub(super) struct Masking {
    pub(super) register: u8,
    pub(super) zeroes: bool,
}

pub(super) struct Assembler {
    pub(super) code: Vec<u8>,
    pub(super) is_avx512: bool,
}

impl Assembler {
    /// A vector instruction. `first` is zero for one that has a single source.
    pub(super) fn vector(&mut self, opcode: Opcode, to: u8, first: u8, second: Operand) {
        self.masked(opcode, to, first, second, Masking::default());
    }

    pub(super) fn masked(
        &mut self,
        opcode: Opcode,
        to: u8,
        first: u8,
        second: Operand,
        masking: Masking,
    ) {
        let Opcode(map, prefix, byte) = opcode;
        let extension = !((to >> 3 & 1) << 2 | second.extension()) << 5;
        let source = (!first & 15) << 3 | 4 | prefix;
        if self.is_avx512 {
            let mode = u8::from(masking.zeroes) << 7 | 0x40 | (!first & 16) >> 1 | masking.register;
            self.code.extend([0x62, extension | !to & 16 | map, source, mode, byte]);
        } else {
            self.code.extend([0xc4, extension | map, source, byte]);
        }
        self.operands(to, second);
    }

    /// Loads an AVX-512 mask register.
    pub(super) fn load_mask(&mut self, to: u8, from: Operand) {
        self.code.extend([0xc4, !from.extension() << 5 | 1, 0x78, 0x90]);
        self.operands(to, from);
    }

    pub(super) fn integer(&mut self, op: Integer, to: u8, from: Operand) {
        self.code.extend([0x48 | to >> 3 << 2 | from.extension(), op as u8]);
        self.operands(to, from);
    }

    /// Offsets always take 32 bits, which AVX-512 doesn't scale.
    fn operands(&mut self, register: u8, other: Operand) {
        const NO_INDEX: u8 = 4;
        let register = (register & 7) << 3;
        match other {
            Operand::Register(number) => self.code.push(0xc0 | register | number & 7),
            Operand::Memory { base, index, offset } => {
                self.code
                    .extend([0x84 | register, (index.unwrap_or(NO_INDEX) & 7) << 3 | base & 7]);
                self.code.extend(offset.to_le_bytes());
            }
        }
    }

    /// Starts a jump forwards, which [`Assembler::land`] ends.
    pub(super) fn jump_if(&mut self, condition: Condition) -> usize {
        self.code.extend([0x0f, condition as u8, 0, 0, 0, 0]);
        self.code.len()
    }

    pub(super) fn land(&mut self, jump: usize) {
        let distance = (self.code.len() - jump) as i32;
        self.code[jump - 4..jump].copy_from_slice(&distance.to_le_bytes());
    }

    pub(super) fn jump_back(&mut self, target: usize) {
        let distance = target as i32 - (self.code.len() + 5) as i32;
        self.code.push(0xe9);
        self.code.extend(distance.to_le_bytes());
    }

    /// Clears the vectors' upper halves, which would slow the caller's SSE code, and returns.
    pub(super) fn leave(&mut self) {
        self.code.extend([0xc5, 0xf8, 0x77, 0xc3]);
    }
}
