//! Starts one program as many ranks through MVAPICH's `mpiexec`.
//!
//! The hosts need the same MVAPICH, an ssh server that lets you in without a prompt, and `sh`.
//!
//! ```
//! use launch_runner_mvapich::{Host, Job, Mvapich, Runner};
//!
//! let job = Job::new("python", [Host::new("node0", 4), Host::new("node1", 4)]).args(["train.py"]);
//! let invocation = Mvapich.get_cmd(&job)?;
//! assert_eq!(invocation.commands[0].program, "mpiexec");
//! // `invocation.run()?` runs the job to its end and gives its exit code.
//! # Ok::<(), launch_runner_mvapich::Error>(())
//! ```

mod runner;

pub use launch_runner_core::prelude::*;
pub use runner::Mvapich;
