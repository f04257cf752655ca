//! Which hosts there are and what each has: host lists, hostfiles, discovery, devices and wiring.

pub mod binding;
pub mod check;
pub mod devices;
pub mod discover;
pub mod filter;
mod gather;
pub mod hostfile;
pub mod hostlist;
pub mod listing;
pub mod network;
mod sysroot;
pub mod table;
pub mod text;
mod tool;
mod topology;
pub mod tpu;
mod variables;
pub mod wiring;

pub use gather::gather;
pub use sysroot::SYSROOT;
