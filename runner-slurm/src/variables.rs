//! The variables that Slurm gives a job and its tasks.

use launch_runner_core::env::Environment;
use launch_runner_core::task::{TaskValue, TaskVariable};

use crate::allocation::JOB_ID;

const NODE_LISTS: [&str; 3] =
    ["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST_HET_GROUP_0"];

const OF_TASK: [(&str, TaskValue); 14] = [
    ("SLURM_PROCID", TaskValue::Rank),
    ("SLURM_LOCALID", TaskValue::LocalRank),
    ("SLURM_NODEID", TaskValue::HostNumber),
    ("SLURM_NTASKS_PER_NODE", TaskValue::LocalSize),
    ("SLURM_GTIDS", TaskValue::RanksOfHost),
    ("SLURM_NTASKS", TaskValue::WorldSize),
    ("SLURM_NPROCS", TaskValue::WorldSize),
    ("SLURM_STEP_NUM_TASKS", TaskValue::WorldSize),
    ("SLURM_NNODES", TaskValue::HostCount),
    ("SLURM_STEP_NUM_NODES", TaskValue::HostCount),
    ("SLURM_TASKS_PER_NODE", TaskValue::SizesOfHosts),
    ("SLURM_STEP_TASKS_PER_NODE", TaskValue::SizesOfHosts),
    // The inherited value is the agent's process id, and not the rank's.
    ("SLURM_TASK_PID", TaskValue::Unset),
    ("SLURM_CPUS_PER_TASK", TaskValue::Cpus),
];

pub(crate) fn of_task() -> Vec<TaskVariable> {
    OF_TASK.into_iter().map(|(name, value)| TaskVariable::new(name, value)).collect()
}

/// Whether `environment` is that of a job that has been given its nodes.
pub(crate) fn show_an_allocation(environment: &Environment) -> bool {
    let is_set = |name: &&str| {
        let value = environment.get(std::ffi::OsStr::new(name)).and_then(|value| value.to_str());
        value.is_some_and(|value| !value.trim().is_empty())
    };
    JOB_ID.iter().any(is_set) && NODE_LISTS.iter().any(is_set)
}
