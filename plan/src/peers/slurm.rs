//! The tasks of `srun launch ...`.

use launch_cluster::{discover, hostlist};
use launch_runner_core::supervision::Join;
use launch_runner_core::{Error, Local, Runner};

use super::common::{derived_port, job_size, number};
use crate::{Caller, Request, Slots, backends};

const DESCRIPTION: &str = "this srun step";

/// Step ids from this one up belong to the batch script, the external step and the shell of
/// `salloc`.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// A step of several tasks, of which the caller is one.
pub(super) struct Step {
    job: u32,
    id: u32,
    first_node: String,
    tasks_per_node: Vec<u32>,
    tasks: u32,
    /// How many tasks the caller's node has.
    tasks_here: u32,
    /// The caller's index when tasks are counted node by node, whatever srun's distribution is.
    node_rank: u32,
}

/// The id and the number of tasks of the step that runs the caller, if there is such a step.
pub(super) fn id_and_tasks(caller: &Caller) -> Result<Option<(u32, u32)>, Error> {
    let Some(tasks) = number::<u32>(caller, "SLURM_STEP_NUM_TASKS")? else { return Ok(None) };
    let Some(id) = number::<u32>(caller, "SLURM_STEP_ID")? else { return Ok(None) };
    // Under `srun --pty` the user types into one task's shell, so the other tasks never run this
    // command.
    let is_shell = id >= FIRST_SPECIAL_STEP || caller.var_os("SLURM_PTY_PORT").is_some();
    Ok((!is_shell).then_some((id, tasks)))
}

impl Step {
    pub(super) fn of(caller: &Caller) -> Result<Option<Self>, Error> {
        let Some((id, tasks @ 2..)) = id_and_tasks(caller)? else { return Ok(None) };
        let invalid = |name: &str| {
            Error::usage(format!("{name} does not describe {DESCRIPTION} of {tasks} tasks"))
                .hint("leave srun's variables as they are, or use --join and --num-nodes")
        };
        let required = |name| number::<u32>(caller, name)?.ok_or_else(|| invalid(name));
        let text = |name| caller.var(name).ok_or_else(|| invalid(name));

        let nodes = hostlist::expand(text("SLURM_STEP_NODELIST")?)
            .map_err(|error| error.at("SLURM_STEP_NODELIST"))?;
        let tasks_per_node = discover::repeated_counts(text("SLURM_STEP_TASKS_PER_NODE")?)
            .filter(|counts| counts.len() == nodes.len() && !counts.contains(&0))
            .filter(|counts| counts.iter().copied().try_fold(0, u32::checked_add) == Some(tasks))
            .ok_or_else(|| invalid("SLURM_STEP_TASKS_PER_NODE"))?;
        let node = required("SLURM_NODEID")? as usize;
        let local = required("SLURM_LOCALID")?;
        let tasks_here = *tasks_per_node.get(node).ok_or_else(|| invalid("SLURM_NODEID"))?;
        if local >= tasks_here {
            return Err(invalid("SLURM_LOCALID"));
        }
        Ok(Some(Self {
            job: required("SLURM_JOB_ID")?,
            id,
            first_node: nodes.into_iter().next().unwrap_or_default(),
            node_rank: tasks_per_node.iter().take(node).sum::<u32>() + local,
            tasks_per_node,
            tasks,
            tasks_here,
        }))
    }

    pub(super) fn join(self, request: &mut Request, caller: &Caller) -> Result<(), Error> {
        let given = request.supervision.join.take();
        if given.is_some() && request.supervision.nodes.is_some() {
            request.supervision.join = given;
            return Ok(());
        }
        if given.is_none() && !self.may_join(request)? {
            return Ok(());
        }

        let nodes = u32::try_from(self.tasks_per_node.len()).unwrap_or(u32::MAX);
        let mut size = job_size(request, nodes, DESCRIPTION)?;
        if self.tasks > nodes {
            if *size.end() < nodes {
                return Err(Error::usage("spare hosts need one task on each node")
                    .hint("use `srun --ntasks-per-node=1 launch --nproc-per-node N`"));
            }
            size = self.tasks..=self.tasks;
            if request.slots.is_none_or(|slots| slots == Slots::Auto) {
                request.slots = Some(Slots::Exactly(self.tasks_here));
                request.one_rank_per_task = true;
            }
            request.tasks_per_node.clone_from(&self.tasks_per_node);
        }

        let is_automatic = given.is_none();
        let mut join = given.unwrap_or_else(|| self.default_join(request, caller));
        // With spares, or with the user's own --join, node ranks are assigned as hosts connect.
        if (is_automatic && *size.end() == self.tasks) || self.tasks > nodes {
            join.node_rank = Some(self.node_rank);
        }
        request.supervision.join = Some(join);
        request.supervision.nodes = Some(size);
        request.launcher = Some(Local.name().into());
        Ok(())
    }

    /// See [`reason_to_skip`](super::reason_to_skip).
    pub(super) fn reason_to_skip(&self, request: &Request) -> Option<String> {
        let backend = request.launcher.as_deref()?.to_ascii_lowercase();
        let can = backends::capabilities(&backend);
        let starts_all_hosts =
            request.supervision.join.is_none() && !can.local_only && !can.scheduler_steps;
        (starts_all_hosts && self.node_rank != 0).then(|| {
            format!(
                "this task starts nothing: the first of srun's {} tasks starts the whole job with \
                 {backend}",
                self.tasks
            )
        })
    }

    /// Whether the tasks should form one job, which is so when `request` names no hosts and no
    /// other backend. Refuses a request of which every task would start a copy.
    fn may_join(&self, request: &mut Request) -> Result<bool, Error> {
        let named = request.launcher.as_deref().map(backends::capabilities);
        match named.filter(|can| !can.scheduler_steps) {
            None if request.hosts.is_empty() => Ok(true),
            Some(can) if can.local_only => {
                if self.node_rank == 0 {
                    let tasks = self.tasks;
                    request
                        .warnings
                        .push(format!("each of srun's {tasks} tasks runs a job of its own"));
                }
                Ok(false)
            }
            Some(_) if self.node_rank == 0 => Ok(false),
            _ => Err(Error::usage(format!(
                "this is one of {} tasks of an srun, and each would start the whole job",
                self.tasks
            ))
            .hint("drop srun, or name no hosts and no launcher, so that the tasks form one job")),
        }
    }

    fn default_join(&self, request: &Request, caller: &Caller) -> Join {
        let mut join = crate::join::new(caller);
        join.host = request.master_addr.clone().unwrap_or_else(|| self.first_node.clone());
        // Concurrent jobs and steps tend to have consecutive ids, which this maps to different
        // ports.
        join.port = derived_port(u64::from(self.job) * 97 + u64::from(self.id));
        join.lend_port = request.master_port == Some(join.port);
        join.lead = Some(self.node_rank == 0);
        join.name = format!("Slurm step {}.{}", self.job, self.id);
        join
    }
}
