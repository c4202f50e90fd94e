//! Inverses of the error function and of the normal distribution function.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2};

use libm::{erf, erfc};

/// The `x` for which `erf(x) = y`.
pub fn erfinv(y: f64) -> f64 {
    if y.abs() > 0.5 {
        return erfc_inverse_tail(1.0 - y.abs()).copysign(y);
    }
    let mut x = y / FRAC_2_SQRT_PI * (1.0 + PI / 12.0 * y * y);
    for _ in 0..3 {
        let step = (erf(x) - y) / (FRAC_2_SQRT_PI * (-x * x).exp());
        x -= step / (1.0 + x * step);
    }
    x
}

/// The quantile function of the standard normal distribution.
pub fn ndtri(p: f64) -> f64 {
    if p < 0.25 {
        -SQRT_2 * erfc_inverse_tail(2.0 * p)
    } else if p > 0.75 {
        SQRT_2 * erfc_inverse_tail(2.0 * (1.0 - p))
    } else {
        SQRT_2 * erfinv(2.0 * p - 1.0)
    }
}

/// Solves `erfc(x) = q` for `q <= 0.5`, by Halley's method from an asymptotic guess.
fn erfc_inverse_tail(q: f64) -> f64 {
    if q == 0.0 {
        return f64::INFINITY;
    }
    let t = (-2.0 * (q.ln() - 2f64.ln())).sqrt();
    // Abramowitz and Stegun 26.2.22.
    let mut x = (t - (2.30753 + 0.27061 * t) / (1.0 + t * (0.99229 + 0.04481 * t))) / SQRT_2;
    for _ in 0..4 {
        let step = (q - erfc(x)) / (FRAC_2_SQRT_PI * (-x * x).exp());
        if step.is_finite() {
            x -= step / (1.0 + x * step);
        }
    }
    x
}
