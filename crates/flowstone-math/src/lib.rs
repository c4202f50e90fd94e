//! Numerical routines over slices, and Flowstone's thread pool.
