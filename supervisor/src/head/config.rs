//! What a job has been set up with, and the part of that which each lower layer gets.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::roster::Planner;
use launch_runner_core::supervision::Supervision;
use launch_runner_core::{Error, Input, Job, Mpi, Placement, Runner, Start};

use super::Allocation;
use crate::machine::{FOREVER, Machine, Pool, Rules, Supply};
use crate::os;
use crate::os::executable::Executable;
use crate::protocol::{
    AgentSettings, JobSize, JoinRequest, LeaseTerms, MAX_WINDOW, MeasureSettings,
    SchedulerSettings, scheduler_job,
};
use crate::transport::{Acquisition, AgentJob};

/// How much output may be in flight from all agents together, and the least that one may have.
const OUTPUT_IN_FLIGHT: usize = 16 << 20;
const MIN_WINDOW: usize = 32 << 10;
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// Where a scheduler starts the hosts, they may first have to boot or to pull an image.
const SCHEDULED_START_TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(Clone)]
pub struct JobConfig {
    pub runner: Arc<dyn Runner>,
    pub job: Job,
    pub id: String,
    pub planner: Arc<dyn Planner>,
    pub settings: Supervision,
    /// The executable that runs as the agent, if it is not this process's own.
    pub agent_program: Option<PathBuf>,
    /// Where agents write the exit code if the scheduler kills the head.
    pub exit_code_file: Option<PathBuf>,
    /// The scheduler's allocation that the head runs in, if the job may outlast it.
    pub allocation: Option<Arc<Allocation>>,
    /// The job's folder of logs, if an earlier process has made it.
    pub log_folder: Option<PathBuf>,
    pub is_survey: bool,
    /// The hosts, once a backend that creates them may be asked to.
    pub acquisition: Option<Arc<Acquisition>>,
}

impl JobConfig {
    /// The same hosts, only to collect their facts: one agent each, and none of them required.
    pub fn for_survey(&self) -> Self {
        let mut survey = self.clone();
        survey.is_survey = true;
        survey.allocation = None;
        survey.job.mpi = false;
        let settings = &mut survey.settings;
        settings.without_mpi = true;
        settings.nodes = Some(1..=u32::MAX);
        settings.last_call = FOREVER;
        // Each instance of a joined job knows only its own host.
        settings.join = None;
        settings.call = None;
        settings.max_restarts = 0;
        settings.timeout = None;
        settings.hang_timeout = None;
        survey
    }

    /// How many agents a host gets. An MPI rank needs one of its own, since it inherits its
    /// connection to the MPI launcher from its parent.
    pub fn start(&self) -> Start {
        let is_always_mpi = self.launcher_is_mpi() && !self.settings.without_mpi;
        if is_always_mpi || self.job.mpi { Start::PerSlot } else { Start::PerHost }
    }

    fn launcher_is_mpi(&self) -> bool {
        self.runner.capabilities().mpi == Mpi::Always
    }

    /// The job as the runner sees it, but for the program.
    pub fn backend_job(&self) -> Job {
        let mut job = self.job.clone();
        job.id = Some(self.id.clone());
        job.start = self.start();
        job
    }

    pub fn agent_job(&self) -> Result<AgentJob, Error> {
        Ok(AgentJob {
            runner: Arc::clone(&self.runner),
            job: self.backend_job(),
            acquisition: self.acquisition.clone(),
            executable: self
                .agent_program
                .as_deref()
                .map_or_else(Executable::own, Executable::at)?,
            wrap: self.settings.wrap.clone(),
            head_addresses: self.settings.head_addresses.clone(),
        })
    }

    pub fn machine(&self, pool: Pool) -> Machine {
        let machine = Machine::new(self.rules(), Arc::clone(&self.planner), pool)
            .in_scheduler_job(scheduler_job());
        match &self.allocation {
            Some(allocation) => allocation.attach(machine),
            None => machine,
        }
    }

