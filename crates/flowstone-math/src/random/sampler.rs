//! Draws from a Philox stream one word at a time.

use super::{Philox, unit_f32, unit_f64};

/// A stream read word by word, for algorithms that don't know how many numbers they need.
#[derive(Clone, Debug)]
pub struct Sampler {
    stream: Philox,
    block: [u32; 4],
    used: usize,
}

impl Sampler {
    /// Starts at the stream's next block.
    pub fn new(stream: Philox) -> Self {
        Self { stream, block: [0; 4], used: 4 }
    }

    /// The next word.
    pub fn next_u32(&mut self) -> u32 {
        if self.used == 4 {
            (self.block, self.used) = (self.stream.next_block(), 0);
        }
        self.used += 1;
        self.block[self.used - 1]
    }

    /// The next two words, the low one first.
    pub fn next_u64(&mut self) -> u64 {
        u64::from(self.next_u32()) | u64::from(self.next_u32()) << 32
    }

    /// A number in `[0, 1)`.
    pub fn next_f32(&mut self) -> f32 {
        unit_f32(self.next_u32())
    }

    /// A number in `[0, 1)`, from two words.
    pub fn next_f64(&mut self) -> f64 {
        unit_f64(self.next_u32(), self.next_u32())
    }

    /// An unbiased number in `[0, limit)`, or 0 when `limit` is 0.
    pub fn below_u32(&mut self, limit: u32) -> u32 {
        unbiased(limit.into(), u32::MAX.into(), || self.next_u32().into()) as u32
    }

    /// An unbiased number in `[0, limit)`, or 0 when `limit` is 0.
    pub fn below_u64(&mut self, limit: u64) -> u64 {
        unbiased(limit, u64::MAX, || self.next_u64())
    }

    /// Permutes `items` as `RandomShuffle` does.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for index in 0..items.len().saturating_sub(1) {
            let offset = self.next_u32() as usize % (items.len() - index);
            items.swap(index, index + offset);
        }
    }
}

/// Rejects the few smallest draws, so that the rest divide evenly among the results.
fn unbiased(limit: u64, largest_draw: u64, mut draw: impl FnMut() -> u64) -> u64 {
    if limit == 0 || limit.is_power_of_two() {
        return draw() & limit.saturating_sub(1);
    }
    let surplus = largest_draw % limit + 1;
    loop {
        let value = draw();
        if value >= surplus {
            return value % limit;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_blocks_in_order() {
        let mut stream = Philox::new(1, 2);
        let mut sampler = Sampler::new(stream);
        let expected = [stream.next_block(), stream.next_block()].concat();
        assert_eq!((0..8).map(|_| sampler.next_u32()).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn bounded_draws_stay_in_range() {
        let mut sampler = Sampler::new(Philox::new(3, 4));
        for limit in [0, 1, 2, 3, 1000, u32::MAX] {
            assert!((0..50).all(|_| sampler.below_u32(limit) < limit.max(1)));
        }
    }
}
