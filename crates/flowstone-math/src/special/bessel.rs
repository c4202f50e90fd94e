//! Modified Bessel functions of orders zero and one. `libm` has the ordinary ones.

use std::f64::consts::PI;

use super::series;

/// `exp(-|x|) I_order(|x|)`.
fn scaled_i(order: f64, x: f64) -> f64 {
    let x = x.abs();
    let mut term = 1.0;
    if x < 30.0 {
        let sum = series(|k| {
            term *= if k == 0.0 { (0.5 * x).powf(order) } else { 0.25 * x * x / (k * (k + order)) };
            term
        });
        return sum * (-x).exp();
    }
    let sum = series(|k| {
        if k > 0.0 {
            term *= ((2.0 * k - 1.0).powi(2) - 4.0 * order * order) / (8.0 * k * x);
        }
        term
    });
    sum / (2.0 * PI * x).sqrt()
}

/// `exp(x) K_order(x)`: the integral of `exp(x - x cosh t) cosh(order t)` over `t > 0`, for which
/// the trapezoid rule converges geometrically.
fn scaled_k(order: f64, x: f64) -> f64 {
    if x == 0.0 {
        return f64::INFINITY;
    } else if x < 0.0 || x.is_nan() {
        return f64::NAN;
    } else if x == f64::INFINITY {
        return 0.0;
    }
    let step = 0.2 / (1.0 + x).sqrt();
    let integrand = |t: f64| (-2.0 * x * (0.5 * t).sinh().powi(2)).exp() * (order * t).cosh();
    step * (series(|n| integrand(n * step)) - 0.5)
}

/// `I_0(x)`.
pub fn bessel_i0(x: f64) -> f64 {
    scaled_i(0.0, x) * x.abs().exp()
}

/// `exp(-|x|) I_0(x)`.
pub fn bessel_i0e(x: f64) -> f64 {
    scaled_i(0.0, x)
}

/// `I_1(x)`.
pub fn bessel_i1(x: f64) -> f64 {
    bessel_i1e(x) * x.abs().exp()
}

/// `exp(-|x|) I_1(x)`.
pub fn bessel_i1e(x: f64) -> f64 {
    scaled_i(1.0, x).copysign(x)
}

/// `K_0(x)`.
pub fn bessel_k0(x: f64) -> f64 {
    scaled_k(0.0, x) * (-x).exp()
}

/// `exp(x) K_0(x)`.
pub fn bessel_k0e(x: f64) -> f64 {
    scaled_k(0.0, x)
}

/// `K_1(x)`.
pub fn bessel_k1(x: f64) -> f64 {
    scaled_k(1.0, x) * (-x).exp()
}

/// `exp(x) K_1(x)`.
pub fn bessel_k1e(x: f64) -> f64 {
    scaled_k(1.0, x)
}
