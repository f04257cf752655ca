//! Runs a job under the supervisor.

use std::sync::Arc;

use launch_plan::Request;
use launch_runner_core::roster::Planner;
use launch_runner_core::{Error, Job, Runner};

/// Runs `job` to its end and gives the exit code.
pub fn supervise(
    _runner: Arc<dyn Runner>,
    _job: Job,
    _planner: Arc<dyn Planner>,
    _request: &Request,
) -> Result<u8, Error> {
    Err(Error::usage("supervised jobs are not available yet"))
}
