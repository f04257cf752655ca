//! What a running job tells its caller.

use std::path::PathBuf;
use std::time::Duration;

use launch_runner_core::Error;
use serde::{Deserialize, Serialize};

use super::{Attempt, Exit, Outcome, Reason, ReplicaFailure, Report, StackGroup};

/// Something that happened in a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// The scheduler has queued the job.
    Queued,
    /// This host is ready, and looks for the other instances of a joined job.
    Joining,
    /// Hosts are slow to check in. It is repeated while they are, and once more when all are ready.
    #[non_exhaustive]
    Waiting {
        /// How many are ready.
        ready: usize,
        /// How many are wanted.
        total: usize,
        /// The others: a host list, or how many where their names are not known.
        missing: String,
    },
    /// The processes of an attempt have started. The output and the exit of a process that ends
    /// quickly may come before this.
    #[non_exhaustive]
    Started {
        /// How many attempts came before.
        attempt: u32,
        /// The hosts, as a host list.
        hosts: String,
        /// How many ranks they run.
        ranks: u32,
    },
    /// These hosts, as a host list, have processes that are not healthy yet. In a job of roles it
    /// names the replicas too. It is repeated.
    Warming(String),
    /// Every process has started and is healthy. Gives what the job offers, if anything.
    Ready(Option<String>),
    /// A process wrote this. Sent only with [`capture_output`](crate::Supervisor::capture_output).
    #[non_exhaustive]
    Output {
        /// Its rank, if it has one.
        rank: Option<u32>,
        /// Where it wrote.
        stream: Stream,
        /// Whole lines, unless the process has paused within one.
        bytes: Vec<u8>,
    },
    /// A process has ended.
    Exited(Exit),
    /// The attempt's processes are being stopped.
    #[non_exhaustive]
    Stopping {
        /// Why.
        outcome: Outcome,
        /// How long they have.
        grace: Duration,
        /// `grace` does not apply. They have until the scheduler that cancelled the job kills them.
        #[serde(default)]
        kill_left_to_scheduler: bool,
        /// Who has cancelled the attempt. After [`Reason::Restart`] another follows.
        #[serde(default)]
        reason: Option<Reason>,
    },
    /// A host is lost, and the job does not depend on it.
    HostLost(Error),
    /// This attempt has ended, and another follows.
    Restarting(Box<Attempt>),
    /// The stacks that [`Control::stacks`](crate::Control::stacks) asked for, with the rarest first.
    Stacks(Vec<StackGroup>),
    /// The job's logs are in this folder.
    Logs(PathBuf),
    /// A line that the backend printed.
    Launcher(String),
    /// Stdout or stderr cannot be written to, for this reason. The job goes on.
    OutputLost(String),
    /// Always the last. The observer gets it after all output, and not at all if the job was
    /// stopped while nothing was reading that output.
    #[non_exhaustive]
    Ended {
        /// How the job ended.
        report: Box<Report>,
        /// The last line on stdout has no newline.
        mid_line: bool,
    },
    /// Something that the user should know.
    Warning(String),
    /// Something that the user may like to know.
    Notice(String),
    /// This instance has joined a job, whose id is this from now on.
    Joined(String),
    /// Something that explains what a host does, such as why its ranks start cold.
    Detail(String),
    /// What the ranks' collectives say about a hang, in a sentence. If there is one, it comes just
    /// before [`Event::Stacks`].
    Verdict(String),
    /// These ranks, and no others, now keep their peers waiting at collectives.
    Slow(Vec<u32>),
    /// The job's last allocation ended with this attempt, before its head could report that.
    Requeued(Box<Attempt>),
    /// A replica has failed, and has been stopped. The attempt goes on.
    ReplicaFailed(Box<ReplicaFailure>),
}

/// One of a process's output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}
