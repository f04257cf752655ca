//! The head's half of fencing: no attempt starts while a process of an earlier one may be alive.
//!
//! An agent that is lost with processes holds the next attempt back until its host confirms that
//! they are gone, or until its lease has surely run out. Nothing else counts: neither a closed
//! connection nor a launcher's exit. Where the lease is not strict, only a confirmation counts.
//! `docs/concepts/fencing.md` has the argument.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use launch_runner_core::Error;

use super::host::HostState;
use super::{Time, World};
use crate::model::{AgentId, Event, HostId};
use crate::protocol::{AgentIdentity, ToAgent};

/// How long a host that was reachable when it was lost gets to start an agent that clears it.
const CLEARING_AGENT_TIMEOUT: Duration = Duration::from_secs(10);
const SURVIVORS_KEPT: usize = 20;

#[derive(Default)]
pub struct Fence {
    /// The lost agents that may have left processes, by their marks. One stays here after its lease
    /// has run out, so that its host is still cleared if it comes back.
    lost: BTreeMap<u64, LostAgent>,
    /// The marks of agents that were confirmed to have ended before their loss was noticed.
    ended: BTreeSet<u64>,
    /// The processes that clearing could not kill, each with its host.
    pub survivors: Vec<String>,
    /// When the last attempt ended on the other hosts. No host is cleared before that.
    pub clearing_began: Time,
}

struct LostAgent {
    identity: AgentIdentity,
    host: HostId,
    host_name: String,
    lost_at: Time,
    lease_over_at: Time,
    /// Its host was heard from until the end, so both of its processes may have been killed.
    was_answering: bool,
    /// The agent that has been asked to kill its processes.
    clearing_agent: Option<AgentId>,
    /// The job has gone on without a confirmation.
    is_passed: bool,
}

impl LostAgent {
    /// A member of a joined job stays connected while it replaces its agent.
    fn has_new_agent(&self, world: &World) -> bool {
        let host = &world.pool[self.host];
        host.is_fully_connected()
            && host.agents.iter().all(|&it| world.pool.identity(it) != self.identity)
    }

    /// Until when it holds the next attempt back.
    fn holds_until(&self, world: &World) -> Time {
        let expects_agent = self.was_answering
            && self.identity.process_table.is_some()
            && world.pool[self.host].state == HostState::Starting
            && !self.has_new_agent(world);
        match self.clearing_agent {
            Some(agent) if world.pool.is_connected(agent) => Time::MAX,
            _ if self.is_passed => Time::ZERO,
            _ if expects_agent => {
                self.lease_over_at.max(world.fence.clearing_began + CLEARING_AGENT_TIMEOUT)
            }
            _ => self.lease_over_at,
        }
    }
}

impl Fence {
    /// Takes a host's word that no process with this mark is left.
    pub fn confirm(&mut self, mark: u64) {
        if self.lost.remove(&mark).is_none() {
            self.ended.insert(mark);
        }
    }

    /// Takes the backend's word that the host of this name has stopped, with all its processes.
    pub fn confirm_stopped(&mut self, host: HostId, name: &str) {
        self.lost.retain(|_, lost| lost.host != host || lost.host_name != name);
    }

    /// The hosts on which a new agent could shorten the wait.
    pub fn hosts_to_clear(&self) -> BTreeSet<HostId> {
        let is_useful = |it: &&LostAgent| !it.is_passed && it.identity.process_table.is_some();
        self.lost.values().filter(is_useful).map(|it| it.host).collect()
    }

    /// The hosts that have not confirmed the end of the last attempt's processes, each once. From
    /// now on they hold nothing back.
    pub fn pass(&mut self) -> Vec<String> {
        self.ended.clear();
        let mut hosts = BTreeMap::new();
        for lost in self.lost.values_mut() {
            if !std::mem::replace(&mut lost.is_passed, true) {
                hosts.insert(lost.host, lost.host_name.clone());
            }
        }
        hosts.into_values().collect()
    }
}

