//! An agent with no real processes. Its [`Lease`] is the real one.

use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::process::ProcessSpec;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::cluster::{Processes, Shared};
use super::network::{self, End, Reader, Writer};
use super::scenario::up_to;
use crate::agent::lease::{Due, Lease};
use crate::model::Exit;
use crate::protocol::link::Receiver;
use crate::protocol::{
    AgentIdentity, FromAgent, GUARDIAN_DELAY, Hello, PreparedContext, ProcessExit, StopResult,
    ToAgent, codec,
};

const SHORTEST_ATTEMPT: Duration = Duration::from_millis(500);

pub struct Agent {
    cluster: Shared,
    /// Its place in the cluster's list.
    number: usize,
    changed: Arc<Notify>,
    /// The cluster's start, and the speed and first reading of the host's clock.
    clock: (Instant, f64, Duration),
    receiver: Receiver<Reader>,
    /// `None` once the head is lost, or has said to exit.
    writer: Option<Writer>,
    lease: Lease,
    grace: Duration,
    guardian_deadline: Option<Instant>,
    has_reported_guardian: bool,
    prepared_at: Option<Instant>,
    succeeds_at: Option<Instant>,
    stopped_at: Option<Instant>,
    /// The first process of its plan.
    process: Option<ProcessSpec>,
    replica_stopped_at: Option<Instant>,
    clearing: Option<(Instant, Vec<u64>)>,
}

impl Agent {
    /// Starts an agent's processes on `host`. Gives it, and the head's end of its connection.
    pub fn start(cluster: &Shared, host: usize, launch: usize, is_local: bool) -> (Self, End) {
        let (connection, heads, own) = network::connect(cluster, host, is_local);
        let mut state = cluster.lock();
        let (number, changed) = (state.agents.len(), Arc::<Notify>::default());
        state.agents.push(Processes {
            host,
            launch,
            connection,
            has_worker: true,
            has_guardian: true,
            stalled_until: Instant::now(),
            ranks: None,
            replica: (0, 0),
            has_rank_crashed: false,
            changed: Arc::clone(&changed),
        });
        let ((rate, offset), boots) = (state.hosts[host].clock, state.hosts[host].boots);
        let clock = (state.began, rate, offset);
        drop(state);
        let agent = Self {
            cluster: cluster.clone(),
            number,
            changed,
            clock,
            receiver: Receiver::new(own.reader, None),
            writer: Some(own.writer),
            lease: Lease::new(offset + clock.0.elapsed().mul_f64(rate)),
            grace: Duration::ZERO,
            guardian_deadline: None,
            has_reported_guardian: false,
            prepared_at: None,
            succeeds_at: None,
            stopped_at: None,
            process: None,
            replica_stopped_at: None,
            clearing: None,
        };
        let process_table = Some((host as u64) << 32 | boots);
        let identity =
            AgentIdentity { mark: number as u64, process_table, ..AgentIdentity::default() };
        agent.send(&Hello { hostname: format!("n{host}"), clock_ms: 0, identity });
        (agent, heads)
    }

