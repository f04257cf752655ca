//! The head's side of a joined job: the connections to its members.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::roster::Roster;
use launch_runner_core::supervision::Join;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::abridge;
use super::handshake::{Candidate, Connection};
use super::port::Port;
use crate::head::{self, AgentSet, Control, Inbox, JobConfig, WithScheduler};
use crate::machine::{Command, MachineInput, Pool};
use crate::model::{AgentId, Event, HostId, Report};
use crate::os::OrLog;
use crate::protocol::link::Sender;
use crate::protocol::{AgentSettings, FromAgent, RosterSummary, ToAgent};
use crate::transport::{EventSender, LaunchId, TransportEvent};

/// How long members have to take the report, and latecomers to learn why a start has failed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// The member in the head's own process, which is admitted before any other.
const OWN_HOST: HostId = HostId(0);

/// The head of a joined job, as the instance that it runs in sees it.
pub struct OwnHead {
    /// Where that instance connects to it.
    pub address: SocketAddr,
    pub control: Control,
    pub task: JoinSet<Report>,
    /// Turns true when any instance has connected.
    pub is_found: watch::Receiver<bool>,
}

impl OwnHead {
    /// `instance` is the number by which it recognises its own member.
    pub fn start(
        listener: TcpListener,
        join: &Join,
        config: &Arc<JobConfig>,
        instance: u64,
    ) -> Self {
        let (arrived, arrivals) = mpsc::unbounded_channel();
        let port = Port::new(listener, join, config.rules().size.max_hosts, arrived);
        let (mut head, running) = Self::new(config, instance, arrivals, Some(port));
        head.address.set_port(join.port);
        head.task.spawn(running);
        head
    }

    /// A head that takes its members from `arrivals`, and the future for its `task`.
    pub fn new(
        config: &Arc<JobConfig>,
        instance: u64,
        arrivals: mpsc::UnboundedReceiver<Candidate>,
        port: Option<Port>,
    ) -> (Self, impl Future<Output = Report> + use<>) {
        let mut inbox = Inbox::new();
        let control = inbox.control();
        let mut coordinator = Coordinator::new(Arc::clone(config), instance, arrivals, port);
        let is_found = coordinator.is_found.subscribe();
        let mut machine = config.machine(Pool::default());
        let address = (Ipv4Addr::LOCALHOST, 0).into();
        let allocation = config.allocation.clone();
        let running = async move {
            let mut agents = WithScheduler::new(&mut coordinator, allocation);
            head::run(&mut machine, &mut agents, &mut inbox).await
        };
        (Self { address, control, task: JoinSet::new(), is_found }, running)
    }
}

struct Coordinator {
    config: Arc<JobConfig>,
    /// `None` in a simulation.
    port: Option<Port>,
    own_instance: u64,
    /// The instances that have completed the handshake.
    arrivals: mpsc::UnboundedReceiver<Candidate>,
    /// Those of them that the machine has not been told of.
    waiting: VecDeque<Candidate>,
    /// The instance that the machine is deciding about.
    undecided: Option<Candidate>,
    /// Each task gives its instance back when the machine is to decide again.
    postponed: JoinSet<Candidate>,
    has_own_member: bool,
    is_found: watch::Sender<bool>,
    /// The connection to each member, by its agent id.
    members: Vec<Option<Sender>>,
    /// The role of each member, by its agent id.
    roles: Vec<String>,
    events: mpsc::UnboundedReceiver<TransportEvent>,
    event_sender: EventSender,
    /// The address at which the others have reached this host.
    own_address: Option<IpAddr>,
    has_started: bool,
    receiving: JoinSet<()>,
}

