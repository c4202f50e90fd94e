//! The elements in a queue, kept so that they leave in its kind's order.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

use flowstone_math::random::{Philox, Sampler};
use flowstone_runtime::prelude::*;

use super::spec::Kind;
use crate::{Tuple, batch};

pub(crate) enum Store {
    Fifo(VecDeque<Tuple>),
    Shuffled(Vec<Tuple>, Sampler),
    /// The standard heap breaks ties as TensorFlow's does, which a test pins.
    Ranked(BinaryHeap<Ranked>),
}

/// An element and its priority. The heap's greatest is the one with the lowest number.
pub(crate) struct Ranked(i64, Tuple);

impl Ord for Ranked {
    fn cmp(&self, other: &Ranked) -> Ordering {
        other.0.cmp(&self.0)
    }
}

impl PartialOrd for Ranked {
    fn partial_cmp(&self, other: &Ranked) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ranked {
    fn eq(&self, other: &Ranked) -> bool {
        self.0 == other.0
    }
}

impl Eq for Ranked {}

impl Store {
    pub(super) fn new(kind: Kind) -> Store {
        match kind {
            Kind::Fifo | Kind::Padding => Store::Fifo(VecDeque::new()),
            Kind::Shuffle { seeds: (seed, seed2), .. } => {
                Store::Shuffled(vec![], Sampler::new(Philox::from_seeds(seed, seed2)))
            }
            Kind::Priority => Store::by_priority(),
        }
    }

    /// A store ordered by each tuple's first component, an int64 scalar.
    pub(crate) fn by_priority() -> Store {
        Store::Ranked(BinaryHeap::new())
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Store::Fifo(elements) => elements.len(),
            Store::Shuffled(elements, _) => elements.len(),
            Store::Ranked(elements) => elements.len(),
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, tuple: Tuple) -> Result<()> {
        match self {
            Store::Fifo(elements) => {
                if elements.len() == elements.capacity() {
                    batch::make_room::<Tuple>(elements.len() * 2, || elements.try_reserve(1))?;
                }
                elements.push_back(tuple);
            }
            Store::Shuffled(elements, _) => batch::push(elements, tuple)?,
            Store::Ranked(elements) => {
                if elements.len() == elements.capacity() {
                    batch::make_room::<Ranked>(elements.len() * 2, || elements.try_reserve(1))?;
                }
                elements.push(Ranked(*tuple[0].item()?, tuple));
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Tuple> {
        match self {
            Store::Fifo(elements) => elements.pop_front(),
            Store::Shuffled(elements, _) if elements.is_empty() => None,
            Store::Shuffled(elements, random) => {
                Some(elements.swap_remove(random.next_u32() as usize % elements.len()))
            }
            Store::Ranked(elements) => elements.pop().map(|ranked| ranked.1),
        }
    }

    /// Returns elements that were popped in this order, so that they are the next to leave.
    pub(super) fn restore(&mut self, taken: &mut Vec<Tuple>) {
        let taken = taken.drain(..).rev();
        match self {
            Store::Fifo(elements) => taken.for_each(|tuple| elements.push_front(tuple)),
            Store::Shuffled(elements, _) => elements.extend(taken),
            Store::Ranked(_) => debug_assert_eq!(taken.len(), 0, "sorted batches are taken whole"),
        }
    }
}
