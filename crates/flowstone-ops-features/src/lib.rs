//! Flowstone's text, parsing, table, sparse and signal ops.