impl Coordinator {
    fn new(
        config: Arc<JobConfig>,
        own_instance: u64,
        arrivals: mpsc::UnboundedReceiver<Candidate>,
        port: Option<Port>,
    ) -> Self {
        let (queue, events) = mpsc::unbounded_channel();
        Self {
            config,
            port,
            own_instance,
            arrivals,
            waiting: VecDeque::new(),
            undecided: None,
            postponed: JoinSet::new(),
            has_own_member: false,
            is_found: watch::Sender::new(false),
            members: Vec::new(),
            roles: Vec::new(),
            events,
            event_sender: EventSender { launch: LaunchId(0), queue },
            own_address: None,
            has_started: false,
            receiving: JoinSet::new(),
        }
    }

    fn on_arrival(&mut self, candidate: Candidate) {
        self.is_found.send_replace(true);
        if candidate.request.instance == self.own_instance {
            self.has_own_member = true;
            return self.waiting.push_front(candidate);
        }
        if !candidate.connection.own_address.is_loopback() {
            self.own_address.get_or_insert(candidate.connection.own_address);
        }
        self.waiting.push_back(candidate);
    }

    fn admit(&mut self, agent: AgentId, Connection { sender, receiver, .. }: Connection) {
        // A member takes only these from the head, and has its own settings for its agent.
        let (lease, grace) = (self.config.lease(), self.config.settings.grace);
        sender.send(&ToAgent::Welcome(Box::new(AgentSettings {
            lease,
            grace,
            ..AgentSettings::default()
        })));
        sender.send(&ToAgent::Event(Box::new(Event::Joined(self.config.id.clone()))));
        while self.receiving.try_join_next().is_some() {}
        self.members.push(Some(sender));
        let events = self.event_sender.clone();
        self.receiving.spawn(async move {
            events.forward(agent, receiver).await;
            let error = Error::cluster("lost the connection to its instance of launch")
                .hint("look at that instance's own output, and at its host");
            events.send(MachineInput::Disconnected { agent, error });
        });
    }

    /// Keeps reading until the other end closes, since a reset could discard the report.
    fn reject(&mut self, mut connection: Connection, report: Report) {
        connection.sender.send(&ToAgent::Report(Box::new(report)));
        self.receiving.spawn(async move {
            let closed =
                async { while connection.receiver.receive::<FromAgent>().await.is_ok() {} };
            timeout(REPORT_TIMEOUT, closed).await.or_log("wait for a rejected instance to leave");
        });
    }

    fn start(&mut self, mut roster: Roster, hosts: &[(usize, HostId)], pool: &Pool) {
        self.has_started = true;
        self.port.iter_mut().for_each(Port::lend);
        // The head's own member connects over loopback, so it cannot know this address itself.
        if let Some(&(own, _)) = hosts.iter().find(|(_, host)| *host == OWN_HOST) {
            let address = &mut roster.members[own].facts.channel_address;
            *address = self.own_address.or(*address);
        }
        let role_of = |at: usize| {
            let role = hosts.get(at).and_then(|&(_, host)| self.roles.get(pool[host].agents[0].0));
            role.map_or("", String::as_str)
        };
        let summary_for =
            RosterSummary::of(&roster, role_of, self.config.planner.needs_all_peers());
        for &(position, host) in hosts {
            let (agent, summary) = (pool[host].agents[0], Box::new(summary_for(position)));
            self.send(agent, &ToAgent::StartMember { summary, mark: pool.identity(agent).mark });
        }
    }

    fn send(&self, agent: AgentId, message: &ToAgent) {
        // The pool may already have a member whose admission is still to be carried out.
        if let Some(Some(link)) = self.members.get(agent.0) {
            link.send(message);
        }
    }

    fn publish(&mut self, event: Event, pool: &Pool) {
        if matches!(event, Event::Waiting { ready, total, .. } if ready < total) {
            self.port.iter_mut().for_each(Port::take_back);
        }
        let for_others = abridge::event(event.clone()).map(|it| ToAgent::Event(Box::new(it)));
        let whole = ToAgent::Event(Box::new(event));
        for host in pool.ids() {
            match &for_others {
                _ if host == OWN_HOST => self.send(pool[host].agents[0], &whole),
                // TCP would resend this at growing intervals, and so hold up the lease's renewal
                // when the network is back.
                Some(_) if pool[host].is_quiet => {}
                Some(message) => self.send(pool[host].agents[0], message),
                None => return,
            }
        }
    }

