use std::ffi::OsString;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::acquire::{self, Updates};
use crate::env::Environment;
use crate::setters::setters;
use crate::submit::{self, CurrentJob, JobState, SchedulerJob, Submission, SubmissionPlan};
use crate::task::TaskVariable;
use crate::{Command, Error, Invocation, Job};

/// One way of starting processes on hosts.
///
/// A simple backend needs only the methods that have no default.
#[async_trait]
pub trait Runner: Send + Sync {
    /// The name that `--launcher` takes.
    fn name(&self) -> &str;

    /// Is this launcher installed, and is it really this one? Says what it found, or why not.
    async fn backend_exists(&self) -> Availability;

    /// Refuses what this launcher cannot do, before anything starts.
    fn validate_args(&self, job: &Job) -> Result<(), Error>;

    /// The command or commands that start `job`. The result owns any temporary files.
    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error>;

    /// What this launcher can do. Callers branch on this, never on the name.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// What a line that the launcher printed means.
    fn classify(&self, _line: &str) -> Remark {
        Remark::Other
    }

    /// Whether [`classify`](Self::classify) waits for another program, as a plug-in's does. An
    /// asynchronous caller then calls it on a thread of its own.
    fn classify_may_block(&self) -> bool {
        false
    }

    /// Whether `job`, through its launcher arguments, runs inside a container image.
    fn uses_image(&self, _job: &Job) -> bool {
        false
    }

    /// Whether `job`, through its launcher arguments, takes only a share of the caller's
    /// allocation. Only the launcher knows which hosts have a share free, so it chooses them.
    fn shares_allocation(&self, _job: &Job) -> bool {
        false
    }

    /// Whether `--launcher auto` should choose it, for a caller with this environment. A
    /// scheduler's launcher says yes inside that scheduler's jobs.
    fn claims(&self, _environment: &Environment) -> bool {
        false
    }

    /// The launcher's own variables that tell a process its place.
    fn task_variables(&self) -> Vec<TaskVariable> {
        Vec::new()
    }

    /// Creates the hosts of `job`, and returns once it has reported each as ready or as failed. An
    /// error stands for all that it has not reported. See [`acquire`].
    async fn acquire(&self, _job: &Job, _updates: &Updates<'_>) -> Result<(), Error> {
        Err(Error::usage(format!("the {} launcher cannot create hosts", self.name()))
            .hint("name them with --hosts or --hostfile"))
    }

    /// Provides the host with this `number` again after it was lost, and reports as
    /// [`acquire`](Self::acquire) does. `previous` is its name, if it has ever been ready.
    ///
    /// Often only the agent was lost, so a host that still works should be kept. The default keeps
    /// every host.
    async fn replace(
        &self,
        _job: &Job,
        number: usize,
        previous: Option<&str>,
        updates: &Updates<'_>,
    ) -> Result<(), Error> {
        acquire::keep(self.name(), number, previous, updates)
    }

    /// The commands that delete all that was created for `job`, and wait until it is gone. They are
    /// asked for first and run last, so they must also work if only a part was created, or nothing.
    fn release_cmd(&self, _job: &Job) -> Result<Invocation, Error> {
        Ok(Invocation::default())
    }

    /// What [`acquire`](Self::acquire) would create, as text for a dry run.
    fn manifests(&self, _job: &Job) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }

    /// What [`submit`](Self::submit) would do. It refuses what cannot be submitted, and contacts no
    /// scheduler. See [`submit`](mod@submit).
    fn plan_submission(&self, _submission: &Submission) -> Result<SubmissionPlan, Error> {
        Err(submit::unsupported(self.name()))
    }

    /// Hands a job to the scheduler, and returns as soon as that has accepted it.
    fn submit(&self, _submission: &Submission) -> Result<SchedulerJob, Error> {
        Err(submit::unsupported(self.name()))
    }

    /// The scheduler's job that a process with this environment runs in. It contacts no scheduler.
    fn current_job(&self, _environment: &Environment) -> Option<CurrentJob> {
        None
    }

    /// The state of each of `jobs`, in order, with as few requests as the scheduler allows.
    ///
    /// The caller deletes the files of a job that has ended. So if in doubt, give an error.
    fn job_states(&self, _jobs: &[SchedulerJob]) -> Result<Vec<JobState>, Error> {
        Err(submit::unsupported(self.name()))
    }

    /// Ends `job` for good, whether it is queued or runs. One that has ended already is no error.
    fn cancel(&self, _job: &SchedulerJob) -> Result<(), Error> {
        Err(submit::unsupported(self.name()))
    }

    /// The command that runs `argv` on the first host of a remote `job`, and prints its stdout.
    fn first_host_cmd(&self, _job: &SchedulerJob, _argv: &[OsString]) -> Result<Command, Error> {
        Err(submit::unsupported(self.name()))
    }

    /// The command that prints what the hosts of a remote `job` have printed: all of it, or that of
    /// the last `since`. Each line starts with a word that names its host, and its time as in RFC 3339.
    fn output_cmd(&self, _job: &SchedulerJob, _since: Option<Duration>) -> Result<Command, Error> {
        Err(submit::unsupported(self.name()))
    }

    /// Ends the allocation of `job`, and queues the job again under the same id.
    ///
    /// It must leave alone a job that is not running, since that may have been cancelled or requeued
    /// a moment ago. The exception is `is_ending`: the caller has seen the scheduler end the
    /// allocation for a [`Cause`](submit::Cause) after which the job is to go on.
    fn requeue(&self, _job: &SchedulerJob, _is_ending: bool) -> Result<(), Error> {
        Err(submit::unsupported(self.name()))
    }
}

