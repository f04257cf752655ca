//! Stopping, in steps: SIGTERM to the ranks; once they have gone, SIGTERM to their helpers; and
//! SIGKILL to all that is left when the grace period ends.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use launch_runner_core::process::Role;

use super::process::Process;
use super::signals::ECHO_WINDOW;
use super::tree;
use crate::os::{self, signal};
use crate::wire::{Terms, Why};

/// How long a process may take to die of SIGKILL before it is reported as stuck.
pub const PATIENCE_WITH_THE_KERNEL: Duration = Duration::from_secs(5);
/// How long a rank that is raising may take to exit with its own code.
const PATIENCE_WITH_A_TRACEBACK: Duration = Duration::from_secs(5);
/// How long a helper, such as a scheduler, may take to follow workers that succeeded.
const PATIENCE_WITH_A_HELPER: Duration = Duration::from_secs(1);
/// A leftover that ignores SIGTERM gains nothing from the grace period, but Python's resource
/// tracker is one, and needs a moment to free shared memory.
const PATIENCE_WITH_THE_DEAF: Duration = Duration::from_millis(150);

pub struct Stop {
    /// The lowest stage to end.
    pub stage: u32,
    why: Why,
    began: Instant,
    kill_at: Instant,
    scheduled: bool,
    /// The helpers that need no SIGTERM any more, and when the first had it.
    told: HashSet<i32>,
    swept_at: Option<Instant>,
}

impl Stop {
    pub fn new(stage: u32, why: Why, terms: &Terms, now: Instant) -> Self {
        let (kill_at, scheduled) = (now + terms.grace, terms.scheduled);
        Self { stage, why, began: now, kill_at, scheduled, told: HashSet::new(), swept_at: None }
    }

    pub fn hurry(&mut self, now: Instant) {
        self.kill_at = self.kill_at.min(now);
    }

    /// When to look again: the end of a process that is not our child raises no signal.
    pub fn next_look(&self, now: Instant) -> Instant {
        let least = Duration::from_millis(if os::native() { 10 } else { 50 });
        now + ((now - self.began) / 10).clamp(least, Duration::from_millis(100))
    }

    /// Does what is due. Once all is over, gives the processes that outlived SIGKILL.
    ///
    /// With `hold`, no SIGTERM is sent yet. `signalled` says that the whole tree has had one.
    pub fn step(
        &mut self,
        processes: &mut [Process],
        now: Instant,
        (hold, signalled): (bool, bool),
    ) -> Option<Vec<String>> {
        if os::native() && !tree::has_children() {
            return Some(Vec::new());
        }
        let groups: Vec<i32> = processes.iter().map(|process| process.pid).collect();
        let all = os::descendants(os::own_pid(), &groups);
        let mut ranks_left = Vec::new();
        for process in processes.iter_mut().filter(|process| process.stage >= self.stage) {
            if process.running && process.asked_at.is_none() && !hold && self.is_due(process, now) {
                process.asked_at = Some(now);
                let wrapped = tree::signal_rank(process.pid, &all, libc::SIGTERM);
                process.principals = wrapped.principals;
                self.told.extend(wrapped.downstream);
                signal::send(-process.pid, libc::SIGCONT);
            }
            process.principals.retain(|&pid| all.iter().any(|live| live.pid == pid));
            ranks_left
                .extend(process.principals.iter().chain(process.running.then_some(&process.pid)));
        }
        let ours = |live: &os::Process| self.stage == 0 || ranks_left.contains(&live.pid);
        let left: Vec<_> = all.iter().filter(|live| ours(live)).cloned().collect();
        if left.is_empty() && ranks_left.is_empty() && (self.stage > 0 || !tree::has_children()) {
            return Some(Vec::new());
        }
        if ranks_left.is_empty() && !hold {
            self.sweep(&left, now, signalled);
        }
        if now >= self.kill_at {
            for process in processes.iter_mut().filter(|process| process.stage >= self.stage) {
                process.asked_at.get_or_insert(now);
            }
            tree::signal_all(&left, if self.stage == 0 { &groups } else { &[] }, libc::SIGKILL);
        }
        let describe = |stuck: &os::Process| format!("process {} ({})", stuck.pid, stuck.name);
        (now >= self.kill_at + PATIENCE_WITH_THE_KERNEL)
            .then(|| left.iter().map(describe).collect())
    }

    fn is_due(&self, process: &Process, now: Instant) -> bool {
        let delay = match self.why {
            Why::Failure if process.raising(now).is_some() => PATIENCE_WITH_A_TRACEBACK,
            Why::Cancel if self.scheduled => ECHO_WINDOW,
            Why::Plain if process.role == Role::Helper => PATIENCE_WITH_A_HELPER,
            _ => Duration::ZERO,
        };
        now >= self.began + delay.min((self.kill_at - self.began) / 2)
    }

    fn sweep(&mut self, helpers: &[os::Process], now: Instant, signalled: bool) {
        for helper in helpers.iter().filter(|helper| self.told.insert(helper.pid) && !signalled) {
            signal::send(helper.pid, libc::SIGTERM);
            signal::send(helper.pid, libc::SIGCONT);
        }
        let since = *self.swept_at.get_or_insert(now);
        let deaf = helpers.iter().all(|helper| helper.ignores(libc::SIGTERM));
        if deaf && now >= since + PATIENCE_WITH_THE_DEAF {
            self.hurry(now);
        }
    }
}
