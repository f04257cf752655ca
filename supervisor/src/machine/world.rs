//! The state that every phase of a job works on, and that a member has too.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::facts::HostFacts;
use launch_runner_core::roster::Planner;

use super::fence::Fence;
use super::launcher::SharedLauncher;
use super::progress::History;
use super::{Command, Pool, Rules, Time};
use crate::model::{AgentId, Attempt, Event, HostId};
use crate::protocol::{AgentIdentity, PreparedContext, ToAgent};

pub struct World {
    pub rules: Rules,
    /// Its methods are pure functions, so the machine may call them.
    pub planner: Arc<dyn Planner>,
    pub pool: Pool,
    pub launcher: SharedLauncher,
    pub now: Time,
    pub commands: VecDeque<Command>,
    pub fence: Fence,
    /// The hosts whose facts already say which of one another's addresses they can reach.
    pub probed_hosts: Vec<HostId>,
    pub heartbeat_check_at: Time,
    /// The agents are suspended, and send no heartbeats.
    pub is_suspended: bool,
    /// When this process last came out of a long stall, and how long that was.
    pub last_stall: Option<(Time, Duration)>,
    /// `now` in milliseconds since 1970. It is only recorded, and decides nothing.
    pub wall_clock_ms: Option<i64>,
    /// The id of the scheduler's job that this process runs in.
    pub scheduler_job: Option<String>,
    /// The limit that applied when the ranks were last found to hang.
    pub hang_limit: Option<Duration>,
    pub history: History,
    /// How many of `--max-restarts` have been used, by the job or by single replicas.
    pub restarts: u32,
}

impl World {
    pub fn new(rules: Rules, planner: Arc<dyn Planner>, pool: Pool) -> Self {
        Self {
            rules,
            planner,
            pool,
            launcher: SharedLauncher::default(),
            now: Time::ZERO,
            commands: VecDeque::new(),
            fence: Fence::default(),
            probed_hosts: Vec::new(),
            heartbeat_check_at: Time::ZERO,
            is_suspended: false,
            last_stall: None,
            wall_clock_ms: None,
            scheduler_job: None,
            hang_limit: None,
            history: History::default(),
            restarts: 0,
        }
    }

    /// Records when and where `attempt` has ended. One that never ran also begins now.
    pub fn stamp(&self, attempt: &mut Attempt) {
        attempt.ended_ms = attempt.ended_ms.or(self.wall_clock_ms);
        attempt.started_ms = attempt.started_ms.or(attempt.ended_ms);
        attempt.scheduler_job = attempt.scheduler_job.take().or(self.scheduler_job.clone());
    }

    /// Sends `message` to those of `agents` that are connected.
    pub fn send(&mut self, agents: &[AgentId], message: &ToAgent) {
        let connected = agents.iter().filter(|&&agent| self.pool.is_connected(agent));
        self.commands.extend(connected.map(|&agent| Command::Send(agent, message.clone())));
    }

    pub fn publish(&mut self, event: Event) {
        self.commands.push_back(Command::Publish(event));
    }

    /// Starts agents on `hosts`, and gives them the whole of the start time-out.
    pub fn launch(&mut self, hosts: Vec<HostId>, replaces_all: bool) {
        for &host in &hosts {
            self.pool[host].start_deadline = self.now + self.rules.start_timeout;
            self.pool[host].dropped_logins = 0;
        }
        self.launch_again(hosts, replaces_all);
    }

    /// Starts agents on `hosts`, within the time that they had.
    pub fn launch_again(&mut self, hosts: Vec<HostId>, replaces_all: bool) {
        if replaces_all {
            self.pool.reset();
            self.launcher = SharedLauncher::default();
        }
        for &host in &hosts {
            self.pool.expect_agents(host, self.now);
        }
        self.commands.push_back(Command::Launch { hosts, replaces_all });
    }

    /// Tells the agents of `host` to exit. The head's own member stays, since the head ends with it.
    pub fn release(&mut self, host: HostId) {
        if self.is_own(host) {
            return;
        }
        self.pool.disconnect_host(host);
        self.launcher.cancel_retry(host);
        self.commands.push_back(Command::Release(host));
    }

    pub fn on_connected(
        &mut self,
        agent: AgentId,
        hostname: String,
        clock_ahead_ms: i64,
        identity: AgentIdentity,
    ) {
        let host = self.pool.host_of(agent);
        self.leave_queue(host);
        self.pool[host].clock_ahead_ms = clock_ahead_ms;
        self.pool.connect(agent, hostname, self.now);
        self.identify(agent, identity);
    }

    /// Notes who a new agent is, and has it clear its host.
    pub fn identify(&mut self, agent: AgentId, identity: AgentIdentity) {
        if self.pool.is_connected(agent) {
            self.pool.set_identity(agent, identity);
            self.clear_with(agent);
        }
    }

    /// Takes the facts of a host that its agent has prepared, and counts its ranks.
    pub fn on_ready(
        &mut self,
        host: HostId,
        mut facts: Box<HostFacts>,
        prepared: PreparedContext,
    ) -> Result<(), Error> {
        facts.clock_ahead_ms = self.pool[host].clock_ahead_ms;
        let slots = self.planner.slots(host.0, &facts)?;
        self.pool[host].prepared = prepared;
        self.set_prepared(host, facts, slots);
        Ok(())
    }

    pub fn set_prepared(&mut self, host: HostId, facts: Box<HostFacts>, slots: u32) {
        self.pool.set_prepared(host, facts, slots);
        self.probed_hosts.clear();
    }

    pub fn set_ports(&mut self, host: HostId, free: Vec<u16>, busy: Vec<u16>) {
        if let Some(facts) = self.pool[host].facts_mut() {
            facts.free_ports = free;
            facts.busy_ports = busy;
        }
    }

    /// The first of `times` that is still to come.
    pub fn earliest(&self, times: impl IntoIterator<Item = Option<Time>>) -> Option<Time> {
        times.into_iter().flatten().filter(|at| *at > self.now).min()
    }
}
