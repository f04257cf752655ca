//! Stopping an attempt's processes, in three steps.
//!
//! The ranks get SIGTERM. Once they have exited, what they have left gets SIGTERM. When the grace
//! period ends, all that remains gets SIGKILL.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use launch_runner_core::process::Role;

use super::process::Process;
use super::signals::MERGE_WINDOW;
use super::tree::{self, WrappedPrograms};
use crate::os::{self, signal};
use crate::protocol::{AgentSettings, StopReason, StopResult};

/// How long a process may take to die of SIGKILL before it is reported as stuck.
pub const SIGKILL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a rank that is printing a traceback may take to exit with its own code.
const TRACEBACK_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a helper, such as MindSpore's scheduler, may take to exit after the workers succeeded.
const HELPER_EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a leftover that reads from a pipe, such as `tee`, may take to pass on the last output.
const FILTER_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// A leftover that ignores SIGTERM gains nothing from the grace period. But Python's resource
/// tracker is such a process, and it needs a moment to free shared memory.
const IGNORED_SIGTERM_TIMEOUT: Duration = Duration::from_millis(150);

/// When the processes that have not exited get SIGKILL.
#[derive(Clone, Copy)]
pub enum Kill {
    /// After a grace period of this length.
    After(Duration),
    /// At once. This is not reported as the end of a grace period.
    Now,
    /// The scheduler will do it.
    Never,
}

/// Whether somebody else has sent SIGTERM to the attempt's processes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutsideSigterm {
    None,
    /// It will be known in a moment, and until then the agent sends none.
    Possible,
    SentToAll,
}

pub struct Stop {
    /// The lowest stage to end.
    pub stage: u32,
    /// The higher stages go on.
    is_alone: bool,
    /// These are left running, with their descendants.
    pub spared: Vec<i32>,
    reason: StopReason,
    began: Instant,
    /// No wait for a process may use up more than half of this.
    grace: Duration,
    has_scheduler: bool,
    kill_at: Option<Instant>,
    /// Whether a kill at `kill_at` is still to be reported.
    reports_kill: bool,
    result: StopResult,
    /// The leftovers that have had SIGTERM.
    terminated: HashSet<i32>,
    ranks_exited_at: Option<Instant>,
}

impl Stop {
    pub fn new(
        stage: u32,
        reason: StopReason,
        settings: &AgentSettings,
        kill: Kill,
        now: Instant,
    ) -> Self {
        let mut stop = Self {
            stage,
            is_alone: false,
            spared: Vec::new(),
            reason,
            began: now,
            grace: settings.grace,
            has_scheduler: settings.scheduler.is_some(),
            kill_at: None,
            reports_kill: false,
            result: StopResult::default(),
            terminated: HashSet::new(),
            ranks_exited_at: None,
        };
        stop.set_kill(kill, now);
        stop
    }

    /// The stop of only its own stage, with all that the processes of that have started.
    pub fn alone(self) -> Self {
        Self { is_alone: true, ..self }
    }

    fn covers(&self, process: &Process) -> bool {
        if self.is_alone { process.stage == self.stage } else { process.stage >= self.stage }
    }

    fn covers_all(&self) -> bool {
        self.stage == 0 && !self.is_alone
    }

    /// Those of `all` that have to end before the stop is over. `ranks` are its running processes.
    fn left(&self, all: &[os::Process], processes: &[Process], ranks: &[i32]) -> Vec<os::Process> {
        if !self.is_alone {
            let is_left = |live: &&os::Process| self.covers_all() || ranks.contains(&live.pid);
            return all.iter().filter(is_left).cloned().collect();
        }
        // An orphan is known by its mark, or where there is none by its process group.
        os::only(all, |live| match os::mark::stage_of(live.pid) {
            Some(stage) => stage == self.stage,
            None => processes.iter().any(|it| self.covers(it) && it.pid == live.group),
        })
    }

    /// Has no effect once the kill has begun.
    pub fn set_kill(&mut self, kill: Kill, now: Instant) {
        if self.kill_at.is_some_and(|at| at <= now) {
            return;
        }
        self.reports_kill = matches!(kill, Kill::After(_));
        self.kill_at = match kill {
            Kill::After(grace) => Some(now + grace),
            Kill::Now => Some(now),
            Kill::Never => None,
        };
    }

    /// When to call [`step`](Self::step) again. It has to poll, since the exit of a process that is
    /// not our child raises no signal.
    pub fn next_poll(&self, now: Instant) -> Instant {
        let shortest = Duration::from_millis(if os::native() { 10 } else { 50 });
        now + ((now - self.began) / 10).clamp(shortest, Duration::from_millis(100))
    }

