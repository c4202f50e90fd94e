//! Numerical routines over slices, and Flowstone's thread pool.

pub mod broadcast;
pub mod elementwise;
pub mod fused;
pub mod pool;
pub mod reduce;
pub mod simd;
pub mod softmax;
pub mod special;
pub mod transcendental;
pub mod transpose;

/// Checks `FLOWSTONE_THREADS` and `FLOWSTONE_ISA`. The routines here ignore an unusable value, so
/// whoever can report an error should call this first.
pub fn check_environment() -> Result<(), String> {
    pool::requested_threads()?;
    simd::requested_isa().map(drop)
}
