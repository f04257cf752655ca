//! Turns settings, other launchers' command lines and deploy files into the processes of a job.

pub mod deploy;
pub mod dialect;
pub mod peers;
mod request;

pub use request::{Bind, Program, Request, Slots};
