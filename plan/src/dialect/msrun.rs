//! The `msrun` command line.