    /// Sends the signals that are due. Gives the result once the stop is over.
    pub fn step(
        &mut self,
        processes: &mut [Process],
        outside: OutsideSigterm,
        now: Instant,
    ) -> Option<StopResult> {
        if os::native() && !tree::has_children() {
            return Some(std::mem::take(&mut self.result));
        }
        let groups: Vec<i32> = processes.iter().map(|process| process.pid).collect();
        let all = os::without(os::descendants(os::own_pid(), &groups), &self.spared);
        let mut ranks_left = Vec::new();
        for process in processes.iter_mut().filter(|process| self.covers(process)) {
            self.terminate_rank(process, &all, outside, now);
            ranks_left.extend(process.live_pids());
        }
        let left = self.left(&all, processes, &ranks_left);
        let spares_some = !self.covers_all() || !self.spared.is_empty();
        if left.is_empty() && ranks_left.is_empty() && (spares_some || !tree::has_children()) {
            return Some(std::mem::take(&mut self.result));
        }
        if ranks_left.is_empty() && outside != OutsideSigterm::Possible {
            self.terminate_leftovers(&left, processes, outside, now);
        }
        let kill_at = self.kill_at.filter(|at| now >= *at)?;
        self.kill(&left, processes, now);
        if now < kill_at + SIGKILL_TIMEOUT {
            return None;
        }
        self.result.survivors = left.iter().map(os::Process::describe).collect();
        Some(std::mem::take(&mut self.result))
    }

    fn terminate_rank(
        &self,
        process: &mut Process,
        all: &[os::Process],
        outside: OutsideSigterm,
        now: Instant,
    ) {
        if process.is_running
            && process.stopped_at.is_none()
            && outside != OutsideSigterm::Possible
            && now >= self.sigterm_at(process, now)
        {
            process.stopped_at = Some(now);
            process.wrapped = tree::signal_rank(process.pid, all, libc::SIGTERM);
            signal::send(-process.pid, libc::SIGCONT);
        }
        let WrappedPrograms { programs, left_to_trap } = &mut process.wrapped;
        programs.retain(|&pid| all.iter().any(|live| live.pid == pid));
        // The shell may have exited without passing the signal on, as bash does when its only trap
        // is for EXIT. But a program that catches SIGTERM may be saving already, so it gets a second
        // copy only after half of the grace period.
        let is_overdue = process.was_killed || now >= self.began + self.grace / 2;
        let needs_sigterm = |pid: &mut i32| {
            let live = all.iter().find(|live| live.pid == *pid).filter(|_| !process.is_running);
            live.is_some_and(|live| is_overdue || !live.catches(libc::SIGTERM))
        };
        for orphan in left_to_trap.extract_if(.., needs_sigterm) {
            signal::send(orphan, libc::SIGTERM);
        }
    }

    fn sigterm_at(&self, process: &Process, now: Instant) -> Instant {
        let delay = match self.reason {
            StopReason::Failure if process.traceback(now).is_some() => TRACEBACK_EXIT_TIMEOUT,
            StopReason::Cancel if self.has_scheduler => MERGE_WINDOW,
            StopReason::Success if process.role == Role::Helper => HELPER_EXIT_TIMEOUT,
            _ => Duration::ZERO,
        };
        self.began + delay.min(self.grace / 2)
    }

    fn terminate_leftovers(
        &mut self,
        leftovers: &[os::Process],
        ranks: &[Process],
        outside: OutsideSigterm,
        now: Instant,
    ) {
        let since = *self.ranks_exited_at.get_or_insert(now);
        let grace_left = self.kill_at.map_or(Duration::MAX, |at| at - since);
        let may_drain = now < since + FILTER_DRAIN_TIMEOUT.min(grace_left / 2);
        let is_ranks_stdin =
            |pipe: &String| ranks.iter().any(|rank| rank.stdin_pipe.as_ref() == Some(pipe));
        let is_filter = |process: &os::Process| {
            process.pipe(0).is_some_and(|pipe| !is_ranks_stdin(&pipe))
                || process.is_named_like_a_filter()
        };
        for leftover in leftovers {
            let has_had_sigterm =
                outside == OutsideSigterm::SentToAll || self.terminated.contains(&leftover.pid);
            if !(has_had_sigterm || may_drain && is_filter(leftover)) {
                self.terminated.insert(leftover.pid);
                signal::send(leftover.pid, libc::SIGTERM);
                signal::send(leftover.pid, libc::SIGCONT);
            }
        }
        let all_ignore_it = leftovers.iter().all(|leftover| leftover.ignores(libc::SIGTERM));
        if all_ignore_it && now >= since + IGNORED_SIGTERM_TIMEOUT {
            self.set_kill(Kill::Now, now);
        }
    }

    fn kill(&mut self, left: &[os::Process], processes: &mut [Process], now: Instant) {
        let mut killed_ranks = Vec::new();
        for process in processes.iter_mut().filter(|process| self.covers(process)) {
            process.stopped_at.get_or_insert(now);
            let is_alive = |pid| left.iter().any(|live| live.pid == pid);
            killed_ranks.extend(process.name.rank.filter(|_| process.live_pids().any(is_alive)));
        }
        if std::mem::take(&mut self.reports_kill) {
            if killed_ranks.is_empty() {
                self.result.killed_others = left.iter().map(|live| live.name.clone()).collect();
            }
            self.result.killed_ranks = killed_ranks;
        }
        // What the higher stages have left in their groups is ended with the last stage.
        let ends_groups = self.is_alone || self.covers_all();
        let groups = processes.iter().filter(|it| ends_groups && self.covers(it)).map(|it| it.pid);
        tree::kill_all(left, &groups.collect::<Vec<_>>());
    }
}
