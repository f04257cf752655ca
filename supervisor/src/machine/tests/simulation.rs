//! Agents that do as they are told, in an order and with faults that the test chooses.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::facts::HostFacts;
use launch_runner_core::process::Preparation;
use launch_runner_core::roster::{HostPlans, Planner, Roster};
use launch_runner_core::{Error, Remark};

use crate::machine::{Command, Machine, MachineInput, Pool, Rules, Supply, Time};
use crate::model::{AgentId, Attempt, Event, Exit, HostId, Outcome};
use crate::protocol::{
    AgentIdentity, FromAgent, Inspection, JobSize, JoinRequest, LeaseTerms, PreparedContext,
    ProcessExit, StopResult, ToAgent,
};

pub const SECOND: Duration = Duration::from_secs(1);

pub fn rules(supply: Supply, min_hosts: usize, max_hosts: usize, max_restarts: u32) -> Rules {
    Rules {
        job_id: "0000000a".to_owned(),
        join_name: String::new(),
        replaces_instances: false,
        launcher_name: "launcher".to_owned(),
        launcher_is_mpi: supply == Supply::Mpi,
        launcher_is_scheduler: false,
        supply,
        size: JobSize { min_hosts, max_hosts, ranks: None },
        grace: 5 * SECOND,
        leave_kill_to_scheduler: false,
        start_timeout: 60 * SECOND,
        lease: LeaseTerms::new(6 * SECOND, None, max_restarts > 0 || min_hosts < max_hosts),
        hang_timeout: None,
        learns_hang_timeout: false,
        has_progress: false,
        is_watched: false,
        warms_spares: false,
        timeout: None,
        last_call: 2 * SECOND,
        max_restarts,
        restart_backoff: Duration::ZERO,
        no_restart_on: Vec::new(),
        is_survey: false,
        seed: 1,
    }
}

/// Two ranks on each host. The first host tries one address before an attempt starts.
pub struct TwoRanks;

impl Planner for TwoRanks {
    fn prepare(&self, _listed_at: usize) -> Preparation {
        Preparation::default()
    }

    fn slots(&self, _listed_at: usize, _facts: &HostFacts) -> Result<u32, Error> {
        Ok(2)
    }

    fn probes(&self, _roster: &Roster) -> Vec<Vec<Vec<std::net::IpAddr>>> {
        vec![vec![vec![[10, 0, 0, 1].into()]]]
    }

    fn plan<'a>(&'a self, _roster: &'a Roster) -> Result<HostPlans<'a>, Error> {
        unreachable!("the head plans, and not the machine")
    }
}

/// Hosts and agents are plain numbers here, to keep the tests short.
pub struct Simulation {
    pub machine: Machine,
    pub rules: Rules,
    pub now: Time,
    /// What is on its way from each agent.
    pub outboxes: Vec<VecDeque<MachineInput>>,
    /// The agents whose connection is open.
    pub connected: BTreeSet<usize>,
    /// The agents that answer nothing.
    pub silent: BTreeSet<usize>,
    /// The agents that have started processes, and have not been told to stop them.
    pub not_told_to_stop: BTreeSet<usize>,
    /// The agents that have started processes, and have not confirmed that they have ended.
    running: BTreeSet<usize>,
    /// The hosts on which a launch starts no agent.
    pub down: BTreeSet<usize>,
    /// The mark of each agent.
    pub marks: BTreeMap<usize, u64>,
    /// What an agent finds when it is asked for stacks.
    pub inspections: BTreeMap<usize, Inspection>,
    /// The hosts of each launch, and of each attempt.
    pub launches: Vec<(Time, Vec<usize>)>,
    pub attempts: Vec<Vec<usize>>,
    pub sent: Vec<ToAgent>,
    pub events: Vec<Event>,
    pub to_scheduler: Vec<crate::machine::SchedulerCommand>,
    pub rejections: Vec<Error>,
    pub ended: Option<Vec<Attempt>>,
    pub not_restarted: Option<String>,
    /// The kinds of input that the machine has been given.
    pub input_kinds: BTreeSet<&'static str>,
}

