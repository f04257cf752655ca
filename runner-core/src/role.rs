//! Roles: the programs of a job that has several.
//!
//! A role has one or more *replicas*, each with its own ranks. The processes of a replica are one
//! [stage](crate::process::ProcessSpec::stage), so they start together and can be stopped alone.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::env::Edits;
use crate::process::Need;

/// The variable that holds a process's [`rank`](crate::process::ProcessSpec::rank), which counts
/// over all roles.
pub const JOB_RANK_VARIABLE: &str = "LAUNCH_JOB_RANK";
/// The variable that says how often a replica has restarted alone in this attempt.
pub const RESTARTS_VARIABLE: &str = "LAUNCH_REPLICA_RESTARTS";

/// One replica of one role. It is displayed as `trainer`, or as `worker.1`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Replica {
    /// The role's name.
    pub role: String,
    /// Its number, if the role has several.
    pub number: Option<u32>,
}

impl Replica {
    /// The replica of `role` with this number.
    pub fn new(role: impl Into<String>, number: Option<u32>) -> Self {
        Self { role: role.into(), number }
    }

    /// Reads a replica as it is displayed.
    pub fn parse(text: &str) -> Self {
        let numbered = text.rsplit_once('.').and_then(|(role, it)| Some((role, it.parse().ok()?)));
        numbered.map_or(Self::new(text, None), |(role, number)| Self::new(role, Some(number)))
    }

    /// Whether `other` is this replica, or any replica of the role if this one has no number.
    pub fn includes(&self, other: &Self) -> bool {
        self.role == other.role && self.number.is_none_or(|own| own == other.number.unwrap_or(0))
    }
}

impl fmt::Display for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.role)?;
        self.number.map_or(Ok(()), |number| write!(f, ".{number}"))
    }
}

/// What the supervisor must know about one role in one attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RolePlan {
    /// Its name.
    pub name: String,
    /// The earlier roles of the list that it waits for: services until they are ready, and others
    /// until they have succeeded.
    pub after: Vec<usize>,
    /// It runs until the job ends.
    pub is_service: bool,
    /// What the failure of one of its processes leads to.
    pub on_failure: OnFailure,
    /// Another role has been given its address, so a replica cannot move to another host alone.
    pub is_addressed: bool,
    /// Its replicas. Stages and ranks are numbered from 0, in the order of the roles and of these.
    pub replicas: Vec<ReplicaPlan>,
}

/// Where one replica runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplicaPlan {
    /// Each of its hosts, as a place in the roster, with its number of ranks there.
    pub hosts: Vec<(usize, u32)>,
}

/// What the failure of a role's process leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// The whole job restarts or ends.
    #[default]
    Job,
    /// Only its replica restarts.
    Replica,
    /// Its replica is stopped, and the job goes on without it.
    Ignore,
}

/// What a host does for one role, after the job's own
/// [`Preparation`](crate::process::Preparation) and starting from its result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RolePreparation {
    /// The role's working directory, which must exist.
    pub cwd: Option<OsString>,
    /// Shell commands. The environment that they leave is kept.
    pub setup: Option<OsString>,
    /// Changes that win over the set-up's.
    pub env: Edits,
    /// What must be on the host.
    pub needs: Vec<Need>,
    /// The [topics](crate::facts::FactRequest::topics) to answer in the role's environment.
    pub topics: Vec<String>,
}

/// The result of a [`RolePreparation`]. The fields are those of
/// [`HostFacts`](crate::facts::HostFacts), as the role's processes would find them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoleFacts {
    /// The working directory.
    pub cwd: OsString,
    /// Where each need was found.
    pub found: Vec<OsString>,
    /// The answers to the topics.
    pub notes: BTreeMap<String, String>,
    /// Why the host cannot run the role. It matters only if the role is placed there.
    pub error: Option<Error>,
}
