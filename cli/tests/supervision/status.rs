//! `launch status`, `launch restart`, `--metrics` and `--on-event`.
