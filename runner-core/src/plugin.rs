//! Runners that are separate executables.
