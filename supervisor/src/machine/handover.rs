//! What one allocation of a job hands to the next, and whether there is a next.
//!
//! The head stores a [`Handover`] whenever it changes, since it may be killed at any moment. The
//! same functions therefore serve a head that ends in good order, the head after one that did not,
//! and a command that finds a job ended with no head.

use launch_runner_core::Error;
use launch_runner_core::submit::{Cause, JobPhase, JobState};
use serde::{Deserialize, Serialize};

use crate::model::{Attempt, Outcome, Reason, Report, Signal};

/// After this many allocations in a row that ran to their time limit in vain, another would too.
const MAX_IDLE_ALLOCATIONS: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    /// The attempts of the allocations before this one.
    pub earlier: Vec<Attempt>,
    pub restarts: u32,
    /// How many allocations came before this one, and how many may.
    pub requeues: u32,
    pub max_requeues: u32,
    pub highest_step: Option<u64>,
    pub has_gone_back: bool,
    /// How many allocations in a row, before this one, made no progress until their time limit.
    pub idle_allocations: u32,
    pub current: Allocation,
}

/// What is known of one allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocation {
    /// The scheduler's count of requeues when it began. That includes tries that never ran a head.
    pub number: u32,
    pub scheduler_job: Option<String>,
    /// The host of its head. Empty if no head has run.
    pub head: String,
    /// The scheduler signals the head before it kills it, so a head that left no word had no host.
    pub hears_scheduler: bool,
    /// The attempts that have ended, and the one that runs.
    pub attempts: Vec<Attempt>,
    pub running: Option<Attempt>,
    pub has_progressed: bool,
    /// Its last attempt has ended.
    pub has_concluded: bool,

    /// The ranks have been told that the time limit is near.
    pub is_warned: bool,
    /// A signal has come that may be the scheduler's.
    pub is_signalled: bool,
    pub has_lost_node: bool,
    /// Who has ended the job for good.
    pub stopped_by: Option<Reason>,
    /// The scheduler's last answer, unless a signal has come since.
    pub state: Option<JobState>,
    /// The first cause that it has given. It forgets that once it has requeued the job.
    pub cause: Option<Cause>,

    /// Set once the head has decided whether the job goes on.
    pub goes_on: Option<bool>,
}

/// What the head asks of the scheduler as it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// Nothing: the job has ended.
    End,
    /// The job has ended, but someone else has requeued it.
    Cancel,
    /// `is_ending` says that the scheduler has ended the allocation already.
    Requeue { is_ending: bool },
    /// Nothing: the job has been requeued, or only the scheduler knows what becomes of it.
    Leave,
}

impl Allocation {
    pub fn observe(&mut self, state: JobState) {
        self.cause = self.cause.or(state.cause);
        if state.cause == Some(Cause::Cancelled) {
            self.stopped_by.get_or_insert(Reason::Scheduler);
        }
        self.state = Some(state);
    }

    fn phase(&self) -> Option<JobPhase> {
        self.state.as_ref().map(|state| state.phase)
    }

    fn is_requeued(&self) -> bool {
        self.state
            .as_ref()
            .is_some_and(|it| it.requeues > self.number && it.phase != JobPhase::Ended)
    }

    pub(super) fn is_ending(&self) -> bool {
        matches!(self.phase(), Some(JobPhase::Ending | JobPhase::Ended))
    }

    /// The best explanation for the end of this allocation.
    fn explanation(&self) -> Option<Reason> {
        let warning = self.is_warned.then_some(Reason::TimeLimit);
        self.cause.map(reason_for).or(warning).or(self.has_lost_node.then_some(Reason::NodeFailure))
    }

    /// Why this allocation ends, if the job could go on after that.
    pub(super) fn interruption(&self) -> Option<Reason> {
        let has_cause = self.cause.is_some();
        match self.explanation() {
            _ if self.stopped_by.is_some() => None,
            reason if self.is_requeued() => reason.or(Some(Reason::Scheduler)),
            // An allocation that ends with no cause has been cancelled.
            reason if self.is_ending() => reason.filter(|_| has_cause),
            reason if self.is_signalled => reason.filter(|_| has_cause || self.has_lost_node),
            reason => reason,
        }
    }
}

