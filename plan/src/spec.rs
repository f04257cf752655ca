//! The resolved job: everything that planning reads.

use std::ffi::OsString;
use std::sync::Arc;

use launch_cluster::network::Interfaces;
use launch_frameworks::Framework;
use launch_frameworks::torch::Torch;
use launch_runner_core::Error;
use launch_runner_core::env::Edits;
use launch_runner_core::supervision::Supervision;
use launch_runner_core::task::TaskValue;

use crate::forward::Forwarding;
use crate::masks::Masks;
use crate::planner::Store;
use crate::program::CommandLine;
use crate::roles::Role;
use crate::site::Site;
use crate::slots::HostSlots;
use crate::{Bind, Caller, Request, role_specs};

/// The placeholder that a dry run shows for the job's id.
pub(crate) const DRY_RUN_JOB_ID: &str = "<job>";

/// A job with its backend chosen, its hosts known and its defaults filled in.
///
/// [`resolve`](crate::resolve) builds it once from a [`Request`], and shares it behind an `Arc`, so
/// nothing changes it afterwards. Fields without a comment are those of the request.
pub(crate) struct JobSpec {
    pub site: Site,
    /// The listed hosts, spares included, and their slots.
    pub slots: HostSlots,
    pub tasks_per_node: Vec<u32>,
    pub one_rank_per_task: bool,
    /// The number of CPUs of the caller's task, if all the host's ranks share them.
    pub shared_cpus: Option<u32>,
    pub masks: Masks,
    pub direct: bool,
    pub mpi: bool,

    pub master_addr: Option<String>,
    pub master_port: Option<u16>,
    pub interfaces: Interfaces,
    /// Whether the user passed `--interface`.
    pub interfaces_given: bool,

    pub command: CommandLine,
    pub warm: bool,
    /// Whether a host may lack the working directory.
    pub cwd_optional: bool,
    /// What happens to each of the caller's variables.
    pub forwarding: Forwarding,
    pub setup: Option<OsString>,
    pub env: Edits,
    pub bind: Bind,
    /// Never empty.
    pub frameworks: Vec<Arc<dyn Framework>>,
    pub store: Option<Store>,
    pub supervision: Supervision,

    pub roles: Vec<Role>,
    /// Each role as a job of one program.
    pub role_specs: Vec<JobSpec>,
}

impl JobSpec {
    /// `request` must have its final hosts, with its filters applied.
    pub fn new(request: &Request, caller: &Caller, site: Site) -> Result<Self, Error> {
        crate::warm::check(request, &site)?;
        let mut frameworks = request.frameworks.clone();
        if frameworks.is_empty() {
            frameworks.push(Arc::new(Torch::default()));
        }
        let cpus = site.task_variables.iter().find(|variable| variable.value == TaskValue::Cpus);
        let task_cpus = cpus.and_then(|variable| caller.var(&variable.name)?.parse().ok());
        let is_only_task = site.capabilities.local_only && request.tasks_per_node.is_empty();
        let interfaces = Interfaces::parse(&request.interfaces)?;
        let interfaces_given = !request.interfaces.is_empty();
        let mut supervision = request.supervision.clone();
        if interfaces_given {
            supervision.head_addresses = interfaces.own_addresses()?;
        }
        let command = CommandLine::new(request, caller, &site);
        let role_specs = request.roles.iter().map(|it| role_specs::of(it, request, caller, &site));
        Ok(Self {
            role_specs: role_specs.collect::<Result<_, _>>()?,
            roles: request.roles.clone(),
            store: Store::new(request, &command, caller, &site)?,
            masks: Masks::new(request, caller, &site),
            slots: HostSlots::new(request),
            tasks_per_node: request.tasks_per_node.clone(),
            one_rank_per_task: request.one_rank_per_task,
            shared_cpus: task_cpus.filter(|_| is_only_task),
            direct: request.direct,
            mpi: request.mpi,
            master_addr: request.master_addr.clone(),
            master_port: request.master_port,
            interfaces,
            interfaces_given,
            command,
            warm: request.warm,
            cwd_optional: (site.in_image || supervision.call.is_some()) && request.cwd.is_none(),
            forwarding: Forwarding::new(request, caller, &site),
            setup: request.setup.clone(),
            env: request.env.clone(),
            bind: request.bind,
            frameworks,
            supervision,
            site,
        })
    }

    /// The master port, unless a free one is to be found.
    pub fn fixed_port(&self) -> Option<u16> {
        self.master_port.or(self.lent_port())
    }

    /// The user's master port, unless the head itself listens on it until the ranks start.
    pub fn port_to_check(&self) -> Option<u16> {
        self.master_port.filter(|port| self.lent_port() != Some(*port))
    }

    /// The port that a joined job's head listens on, if rank 0 takes it over afterwards.
    fn lent_port(&self) -> Option<u16> {
        self.supervision.join.as_ref().filter(|join| join.lend_port).map(|join| join.port)
    }
}
