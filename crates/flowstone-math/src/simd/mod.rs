//! Vectors of `f32` whose instruction set is chosen at run time.
//!
//! A routine is written once against [`Vector`] inside `multiversion!`, which compiles it for each
//! instruction set and calls the one that [`isa`] names. Everything that it calls with vectors must
//! be `#[inline(always)]`, closures included, or it is compiled without those instructions.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vector;

use std::sync::OnceLock;

// The vector types stay private to this crate, and only code that has checked `isa` names them.
// That is what makes their safe methods sound.
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
pub use vector::{Arithmetic, MAX_LANES, Vector};
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512 F, BW, DQ and VL: 16 lanes.
    Avx512,
    /// AVX2 with FMA: 8 lanes.
    Avx2,
    /// 64-bit Arm: 4 lanes.
    Neon,
    /// Plain Rust: 4 lanes.
    Portable,
}

impl Isa {
    /// Every instruction set, the preferred first.
    pub const ALL: [Isa; 4] = [Isa::Avx512, Isa::Avx2, Isa::Neon, Isa::Portable];

    /// The name that `FLOWSTONE_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Isa::Avx512 => "avx512",
            Isa::Avx2 => "avx2",
            Isa::Neon => "neon",
            Isa::Portable => "portable",
        }
    }

    /// The number of `f32` values in a vector.
    pub const fn lanes(self) -> usize {
        match self {
            Isa::Avx512 => 16,
            Isa::Avx2 => 8,
            Isa::Neon | Isa::Portable => 4,
        }
    }

    /// Whether this processor has the instructions.
    pub fn is_supported(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                Isa::Avx2.is_supported()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => true,
            other => other == Isa::Portable,
        }
    }
}

/// The instruction set that `FLOWSTONE_ISA` asks for, or why its value is unusable.
pub(crate) fn requested_isa() -> Result<Option<Isa>, String> {
    let Some(text) = std::env::var_os("FLOWSTONE_ISA").filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let supported = || Isa::ALL.into_iter().filter(|isa| isa.is_supported());
    supported().find(|isa| text == isa.name()).map(Some).ok_or_else(|| {
        let names = supported().map(Isa::name).collect::<Vec<_>>().join(", ");
        format!("FLOWSTONE_ISA must be one that this processor supports ({names}), but is {text:?}")
    })
}

/// The instruction set in use: the best that is supported, unless `FLOWSTONE_ISA` names another.
#[inline]
pub fn isa() -> Isa {
    static CHOSEN: OnceLock<Isa> = OnceLock::new();
    #[cfg(test)]
    if let Some(isa) = UNDER_TEST.get() {
        return isa;
    }
    *CHOSEN.get_or_init(|| {
        let best = || Isa::ALL.into_iter().find(|isa| isa.is_supported());
        requested_isa().ok().flatten().or_else(best).unwrap_or(Isa::Portable)
    })
}

