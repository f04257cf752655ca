//! Stopping an attempt: stage by stage from the last, until every agent has confirmed.

use std::time::Duration;

use super::{Pending, Run};
use crate::machine::host::LauncherState;
use crate::machine::{Supply, Time, World};
use crate::model::{AgentId, Event, Outcome, Reason, Signal};
use crate::protocol::{StopReason, StopResult, ToAgent};

/// What an agent may need beyond the grace period, for a process that SIGKILL does not end.
const STOP_MARGIN: Duration = Duration::from_secs(10);
/// How long a stop that the user has not asked for may take before the user is told of it.
const STOP_NOTICE_DELAY: Duration = Duration::from_secs(3);
/// How long a launcher whose agents have all disconnected gets to say why, and to exit.
const LAUNCHER_EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const KILLED_NAMES_SHOWN: usize = 5;

pub struct Stopping {
    pub pending: Pending,
    reason: StopReason,
    stage: u32,
    /// When the agents that have not confirmed are given up, unless the scheduler does the killing.
    deadline: Time,
    notice_at: Option<Time>,
}

impl Run {
    /// Begins to stop the attempt, unless that has begun. The first reason counts.
    pub fn stop(&mut self, outcome: Outcome, code: u8, world: &mut World) {
        self.stop_for(None, outcome, code, world);
    }

    /// Stops the attempt so that another can start. A failure that has come first still counts.
    pub fn stop_to_restart(&mut self, world: &mut World) {
        if self.delayed_stop.is_none() && self.saving_for.is_none() {
            let code = Signal::Terminate.exit_code();
            self.stop_for(Some(Reason::Restart), Outcome::Cancelled, code, world);
        }
    }

    /// The same as [`stop`](Self::stop), where `reason` says who has cancelled the attempt.
    pub fn stop_for(
        &mut self,
        reason: Option<Reason>,
        outcome: Outcome,
        code: u8,
        world: &mut World,
    ) {
        if self.is_stopping() {
            return;
        }
        // Ranks that exit 0 once they have saved have not finished.
        let (reason, outcome, code) = match outcome {
            Outcome::Succeeded | Outcome::HostLost if self.saving_for.is_some() => {
                (self.saving_for, Outcome::Cancelled, Signal::Terminate.exit_code())
            }
            _ => (reason, outcome, code),
        };
        self.progress.timeline.note_stop(world.now);
        self.evidence.attempt.reason = reason;
        self.evidence.attempt.outcome = outcome;
        self.evidence.attempt.exit_code = code;
        let grace = world.rules.grace;
        let kill_left_to_scheduler = self.is_kill_left_to_scheduler;
        world.publish(Event::Stopping { outcome, grace, kill_left_to_scheduler, reason });
        let reason = match outcome {
            Outcome::Failed | Outcome::HostLost => StopReason::Failure,
            Outcome::Succeeded => StopReason::Success,
            _ => StopReason::Cancel,
        };
        let notice_at = (grace > 2 * STOP_NOTICE_DELAY).then_some(world.now + STOP_NOTICE_DELAY);
        self.stop_next_stage(reason, notice_at, world);
    }

    fn stop_next_stage(&mut self, reason: StopReason, notice_at: Option<Time>, world: &mut World) {
        let stage = self.stages.next_stop_step();
        let pending = self.busy.clone();
        world.send(&Vec::from_iter(pending.iter().copied()), &ToAgent::Stop { stage, reason });
        self.stopping =
            Some(Stopping { pending, reason, stage, deadline: deadline(world), notice_at });
    }

    /// Lifts the limit on the grace period, or puts it back. The grace period then starts anew.
    pub fn set_kill_left_to_scheduler(&mut self, is_left: bool, world: &mut World) {
        if std::mem::replace(&mut self.is_kill_left_to_scheduler, is_left) == is_left {
            return;
        }
        world.send(&self.agents, &ToAgent::SetGrace((!is_left).then_some(world.rules.grace)));
        if let Some(stopping) = &mut self.stopping {
            stopping.deadline = deadline(world);
            stopping.notice_at = None;
        }
    }

    pub(super) fn on_stopped(
        &mut self,
        agent: AgentId,
        stage: u32,
        result: StopResult,
        world: &mut World,
    ) {
        let stopping = self.stopping.as_mut().filter(|it| it.stage == stage);
        let is_awaited = stopping.is_some_and(|it| it.pending.remove(&agent));
        // An agent that the attempt goes on without has been told to stop all of its stages at once.
        if is_awaited || stage == 0 && self.vacancies.has_leaving(world.pool.host_of(agent)) {
            if stage == 0 {
                self.busy.remove(&agent);
                if let Some(stopping) = &mut self.stopping {
                    stopping.pending.remove(&agent);
                }
            }
            self.note_stop_result(agent, result, stage == 0, world);
        }
    }

