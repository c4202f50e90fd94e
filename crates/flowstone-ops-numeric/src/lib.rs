//! Flowstone's elementwise, reduction and sorting ops.
