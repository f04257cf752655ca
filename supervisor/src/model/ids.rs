//! How hosts, agents and processes are referred to.

use launch_runner_core::process::ProcessSpec;
use launch_runner_core::role::Replica;
use serde::{Deserialize, Serialize};

/// A host's position in the job's list of hosts, spares included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId(pub usize);

/// An agent's position among all of a job's agents. A host has one, or one for each MPI rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AgentId(pub usize);

/// A process, as reports name it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessName {
    pub rank: Option<u32>,
    pub name: Option<String>,
    pub replica: Option<Replica>,
    pub replica_rank: Option<u32>,
}

impl ProcessName {
    pub fn of(spec: &ProcessSpec) -> Self {
        let ProcessSpec { rank, name, replica, replica_rank, .. } = spec;
        Self {
            rank: *rank,
            name: name.clone(),
            replica: replica.clone(),
            replica_rank: *replica_rank,
        }
    }

    /// What stands for it in the label of its output: `3`, `proxy` or `trainer:1`.
    pub fn label(&self) -> String {
        let own = self.replica_rank.or(self.rank).map(|rank| rank.to_string());
        let own = own.or(self.name.clone()).unwrap_or_default();
        match &self.replica {
            Some(replica) => format!("{replica}:{own}"),
            None => own,
        }
    }
}
