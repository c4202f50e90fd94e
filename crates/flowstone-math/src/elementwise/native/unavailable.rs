//! Stands in for native code on systems that have no generator, where the interpreter runs everything.

use super::machine::{Instruction, Stream};

#[derive(Debug)]
pub(crate) enum Routine {}

impl Routine {
    pub(crate) fn new(_: &[Instruction], _: &[Stream]) -> Option<Routine> {
        None
    }

    pub(crate) unsafe fn run(&self, _: &[Stream], _: usize, _: usize) {
        match *self {}
    }
}
