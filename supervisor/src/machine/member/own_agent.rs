//! What a member does about its own agent: relaying its messages, and replacing it when it is lost.

use std::time::Duration;

use launch_runner_core::Error;

use super::{AGENT, HOST, MemberCommand, MemberMachine, Phase, Purpose};
use crate::machine::Time;
use crate::machine::host::HostState;
use crate::model::{Event, Exit, stacks};
use crate::protocol::{ACTIVITY_INTERVAL, FromAgent, ToAgent};

/// The wait before another agent is started in the place of a new one that has failed. It doubles.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(30);

impl MemberMachine {
    pub(super) fn on_agent_message(&mut self, message: FromAgent) {
        let host = self.world.pool[HOST].name().to_owned();
        match message {
            FromAgent::Ready { facts, prepared } => {
                match self.world.on_ready(HOST, facts, prepared) {
                    Ok(()) => self.on_ready(),
                    Err(error) => self.on_own_error(error),
                }
            }
            FromAgent::Error(error) => self.on_own_error(error),
            FromAgent::Cancelled { signal, sender } => self.cancel(signal, sender),
            FromAgent::Heartbeat(time) => self.on_heartbeat(time),
            FromAgent::Writing => self.on_activity(),
            FromAgent::StdinTaken(_) | FromAgent::SyncWritten => {}
            FromAgent::Warning(warning) => self.world.publish(Event::Warning(warning)),
            FromAgent::Detail(detail) => self.world.publish(Event::Detail(detail)),
            // An order to start may be on its way, and the head must not wait for its answer.
            FromAgent::Leaving(reason) if !self.is_busy => {
                let marks = vec![self.world.pool.identity(AGENT).mark];
                self.send_to_head(FromAgent::Cleared { marks, survivors: Vec::new() });
                self.on_agent_lost(Error::cluster(reason));
            }
            message => {
                match &message {
                    FromAgent::Ports { free, busy } => {
                        self.world.set_ports(HOST, free.clone(), busy.clone());
                    }
                    FromAgent::Exited(process) => {
                        self.world.publish(Event::Exited(Exit { host, ..process.exit.clone() }));
                    }
                    FromAgent::Stopped { stage: 0, .. } => self.is_busy = false,
                    FromAgent::Leaving(_) => self.needs_new_agent = true,
                    FromAgent::Stacks(found) if std::mem::take(&mut self.wants_stacks) => {
                        let found = found.iter().filter_map(|it| {
                            Some((host.clone(), it.process.clone(), it.stack.clone()?))
                        });
                        self.world.publish(Event::Stacks(stacks::group(found.collect())));
                    }
                    _ => {}
                }
                self.send_to_head(message);
            }
        }
    }

    fn on_ready(&mut self) {
        self.has_been_ready = true;
        self.agent_retry = None;
        if matches!(self.phase, Phase::Joined) { self.offer_host() } else { self.search() }
    }

    /// Only the head may renew a strict lease under which processes could run. So a member that
    /// stalls, or that is cut off, cannot keep its ranks alive.
    fn on_heartbeat(&mut self, time: Time) {
        let is_outside_job = matches!(self.phase, Phase::Preparing | Phase::Searching);
        if is_outside_job || self.head_grace.is_some() && !self.world.rules.lease.is_strict {
            self.world.send(&[AGENT], &ToAgent::Renewed(time));
        }
        self.send_heartbeat(time);
    }

    /// Output stays with its own instance, but the head must know of it for `--hang-timeout`.
    pub(super) fn on_activity(&mut self) {
        self.has_unreported_output = self.world.now < self.activity_reported_at + ACTIVITY_INTERVAL;
        if !self.has_unreported_output {
            self.activity_reported_at = self.world.now;
            self.send_to_head(FromAgent::Writing);
        }
    }

    pub(super) fn on_own_error(&mut self, error: Error) {
        if self.has_been_ready && self.world.pool[HOST].state != HostState::Ready {
            self.retry_agent(error);
        } else if matches!(self.phase, Phase::Preparing | Phase::Searching) {
            self.unready.get_or_insert(error);
            self.search();
        } else {
            self.send_to_head(FromAgent::Error(error));
        }
    }

    /// What has kept a new agent from getting ready may pass, as the host was ready before.
    fn retry_agent(&mut self, error: Error) {
        if std::mem::replace(&mut self.needs_new_agent, true) {
            return;
        }
        let failures = self.agent_retry.map_or(0, |(_, failures)| failures);
        let delay = LONGEST_RETRY_DELAY.min(FIRST_RETRY_DELAY * 2u32.pow(failures.min(10)));
        self.agent_retry = Some((self.world.now + delay, failures + 1));
        if failures == 0 {
            let warning = format!(
                "cannot get this host ready again, but will keep trying: {}",
                error.message
            );
            self.world.publish(Event::Warning(warning));
        }
    }

    pub(super) fn on_agent_lost(&mut self, error: Error) {
        self.world.pool.disconnect(AGENT);
        self.is_busy = false;
        if self.world.pool[HOST].state == HostState::Ready {
            self.needs_new_agent = true;
            self.send_to_head(FromAgent::AgentLost(error.message));
        } else {
            self.on_own_error(error);
        }
    }

    /// The head has the new agent kill whatever the old one has left.
    pub(super) fn replace_agent(&mut self) {
        self.needs_new_agent = false;
        self.world.release(HOST);
        self.world.launch_again(vec![HOST], false);
    }

    /// A host that cannot take part looks for the head too, so that the others need not wait for it.
    fn search(&mut self) {
        if !matches!(self.phase, Phase::Preparing) {
            return;
        }
        self.phase = Phase::Searching;
        let purpose = match (&self.head_loss, &self.unready) {
            (Some(_), _) => Purpose::Rejoin {
                job_id: self.joined_id.clone(),
                time_to_stop: self.world.rules.lease.length() + self.head_grace.unwrap_or_default(),
            },
            (None, Some(_)) => Purpose::Report,
            (None, None) => Purpose::Join,
        };
        if purpose == Purpose::Join {
            self.world.publish(Event::Joining);
        }
        self.commands.push_back(MemberCommand::FindHead(purpose));
    }
}
