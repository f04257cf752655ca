//! The decisions of one instance of a joined job.
//!
//! A member has its own agent prepare the host, finds the head, and then relays between the two. It
//! plans its own processes from its own command line, so no command or variable comes from the
//! network.

mod head;
mod own_agent;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::roster::Planner;

use super::status::RankTable;
use super::world::World;
use super::{Command, MachineInput, Pool, Rules, Supply, Time, cancellation};
use crate::model::{AgentId, Attempt, Event, HostId, LiveStatus, Outcome, Report, Signal};
use crate::protocol::{FromAgent, Measurement, SignalSender, StopReason, ToAgent};

const HOST: HostId = HostId(0);
const AGENT: AgentId = AgentId(0);
/// When the user is first told that this host is slow to get ready, and how often after that.
const FIRST_WAIT_NOTICE: Duration = Duration::from_secs(5);
const WAIT_NOTICE_INTERVAL: Duration = Duration::from_secs(60);

pub enum MemberInput {
    /// From this host's agent, or from this instance's user.
    Local(MachineInput),
    /// `is_own` says that the head runs in this process.
    HeadFound {
        own_address: IpAddr,
        is_own: bool,
    },
    HeadNotFound(Error),
    FromHead(ToAgent),
    HeadDisconnected,
}

#[derive(Debug)]
pub enum MemberCommand {
    Local(Command),
    FindHead(Purpose),
    ToHead(FromAgent),
    /// Pass this to the head that runs in this process.
    ToOwnHead(MachineInput),
    DisconnectHead,
}

/// Why a member looks for the head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To take part. It may become the head itself.
    Join,
    /// To say that this host cannot take part.
    Report,
    /// To take part again in the same job, after the connection was lost.
    Rejoin {
        job_id: Option<String>,
        /// How long the head may take to end the attempt.
        time_to_stop: Duration,
    },
}

enum Phase {
    Preparing,
    Searching,
    Joined,
    /// It waits for its own processes to stop. Then it ends with this report, or else joins again.
    Leaving(Option<Box<Report>>),
    Ended,
}

pub struct MemberMachine {
    world: World,
    commands: VecDeque<MemberCommand>,
    phase: Phase,
    /// A scheduler signals every instance itself.
    has_scheduler: bool,
    is_head_own: bool,
    /// Why this host cannot take part.
    unready: Option<Error>,
    /// How this instance ends if the head lets it go before the job ends.
    own_ending: Option<Attempt>,
    /// When the last message came from the head. `None` before that, and while it is suspended.
    head_message_at: Option<Time>,
    is_head_quiet: bool,
    heartbeat_sent_at: Time,
    /// How this instance ends if it does not find the head again.
    head_loss: Option<Attempt>,
    joined_id: Option<String>,
    /// This host's address on the path to the head.
    own_address: Option<IpAddr>,
    /// The agent will run no further attempt.
    needs_new_agent: bool,
    /// When to try again after a new agent has failed, and how often that has happened in a row.
    agent_retry: Option<(Time, u32)>,
    has_been_ready: bool,
    /// The head's grace period. `None` from joining until the head has sent its terms.
    head_grace: Option<Duration>,
    /// The agent has processes, or has not yet confirmed that it has none.
    is_busy: bool,
    has_unreported_output: bool,
    activity_reported_at: Time,
    wants_stacks: bool,
    wants_status: bool,
    /// This host's ranks in the current attempt.
    ranks: RankTable,
    has_had_sigint: bool,
    wait_notice_at: Time,
}

impl MemberMachine {
    pub fn new(rules: Rules, planner: Arc<dyn Planner>, pool: Pool, has_scheduler: bool) -> Self {
        // Whatever has started this instance, it starts its own agent itself.
        let mut world = World::new(Rules { supply: Supply::ByHost, ..rules }, planner, pool);
        world.launch(vec![HOST], true);
        Self {
            world,
            commands: VecDeque::new(),
            phase: Phase::Preparing,
            has_scheduler,
            is_head_own: false,
            unready: None,
            own_ending: None,
            head_message_at: None,
            is_head_quiet: false,
            heartbeat_sent_at: Time::ZERO,
            head_loss: None,
            joined_id: None,
            own_address: None,
            needs_new_agent: false,
            agent_retry: None,
            has_been_ready: false,
            head_grace: None,
            is_busy: false,
            has_unreported_output: false,
            activity_reported_at: Time::ZERO,
            wants_stacks: false,
            wants_status: false,
            ranks: RankTable::default(),
            has_had_sigint: false,
            wait_notice_at: FIRST_WAIT_NOTICE,
        }
    }

    /// Gives the date of the next input, in milliseconds since 1970.
    pub fn set_wall_clock(&mut self, milliseconds: i64) {
        self.world.wall_clock_ms = Some(milliseconds);
    }

