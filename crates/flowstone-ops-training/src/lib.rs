//! Flowstone's optimiser and random ops.