/// Whether a launcher can be used here.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Availability {
    /// It is installed.
    Found {
        /// Its name and version, such as `Open MPI 4.1.4`.
        version: String,
    },
    /// It is absent, or another launcher stands in its place.
    Missing(Error),
}

/// What a launcher can do. The default is the least that a launcher offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Capabilities {
    /// It runs on the caller's machine only.
    pub local_only: bool,
    /// It takes [`Placement::Anywhere`](crate::Placement::Anywhere), and may wait in a queue.
    pub chooses_hosts: bool,
    /// Its processes belong to a Slurm step. That implies [`starts_slowly`](Self::starts_slowly),
    /// [`allocates_together`](Self::allocates_together),
    /// [`signals_processes`](Self::signals_processes), [`grants_devices`](Self::grants_devices), and
    /// Slurm's [task variables](Runner::task_variables) unless it names its own.
    pub scheduler_steps: bool,
    /// It takes [`Job::ssh_port`].
    pub ssh_port: bool,
    /// It takes [`Host::user`](crate::Host::user).
    pub remote_user: bool,
    /// It takes [`Job::keep_connections`].
    pub keep_connections: bool,
    /// What becomes of a command's stdin.
    pub input: Input,
    /// Whether its processes can call `MPI_Init`.
    pub mpi: Mpi,
    /// It creates the hosts that it chooses: see [`acquire`].
    pub creates_hosts: bool,
    /// Its hosts may first have to boot or to pull an image, so they get 15 minutes to check in.
    pub starts_slowly: bool,
    /// A scheduler gives it all of a job's hosts at once, and watches them. So one host cannot be
    /// added to a run, and the launcher is believed when it says that a host has failed.
    pub allocates_together: bool,
    /// A scheduler signals its processes directly, and perhaps their descendants too. A SIGTERM
    /// that they get means that the job was cancelled.
    pub signals_processes: bool,
    /// A scheduler decides which devices its processes may use, and sets their masks.
    pub grants_devices: bool,
    /// It can hand a whole job to its scheduler: see [`submit`](mod@submit).
    pub submits: bool,
    /// Such a job can go on in a new allocation, through [`Runner::requeue`].
    pub requeues: bool,
    /// Such a job shares no folder with its caller, and its program runs on every host.
    pub submits_remotely: bool,
}

impl Capabilities {
    /// The same, with all that [`scheduler_steps`](Self::scheduler_steps) implies.
    #[must_use]
    pub fn with_implied(mut self) -> Self {
        self.starts_slowly |= self.scheduler_steps;
        self.allocates_together |= self.scheduler_steps;
        self.signals_processes |= self.scheduler_steps;
        self.grants_devices |= self.scheduler_steps;
        self
    }
}

setters!(Capabilities {
    local_only: bool,
    chooses_hosts: bool,
    scheduler_steps: bool,
    ssh_port: bool,
    remote_user: bool,
    keep_connections: bool,
    input: Input,
    mpi: Mpi,
    creates_hosts: bool,
    starts_slowly: bool,
    allocates_together: bool,
    signals_processes: bool,
    grants_devices: bool,
    submits: bool,
    requeues: bool,
    submits_remotely: bool,
});

/// What becomes of a command's stdin in a [`Start::PerHost`](crate::Start::PerHost) job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Input {
    /// It cannot reach every process.
    #[default]
    None,
    /// [`Job::feed_stdin`] works, but by other commands than the launcher's usual one.
    Detour,
    /// With [`Job::feed_stdin`], the launcher copies it to every process.
    Broadcast,
    /// There is one command for each host, in order, and its stdin and stdout are the process's
    /// own, byte for byte.
    Pipes,
}

/// Whether a launcher's processes can call `MPI_Init`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mpi {
    /// No.
    #[default]
    Never,
    /// When [`Job::mpi`] is set.
    OnRequest,
    /// Yes.
    Always,
}

/// The meaning of a line that a launcher printed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remark {
    /// The job waits in a queue.
    Queued,
    /// The job has left the queue.
    Granted,
    /// A host cannot be reached or logged in to. The line gives the reason.
    Unreachable {
        /// The host as the line spells it, which for an ssh alias is its target.
        host: Option<String>,
        /// What the user can do about it.
        hint: String,
    },
    /// A known line that is of no use to anyone.
    Noise,
    /// Anything else.
    Other,
    /// An ssh server closed a connection before the login, so another try may succeed.
    LoginDropped,
    /// The launcher has failed on a host. If it knows the reason, that was in an earlier line.
    HostFailed {
        /// The host as the job names it.
        host: String,
        /// What the user can do about it, if no earlier line calls for another.
        hint: String,
    },
    /// The scheduler has cancelled the job.
    Cancelled,
    /// The scheduler has lost a node, which the line gives only by its number.
    NodeLost {
        /// The `SLURM_NODEID` of the tasks that were there.
        number: u32,
    },
    /// As [`Queued`](Self::Queued), and the line says why.
    QueuedFor {
        /// The reason, in words for the user.
        reason: String,
    },
}
