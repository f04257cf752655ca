//! The agents that this process starts: their connections, and the output and input that pass over
//! them. It decides nothing, and keeps only what the machine has no use for.

use std::collections::HashSet;
use std::sync::Arc;

use launch_runner_core::Error;
use launch_runner_core::roster::Roster;
use tokio::sync::mpsc;

use super::call::CallChannel;
use super::stdin::StdinForwarder;
use super::sync::{SyncFolder, SyncSender};
use super::{AgentSet, Console, JobConfig, work};
use crate::machine::{Command, MachineInput, Pool};
use crate::model::{AgentId, Event, HostId, Reason};
use crate::os::OrLog;
use crate::output::{Chunk, OutputSource};
use crate::protocol::link::Sender;
use crate::protocol::{AgentSettings, FromAgent, ToAgent};
use crate::transport::{EventSender, HostAgents, LaunchId, Transport, TransportEvent};

pub struct LaunchedAgents {
    config: Arc<JobConfig>,
    settings: AgentSettings,
    transport: Box<dyn Transport>,
    console: Console,
    events: mpsc::UnboundedReceiver<TransportEvent>,
    event_queue: mpsc::UnboundedSender<TransportEvent>,
    agents: Vec<AgentEntry>,
    /// The launch of each host's current agents. `None` for a host that has none.
    launches: Vec<Option<LaunchId>>,
    next_launch: LaunchId,
    /// The launches before this one have been closed.
    first_open_launch: LaunchId,
    stdin: StdinForwarder,
    sync: Option<SyncSender>,
    call: Option<CallChannel>,
    /// What the current attempt offers once it is healthy.
    endpoint: Option<String>,
    /// The planner's warnings and notices so far, since each is shown once.
    shown: HashSet<String>,
}

struct AgentEntry {
    host: HostId,
    /// The first agent of each host prepares it.
    is_first: bool,
    link: Option<Sender>,
    /// Its processes, in the order of its plan.
    sources: Vec<Arc<OutputSource>>,
    /// The bytes of output for which it has had no credit yet.
    uncredited: u32,
}

impl LaunchedAgents {
    pub fn new(
        config: Arc<JobConfig>,
        pool: &Pool,
        transport: Box<dyn Transport>,
        console: Console,
    ) -> Self {
        let entry = |agent| {
            let host = pool.host_of(agent);
            let is_first = pool[host].agents[0] == agent;
            AgentEntry { host, is_first, link: None, sources: Vec::new(), uncredited: 0 }
        };
        let (event_queue, events) = mpsc::unbounded_channel();
        Self {
            settings: config.agent_settings(pool.agent_count()),
            call: config.settings.call.as_ref().map(CallChannel::new),
            config,
            transport,
            console,
            events,
            event_queue,
            agents: (0..pool.agent_count()).map(AgentId).map(entry).collect(),
            launches: vec![None; pool.hosts().len()],
            next_launch: LaunchId(0),
            first_open_launch: LaunchId(0),
            stdin: StdinForwarder::default(),
            sync: None,
            endpoint: None,
            shown: HashSet::new(),
        }
    }

    /// Has each host get a copy of `folder` before it is prepared.
    pub fn syncing(self, folder: Option<Arc<SyncFolder>>) -> Self {
        Self { sync: folder.map(SyncSender::new), ..self }
    }

