//! TensorFlow's file formats: bytes to values and back.
