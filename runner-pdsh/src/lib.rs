//! Starts one program as many ranks through pdsh.
//!
//! The hosts need an ssh server that lets you in without a prompt, and `sh`.
//!
//! ```
//! use launch_runner_pdsh::{Host, Job, Pdsh, Runner};
//!
//! let job = Job::new("python", [Host::new("node0", 4), Host::new("node1", 4)]).args(["train.py"]);
//! let invocation = Pdsh.get_cmd(&job)?;
//! assert_eq!(invocation.commands[0].program, "pdsh");
//! // `invocation.run()?` runs the job to its end and gives its exit code.
//! # Ok::<(), launch_runner_pdsh::Error>(())
//! ```

mod runner;

pub use launch_runner_core::prelude::*;
pub use runner::Pdsh;
