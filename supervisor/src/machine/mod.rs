//! Every decision about a job: when it starts, stops and restarts, and who is at fault.
//!
//! The [`Machine`] takes a [`MachineInput`] and the time, and gives [`Command`]s. It has no process,
//! socket or clock of its own. A job alternates between [`Gathering`] hosts and one [`Run`] on them.
//! Each instance of a joined job also has a [`MemberMachine`], which decides for its own host.

mod admission;
mod allocation;
mod blame;
mod choice;
mod fence;
mod gathering;
mod handover;
mod heartbeats;
mod host;
mod io;
mod launcher;
mod launcher_log;
mod losses;
mod member;
mod pool;
mod preemption;
mod progress;
mod queue;
mod recovery;
mod relaunch;
mod rules;
mod run;
mod signals;
mod status;
#[cfg(test)]
mod tests;
mod verdict;
mod world;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::roster::Planner;

use self::allocation::InAllocation;
pub use self::allocation::{SchedulerCommand, Warning};
use self::gathering::{Gathered, Gathering};
pub use self::handover::{Allocation, Handover, Parting, cancelled};
use self::host::HostState;
pub use self::io::{Command, MachineInput};
pub use self::member::{MemberCommand, MemberInput, MemberMachine, Purpose};
pub use self::pool::Pool;
use self::recovery::Backoff;
pub use self::rules::{Rules, Supply};
use self::run::Run;
use self::signals::cancellation;
use self::verdict::Cause;
use self::world::World;
use crate::model::{AgentId, Attempt, Event, HostId, Outcome, Report};
use crate::protocol::{FromAgent, ToAgent};

/// The time since the job began.
pub type Time = Duration;
/// The longest time limit. It can be added to any other without overflow.
pub const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);

enum Phase {
    Gathering(Box<Gathering>),
    Running(Box<Run>),
    Ended,
}

pub struct Machine {
    world: World,
    phase: Phase,
    attempts: Vec<Attempt>,
    backoff: Backoff,
    /// Once set, the job ends with the current attempt. It is the report's last attempt if the
    /// current one would otherwise have been followed by another.
    ending: Option<Attempt>,
    has_had_sigint: bool,
    wants_status: bool,
    /// The instances whose requests to join have been postponed.
    postponed: BTreeSet<u64>,
    has_reported_dropped_logins: bool,
    /// The reasons for waiting in a queue that have been shown since an attempt last started.
    queue_reasons: BTreeSet<String>,
    time_limit: Option<Time>,
    /// When an elastic job next tries its lost hosts. `None` until it has done so once.
    reconnect_at: Option<Time>,
    /// Set if the job may outlast the scheduler's allocation that its head runs in.
    allocation: Option<InAllocation>,
}

impl Machine {
    pub fn new(rules: Rules, planner: Arc<dyn Planner>, pool: Pool) -> Self {
        let mut world = World::new(rules, planner, pool);
        let phase = Phase::Gathering(Box::new(Gathering::first(&mut world)));
        Self {
            world,
            phase,
            attempts: Vec::new(),
            backoff: Backoff::default(),
            ending: None,
            has_had_sigint: false,
            wants_status: false,
            postponed: BTreeSet::new(),
            has_reported_dropped_logins: false,
            queue_reasons: BTreeSet::new(),
            time_limit: None,
            reconnect_at: None,
            allocation: None,
        }
    }

    /// Names the scheduler's job that this process runs in.
    pub fn in_scheduler_job(mut self, id: Option<String>) -> Self {
        self.world.scheduler_job = id;
        self
    }

    /// Gives the date of the next input, in milliseconds since 1970.
    pub fn set_wall_clock(&mut self, milliseconds: i64) {
        self.world.wall_clock_ms = Some(milliseconds);
    }

    pub fn pool(&self) -> &Pool {
        &self.world.pool
    }

    pub fn next_command(&mut self) -> Option<Command> {
        self.world.commands.pop_front()
    }

    /// When a [`MachineInput::Tick`] is due.
    pub fn deadline(&self) -> Time {
        let world = &self.world;
        let of_phase = match &self.phase {
            Phase::Gathering(gathering) => gathering.deadline(world),
            Phase::Running(run) => run.deadline(world),
            Phase::Ended => None,
        };
        let own = [self.time_limit, self.reconnect_at, self.status_deadline(), of_phase];
        let own = own.into_iter().chain(self.allocation.iter().flat_map(InAllocation::deadlines));
        let earliest = world.earliest(own.chain(world.launcher.deadlines()));
        earliest.map_or(world.heartbeat_check_at, |at| at.min(world.heartbeat_check_at))
    }

