//! The `torchrun` command line.