fn reason_for(cause: Cause) -> Reason {
    match cause {
        Cause::TimeLimit => Reason::TimeLimit,
        Cause::Preempted => Reason::Preempted,
        Cause::NodeFailure => Reason::NodeFailure,
        _ => Reason::Scheduler,
    }
}

impl Handover {
    /// Every attempt that has ended.
    pub fn attempts(&self) -> Vec<Attempt> {
        [&self.earlier[..], &self.current.attempts].concat()
    }

    /// Whether the job has ended before this allocation, which then must run nothing.
    pub fn is_over(&self) -> bool {
        self.current.goes_on == Some(false)
    }

    fn idle_allocations_after(&self, reason: Option<Reason>) -> u32 {
        match self.current.has_progressed {
            true => 0,
            // A preemption or a failed node may come before the first step of any job.
            false => self.idle_allocations + u32::from(reason == Some(Reason::TimeLimit)),
        }
    }

    /// Why the job may not go on after an allocation that ends for `reason`.
    fn refusal(&self, reason: Reason) -> Option<String> {
        let idle = self.idle_allocations_after(Some(reason));
        match (self.max_requeues, self.highest_step) {
            (0, _) => Some("the job has no --requeue".to_owned()),
            (most, _) if self.requeues >= most => Some(format!("--requeue {most} is used up")),
            _ if idle < MAX_IDLE_ALLOCATIONS => None,
            (_, Some(step)) => {
                Some(format!("{idle} allocations in a row did not pass step {step}"))
            }
            (_, None) => Some(format!("{idle} allocations in a row made no progress")),
        }
    }

    fn may_go_on(&self) -> bool {
        self.current.interruption().is_some_and(|reason| self.refusal(reason).is_none())
    }

    /// Whether the job must be requeued now, since the scheduler may kill the head before the ranks
    /// have exited.
    pub fn must_requeue_at_once(&self) -> bool {
        self.current.is_ending() && !self.current.is_requeued() && self.may_go_on()
    }

    /// Decides whether the job goes on, and turns this allocation's `report` into the whole job's.
    pub fn settle(&mut self, mut report: Report) -> Report {
        if !self.is_over() {
            self.take_attempts(std::mem::take(&mut report.attempts));
            self.current.goes_on = Some(self.decide());
        }
        Report { not_restarted: report.not_restarted, ..self.report(&report.job_id) }.tidied()
    }

    fn take_attempts(&mut self, attempts: Vec<Attempt>) {
        let current = &mut self.current;
        (current.attempts, current.running) = (attempts, None);
        for (number, attempt) in (self.earlier.len() as u32..).zip(&mut current.attempts) {
            attempt.number = number;
            attempt.scheduler_job.clone_from(&current.scheduler_job);
        }
        match current.attempts.last().map(|last| (last.reason, last.exit_code)) {
            Some((Some(Reason::Scheduler | Reason::Signal), code)) if is_sigterm(code) => {
                current.is_signalled = true;
            }
            Some((reason @ Some(Reason::Stop | Reason::Signal), _)) => {
                current.stopped_by = current.stopped_by.or(reason);
            }
            _ => {}
        }
        current.has_lost_node |= has_ended_for_want_of_hosts(&current.attempts);
    }

    /// Gives the last attempt its true reason, and says whether the job goes on.
    fn decide(&mut self) -> bool {
        let (may_go_on, current) = (self.may_go_on(), &mut self.current);
        let (interruption, is_requeued) = (current.interruption(), current.is_requeued());
        let is_cancelled = current.is_signalled || current.is_ending();
        let is_schedulers_doing = is_requeued || current.cause.is_some();
        let is_for_hosts = has_ended_for_want_of_hosts(&current.attempts);
        let Some(last) = current.attempts.last_mut() else { return false };
        match last.outcome {
            Outcome::Cancelled => {
                let is_still_the_warning = last.reason == Some(Reason::TimeLimit) && is_cancelled;
                let cancellation = is_still_the_warning.then_some(Reason::Scheduler);
                last.reason = current.stopped_by.or(interruption).or(cancellation).or(last.reason);
                if let Some(reason @ (Reason::Scheduler | Reason::NodeFailure)) = last.reason {
                    let Attempt { outcome, exit_code, error, .. } =
                        cancelled(reason, interruption.is_some());
                    (last.outcome, last.exit_code, last.error) = (outcome, exit_code, error);
                }
            }
            Outcome::HostLost | Outcome::Error if is_for_hosts || is_schedulers_doing => {
                last.reason = interruption;
            }
            // A rank can fail from the scheduler's signal to a peer, and is then not at fault.
            Outcome::Failed | Outcome::Hung if is_schedulers_doing => last.reason = interruption,
            _ => return false,
        }
        may_go_on
    }

