//! The allocation that the caller is in, and the GPUs that it has.

use std::collections::HashMap;

use launch_runner_core::options;
use launch_runner_core::prelude::*;

use crate::input::{self, is_given, number};
use crate::tres::Gpus;
use crate::{nodelist, query};

pub(crate) const JOB_ID: [&str; 2] = ["SLURM_JOB_ID", "SLURM_JOBID"];

/// Step ids from here up are those of batch scripts and of `salloc`'s shell, which block no step.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

/// Whether `srun` will start a step, and not ask for an allocation.
pub(crate) fn exists(job: &Job) -> bool {
    JOB_ID.iter().any(|name| options::text(job, name).is_some()) || is_given(job, &["--jobid"])
}

/// Whether the job is a step that takes only what it asks for, and leaves the rest to other steps.
pub(crate) fn is_shared(job: &Job) -> bool {
    exists(job) && is_given(job, &["--exact", "--exclusive"])
}

/// Whether the caller runs in a step, which holds its resources until the job has ended.
pub(crate) fn caller_is_in_step(job: &Job) -> bool {
    number(job, "SLURM_STEP_ID").is_some_and(|step| step < FIRST_SPECIAL_STEP)
}

/// The GPUs for each task. Slurm 23.11 replaced the first variable with the second.
pub(crate) fn gpus_per_task(job: &Job) -> Option<Gpus> {
    let old = options::text(job, "SLURM_GPUS_PER_TASK").and_then(|text| Gpus::parse(&text));
    old.or_else(|| Gpus::in_list(&options::text(job, "SLURM_TRES_PER_TASK")?))
}

/// The allocation's tasks on an average node.
pub(crate) fn tasks_per_node(job: &Job) -> u64 {
    let average = number(job, "SLURM_NTASKS").map(|all| all / nodes(job));
    average.or(number(job, "SLURM_NTASKS_PER_NODE")).unwrap_or(1).max(1)
}

/// The share of the job's hosts in an allocation that counts its GPUs only in total.
pub(crate) fn share_of_total(job: &Job) -> Option<Gpus> {
    let total = Gpus::parse(&options::text(job, "SLURM_GPUS")?)?;
    let share = total.with_count((total.count * job.host_count() as u64 / nodes(job)).max(1));
    let is_only_count =
        gpus_per_task(job).is_none() && options::text(job, "SLURM_GPUS_PER_NODE").is_none();
    is_only_count.then_some(share)
}

/// Whether the job's hosts are only some of the nodes, and may have more than `share` GPUs.
pub(crate) fn exceeds(job: &Job, share: &Gpus) -> bool {
    let on_hosts =
        |held: Held| job.hosts().iter().map(|host| held.gpus.get(&host.name)).sum::<Option<u64>>();
    (job.host_count() as u64) < nodes(job)
        && Held::ask(job).and_then(on_hosts).is_none_or(|gpus| gpus > share.count)
}

/// Whether a step should ask for GPUs, and not inherit its allocation's request.
pub(crate) fn has_gpus_to_request(job: &Job) -> bool {
    let names = ["SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET"];
    if gpus_per_task(job).is_some() || names.iter().any(|it| options::text(job, it).is_some()) {
        return true;
    }
    // `--gres` leaves no variable, except that a batch script is told the GPUs of its node.
    let is_batch_script =
        options::text(job, "SLURMD_NODENAME").is_some() && !caller_is_in_step(job);
    if is_batch_script
        && number(job, "SLURM_GPUS_ON_NODE").is_none()
        && !is_given(job, &["--jobid"])
    {
        return false;
    }
    // A step that asks for GPUs inherits no other generic resource.
    Held::ask(job).is_some_and(|held| !held.has_others && held.gpus.values().all(|&gpus| gpus > 0))
}

fn nodes(job: &Job) -> u64 {
    number(job, "SLURM_JOB_NUM_NODES").unwrap_or(job.host_count() as u64).max(1)
}

/// The generic resources that an allocation holds, according to the controller.
#[derive(Debug, Default, PartialEq, Eq)]
struct Held {
    /// The number of GPUs on each node.
    gpus: HashMap<String, u64>,
    has_others: bool,
}

impl Held {
    fn ask(job: &Job) -> Option<Self> {
        // `scontrol` runs with this process's environment, so it is asked only about a job that
        // the user has named, or that Slurm has put this process in.
        let own = || std::env::var_os("SLURM_CLUSTER_NAME").and(std::env::var(JOB_ID[0]).ok());
        let id = input::count(&input::value(job, &["--jobid"]).or_else(own)?)?;
        Self::parse(&query::ask("scontrol", &["--details", "show", "job", &id.to_string()])?)
    }

    /// Reads lines such as `Nodes=node[0-1] CPU_IDs=0-1 Mem=2000 GRES=gpu:a100:2(IDX:0,3)`.
    fn parse(text: &str) -> Option<Self> {
        let mut held = Self::default();
        for line in text.lines().filter_map(|line| line.trim_start().strip_prefix("Nodes=")) {
            let (nodes, fields) = line.split_once(' ')?;
            let (_, list) = fields.split_once("GRES=")?;
            // What is between the parentheses may have commas of its own.
            let outside = list.trim_end().split(['(', ')']).step_by(2);
            let items = outside.flat_map(|text| text.split(',')).filter(|item| !item.is_empty());
            let mut count = 0;
            for gpus in items.map(Gpus::from_item) {
                held.has_others |= gpus.is_none();
                count += gpus.map_or(0, |gpus| gpus.count);
            }
            held.gpus.extend(nodelist::expand(nodes)?.into_iter().map(|name| (name, count)));
        }
        Some(held).filter(|held| !held.gpus.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_details_of_a_job_give_each_nodes_gpus() {
        let details = "JobId=7 JobName=x\n   NumNodes=4\n   JOB_GRES=gpu:7\n     \
            Nodes=n[1-2] CPU_IDs=0-1 Mem=2000 GRES=gpu:a100:2(IDX:0,3)\n     \
            Nodes=n5 CPU_IDs=0 Mem=0 GRES=gpu:a100:1(IDX:0),gpu:h100:2(IDX:1-2)\n     \
            Nodes=n6 CPU_IDs=0 Mem=0 GRES=\n";
        let gpus = [("n1", 2), ("n2", 2), ("n5", 3), ("n6", 0)];
        let gpus = gpus.map(|(name, count)| (name.to_owned(), count)).into();
        assert_eq!(Held::parse(details), Some(Held { gpus, has_others: false }));
        let mixed = Held::parse("Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1),nvme:10(CNT:10)");
        assert!(mixed.is_some_and(|held| held.has_others && held.gpus["n1"] == 2));
        assert_eq!(Held::parse("JobId=7 JobState=PENDING"), None);
    }
}
