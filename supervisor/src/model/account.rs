//! Where a job's time went.

use serde::{Deserialize, Serialize};

use super::Attempt;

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

impl TimeAccount {
    /// All the parts together.
    pub fn total(&self) -> f64 {
        self.useful + self.starting + self.detecting + self.stopping + self.waiting + self.repeating
    }

    /// The share of the time that went into steps that were not repeated, if any time has passed.
    pub fn goodput(&self) -> Option<f64> {
        (self.total() > 0.0).then(|| self.useful / self.total())
    }

    /// The sum over those of `attempts` that have an account, if any has.
    pub(crate) fn of<'a>(attempts: impl IntoIterator<Item = &'a Attempt>) -> Option<Self> {
        attempts.into_iter().filter_map(|attempt| attempt.time).reduce(|one, other| Self {
            useful: one.useful + other.useful,
            starting: one.starting + other.starting,
            detecting: one.detecting + other.detecting,
            stopping: one.stopping + other.stopping,
            waiting: one.waiting + other.waiting,
            repeating: one.repeating + other.repeating,
        })
    }
}
