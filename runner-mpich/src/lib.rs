//! Starts one program as many ranks through MPICH's `mpiexec`.
//!
//! The hosts need the same MPICH, an ssh server that lets you in without a prompt, and `sh`.
//!
//! ```
//! use launch_runner_mpich::{Host, Job, Mpich, Runner};
//!
//! let job = Job::new("python", [Host::new("node0", 4), Host::new("node1", 4)]).args(["train.py"]);
//! let invocation = Mpich.get_cmd(&job)?;
//! assert_eq!(invocation.commands[0].program, "mpiexec");
//! // `invocation.run()?` runs the job to its end and gives its exit code.
//! # Ok::<(), launch_runner_mpich::Error>(())
//! ```

pub mod hydra;
mod runner;

pub use launch_runner_core::prelude::*;
pub use runner::Mpich;
