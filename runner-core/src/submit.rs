//! Handing a whole job to a scheduler, and following it there.
//!
//! A backend with [`Capabilities::submits`](crate::Capabilities::submits) has these methods:
//!
//! | Method | Is called |
//! |-|-|
//! | [`Runner::plan_submission`] | Before anything is stored or submitted, and for a dry run |
//! | [`Runner::submit`] | Once, by the user's command |
//! | [`Runner::current_job`] | By the submitted program, inside its allocation |
//! | [`Runner::job_states`], [`Runner::cancel`] | By that program, and by any later command on any host |
//!
//! With [`Capabilities::requeues`](crate::Capabilities::requeues) it also has [`Runner::requeue`].
//!
//! With [`Capabilities::submits_remotely`](crate::Capabilities::submits_remotely) the job shares no
//! folder with its caller, and its program runs on every host, where `--join auto` must work. The
//! backend then has [`Runner::first_host_cmd`] and [`Runner::output_cmd`], and no `current_job`.
//! [`Runner::cancel`] is also called after the job's end, to delete what is left of it.
//!
//! The methods may block, and share no state. All that they need to find a job again is in the
//! [`SchedulerJob`] that `submit` has given, which the caller stores.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[cfg(doc)]
use crate::Runner;
use crate::{Error, Job};

/// The exit code with which a host of a remote job asks to be replaced. Any other code but 0 ends
/// the job, and so does 0 from the first host.
pub const REPLACE_ME: u8 = 75;

/// A job to hand to a scheduler.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Submission {
    /// Its id, its launcher arguments, and the hosts and slots to reserve. Its program supervises
    /// the ranks, and starts them itself. Neither the program nor its arguments are secret.
    pub job: Job,
    /// The name under which the scheduler is to show it. The default is made from its id.
    pub name: Option<String>,
    /// A file to append the program's output to, for a scheduler that keeps output in files.
    pub output: Option<PathBuf>,
    /// The job may be started again in a new allocation. Otherwise the scheduler must not do that.
    pub may_requeue: bool,
    /// How many of its hosts may fail while it goes on with the others, as a job with spares can.
    pub dispensable_hosts: usize,
    /// For a remote job, secret bytes that each host needs. The backend puts them in one or more
    /// files there, and adds their paths in order to the program's arguments.
    pub contents: Vec<u8>,
    /// For a remote job, how often each host may be replaced.
    pub replacements: u32,
}

impl std::fmt::Debug for Submission {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The contents are secret.
        f.debug_struct("Submission")
            .field("job", &self.job)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl Submission {
    /// `job` with no name, which runs once.
    pub fn new(job: Job) -> Self {
        Self {
            job,
            name: None,
            output: None,
            may_requeue: false,
            dispensable_hosts: 0,
            contents: Vec::new(),
            replacements: 0,
        }
    }
}

/// What a backend would make of a [`Submission`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SubmissionPlan {
    /// The command that submits the job, as a line of shell.
    pub command: String,
    /// What that command is given, such as a batch script.
    pub script: String,
    /// The launcher arguments that remain for starting the ranks inside the allocation.
    pub launcher_args: Vec<String>,
    /// How long each allocation lasts, in seconds, if the launcher arguments say.
    pub time_limit_seconds: Option<u64>,
    /// For a remote job, the name of its first host, where `--join auto` could not derive that.
    pub first_host: Option<String>,
}

/// A job that a scheduler has accepted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SchedulerJob {
    /// The scheduler's id for it.
    pub id: String,
    /// The launcher arguments that are needed to find it again, such as its cluster. They are kept
    /// after the job has ended, so they must hold no secret.
    #[serde(default)]
    pub launcher_args: Vec<String>,
}

impl SchedulerJob {
    /// The job with this id, where `launcher_args` lead.
    pub fn new(id: impl Into<String>, launcher_args: impl IntoIterator<Item = String>) -> Self {
        Self { id: id.into(), launcher_args: launcher_args.into_iter().collect() }
    }
}

/// The scheduler's job that a process runs in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CurrentJob {
    /// The job. It equals what [`Runner::submit`] gave for it.
    pub job: SchedulerJob,
    /// How often it had been requeued when this allocation began.
    #[serde(default)]
    pub requeues: u32,
}

/// What a scheduler says about a job. The default is a job that it does not know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct JobState {
    /// Where the job stands.
    pub phase: JobPhase,
    /// How often it has been requeued, by anyone. A requeue counts as soon as it is asked for.
    pub requeues: u32,
    /// Whether it can be requeued at all.
    pub can_requeue: bool,
    /// Why the scheduler ends its allocation, or has ended it, if the scheduler says.
    pub cause: Option<Cause>,
    /// How long a running job has left, in seconds, if it has a limit.
    pub seconds_left: Option<u64>,
    /// Why a queued job waits, in the scheduler's words.
    pub queue_reason: Option<String>,
    /// The exit code of its program, once it has ended.
    pub exit_code: Option<u8>,
    /// Why it has failed, where its program could not have said.
    pub error: Option<Error>,
}

impl JobState {
    /// [`seconds_left`](Self::seconds_left) as a duration.
    pub fn time_left(&self) -> Option<Duration> {
        self.seconds_left.map(Duration::from_secs)
    }
}

/// Where a job stands with its scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobPhase {
    /// It waits for an allocation.
    Queued,
    /// It has one.
    Running,
    /// Its allocation has ended, and its processes are being stopped.
    Ending,
    /// It is over, or the scheduler no longer knows it.
    #[default]
    Ended,
}

/// Why a scheduler ends an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// Its time has run out.
    TimeLimit,
    /// Another job gets its hosts.
    Preempted,
    /// One of its hosts has failed.
    NodeFailure,
    /// Someone has cancelled the job.
    Cancelled,
}

/// The error of a `launcher` that cannot submit.
pub fn unsupported(launcher: &str) -> Error {
    Error::usage(format!("--submit cannot be used with the {launcher} launcher"))
        .hint("use --detach to leave the job running, or a scheduler, such as --launcher slurm")
}