    pub fn handle(&mut self, now: Time, input: MachineInput) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        self.world.now = now;
        self.on_input(input);
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        self.give_up_silent_agents();
        self.run_launcher_timers();
        if self.time_limit.take_if(|limit| now >= *limit).is_some() {
            self.end(Outcome::TimedOut, 124);
        }
        self.follow_allocation();
        while self.advance() {}
    }

    fn on_input(&mut self, input: MachineInput) {
        let world = &mut self.world;
        match (input, &mut self.phase) {
            (MachineInput::Tick, _) => {}
            (MachineInput::Stalled(length), _) => world.on_stalled(length),
            (MachineInput::Connected { agent, hostname, clock_ahead_ms, identity }, _) => {
                world.on_connected(agent, hostname, clock_ahead_ms, identity);
            }
            (MachineInput::Message(agent, message), _) => {
                if world.pool.is_connected(agent) {
                    world.pool.note_message(agent, world.now);
                    self.on_message(agent, message);
                }
            }
            (MachineInput::Output(agent), phase) => {
                world.pool.note_message(agent, world.now);
                if let Phase::Running(run) = phase {
                    run.note_output(world.now);
                }
            }
            (MachineInput::Disconnected { agent, error }, _) => self.on_disconnected(agent, error),
            (MachineInput::ProcessesEnded(mark), _) => world.fence.confirm(mark),
            (MachineInput::LauncherOutput { host, line, remark }, _) => {
                self.on_launcher_output(host, line, remark);
            }
            (MachineInput::LauncherExited { hosts, error, was_killed }, _) => {
                self.on_launcher_exit(hosts, &error, was_killed);
            }
            (MachineInput::HostUpdate(host, update), _) => self.on_host_update(host, update),
            (MachineInput::JoinRequest(request), _) => self.on_join_request(request),
            (MachineInput::SyncProgress, Phase::Gathering(gathering)) => {
                gathering.extend_deadline(world);
            }
            (MachineInput::Fatal(error), Phase::Running(run)) => {
                self.ending.get_or_insert(Attempt::from_error(error.clone()));
                run.fail(error, world);
            }
            (MachineInput::Fatal(error), _) => self.conclude(Some(Attempt::from_error(error))),
            (MachineInput::Signal(signal, sender), _) if signal.stops_the_job() => {
                self.on_own_stop_signal(signal, sender);
            }
            (MachineInput::Signal(signal, _), Phase::Running(run)) => {
                world.send(&run.agents, &ToAgent::Signal(signal));
            }
            (MachineInput::Finish(code), _) => self.end(Outcome::Finished, code),
            (MachineInput::OutputClosed, _) => self.end(Outcome::OutputClosed, 141),
            (MachineInput::GetStacks, Phase::Running(run)) => run.request_stacks(world),
            (MachineInput::GetStacks, _) => world.publish(Event::Stacks(Vec::new())),
            (MachineInput::GetStatus, _) => self.on_status_request(),
            (MachineInput::Restart, _) => self.on_restart_request(),
            (MachineInput::Scheduler(state), _) => self.on_scheduler_answer(state),
            (MachineInput::SyncProgress | MachineInput::Signal(..), _) => {}
        }
    }

    fn on_message(&mut self, agent: AgentId, message: FromAgent) {
        let world = &mut self.world;
        let host = world.pool.host_of(agent);
        match message {
            FromAgent::Ready { facts, prepared } => {
                if let Err(error) = world.on_ready(host, facts, prepared) {
                    self.on_agent_error(host, error);
                }
            }
            FromAgent::MemberAgent(identity) => world.identify(agent, identity),
            FromAgent::MemberReady { facts, slots } => world.set_prepared(host, facts, slots),
            FromAgent::Heartbeat(time) => world.send(&[agent], &ToAgent::Renewed(time)),
            FromAgent::Cleared { marks, survivors } => world.on_cleared(agent, &marks, &survivors),
            FromAgent::Error(error) => self.on_agent_error(host, error),
            FromAgent::Ports { free, busy } => world.set_ports(host, free, busy),
            FromAgent::Warning(warning) => world.publish(Event::Warning(warning)),
            FromAgent::Detail(detail) => world.publish(Event::Detail(detail)),
            FromAgent::Finished(code) => self.end(Outcome::Finished, code),
            FromAgent::Restart => self.on_restart_request(),
            FromAgent::Cancelled { signal, sender } => self.on_agent_signal(host, signal, sender),
            FromAgent::Leaving(reason) => self.on_agent_leaving(host, reason),
            FromAgent::AgentLost(reason) => {
                self.stop_waiting_for(agent);
                self.on_agent_leaving(host, reason);
            }
            message => {
                if let Phase::Running(run) = &mut self.phase
                    && run.has(host)
                {
                    if let FromAgent::Exited(process) = &message {
                        run.note_exit(&process.exit);
                    }
                    run.on_message(agent, message, world);
                }
            }
        }
    }

    fn on_agent_error(&mut self, host: HostId, error: Error) {
        let world = &mut self.world;
        match &mut self.phase {
            Phase::Running(run)
                if run.has(host) && world.pool[host].state != HostState::Starting =>
            {
                run.fail(world.pool[host].locate(error), world);
            }
            // A joined job of a fixed size would wait in vain for another host.
            Phase::Gathering(_)
                if world.rules.supply == Supply::Joining
                    && !world.rules.is_elastic()
                    && self.attempts.is_empty() =>
            {
                let error = world.pool[host].locate(error);
                self.conclude(Some(Attempt::from_error(error)));
            }
            // A host that has just booted may have sshd before it has its disks and its devices.
            _ if world.pool[host].is_retry || !self.attempts.is_empty() => {
                self.remove_host(host, Cause::NotPrepared, error, HostState::Disconnected);
            }
            _ => self.remove_host(host, Cause::NotPrepared, error, HostState::Excluded),
        }
    }

    /// Ends the job, and not only the attempt. The first reason counts.
    fn end(&mut self, outcome: Outcome, exit_code: u8) {
        let error = verdict::time_limit_error(outcome, &self.world.rules);
        self.end_with(Attempt { outcome, exit_code, error, ..Attempt::default() });
    }

    fn end_with(&mut self, ending: Attempt) {
        let outcome = ending.outcome;
        let ending = self.ending.get_or_insert(ending).clone();
        match &mut self.phase {
            Phase::Running(run) => {
                if outcome != Outcome::Cancelled {
                    run.set_kill_left_to_scheduler(false, &mut self.world);
                }
                run.stop_for(ending.reason, ending.outcome, ending.exit_code, &mut self.world);
            }
            Phase::Gathering(_) => self.conclude(Some(ending)),
            Phase::Ended => {}
        }
    }

    fn is_first_gathering(&self) -> bool {
        self.attempts.is_empty() && matches!(self.phase, Phase::Gathering(_))
    }

    /// Ends the job, with `last` as its last attempt.
    fn conclude(&mut self, last: Option<Attempt>) {
        let number = self.next_attempt_number();
        if let Some(mut attempt) = last {
            self.world.stamp(&mut attempt);
            let time = attempt.time.or(self.time_between_attempts());
            self.attempts.push(Attempt { number, time, ..attempt });
        }
        self.pass_fence();
        self.phase = Phase::Ended;
        self.store_handover();
        let not_restarted = self.why_not_restarted();
        let world = &mut self.world;
        if let Some(last) = self.attempts.last_mut() {
            let may_be_the_launchers =
                last.outcome == Outcome::HostLost || last.ranks == 0 && last.exit_code == 125;
            if let Some(error) = last.error.as_mut().filter(|_| may_be_the_launchers) {
                world.launcher.log.explain(&world.rules.launcher_name, error);
            }
        }
        // Otherwise the head would wait for their agents to exit.
        for host in world.pool.in_state(&[HostState::Unresponsive]) {
            world.release(host);
        }
        let report = Report::new(&world.rules.job_id, std::mem::take(&mut self.attempts));
        let report = Report { not_restarted, ..report };
        world.commands.push_back(Command::End(Box::new(report)));
    }

    /// Records what the hosts have not confirmed, in the last attempt that had any.
    fn pass_fence(&mut self) {
        let fence = &mut self.world.fence;
        if let Some(attempt) = self.attempts.iter_mut().rfind(|it| !it.hosts.is_empty()) {
            attempt.unconfirmed.extend(fence.pass());
            attempt.survivors.append(&mut fence.survivors);
        }
    }

    fn begin_attempt(&mut self, hosts: Vec<HostId>) {
        if self.attempts.is_empty() {
            let left = self.world.rules.timeout.map(|it| it.saturating_sub(self.earlier_time()));
            self.time_limit = left.map(|left| self.world.now + left);
        }
        let run = Run::begin(self.next_attempt_number(), hosts, &mut self.world);
        self.phase = Phase::Running(Box::new(run));
        self.note_attempt_begun();
    }

    /// Lets the phase do what is due, and says whether another phase has begun.
    fn advance(&mut self) -> bool {
        let world = &mut self.world;
        match &mut self.phase {
            Phase::Gathering(gathering) => match gathering.advance(world) {
                Gathered::NotYet => return false,
                Gathered::Failed(error) => self.conclude(Some(Attempt::from_error(error))),
                Gathered::Hosts(_) if !world.fence.survivors.is_empty() => self.conclude(None),
                Gathered::Hosts(hosts) => {
                    self.pass_fence();
                    self.queue_reasons.clear();
                    self.begin_attempt(hosts);
                }
            },
            Phase::Running(run) => {
                let has_room = run.hosts.len() < world.rules.size.max_hosts
                    && !run.is_stopping()
                    && !run.has_vacancies();
                let Some(verdict) = run.advance(self.ending.as_ref(), world) else {
                    if has_room {
                        self.reconnect_lost_hosts();
                    }
                    return false;
                };
                let hosts = std::mem::take(&mut run.hosts);
                self.after_attempt(verdict, hosts);
            }
            Phase::Ended => return false,
        }
        true
    }
}
