//! The messages. In a joined job each member acts as one agent towards the head.

mod call;
mod inspection;

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::env::Edits;
use launch_runner_core::facts::HostFacts;
use launch_runner_core::process::{HostPlan, Preparation, ProcessSpec};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

pub use self::call::*;
pub use self::inspection::*;
use super::{AgentIdentity, LeaseTerms, MeasureSettings, Measurement, RosterSummary};
use crate::model::{Event, Exit, Report, Signal, Stream};
use crate::os;

/// An agent's first message. All later ones are [`FromAgent`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub hostname: String,
    pub clock_ms: i64,
    pub identity: AgentIdentity,
}

impl Hello {
    pub fn now(identity: AgentIdentity) -> Self {
        Self { hostname: os::hostname(), clock_ms: os::wall_clock_ms(), identity }
    }
}

/// A member's first message. All later ones are [`FromAgent`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// A random number, by which the head recognises its own member and one that comes back.
    pub instance: u64,
    pub job_name: String,
    /// The id of the job that it was in before, so that it does not join a later one by mistake.
    pub job_id: Option<String>,
    pub role: String,
    pub hostname: String,
    pub node_rank: Option<u32>,
    /// The size that this member expects the job to have.
    pub size: JobSize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSize {
    /// The fewest and the most hosts of an attempt.
    pub min_hosts: usize,
    pub max_hosts: usize,
    /// The ranks of an attempt, where its number of hosts is not known.
    pub ranks: Option<u32>,
}

impl JobSize {
    pub fn is_elastic(&self) -> bool {
        self.min_hosts < self.max_hosts && self.ranks.is_none()
    }
}

