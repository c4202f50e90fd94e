//! Distributions that are drawn by rejection, consuming the stream as TensorFlow does.

use num_traits::Float;

use super::{Philox, normal_pair_f64, unit_pair_f64};

/// Numbers that are made a block at a time and handed out from the block's end.
struct Reserve {
    convert: fn([u32; 4]) -> [f64; 2],
    spare: Option<f64>,
}

impl Reserve {
    fn of(convert: fn([u32; 4]) -> [f64; 2]) -> Self {
        Self { convert, spare: None }
    }

    fn next(&mut self, stream: &mut Philox) -> f64 {
        self.spare.take().unwrap_or_else(|| {
            let [first, last] = (self.convert)(stream.next_block());
            self.spare = Some(first);
            last
        })
    }
}

/// A gamma variate of unit scale, by the method of Marsaglia and Tsang. NaN unless `alpha > 0`.
pub fn gamma(mut stream: Philox, alpha: f64) -> f64 {
    let (mut uniform, mut normal) = (Reserve::of(unit_pair_f64), Reserve::of(normal_pair_f64));
    if (alpha - 1.0).abs() < f64::EPSILON {
        return -(1.0 - uniform.next(&mut stream)).ln();
    }
    if alpha.is_nan() || alpha < 0.0 {
        return f64::NAN;
    }
    let d = alpha + if alpha < 1.0 { 2.0 / 3.0 } else { -1.0 / 3.0 };
    let c = 1.0 / 3.0 / d.sqrt();
    loop {
        let x = normal.next(&mut stream);
        let cube = (1.0 + c * x).powi(3);
        if cube <= 0.0 {
            continue;
        }
        let (u, square) = (uniform.next(&mut stream), x * x);
        if u < 1.0 - 0.0331 * square * square
            || u.ln() < 0.5 * square + d * (1.0 - cube + cube.ln())
        {
            let boost = if alpha < 1.0 { uniform.next(&mut stream).powf(1.0 / alpha) } else { 1.0 };
            return d * cube * boost;
        }
    }
}

/// A Poisson variate: by Knuth's products for small rates, and else by Hörmann's PTRS.
pub fn poisson(mut stream: Philox, rate: f64) -> f64 {
    let mut reserve = Reserve::of(unit_pair_f64);
    let mut uniform = || reserve.next(&mut stream);
    if rate < 10.0 {
        let (limit, mut product, mut count) = ((-rate).exp(), uniform(), 0.0);
        while product > limit {
            product *= uniform();
            count += 1.0;
        }
        return count;
    }
    if !rate.is_finite() {
        return rate;
    }
    let b = 0.931 + 2.53 * rate.sqrt();
    let (a, inverse_alpha) = (-0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4));
    loop {
        let (u, v) = (uniform() - 0.5, uniform());
        let edge = 0.5 - u.abs();
        let k = ((2.0 * a / edge + b) * u + rate + 0.43).floor();
        if edge >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2.0) {
            return k;
        }
        let hat = (v * inverse_alpha / (a / (edge * edge) + b)).ln();
        let outside = k < 0.0 || (edge < 0.013 && v > edge);
        if !outside && hat <= k * rate.ln() - rate - libm::lgamma(k + 1.0) {
            return k;
        }
    }
}

/// The `index`th binomial variate of a stream: by waiting times when few successes are expected,
/// and else by Hörmann's BTRS.
pub fn binomial(stream: Philox, index: u64, count: f64, probability: f64) -> f64 {
    if count <= 0.0 || probability <= 0.0 {
        return 0.0;
    }
    if probability >= 1.0 {
        return count;
    }
    if probability > 0.5 {
        return count - binomial(stream, index, count, 1.0 - probability);
    }
    let (p, mean) = (probability, count * probability);
    if !mean.is_finite() {
        return mean;
    }
    let mut stream = stream.skipped(index * if mean < 10.0 { 42 } else { 256 });
    let mut reserve = Reserve::of(unit_pair_f64);
    let mut uniform = || reserve.next(&mut stream);
    if mean < 10.0 {
        let mut trials = 0.0;
        let within_count = |_: &u64| {
            trials += (uniform().ln() / (-p).ln_1p()).ceil();
            trials <= count
        };
        return (0..).take_while(within_count).count() as f64;
    }
    let deviation = (mean * (1.0 - p)).sqrt();
    let b = 1.15 + 2.53 * deviation;
    let (a, alpha) = (-0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * deviation);
    let mode = ((count + 1.0) * p).floor();
    let log_ways = |k: f64| -libm::lgamma(k + 1.0) - libm::lgamma(count - k + 1.0);
    loop {
        let (u, v) = (uniform() - 0.5, uniform());
        let edge = 0.5 - u.abs();
        let k = ((2.0 * a / edge + b) * u + mean + 0.5).floor();
        if edge >= 0.07 && v <= 0.92 - 4.2 / b {
            return k;
        }
        let hat = (v * alpha / (a / (edge * edge) + b)).ln();
        let density = log_ways(k) - log_ways(mode) + (k - mode) * (p / (1.0 - p)).ln();
        if (0.0..=count).contains(&k) && hat <= density {
            return k;
        }
    }
}

