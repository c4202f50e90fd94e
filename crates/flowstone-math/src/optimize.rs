//! The update rules of gradient-based optimisers, in one pass over a variable and its slots.

use num_complex::{Complex32, Complex64, ComplexFloat};
use num_traits::Zero;

use crate::pool;
use crate::simd::multiversion;

/// The most arrays that a rule updates: the variable and three slots.
pub const MAX_STATE: usize = 4;

/// An update rule. Each lists the slots that follow the variable, then its settings, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Rule {
    /// No slots; rate.
    Descent,
    /// No slots; rate, l1, l2.
    ProximalDescent,
    /// Mean squared gradient, mean squared update; rate, rho, epsilon.
    Adadelta,
    /// Sum of squares; rate, and perhaps epsilon.
    Adagrad { update_slots: bool },
    /// Sum, sum of squares; rate, l1, l2, step.
    AdagradDualAveraging,
    /// Sum of squares; rate, l1, l2.
    ProximalAdagrad,
    /// Sum of squares, linear term; rate, l1, l2, perhaps shrinkage, the rate's power.
    Ftrl { linear_times_rate: bool },
    /// Velocity; rate, momentum.
    Momentum { nesterov: bool },
    /// Velocity, which includes the rate; rate, momentum.
    KerasMomentum { nesterov: bool },
    /// Both moments; both decays' powers, rate, both decays, epsilon.
    Adam { nesterov: bool },
    /// As `Adam`, with a third slot for the largest second moment.
    AmsGrad,
    /// Mean, decayed maximum; the first decay's power, rate, both decays, epsilon.
    AdaMax,
    /// Mean square, velocity; rate, rho, momentum, epsilon.
    RmsProp,
    /// As `RmsProp`, after a first slot for the mean.
    CenteredRmsProp,
    /// Mean; rate, alpha, sign decay, beta.
    AddSign,
    /// Mean; rate, logarithm of the base, sign decay, beta.
    PowerSign,
}

/// A type that variables can have. Rules that compare numbers look only at the real part.
pub trait Weight: ComplexFloat + Default + Send + Sync {}

impl Weight for f32 {}
impl Weight for f64 {}
impl Weight for Complex32 {}
impl Weight for Complex64 {}

/// A routine that applies a rule on the calling thread; see [`update`].
pub type Update<T> = fn(Rule, &[T], [&mut [T]; MAX_STATE], &[T]);

/// Applies `update` on the pool. Unused entries of `state` are empty.
pub fn update_in_parallel<T: Weight>(
    update: Update<T>,
    rule: Rule,
    settings: &[T],
    mut state: [&mut [T]; MAX_STATE],
    gradient: &[T],
) {
    let slots = state.iter().filter(|array| !array.is_empty()).count();
    let tasks = pool::task_count(gradient.len(), 2 * slots);
    if tasks == 1 {
        return update(rule, settings, state, gradient);
    }
    let size = gradient.len().div_ceil(tasks).next_multiple_of(16);
    let mut chunks = state.each_mut().map(|array| array.chunks_mut(size));
    let mut next = || chunks.each_mut().map(|chunks| chunks.next().unwrap_or_default());
    let mut shares: Vec<_> = gradient.chunks(size).map(|gradient| (next(), gradient)).collect();
    pool::for_each_item(&mut shares, &|_, (state, gradient)| {
        update(rule, settings, std::mem::take(state), gradient);
    });
}

multiversion! {
    /// [`update`], vectorised.
    pub fn update_f32<V>(rule: Rule, settings: &[f32], state: [&mut [f32]; MAX_STATE], gradient: &[f32]) {
        update(rule, settings, state, gradient);
    }
}

