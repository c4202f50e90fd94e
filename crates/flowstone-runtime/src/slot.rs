//! The registers that hold values between a node and its consumers.

use flowstone_tensor::{ResourceHandle, Result, Tensor, Variant};

use crate::Variable;
use crate::variable::Alias;

/// What a slot holds. The numbers are bits, so that one test covers all of a node's inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum State {
    /// A tensor.
    Live = 0,
    /// A reference: the tensor is the handle of a V1 variable.
    Ref = 1,
    /// A value that shares a V1 variable's storage: the tensor holds an `Alias`.
    Alias = 2,
    /// A dead token, from a branch that wasn't taken.
    Dead = 4,
    /// Nothing yet.
    #[default]
    Pending = 8,
}

/// One output of one node, in one iteration.
#[derive(Clone, Default)]
pub(crate) struct Slot {
    pub(crate) tensor: Tensor,
    /// How many reads are still to come. Zero pins a value that no read uses up.
    pub(crate) uses: u32,
    pub(crate) state: State,
}

impl Slot {
    pub(crate) fn live(tensor: Tensor, uses: u32) -> Slot {
        Slot { tensor, uses, state: State::Live }
    }

    /// The last reader gets the value by move, which is what lets buffers be forwarded.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Tensor {
        if self.uses == 1 { std::mem::take(&mut self.tensor) } else { self.tensor.clone() }
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, tensor: Tensor, state: State, uses: u32) {
        (self.state, self.uses) = (state, uses);
        if uses != 0 {
            self.tensor = tensor;
        }
    }

    #[inline]
    pub(crate) fn has_value(&self) -> bool {
        !matches!(self.state, State::Dead | State::Pending)
    }

    /// Counts one read, and frees the value after the last.
    #[inline(always)]
    pub(crate) fn release(&mut self) {
        if self.uses == 1 {
            self.tensor.free_buffer();
        }
        self.uses = self.uses.saturating_sub(1);
    }

    /// The value that a reference or an alias has now.
    pub(crate) fn read_variable(&self) -> Result<Tensor> {
        match self.state {
            State::Alias => self.tensor.item::<Variant>()?.get::<Alias>()?.read(),
            _ => self.tensor.item::<ResourceHandle>()?.get::<Variable>()?.read(),
        }
    }

    /// An alias of the variable behind a reference.
    pub(crate) fn alias(&self) -> Result<Tensor> {
        let variable = self.tensor.item::<ResourceHandle>()?.get()?;
        Ok(Variant::new(Alias::new(variable)?).into())
    }
}

/// Gives one slot's value and state to another that has been used up. It doesn't count the read.
#[inline(always)]
pub(crate) fn hand_on(slots: &mut [Slot], from: usize, to: usize, uses: u32) {
    let [source, target] = slots.get_disjoint_mut([from, to]).expect("two slots of the frame");
    (target.state, target.uses) = (source.state, uses);
    match source.uses {
        _ if uses == 0 || !source.has_value() => {}
        // Straight from memory to memory: a move through the stack takes three times as long.
        1 => std::mem::swap(&mut source.tensor, &mut target.tensor),
        _ => target.tensor = source.tensor.clone(),
    }
}
