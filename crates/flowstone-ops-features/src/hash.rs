//! TensorFlow's string hashes. Trained models depend on every bit of them.

use std::hash::Hasher;

const K0: u64 = 0xc3a5_c85c_97cb_3127;
const K1: u64 = 0xb492_b66f_be98_f273;
const K2: u64 = 0x9ae1_6a3b_2f90_404f;
const MURMUR: u64 = 0xc6a4_a793_5bd1_e995;

/// Sums with wrapping.
fn sum<const N: usize>(terms: [u64; N]) -> u64 {
    terms.into_iter().fold(0, u64::wrapping_add)
}

fn mix(value: u64) -> u64 {
    value ^ (value >> 47)
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("eight bytes remain"))
}

fn half_word(bytes: &[u8], at: usize) -> u64 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("four bytes remain")).into()
}

fn merge(u: u64, v: u64, multiplier: u64) -> u64 {
    let a = mix((u ^ v).wrapping_mul(multiplier));
    mix((v ^ a).wrapping_mul(multiplier)).wrapping_mul(multiplier)
}

/// FarmHash's `Fingerprint64`.
pub(crate) fn fingerprint(bytes: &[u8]) -> u64 {
    let len = bytes.len();
    let multiplier = K2.wrapping_add(2 * len as u64);
    match len {
        0 => K2,
        1..4 => {
            let y = u64::from(bytes[0]) + (u64::from(bytes[len / 2]) << 8);
            let z = len as u64 + (u64::from(bytes[len - 1]) << 2);
            mix(y.wrapping_mul(K2) ^ z.wrapping_mul(K0)).wrapping_mul(K2)
        }
        4..8 => {
            merge(len as u64 + (half_word(bytes, 0) << 3), half_word(bytes, len - 4), multiplier)
        }
        8..=16 => {
            let (a, b) = (word(bytes, 0).wrapping_add(K2), word(bytes, len - 8));
            let c = b.rotate_right(37).wrapping_mul(multiplier).wrapping_add(a);
            merge(c, a.rotate_right(25).wrapping_add(b).wrapping_mul(multiplier), multiplier)
        }
        17..=64 => {
            let round = |[a, b, c, d]: [u64; 4], addend: u64| {
                let y = sum([a.wrapping_add(b).rotate_right(43), c.rotate_right(30), d]);
                (y, merge(y, sum([a, b.wrapping_add(addend).rotate_right(18), c]), multiplier))
            };
            let a = word(bytes, 0).wrapping_mul(if len <= 32 { K1 } else { K2 });
            let (c, d) = (
                word(bytes, len - 8).wrapping_mul(multiplier),
                word(bytes, len - 16).wrapping_mul(K2),
            );
            let (y, z) = round([a, word(bytes, 8), c, d], K2);
            if len <= 32 {
                return z;
            }
            let tail = |seed: u64, back: usize| {
                seed.wrapping_add(word(bytes, len - back)).wrapping_mul(multiplier)
            };
            round(
                [
                    word(bytes, 16).wrapping_mul(multiplier),
                    word(bytes, 24),
                    tail(y, 32),
                    tail(z, 24),
                ],
                a,
            )
            .1
        }
        _ => long_fingerprint(bytes),
    }
}

/// The state of a fingerprint of more than 64 bytes.
struct Blocks {
    x: u64,
    y: u64,
    z: u64,
    v: (u64, u64),
    w: (u64, u64),
}

impl Blocks {
    fn absorb(&mut self, block: &[u8], multiplier: u64, scale: u64) {
        let half = |at: usize, a: u64, b: u64| {
            let [first, second, third, last] =
                [0, 8, 16, 24].map(|offset| word(block, at + offset));
            let start = a.wrapping_add(first);
            let total = sum([start, second, third]);
            (
                total.wrapping_add(last),
                sum([sum([b, start, last]).rotate_right(21), total.rotate_right(44), start]),
            )
        };
        let Blocks { x, y, z, v, w } = *self;
        let x = sum([x, y, v.0, word(block, 8)]).rotate_right(37).wrapping_mul(multiplier)
            ^ w.1.wrapping_mul(scale);
        let y = sum([y, v.1, word(block, 48)]).rotate_right(42).wrapping_mul(multiplier);
        let y = sum([y, v.0.wrapping_mul(scale), word(block, 40)]);
        let z = z.wrapping_add(w.0).rotate_right(33).wrapping_mul(multiplier);
        let v = half(0, v.1.wrapping_mul(multiplier), x.wrapping_add(w.0));
        let w = half(32, z.wrapping_add(w.1), y.wrapping_add(word(block, 16)));
        *self = Blocks { x: z, y, z: x, v, w };
    }
}