/// A normal distribution that is cut off at two bounds, drawn by Robert's method.
#[derive(Clone, Copy, Debug)]
pub struct TruncatedNormal {
    mean: f64,
    deviation: f64,
    low: f64,
    high: f64,
}

impl TruncatedNormal {
    /// How many candidates in a row may be rejected.
    pub const PATIENCE: usize = 1000;

    /// `None` unless the deviation is positive, `min < max`, and one of them is finite.
    pub fn new([mean, deviation, min, max]: [f64; 4]) -> Option<Self> {
        let valid = deviation > 0.0 && min < max && (min.is_finite() || max.is_finite());
        // Mirroring puts a lone bound, or the nearer of two on one side, at the low end.
        let mirrored = min == f64::NEG_INFINITY || max < mean;
        let (deviation, min, max) =
            if mirrored { (-deviation, max, min) } else { (deviation, min, max) };
        let (low, high) = ((min - mean) / deviation, (max - mean) / deviation);
        valid.then_some(Self { mean, deviation, low, high })
    }

    /// Fills `out`, given how a block becomes uniform and normal numbers; `None` if it gives up.
    pub fn fill<R: Float + Into<f64>, const N: usize>(
        &self,
        stream: &mut Philox,
        uniform: fn([u32; 4]) -> [R; N],
        normal: fn([u32; 4]) -> [R; N],
        out: &mut [f64],
    ) -> Option<()> {
        let Self { low, high, .. } = *self;
        let root = (low * low + 4.0).sqrt();
        let narrow = high - low < 2.0 * (0.5 + low * (low - root) / 4.0).exp() / (low + root);
        let mut draw = |convert: fn([u32; 4]) -> [R; N]| convert(stream.next_block()).map(R::into);
        let mut candidates = || -> Vec<Option<f64>> {
            if (low < -1.3 && high >= 0.0) || (high > 1.3 && low <= 0.0) {
                draw(normal).map(|z| (low..=high).contains(&z).then_some(z)).into()
            } else if narrow {
                let peak = low.max(0.0).powi(2);
                let places = draw(uniform).map(|u| u * (high - low) + low);
                let test = |(z, u): (f64, f64)| (u <= ((peak - z * z) / 2.0).exp()).then_some(z);
                places.into_iter().zip(draw(uniform)).map(test).collect()
            } else {
                let rate = (low + root) / 2.0;
                let test = |pair: &[f64]| {
                    let z = low - pair[0].ln() / rate;
                    (pair[1] <= (-(rate - z).powi(2) / 2.0).exp() && z < high).then_some(z)
                };
                draw(uniform).chunks(2).map(test).collect()
            }
        };
        let mut candidates = std::iter::repeat_with(&mut candidates).flatten();
        for value in out {
            let z = candidates.by_ref().take(Self::PATIENCE).flatten().next()?;
            *value = z * self.deviation + self.mean;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn means_and_variances_are_right() {
        type Draw = fn(Philox) -> f64;
        let cases: [(&str, Draw, f64, f64); 7] = [
            ("gamma 0.5", |s| gamma(s, 0.5), 0.5, 0.5),
            ("gamma 1", |s| gamma(s, 1.0), 1.0, 1.0),
            ("gamma 7", |s| gamma(s, 7.0), 7.0, 7.0),
            ("poisson 3", |s| poisson(s, 3.0), 3.0, 3.0),
            ("poisson 40", |s| poisson(s, 40.0), 40.0, 40.0),
            ("binomial 10", |s| binomial(s, 0, 10.0, 0.8), 8.0, 1.6),
            ("binomial 200", |s| binomial(s, 0, 200.0, 0.3), 60.0, 42.0),
        ];
        for (name, draw, mean, variance) in cases {
            let values: Vec<_> =
                (0..8000).map(|i| draw(Philox::new(1, 2).skipped(256 * i))).collect();
            let average =
                |f: &dyn Fn(f64) -> f64| values.iter().map(|&x| f(x)).sum::<f64>() / 8000.0;
            assert!((average(&|x| x) / mean - 1.0).abs() < 0.05, "{name}");
            assert!((average(&|x| (x - mean).powi(2)) / variance - 1.0).abs() < 0.12, "{name}");
        }
    }
}
