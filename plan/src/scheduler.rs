//! The batch scheduler whose job the caller runs in, and the devices that it granted.

use std::fmt;

use launch_cluster::devices::MASKS;

use crate::Caller;

/// Each of these lists a job's GPUs on this host by the host's own numbers, even inside a cgroup.
/// The first two are Slurm's, and the last is LSF's.
const PHYSICAL_GPUS: [&str; 3] = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES_ORIG"];

/// These show that a job has GPUs even where the caller has no mask, as in the shell of `salloc`.
const GPU_REQUESTS: [&str; 4] =
    ["SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET"];

/// A batch scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
    GridEngine,
}

impl Scheduler {
    /// The scheduler whose job the caller runs in. A serial job counts too, though it lists no
    /// hosts.
    pub fn of(caller: &Caller) -> Option<Self> {
        // Slurm comes first, because its compatibility plug-ins also set PBS's variables.
        let variables: [(Self, &[&str]); 4] = [
            (Self::Slurm, &["SLURM_JOB_ID", "SLURM_JOBID"]),
            (Self::Pbs, &["PBS_JOBID", "PBS_NODEFILE"]),
            (Self::Lsf, &["LSB_JOBID", "LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE", "LSB_HOSTS"]),
            (Self::GridEngine, &["SGE_JOB_SPOOL_DIR", "PE_HOSTFILE"]),
        ];
        let found = variables.into_iter().find(|(_, names)| first_set(caller, names).is_some());
        found.map(|(scheduler, _)| scheduler)
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slurm => "Slurm",
            Self::Pbs => "PBS",
            Self::Lsf => "LSF",
            Self::GridEngine => "Grid Engine",
        })
    }
}

/// Whether the caller's variables show that its job has devices, or has been denied them by a mask.
pub(crate) fn manages_devices(caller: &Caller) -> bool {
    let per_task = caller.var("SLURM_TRES_PER_TASK").is_some_and(|tres| tres.contains("gpu"));
    let lists: [&[&str]; 3] = [&MASKS, &PHYSICAL_GPUS, &GPU_REQUESTS];
    per_task || lists.iter().any(|names| first_set(caller, names).is_some())
}

/// The devices that the caller's mask names. An entry such as `-1` or `NoDevFiles` ends the list.
pub(crate) fn masked_devices(caller: &Caller) -> Vec<&str> {
    let is_device = |entry: &&str| {
        entry.starts_with(|c: char| c.is_ascii_digit())
            || entry.starts_with("GPU-")
            || entry.starts_with("MIG-")
    };
    let mask = first_set(caller, &MASKS).unwrap_or_default();
    mask.split(',').map(str::trim).take_while(is_device).collect()
}

/// A mask that counts within the job's cgroup.
///
/// A scheduler that constrains devices numbers the granted ones from 0. Such a mask names other
/// jobs' devices in a process outside the cgroup, which an ssh login may or may not be.
#[derive(Clone)]
pub(crate) struct RelativeMask {
    /// The granted devices, by the host's own numbers.
    granted: Vec<usize>,
    /// The caller's mask. Each entry is an index into `granted`.
    mask: Vec<usize>,
}

impl RelativeMask {
    /// The caller's mask, unless it is valid both inside and outside the job's cgroup.
    pub fn of(caller: &Caller) -> Option<Self> {
        let granted = numbers(first_set(caller, &PHYSICAL_GPUS)?.split(','))?;
        let mask = numbers(masked_devices(caller))?;
        let is_relative = mask.iter().all(|index| *index < granted.len())
            && mask.iter().any(|number| !granted.contains(number));
        is_relative.then_some(Self { granted, mask })
    }

    /// The numbers of the same devices for a process that can open `visible` devices.
    pub fn translate(&self, visible: usize) -> Vec<usize> {
        if visible <= self.granted.len() {
            return self.mask.clone();
        }
        self.mask.iter().filter_map(|index| self.granted.get(*index).copied()).collect()
    }
}

fn numbers<'a>(entries: impl IntoIterator<Item = &'a str>) -> Option<Vec<usize>> {
    entries.into_iter().map(|entry| entry.trim().parse().ok()).collect()
}

fn first_set<'a>(caller: &'a Caller, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| caller.var(name))
}
