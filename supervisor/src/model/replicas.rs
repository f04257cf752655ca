//! The replicas of a job of roles, as reports show them.

use std::fmt;

use launch_runner_core::Error;
use launch_runner_core::role::Replica;
use serde::{Deserialize, Serialize};

use super::{Exit, text};

/// Which of an attempt's ranks are one replica's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ReplicaRanks {
    /// The replica.
    pub replica: Replica,
    /// The job's number for the replica's rank 0.
    pub first_rank: u32,
    /// How many ranks it has.
    pub ranks: u32,
}

/// A failure of one replica, which the other replicas have outlived.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ReplicaFailure {
    /// The replica.
    pub replica: Replica,
    /// The process at fault.
    pub culprit: Option<Exit>,
    /// What went wrong, where no process is at fault.
    pub error: Option<Error>,
    /// Whether it starts again. Otherwise its failure is ignored.
    pub restarts: bool,
    /// When its processes had stopped, in milliseconds since 1970.
    pub time_ms: Option<i64>,
}

impl ReplicaFailure {
    /// What has happened and what follows from it, in one line.
    pub fn headline(&self) -> String {
        let cause = self.cause();
        match self.restarts {
            true => format!("restarting {} alone: {cause}", self.replica),
            false => format!("going on without {}: {cause}", self.replica),
        }
    }

    pub(super) fn cause(&self) -> String {
        match (&self.error, &self.culprit) {
            (Some(error), _) => error.message.lines().next().unwrap_or_default().to_owned(),
            (None, culprit) => culprit.iter().map(Exit::to_string).collect(),
        }
    }
}

impl fmt::Display for ReplicaFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        self.culprit.as_ref().map_or(Ok(()), |culprit| text::indented(f, &culprit.last_words))
    }
}

/// The place in `replicas`, which are in order, of the one that has `rank`.
pub fn owner(replicas: &[ReplicaRanks], rank: u32) -> Option<usize> {
    replicas.partition_point(|it| it.first_rank <= rank).checked_sub(1)
}

/// `ranks 0-1,3`, or with `replicas` the same within each: `rank 0 of server, ranks 0,2 of trainer`.
pub fn describe(replicas: &[ReplicaRanks], ranks: &[u32]) -> String {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    let owner = |rank: &u32| replicas.get(owner(replicas, *rank)?);
    let part = |ranks: &[u32]| match ranks.first().and_then(owner) {
        Some(it) => {
            let own: Vec<_> = ranks.iter().map(|rank| rank - it.first_rank).collect();
            format!("{} of {}", text::ranks(&own), it.replica)
        }
        None => text::ranks(ranks),
    };
    sorted.chunk_by(|one, next| owner(one) == owner(next)).map(part).collect::<Vec<_>>().join(", ")
}
