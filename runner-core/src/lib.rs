//! The [`Runner`] trait, which every backend of `launch` implements, and the data that its crates
//! share.
//!
//! A runner turns a [`Job`], which is a program and its hosts, into an [`Invocation`]: the commands
//! that start the job through one launcher. [`Local`] runs a job on this machine. The runners for
//! ssh, pdsh, Slurm and MPI are in the `launch-runner-*` crates, and are used in the same way.
//!
//! ```
//! use launch_runner_core::{Host, Job, Local, Runner};
//!
//! // Each of four ranks checks the variables that it was given.
//! let script = r#"[ "$RANK" -lt "$WORLD_SIZE" ] && [ "$WORLD_SIZE" = 4 ]"#;
//! let job = Job::new("sh", [Host::new("localhost", 4)]).args(["-c", script]);
//!
//! let invocation = Local.get_cmd(&job)?;
//! assert_eq!(invocation.commands.len(), 4);
//! assert_eq!(invocation.run()?, 0);
//! # Ok::<(), launch_runner_core::Error>(())
//! ```
//!
//! | To | Use |
//! |-|-|
//! | Write a backend | [`Runner`] and [`Script`], with [`options`], [`redundant`], [`probe`], [`ssh`] and [`mpi`] |
//! | Have it create its own hosts | [`acquire`] |
//! | Let it take whole jobs, as a scheduler does | [`submit`] |
//! | Make it an executable that an installed `launch` finds | [`plugin`] |
//! | Decide what each host of a supervised job runs | [`roster::Planner`], with [`facts`] and [`process`] |

pub mod acquire;
pub mod env;
mod error;
#[doc(hidden)] // For the crates of `launch` alone.
pub mod escape;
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
#[doc(hidden)] // For the crates of `launch` alone.
pub mod random;
pub mod rank;
pub mod redundant;
pub mod role;
pub mod roster;
mod runner;
mod script;
mod setters;
pub mod shell;
pub mod ssh;
pub mod submit;
pub mod supervision;
pub mod task;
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
