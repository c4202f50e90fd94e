//! Flowstone's matrix product, convolution and pooling ops.
