//! Starts one program as many ranks through any command that runs a command on a host.
//!
//! The job's launcher arguments are that command, with `{host}` where the host's name goes. It may
//! take a list of arguments, as `kubectl exec` does, or hand one line to a shell, as ssh does. The
//! hosts need `sh`.
//!
//! ```
//! use launch_runner_exec::{Exec, Host, Job, Runner};
//!
//! let mut job = Job::new("python", [Host::new("pod0", 4), Host::new("pod1", 4)]).args(["train.py"]);
//! job.launcher_args = ["kubectl", "exec", "-i", "{host}", "--"].map(String::from).to_vec();
//! let invocation = Exec.get_cmd(&job)?;
//! assert_eq!(invocation.commands[1].args[..3], ["exec", "-i", "pod1"]);
//! // `invocation.run()?` runs the job to its end and gives its exit code.
//! # Ok::<(), launch_runner_exec::Error>(())
//! ```

mod known;
mod runner;
mod template;

pub use launch_runner_core::prelude::*;
pub use runner::Exec;