impl Simulation {
    pub fn new(rules: Rules, hosts: usize) -> Self {
        Self::with(rules, hosts, |machine| machine)
    }

    pub fn with(rules: Rules, hosts: usize, set_up: impl FnOnce(Machine) -> Machine) -> Self {
        let mut pool = Pool::default();
        let is_joined = rules.supply == Supply::Joining;
        let agents_per_host = if rules.supply == Supply::Mpi { 2 } else { 1 };
        for host in (0..hosts).filter(|_| !is_joined) {
            pool.add(Some(format!("n{host}")), agents_per_host);
        }
        let mut this = Self {
            outboxes: vec![VecDeque::new(); pool.agent_count()],
            machine: set_up(Machine::new(rules.clone(), Arc::new(TwoRanks), pool)),
            rules,
            now: Time::ZERO,
            connected: BTreeSet::new(),
            silent: BTreeSet::new(),
            not_told_to_stop: BTreeSet::new(),
            running: BTreeSet::new(),
            down: BTreeSet::new(),
            marks: BTreeMap::new(),
            inspections: BTreeMap::new(),
            launches: Vec::new(),
            attempts: Vec::new(),
            sent: Vec::new(),
            events: Vec::new(),
            to_scheduler: Vec::new(),
            rejections: Vec::new(),
            ended: None,
            not_restarted: None,
            input_kinds: BTreeSet::new(),
        };
        for _ in (0..hosts).filter(|_| is_joined) {
            this.input(MachineInput::JoinRequest(this.join_request()));
        }
        this.input(MachineInput::Tick);
        this
    }

    /// A job whose first attempt has started.
    pub fn running(rules: Rules, hosts: usize) -> Self {
        let mut this = Self::new(rules, hosts);
        this.pass(SECOND);
        this
    }

    /// A valid request from a host that has not joined before.
    pub fn join_request(&self) -> JoinRequest {
        let hostname = format!("n{}", self.outboxes.len());
        let size = self.rules.size;
        let instance = self.outboxes.len() as u64;
        JoinRequest {
            instance,
            job_name: String::new(),
            job_id: None,
            role: String::new(),
            hostname,
            node_rank: None,
            size,
        }
    }

    pub fn host_of(&self, agent: usize) -> HostId {
        self.machine.pool().host_of(AgentId(agent))
    }

    fn agents_of(&self, hosts: &[HostId]) -> Vec<usize> {
        self.machine.pool().agents_of(hosts).iter().map(|agent| agent.0).collect()
    }

    fn new_identity(&mut self, agent: usize) -> AgentIdentity {
        let mark = self.marks.values().max().map_or(1, |highest| highest + 1);
        self.marks.insert(agent, mark);
        let host = self.host_of(agent).0 as u32;
        AgentIdentity {
            mark,
            worker_pid: 0,
            process_table: Some(host.into()),
            node_number: Some(host),
        }
    }

    pub fn start_agents(&mut self, host: HostId) {
        if self.down.contains(&host.0) {
            return;
        }
        let agents = self.agents_of(&[host]);
        for &agent in &agents {
            self.connected.insert(agent);
            let (hostname, identity) = (format!("n{}", host.0), self.new_identity(agent));
            let hello = MachineInput::Connected {
                agent: AgentId(agent),
                hostname,
                clock_ahead_ms: 0,
                identity,
            };
            self.outboxes[agent] = [hello].into();
        }
        let ready =
            FromAgent::Ready { facts: Box::default(), prepared: PreparedContext::default() };
        self.send(agents[0], ready);
    }

    /// Queues a message from `agent`.
    pub fn send(&mut self, agent: usize, message: FromAgent) {
        if self.connected.contains(&agent) {
            self.outboxes[agent].push_back(MachineInput::Message(AgentId(agent), message));
        }
    }

