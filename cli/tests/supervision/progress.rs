//! `--progress`, the learned time-out, and the account of the time.
