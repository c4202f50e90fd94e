//! The Philox 4x32-10 generator of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

use std::hash::{BuildHasher, RandomState};

use crate::simd::multiversion;

const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
const ROUNDS: usize = 10;
/// Blocks computed side by side, so that the compiler can vectorise across them.
const BATCH: usize = 32;

/// A position in a random stream. Each step of the counter yields one block of four words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Philox {
    /// Selects the stream.
    pub key: u64,
    /// The index of the next block.
    pub counter: u128,
}

/// 64 unpredictable bits, for generators that were given no seed.
pub fn entropy() -> u64 {
    // The process id keeps the children of a fork apart.
    RandomState::new().hash_one(std::process::id())
}

impl Philox {
    /// The stream that TensorFlow derives from two seeds.
    pub fn new(seed: u64, seed2: u64) -> Self {
        Self { key: seed, counter: u128::from(seed2) << 64 }
    }

    /// The stream for an op's `seed` and `seed2`: unpredictable when both are zero.
    pub fn from_seeds(seed: i64, seed2: i64) -> Self {
        match (seed, seed2) {
            (0, 0) => Self::new(entropy(), entropy()),
            _ => Self::new(seed as u64, seed2 as u64),
        }
    }

    /// The stream of a stateless op, whose seeds are scrambled first so that neighbours differ.
    pub fn scrambled(seed: u64, seed2: u64) -> Self {
        let counter = u128::from(seed) | u128::from(seed2) << 64;
        let mixed = Self { key: 0x0246_1e29_3ec8_f720, counter }.next_block().map(u64::from);
        Self::new(mixed[0] | mixed[1] << 32, mixed[2] | mixed[3] << 32)
    }

    /// Moves on by `blocks` blocks.
    pub fn skip(&mut self, blocks: u64) {
        self.counter = self.counter.wrapping_add(u128::from(blocks));
    }

    /// A copy that is `blocks` blocks further on.
    #[must_use]
    pub fn skipped(mut self, blocks: u64) -> Self {
        self.skip(blocks);
        self
    }

    /// The next four words.
    pub fn next_block(&mut self) -> [u32; 4] {
        let block = encrypt(words(self.counter), self.key);
        self.skip(1);
        block
    }

    /// Fills `blocks` as repeated calls of [`next_block`](Self::next_block) would, but faster.
    pub fn next_blocks(&mut self, blocks: &mut [[u32; 4]]) {
        let (batches, rest) = blocks.as_chunks_mut::<BATCH>();
        for batch in batches {
            if (self.counter as u32).checked_add(BATCH as u32).is_some() {
                encrypt_batch(words(self.counter), self.key, batch);
                self.skip(BATCH as u64);
            } else {
                batch.fill_with(|| self.next_block());
            }
        }
        rest.fill_with(|| self.next_block());
    }
}

fn words(counter: u128) -> [u32; 4] {
    [0, 32, 64, 96].map(|shift| (counter >> shift) as u32)
}

#[inline(always)]
fn round(block: [u32; 4], key: [u32; 2]) -> [u32; 4] {
    let first = MULTIPLIERS[0] * u64::from(block[0]);
    let second = MULTIPLIERS[1] * u64::from(block[2]);
    [
        (second >> 32) as u32 ^ block[1] ^ key[0],
        second as u32,
        (first >> 32) as u32 ^ block[3] ^ key[1],
        first as u32,
    ]
}

#[inline(always)]
fn encrypt(mut block: [u32; 4], key: u64) -> [u32; 4] {
    let mut key = [key as u32, (key >> 32) as u32];
    for _ in 0..ROUNDS {
        block = round(block, key);
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    block
}

multiversion! {
    /// Encrypts consecutive counters, whose lowest word must not wrap.
    fn encrypt_batch<V>(first: [u32; 4], key: u64, blocks: &mut [[u32; 4]; BATCH]) {
        for (offset, block) in blocks.iter_mut().enumerate() {
            *block = encrypt([first[0].wrapping_add(offset as u32), first[1], first[2], first[3]], key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_test_vectors() {
        let cases = [
            (0, 0, [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]),
            (u64::MAX, u128::MAX, [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]),
        ];
        for (key, counter, expected) in cases {
            assert_eq!(Philox { key, counter }.next_block(), expected);
        }
    }

    #[test]
    fn batches_equal_single_blocks_across_a_carry() {
        let mut single = Philox { key: 7, counter: u128::from(u32::MAX) - 50 };
        let mut batched = single;
        let mut blocks = [[0; 4]; 135];
        batched.next_blocks(&mut blocks);
        assert_eq!(blocks, std::array::from_fn(|_| single.next_block()));
        assert_eq!(batched, single);
    }

    #[test]
    fn only_two_zero_seeds_are_unpredictable() {
        assert_eq!(Philox::from_seeds(0, 1), Philox::from_seeds(0, 1));
        assert_ne!(Philox::from_seeds(0, 0), Philox::from_seeds(0, 0));
    }
}
