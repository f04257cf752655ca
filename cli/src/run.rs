//! `launch run`: from a request to its exit code.

use std::sync::Arc;

use launch_plan::options::RunOptions;
use launch_plan::{Caller, Request};
use launch_runner_core::roster::Planner;
use launch_runner_core::{Error, Job, Runner};

use crate::{console, supervise};

/// A request with its backend chosen and its hosts known.
pub struct Prepared {
    /// The backend.
    pub runner: Arc<dyn Runner>,
    /// What the backend is asked to start.
    pub job: Job,
    /// What each host runs.
    pub planner: Arc<dyn Planner>,
    /// The request, with discovered hosts and filters applied.
    pub request: Request,
}

/// Runs the job that `options` describe.
pub fn command(options: RunOptions, caller: &Caller) -> Result<u8, Error> {
    run(options.request(caller)?)
}

/// Runs a job, or prints its plan, and gives the exit code.
pub fn run(request: Request) -> Result<u8, Error> {
    let Prepared { runner, job, planner, request } = prepare(request)?;
    request.warnings.iter().for_each(console::warn);
    supervise::supervise(runner, job, planner, &request)
}

/// Discovers hosts, chooses the backend and refuses what it cannot do. Contacts no host.
pub fn prepare(_request: Request) -> Result<Prepared, Error> {
    Err(Error::usage("running a job is not available yet"))
}
