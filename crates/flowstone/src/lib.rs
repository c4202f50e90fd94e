//! Run TensorFlow graphs without TensorFlow.
