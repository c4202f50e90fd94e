//! Flowstone's file, checkpoint, reader and dataset ops.
