//! Scalar special functions in double precision, with TensorFlow's values outside their domains.

mod bessel;
mod gamma;
mod integrals;
mod normal;

pub use bessel::*;
pub use gamma::*;
pub use integrals::*;
pub use normal::*;

/// Series and continued fractions stop here if they have not converged.
const MAX_TERMS: usize = 20_000;

/// The Euler-Mascheroni constant.
const EULER: f64 = 0.577_215_664_901_532_9;

/// Evaluates `b0 + a1 / (b1 + a2 / (b2 + ...))` by Lentz's method; `term(n)` gives `(an, bn)`.
fn continued_fraction(b0: f64, term: impl Fn(f64) -> (f64, f64)) -> f64 {
    let nonzero = |x: f64| if x.abs() < 1e-300 { 1e-300 } else { x };
    let mut value = nonzero(b0);
    let (mut c, mut d) = (value, 0.0);
    for n in 1..MAX_TERMS {
        let (a, b) = term(n as f64);
        d = 1.0 / nonzero(b + a * d);
        c = nonzero(b + a / c);
        value *= c * d;
        if (c * d - 1.0).abs() <= f64::EPSILON || value.is_nan() {
            break;
        }
    }
    value
}

/// Sums `term(0) + term(1) + ...` until the terms no longer matter.
fn series(mut term: impl FnMut(f64) -> f64) -> f64 {
    let mut sum = 0.0;
    for n in 0..MAX_TERMS {
        let next = term(n as f64);
        sum += next;
        if (n > 0 && next.abs() <= sum.abs() * 1e-17) || sum.is_nan() {
            break;
        }
    }
    sum
}

#[cfg(test)]
mod tests;