    /// Ends an agent, and tells the machine nothing.
    pub fn close(&mut self, agent: usize) {
        for set in [&mut self.connected, &mut self.not_told_to_stop, &mut self.running] {
            set.remove(&agent);
        }
        self.outboxes[agent].clear();
    }

    /// Gives the machine an input, and carries out its commands.
    pub fn input(&mut self, input: MachineInput) {
        if let MachineInput::Message(agent, FromAgent::Stopped { stage: 0, .. }) = &input {
            self.running.remove(&agent.0);
        }
        if let MachineInput::Message(agent, FromAgent::AgentLost(_)) = &input {
            self.running.remove(&agent.0);
            self.not_told_to_stop.remove(&agent.0);
        }
        if self.ended.is_none() {
            self.input_kinds.insert(input.kind());
        }
        self.machine.handle(self.now, input);
        while let Some(command) = self.machine.next_command() {
            assert!(self.ended.is_none(), "{command:?} came after the end");
            self.execute(command);
        }
    }

    fn execute(&mut self, command: Command) {
        match command {
            Command::Launch { hosts, replaces_all } => {
                for agent in (0..self.outboxes.len()).filter(|_| replaces_all) {
                    self.close(agent);
                }
                self.launches.push((self.now, hosts.iter().map(|host| host.0).collect()));
                for host in hosts {
                    self.start_agents(host);
                }
            }
            Command::Release(host) => {
                for agent in self.agents_of(&[host]) {
                    self.close(agent);
                }
            }
            Command::Admit(AgentId(agent)) => {
                self.outboxes.push(VecDeque::new());
                self.connected.insert(agent);
                let identity = self.new_identity(agent);
                self.send(agent, FromAgent::MemberAgent(identity));
                self.send(agent, FromAgent::MemberReady { facts: Box::default(), slots: 2 });
            }
            Command::Postpone(_) => {}
            Command::Scheduler(command) => self.to_scheduler.push(command),
            Command::Reject(error) => self.rejections.push(error),
            Command::Preload { .. } => {}
            Command::Start { hosts, .. } => {
                assert!(self.running.is_subset(&self.silent), "the last attempt is still alive");
                let hosts: Vec<_> = hosts.into_iter().map(|(_, host)| host).collect();
                for agent in self.agents_of(&hosts) {
                    self.not_told_to_stop.insert(agent);
                    self.running.insert(agent);
                    self.send(agent, FromAgent::Spawned);
                    self.send(
                        agent,
                        FromAgent::Healthy { stage: 0, next_stage: (agent == 1).then_some(1) },
                    );
                }
                self.attempts.push(hosts.iter().map(|host| host.0).collect());
            }
            Command::Send(AgentId(agent), message) => self.answer(agent, message),
            Command::Publish(event) => self.events.push(event),
            Command::End(report) => {
                self.ended = Some(report.attempts);
                self.not_restarted = report.not_restarted;
            }
        }
    }

    fn answer(&mut self, agent: usize, message: ToAgent) {
        match message {
            ToAgent::Stop { stage, .. } => {
                if stage == 0 {
                    self.not_told_to_stop.remove(&agent);
                }
                self.send(agent, FromAgent::Stopped { stage, result: StopResult::default() });
            }
            ToAgent::Probe(_) => self.send(agent, FromAgent::Probed(Vec::new())),
            ToAgent::StartStage(stage) => {
                self.send(agent, FromAgent::Succeeded(stage));
                self.send(agent, FromAgent::Healthy { stage, next_stage: None });
            }
            ToAgent::Renewed(_) => return,
            ToAgent::Clear { ref agents, .. } => {
                let marks = agents.iter().map(|it| it.mark).collect();
                self.send(agent, FromAgent::Cleared { marks, survivors: Vec::new() });
            }
            ToAgent::GetStacks => {
                let found = self.inspections.get(&agent).cloned();
                self.send(agent, FromAgent::Stacks(found.into_iter().collect()));
            }
            _ => {}
        }
        self.sent.push(message);
    }

