//! A job inside a scheduler's allocation: when to ask the scheduler, when to warn the ranks of the
//! time limit, and when to give the allocation up.

use std::collections::BTreeSet;
use std::time::Duration;

use launch_runner_core::submit::{Cause, JobPhase, JobState};

use super::handover::{Handover, cancelled};
use super::host::HostState;
use super::preemption::HeldStop;
use super::{Command, FOREVER, Machine, Phase, Time};
use crate::model::{Attempt, Event, HostId, Outcome, Reason, Signal, text};
use crate::protocol::SignalSender;

/// How often the handover is stored while nothing happens, for the steps and the times in it.
const STORE_INTERVAL: Duration = Duration::from_secs(60);
/// The bounds of the time between two looks at the time limit, which an administrator can change.
const SHORTEST_POLL_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_POLL_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// The last look is this long before the warning, since the limit may have been raised.
const LAST_LOOK: Duration = Duration::from_secs(15);
/// The least time between two questions. Each agent reports the scheduler's signal by itself.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// The most time that is kept for killing the ranks and requeueing.
const LONGEST_MARGIN: Duration = Duration::from_secs(30);
/// The scheduler ends a preempted job no sooner than this before its grace time is over.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(3);

/// The signal that tells the ranks of the time limit, and how long before the limit it is sent.
pub type Warning = (Signal, Duration);

/// Something that the machine wants from the scheduler, or from the job's folder.
#[derive(Clone, Debug, PartialEq)]
pub enum SchedulerCommand {
    /// It is answered by `MachineInput::Scheduler`.
    Ask,
    Store(Box<Handover>),
    /// Requeue a job whose allocation the scheduler has ended.
    Requeue,
}

pub struct InAllocation {
    pub(super) handover: Handover,
    pub(super) warning: Option<Warning>,
    pub(super) held_stop: Option<HeldStop>,
    /// When the scheduler ends the allocation.
    pub(super) ends_at: Option<Time>,
    /// When the ranks have had all the time that there is.
    cut_at: Option<Time>,
    ask_at: Option<Time>,
    asked_at: Option<Time>,
    /// A question is open. It is true if a signal has come since it was asked.
    question: Option<bool>,
    store_at: Time,
    has_asked_to_requeue: bool,
    lost_nodes: BTreeSet<HostId>,
    /// What the launcher has said of a lost node is older than the latest attempt.
    has_outlived_loss: bool,
}

impl InAllocation {
    fn warn_at(&self) -> Option<Time> {
        let current = &self.handover.current;
        let is_wanted = !current.is_warned && !current.is_signalled && current.stopped_by.is_none();
        Some(self.ends_at?.saturating_sub(self.warning.filter(|_| is_wanted)?.1))
    }

    /// A limit that is lowered should be noticed while the ranks still have most of their time.
    fn poll_interval(&self) -> Option<Duration> {
        Some((self.warning?.1 / 3).clamp(SHORTEST_POLL_INTERVAL, LONGEST_POLL_INTERVAL))
    }

    pub fn deadlines(&self) -> [Option<Time>; 5] {
        let ask_at = self.ask_at.filter(|_| self.question.is_none());
        [
            ask_at,
            self.warn_at(),
            self.cut_at,
            Some(self.store_at),
            self.held_stop.map(|it| it.until),
        ]
    }
}

impl Machine {
    /// Goes on from `handover`. `unreported` is an attempt whose head could not announce its end.
    pub fn in_allocation(
        mut self,
        handover: Handover,
        warning: Option<Warning>,
        unreported: Option<Attempt>,
    ) -> Self {
        self.world.restarts = handover.restarts;
        self.world.history.resume(handover.highest_step, handover.has_gone_back);
        if let Some(attempt) = unreported {
            self.world.publish(Event::Requeued(Box::new(attempt)));
        }
        self.allocation = Some(InAllocation {
            handover,
            warning,
            held_stop: None,
            ends_at: None,
            cut_at: None,
            ask_at: warning.map(|_| Time::ZERO),
            asked_at: None,
            question: None,
            store_at: STORE_INTERVAL,
            has_asked_to_requeue: false,
            lost_nodes: BTreeSet::new(),
            has_outlived_loss: false,
        });
        self.follow_allocation();
        self
    }

    /// The attempts of earlier allocations.
    pub(super) fn earlier_attempts(&self) -> &[Attempt] {
        self.allocation.as_ref().map_or(&[], |allocation| &allocation.handover.earlier)
    }

    pub(super) fn next_attempt_number(&self) -> u32 {
        (self.earlier_attempts().len() + self.attempts.len()) as u32
    }

    /// How long the attempts of earlier allocations have run.
    pub(super) fn earlier_time(&self) -> Duration {
        let seconds = self.earlier_attempts().iter().map(|attempt| attempt.seconds).sum();
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }

