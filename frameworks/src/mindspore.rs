//! MindSpore.