    /// Delivers the next input from `agent`, and says whether there was one.
    pub fn deliver(&mut self, agent: usize) -> bool {
        let input = self.outboxes[agent].pop_front().filter(|_| !self.silent.contains(&agent));
        input.map(|input| self.input(input)).is_some()
    }

    pub fn deliver_all(&mut self) {
        while (0..self.outboxes.len()).filter(|&agent| self.deliver(agent)).count() > 0 {}
    }

    /// Lets time pass, with every agent answering at once.
    pub fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        self.deliver_all();
        while self.ended.is_none() && self.now < until {
            assert!(self.machine.deadline() > self.now, "the machine would spin");
            self.now = self.machine.deadline().min(until);
            for agent in self.connected.clone() {
                self.send(agent, FromAgent::Heartbeat(self.now));
            }
            self.input(MachineInput::Tick);
            self.deliver_all();
        }
    }

    /// Has the rank of `agent` exit by itself.
    pub fn exit(&mut self, agent: usize, code: u8, last_words: &str) {
        let rank = Some(agent as u32);
        let exit = ProcessExit {
            exit: Exit { rank, code, last_words: last_words.into(), ..Exit::default() },
            is_failure: code != 0,
            was_stopped: false,
            is_helper: false,
            traceback_age: None,
        };
        if self.not_told_to_stop.contains(&agent) {
            self.send(agent, FromAgent::Exited(Box::new(exit)));
        }
    }

    pub fn succeed(&mut self) {
        for agent in self.not_told_to_stop.clone() {
            self.exit(agent, 0, "");
            self.send(agent, FromAgent::Succeeded(0));
        }
    }

    pub fn disconnect(&mut self, agent: usize) {
        if self.connected.contains(&agent) {
            self.close(agent);
            let error = Error::cluster("disconnected");
            self.input(MachineInput::Disconnected { agent: AgentId(agent), error });
        }
    }

    /// Has an agent's worker die, and its guardian confirm that nothing is left.
    pub fn kill_worker(&mut self, agent: usize) {
        self.disconnect(agent);
        self.input(MachineInput::ProcessesEnded(self.marks.get(&agent).copied().unwrap_or(0)));
    }

    /// The notices and warnings so far.
    pub fn said(&self) -> Vec<&str> {
        fn text(event: &Event) -> Option<&str> {
            match event {
                Event::Notice(text) | Event::Warning(text) => Some(text),
                _ => None,
            }
        }
        self.events.iter().filter_map(text).collect()
    }

    /// Has the launcher of `host` print a line, or else the launcher of all hosts.
    pub fn launcher_prints(&mut self, host: Option<usize>, remark: Remark) {
        let line = format!("{remark:?}");
        self.input(MachineInput::LauncherOutput { host: host.map(HostId), line, remark });
    }

    /// Ends the launcher of the last launch.
    pub fn launcher_exits(&mut self, was_killed: bool) {
        let hosts = self.launches.last().into_iter().flat_map(|(_, hosts)| hosts);
        let hosts = hosts.copied().map(HostId).collect();
        let error = Error::cluster("the launcher has exited");
        self.input(MachineInput::LauncherExited { hosts, error, was_killed });
    }

    /// The outcome and exit code of each attempt, if the job ends within 100 seconds.
    pub fn outcomes(&mut self) -> Vec<(Outcome, u8)> {
        self.pass(100 * SECOND);
        self.ended.iter().flatten().map(|attempt| (attempt.outcome, attempt.exit_code)).collect()
    }

    /// The error that the job has ended with.
    pub fn error(&self) -> Error {
        self.ended.as_ref().unwrap().last().unwrap().error.clone().unwrap()
    }
}

pub fn unreachable(host: Option<&str>) -> Remark {
    Remark::Unreachable { host: host.map(str::to_owned), hint: "add your key".to_owned() }
}
