//! Starts one program as many ranks through Intel MPI's `mpiexec`.
//!
//! The hosts need the same Intel MPI, an ssh server that lets you in without a prompt, and `sh`.
//!
//! ```
//! use launch_runner_impi::{Host, IntelMpi, Job, Runner};
//!
//! let job = Job::new("python", [Host::new("node0", 4), Host::new("node1", 4)]).args(["train.py"]);
//! let invocation = IntelMpi.get_cmd(&job)?;
//! assert_eq!(invocation.commands[0].program, "mpiexec");
//! // `invocation.run()?` runs the job to its end and gives its exit code.
//! # Ok::<(), launch_runner_impi::Error>(())
//! ```

mod runner;

pub use launch_runner_core::prelude::*;
pub use runner::IntelMpi;
