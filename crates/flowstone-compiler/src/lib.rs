//! Flowstone's graph passes and code generation.