    /// Does the I/O that `event` calls for, and gives what the machine should know of it.
    fn on_event(
        &mut self,
        TransportEvent { launch, mut input, link }: TransportEvent,
    ) -> Option<MachineInput> {
        if !self.is_current(launch, &mut input) {
            tracing::trace!(kind = input.kind(), "ignoring an event of an earlier launch");
            return None;
        }
        match input {
            MachineInput::Connected { agent, .. } => self.welcome(agent, launch, link?),
            MachineInput::Message(agent, FromAgent::Output { process, stream, bytes, last }) => {
                let entry = &mut self.agents[agent.0];
                let source = Arc::clone(entry.sources.get(process as usize)?);
                let length = bytes.len().try_into().unwrap_or(u32::MAX);
                entry.uncredited = entry.uncredited.saturating_add(length);
                // Credit is returned in large steps, since a reply to every line would double the
                // traffic.
                let link =
                    entry.link.as_ref().filter(|_| entry.uncredited >= self.settings.window / 4);
                let credit =
                    link.cloned().map(|link| (link, std::mem::take(&mut entry.uncredited)));
                self.console.write(Chunk { source, stream, bytes, last, credit });
                return Some(MachineInput::Output(agent));
            }
            MachineInput::Message(agent, FromAgent::StdinTaken(it)) => {
                self.stdin.on_report(agent, it)
            }
            MachineInput::Message(agent, FromAgent::SyncWritten) => {
                self.sync.as_ref()?.on_written(agent);
                return Some(MachineInput::SyncProgress);
            }
            MachineInput::Message(agent, FromAgent::Call(message)) => {
                let link = self.agents[agent.0].link.clone()?;
                let events = self.events_of(launch);
                return Some(self.call.as_ref()?.on_message(agent, message, link, events));
            }
            MachineInput::Disconnected { agent, ref error } => {
                tracing::info!(?agent, error.message, "an agent has disconnected");
                self.agents[agent.0].link = None;
                self.forget(agent);
            }
            _ => {}
        }
        Some(input)
    }

    /// Whether `input` is about agents that have not been released or replaced since `launch`.
    /// Where it is about several hosts, the others are taken out of it.
    fn is_current(&self, launch: LaunchId, input: &mut MachineInput) -> bool {
        let has = |host: HostId| self.launches[host.0] == Some(launch);
        match input {
            MachineInput::Connected { agent, .. }
            | MachineInput::Message(agent, _)
            | MachineInput::Disconnected { agent, .. } => has(self.agents[agent.0].host),
            MachineInput::LauncherOutput { host: Some(host), .. }
            | MachineInput::HostUpdate(host, _) => has(*host),
            MachineInput::LauncherExited { hosts, .. } => {
                hosts.retain(|&host| has(host));
                !hosts.is_empty()
            }
            // It names the very agent that it is about.
            MachineInput::ProcessesEnded(_) => true,
            _ => launch >= self.first_open_launch,
        }
    }

    fn events_of(&self, launch: LaunchId) -> EventSender {
        EventSender { launch, queue: self.event_queue.clone() }
    }

    /// Ends what is being sent to `agent`.
    fn forget(&mut self, agent: AgentId) {
        self.stdin.disconnect(agent);
        self.sync.iter_mut().for_each(|sync| sync.forget(agent));
        self.call.iter_mut().for_each(|call| call.forget(agent));
    }

    fn welcome(&mut self, agent: AgentId, launch: LaunchId, link: Sender) {
        tracing::debug!(?agent, "an agent has connected");
        let AgentEntry { host, is_first, .. } = self.agents[agent.0];
        link.send(&ToAgent::Welcome(Box::new(self.settings.clone())));
        if is_first {
            let events = self.events_of(launch);
            if let Some(call) = &mut self.call {
                call.send_input(agent, link.clone(), events.clone());
            }
            let prepare = ToAgent::Prepare(Box::new(self.config.planner.prepare(host.0)));
            match &mut self.sync {
                None => link.send(&prepare),
                Some(sync) => {
                    let name = format!("{}-{}", self.config.id, host.0);
                    sync.start(name, agent, link.clone(), prepare, events);
                }
            }
        }
        self.agents[agent.0] =
            AgentEntry { host, is_first, link: Some(link), sources: Vec::new(), uncredited: 0 };
    }

    fn launch(&mut self, hosts: &[HostId], pool: &Pool) -> Result<(), Error> {
        tracing::info!(
            hosts = hosts.len(),
            launcher = self.config.runner.name(),
            "starting agents"
        );
        let launch = self.next_launch;
        self.next_launch.0 += 1;
        let with_agents = |&host: &HostId| HostAgents { host, agents: pool[host].agents.clone() };
        let events = self.events_of(launch);
        self.transport.launch(hosts.iter().map(with_agents).collect(), events)?;
        for host in hosts {
            self.launches[host.0] = Some(launch);
        }
        Ok(())
    }

