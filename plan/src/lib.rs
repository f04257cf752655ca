//! Turns settings, other launchers' command lines and deploy files into the processes of a job.

mod caller;
pub mod deploy;
pub mod dialect;
pub mod options;
pub mod peers;
mod request;

pub use caller::Caller;
pub use request::{Bind, Diagnosis, Program, Request, Slots, Translation};