    /// Gives the report to every member, and to every instance that connects while they leave.
    async fn close(&mut self, whole: Report) {
        let report = abridge::report(whole.clone());
        let messages = [whole, report.clone()].map(|it| ToAgent::Report(Box::new(it)));
        for agent in 0..self.members.len() {
            self.send(AgentId(agent), &messages[usize::from(agent != OWN_HOST.0)]);
        }
        for candidate in std::mem::take(&mut self.waiting) {
            self.reject(candidate.connection, report.clone());
        }
        // After a mistake in the options, the other instances may still be on their way.
        let expects_more = !self.has_started
            && self.config.rules().size.max_hosts > 1
            && report.error().is_some_and(|error| error.exit_code() != 125);
        let leaving = async {
            loop {
                tokio::select! {
                    biased;
                    Some(candidate) = self.arrivals.recv() => {
                        self.is_found.send_replace(true);
                        self.reject(candidate.connection, report.clone());
                    }
                    left = self.receiving.join_next(), if !(expects_more && self.receiving.is_empty()) => {
                        if left.is_none() {
                            return;
                        }
                    }
                    else => return,
                }
            }
        };
        timeout(REPORT_TIMEOUT, leaving).await.or_log("wait for every instance to leave");
    }
}

impl AgentSet for Coordinator {
    async fn next_input(&mut self) -> MachineInput {
        loop {
            if self.has_own_member
                && let Some(candidate) = self.waiting.pop_front()
            {
                let request = self.undecided.insert(candidate).request.clone();
                return MachineInput::JoinRequest(request);
            }
            tokio::select! {
                biased;
                Some(candidate) = self.arrivals.recv() => self.on_arrival(candidate),
                Some(Ok(candidate)) = self.postponed.join_next() => self.waiting.push_back(candidate),
                Some(TransportEvent { input, .. }) = self.events.recv() => {
                    if let MachineInput::Disconnected { agent, .. } = input {
                        self.members[agent.0] = None;
                    }
                    return input;
                }
            }
        }
    }

    async fn execute(&mut self, command: Command, pool: &Pool) -> Result<(), Error> {
        match command {
            Command::Admit(agent) => {
                if let Some(Candidate { request, connection }) = self.undecided.take() {
                    self.roles.push(request.role);
                    self.admit(agent, connection);
                }
            }
            Command::Reject(error) => {
                if let Some(Candidate { connection, .. }) = self.undecided.take() {
                    self.reject(connection, Report::from_error(&self.config.id, error));
                }
            }
            Command::Postpone(delay) => {
                if let Some(candidate) = self.undecided.take() {
                    self.postponed.spawn(async move {
                        sleep(delay).await;
                        candidate
                    });
                }
            }
            Command::Release(host) => {
                if let Some(link) = self.members[pool[host].agents[0].0].take() {
                    link.send(&ToAgent::Exit);
                    link.close();
                }
            }
            Command::Start { roster, hosts } => self.start(*roster, &hosts, pool),
            Command::Preload { roster, host } => {
                let with_all_facts = self.config.planner.needs_all_peers();
                let last = roster.members.len() - 1;
                let summary = RosterSummary::of(&roster, |_| "", with_all_facts)(last);
                self.send(pool[host].agents[0], &ToAgent::PreloadMember(Box::new(summary)));
            }
            Command::Send(agent, message) => self.send(agent, &message),
            // Each member shows the exits of its own processes.
            Command::Publish(Event::Exited(_)) => {}
            Command::Publish(event) => self.publish(event, pool),
            Command::End(report) => self.close(*report).await,
            // Something else starts the members.
            Command::Launch { .. } | Command::Scheduler(_) => {}
        }
        Ok(())
    }

    fn links(&self) -> Vec<Sender> {
        self.members.iter().flatten().cloned().collect()
    }
}