    fn start(
        &mut self,
        roster: &Roster,
        hosts: &[(usize, HostId)],
        pool: &Pool,
    ) -> Result<(), Error> {
        tracing::info!(roster.attempt, hosts = roster.members.len(), "starting an attempt");
        let planned = work::plan(&self.config, roster, hosts, pool)?;
        self.endpoint = planned.endpoint;
        let warnings = planned.warnings.into_iter().map(|it| (it, Event::Warning as fn(_) -> _));
        let notices = planned.notices.into_iter().map(|it| (it, Event::Notice as fn(_) -> _));
        for (text, event) in warnings.chain(notices) {
            if self.shown.insert(text.clone()) {
                self.console.publish(event(text));
            }
        }
        let mut stdin_readers = Vec::new();
        for share in planned.shares {
            let entry = &mut self.agents[share.agent.0];
            entry.sources = share.sources;
            if let Some(link) = &entry.link {
                link.send_frames(share.frames);
                stdin_readers.extend(share.reads_stdin.then(|| (share.agent, link.clone())));
            }
        }
        if roster.replica_restarts.is_empty() {
            self.stdin.connect(stdin_readers);
        }
        Ok(())
    }

    /// A spare that cannot be planned is no reason to end a job that may never need it.
    fn preload(&self, roster: &Roster, agent: AgentId) {
        let plan = self.config.planner.plan(roster).and_then(|it| it(roster.members.len() - 1));
        if let Some((link, plan)) =
            self.agents[agent.0].link.as_ref().zip(plan.or_log("plan a spare"))
        {
            link.send(&ToAgent::Preload(plan.processes));
        }
    }

    fn is_connected(&self, host: HostId, pool: &Pool) -> bool {
        pool[host].agents.iter().all(|agent| self.agents[agent.0].link.is_some())
    }

    fn tell_to_exit(&mut self, host: HostId, pool: &Pool) {
        self.launches[host.0] = None;
        for &agent in &pool[host].agents {
            self.forget(agent);
            if let Some(link) = self.agents[agent.0].link.take() {
                link.send(&ToAgent::Exit);
                link.close();
            }
        }
    }

    /// Ends every agent and every launcher.
    async fn close(&mut self, pool: &Pool) {
        for host in pool.ids() {
            if self.launches[host.0].is_some() && !self.is_connected(host, pool) {
                self.transport.abandon(host, false);
            }
            self.tell_to_exit(host, pool);
        }
        self.first_open_launch = self.next_launch;
        self.transport.close().await;
    }
}

impl AgentSet for LaunchedAgents {
    async fn next_input(&mut self) -> MachineInput {
        loop {
            tokio::select! {
                biased;
                () = self.stdin.forward_next() => {}
                Some(event) = self.events.recv() => {
                    if let Some(input) = self.on_event(event) {
                        return input;
                    }
                }
            }
        }
    }

    async fn execute(&mut self, command: Command, pool: &Pool) -> Result<(), Error> {
        match command {
            Command::Launch { hosts, replaces_all } => {
                if replaces_all {
                    self.close(pool).await;
                }
                self.launch(&hosts, pool)?;
            }
            Command::Release(host) => {
                self.transport.abandon(host, self.is_connected(host, pool));
                self.tell_to_exit(host, pool);
            }
            Command::Start { roster, hosts } => self.start(&roster, &hosts, pool)?,
            Command::Preload { roster, host } => self.preload(&roster, pool[host].agents[0]),
            Command::Send(agent, message) => {
                if let Some(link) = &self.agents[agent.0].link {
                    link.send(&message);
                }
            }
            Command::Publish(Event::Ready(_)) => {
                self.console.publish(Event::Ready(self.endpoint.clone()))
            }
            Command::Publish(event) => {
                if let (Event::Restarting(attempt), Some(sync)) = (&event, &mut self.sync)
                    && attempt.reason == Some(Reason::Restart)
                {
                    sync.update()?;
                }
                self.console.publish(event);
            }
            Command::End(_) => self.close(pool).await,
            // No instance can ask these agents' head to let it join.
            Command::Admit(_) | Command::Reject(_) | Command::Postpone(_) => {}
            Command::Scheduler(_) => {}
        }
        Ok(())
    }

    fn links(&self) -> Vec<Sender> {
        self.agents.iter().filter_map(|agent| agent.link.clone()).collect()
    }
}
