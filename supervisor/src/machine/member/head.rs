//! What a member does about the head: joining it, obeying it, losing it and finding it again.

use std::net::IpAddr;

use launch_runner_core::Error;

use super::{AGENT, HOST, MemberCommand, MemberMachine, Phase};
use crate::machine::host::HostState;
use crate::machine::{Command, FOREVER, Time};
use crate::model::{Attempt, Event, Outcome, text};
use crate::protocol::{FromAgent, RosterSummary, ToAgent};

impl MemberMachine {
    pub(super) fn on_head_found(&mut self, own_address: IpAddr, is_own: bool) {
        self.phase = Phase::Joined;
        self.is_head_own = is_own;
        self.own_address = Some(own_address);
        self.head_message_at = Some(self.world.now);
        self.heartbeat_sent_at = self.world.now;
        self.is_head_quiet = false;
        self.head_grace = None;
        if self.head_loss.take().is_some() {
            self.world.publish(Event::Notice("joined the head again".to_owned()));
        }
        if let Some(error) = self.unready.take() {
            self.own_ending = Some(Attempt::from_error(self.locate(error.clone())));
            self.send_to_head(FromAgent::Error(error));
        } else if !self.needs_new_agent {
            self.send_to_head(FromAgent::MemberAgent(self.world.pool.identity(AGENT)));
            self.offer_host();
        }
    }

    pub(super) fn on_head_not_found(&mut self, error: Error) {
        let ending = match (self.unready.take(), self.head_loss.take()) {
            (Some(own), _) => Attempt::from_error(self.locate(own)),
            (None, Some(loss)) => loss,
            (None, None) => Attempt::from_error(error),
        };
        self.leave_with(ending);
    }

    pub(super) fn offer_host(&mut self) {
        let own = self.world.pool.member(HOST);
        let mut facts = Box::new(own.facts.numbers_only());
        facts.channel_address = self.own_address;
        self.send_to_head(FromAgent::MemberReady { facts, slots: own.slots });
    }

    /// Only messages that hold no command, path or variable are passed on to the agent.
    pub(super) fn on_head_message(&mut self, message: ToAgent) {
        self.head_message_at = self.head_message_at.map(|_| self.world.now);
        if std::mem::take(&mut self.is_head_quiet) {
            self.world.publish(Event::Notice("the head is answering again".to_owned()));
        }
        match message {
            ToAgent::Report(report) => self.leave(Some(report)),
            ToAgent::Exit => self.on_head_lost("the head has removed this host from the job"),
            ToAgent::Welcome(settings) => {
                self.head_grace = Some(settings.grace.min(FOREVER));
                self.world.rules.lease = settings.lease.bounded(FOREVER);
                self.world.send(&[AGENT], &ToAgent::SetLease(self.world.rules.lease));
            }
            ToAgent::Event(event) if may_come_from_the_head(&event) => {
                if let Event::Joined(id) = &*event {
                    self.joined_id = Some(id.clone());
                    self.world.rules.job_id.clone_from(id);
                }
                self.world.publish(*event);
            }
            ToAgent::StartMember { summary, mark } if self.has_agent(mark) => {
                if let Err(error) = self.start(*summary) {
                    self.send_to_head(FromAgent::Error(error));
                }
            }
            ToAgent::PreloadMember(summary) if self.world.pool[HOST].state == HostState::Ready => {
                if let Ok(roster) = summary.roster(&self.world.pool.member(HOST)) {
                    self.world
                        .commands
                        .push_back(Command::Preload { roster: Box::new(roster), host: HOST });
                }
            }
            // It was meant for an agent whose loss the head has been told of.
            ToAgent::Stop { .. } | ToAgent::StartStage(_) | ToAgent::StopReplica { .. }
                if !self.is_busy => {}
            ToAgent::Suspend(is_suspended) => {
                self.head_message_at = (!is_suspended).then_some(self.world.now);
                self.world.is_suspended = is_suspended;
                self.world.send(&[AGENT], &message);
            }
            ToAgent::SetGrace(grace) => {
                self.world.send(&[AGENT], &ToAgent::SetGrace(grace.map(|it| it.min(FOREVER))));
            }
            ToAgent::Probe(_)
            | ToAgent::StartStage(_)
            | ToAgent::Stop { .. }
            | ToAgent::StopReplica { .. }
            | ToAgent::Kill
            | ToAgent::Signal(_)
            | ToAgent::Renewed(_)
            | ToAgent::Clear { .. }
            | ToAgent::Measure
            | ToAgent::Sample(_)
            | ToAgent::GetStacks => self.world.send(&[AGENT], &message),
            _ => {}
        }
    }

