//! Supervises a job on any [`Runner`]: it starts the ranks, carries their output, stops and restarts
//! them, and reports which one was at fault.
//!
//! The process that runs a [`Supervisor`] is the job's *head*. The backend starts an *agent* on each
//! host, and the agents start the ranks. An agent is this same executable, so `main` begins with
//! [`agent::serve_if_asked`].
//!
//! ```standalone_crate
//! use std::process::ExitCode;
//! use std::sync::Arc;
//!
//! use launch_supervisor::{Event, Host, Job, Local, Supervisor, agent};
//!
//! fn main() -> std::io::Result<ExitCode> {
//!     if let Some(code) = agent::serve_if_asked(|_, _, _| Ok(())) {
//!         return Ok(code);
//!     }
//!     let script = "if [ $RANK = 3 ]; then exit 7; else exec sleep 60; fi";
//!     let job = Job::new("sh", [Host::new("localhost", 4)]).args(["-c", script]);
//!     let running = Supervisor::new(Arc::new(Local), job).run(|event| {
//!         if let Event::Exited(exit) = event {
//!             eprintln!("{exit}");
//!         }
//!     });
//!     let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
//!     let report = runtime.block_on(running);
//!     assert_eq!(report.attempts[0].headline(), "rank 3 on localhost exited with code 7");
//!     Ok(ExitCode::SUCCESS)
//! }
//! ```

// An error that changes nothing is logged with `or_log`, and not thrown away.
#![warn(clippy::let_underscore_must_use)]

pub mod agent;
mod head;
#[doc(hidden)] // For the `launch` command alone.
pub mod jobs;
mod join;
mod machine;
mod model;
mod os;
mod output;
mod planner;
mod protocol;
#[cfg(test)]
mod simulation;
mod supervisor;
mod transport;

pub use head::Control;
pub use launch_runner_core::Local;
pub use launch_runner_core::prelude::*;
pub use launch_runner_core::roster::Planner;
pub use launch_runner_core::supervision::{Stdin, Supervision};
pub use model::{
    Attempt, Event, Exit, Outcome, Reason, ReplicaFailure, ReplicaRanks, Report, Signal,
    StackGroup, Stream, TimeAccount,
};
#[doc(hidden)] // For the `launch` command alone.
pub use os::child_tree::{end_child, end_with_this_thread};
pub use os::diagnostics::init_log;
pub use supervisor::{Supervisor, Survey};

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
