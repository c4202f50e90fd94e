//! Tensors, element types and errors for Flowstone.
