//! The hosts that a job may use, and their agents.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use launch_runner_core::facts::HostFacts;
use launch_runner_core::hostlist::fold;
use launch_runner_core::roster::Member;

use super::Time;
use super::host::{Host, HostState, LauncherState};
use super::launcher_log::LauncherLog;
use crate::model::{AgentId, HostId};
use crate::protocol::AgentIdentity;

#[derive(Clone, Debug)]
struct Agent {
    host: HostId,
    /// When its last message came. `None` unless it is connected.
    last_message_at: Option<Time>,
    identity: AgentIdentity,
}

/// The counts are updated as states change, so that no check-in costs a pass over all hosts.
#[derive(Clone, Debug, Default)]
pub struct Pool {
    hosts: Vec<Host>,
    agents: Vec<Agent>,
    pub(super) ready: usize,
    pub(super) ready_slots: u64,
    pub(super) starting: usize,
    /// Those of the starting hosts that wait in a queue.
    pub(super) queued: usize,
    pub(super) excluded: usize,
    /// How long the job's first agent took to connect.
    pub(super) first_login_time: Option<Time>,
}

impl Index<HostId> for Pool {
    type Output = Host;

    fn index(&self, host: HostId) -> &Host {
        &self.hosts[host.0]
    }
}

impl IndexMut<HostId> for Pool {
    fn index_mut(&mut self, host: HostId) -> &mut Host {
        &mut self.hosts[host.0]
    }
}

impl Pool {
    /// Adds a host. One without a name takes the name that its agent reports.
    pub fn add(&mut self, name: Option<String>, agents: usize) -> HostId {
        let host = HostId(self.hosts.len());
        let (first, identity) = (self.agents.len(), AgentIdentity::default());
        self.agents.resize(first + agents, Agent { host, last_message_at: None, identity });
        self.hosts.push(Host::new(name, (first..first + agents).map(AgentId).collect()));
        host
    }

    pub fn ids(&self) -> impl Iterator<Item = HostId> + use<> {
        (0..self.hosts.len()).map(HostId)
    }

    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    pub fn agent_count(&self) -> usize {
        self.agents.len()
    }

    pub fn host_of(&self, agent: AgentId) -> HostId {
        self.agents[agent.0].host
    }

    pub(super) fn agents_of(&self, hosts: &[HostId]) -> Vec<AgentId> {
        hosts.iter().flat_map(|&host| &self[host].agents).copied().collect()
    }

    pub(super) fn find(&self, name: &str) -> Option<HostId> {
        self.ids().find(|&host| self[host].name.as_deref() == Some(name))
    }

    /// The host of the last launch that the scheduler knows by this number.
    pub(super) fn find_numbered(&self, number: u32) -> Option<HostId> {
        let agents = self.agents.iter().filter(|it| it.identity.node_number == Some(number));
        agents.map(|it| it.host).find(|&host| self[host].has_connected)
    }

    /// `hosts` as a host list. Those that have no name yet are counted.
    pub(super) fn names(&self, hosts: impl IntoIterator<Item = HostId>) -> String {
        let names: Vec<_> = hosts.into_iter().map(|host| self[host].name.as_deref()).collect();
        let named = fold(names.iter().flatten());
        let unnamed = match names.iter().filter(|name| name.is_none()).count() {
            0 => return named,
            1 => "1 host".to_owned(),
            count => format!("{count} hosts"),
        };
        if named.is_empty() { unnamed } else { format!("{named} and {unnamed}") }
    }

    /// The hosts of `agents`, each once, as a host list.
    pub(super) fn names_of_agents(&self, agents: &BTreeSet<AgentId>) -> String {
        self.names(agents.iter().map(|&agent| self.host_of(agent)).collect::<BTreeSet<_>>())
    }

    /// A host as the planner sees it.
    pub(super) fn member(&self, host: HostId) -> Member {
        let mut member = Member::default();
        member.listed_at = host.0;
        member.name = self[host].name().to_owned();
        member.slots = self[host].slots;
        if let Some(Ok(facts)) = &self[host].facts {
            member.facts.clone_from(facts);
        }
        member
    }

    pub(super) fn in_state(&self, states: &[HostState]) -> Vec<HostId> {
        self.ids().filter(|&host| states.contains(&self[host].state)).collect()
    }

    /// How many hosts an attempt could have without trying a lost one again.
    pub(super) fn usable(&self) -> usize {
        self.ready + self.in_state(&[HostState::Unused]).len()
    }

    /// The hosts that should have been ready by now.
    pub(super) fn overdue(&self, now: Time) -> Vec<HostId> {
        let mut starting = self.in_state(&[HostState::Starting]);
        starting.retain(|&host| self[host].start_deadline <= now && !self[host].is_queued);
        starting
    }

