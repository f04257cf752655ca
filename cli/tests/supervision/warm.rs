//! `--warm`: a warm rank behaves as a cold one.