    /// Stores all that the next allocation would need if the head were killed now.
    pub(super) fn store_handover(&mut self) {
        let (Some(allocation), world) = (&mut self.allocation, &mut self.world) else { return };
        let run = if let Phase::Running(run) = &self.phase { Some(run) } else { None };
        let (handover, timeline) = (&mut allocation.handover, run.map(|run| run.timeline()));
        handover.restarts = world.restarts;
        (handover.highest_step, handover.has_gone_back) = world.history.steps(timeline);
        let current = &mut handover.current;
        current.attempts.clone_from(&self.attempts);
        current.has_concluded = matches!(self.phase, Phase::Ended);
        current.running = run.map(|run| run.so_far(world));
        // Without a pattern, all that is known is whether the ranks have started.
        current.has_progressed |= match world.rules.has_progress {
            true => world.history.has_got_further(timeline),
            false => run.is_some() || self.attempts.iter().any(|attempt| attempt.ranks > 0),
        };
        current.has_lost_node |= world.rules.launcher_is_scheduler
            && world.launcher.log.has_unreachable_host()
            && !allocation.has_outlived_loss;
        allocation.store_at = world.now + STORE_INTERVAL;
        let store = SchedulerCommand::Store(Box::new(handover.clone()));
        world.commands.push_back(Command::Scheduler(store));
    }

    /// A lost node no longer explains anything once the job runs without it.
    pub(super) fn note_attempt_begun(&mut self) {
        if let Some(allocation) = &mut self.allocation {
            allocation.handover.current.has_lost_node = false;
            if let Phase::Running(run) = &self.phase {
                allocation.lost_nodes.retain(|host| !run.has(*host));
            }
            allocation.has_outlived_loss = self.world.launcher.log.has_unreachable_host();
            self.store_handover();
        }
    }

    /// Only the scheduler can say what a SIGTERM means. Any other way to stop the job is final.
    pub(super) fn note_cancellation(&mut self, signal: Signal, sender: SignalSender) {
        let Some(allocation) = &mut self.allocation else { return };
        let (current, now) = (&mut allocation.handover.current, self.world.now);
        let was = (current.stopped_by, current.is_signalled);
        match (signal, sender) {
            (_, SignalSender::Stop) => current.stopped_by = Some(Reason::Stop),
            (Signal::Terminate, SignalSender::Scheduler | SignalSender::Unknown) => {
                (current.is_signalled, current.state) = (true, None);
                allocation.question = allocation.question.map(|_| true);
                let soonest = allocation.asked_at.map_or(now, |at| at + SHORTEST_INTERVAL);
                allocation.ask_at = Some(if was.1 { soonest.max(now) } else { now });
            }
            _ => current.stopped_by = current.stopped_by.or(Some(Reason::Signal)),
        }
        if was != (current.stopped_by, current.is_signalled) {
            self.store_handover();
        }
    }

    /// `state` is `None` if the scheduler has not answered.
    pub(super) fn on_scheduler_answer(&mut self, state: Option<JobState>) {
        let (Some(allocation), now) = (&mut self.allocation, self.world.now) else { return };
        let is_stale = allocation.question.take().unwrap_or(false);
        let current = &mut allocation.handover.current;
        let Some(state) = state else {
            let soon = if current.is_signalled { SHORTEST_INTERVAL } else { LAST_LOOK };
            allocation.ask_at = Some(now + soon);
            return;
        };
        // The scheduler goes on calling a job preempted if it is cancelled in its grace time.
        let has_time_left = allocation.ends_at.is_some_and(|at| now + CLOCK_TOLERANCE < at);
        let is_cut_short = state.phase == JobPhase::Ending && state.requeues == current.number;
        if current.cause == Some(Cause::Preempted) && has_time_left && is_cut_short {
            current.stopped_by.get_or_insert(Reason::Scheduler);
        }
        let is_replaced = state.requeues > current.number;
        let is_first = allocation.ends_at.is_none();
        let left = state.time_left().filter(|_| state.phase == JobPhase::Running && !is_replaced);
        allocation.ends_at = left.map(|left| now + left.min(FOREVER));
        current.observe(state);
        if is_stale {
            current.state = None;
        }
        if let Some(((_, before), left)) = allocation.warning.as_mut().zip(left)
            && is_first
            && *before >= left
            && self.attempts.is_empty()
            && !allocation.handover.current.is_signalled
        {
            *before = left / 2;
            let (left, before) = (text::seconds(left), text::seconds(*before));
            let notice =
                format!("only {left} are left, so the ranks are signalled {before} before");
            self.world.publish(Event::Notice(notice + " the time limit"));
        }
        if !is_stale {
            let last_look = allocation.warn_at().map(|at| at.saturating_sub(LAST_LOOK));
            let last_look = last_look.filter(|at| *at > now + LAST_LOOK).unwrap_or(FOREVER);
            allocation.ask_at = allocation.poll_interval().map(|it| last_look.min(now + it));
        }
        self.store_handover();
        self.requeue_if_ending();
        self.give_up_lost_nodes();
        self.decide_on_held_stop(is_stale);
        if is_replaced && self.ending.is_none() {
            // The scheduler's signal has not come, as on a node that it cannot reach.
            self.end_with(cancelled(Reason::Scheduler, true));
        }
    }

