//! Compares each host's devices and CPUs with its ranks, and with what Slurm granted.
//!
//! The options that a backend passes to a scheduler are only a request, and their meaning changes
//! between versions. What the agents measure is what the ranks will have.

use std::collections::HashMap;

use launch_cluster::discover::{self, Source};
use launch_cluster::{devices, hostlist};
use launch_frameworks::{Layout, LayoutHost};
use launch_runner_core::facts::Vendor;
use launch_runner_core::options;
use launch_runner_slurm::notation::{gpu_count, gpu_count_in_list};

use crate::site::Site;
use crate::{Caller, Program, Request};

const NODE_NAME: &str = "SLURMD_NODENAME";
const STEP_GPUS: &str = "SLURM_GPUS_ON_NODE";
const STEP_TOTAL_GPUS: &str = "SLURM_GPUS";
const STEP_NODES: &str = "SLURM_STEP_NUM_NODES";
const STEP_CPUS: &str = "SLURM_CPUS_ON_NODE";
const JOB_NODES: &str = "SLURM_JOB_NODELIST";
const JOB_CPUS: &str = "SLURM_JOB_CPUS_PER_NODE";

/// With one of these `srun` options, the user chooses how many of an allocation's GPUs to take.
const GPU_OPTIONS: &[&str] = &[
    "--exact",
    "--exclusive",
    "--gpus",
    "-G",
    "--gpus-per-node",
    "--gpus-per-socket",
    "--gpus-per-task",
    "--gres",
    "--ntasks-per-gpu",
    "--tres-per-task",
];

/// With one of these, the user chooses how many CPUs the ranks have.
const CPU_OPTIONS: &[&str] = &[
    "--exact",
    "--cpus-per-task",
    "-c",
    "--cpus-per-gpu",
    "--cpu-bind",
    "--cpu_bind",
    "--hint",
    "--tres-per-task",
];

/// What a job is expected to find on its hosts.
#[derive(Debug, Default)]
pub(crate) struct Grant {
    /// Each slot runs one rank, which takes one device. A deployment assigns its devices itself.
    checks_ranks: bool,
    /// Each of a host's ranks is in a task of the caller's `srun`.
    in_tasks: bool,
    /// The backend makes a Slurm step, and the ranks are meant to see all the step's GPUs.
    checks_gpus: bool,
    /// The backend makes a Slurm step, and the ranks are meant to have all the job's CPUs.
    checks_cpus: bool,
    /// By node, the least that the caller's allocation is known to have.
    allocated_gpus: HashMap<String, u32>,
    /// The allocation's GPUs in total, if it asked for them that way.
    total_gpus: Option<u32>,
}

impl Grant {
    pub fn new(request: &Request, caller: &Caller, site: &Site) -> Self {
        let given = |names| options::take(&mut request.launcher_args.clone(), names).is_some();
        let makes_step = site.makes_slurm_step;
        let in_allocation = Source::detect(&caller.env) == Some(Source::Slurm);
        let mut named = (request.env.iter().map(|(name, _)| name))
            .chain(request.forward.iter().map(String::as_str));
        // Inside an allocation, `--exclusive` asks for a share of it.
        let takes_share = in_allocation && given(&["--exclusive"]);
        let mut grant = Self {
            checks_ranks: request.program != Program::None,
            in_tasks: !request.tasks_per_node.is_empty(),
            checks_gpus: makes_step && !named.any(|name| devices::MASKS.contains(&name)),
            checks_cpus: makes_step && !takes_share && !given(CPU_OPTIONS),
            ..Self::default()
        };
        if grant.checks_gpus && in_allocation && !given(GPU_OPTIONS) {
            grant.allocated_gpus = allocated_gpus(caller);
            grant.total_gpus = caller.var("SLURM_GPUS").and_then(gpu_count);
        }
        grant
    }

    /// The variables that the agents must report.
    pub fn variables(&self) -> impl Iterator<Item = String> {
        let gpus = self.checks_gpus.then_some([STEP_GPUS, STEP_TOTAL_GPUS, STEP_NODES]);
        let cpus = self.checks_cpus.then_some([NODE_NAME, STEP_CPUS, JOB_NODES, JOB_CPUS]);
        gpus.into_iter().flatten().chain(cpus.into_iter().flatten()).map(str::to_owned)
    }

    /// At most one warning about devices and one about CPUs, for the whole job. `joined_as` is this
    /// instance's host in a joined job.
    pub fn warnings(&self, layout: &Layout<'_>, joined_as: Option<usize>) -> Vec<String> {
        let hosts = match (joined_as, layout.hosts.first()) {
            // Every instance knows the first host's devices, so it can leave the warning to that one.
            (Some(1..), Some(first)) if self.lacks_devices(first).is_some() => &[],
            (Some(own), _) => layout.hosts.get(own..=own).unwrap_or_default(),
            (None, _) => layout.hosts.as_slice(),
        };
        let devices = self.lost_gpus(hosts).or_else(|| self.shared_devices(hosts));
        devices.into_iter().chain(self.lost_cpus(hosts)).collect()
    }

