//! Random numbers that equal TensorFlow's, bit for bit, given the same seeds.
//!
//! [`Philox`] is the counter-based generator, [`Sampler`] draws from it one number at a time, and
//! [`fill`] turns its stream into whole tensors.

mod convert;
pub mod distributions;
pub mod fill;
mod philox;
mod sampler;

pub use convert::{
    normal_block, normal_pair_f32, normal_pair_f64, unit_f32, unit_f64, unit_pair_f64,
};
pub use philox::{Philox, entropy};
pub use sampler::Sampler;