    /// Once the scheduler has ended the allocation, it would kill the head long before a lost node's
    /// lease runs out. The scheduler itself then keeps the next allocation apart from this one.
    fn give_up_lost_nodes(&mut self) {
        let ending = self.allocation.as_ref().filter(|it| it.handover.current.is_ending());
        let lost = Vec::from_iter(ending.into_iter().flat_map(|it| &it.lost_nodes).copied());
        for agent in self.world.pool.agents_of(&lost) {
            self.stop_waiting_for(agent);
        }
    }

    /// The scheduler says that `host` has failed.
    pub(super) fn note_failed_node(&mut self, host: HostId) {
        if let Some(allocation) = &mut self.allocation {
            allocation.lost_nodes.insert(host);
            self.give_up_lost_nodes();
        }
    }

    fn requeue_if_ending(&mut self) {
        let has_succeeded = matches!(&self.phase, Phase::Running(run) if run.has_ended_by_itself());
        if let Some(allocation) = self.allocation.as_mut().filter(|_| !has_succeeded)
            && allocation.handover.must_requeue_at_once()
            && !std::mem::replace(&mut allocation.has_asked_to_requeue, true)
        {
            self.world.commands.push_back(Command::Scheduler(SchedulerCommand::Requeue));
        }
    }

    /// Does what is due.
    pub(super) fn follow_allocation(&mut self) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        self.end_held_stop_if(|held, now| now >= held.until);
        let (Some(allocation), world) = (&mut self.allocation, &mut self.world) else { return };
        let now = world.now;
        if allocation.question.is_none() && allocation.ask_at.take_if(|at| now >= *at).is_some() {
            (allocation.question, allocation.asked_at) = (Some(false), Some(now));
            world.commands.push_back(Command::Scheduler(SchedulerCommand::Ask));
        }
        let current = &allocation.handover.current;
        let is_cut = allocation.cut_at.take_if(|at| now >= *at).is_some();
        if let Phase::Running(run) = &mut self.phase
            && is_cut
            && !current.is_signalled
            && current.stopped_by.is_none()
        {
            let left = allocation.ends_at.unwrap_or(now).saturating_sub(now);
            run.stop_within((left / 2).min(LONGEST_MARGIN), world);
        }
        if allocation.warn_at().is_some_and(|at| now >= at) {
            self.warn_of_the_time_limit();
        } else if now >= allocation.store_at {
            self.store_handover();
        }
    }

    fn warn_of_the_time_limit(&mut self) {
        let (Some(allocation), world) = (&mut self.allocation, &mut self.world) else { return };
        let (Some((signal, _)), Some(ends_at)) = (allocation.warning, allocation.ends_at) else {
            return;
        };
        let left = ends_at.saturating_sub(world.now);
        allocation.handover.current.is_warned = true;
        allocation.cut_at = Some(ends_at.saturating_sub((left / 4).min(LONGEST_MARGIN)));
        let (left, name) = (text::seconds(left), signal.name());
        world.publish(Event::Notice(format!("the time limit is in {left}: the ranks get {name}")));
        self.store_handover();
        let ending = self.ending.get_or_insert(cancelled(Reason::TimeLimit, false)).clone();
        match &mut self.phase {
            Phase::Running(run) => run.ask_to_save(signal, &mut self.world),
            _ => self.end_with(ending),
        }
    }

    /// Whether to give the allocation up after `attempt`. A scheduler does not bring a failed node
    /// back into it, so a restart helps only if the other hosts are enough.
    pub(super) fn must_leave_after(&mut self, attempt: &Attempt, lost: &[HostId]) -> bool {
        let world = &self.world;
        let Some(allocation) = self.allocation.as_mut() else { return false };
        let handover = &allocation.handover;
        if attempt.outcome != Outcome::HostLost || handover.requeues >= handover.max_requeues {
            return false;
        }
        let is_silent = |host: &&HostId| {
            world.pool[**host].state == HostState::Unresponsive || world.pool[**host].is_quiet
        };
        allocation.lost_nodes.extend(lost.iter().filter(is_silent));
        world.pool.hosts().len() - allocation.lost_nodes.len() < world.rules.size.min_hosts
    }
}