    fn has_agent(&self, mark: u64) -> bool {
        self.world.pool[HOST].state == HostState::Ready
            && self.world.pool.identity(AGENT).mark == mark
    }

    fn start(&mut self, summary: RosterSummary) -> Result<(), Error> {
        if self.is_busy && !summary.is_revision() {
            return Err(Error::cluster(
                "the head started an attempt before the last one had ended",
            ));
        }
        self.is_busy = true;
        let roster = Box::new(summary.roster(&self.world.pool.member(HOST))?);
        // It does not know which of its ranks start again.
        self.ranks.forget_exits(0..u32::MAX);
        let hosts = roster.joined_as.map(|own| (own, HOST)).into_iter().collect();
        self.world.commands.push_back(Command::Start { roster, hosts });
        Ok(())
    }

    /// When the head is next due to hear from this member, to be reported as quiet, or to be given
    /// up. A head in this process is never lost.
    pub(super) fn head_deadlines(&self) -> [Option<Time>; 3] {
        let lease = self.world.rules.lease;
        let is_watched = matches!(self.phase, Phase::Joined) && !self.is_head_own;
        let Some(heard_at) = self.head_message_at.filter(|_| is_watched) else { return [None; 3] };
        [
            Some(self.heartbeat_sent_at + 2 * lease.heartbeat_interval),
            (!self.is_head_quiet)
                .then(|| heard_at + lease.quiet_after() + lease.heartbeat_interval),
            Some(heard_at + lease.length()),
        ]
    }

    pub(super) fn watch_head(&mut self) {
        let (now, lease) = (self.world.now, self.world.rules.lease);
        let [must_be_heard, is_quiet, is_lost] =
            self.head_deadlines().map(|deadline| deadline.is_some_and(|at| now >= at));
        let limit = humantime::format_duration(lease.host_timeout);
        if is_lost {
            return self.on_head_lost(&format!("the head has not answered for {limit}"));
        }
        if is_quiet {
            self.is_head_quiet = true;
            let quiet = text::seconds(lease.quiet_after());
            let warning = format!("no answer from the head for {quiet}; giving up after {limit}");
            self.world.publish(Event::Warning(warning));
        }
        // The agent sends none while it is being replaced. The time zero renews no lease.
        if must_be_heard {
            self.send_heartbeat(Time::ZERO);
        }
    }

    pub(super) fn send_heartbeat(&mut self, time: Time) {
        self.heartbeat_sent_at = self.world.now;
        if std::mem::take(&mut self.has_unreported_output) {
            self.send_to_head(FromAgent::Writing);
        }
        self.send_to_head(FromAgent::Heartbeat(time));
    }

    /// In a job that can restart, the head may be waiting for this host to come back.
    pub(super) fn on_head_lost(&mut self, message: &str) {
        let error = Error::cluster(message).hint("look at the head's own output, and at its host");
        let loss = Attempt { outcome: Outcome::HostLost, ..Attempt::from_error(error) };
        match self.own_ending.take() {
            None if self.world.rules.lease.is_strict && !self.is_head_own => {
                let limit = humantime::format_duration(self.world.rules.start_timeout);
                self.world.publish(Event::Warning(format!(
                    "{message}; trying to join again for up to {limit}"
                )));
                self.head_loss = Some(loss);
                self.leave(None);
            }
            own => self.leave_with(own.unwrap_or(loss)),
        }
    }

    pub(super) fn send_to_head(&mut self, message: FromAgent) {
        if matches!(self.phase, Phase::Joined) {
            self.commands.push_back(MemberCommand::ToHead(message));
        }
    }
}

/// Each instance has its own files, output and end, so the head cannot publish these for it. An id
/// goes into this host's records, so it must be a plain one.
fn may_come_from_the_head(event: &Event) -> bool {
    match event {
        Event::Logs(_) | Event::Output { .. } | Event::Ended { .. } => false,
        Event::Joined(id) => id.len() == 8 && id.chars().all(|it| it.is_ascii_hexdigit()),
        _ => true,
    }
}
