//! All that is known about one host.

use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::facts::HostFacts;

use super::Time;
use super::launcher_log::LauncherLog;
use crate::model::AgentId;
use crate::protocol::PreparedContext;

/// A host whose ranks were at fault this often gives its place to a spare.
const MAX_FAULTS: u32 = 2;
/// An elastic job does without a host that it has lost this often lately, or it could shrink and
/// grow for ever.
const MAX_LOSSES: usize = 3;
const LOSS_MEMORY: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostState {
    /// No agent has been asked for.
    Unused,
    /// Its agents are starting, or preparing the host.
    Starting,
    Ready,
    /// Its agent has exited or could not start, but the host itself may be healthy.
    Disconnected,
    /// It stopped answering.
    Unresponsive,
    /// It is not to be tried again.
    Excluded,
}

/// The state of the launcher that has started a host's agents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LauncherState {
    Running,
    Exited,
    /// By SIGKILL, so whatever happens on the host now is an effect of that and not a cause.
    Killed,
}

#[derive(Clone, Debug)]
pub struct Host {
    /// `None` while the backend has not chosen the host.
    pub name: Option<String>,
    pub agents: Vec<AgentId>,
    pub slots: u32,
    /// The result of its preparation, for its other agents.
    pub prepared: PreparedContext,
    /// What it has reported about itself, or else the first reason why it could not.
    pub facts: Option<Result<Box<HostFacts>, Error>>,
    /// It has missed several heartbeats.
    pub is_quiet: bool,
    pub(super) state: HostState,
    /// The number by which an instance of a joined job is recognised when it comes back.
    pub(super) instance: Option<u64>,
    /// The position that it has asked for in a joined job.
    pub(super) node_rank: Option<u32>,
    /// How often one of its ranks was at fault.
    pub(super) fault_count: u32,
    /// How much speaks for its being down. It is zero once an agent has connected there.
    pub(super) doubt: u32,
    /// When every connected host, this one included, was last seen to be quiet.
    pub(super) quiet_with_all_at: Option<Time>,
    pub(super) launched_at: Time,
    /// How many tries in a row were abandoned because no agent came.
    pub(super) stuck_logins: u32,
    /// An agent has connected since it was last launched.
    pub(super) has_connected: bool,
    /// It is starting, and waits in the backend's queue. No time limit runs for it meanwhile.
    pub(super) is_queued: bool,
    /// It was last launched because it had been lost.
    pub(super) is_retry: bool,
    /// How many logins its ssh server has dropped since it was last launched.
    pub(super) dropped_logins: u32,
    pub(super) launcher: LauncherState,
    /// The output of a launcher that serves only this host.
    pub(super) launcher_log: LauncherLog,
    pub(super) clock_ahead_ms: i64,
    /// When it should be ready.
    pub(super) start_deadline: Time,
    /// The last few times at which its loss ended an attempt.
    pub(super) losses: Vec<Time>,
    pub(super) is_chosen_by_backend: bool,
    pub(super) is_prepared: bool,
    pub(super) connected_agents: usize,
}

impl Host {
    pub(super) fn new(name: Option<String>, agents: Vec<AgentId>) -> Self {
        Self {
            is_chosen_by_backend: name.is_none(),
            name,
            agents,
            slots: 0,
            prepared: PreparedContext::default(),
            facts: None,
            is_quiet: false,
            state: HostState::Unused,
            instance: None,
            node_rank: None,
            fault_count: 0,
            doubt: 0,
            quiet_with_all_at: None,
            launched_at: Time::ZERO,
            stuck_logins: 0,
            has_connected: false,
            is_queued: false,
            is_retry: false,
            losses: Vec::new(),
            dropped_logins: 0,
            launcher: LauncherState::Running,
            launcher_log: LauncherLog::default(),
            clock_ahead_ms: 0,
            start_deadline: Time::ZERO,
            is_prepared: false,
            connected_agents: 0,
        }
    }

    /// Its name, which is known by the time that it is ready.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub fn is_fully_connected(&self) -> bool {
        self.connected_agents == self.agents.len()
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.fault_count >= MAX_FAULTS
    }

    pub(super) fn count_loss(&mut self, now: Time) {
        self.losses.retain(|&at| now < at + LOSS_MEMORY);
        self.losses.push(now);
    }

    /// Whether it has been lost so often lately that it is used only if the job cannot run without.
    pub(super) fn is_avoided(&self, now: Time) -> bool {
        self.losses.iter().filter(|&&at| now < at + LOSS_MEMORY).count() >= MAX_LOSSES
    }

    /// A host that the backend chooses may be another machine next time.
    pub(super) fn add_doubt(&mut self, doubt: u32) {
        if !self.is_chosen_by_backend {
            self.doubt = self.doubt.saturating_add(doubt);
        }
    }

    /// Puts its name in front of `error`, if it has one.
    pub(super) fn locate(&self, error: Error) -> Error {
        match &self.name {
            Some(name) => error.at(name),
            None => error,
        }
    }

    pub(super) fn facts_mut(&mut self) -> Option<&mut HostFacts> {
        self.facts.as_mut()?.as_deref_mut().ok()
    }
}