    /// The report of the whole job so far.
    pub fn report(&self, job_id: &str) -> Report {
        let requeued = self.current.goes_on == Some(true);
        let mut report = Report { requeued, ..Report::new(job_id, self.attempts()) };
        let reason = report.attempts.last().and_then(|last| last.reason);
        let is_interruption = |reason: &Reason| match reason {
            Reason::TimeLimit | Reason::Preempted | Reason::NodeFailure => true,
            _ => self.current.interruption().is_some(),
        };
        report.not_requeued =
            reason.filter(|it| !requeued && is_interruption(it)).and_then(|it| self.refusal(it));
        report
    }

    /// Whether the head has had a signal, and could not learn from the scheduler what it means.
    fn is_unexplained(&self) -> bool {
        let current = &self.current;
        current.is_signalled
            && current.state.is_none()
            && current.stopped_by.is_none()
            && self.max_requeues > 0
            && current.attempts.last().is_some_and(|last| last.outcome == Outcome::Cancelled)
    }

    pub fn parting(&self) -> Parting {
        let current = &self.current;
        match current.goes_on == Some(true) && current.interruption().is_some() {
            true if current.is_requeued() => Parting::Leave,
            true => Parting::Requeue { is_ending: current.is_ending() },
            // Without `--requeue`, only the user decides whether a batch script runs again.
            false if self.max_requeues == 0 => Parting::End,
            // A job that is running again has a new head, which decides for itself.
            false if current.is_requeued() && current.phase() == Some(JobPhase::Running) => {
                Parting::Leave
            }
            false if current.is_requeued() => Parting::Cancel,
            false if self.is_unexplained() => Parting::Leave,
            false => Parting::End,
        }
    }

    /// Keeps the end of a job that had run to it when its head was killed.
    fn keep_a_natural_end(&mut self) {
        let current = &mut self.current;
        let is_natural = |last: &Attempt| {
            matches!(last.outcome, Outcome::Succeeded | Outcome::Finished | Outcome::TimedOut)
        };
        if current.has_concluded && current.attempts.last().is_some_and(is_natural) {
            current.goes_on = Some(false);
        }
    }

    /// Ends an allocation whose head has not settled it, and after which the scheduler has requeued
    /// the job. Gives the attempt that was cut off. `ended_ms` is the head's last sign of life.
    pub fn recover(&mut self, ended_ms: i64) -> Option<Attempt> {
        self.keep_a_natural_end();
        let is_unexplained = self.is_over() && self.is_unexplained();
        let current = &mut self.current;
        if current.head.is_empty() || current.goes_on.is_some() && !is_unexplained {
            return None;
        }
        let silent_end = if current.hears_scheduler && !current.is_signalled {
            Reason::NodeFailure
        } else {
            Reason::Scheduler
        };
        let reason = current.stopped_by.or(current.explanation()).unwrap_or(silent_end);
        let mut ending = cancelled(reason, true);
        if current.explanation().is_none() && reason == Reason::NodeFailure {
            let error = Error::cluster("the node of the job's head has failed").at(&current.head);
            ending.error = Some(error);
            ending.lost_hosts = vec![current.head.clone()];
        }
        if current.has_concluded || is_unexplained {
            // That attempt has ended for this reason, which its head did not know yet.
            current.running = current.attempts.pop_if(|last| last.outcome == Outcome::Cancelled);
        }
        let is_stopped = current.stopped_by.is_some();
        self.cut_off(ending, ended_ms);
        self.current.goes_on = Some(!is_stopped && self.refusal(reason).is_none());
        self.current.attempts.last().cloned()
    }

