//! What planning needs to know about the backend, the scheduler and the caller's own host.

use launch_runner_core::hostlist::is_loopback;
use launch_runner_core::task::TaskVariable;
use launch_runner_core::{Capabilities, Host, Job, Mpi, Runner};
use launch_runner_slurm::Slurm;

use crate::scheduler::{RelativeMask, Scheduler};
use crate::{Caller, Request};

/// Where a job's ranks run, relative to the caller.
#[derive(Clone)]
pub(crate) struct Site {
    pub capabilities: Capabilities,
    /// Every rank that this instance plans runs on the caller's machine, with the caller's devices.
    pub only_here: bool,
    /// The ranks run inside a container image.
    pub in_image: bool,
    /// The variables that each rank must have as if it were a task of its own. Empty with
    /// `--direct`, where it is one.
    pub task_variables: Vec<TaskVariable>,
    /// The backend starts its processes as a new Slurm step.
    pub makes_slurm_step: bool,
    /// The ranks belong to a Slurm step: the backend's, or the one that the caller is a task of.
    pub in_slurm_step: bool,
    /// The scheduler whose job the caller runs in.
    pub scheduler: Option<Scheduler>,
    /// The index of the listed host on which ranks must keep to the devices that a scheduler
    /// granted the caller. `None` outside a scheduler's job, and where the backend starts a new
    /// step.
    pub granted_host: Option<usize>,
    /// The caller's mask, if it must be translated for the agent on `granted_host`.
    pub relative_mask: Option<RelativeMask>,
}

impl Site {
    /// `request` must have its final hosts.
    pub fn new(request: &Request, caller: &Caller, runner: &dyn Runner, job: &Job) -> Self {
        let capabilities = runner.capabilities().with_implied();
        let Capabilities { local_only, scheduler_steps, grants_devices, .. } = capabilities;
        let hosts = &request.hosts;
        let all_here = !hosts.is_empty() && hosts.iter().all(|host| is_here(host, caller));
        let in_callers_step = local_only
            && ["SLURM_STEP_ID", "SLURM_PROCID"].iter().all(|name| caller.var(name).is_some());
        let scheduler = Scheduler::of(caller);
        let own_host = hosts.iter().position(|host| local_only || is_here(host, caller));
        let granted_host = own_host.filter(|_| scheduler.is_some() && !grants_devices);
        let in_slurm_step = scheduler_steps || (in_callers_step && !request.direct);
        let task_variables = match runner.task_variables() {
            _ if request.direct => Vec::new(),
            own if own.is_empty() && in_slurm_step => Slurm.task_variables(),
            own => own,
        };
        Self {
            capabilities,
            only_here: local_only || (all_here && !grants_devices),
            in_image: !request.supervision.wrap.is_empty() || runner.uses_image(job),
            task_variables,
            makes_slurm_step: scheduler_steps,
            in_slurm_step,
            scheduler,
            granted_host,
            relative_mask: RelativeMask::of(caller)
                .filter(|_| granted_host.is_some() && !local_only),
        }
    }

    /// Whether a scheduler decides which devices the ranks may use.
    pub fn is_scheduled(&self) -> bool {
        self.scheduler.is_some() || self.capabilities.grants_devices
    }

    /// Whether the backend is an `mpirun`. It starts this host's processes as its own descendants,
    /// and may start the others through the scheduler.
    pub fn uses_mpirun(&self) -> bool {
        self.capabilities.mpi == Mpi::Always
    }
}

/// Whether `host` is the caller's own machine and account. No name is looked up.
pub(crate) fn is_here(host: &Host, caller: &Caller) -> bool {
    let is_named = |name: &str| host.name.eq_ignore_ascii_case(name);
    // Elsewhere, `gpu1.other-site` may be a different machine from `gpu1`.
    let is_schedulers_name = || {
        let is_full_name = short_name(&host.name).eq_ignore_ascii_case(&caller.hostname);
        (is_full_name || caller.var("SLURMD_NODENAME").is_some_and(is_named))
            && Scheduler::of(caller).is_some()
    };
    host.user.is_none()
        && (is_loopback(&host.name)
            || is_named(&caller.hostname)
            || is_named(short_name(&caller.hostname))
            || is_schedulers_name())
}

fn short_name(hostname: &str) -> &str {
    hostname.split('.').next().unwrap_or_default()
}
