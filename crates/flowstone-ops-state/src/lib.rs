//! Flowstone's variables, stacks, queues and lists.