    /// Unless the stop `is_final` for its processes, a later one finds any survivors again.
    pub(super) fn note_stop_result(
        &mut self,
        agent: AgentId,
        result: StopResult,
        is_final: bool,
        world: &mut World,
    ) {
        let host = world.pool[world.pool.host_of(agent)].name();
        self.evidence.attempt.killed.extend(result.killed_ranks);
        for process in result.survivors.iter().filter(|_| is_final) {
            let (survivor, known) =
                (format!("{process} on {host}"), &mut self.evidence.attempt.survivors);
            known.extend((!known.contains(&survivor)).then_some(survivor));
        }
        if !result.killed_others.is_empty() {
            let names = describe(&result.killed_others);
            let warning = format!("{host}: killed at the end of the grace period: {names}");
            world.publish(Event::Warning(warning));
        }
    }

    pub(super) fn stop_deadlines(&self, world: &World) -> [Option<Time>; 3] {
        let Some(stopping) = &self.stopping else { return [None; 3] };
        [Some(stopping.deadline), stopping.notice_at, self.launcher_exit_deadline(world)]
    }

    /// Goes on to the next stage when one has stopped, and says whether the whole attempt has.
    pub(super) fn advance_stop(&mut self, world: &mut World) -> bool {
        let now = world.now;
        loop {
            let Some(stopping) = &mut self.stopping else { return false };
            // An agent that is silent at the deadline may have died with its host, and is then lost
            // like any other. Only one that still answers has failed to stop.
            let still_answers = |agent: &AgentId| {
                world.pool.last_message_at(*agent).is_none_or(|at| at >= stopping.deadline)
            };
            let is_overdue = now >= stopping.deadline
                && !self.is_kill_left_to_scheduler
                && stopping.pending.iter().all(still_answers);
            if !stopping.pending.is_empty() && !is_overdue {
                if stopping.notice_at.take_if(|at| now >= *at).is_some() {
                    let hosts = world.pool.names_of_agents(&stopping.pending);
                    explain_the_wait(self.evidence.attempt.outcome, &hosts, world);
                }
                return false;
            }
            if stopping.stage == 0 {
                break;
            }
            let (reason, notice_at) = (stopping.reason, stopping.notice_at);
            self.stop_next_stage(reason, notice_at, world);
        }
        if self.launcher_exit_deadline(world).is_some_and(|deadline| now < deadline) {
            return false;
        }
        self.report_unconfirmed(world);
        self.close_stack_request(world);
        true
    }

    /// When a scheduler kills a whole step, the agents' connections may close before the launcher
    /// says why. A restart must not be decided until it has had time to.
    fn launcher_exit_deadline(&self, world: &World) -> Option<Time> {
        let is_shared = matches!(world.rules.supply, Supply::Together | Supply::Mpi);
        let has_lost_all = self.evidence.lost_hosts.len() >= self.hosts.len();
        let is_running = |host: &_| world.pool[*host].launcher == LauncherState::Running;
        (is_shared && has_lost_all && self.hosts.iter().any(is_running))
            .then_some(self.last_disconnect_at + LAUNCHER_EXIT_TIMEOUT)
    }

    fn report_unconfirmed(&mut self, world: &mut World) {
        for &agent in self.stopping.iter().flat_map(|stopping| &stopping.pending) {
            let host = world.pool[world.pool.host_of(agent)].name();
            self.evidence.attempt.survivors.push(format!("the agent on {host}"));
        }
        if self.is_kill_left_to_scheduler && !self.evidence.lost_hosts.is_empty() {
            let mut hosts: Vec<_> = self.evidence.lost_hosts.iter().map(|lost| lost.host).collect();
            hosts.sort_unstable();
            let hosts = world.pool.names(hosts);
            let warning = format!("the scheduler killed the job on {hosts} before it had stopped");
            world.publish(Event::Warning(warning));
        }
    }
}

fn deadline(world: &World) -> Time {
    world.now + world.rules.grace + STOP_MARGIN + world.rules.lease.surely_over_after()
}

fn explain_the_wait(outcome: Outcome, hosts: &str, world: &mut World) {
    let reason = match outcome {
        Outcome::Failed => "a failure",
        Outcome::HostLost => "the loss of a host",
        Outcome::TimedOut | Outcome::Hung => "a time limit",
        _ => return,
    };
    let grace = humantime::format_duration(world.rules.grace);
    let notice = format!("stopping after {reason}: the ranks on {hosts} have {grace} to exit");
    world.publish(Event::Notice(notice));
}

/// The first few of these processes' names. A process chooses its own name, so they are escaped.
fn describe(names: &[String]) -> String {
    let shown = names.iter().take(KILLED_NAMES_SHOWN).map(|name| name.escape_debug().to_string());
    let more = names.len().saturating_sub(KILLED_NAMES_SHOWN);
    shown.chain((more > 0).then(|| format!("and {more} more"))).collect::<Vec<_>>().join(", ")
}
