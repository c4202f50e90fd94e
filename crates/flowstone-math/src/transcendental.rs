//! Transcendental functions of `f32` vectors, within a few units in the last place.
//!
//! NaN gives NaN, and infinities give the function's limits. The coefficients are minimax fits of
//! the relative error, highest power first.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use crate::simd::{Arithmetic, Vector};

/// `ln 2` in two parts; the first is short enough to multiply exactly by any exponent.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = -2.121_944_4e-4;

#[inline(always)]
fn polynomial<V: Arithmetic, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

#[inline(always)]
fn clamp<V: Arithmetic>(x: V, low: f32, high: f32) -> V {
    x.clamp(V::splat(low), V::splat(high))
}

/// Adding this to a small number rounds it to an integer, which is left in the low bits with the
/// exponent bias added.
const ROUNDER: f32 = 12_582_912.0 + 127.0;

/// Splits `e^x` into `2^n (1 + fraction)`. Returns `n + ROUNDER`, and the fraction.
#[inline(always)]
fn split_exp<V: Arithmetic>(x: V) -> (V, V) {
    let rounded = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER));
    let n = rounded - V::splat(ROUNDER);
    let r = n.neg_mul_add(V::splat(LN_2_LOW), n.neg_mul_add(V::splat(LN_2_HIGH), x));
    let tail = polynomial(r, [0.001_390_131_3, 0.008_363_213, 0.041_666_854, 0.166_665_76, 0.5]);
    (rounded, tail.mul_add(r * r, r))
}

/// `e^x`. Results below the normal range are zero, as in TensorFlow's kernels.
#[inline(always)]
pub fn exp<V: Arithmetic>(x: V) -> V {
    let (rounded, fraction) = split_exp(clamp(x, -86.9, 89.0));
    // The power is applied in two steps because 2^128 is not a float.
    let half_power = (rounded - V::splat(1.0)).shift_left(23);
    let half = fraction.mul_add(half_power, half_power);
    V::select(x.lt(V::splat(-86.9)), V::zero(), half + half)
}

/// `e^x` for `x <= 0`, which is cheaper than [`exp`].
#[inline(always)]
pub fn exp_nonpositive<V: Arithmetic>(x: V) -> V {
    // At the bound, the exponent's bits are all zero, and so is the result.
    let (rounded, fraction) = split_exp(V::splat(-88.0).max(x));
    let power = rounded.shift_left(23);
    fraction.mul_add(power, power)
}

/// `e^x - 1`, accurate near zero.
#[inline(always)]
pub fn expm1<V: Arithmetic>(x: V) -> V {
    let (rounded, fraction) = split_exp(clamp(x, -20.0, 89.0));
    let half_power = (rounded - V::splat(1.0)).shift_left(23);
    let half = fraction.mul_add(half_power, half_power - V::splat(0.5));
    V::select(x.abs().lt(V::splat(1e-30)), x, half + half)
}

/// The natural logarithm.
#[inline(always)]
pub fn log<V: Arithmetic>(x: V) -> V {
    let subnormal = x.lt(V::splat(f32::MIN_POSITIVE));
    let normal = V::select(subnormal, x * V::splat(8_388_608.0), x);
    // Offsetting the bits puts the mantissa between the square roots of a half and of two.
    let low = V::splat(FRAC_1_SQRT_2);
    let bits = normal.int_add(V::splat(1.0).int_sub(low));
    let bias = V::select(subnormal, V::splat(150.0), V::splat(127.0));
    let n = bits.shift_right(23).int_to_float() - bias;
    let r = bits.and(V::splat_bits(0x007f_ffff)).int_add(low) - V::splat(1.0);
    let tail = polynomial(
        r,
        [
            -0.077_796_51,
            0.127_792_43,
            -0.131_143_45,
            0.141_959_19,
            -0.166_270_42,
            0.200_016_44,
            -0.250_007_8,
            0.333_333_25,
            -0.499_999_97,
        ],
    );
    let small = tail.mul_add(r * r, n * V::splat(LN_2_LOW)) + r;
    let finite = n.mul_add(V::splat(LN_2_HIGH), small);
    let outside = V::select(x.eq(V::zero()), V::splat(f32::NEG_INFINITY), V::splat(f32::NAN));
    V::select(x.gt(V::zero()), V::select(x.lt(V::splat(f32::INFINITY)), finite, x), outside)
}

/// `ln(1 + x)`, accurate near zero.
#[inline(always)]
pub fn log1p<V: Arithmetic>(x: V) -> V {
    let sum = x + V::splat(1.0);
    let exact = V::mask_or(sum.eq(V::splat(1.0)), x.eq(V::splat(f32::INFINITY)));
    // The ratio undoes the rounding of the sum.
    V::select(exact, x, log(sum) * (x / (sum - V::splat(1.0))))
}

