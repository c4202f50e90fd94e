//! Relatives of the gamma function: its logarithmic derivatives, zeta, and incomplete integrals.

use std::f64::consts::PI;

use libm::lgamma;

use super::{continued_fraction, series};

/// The Bernoulli numbers B2, B4, ..., B16.
const BERNOULLI: [f64; 8] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
];

/// The derivative of `lgamma`. NaN at its poles.
pub fn digamma(mut x: f64) -> f64 {
    if x == 0.0 {
        return f64::NEG_INFINITY;
    } else if x < 0.0 {
        let fraction = x - x.round();
        return if fraction == 0.0 {
            f64::NAN
        } else {
            digamma(1.0 - x) - PI / (PI * fraction).tan()
        };
    }
    let mut shift = 0.0;
    while x < 12.0 {
        shift += 1.0 / x;
        x += 1.0;
    }
    let z = 1.0 / (x * x);
    let terms = BERNOULLI.iter().enumerate().rev();
    let tail = terms.fold(0.0, |sum, (k, b)| (sum + b / (2 * k + 2) as f64) * z);
    x.ln() - 0.5 / x - tail - shift
}

/// The Hurwitz zeta function: the sum over `n >= 0` of `(q + n)^-x`.
pub fn zeta(x: f64, q: f64) -> f64 {
    if x == 1.0 {
        return f64::INFINITY;
    }
    if x < 1.0 || x.is_nan() || q.is_nan() {
        return f64::NAN;
    }
    if q <= 0.0 {
        if q == q.floor() {
            return if x % 2.0 == 0.0 { f64::INFINITY } else { f64::NAN };
        }
        if x != x.floor() {
            return f64::NAN;
        }
        // The terms below zero mirror the start of another zeta series, however many they are.
        let first_positive = q - q.floor();
        let sign = if x % 2.0 == 0.0 { 1.0 } else { -1.0 };
        return zeta(x, first_positive) + sign * (zeta(x, 1.0 - first_positive) - zeta(x, 1.0 - q));
    }
    // Euler-Maclaurin summation: leading terms directly, then the integral and its corrections.
    const DIRECT_TERMS: u8 = 16;
    let mut sum: f64 = (0..DIRECT_TERMS).map(|n| (q + f64::from(n)).powf(-x)).sum();
    let a = q + f64::from(DIRECT_TERMS);
    sum += a.powf(1.0 - x) / (x - 1.0);
    let power = a.powf(-x);
    if power == 0.0 {
        return sum;
    }
    sum += 0.5 * power;
    let mut factor = power * x / (2.0 * a);
    for (k, b) in BERNOULLI.iter().enumerate() {
        sum += b * factor;
        let n = (2 * k + 2) as f64;
        factor *= (x + n - 1.0) * (x + n) / (a * a * (n + 1.0) * (n + 2.0));
    }
    sum
}

/// The `n`th derivative of [`digamma`]. NaN unless `n` is a natural number.
pub fn polygamma(n: f64, x: f64) -> f64 {
    if n != n.floor() || n < 0.0 {
        f64::NAN
    } else if n == 0.0 {
        digamma(x)
    } else {
        let sign = if n % 2.0 == 0.0 { -1.0 } else { 1.0 };
        sign * lgamma(n + 1.0).exp() * zeta(n + 1.0, x)
    }
}

/// `x^a e^-x / gamma(a)`, the factor that both incomplete gamma functions share.
fn gamma_factor(a: f64, x: f64) -> f64 {
    (a * x.ln() - x - lgamma(a)).exp()
}

fn lower_gamma_series(a: f64, x: f64) -> f64 {
    let mut term = 1.0 / x;
    gamma_factor(a, x)
        * series(|n| {
            term *= x / (a + n);
            term
        })
}

fn upper_gamma_fraction(a: f64, x: f64) -> f64 {
    if x == f64::INFINITY {
        return 0.0;
    }
    let fraction = continued_fraction(x + 1.0 - a, |n| (n * (a - n), x + 2.0 * n + 1.0 - a));
    gamma_factor(a, x) / fraction
}