    pub fn rules(&self) -> Rules {
        let settings = &self.settings;
        let capabilities = self.runner.capabilities().with_implied();
        let supply = match self.start() {
            _ if settings.join.is_some() => Supply::Joining,
            Start::PerHost if capabilities.input == Input::Pipes => Supply::ByHost,
            Start::PerHost => Supply::Together,
            _ => Supply::Mpi,
        };
        let is_slow = supply == Supply::Joining || capabilities.starts_slowly;
        let start_timeout = if is_slow { SCHEDULED_START_TIMEOUT } else { START_TIMEOUT };
        Rules {
            job_id: self.id.clone(),
            join_name: settings.join.as_ref().map(|join| join.name.clone()).unwrap_or_default(),
            replaces_instances: settings.join.as_ref().is_some_and(|join| join.replaces_instances),
            launcher_name: self.runner.name().to_owned(),
            launcher_is_mpi: self.launcher_is_mpi(),
            launcher_is_scheduler: capabilities.allocates_together,
            supply,
            size: self.size(),
            grace: settings.grace,
            leave_kill_to_scheduler: settings.leave_kill_to_scheduler,
            start_timeout: settings.start_timeout.unwrap_or(start_timeout),
            lease: self.lease(),
            hang_timeout: settings.hang_timeout,
            learns_hang_timeout: settings.learn_hang_timeout,
            has_progress: settings.progress.is_some(),
            is_watched: settings.stack_hook || self.is_watched(),
            warms_spares: settings.warm_spares,
            timeout: settings.timeout,
            last_call: settings.last_call,
            max_restarts: settings.max_restarts,
            restart_backoff: settings.restart_backoff.min(FOREVER),
            no_restart_on: settings.no_restart_on.clone(),
            is_survey: self.is_survey,
            seed: BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.id),
        }
    }

    /// Whether the user has asked for the ranks to be watched for hangs or for progress.
    fn is_watched(&self) -> bool {
        let settings = &self.settings;
        settings.hang_timeout.is_some()
            || settings.learn_hang_timeout
            || settings.progress.is_some()
    }

    pub fn lease(&self) -> LeaseTerms {
        let settings = &self.settings;
        let can_requeue = self.allocation.as_ref().is_some_and(|it| it.may_requeue);
        let can_restart = settings.max_restarts > 0 || self.size().is_elastic() || can_requeue;
        LeaseTerms::new(settings.host_timeout, settings.hang_timeout, can_restart)
    }

    pub fn join_request(&self, instance: u64) -> JoinRequest {
        let join = self.settings.join.as_ref();
        JoinRequest {
            instance,
            job_name: join.map(|it| it.name.clone()).unwrap_or_default(),
            job_id: None,
            role: join.map(|it| it.role.clone()).unwrap_or_default(),
            hostname: os::hostname(),
            node_rank: join.and_then(|it| it.node_rank),
            size: self.size(),
        }
    }

    fn size(&self) -> JobSize {
        let Supervision { join, nodes, .. } = &self.settings;
        let ranks = join.as_ref().and_then(|join| join.world_size);
        let listed = self.job.host_count();
        // A joined instance lists only its own host.
        let available = if join.is_some() { usize::MAX } else { listed };
        let (min, max) = match nodes {
            _ if ranks.is_some() => (1, usize::MAX),
            Some(nodes) => {
                (available.min(*nodes.start() as usize), available.min(*nodes.end() as usize))
            }
            None => (listed, listed),
        };
        JobSize { min_hosts: min.max(1), max_hosts: max.max(min).max(1), ranks }
    }

    /// The hosts that this process starts agents on.
    pub fn pool(&self) -> Pool {
        let agents = |slots: Option<u32>| match self.start() {
            Start::PerHost => 1,
            _ => slots.unwrap_or(1) as usize,
        };
        let mut pool = Pool::default();
        if let Placement::Anywhere { nodes, slots } = self.job.placement {
            for _ in 0..nodes {
                pool.add(None, agents(slots));
            }
        }
        for host in self.job.hosts() {
            pool.add(Some(host.name.clone()), agents(host.slots));
        }
        pool
    }

    pub fn agent_settings(&self, agents: usize) -> AgentSettings {
        let settings = &self.settings;
        let has_scheduler =
            settings.under_scheduler || self.runner.capabilities().with_implied().signals_processes;
        // Only a head that is inside the scheduler's job can be killed by it.
        let inside =
            |path: Option<PathBuf>| path.filter(|_| settings.under_scheduler).map(Into::into);
        AgentSettings {
            grace: settings.grace,
            lease: self.lease(),
            window: (OUTPUT_IN_FLIGHT / agents.max(1)).clamp(MIN_WINDOW, MAX_WINDOW) as u32,
            scheduler: has_scheduler.then(|| SchedulerSettings {
                launcher_is_mpi: self.launcher_is_mpi(),
                leave_kill: settings.leave_kill_to_scheduler,
                output_file: inside(os::stdout_file()),
                exit_code_file: inside(self.exit_code_file.clone()),
            }),
            uses_mpi: self.start() != Start::PerHost,
            stack_hook: settings.stack_hook || self.is_watched(),
            measuring: self.measuring(),
        }
    }

    pub fn measuring(&self) -> MeasureSettings {
        MeasureSettings { progress: self.settings.progress.clone() }
    }
}
