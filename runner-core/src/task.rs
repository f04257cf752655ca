//! The variables in which a launcher tells each process its place in the job.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// A variable that a launcher sets for each process that it starts, such as `SLURM_PROCID`.
///
/// In a supervised job the launcher starts one agent for many ranks, which would all inherit the
/// agent's value. Each rank is given its own instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TaskVariable {
    /// Its name.
    pub name: Cow<'static, str>,
    /// What it holds.
    pub value: TaskValue,
}

impl TaskVariable {
    /// The variable `name`, which holds `value`.
    pub fn new(name: impl Into<Cow<'static, str>>, value: TaskValue) -> Self {
        Self { name: name.into(), value }
    }
}

/// What a [`TaskVariable`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TaskValue {
    /// The rank.
    Rank,
    /// The rank's number on its host.
    LocalRank,
    /// How many ranks the job has.
    WorldSize,
    /// How many ranks the host has.
    LocalSize,
    /// The host's number, from 0.
    HostNumber,
    /// How many hosts the job has.
    HostCount,
    /// The host's ranks, such as `4,5,6,7`.
    RanksOfHost,
    /// How many ranks each host has. `4(x2),1` is two hosts with four, and then a host with one.
    SizesOfHosts,
    /// How many CPUs a process has. Where `launch` is itself a task, its ranks share its number.
    Cpus,
    /// Nothing that holds for a rank, so the variable is removed.
    Unset,
}