    /// The handover of the allocation after this one, which must have been settled or recovered.
    pub fn next(mut self, mut allocation: Allocation) -> Self {
        if self.is_over() {
            self.current.number = allocation.number;
            self.current.state = None;
            self.current.stopped_by.get_or_insert(Reason::Scheduler);
            return self;
        }
        let reason = self.current.attempts.last().and_then(|last| last.reason);
        self.idle_allocations = self.idle_allocations_after(reason);
        self.requeues += u32::from(!self.current.head.is_empty());
        std::mem::swap(&mut self.current, &mut allocation);
        self.earlier.append(&mut allocation.attempts);
        self
    }

    /// Ends a job that the scheduler has ended while no head could record that.
    pub fn end_without_a_head(&mut self, state: &JobState, is_stopped: bool, ended_ms: i64) {
        if state.requeues > self.current.number {
            self.recover(ended_ms);
        }
        self.keep_a_natural_end();
        let had_head = !self.current.head.is_empty() && self.current.goes_on.is_none();
        let ending = match (state.cause, state.exit_code) {
            _ if is_stopped => cancelled(Reason::Stop, false),
            (Some(cause), _) => cancelled(reason_for(cause), false),
            // A scheduler soon forgets a job, and a queued one ends only by being cancelled.
            (None, None) if !had_head || self.current.is_signalled => {
                cancelled(Reason::Scheduler, false)
            }
            (None, code) => {
                let what = if had_head { "was killed" } else { "could not start" };
                let error = Error::cluster(format!("the job's head {what}"))
                    .hint("`launch logs` shows what the scheduler has said");
                let exit_code = code.filter(|code| *code != 0).unwrap_or(125);
                Attempt { exit_code, ..Attempt::from_error(error) }
            }
        };
        self.end_with(ending, ended_ms);
    }

    /// Ends the job with `ending`, unless its head has ended it.
    pub fn end_with(&mut self, ending: Attempt, ended_ms: i64) {
        if !self.is_over() {
            self.cut_off(ending, ended_ms);
            self.current.goes_on = Some(false);
            self.current.stopped_by.get_or_insert(Reason::Scheduler);
        }
    }

    /// Ends the attempt that was running as `ending` says, or adds one with no ranks.
    fn cut_off(&mut self, ending: Attempt, ended_ms: i64) {
        let current = &mut self.current;
        let Attempt { hosts, ranks, started_ms, time, .. } =
            current.running.take().unwrap_or_default();
        let started_ms = started_ms.unwrap_or(ended_ms);
        let ended_ms = ended_ms.max(started_ms);
        current.attempts.push(Attempt {
            number: (self.earlier.len() + current.attempts.len()) as u32,
            scheduler_job: current.scheduler_job.clone(),
            seconds: ended_ms.saturating_sub(started_ms) as f64 / 1000.0,
            started_ms: Some(started_ms),
            ended_ms: Some(ended_ms),
            hosts,
            ranks,
            time,
            ..ending
        });
    }
}

impl Report {
    /// Restarts are no use in an allocation that has ended, so they need no explanation.
    fn tidied(mut self) -> Self {
        self.not_restarted.take_if(|_| self.requeued || self.not_requeued.is_some());
        self
    }
}

/// How an attempt ends that is stopped for `reason`.
pub fn cancelled(reason: Reason, is_requeued: bool) -> Attempt {
    let (outcome, exit_code) = match reason {
        // It is chance whether a head hears first of the loss, or the scheduler's signal.
        Reason::NodeFailure => (Outcome::HostLost, 125),
        _ => (Outcome::Cancelled, Signal::Terminate.exit_code()),
    };
    let message = match reason {
        Reason::NodeFailure => Some("the scheduler has lost a node"),
        Reason::Scheduler if is_requeued => Some("requeued through the scheduler"),
        Reason::Scheduler => Some("cancelled through the scheduler"),
        _ => None,
    };
    let error = message.map(Error::cluster);
    Attempt { outcome, exit_code, reason: Some(reason), error, ..Attempt::default() }
}

fn is_sigterm(exit_code: u8) -> bool {
    exit_code == Signal::Terminate.exit_code()
}

/// Whether the last attempt has lost a host, or could not start after one that had.
fn has_ended_for_want_of_hosts(attempts: &[Attempt]) -> bool {
    let could_not_start = |it: &&Attempt| it.outcome == Outcome::Error && it.ranks == 0;
    let last = attempts.iter().rev().find(|attempt| !could_not_start(attempt));
    last.is_some_and(|attempt| attempt.outcome == Outcome::HostLost)
}
