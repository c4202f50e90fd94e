//! Flowstone's matrix product, convolution, pooling, normalisation and recurrent ops.

#![forbid(unsafe_code)]

mod batch_matmul;
mod batch_norm;
mod conv;
mod data_format;
mod dilation;
mod einsum;
mod layout;
mod local_response;
mod matmul;
mod pooling;
mod precision;
mod prelude;
mod quantized;
mod recurrent;
mod remapped;
mod sliding;
#[cfg(test)]
mod tests;

use flowstone_runtime::Registry;

/// Adds this crate's ops.
pub fn register(registry: &mut Registry) {
    batch_matmul::register(registry);
    batch_norm::register(registry);
    conv::register(registry);
    data_format::register(registry);
    dilation::register(registry);
    einsum::register(registry);
    local_response::register(registry);
    matmul::register(registry);
    pooling::register(registry);
    quantized::register(registry);
    recurrent::register(registry);
    remapped::register(registry);
}
