//! Flowstone ops that create, reshape and move data.
