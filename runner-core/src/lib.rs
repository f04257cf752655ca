//! The [`Runner`] trait, and the plain data that the crates of `launch` share.

pub mod env;
mod error;
pub mod facts;
mod invocation;
mod job;
pub mod limits;
mod local;
pub mod plugin;
pub mod process;
pub mod rank;
pub mod roster;
mod runner;
pub mod supervision;

pub use async_trait::async_trait;
pub use error::{Error, ErrorKind};
pub use invocation::{Command, Invocation};
pub use job::{Host, Job, Placement, Start};
pub use local::Local;
pub use runner::{Availability, Capabilities, Input, Mpi, Remark, Runner};