/// From the head to an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr)]
pub enum ToAgent {
    /// Always the first.
    Welcome(Box<AgentSettings>),
    /// A part of the folder that becomes the working directory.
    Sync(SyncPart),
    /// Goes to a host's first agent, which answers `Ready` or `Error`.
    Prepare(Box<Preparation>),
    /// Addresses to try, for each of some other hosts. Answered by `Probed`.
    Probe(Vec<Vec<IpAddr>>),
    /// Gives the processes of an attempt, and starts stage 0 unless the plan is a revision.
    Start(Box<Work>),
    /// Starts this stage. Answered by `Spawned`, and then by `Healthy`.
    StartStage(u32),
    /// Ends the processes of this stage and above, so stage 0 ends all. Answered by `Stopped`.
    Stop { stage: u32, reason: StopReason },
    /// Skips what is left of the grace period.
    Kill,
    /// Replaces the grace period with one that starts now. With `None` the agent sends no SIGKILL.
    SetGrace(Option<Duration>),
    /// Passes a signal on to the ranks.
    Signal(Signal),
    /// Freezes or resumes the processes, and the agent's lease.
    Suspend(bool),
    /// Allows this many more bytes of output.
    Credit(u32),
    /// A piece of the head's stdin, or its end if empty. Answered by `StdinTaken`.
    Stdin(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Answered by `Stacks`.
    GetStacks,
    /// Answers the `Heartbeat` with this time, and so renews the agent's lease.
    Renewed(Duration),
    /// In a joined job the head's terms replace those of the member.
    SetLease(LeaseTerms),
    /// Kills what these earlier agents have left on this host. One that is still stopping its ranks
    /// first gets `patience` to finish. Answered by `Cleared`.
    Clear { agents: Vec<AgentIdentity>, patience: Duration },
    /// Stops any processes, and exits.
    Exit,
    /// Goes to a member in place of `Start`. It plans its own processes from these numbers, unless
    /// the agent with this mark has been replaced meanwhile.
    StartMember { summary: Box<RosterSummary>, mark: u64 },
    /// Goes to a member, which shows it to its user.
    Event(Box<Event>),
    /// Tells a member how the job ended.
    Report(Box<Report>),
    /// Goes to a spare, with the processes that it is likely to run. It imports their libraries.
    Preload(Vec<ProcessSpec>),
    /// Goes to a member in place of `Preload`. It plans the processes from these numbers.
    PreloadMember(Box<RosterSummary>),
    /// Answered by `Measured`.
    Measure,
    /// Asks when the ranks entered their latest collectives. `Sampled` repeats this number.
    Sample(u32),
    /// Ends the processes of this stage alone, with all their descendants. Answered by
    /// `ReplicaStopped`.
    StopReplica { stage: u32, reason: StopReason },
    /// A part of a call's input, or the answer to a result.
    Call(CallToAgent),
}

/// From an agent to the head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr)]
#[cfg_attr(test, derive(strum::VariantNames))]
pub enum FromAgent {
    /// The host is prepared.
    Ready {
        facts: Box<HostFacts>,
        prepared: PreparedContext,
    },
    /// Comes from a member in place of `Ready`, since it counts its own ranks.
    MemberReady {
        facts: Box<HostFacts>,
        slots: u32,
    },
    /// Says which agent a member has from now on.
    MemberAgent(AgentIdentity),
    /// The agent could not do what it was asked to.
    Error(Error),
    /// Each address that was tried, and whether it answered.
    Probed(Vec<(IpAddr, bool)>),
    /// The processes of a stage have started.
    Spawned,
    /// Every process of this stage is healthy.
    Healthy {
        stage: u32,
        /// The next higher stage that the agent has processes of.
        next_stage: Option<u32>,
    },
    /// Whole lines, perhaps followed by the start of a line that has waited long enough.
    Output {
        process: u32,
        stream: Stream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        /// The stream has ended in the middle of a line.
        last: bool,
    },
    Exited(Box<ProcessExit>),
    /// Every worker of this stage has exited with code 0, and the stage has no service.
    Succeeded(u32),
    /// The ports for the next attempt.
    Ports {
        free: Vec<u16>,
        busy: Vec<u16>,
    },
    Stopped {
        stage: u32,
        result: StopResult,
    },
    /// The agent or the member itself got a signal that stops the job.
    Cancelled {
        signal: Signal,
        sender: SignalSender,
    },
    /// The agent will not run another attempt, for this reason. It still acts on `Stop`.
    Leaving(String),
    /// A member has lost its agent, for this reason. No `Stopped` will come for that agent.
    AgentLost(String),
    /// No process of the agents with these marks is left, apart from those that outlived SIGKILL.
    Cleared {
        marks: Vec<u64>,
        survivors: Vec<String>,
    },
    /// A member's caller has ended the job with this code.
    Finished(u8),
    /// Answers `Stdin`, and is also how an agent first asks for input.
    StdinTaken(StdinReport),
    /// Answers [`SyncPart::Mark`].
    SyncWritten,
    /// Each process, with its stack and its latest collectives.
    Stacks(Vec<Inspection>),
    /// Asks for the lease to be renewed. It holds the time of sending, by the agent's own clock.
    Heartbeat(Duration),
    /// A process has written output which the head has not received.
    Writing,
    Warning(String),
    /// Something to show under `-v`.
    Detail(String),
    /// The ranks' progress, or what they use of the host.
    Measured(Measurement),
    /// A member's user has asked for the ranks to be restarted.
    Restart,
    Sampled(Sample),
    ReplicaStopped {
        stage: u32,
        result: StopResult,
    },
    Call(CallFromAgent),
}

impl ToAgent {
    /// The name of the variant. Unlike the contents, it is safe to log.
    pub fn kind(&self) -> &'static str {
        self.into()
    }
}

impl FromAgent {
    /// The name of the variant. Unlike the contents, it is safe to log.
    pub fn kind(&self) -> &'static str {
        self.into()
    }
}

/// The settings that an agent needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentSettings {
    pub grace: Duration,
    pub lease: LeaseTerms,
    /// How many bytes of output may be in flight at once.
    pub window: u32,
    /// Present when a scheduler may signal the job's processes itself.
    pub scheduler: Option<SchedulerSettings>,
    /// The ranks can call `MPI_Init`, and so `MPI_Abort`.
    pub uses_mpi: bool,
    pub stack_hook: bool,
    pub measuring: MeasureSettings,
}

