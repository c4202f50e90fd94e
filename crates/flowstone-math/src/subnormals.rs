//! Treats subnormal floats as zero, as TensorFlow's kernels do.
//!
//! Many processors take a hundred cycles over each one, and decaying gradients and pruned weights
//! hold them by the million.

/// Runs `body` with the calling thread's subnormal operands and results flushed to zero.
#[inline]
pub fn flushed<R>(body: impl FnOnce() -> R) -> R {
    struct Restore(u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            control::write(self.0);
        }
    }
    let before = control::read();
    let _restore = (before & control::FLUSH != control::FLUSH).then(|| {
        control::write(before | control::FLUSH);
        Restore(before)
    });
    body()
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    /// Flush to zero, and denormals are zero.
    pub(super) const FLUSH: u64 = 0x8040;

    #[inline]
    pub(super) fn read() -> u64 {
        let mut bits = 0u32;
        // SAFETY: it writes four bytes to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits.into()
    }

    #[inline]
    pub(super) fn write(bits: u64) {
        // SAFETY: only the flushing bits change, and no memory access depends on a subnormal.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(bits as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub(super) const FLUSH: u64 = 1 << 24;

    #[inline]
    pub(super) fn read() -> u64 {
        let bits;
        // SAFETY: it only reads the control register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    #[inline]
    pub(super) fn write(bits: u64) {
        // SAFETY: only the flushing bit changes, and no memory access depends on a subnormal.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub(super) const FLUSH: u64 = 0;

    pub(super) fn read() -> u64 {
        0
    }

    pub(super) fn write(_: u64) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn flushes_inside_and_restores_the_callers_mode() {
        let half_of_least = || black_box(black_box(f32::MIN_POSITIVE) * 0.5).to_bits();
        assert_eq!(flushed(|| (flushed(half_of_least), half_of_least())), (0, 0));
        assert_eq!(half_of_least(), 1 << 22);
    }
}