    /// Says whether that has changed anything.
    pub(super) fn set_queued(&mut self, host: HostId, is_queued: bool) -> bool {
        let was_queued = std::mem::replace(&mut self[host].is_queued, is_queued);
        self.queued = self.queued + usize::from(is_queued) - usize::from(was_queued);
        was_queued != is_queued
    }

    pub(super) fn set_state(&mut self, host: HostId, state: HostState) {
        self.set_queued(host, false);
        let slots = u64::from(self[host].slots);
        match std::mem::replace(&mut self[host].state, state) {
            HostState::Starting => self.starting -= 1,
            HostState::Excluded => self.excluded -= 1,
            HostState::Ready => {
                self.ready -= 1;
                self.ready_slots -= slots;
            }
            _ => {}
        }
        match state {
            HostState::Starting => self.starting += 1,
            HostState::Excluded => self.excluded += 1,
            HostState::Ready => {
                self.ready += 1;
                self.ready_slots += slots;
            }
            _ => {}
        }
    }

    /// Notes that new agents are about to start on `host`.
    pub(super) fn expect_agents(&mut self, host: HostId, now: Time) {
        self.disconnect_host(host);
        self.expect_preparation(host);
        let host = &mut self[host];
        host.launched_at = now;
        host.has_connected = false;
        host.is_quiet = false;
        host.quiet_with_all_at = None;
        host.launcher = LauncherState::Running;
        host.launcher_log = LauncherLog::default();
        if host.is_chosen_by_backend {
            host.name = None;
        }
    }

    /// Notes that `host` is not ready until it has been prepared again.
    pub(super) fn expect_preparation(&mut self, host: HostId) {
        self.set_state(host, HostState::Starting);
        self[host].is_prepared = false;
    }

    /// Forgets every agent.
    pub(super) fn reset(&mut self) {
        for host in self.ids() {
            self.disconnect_host(host);
            self[host].has_connected = false;
            if matches!(self[host].state, HostState::Starting | HostState::Ready) {
                self.set_state(host, HostState::Unused);
            }
        }
    }

    pub(super) fn is_connected(&self, agent: AgentId) -> bool {
        self.agents[agent.0].last_message_at.is_some()
    }

    pub(super) fn connect(&mut self, agent: AgentId, hostname: String, now: Time) {
        let host = self.host_of(agent);
        if self[host].state == HostState::Starting && !self.is_connected(agent) {
            self.agents[agent.0].last_message_at = Some(now);
            let known = &mut self[host];
            known.connected_agents += 1;
            known.name.get_or_insert(hostname);
            known.stuck_logins = 0;
            known.has_connected = true;
            known.doubt = 0;
            let login_time = now - known.launched_at;
            self.first_login_time.get_or_insert(login_time);
            self.set_ready_if_complete(host);
        }
    }

    pub(super) fn set_prepared(&mut self, host: HostId, facts: Box<HostFacts>, slots: u32) {
        if self[host].state == HostState::Starting {
            self[host].facts = Some(Ok(facts));
            self[host].slots = slots;
            self[host].is_prepared = true;
            self.set_ready_if_complete(host);
        }
    }

    fn set_ready_if_complete(&mut self, host: HostId) {
        if self[host].is_prepared && self[host].is_fully_connected() {
            self.set_state(host, HostState::Ready);
        }
    }

    pub(super) fn note_message(&mut self, agent: AgentId, now: Time) {
        if let Some(at) = &mut self.agents[agent.0].last_message_at {
            *at = now;
        }
    }

    pub(super) fn disconnect(&mut self, agent: AgentId) {
        if self.agents[agent.0].last_message_at.take().is_some() {
            let host = self.host_of(agent);
            self[host].connected_agents -= 1;
        }
    }

    pub(super) fn disconnect_host(&mut self, host: HostId) {
        for agent in self[host].agents.clone() {
            self.disconnect(agent);
        }
    }

    pub(super) fn last_message_at(&self, agent: AgentId) -> Option<Time> {
        self.agents[agent.0].last_message_at
    }

    /// Each connected agent, and when its last message came.
    pub(super) fn last_messages(&self) -> Vec<(AgentId, Time)> {
        let agents = (0..self.agents.len()).map(AgentId);
        agents.filter_map(|agent| Some((agent, self.last_message_at(agent)?))).collect()
    }

    pub fn identity(&self, agent: AgentId) -> AgentIdentity {
        self.agents[agent.0].identity
    }

    pub(super) fn set_identity(&mut self, agent: AgentId, identity: AgentIdentity) {
        self.agents[agent.0].identity = identity;
    }
}
