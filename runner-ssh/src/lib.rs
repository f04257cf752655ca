//! Starts one program as many ranks through ssh.
//!
//! The hosts need an ssh server that lets you in without a prompt, and `sh`.
//!
//! ```
//! use launch_runner_ssh::{Host, Job, Runner, Ssh};
//!
//! let job = Job::new("python", [Host::new("node0", 4), Host::new("node1", 4)]).args(["train.py"]);
//! let invocation = Ssh.get_cmd(&job)?;
//! assert_eq!(invocation.commands[1].hosts, ["node1"]);
//! // `invocation.run()?` runs the job to its end and gives its exit code.
//! # Ok::<(), launch_runner_ssh::Error>(())
//! ```

mod runner;

pub use launch_runner_core::prelude::*;
pub use runner::Ssh;
