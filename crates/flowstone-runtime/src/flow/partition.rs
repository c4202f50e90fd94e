//! [`Partition`]: disjoint sets of indices, for grouping nodes.

/// The indices below a count, each in one set.
pub struct Partition {
    leaders: Vec<usize>,
}

impl Partition {
    /// Each index starts alone.
    pub fn new(count: usize) -> Partition {
        Partition { leaders: (0..count).collect() }
    }

    /// The index that stands for a member's set.
    pub fn leader(&mut self, mut member: usize) -> usize {
        while self.leaders[member] != member {
            self.leaders[member] = self.leaders[self.leaders[member]];
            member = self.leaders[member];
        }
        member
    }

    /// Makes two sets one, which keeps the leader of `b`.
    pub fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.leader(a), self.leader(b));
        self.leaders[a] = b;
    }
}
