//! Flowstone behind the TensorFlow C API.
