//! Flowstone's op registry, resources, planner and executor.