/// How an agent acts on a scheduler's signals.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SchedulerSettings {
    /// An MPI launcher also signals the process that it started, when another rank fails. So there
    /// a signal to the guardian alone is not taken for the scheduler's.
    pub launcher_is_mpi: bool,
    /// After the scheduler's signal, SIGKILL is left to the scheduler too.
    pub leave_kill: bool,
    /// If the scheduler kills the head too, the ranks' last output is appended to this file.
    pub output_file: Option<OsString>,
    /// In that case the exit code is written to this file, for the job's record.
    pub exit_code_file: Option<OsString>,
}

/// Who sent a signal that stops the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SignalSender {
    /// Ctrl-C, or the program that embeds the supervisor.
    User,
    Scheduler,
    /// Any process, which may only be passing on a scheduler's signal.
    Unknown,
    /// `launch stop`.
    Stop,
}

/// Why processes are stopped, which decides how soon they are signalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopReason {
    /// A helper gets a moment to exit by itself.
    Success,
    /// A rank that is printing a traceback is left to exit with its own code.
    Failure,
    /// The scheduler may be about to signal the ranks itself.
    Cancel,
}

/// What it took to stop an agent's processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StopResult {
    /// The ranks that were killed at the end of the grace period.
    pub killed_ranks: Vec<u32>,
    /// The names of other processes that were, where no rank was left.
    pub killed_others: Vec<String>,
    /// The processes that outlived SIGKILL.
    pub survivors: Vec<String>,
}

/// The result of preparing a host, which its other agents need too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PreparedContext {
    pub cwd: OsString,
    /// What the set-up commands changed.
    pub setup: Edits,
    /// What lets the ranks find the input of a call. It applies after all other changes.
    pub call: Edits,
}

/// One agent's share of an attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    /// The working directory and the environment, for an agent that did not prepare the host.
    pub inherit: Option<(OsString, Edits)>,
    pub plan: HostPlan,
    pub stdin: StdinPlan,
    pub devices: DeviceCheck,
    /// The attempt is under way, and a replica is about to start again from this plan.
    pub is_revision: bool,
}

/// What an agent does about its devices at the start of an attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceCheck {
    #[default]
    None,
    /// It notes what others use, for a later attempt to compare with.
    RecordBaseline,
    /// It waits until the attempt before has released them.
    AwaitRelease,
}

/// The processes that read the head's stdin, and how.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StdinPlan {
    pub readers: Vec<u32>,
    pub mode: StdinMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StdinMode {
    /// They get the head's stdin itself if the agent has it. Otherwise as `Counted`.
    #[default]
    Inherited,
    /// The first gets a pipe, and only what it reads from that is taken from the head's stdin.
    Counted,
    /// Each gets a pipe with a copy.
    Copied,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StdinReport {
    /// How many bytes of the last piece have been read.
    pub read: u32,
    pub wants_more: bool,
}

/// A process's exit, with what is needed to decide whether it is at fault.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessExit {
    /// The head fills in the host.
    pub exit: Exit,
    /// For a process of its role, this exit is a failure.
    pub is_failure: bool,
    /// It had been told to stop.
    pub was_stopped: bool,
    pub is_helper: bool,
    /// How long before its exit it began a traceback, if that was before it was told to stop.
    pub traceback_age: Option<Duration>,
}

/// A part of a folder that `--sync` copies. Paths are relative to that folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SyncPart {
    /// The name of the copy in the host's cache.
    Begin(String),
    Folder(OsString),
    Link {
        path: OsString,
        target: OsString,
    },
    File {
        path: OsString,
        mode: u32,
    },
    /// More of the last file.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Answered by `SyncWritten`, once all before it has been written.
    Mark,
    /// Ends the copy, or an update.
    End,
    /// After the `End` that is due, more parts will change the copy. It may come between any two
    /// parts, and the next attempt waits for that update.
    ExpectUpdate,
    /// A file, a link, or a folder if it is empty.
    Remove(OsString),
}
