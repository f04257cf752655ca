//! The `launch` binary.

fn main() {}
