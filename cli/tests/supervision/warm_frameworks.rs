//! `--warm` with real frameworks, and under faults.
