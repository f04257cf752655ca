//! What goes into the machine, and what comes out.

use std::time::Duration;

use launch_runner_core::acquire::HostUpdate;
use launch_runner_core::roster::Roster;
use launch_runner_core::submit::JobState;
use launch_runner_core::{Error, Remark};
use strum::IntoStaticStr;

use super::SchedulerCommand;
use crate::model::{AgentId, Event, HostId, Report, Signal};
use crate::protocol::{AgentIdentity, FromAgent, JoinRequest, SignalSender, ToAgent};

/// Something that has happened, or that the user asks for.
#[derive(Clone, Debug, IntoStaticStr)]
#[cfg_attr(test, derive(strum::VariantNames))]
pub enum MachineInput {
    /// Time has passed.
    Tick,
    /// This process has not run for this long. The machine's time leaves that out.
    Stalled(Duration),
    Connected {
        agent: AgentId,
        hostname: String,
        clock_ahead_ms: i64,
        identity: AgentIdentity,
    },
    /// Any message but output, which goes past the machine to the console.
    Message(AgentId, FromAgent),
    /// Output has come from this agent.
    Output(AgentId),
    /// An agent's connection has closed, or could not be made.
    Disconnected {
        agent: AgentId,
        error: Error,
    },
    /// The guardian of the agent with this mark says that none of its processes is left.
    ProcessesEnded(u64),
    /// A line that a launcher printed. `host` is set if that launcher serves only one host.
    LauncherOutput {
        host: Option<HostId>,
        line: String,
        remark: Remark,
    },
    /// A launcher that serves several hosts has exited.
    LauncherExited {
        hosts: Vec<HostId>,
        error: Error,
        was_killed: bool,
    },
    /// What has become of a host that the backend creates.
    HostUpdate(HostId, HostUpdate),
    /// Another instance wants to join. It is answered by `Admit`, `Reject` or `Postpone`.
    JoinRequest(JoinRequest),
    /// `--sync` has sent another piece to a host.
    SyncProgress,
    /// The job cannot go on.
    Fatal(Error),
    /// A signal to the head itself.
    Signal(Signal, SignalSender),
    /// The caller ends the job with this exit code.
    Finish(u8),
    /// Nothing reads the head's stdout any more.
    OutputClosed,
    GetStacks,
    /// The machine's `take_status` has the answer within a second.
    GetStatus,
    /// The user wants the ranks stopped, and started again.
    Restart,
    /// What the scheduler says about the job that the head runs in, if it has answered.
    Scheduler(Option<JobState>),
}

/// Something that the machine wants done.
#[derive(Clone, Debug, PartialEq, IntoStaticStr)]
pub enum Command {
    /// Start agents on these hosts. With `replaces_all`, end all earlier agents first.
    Launch {
        hosts: Vec<HostId>,
        replaces_all: bool,
    },
    /// Tell this host's agents to exit, and ignore whatever else comes from them.
    Release(HostId),
    /// Accept the instance of the last `JoinRequest`, as this agent.
    Admit(AgentId),
    /// Refuse the instance of the last `JoinRequest`.
    Reject(Error),
    /// Pass the last `JoinRequest` in again after this long.
    Postpone(Duration),
    /// Plan an attempt and start it. `hosts` pairs positions in `roster` with the hosts to start.
    Start {
        roster: Box<Roster>,
        hosts: Vec<(usize, HostId)>,
    },
    /// Have this spare import what it would need as the last host of `roster`.
    Preload {
        roster: Box<Roster>,
        host: HostId,
    },
    Send(AgentId, ToAgent),
    Publish(Event),
    Scheduler(SchedulerCommand),
    /// Always the last. Every agent that is left is to exit.
    End(Box<Report>),
}

impl MachineInput {
    /// The name of the variant, or that of the message. Unlike the contents, it is safe to log.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Message(_, message) => message.kind(),
            other => other.into(),
        }
    }
}

impl Command {
    /// The name of the variant, or that of the message. Unlike the contents, it is safe to log.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Send(_, message) => message.kind(),
            other => other.into(),
        }
    }
}