    /// Runs until the worker has ended. Gives the mark, if the guardian then confirms that nothing
    /// is left.
    pub async fn run(mut self) -> Option<u64> {
        let mut timer = std::pin::pin!(sleep_until(Instant::now()));
        loop {
            let now = Instant::now();
            let (has_worker, has_guardian, stalled_until) =
                self.processes(|it| (it.has_worker, it.has_guardian, it.stalled_until));
            let guardian_acts_at = self.guardian_deadline.filter(|_| has_guardian);
            if !has_worker || guardian_acts_at.is_some_and(|at| at <= now) {
                self.processes(|it| {
                    if has_guardian {
                        it.kill_all()
                    }
                });
                return has_guardian.then_some(self.number as u64);
            }
            let is_running = stalled_until <= now;
            if is_running && !self.work(has_guardian) {
                self.processes(Processes::kill_all);
                return None;
            }
            let of_lease = self.lease.deadline().map(|it| self.instant(it));
            let of_worker = [
                of_lease,
                self.prepared_at,
                self.succeeds_at,
                self.stopped_at,
                self.replica_stopped_at,
                self.clearing.as_ref().map(|it| it.0),
            ];
            let of_worker = of_worker.into_iter().flatten().min().unwrap_or(now + SHORTEST_ATTEMPT);
            let of_worker = if is_running { of_worker } else { stalled_until };
            let of_guardian = self.guardian_deadline.filter(|_| has_guardian);
            timer.as_mut().reset(of_guardian.map_or(of_worker, |at| at.min(of_worker)));
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                message = self.receiver.receive(), if is_running && self.writer.is_some() => match message {
                    Ok(message) => self.on_message(message),
                    Err(_) => self.exit(),
                },
                () = &mut timer => {}
            }
        }
    }

    /// Does what is due, and says whether the worker goes on.
    fn work(&mut self, has_guardian: bool) -> bool {
        let now = Instant::now();
        while let Some(due) = self.lease.next_due(self.now()) {
            match due {
                Due::Heartbeat(time) => self.send(&FromAgent::Heartbeat(time)),
                Due::GiveUpHead => self.exit(),
                Due::Kill => return false,
                Due::Resume => {}
            }
        }
        if !has_guardian && !std::mem::replace(&mut self.has_reported_guardian, true) {
            self.send(&FromAgent::Leaving("the agent was killed".to_owned()));
        }
        if self.processes(|it| std::mem::take(&mut it.has_rank_crashed)) {
            let replica = self.process.as_ref().and_then(|it| it.replica.clone());
            let exit = Exit { rank: Some(0), code: 1, replica, ..Exit::default() };
            let (is_failure, was_stopped) =
                (true, self.stopped_at.or(self.replica_stopped_at).is_some());
            let exit = ProcessExit {
                exit,
                is_failure,
                was_stopped,
                is_helper: false,
                traceback_age: None,
            };
            self.send(&FromAgent::Exited(Box::new(exit)));
        }
        if self.prepared_at.take_if(|at| *at <= now).is_some() {
            let host = self.processes(|it| it.host);
            let is_booting = self.cluster.lock().hosts[host].is_booting();
            self.send(&match is_booting {
                true => FromAgent::Error(Error::cluster("a disk is not mounted yet")),
                false => {
                    FromAgent::Ready { facts: Box::default(), prepared: PreparedContext::default() }
                }
            });
        }
        if self.succeeds_at.take_if(|at| *at <= now).is_some() {
            self.send(&FromAgent::Succeeded(self.stage()));
        }
        if self.replica_stopped_at.take_if(|at| *at <= now).is_some() {
            self.processes(|it| it.ranks = None);
            self.send(&FromAgent::ReplicaStopped {
                stage: self.stage(),
                result: StopResult::default(),
            });
        }
        if let Some((_, marks)) = self.clearing.take_if(|(at, _)| *at <= now) {
            marks.iter().for_each(|&mark| self.cluster.lock().agents[mark as usize].kill_all());
            self.send(&FromAgent::Cleared { marks, survivors: Vec::new() });
        }
        if self.stopped_at.take_if(|at| *at <= now).is_some() {
            self.processes(|it| it.ranks = None);
            (self.process, self.replica_stopped_at) = (None, None);
            self.lease.end_attempt();
            self.send(&FromAgent::Stopped { stage: 0, result: StopResult::default() });
        }
        let deadline = self.lease.guardian_deadline(self.grace);
        self.guardian_deadline = deadline.map(|at| self.instant(at + GUARDIAN_DELAY));
        self.writer.is_some() || self.stopped_at.is_some()
    }

    fn on_message(&mut self, message: ToAgent) {
        self.lease.note_message(self.now());
        match message {
            ToAgent::Welcome(settings) => {
                self.grace = settings.grace;
                self.lease.set_terms(settings.lease);
            }
            ToAgent::SetLease(terms) => self.lease.set_terms(terms),
            ToAgent::Renewed(time) => self.lease.renew(time),
            ToAgent::Prepare(_) => {
                let mut state = self.cluster.lock();
                // After the first start a host may be slow to prepare, as with `--setup`.
                let is_slow = !state.attempt_starts.is_empty() && state.rng.u8(..8) == 0;
                let longest = if is_slow { 10.0 } else { 0.0 };
                self.prepared_at = Some(Instant::now() + up_to(longest, &mut state.rng));
            }
            ToAgent::Start(work) if self.lease.begin_attempt(self.now()) => {
                self.process = Some(work.plan.processes[0].clone());
                if !work.is_revision {
                    self.start_stage(0);
                }
            }
            ToAgent::StartStage(stage) if self.process.is_some() && self.stopped_at.is_none() => {
                self.start_stage(stage);
            }
            ToAgent::StopReplica { .. } => self.replica_stopped_at = Some(self.end_of_stop()),
            ToAgent::Stop { .. } => self.stop(),
            ToAgent::Clear { agents, patience } => {
                let state = self.cluster.lock();
                let is_alive = agents.iter().any(|it| state.agents[it.mark as usize].has_worker);
                let at = Instant::now() + if is_alive { patience } else { Duration::ZERO };
                let earlier = self.clearing.take().into_iter().flat_map(|(_, marks)| marks);
                self.clearing =
                    Some((at, agents.iter().map(|it| it.mark).chain(earlier).collect()));
            }
            ToAgent::Exit => self.exit(),
            _ => {}
        }
    }

    fn stage(&self) -> u32 {
        self.process.as_ref().map_or(0, |process| process.stage)
    }

    fn start_stage(&mut self, stage: u32) {
        if let Some(process) = self.process.as_ref().filter(|it| it.stage == stage) {
            let (attempt, restarts) = process.name.as_ref().unwrap().split_once(' ').unwrap();
            let mut state = self.cluster.lock();
            state.start_ranks(
                self.number,
                attempt.parse().unwrap(),
                (stage, restarts.parse().unwrap()),
            );
            let work_ends = state.began + state.scenario.work_ends();
            self.succeeds_at = Some(work_ends.max(Instant::now() + SHORTEST_ATTEMPT));
        }
        self.send(&FromAgent::Spawned);
        self.send(&FromAgent::Healthy { stage, next_stage: None });
    }

    /// When ranks that are told to stop now will have exited.
    fn end_of_stop(&mut self) -> Instant {
        let state = self.cluster.lock();
        let processes = &state.agents[self.number];
        let is_working = self.succeeds_at.take().is_some();
        let is_slow = is_working && state.hosts[processes.host].is_slow_to_stop;
        Instant::now() + if is_slow { self.grace } else { Duration::ZERO }
    }

    fn stop(&mut self) {
        let end = self.end_of_stop();
        self.stopped_at.get_or_insert(self.replica_stopped_at.unwrap_or(end));
    }

    fn exit(&mut self) {
        self.lease.lose_head();
        self.stop();
        self.writer = None;
    }

    fn send(&self, message: &impl serde::Serialize) {
        if let Some(writer) = &self.writer {
            let mut frame = Vec::new();
            codec::frame(message, &mut frame);
            writer.send(frame);
        }
    }

    fn processes<T>(&self, access: impl FnOnce(&mut Processes) -> T) -> T {
        access(&mut self.cluster.lock().agents[self.number])
    }

    /// The reading of the host's clock.
    fn now(&self) -> Duration {
        let (began, rate, offset) = self.clock;
        offset + began.elapsed().mul_f64(rate)
    }

    /// When the host's clock has passed `reading`.
    fn instant(&self, reading: Duration) -> Instant {
        let (began, rate, offset) = self.clock;
        began + reading.saturating_sub(offset).div_f64(rate) + Duration::from_micros(1)
    }
}
