//! Where a job's time went.

use serde::{Deserialize, Serialize};

/// Where the time went, in seconds. The parts add up to the whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TimeAccount {
    /// Steps that were not repeated.
    pub useful: f64,
    /// From the start of the ranks to their first step.
    pub starting: f64,
    /// From the last step until the failure was noticed.
    pub detecting: f64,
    /// Stopping the ranks.
    pub stopping: f64,
    /// Waiting for hosts, and the backoff.
    pub waiting: f64,
    /// Steps that an earlier attempt had made already.
    pub repeating: f64,
}