/// Asks for the cache line at `address`, which need not be valid, to be brought to the first level.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Like [`prefetch`], but to the second level, for data that is needed later.
#[inline(always)]
pub(crate) fn prefetch_far(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
thread_local! {
    static UNDER_TEST: std::cell::Cell<Option<Isa>> = const { std::cell::Cell::new(None) };
}

/// Runs `test` on one thread under each instruction set that this processor supports.
#[cfg(test)]
pub(crate) fn for_each_isa(mut test: impl FnMut(Isa)) {
    for isa in Isa::ALL.into_iter().filter(|isa| isa.is_supported()) {
        UNDER_TEST.set(Some(isa));
        crate::pool::with_threads(1, || test(isa));
    }
    UNDER_TEST.set(None);
}

/// Defines a function whose body sees the chosen [`Vector`] type under the name in angle brackets.
///
/// `multiversion! { pub fn scale<V>(data: &mut [f32], by: f32) { .. } }` defines `scale(data, by)`.
/// Further generics go in square brackets: `fn map<V>[F: Function](..)` defines `map::<F>(..)`.
macro_rules! multiversion {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident<$vector:ident>$([$($generic:ident: $bound:path),*])?(
            $($argument:ident: $type:ty),* $(,)?
        ) $(-> $output:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $visibility fn $name<$($($generic: $bound),*)?>($($argument: $type),*) $(-> $output)? {
            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters, reason = "some bodies are left to the autovectoriser")]
            fn body<$vector: $crate::simd::Vector, $($($generic: $bound),*)?>(
                $($argument: $type),*
            ) $(-> $output)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")]
            fn avx512<$($($generic: $bound),*)?>($($argument: $type),*) $(-> $output)? {
                body::<$crate::simd::Avx512, $($($generic),*)?>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2<$($($generic: $bound),*)?>($($argument: $type),*) $(-> $output)? {
                body::<$crate::simd::Avx2, $($($generic),*)?>($($argument),*)
            }

            #[inline(never)]
            fn portable<$($($generic: $bound),*)?>($($argument: $type),*) $(-> $output)? {
                body::<$crate::simd::Portable, $($($generic),*)?>($($argument),*)
            }

            match $crate::simd::isa() {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: `isa` names only instruction sets that the processor supports.
                $crate::simd::Isa::Avx512 => unsafe { avx512::<$($($generic),*)?>($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: as above.
                $crate::simd::Isa::Avx2 => unsafe { avx2::<$($($generic),*)?>($($argument),*) },
                #[cfg(target_arch = "aarch64")]
                $crate::simd::Isa::Neon => body::<$crate::simd::Neon, $($($generic),*)?>($($argument),*),
                _ => portable::<$($($generic),*)?>($($argument),*),
            }
        }
    };
}
pub(crate) use multiversion;

#[cfg(test)]
mod tests {
    use super::*;

    fn check_lanes<V: Vector>(name: &str, got: V, want: impl Fn(usize) -> f32) {
        for (lane, got) in got.to_array()[..V::LANES].iter().enumerate() {
            assert_eq!(got.to_bits(), want(lane).to_bits(), "{name}, lane {lane} of {:?}", isa());
        }
    }

    multiversion! {
        fn check_operations<V>(x: &[f32], y: &[f32]) {
            let (a, b) = (V::load(x), V::load(y));
            let bits = |i: usize| x[i].to_bits();
            check_lanes("arithmetic", -(a + b) * a / b - a, |i| -(x[i] + y[i]) * x[i] / y[i] - x[i]);
            check_lanes("mul_add", a.mul_add(b, a), |i| x[i] * y[i] + x[i]);
            check_lanes("neg_mul_add", a.neg_mul_add(b, a), |i| x[i] - x[i] * y[i]);
            check_lanes("min", a.min(b), |i| x[i].min(y[i]));
            check_lanes("max of NaN", V::splat(f32::NAN).max(b), |i| y[i]);
            check_lanes("sqrt", a.abs().sqrt(), |i| x[i].abs().sqrt());
            check_lanes("round", a.round(), |i| x[i].round_ties_even());
            check_lanes("floor", a.floor(), |i| x[i].floor());
            check_lanes("ceil", a.ceil(), |i| x[i].ceil());
            check_lanes("select", V::select(a.lt(b), a, b), |i| x[i].min(y[i]));
            check_lanes("shifts", a.shift_right(23).shift_left(3), |i| f32::from_bits(bits(i) >> 23 << 3));
            check_lanes("integers", a.to_int().int_add(V::splat_bits(2)).int_to_float(), |i| {
                x[i].round_ties_even() + 2.0
            });
            assert_eq!(V::mask_bits(V::mask_or(a.is_nan(), a.eq(V::splat(x[1])))), 0b10);
            assert_eq!(a.sum(), x[..V::LANES].iter().sum::<f32>());
            assert_eq!((a.reduce_min(), a.reduce_max()), (x[0], x[V::LANES - 1]));
            let mut square = std::array::from_fn(|row| a + V::splat(100.0 * row as f32));
            V::transpose(&mut square);
            check_lanes("transpose", square[3], |row| x[3] + 100.0 * row as f32);
            for len in 0..=V::LANES {
                check_lanes("partial", V::load_partial(&x[..len]), |i| if i < len { x[i] } else { 0.0 });
                let mut stored = [9.0; MAX_LANES + 1];
                a.store_partial(&mut stored[..len]);
                assert_eq!((&stored[..len], stored[len]), (&x[..len], 9.0));
            }
        }
    }

    #[test]
    fn every_instruction_set_agrees_with_scalar_code() {
        let x: Vec<f32> = (0..16).map(|i| i as f32 * 1.25 - 3.5).collect();
        let y: Vec<f32> = (0..16).map(|i| 4.5 - i as f32).collect();
        for_each_isa(|_| check_operations(&x, &y));
    }
}