/// The hyperbolic tangent. Its magnitude never exceeds one.
#[inline(always)]
pub fn tanh<V: Arithmetic>(x: V) -> V {
    // Past the fitted range the quotient grows beyond one, which the last clamp cuts off.
    let x = clamp(x, -12.0, 12.0);
    let z = x * x;
    let p = polynomial(z, [1.335_455_2e-8, 2.060_899_9e-5, 0.003_495_582_8, 0.133_810_2, 1.0]);
    let q = polynomial(z, [7.776_512e-7, 3.285_626_3e-4, 0.025_876_962, 0.467_143_36, 1.0]);
    clamp(x * p / q, -1.0, 1.0)
}

/// The logistic function `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid<V: Arithmetic>(x: V) -> V {
    let (one, e) = (V::splat(1.0), exp_nonpositive(x.or(V::splat(-0.0))));
    V::select(x.lt(V::zero()), e, one) / (one + e)
}

/// `ln(1 + e^x)`.
#[inline(always)]
pub fn softplus<V: Arithmetic>(x: V) -> V {
    V::zero().max(x) + log1p(exp_nonpositive(x.or(V::splat(-0.0))))
}

/// The error function. Its magnitude never exceeds one.
#[inline(always)]
pub fn erf<V: Arithmetic>(x: V) -> V {
    let x = clamp(x, -4.5, 4.5);
    let z = x * x;
    let slope = std::f32::consts::FRAC_2_SQRT_PI;
    let p = polynomial(
        z,
        [1.986_782e-6, 2.845_671_8e-4, 0.003_883_380_2, 0.053_101_856, 0.193_545_85, slope],
    );
    let q = polynomial(
        z,
        [3.742_024_3e-5, 0.001_185_580_9, 0.015_207_322, 0.115_350_33, 0.504_858_1, 1.0],
    );
    clamp(x * p / q, -1.0, 1.0)
}

/// `1 - erf(x)`, accurate for large `x`.
#[inline(always)]
pub fn erfc<V: Arithmetic>(x: V) -> V {
    let a = V::splat(10.0).min(x.abs());
    let p = polynomial(a, [0.032_798_316, 0.229_227_33, 0.731_622_04, 1.238_427_4, 1.0]);
    let q = polynomial(a, [0.058_132_805, 0.406_321_3, 1.325_402, 2.402_268_6, 2.366_807_2, 1.0]);
    // The square of the leading bits is exact, and the remainder needs only a short series.
    let high = a.and(V::splat_bits(0xffff_f000));
    let rest = polynomial((high - a) * (high + a), [1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let tail = exp_nonpositive(-(high * high)) * (rest * p / q);
    V::select(x.lt(V::zero()), V::splat(2.0) - tail, tail)
}

/// The sine.
#[inline(always)]
pub fn sin<V: Vector>(x: V) -> V {
    V::select(x.eq(V::zero()), x, wave(x, 0.0, f32::sin))
}

/// The cosine.
#[inline(always)]
pub fn cos<V: Vector>(x: V) -> V {
    wave(x, 1.0, f32::cos)
}

/// The sine of `x` plus `quarters` right angles. `exact` serves lanes too large to reduce here.
#[inline(always)]
fn wave<V: Vector>(x: V, quarters: f32, exact: fn(f32) -> f32) -> V {
    /// A right angle in parts, of which the first three multiply exactly by any count in range.
    const RIGHT_ANGLE: [f32; 4] =
        [201.0 / 128.0, 507.0 / 1_048_576.0, 337.0 / 1_073_741_824.0, 6.077_100_6e-11];
    const RANGE: f32 = 32_768.0;
    let turns = (x * V::splat(std::f32::consts::FRAC_2_PI)).round();
    let mut r = x;
    for part in RIGHT_ANGLE {
        r = turns.neg_mul_add(V::splat(part), r);
    }
    // Within an eighth of a turn, Taylor's series are already exact to the last place.
    let z = r * r;
    let odd = polynomial(z, [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0]);
    let even = polynomial(z, [1.0 / 40_320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);
    let quadrant = (turns + V::splat(quarters)).to_int();
    let is_even = quadrant.and(V::splat_bits(1)).shift_left(30).eq(V::zero());
    let sign = quadrant.shift_right(1).shift_left(31);
    let near = V::select(is_even, odd.mul_add(z * r, r), even).xor(sign);
    let is_far = x.abs().gt(V::splat(RANGE));
    if V::any(is_far) { V::select(is_far, V::load(&x.to_array().map(exact)), near) } else { near }
}
