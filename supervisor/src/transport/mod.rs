//! Starting agents and connecting to them, behind one trait.
//!
//! A transport only reports what happens to connections and launchers. The machine decides what
//! that means.

mod acquisition;
mod backend;
pub mod bootstrap;
mod child;
mod dial_back;
pub mod listener;
#[cfg(test)]
pub mod memory;
mod pipes;

use std::io;
use std::time::Duration;

use launch_runner_core::{Error, Runner, async_trait};
use tokio::io::AsyncRead;
use tokio::sync::mpsc;

pub use self::acquisition::Acquisition;
pub use self::bootstrap::AgentJob;
use self::dial_back::DialBack;
use self::pipes::Pipes;
use crate::machine::MachineInput;
use crate::model::{AgentId, HostId};
use crate::os::{self, OrLog, diagnostics};
use crate::protocol::link::{Receiver, Sender};
use crate::protocol::{Hello, announce};

/// How long a launcher may take to exit after its agents have been told to.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a launcher that has lost a host, and would wait for that host in vain.
const SHORT_EXIT_TIMEOUT: Duration = Duration::from_millis(500);

/// One way of reaching agents.
#[async_trait]
pub trait Transport: Send {
    /// Starts agents on `hosts`. Whatever becomes of them is sent to `events`.
    fn launch(&mut self, hosts: Vec<HostAgents>, events: EventSender) -> Result<(), Error>;

    /// Says that `host` has failed or is no longer needed, so that nothing waits long for it.
    fn abandon(&mut self, host: HostId, is_connected: bool);

    /// Waits for every launcher to exit, and ends any that takes too long.
    async fn close(&mut self);
}

/// The transport that suits the backend of `job`.
pub fn for_job(job: AgentJob) -> Box<dyn Transport> {
    if job.uses_pipes() { Box::new(Pipes::new(job)) } else { Box::new(DialBack::new(job)) }
}

/// A host, and the agents that it is to have.
#[derive(Clone, Debug)]
pub struct HostAgents {
    pub host: HostId,
    pub agents: Vec<AgentId>,
}

/// Identifies one call of [`Transport::launch`], so that late events of an earlier call can be told
/// from those of the agents that have replaced its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaunchId(pub u64);

#[derive(Debug)]
pub struct TransportEvent {
    pub launch: LaunchId,
    pub input: MachineInput,
    /// Comes with [`MachineInput::Connected`].
    pub link: Option<Sender>,
}

/// Sends the events of one launch to the head.
#[derive(Clone)]
pub struct EventSender {
    pub launch: LaunchId,
    pub queue: mpsc::UnboundedSender<TransportEvent>,
}

impl EventSender {
    pub fn send(&self, input: MachineInput) {
        self.send_event(input, None);
    }

    pub fn connected(&self, agent: AgentId, hello: Hello, link: Sender) {
        let clock_ahead_ms = hello.clock_ms.saturating_sub(os::wall_clock_ms());
        let Hello { hostname, identity, .. } = hello;
        let input = MachineInput::Connected { agent, hostname, clock_ahead_ms, identity };
        self.send_event(input, Some(link));
    }

    /// Passes on an agent's messages until its connection ends, and gives the error for that.
    pub async fn forward(
        &self,
        agent: AgentId,
        mut receiver: Receiver<impl AsyncRead + Unpin>,
    ) -> Error {
        loop {
            match receiver.receive().await {
                Ok(message) => self.send(MachineInput::Message(agent, message)),
                Err(error) => return connection_error(agent, &error),
            }
        }
    }

    /// Sends a line that a launcher printed. Gives its meaning, unless an agent wrote it.
    fn launcher_output(
        &self,
        runner: &dyn Runner,
        host: Option<HostId>,
        line: String,
    ) -> Option<launch_runner_core::Remark> {
        if diagnostics::relay_agent_line(&line) {
            return None;
        }
        if let Some(mark) = announce::parse_ended_line(&line) {
            self.send(MachineInput::ProcessesEnded(mark));
            return None;
        }
        let remark = runner.classify(&line);
        tracing::debug!(?host, line, ?remark, "the launcher printed a line");
        self.send(MachineInput::LauncherOutput { host, line, remark: remark.clone() });
        Some(remark)
    }

    fn send_event(&self, input: MachineInput, link: Option<Sender>) {
        let event = TransportEvent { launch: self.launch, input, link };
        self.queue.send(event).or_log("report to a head that has ended");
    }
}

/// The error for an agent whose connection has ended with `error`.
fn connection_error(agent: AgentId, error: &io::Error) -> Error {
    if error.kind() == io::ErrorKind::InvalidData {
        tracing::warn!(?agent, %error, "an agent sent something unreadable");
        return Error::cluster(format!("cannot read the agent's messages: {error}"))
            .hint("check that no login script or wrapper writes to stdout while the job runs");
    }
    tracing::debug!(?agent, %error, "an agent's connection has ended");
    Error::cluster("lost the connection to the agent")
        .hint("it was killed or its connection broke: look at that host's log and memory")
}
