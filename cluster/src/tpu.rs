//! Cloud TPU slices.