/// Applies a rule. `settings` and `state` must be those that the rule lists.
#[inline(always)]
pub fn update<T: Weight>(rule: Rule, settings: &[T], state: [&mut [T]; MAX_STATE], gradient: &[T]) {
    let one = T::one();
    let [weights, first, second, third] = state;
    let mut padded = [T::zero(); 6];
    padded[..settings.len()].copy_from_slice(settings);
    // The loops are written out by a macro so that they take on the caller's instruction set.
    macro_rules! each {
        ($g:ident, $($value:ident in $array:ident),* => $body:block) => {{
            $(let $array = &mut $array[..gradient.len()];)*
            for (index, &$g) in gradient.iter().enumerate() {
                $(let mut $value = $array[index];)*
                $body
                $($array[index] = $value;)*
            }
        }};
    }
    match (rule, padded) {
        (Rule::Descent, [rate, ..]) => each!(g, w in weights => { w = w - g * rate; }),
        (Rule::ProximalDescent, [rate, l1, l2, ..]) => {
            each!(g, w in weights => { w = proximal_step(w, g, rate, l1, l2); })
        }
        (Rule::Adadelta, [rate, rho, epsilon, ..]) => {
            each!(g, w in weights, squares in first, steps in second => {
                squares = squares * rho + g * g * (one - rho);
                let step = (steps + epsilon).sqrt() / (squares + epsilon).sqrt() * g;
                w = w - step * rate;
                steps = steps * rho + step * step * (one - rho);
            })
        }
        (Rule::Adagrad { update_slots }, [rate, epsilon, ..]) => {
            each!(g, w in weights, squares in first => {
                squares = if update_slots { squares + g * g } else { squares };
                w = w - g * rate / (squares.sqrt() + epsilon);
            })
        }
        (Rule::AdagradDualAveraging, [rate, l1, l2, step, ..]) => {
            let weights = &mut weights[..gradient.len()];
            for (((w, sum), squares), &g) in weights.iter_mut().zip(first).zip(second).zip(gradient)
            {
                (*sum, *squares) = (*sum + g, *squares + g * g);
                *w = -rate * shrink(*sum, step * l1) / (l2 * step * rate + squares.sqrt());
            }
        }
        (Rule::ProximalAdagrad, [rate, l1, l2, ..]) => each!(g, w in weights, squares in first => {
            squares = squares + g * g;
            w = proximal_step(w, g, rate / squares.sqrt(), l1, l2);
        }),
        (Rule::Ftrl { linear_times_rate }, [rate, l1, l2, shrinkage, ..]) => {
            let two = one + one;
            let shrinkage = if settings.len() == 5 { two * shrinkage } else { T::zero() };
            let power = -settings[settings.len() - 1];
            let is_root = power == one / two;
            let (scale, divisor) = if linear_times_rate { (rate, one) } else { (one, rate) };
            each!(g, w in weights, squares in first, linear in second => {
                let old = squares;
                squares = squares + g * g;
                let (before, after) = match is_root {
                    true => (old.sqrt(), squares.sqrt()),
                    false => (old.powf(power.re()), squares.powf(power.re())),
                };
                linear = linear + ((g + shrinkage * w) * scale - (after - before) / divisor * w);
                let excess = shrink(linear, l1 * scale);
                let curvature = after / divisor + two * l2 * scale;
                w = if excess.is_zero() { excess } else { -excess / curvature };
            })
        }
        (Rule::Momentum { nesterov }, [rate, momentum, ..]) => {
            each!(g, w in weights, velocity in first => {
                velocity = velocity * momentum + g;
                w = w - if nesterov { g * rate + velocity * momentum * rate } else { velocity * rate };
            })
        }
        (Rule::KerasMomentum { nesterov }, [rate, momentum, ..]) => {
            each!(g, w in weights, velocity in first => {
                velocity = velocity * momentum - g * rate;
                w = w + if nesterov { velocity * momentum - g * rate } else { velocity };
            })
        }
        (Rule::Adam { nesterov }, [power1, power2, rate, beta1, beta2, epsilon]) => {
            let rate = rate * (one - power2).sqrt() / (one - power1);
            each!(g, w in weights, mean in first, square in second => {
                mean = mean + (g - mean) * (one - beta1);
                square = square + (g * g - square) * (one - beta2);
                let direction = if nesterov { g * (one - beta1) + beta1 * mean } else { mean };
                w = w - direction * rate / (square.sqrt() + epsilon);
            })
        }
        (Rule::AmsGrad, [power1, power2, rate, beta1, beta2, epsilon]) => {
            let rate = rate * (one - power2).sqrt() / (one - power1);
            each!(g, w in weights, mean in first, square in second, largest in third => {
                mean = mean + (g - mean) * (one - beta1);
                square = square + (g * g - square) * (one - beta2);
                largest = larger(largest, square);
                w = w - mean * rate / (largest.sqrt() + epsilon);
            })
        }
        (Rule::AdaMax, [power1, rate, beta1, beta2, epsilon, _]) => {
            each!(g, w in weights, mean in first, largest in second => {
                mean = mean + (g - mean) * (one - beta1);
                largest = larger(beta2 * largest, larger(g, -g));
                w = w - rate / (one - power1) * (mean / (largest + epsilon));
            })
        }
        (Rule::RmsProp, [rate, rho, momentum, epsilon, ..]) => {
            each!(g, w in weights, square in first, velocity in second => {
                square = square + (g * g - square) * (one - rho);
                velocity = velocity * momentum + g * rate / (square + epsilon).sqrt();
                w = w - velocity;
            })
        }
        (Rule::CenteredRmsProp, [rate, rho, momentum, epsilon, ..]) => {
            each!(g, w in weights, mean in first, square in second, velocity in third => {
                square = square + (g * g - square) * (one - rho);
                mean = mean + (g - mean) * (one - rho);
                velocity = velocity * momentum + g * rate / (square - mean * mean + epsilon).sqrt();
                w = w - velocity;
            })
        }
        (Rule::AddSign | Rule::PowerSign, [rate, base, decay, beta, ..]) => {
            let factor = |sign: T| match rule {
                Rule::AddSign => base + decay * sign,
                _ => (base * decay * sign).exp(),
            };
            let [against, neutral, along] = [-one, T::zero(), one].map(factor);
            each!(g, w in weights, mean in first => {
                mean = mean * beta + g * (one - beta);
                let agree = is_positive(g) == is_positive(mean);
                let factor = if agree { along } else { against };
                w = w - rate * if mean.is_zero() { neutral } else { factor } * g;
            })
        }
    }
}

