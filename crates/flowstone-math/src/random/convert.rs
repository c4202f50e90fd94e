//! From random bits to real numbers.

use std::f64::consts::TAU;

/// A number in `[0, 1)`, from the low 23 bits.
#[inline(always)]
pub fn unit_f32(bits: u32) -> f32 {
    f32::from_bits(1f32.to_bits() | bits & 0x7f_ffff) - 1.0
}

/// A number in `[0, 1)`, from 20 bits of `high` and all of `low`.
#[inline(always)]
pub fn unit_f64(high: u32, low: u32) -> f64 {
    f64::from_bits(1f64.to_bits() | u64::from(high & 0xf_ffff) << 32 | u64::from(low)) - 1.0
}

/// Two standard normal numbers, by the Box-Muller transform.
pub fn normal_pair_f32(radius_bits: u32, angle_bits: u32) -> [f32; 2] {
    let radius = (-2.0 * unit_f32(radius_bits).max(1e-7).ln()).sqrt();
    let (sin, cos) = ((TAU * f64::from(unit_f32(angle_bits))) as f32).sin_cos();
    [sin * radius, cos * radius]
}

/// Two standard normal numbers, by the Box-Muller transform.
pub fn normal_pair_f64(block: [u32; 4]) -> [f64; 2] {
    let radius = (-2.0 * unit_f64(block[0], block[1]).max(1e-7).ln()).sqrt();
    let (sin, cos) = (TAU * unit_f64(block[2], block[3])).sin_cos();
    [sin * radius, cos * radius]
}

/// Four standard normal numbers.
pub fn normal_block(block: [u32; 4]) -> [f32; 4] {
    let ([a, b], [c, d]) =
        (normal_pair_f32(block[0], block[1]), normal_pair_f32(block[2], block[3]));
    [a, b, c, d]
}

/// Two numbers in `[0, 1)`.
#[inline(always)]
pub fn unit_pair_f64(block: [u32; 4]) -> [f64; 2] {
    [unit_f64(block[0], block[1]), unit_f64(block[2], block[3])]
}
