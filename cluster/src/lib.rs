//! Which hosts there are and what each has: host lists, hostfiles, discovery, devices and wiring.

pub mod tpu;
pub mod wiring;