fn long_fingerprint(bytes: &[u8]) -> u64 {
    const SEED: u64 = 81;
    let (len, y) = (bytes.len(), SEED.wrapping_mul(K1).wrapping_add(113));
    let z = mix(y.wrapping_mul(K2).wrapping_add(113)).wrapping_mul(K2);
    let mut state = Blocks {
        x: SEED.wrapping_mul(K2).wrapping_add(word(bytes, 0)),
        y,
        z,
        v: (0, 0),
        w: (0, 0),
    };
    // The last block is left for the ending even when it is whole.
    bytes[..len - 1].chunks_exact(64).for_each(|block| state.absorb(block, K1, 1));
    let multiplier = K1.wrapping_add((state.z & 0xff) << 1);
    state.w.0 = state.w.0.wrapping_add((len as u64 - 1) % 64);
    state.v.0 = state.v.0.wrapping_add(state.w.0);
    state.w.0 = state.w.0.wrapping_add(state.v.0);
    state.absorb(&bytes[len - 64..], multiplier, 9);
    let Blocks { x, y, z, v, w } = state;
    let first = sum([merge(v.0, w.0, multiplier), mix(y).wrapping_mul(K0), z]);
    merge(first, merge(v.1, w.1, multiplier).wrapping_add(x), multiplier)
}

fn murmur_round(state: u64, word: u64) -> u64 {
    (state ^ mix(word.wrapping_mul(MURMUR)).wrapping_mul(MURMUR)).wrapping_mul(MURMUR)
}

/// `FingerprintCat64`: the fingerprint of a pair of fingerprints.
pub(crate) fn concatenate(first: u64, second: u64) -> u64 {
    mix(mix(murmur_round(first ^ MURMUR, second)).wrapping_mul(MURMUR))
}

/// `Hash64`: MurmurHash64A with TensorFlow's seed.
pub(crate) fn murmur(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let start = 0xDE_CAFC_AFFE ^ (bytes.len() as u64).wrapping_mul(MURMUR);
    let mut state =
        words.iter().fold(start, |state, word| murmur_round(state, u64::from_le_bytes(*word)));
    if !rest.is_empty() {
        state = (state ^ rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
            .wrapping_mul(MURMUR);
    }
    mix(mix(state).wrapping_mul(MURMUR))
}

/// `Hash64Combine`.
pub(crate) fn combine(first: u64, second: u64) -> u64 {
    first ^ sum([second, 0x9e37_79b9_7f4a_7800, first << 10, first >> 4])
}

/// `StrongKeyedHash`: SipHash-2-4.
pub(crate) fn strong(key: [i64; 2], bytes: &[u8]) -> u64 {
    let mut hasher = siphasher::sip::SipHasher24::new_with_keys(key[0] as u64, key[1] as u64);
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected sums are those of TensorFlow's `StringToHashBucket` ops.
    #[test]
    fn every_length_up_to_600_hashes_as_in_tensorflow() {
        let bytes: Vec<u8> = (0..600).map(|at| (at * 131 + 7) as u8).collect();
        let hashes: [fn(&[u8]) -> u64; 3] = [fingerprint, murmur, |bytes| strong([1, 2], bytes)];
        let totals = hashes.map(|hash| {
            (0..600).map(|len| hash(&bytes[..len]) % i64::MAX as u64).fold(0, u64::wrapping_add)
        });
        assert_eq!(totals, [7784983932164663915, 4079770285681437098, 13976439907219699605]);
    }
}