    pub fn pool(&self) -> &Pool {
        &self.world.pool
    }

    pub fn next_command(&mut self) -> Option<MemberCommand> {
        let local = || self.world.commands.pop_front().map(MemberCommand::Local);
        self.commands.pop_front().or_else(local)
    }

    /// The answer to [`MachineInput::GetStatus`], once it is ready. It has only this host's ranks.
    pub fn take_status(&mut self) -> Option<LiveStatus> {
        if !self.wants_status || self.ranks.deadline().is_some_and(|at| self.world.now < at) {
            return None;
        }
        self.wants_status = false;
        Some(LiveStatus {
            ranks: self.ranks.take_rows(Vec::new(), &self.world),
            ..LiveStatus::default()
        })
    }

    /// When a [`MachineInput::Tick`] is due.
    pub fn deadline(&self) -> Time {
        let deadlines = self
            .head_deadlines()
            .into_iter()
            .chain([self.preparation_deadline(), self.ranks.deadline()]);
        deadlines.flatten().fold(self.world.heartbeat_check_at, Time::min)
    }

    fn preparation_deadline(&self) -> Option<Time> {
        matches!(self.phase, Phase::Preparing).then_some(self.world.pool[HOST].start_deadline)
    }

    pub fn handle(&mut self, now: Time, input: MemberInput) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        self.world.now = now;
        match (input, &self.phase) {
            (MemberInput::Local(input), _) => self.on_local(input),
            (MemberInput::HeadFound { own_address, is_own }, Phase::Searching) => {
                self.on_head_found(own_address, is_own);
            }
            (MemberInput::HeadNotFound(error), Phase::Searching) => self.on_head_not_found(error),
            (MemberInput::FromHead(message), Phase::Joined) => self.on_head_message(message),
            (MemberInput::HeadDisconnected, Phase::Joined) => {
                self.on_head_lost("lost the connection to the head");
            }
            _ => {}
        }
        self.run_timers();
        if !self.is_busy {
            self.ranks = RankTable::default();
            self.go_on_when_idle();
        }
    }

    /// Does what had to wait until this host had no processes.
    fn go_on_when_idle(&mut self) {
        match std::mem::replace(&mut self.phase, Phase::Ended) {
            Phase::Leaving(Some(report)) => self.world.commands.push_back(Command::End(report)),
            Phase::Leaving(None) => {
                self.phase = Phase::Preparing;
                self.wait_notice_at = self.world.now + FIRST_WAIT_NOTICE;
                self.world.pool[HOST].start_deadline =
                    self.world.now + self.world.rules.start_timeout;
                self.replace_agent();
            }
            other => self.phase = other,
        }
        let is_due = self.agent_retry.is_none_or(|(at, _)| self.world.now >= at);
        if self.needs_new_agent && is_due && matches!(self.phase, Phase::Joined | Phase::Preparing)
        {
            self.replace_agent();
        }
    }

    fn run_timers(&mut self) {
        if !self.world.check_heartbeats().is_empty() {
            self.world.release(HOST);
            self.on_agent_lost(Error::cluster("the agent has stopped answering"));
        }
        self.watch_head();
        self.explain_slow_preparation();
        if self.preparation_deadline().is_some_and(|deadline| self.world.now >= deadline) {
            let limit = humantime::format_duration(self.world.rules.start_timeout);
            let error = Error::cluster(format!("this host was not ready within {limit}"));
            self.leave_with(Attempt::from_error(
                error.hint("check --setup, or raise --start-timeout"),
            ));
        }
    }

    fn explain_slow_preparation(&mut self) {
        if matches!(self.phase, Phase::Preparing) && self.world.now >= self.wait_notice_at {
            self.wait_notice_at = self.world.now + WAIT_NOTICE_INTERVAL;
            let notice =
                "waiting for this host to get ready: for --setup, its devices or its disks";
            self.world.publish(Event::Notice(notice.to_owned()));
        }
    }

    fn on_local(&mut self, input: MachineInput) {
        match input {
            MachineInput::Connected { agent, hostname, clock_ahead_ms, identity } => {
                self.world.pool[HOST].name = None;
                self.world.on_connected(agent, hostname, clock_ahead_ms, identity);
                if matches!(self.phase, Phase::Joined) {
                    self.world.send(&[AGENT], &ToAgent::SetLease(self.world.rules.lease));
                    self.send_to_head(FromAgent::MemberAgent(identity));
                }
            }
            MachineInput::Stalled(length) => {
                self.world.on_stalled(length);
                self.head_message_at = self.head_message_at.map(|_| self.world.now);
            }
            MachineInput::ProcessesEnded(mark) => {
                self.send_to_head(FromAgent::Cleared { marks: vec![mark], survivors: Vec::new() });
            }
            MachineInput::Message(..) if !self.world.pool.is_connected(AGENT) => {}
            MachineInput::Message(_, message) => {
                self.world.pool.note_message(AGENT, self.world.now);
                match &message {
                    FromAgent::Exited(process) => self.ranks.note_exit(&process.exit),
                    FromAgent::Measured(Measurement { ranks: Some(ranks), .. }) => {
                        self.ranks.on_answer(AGENT, ranks.clone());
                    }
                    _ => {}
                }
                self.on_agent_message(message);
            }
            MachineInput::Output(_) => {
                self.world.pool.note_message(AGENT, self.world.now);
                self.on_activity();
            }
            MachineInput::LauncherOutput { line, remark, .. } => {
                if self.world.pool[HOST].launcher_log.record(&line, &remark) {
                    self.world.publish(Event::Launcher(line));
                }
            }
            MachineInput::Disconnected { mut error, .. } => {
                self.world.pool[HOST]
                    .launcher_log
                    .explain(&self.world.rules.launcher_name, &mut error);
                self.on_agent_lost(error);
            }
            MachineInput::Signal(signal, sender) => self.on_signal(signal, sender),
            // What the user asks of the head's own instance is asked of the whole job.
            MachineInput::GetStacks if self.is_head_own => self.pass_to_own_head(input),
            MachineInput::GetStacks => {
                self.wants_stacks = true;
                self.world.send(&[AGENT], &ToAgent::GetStacks);
            }
            MachineInput::GetStatus => {
                self.wants_status = true;
                self.ranks.request(self.is_busy.then_some(AGENT).into_iter(), &mut self.world);
            }
            MachineInput::Restart => self.send_to_head(FromAgent::Restart),
            MachineInput::Finish(code) => self.finish(Outcome::Finished, code),
            MachineInput::OutputClosed => self.finish(Outcome::OutputClosed, 141),
            MachineInput::Fatal(error) => self.on_own_error(error),
            MachineInput::Tick
            | MachineInput::SyncProgress
            | MachineInput::LauncherExited { .. }
            | MachineInput::HostUpdate(..)
            | MachineInput::Scheduler(_)
            | MachineInput::JoinRequest(_) => {}
        }
    }

    fn on_signal(&mut self, signal: Signal, sender: SignalSender) {
        // A scheduler sends SIGUSR1 and SIGUSR2 to every instance, so none passes them to the others.
        if self.is_head_own && (signal.stops_the_job() || !self.has_scheduler) {
            self.pass_to_own_head(MachineInput::Signal(signal, sender));
        } else if signal.stops_the_job() {
            if signal == Signal::Interrupt && std::mem::replace(&mut self.has_had_sigint, true) {
                self.world.send(&[AGENT], &ToAgent::Kill);
            }
            self.cancel(signal, sender);
        } else {
            self.world.send(&[AGENT], &ToAgent::Signal(signal));
        }
    }

    fn cancel(&mut self, signal: Signal, sender: SignalSender) {
        if self.is_head_own {
            return self.pass_to_own_head(MachineInput::Signal(signal, sender));
        }
        self.ask_to_leave(cancellation(signal, sender), FromAgent::Cancelled { signal, sender });
    }

    fn finish(&mut self, outcome: Outcome, exit_code: u8) {
        let ending = Attempt { outcome, exit_code, ..Attempt::default() };
        self.ask_to_leave(ending, FromAgent::Finished(exit_code));
    }

    /// The head decides whether the job ends with this instance, or goes on without it.
    fn ask_to_leave(&mut self, ending: Attempt, message: FromAgent) {
        match self.phase {
            Phase::Preparing | Phase::Searching | Phase::Leaving(None) => self.leave_with(ending),
            _ => {
                self.own_ending.get_or_insert(ending);
                self.send_to_head(message);
            }
        }
    }

    fn leave_with(&mut self, mut attempt: Attempt) {
        self.world.stamp(&mut attempt);
        self.leave(Some(Box::new(Report::new(&self.world.rules.job_id, vec![attempt]))));
    }

    fn leave(&mut self, report: Option<Box<Report>>) {
        self.phase = Phase::Leaving(report);
        self.commands.push_back(MemberCommand::DisconnectHead);
        if std::mem::take(&mut self.world.is_suspended) {
            self.world.send(&[AGENT], &ToAgent::Suspend(false));
        }
        if self.is_busy {
            self.world.send(&[AGENT], &ToAgent::Stop { stage: 0, reason: StopReason::Cancel });
        }
    }

    fn pass_to_own_head(&mut self, input: MachineInput) {
        self.commands.push_back(MemberCommand::ToOwnHead(input));
    }

    fn locate(&self, error: Error) -> Error {
        self.world.pool[HOST].locate(error)
    }
}
