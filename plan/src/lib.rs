//! Turns settings, other launchers' command lines and deploy files into the processes of a job.

mod caller;
pub mod deploy;
pub mod dialect;
pub mod env_file;
pub mod options;
pub mod peers;
mod request;
#[expect(dead_code, reason = "the planner is its other user")]
mod site;
#[cfg(test)]
mod testing;

pub use caller::Caller;
pub use request::{Bind, Diagnosis, Program, Request, Slots, Translation, WhenReady};