#[inline(always)]
fn is_positive<T: Weight>(x: T) -> bool {
    x.re() > T::Real::zero()
}

#[inline(always)]
fn larger<T: Weight>(a: T, b: T) -> T {
    if a.re() < b.re() { b } else { a }
}

/// `x` moved towards zero by `amount`, stopping there.
#[inline(always)]
fn shrink<T: Weight>(x: T, amount: T) -> T {
    let amount = larger(amount, T::zero());
    if is_positive(x) { larger(x - amount, T::zero()) } else { -larger(-x - amount, T::zero()) }
}

#[inline(always)]
fn proximal_step<T: Weight>(weight: T, gradient: T, rate: T, l1: T, l2: T) -> T {
    shrink(weight - gradient * rate, rate * l1) / (T::one() + l2 * rate)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::for_each_isa;

    #[test]
    fn vectorised_and_parallel_updates_equal_plain_ones() {
        let settings = [0.9, 0.99, 0.01, 0.9, 0.99, 1e-8];
        let gradient: Vec<f32> = (0..40_001).map(|i| (i as f32).sin()).collect();
        let run = |apply: &dyn Fn([&mut [f32]; MAX_STATE])| {
            let [mut w, mut m, mut v] = [0.5, 0.1, 0.2].map(|x| vec![x; gradient.len()]);
            apply([&mut w, &mut m, &mut v, &mut []]);
            [w, m, v]
        };
        let rule = Rule::Adam { nesterov: false };
        let expected = run(&|state| update(rule, &settings, state, &gradient));
        let tuned =
            || run(&|state| update_in_parallel(update_f32, rule, &settings, state, &gradient));
        assert!(pool::with_threads(3, tuned) == expected);
        for_each_isa(|isa| assert!(tuned() == expected, "{isa:?}"));
    }
}