fn outside_gamma_domain(a: f64, x: f64) -> bool {
    !(x >= 0.0 && a > 0.0)
}

/// The regularised lower incomplete gamma function `P(a, x)`.
pub fn igamma(a: f64, x: f64) -> f64 {
    if x == 0.0 {
        0.0
    } else if outside_gamma_domain(a, x) {
        f64::NAN
    } else if x < a + 1.0 {
        lower_gamma_series(a, x)
    } else {
        1.0 - upper_gamma_fraction(a, x)
    }
}

/// The regularised upper incomplete gamma function `Q(a, x)`.
pub fn igammac(a: f64, x: f64) -> f64 {
    if outside_gamma_domain(a, x) {
        f64::NAN
    } else if x == 0.0 {
        1.0
    } else if x < a + 1.0 {
        1.0 - lower_gamma_series(a, x)
    } else {
        upper_gamma_fraction(a, x)
    }
}

/// The derivative of [`igamma`] with respect to `a`.
pub fn igamma_grad_a(a: f64, x: f64) -> f64 {
    if x == 0.0 {
        0.0
    } else if outside_gamma_domain(a, x) {
        f64::NAN
    } else if x == f64::INFINITY {
        0.0
    } else {
        gamma_factor(a, x) * igamma_grad_a_over_factor(a, x)
    }
}

/// The derivative of a Gamma(`alpha`, 1) `sample` with respect to `alpha`, at a fixed quantile.
pub fn gamma_sample_grad(alpha: f64, sample: f64) -> f64 {
    if sample == 0.0 {
        0.0
    } else if outside_gamma_domain(alpha, sample) {
        f64::NAN
    } else {
        -sample * igamma_grad_a_over_factor(alpha, sample)
    }
}

fn igamma_grad_a_over_factor(a: f64, x: f64) -> f64 {
    let factor_grad = x.ln() - digamma(a);
    if x < a + 1.0 {
        let (mut term, mut harmonic, mut grad) = (1.0 / x, 0.0, 0.0);
        let sum = series(|n| {
            term *= x / (a + n);
            harmonic += 1.0 / (a + n);
            grad -= term * harmonic;
            term
        });
        return sum * factor_grad + grad;
    }
    // The continued fraction of `Q`, evaluated from its tail together with its derivative.
    let depth = (120.0 + 12.0 * a.sqrt()).min(super::MAX_TERMS as f64) as usize;
    let (mut tail, mut grad) = (0.0, 0.0);
    for n in (1..=depth).rev().map(|n| n as f64) {
        let below = x + 2.0 * n + 1.0 - a + tail;
        tail = n * (a - n) / below;
        grad = (n - tail * (grad - 1.0)) / below;
    }
    let fraction = x + 1.0 - a + tail;
    ((grad - 1.0) / fraction - factor_grad) / fraction
}

/// The regularised incomplete beta function `I_x(a, b)`.
pub fn betainc(a: f64, b: f64, x: f64) -> f64 {
    if !(a > 0.0 && b > 0.0 && (0.0..=1.0).contains(&x)) {
        f64::NAN
    } else if x == 0.0 || x == 1.0 {
        x
    } else if x < (a + 1.0) / (a + b + 2.0) {
        beta_fraction(a, b, x, 1.0 - x)
    } else {
        1.0 - beta_fraction(b, a, 1.0 - x, x)
    }
}

fn beta_fraction(a: f64, b: f64, x: f64, complement: f64) -> f64 {
    let log_factor = lgamma(a + b) - lgamma(a) - lgamma(b) + a * x.ln() + b * complement.ln();
    let fraction = continued_fraction(1.0, |n| {
        let m = (n / 2.0).floor();
        let numerator = if n % 2.0 == 0.0 { m * (b - m) } else { -(a + m) * (a + b + m) };
        (numerator * x / ((a + n - 1.0) * (a + n)), 1.0)
    });
    log_factor.exp() / (a * fraction)
}
