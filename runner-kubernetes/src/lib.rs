//! Starts one program as many ranks in Kubernetes pods that it creates, through `kubectl`.
//!
//! Each host is a Job with one pod, and processes are started in it with `kubectl exec`. The image
//! needs only `sh` and the usual commands. The launcher arguments are `--image IMAGE`,
//! `--gpus [RESOURCE=]N` and `--template FILE`, and any of kubectl's global options.
//!
//! ```no_run
//! use launch_runner_kubernetes::{Job, Kubernetes, Placement, Runner, acquire};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), launch_runner_kubernetes::Error> {
//! let runner = Kubernetes::default();
//! let mut job = Job::placed("hostname", Placement::Anywhere { nodes: 2, slots: Some(4) });
//! job.launcher_args = vec!["--image=busybox".into()];
//! let release = acquire::all(&runner, &mut job, &|reason| eprintln!("waiting: {reason}")).await?;
//! let code = runner.get_cmd(&job)?.run_async().await?;
//! release.finish().await?;
//! # Ok(()) }
//! ```

mod arguments;
mod indexed_job;
mod kubectl;
mod manifest;
mod messages;
mod pod;
mod runner;
mod submitted;
mod watch;

pub use launch_runner_core::acquire;
pub use launch_runner_core::prelude::*;
pub use runner::Kubernetes;
