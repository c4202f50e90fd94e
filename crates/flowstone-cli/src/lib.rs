//! The flowstone command.