    fn lost_gpus(&self, hosts: &[LayoutHost<'_>]) -> Option<String> {
        const CURE: &str = "ask for GPUs with --gpus-per-node, and leave out --gpu-bind";
        if !self.checks_gpus {
            return None;
        }
        let usable = |host: &LayoutHost<'_>| host.facts.devices.len();
        let on_hosts = describe(hosts, |host| {
            let allocated = self.allocated_gpus.get(host.name).copied();
            let granted = number(host, STEP_GPUS).max(allocated)?;
            (usable(host) < granted as usize).then(|| format!("{} of {granted}", usable(host)))
        });
        let in_total = || {
            let first = hosts.first()?;
            let is_whole_step = number(first, STEP_NODES) == u32::try_from(hosts.len()).ok();
            let of_step = first.facts.variables.get(STEP_TOTAL_GPUS).filter(|_| is_whole_step);
            let of_job = self.total_gpus.filter(|_| hosts.len() == self.allocated_gpus.len());
            let granted = of_step.and_then(|text| gpu_count(text)).max(of_job)?;
            let usable: usize = hosts.iter().map(usable).sum();
            let names = hostlist::fold(hosts.iter().map(|host| host.name));
            (usable < granted as usize).then(|| format!("{names} ({usable} of {granted})"))
        };
        let lost = on_hosts.or_else(in_total)?;
        Some(format!(
            "the ranks can use only some of the GPUs that Slurm granted on {lost}; {CURE}"
        ))
    }

    fn lost_cpus(&self, hosts: &[LayoutHost<'_>]) -> Option<String> {
        if !self.checks_cpus {
            return None;
        }
        let job_cpus = job_cpus(hosts.first()?).unwrap_or_default();
        let lost = describe(hosts, |host| {
            let in_step = number(host, STEP_CPUS)?;
            let in_job = job_cpus.get(host.facts.variables.get(NODE_NAME)?);
            let granted = in_job.copied().unwrap_or(in_step);
            // A node may declare more CPUs than it has, so a smaller affinity mask is no proof of
            // a loss unless it leaves several ranks a single CPU.
            let usable = if host.facts.cpu_count == 1 && host.slots > 1 { 1 } else { in_step };
            // A job is charged for both threads of a core even where its step uses one.
            let is_lost = usable < granted.min(host.slots) || usable.saturating_mul(2) < granted;
            is_lost.then(|| format!("{usable} of {granted}"))
        })?;
        Some(format!(
            "the ranks can use only some of the CPUs that Slurm granted on {lost}; \
             give the CPUs of each rank with --launcher-args '-c N'"
        ))
    }

    fn shared_devices(&self, hosts: &[LayoutHost<'_>]) -> Option<String> {
        let lacking = describe(hosts, |host| self.lacks_devices(host))?;
        let cure = if self.in_tasks {
            "give srun --gpus-per-node with a GPU for each task, and not --gpus-per-task, \
             which hides the other tasks' GPUs"
        } else {
            "ask for more, or start one rank for each with --nproc-per-node auto"
        };
        Some(format!("there are more ranks than visible accelerators on {lacking}; {cure}"))
    }

    /// The two counts, if `host` has accelerators and more ranks than those.
    fn lacks_devices(&self, host: &LayoutHost<'_>) -> Option<String> {
        // A TPU chip may have several cores, and the frameworks check the layout of a TPU job.
        let has_devices = !host.facts.devices.is_empty() && host.facts.vendor != Some(Vendor::Tpu);
        let (ranks, devices) = (host.slots as usize, host.devices.len());
        (self.checks_ranks && has_devices && ranks > devices)
            .then(|| format!("{ranks} ranks for {devices}"))
    }
}

/// The hosts for which `counts` gives a text, with the text of the first: `node[0-3] (1 of 2)`.
fn describe(
    hosts: &[LayoutHost<'_>],
    counts: impl Fn(&LayoutHost<'_>) -> Option<String>,
) -> Option<String> {
    let found: Vec<_> = hosts.iter().filter_map(|host| Some((host.name, counts(host)?))).collect();
    let (first, text) = found.first()?;
    let names = hostlist::fold(found.iter().map(|(name, _)| name));
    Some(match found.iter().all(|(_, other)| other == text) {
        true => format!("{names} ({text})"),
        false => format!("{names} ({text} on {first})"),
    })
}

fn number(host: &LayoutHost<'_>, variable: &str) -> Option<u32> {
    host.facts.variables.get(variable)?.parse().ok()
}

/// The CPUs that the job has on each of its nodes, which every task is told.
fn job_cpus(host: &LayoutHost<'_>) -> Option<HashMap<String, u32>> {
    let names = hostlist::expand(host.facts.variables.get(JOB_NODES)?).ok()?;
    let counts = discover::repeated_counts(host.facts.variables.get(JOB_CPUS)?)?;
    (names.len() == counts.len()).then(|| names.into_iter().zip(counts).collect())
}

/// For every node of the caller's allocation, the GPUs that the variables prove it to have.
fn allocated_gpus(caller: &Caller) -> HashMap<String, u32> {
    let per_node = caller.var("SLURM_GPUS_PER_NODE").and_then(gpu_count).unwrap_or(0);
    let in_list = || gpu_count_in_list(caller.var("SLURM_TRES_PER_TASK")?);
    let per_task = caller.var("SLURM_GPUS_PER_TASK").and_then(gpu_count).or_else(in_list);
    // A batch script is told the GPUs of its own node. A step on another node inherits the list.
    let listed = caller.var("SLURM_JOB_GPUS").filter(|_| caller.var("SLURM_STEP_ID").is_none());
    let on_batch_host = listed.map_or(0, |list| list.split_terminator(',').count() as u32);
    let nodes = Source::Slurm.hosts(&caller.env).unwrap_or_default().into_iter().map(|host| {
        let by_task = per_task.unwrap_or(0).saturating_mul(host.slots.unwrap_or(1));
        let own = if caller.var(NODE_NAME) == Some(&host.name) { on_batch_host } else { 0 };
        (host.name, per_node.max(by_task).max(own))
    });
    nodes.collect()
}

#[cfg(test)]
mod tests;