impl World {
    /// Notes that a connected agent, which may have processes, will not be heard from again.
    pub fn fence_off(&mut self, agent: AgentId) {
        let (identity, host) = (self.pool.identity(agent), self.pool.host_of(agent));
        if self.fence.ended.remove(&identity.mark) {
            return;
        }
        // Every renewal of its lease answered a message that it sent before this one arrived.
        let last_heard_at = self.pool.last_message_at(agent).unwrap_or(self.now);
        let lost = LostAgent {
            identity,
            host,
            host_name: self.pool[host].name().to_owned(),
            lost_at: self.now,
            lease_over_at: last_heard_at + self.rules.lease.surely_over_after(),
            was_answering: !self.pool[host].is_quiet,
            clearing_agent: None,
            is_passed: false,
        };
        self.fence.lost.insert(identity.mark, lost);
    }

    /// Has a new agent kill what lost agents have left among the processes that it can see.
    pub fn clear_with(&mut self, agent: AgentId) {
        let Some(table) = self.pool.identity(agent).process_table else { return };
        let (mut agents, mut patience) = (Vec::new(), Duration::ZERO);
        for lost in self.fence.lost.values_mut() {
            let is_taken =
                lost.clearing_agent.is_some_and(|it| it != agent && self.pool.is_connected(it));
            if lost.identity.process_table == Some(table) && !is_taken {
                lost.clearing_agent = Some(agent);
                agents.push(lost.identity);
                // If it knows of its loss, its ranks are saving their work until then.
                let stopped_at = lost.lease_over_at.min(lost.lost_at + self.rules.grace);
                patience = patience.max(stopped_at.saturating_sub(self.now));
            } else if lost.clearing_agent == Some(agent) {
                // That was an earlier agent in the same place.
                lost.clearing_agent = None;
            }
        }
        if !agents.is_empty() {
            self.send(&[agent], &ToAgent::Clear { agents, patience });
        }
    }

    /// Takes the word of `agent` that the processes with these marks are gone, but for `survivors`.
    pub fn on_cleared(&mut self, agent: AgentId, marks: &[u64], survivors: &[String]) {
        let is_awaited =
            marks.iter().any(|it| self.fence.lost.get(it).is_some_and(|it| !it.is_passed));
        for &mark in marks {
            if self.fence.lost.contains_key(&mark) || mark == self.pool.identity(agent).mark {
                self.fence.confirm(mark);
            }
        }
        let host = self.pool[self.pool.host_of(agent)].name();
        let survivors = survivors.iter().take(SURVIVORS_KEPT).map(|it| format!("{it} on {host}"));
        if is_awaited {
            self.fence.survivors.extend(survivors);
        } else if let Some(first) = survivors.collect::<Vec<_>>().first() {
            self.publish(Event::Warning(format!(
                "{first}, of an earlier attempt, outlived SIGKILL"
            )));
        }
    }

    /// Why no attempt may start, although the wait for confirmations is over. A lease that is not
    /// strict lets ranks run for as long as they need to save their work.
    pub fn unfenced_error(&self) -> Option<Error> {
        let is_unfenced = !self.rules.lease.is_strict && !self.fence.lost.is_empty();
        (is_unfenced && self.now >= self.fenced_until()).then(|| {
            let hosts: BTreeSet<_> = self.fence.lost.values().map(|it| it.host).collect();
            let hosts = self.pool.names(hosts);
            Error::cluster(format!("cannot restart: the old ranks may still be running on {hosts}"))
                .hint("with --max-restarts, a lost host ends its ranks in time for a restart")
        })
    }

    /// Until when lost agents hold the next attempt back, unless their hosts confirm sooner.
    pub fn fenced_until(&self) -> Time {
        self.fence.lost.values().map(|it| it.holds_until(self)).max().unwrap_or_default()
    }

    /// The hosts that hold the next attempt back, and when their leases have surely run out.
    pub fn fenced_hosts(&self) -> (BTreeSet<&str>, Time) {
        let holding = self.fence.lost.values().filter(|it| it.holds_until(self) > self.now);
        let until = holding.clone().map(|it| it.lease_over_at).max().unwrap_or_default();
        (holding.map(|it| it.host_name.as_str()).collect(), until)
    }
}
