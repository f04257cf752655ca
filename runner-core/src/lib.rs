//! The [`Runner`] trait, and the plain data that the crates of `launch` share.

pub mod env;
mod error;
pub mod facts;
pub mod hostlist;
mod invocation;
mod job;
pub mod limits;
mod local;
pub mod mpi;
pub mod options;
pub mod plugin;
pub mod probe;
pub mod process;
pub mod rank;
pub mod roster;
mod runner;
mod script;
pub mod shell;
pub mod ssh;
pub mod supervision;
mod validate;

pub use async_trait::async_trait;
pub use error::{Error, ErrorKind};
pub use invocation::{Command, Invocation};
pub use job::{Host, Job, Placement, Start};
pub use local::Local;
pub use runner::{Availability, Capabilities, Input, Mpi, Remark, Runner};
pub use script::Script;

/// What a tool needs to use a runner. Every runner crate re-exports it.
pub mod prelude {
    pub use crate::{
        Availability, Capabilities, Command, Error, ErrorKind, Host, Input, Invocation, Job, Mpi,
        Placement, Remark, Runner, Start,
    };
}
