//! The registers that hold values between a node and its consumers.

use flowstone_tensor::Tensor;

/// What a slot holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    /// A tensor.
    Live,
    /// A reference: the tensor is the handle of a V1 variable.
    Ref,
    /// A value that shares a V1 variable's storage: the tensor holds an `Alias`.
    Alias,
    /// A dead token, from a branch that wasn't taken.
    Dead,
    /// Nothing yet.
    #[default]
    Pending,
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
    #[inline]
    pub(crate) fn take(&mut self) -> Tensor {
        if self.uses == 1 { std::mem::take(&mut self.tensor) } else { self.tensor.clone() }
    }
}
