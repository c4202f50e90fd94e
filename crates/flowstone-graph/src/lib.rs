//! TensorFlow graphs: nodes, attributes, functions and op schemas.
