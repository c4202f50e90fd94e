//! Functions defined by integrals: Dawson's, the exponential, Fresnel's and Spence's.

use std::f64::consts::{FRAC_PI_2, PI};

use num_complex::Complex64;

use super::{EULER, series};

/// The sum over `k` of `ratio(1) ... ratio(k) * weight(k)`.
fn product_series(ratio: impl Fn(f64) -> f64, weight: impl Fn(f64) -> f64) -> f64 {
    let mut product = 1.0;
    series(|k| {
        if k > 0.0 {
            product *= ratio(k);
        }
        product * weight(k)
    })
}

/// Dawson's integral.
pub fn dawsn(x: f64) -> f64 {
    let square = x * x;
    if square < 45.0 {
        x * (-square).exp() * product_series(|k| square / k, |k| 1.0 / (2.0 * k + 1.0))
    } else {
        0.5 / x * product_series(|k| (k - 0.5) / square, |_| 1.0)
    }
}

/// The exponential integral `Ei(x)`. NaN below zero, as in TensorFlow.
pub fn expint(x: f64) -> f64 {
    if x < 45.0 {
        EULER + x.ln() + x * product_series(|k| x / (k + 1.0), |k| 1.0 / (k + 1.0))
    } else {
        x.exp() / x * product_series(|k| k / x, |_| 1.0)
    }
}

/// The Fresnel integrals as `C(x) + i S(x)`.
fn fresnel(x: f64) -> Complex64 {
    let phase = FRAC_PI_2 * x * x;
    if x.abs() < 2.0 {
        let part = |odd: f64| {
            let ratio = |k: f64| -phase * phase / ((2.0 * k + odd - 1.0) * (2.0 * k + odd));
            product_series(ratio, |k| 1.0 / (4.0 * k + 2.0 * odd + 1.0))
        };
        return Complex64::new(x * part(0.0), x * phase * part(1.0));
    }
    let limit = Complex64::new(0.5, 0.5) * x.signum();
    if x.abs() > 1e16 {
        return limit;
    }
    // The continued fraction of the complementary error function, on the diagonal.
    let denominator = |n: f64| Complex64::new(4.0 * n + 1.0, -2.0 * phase);
    let tail = (1..=60)
        .rev()
        .map(f64::from)
        .fold(Complex64::ZERO, |tail, n| -(2.0 * n - 1.0) * 2.0 * n / (denominator(n) + tail));
    limit - x * Complex64::cis(phase) / (denominator(0.0) + tail)
}

/// The integral of `cos(pi t^2 / 2)` from zero to `x`.
pub fn fresnel_cos(x: f64) -> f64 {
    fresnel(x).re
}

/// The integral of `sin(pi t^2 / 2)` from zero to `x`.
pub fn fresnel_sin(x: f64) -> f64 {
    fresnel(x).im
}

/// Spence's function: the dilogarithm of `1 - x`.
pub fn spence(x: f64) -> f64 {
    const ZETA_2: f64 = PI * PI / 6.0;
    let dilogarithm = |z: f64| z * product_series(|_| z, |k| (k + 1.0).powi(-2));
    if x < 0.0 {
        f64::NAN
    } else if x == 0.0 {
        ZETA_2
    } else if x < 0.5 {
        ZETA_2 - x.ln() * (-x).ln_1p() - dilogarithm(x)
    } else if x <= 1.5 || x.is_nan() {
        dilogarithm(1.0 - x)
    } else {
        -0.5 * x.ln().powi(2) - spence(1.0 / x)
    }
}
