//! How a job ended.

use launch_runner_core::Error;
use launch_runner_core::role::Replica;
use serde::{Deserialize, Serialize};

use super::{ProcessName, ReplicaFailure, ReplicaRanks, StackGroup, TimeAccount};

/// How a job ended. As JSON it is `report.json`; displayed, it is the few lines that end a failed
/// job, and nothing for one that went well.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// The job's id.
    pub job_id: String,
    /// The code that `launch` exits with.
    pub exit_code: u8,
    /// Every attempt, in order. The last has no ranks if it could not start.
    pub attempts: Vec<Attempt>,
    /// Why a job that did not succeed has left restarts unused.
    #[serde(default)]
    pub not_restarted: Option<String>,
    /// The share of the time that went into steps that were not repeated. Known only with a pattern
    /// for progress.
    #[serde(default)]
    pub goodput: Option<f64>,
    /// Only its allocation has ended, and the job goes on in another.
    #[serde(default)]
    pub requeued: bool,
    /// Why a job whose allocation has ended does not go on in another.
    #[serde(default)]
    pub not_requeued: Option<String>,
}

impl Report {
    pub(crate) fn new(job_id: &str, attempts: Vec<Attempt>) -> Self {
        let exit_code = attempts.last().map_or(0, |attempt| attempt.exit_code);
        let goodput = TimeAccount::of(&attempts).and_then(|time| time.goodput());
        let job_id = job_id.to_owned();
        let (not_restarted, not_requeued, requeued) = (None, None, false);
        Self {
            version: 1,
            job_id,
            exit_code,
            attempts,
            not_restarted,
            goodput,
            requeued,
            not_requeued,
        }
    }

    /// The report of a job that `error` kept from starting.
    pub(crate) fn from_error(job_id: &str, error: Error) -> Self {
        Self::new(job_id, vec![Attempt::from_error(error)])
    }

    /// Where the time of all attempts went. Known only with a pattern for progress.
    pub fn time(&self) -> Option<TimeAccount> {
        TimeAccount::of(&self.attempts)
    }

    /// What kept the job from running, if it was no process of the job.
    pub fn error(&self) -> Option<&Error> {
        self.attempts.last()?.error.as_ref()
    }
}

impl std::error::Error for Report {}

/// One try at running a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Attempt {
    /// How many came before it.
    pub number: u32,
    /// Its hosts, in rank order.
    pub hosts: Vec<String>,
    /// How many ranks they ran.
    pub ranks: u32,
    /// How long it took.
    pub seconds: f64,
    /// What ended it.
    pub outcome: Outcome,
    /// The exit code that goes with that.
    pub exit_code: u8,
    /// The process at fault.
    pub culprit: Option<Exit>,
    /// The ranks that failed because the culprit did.
    pub followers: Vec<u32>,
    /// The ranks that were told to stop.
    pub stopped: Vec<u32>,
    /// The ranks that were killed at the end of the grace period.
    pub killed: Vec<u32>,
    /// What went wrong, where no process is at fault.
    pub error: Option<Error>,
    /// Where the processes of a hung attempt were.
    pub stacks: Vec<StackGroup>,
    /// The processes that outlived SIGKILL, each with its host.
    pub survivors: Vec<String>,
    /// The hosts whose loss ended it. Those that only followed are left out.
    pub lost_hosts: Vec<String>,
    /// The lost hosts that never confirmed that their processes had ended. Their leases have ended
    /// them, unless both of the agent's processes there were killed.
    pub unconfirmed: Vec<String>,
    /// What the evidence says about a hang, or about a failure that another rank has caused.
    pub verdict: Option<String>,
    /// Who stopped it, if it was cancelled or its allocation has ended.
    pub reason: Option<Reason>,
    /// The id of the scheduler's job that it ran in.
    pub scheduler_job: Option<String>,
    /// When it began, in milliseconds since 1970.
    pub started_ms: Option<i64>,
    /// When it ended, in milliseconds since 1970.
    pub ended_ms: Option<i64>,
    /// Where its time went. Known only with a pattern for progress.
    pub time: Option<TimeAccount>,
    /// The process whose failure ended it, where the culprit is another that did not fail itself.
    pub failed_peer: Option<Exit>,
    /// In a job of roles, which of its ranks each replica has.
    pub replicas: Vec<ReplicaRanks>,
    /// The latest failures of replicas that it has outlived.
    pub replica_failures: Vec<ReplicaFailure>,
}

impl Attempt {
    pub(crate) fn from_error(error: Error) -> Self {
        let exit_code = error.exit_code();
        Self { outcome: Outcome::Error, exit_code, error: Some(error), ..Self::default() }
    }
}

/// What ended an attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// Every rank exited 0.
    #[default]
    Succeeded,
    /// A process failed.
    Failed,
    /// A host, its agent or the backend was lost.
    HostLost,
    /// It could not start or go on.
    Error,
    /// A signal stopped it.
    Cancelled,
    /// Its time ran out.
    TimedOut,
    /// Nothing was written for too long.
    Hung,
    /// It was stopped so that an attempt with more hosts could start.
    Resized,
    /// Nobody reads its output any more.
    OutputClosed,
    /// Its caller ended it.
    Finished,
}

/// Who stopped an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The scheduler.
    Scheduler,
    /// `launch stop`.
    Stop,
    /// `launch restart`.
    Restart,
    /// A signal, such as that of Ctrl-C.
    Signal,
    /// The time limit of the scheduler's allocation.
    TimeLimit,
    /// The scheduler, which gave its hosts to another job.
    Preempted,
    /// The failure of a node of the scheduler's allocation.
    NodeFailure,
}

/// How one process ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Exit {
    /// Its rank, if it has one.
    pub rank: Option<u32>,
    /// Its name, if it has one.
    pub name: Option<String>,
    /// Its host.
    pub host: String,
    /// Its exit code, or 128 plus the number of the signal that killed it.
    pub code: u8,
    /// The name of that signal.
    pub signal: Option<String>,
    /// What was wrong with it, where it did not exit by itself.
    pub problem: Option<String>,
    /// Its traceback, or else its last error lines.
    pub last_words: String,
    /// The replica that it belongs to, in a job of roles.
    pub replica: Option<Replica>,
    /// Its rank within that replica.
    pub replica_rank: Option<u32>,
}

impl Exit {
    /// That of `process`, with nothing known about its end yet.
    pub(crate) fn of(process: &ProcessName) -> Self {
        let ProcessName { rank, name, replica, replica_rank } = process.clone();
        Self { rank, name, replica, replica_rank, ..Self::default() }
    }
}
