//! The `deepspeed` command line.
