//! What follows an attempt: whether another does, how soon, and what it means for each host.

use std::time::Duration;

use launch_runner_core::Error;

use super::gathering::Gathering;
use super::host::HostState;
use super::relaunch::STRONG_DOUBT;
use super::verdict::Verdict;
use super::{Machine, Phase, World};
use crate::model::{Attempt, HostId, Outcome, Reason};

/// How often an elastic job that is running tries the hosts that it has lost.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(5);
/// The wait after the second short attempt in a row. It doubles with each further one.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
/// An attempt that has lasted this long was healthy, so the wait starts again from zero.
const HEALTHY_ATTEMPT: Duration = Duration::from_secs(5 * 60);

/// The wait before the next restart, of a job or of one replica, if it fails soon again.
#[derive(Clone, Copy, Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// How long to wait after a failure that has come `lifetime` after the start.
    pub fn next(&mut self, lifetime: Duration, longest: Duration) -> Duration {
        if lifetime >= HEALTHY_ATTEMPT {
            self.0 = Duration::ZERO;
        }
        let next = self.0.saturating_mul(2).max(FIRST_BACKOFF);
        std::mem::replace(&mut self.0, next.min(longest))
    }
}

impl World {
    pub fn has_restarts_left(&self) -> bool {
        self.restarts < self.rules.max_restarts
    }

    /// Counts a restart against `--max-restarts`, and says whether one was left.
    pub fn claim_restart(&mut self) -> bool {
        let is_left = self.has_restarts_left();
        self.restarts += u32::from(is_left);
        is_left
    }
}

impl Machine {
    /// Tries the lost hosts again, while the attempt goes on.
    pub(super) fn reconnect_lost_hosts(&mut self) {
        let world = &mut self.world;
        if !world.rules.can_launch_some() || self.reconnect_at.is_some_and(|at| world.now < at) {
            return;
        }
        self.reconnect_at =
            Some(world.now + RECONNECT_INTERVAL.min(world.rules.lease.host_timeout));
        world.retry_hosts(|world, host| !world.pool[host].is_avoided(world.now));
    }

    /// Has the next attempt start as soon as it can. One that is ending anyway keeps its outcome.
    pub(super) fn on_restart_request(&mut self) {
        self.backoff = Backoff::default();
        match &mut self.phase {
            Phase::Running(run) => run.stop_to_restart(&mut self.world),
            Phase::Gathering(gathering) => gathering.end_backoff(self.world.now),
            Phase::Ended => {}
        }
    }

    /// Decides what comes after an attempt on `hosts`.
    pub(super) fn after_attempt(&mut self, verdict: Verdict, hosts: Vec<HostId>) {
        let Verdict { mut attempt, culprit_host, lost_hosts } = verdict;
        if attempt.outcome == Outcome::Cancelled {
            attempt.reason = attempt.reason.or(self.ending.as_ref().and_then(|it| it.reason));
        }
        if self.must_leave_after(&attempt, &lost_hosts) || !self.claim_restart(&attempt) {
            return self.conclude(Some(attempt));
        }
        // The restart that was asked for will not happen, so this attempt ends as the job does.
        if attempt.reason == Some(Reason::Restart)
            && let Some(Attempt { outcome, exit_code, reason, error, .. }) = self.ending.clone()
        {
            return self.conclude(Some(Attempt { outcome, exit_code, reason, error, ..attempt }));
        }
        self.attempts.push(attempt.clone());
        if self.ending.is_some() {
            return self.conclude(self.ending.clone());
        }
        let backoff = self.next_backoff(&attempt);
        let world = &mut self.world;
        if let Some(host) = culprit_host {
            world.pool[host].fault_count += 1;
        }
        // A host has had the whole attempt to come back, so it no longer matters how often it failed.
        for host in world.pool.ids() {
            world.pool[host].doubt = world.pool[host].doubt.min(STRONG_DOUBT);
        }
        for host in lost_hosts {
            if world.rules.is_elastic() {
                world.pool[host].count_loss(world.now);
            }
            // A scheduler would queue the job for a node that is down, so a spare is preferred.
            // Elsewhere a host that has closed its connection is tried, so that it is cleared.
            if world.pool[host].state == HostState::Unresponsive || world.pool[host].is_quiet {
                world.pool[host].add_doubt(STRONG_DOUBT);
            } else if world.rules.launcher_is_scheduler {
                world.pool[host].add_doubt(1);
            }
        }
        for &host in &hosts {
            if !matches!(world.pool[host].state, HostState::Ready | HostState::Starting) {
                world.release(host);
            }
        }
        match Gathering::again(world, &attempt, hosts, backoff) {
            Some(gathering) => {
                self.phase = Phase::Gathering(Box::new(gathering));
                self.store_handover();
            }
            None if is_deliberate(&attempt) => {
                self.conclude(Some(Attempt::from_error(Error::cluster("too few hosts are left"))));
            }
            None => self.conclude(None),
        }
    }

    /// Says whether another attempt may follow, and counts it against `--max-restarts` if it must.
    fn claim_restart(&mut self, attempt: &Attempt) -> bool {
        let rules = &self.world.rules;
        let can_shrink = rules.is_elastic() && self.world.pool.usable() >= rules.size.min_hosts;
        match attempt.outcome {
            _ if !attempt.survivors.is_empty() => false,
            _ if is_deliberate(attempt) => true,
            _ if rules.no_restart_on.contains(&attempt.exit_code) => false,
            Outcome::HostLost if can_shrink => true,
            Outcome::Failed | Outcome::Hung if self.futility().is_some() => false,
            Outcome::HostLost | Outcome::Failed | Outcome::Hung => self.world.claim_restart(),
            _ => false,
        }
    }

    fn futility(&self) -> Option<String> {
        self.world.history.futility().filter(|_| self.world.rules.has_progress)
    }

    /// How long the attempt after this one waits.
    fn next_backoff(&mut self, attempt: &Attempt) -> Duration {
        if is_deliberate(attempt) {
            return Duration::ZERO;
        }
        let lifetime = Duration::try_from_secs_f64(attempt.seconds).unwrap_or_default();
        self.backoff.next(lifetime, self.world.rules.restart_backoff)
    }

    /// Why a job that has failed with restarts left does not use them.
    pub(super) fn why_not_restarted(&self) -> Option<String> {
        let rules = &self.world.rules;
        let last = self.attempts.last().filter(|_| self.world.has_restarts_left())?;
        let code = last.exit_code;
        let reason = match last.outcome {
            Outcome::Succeeded | Outcome::Finished | Outcome::OutputClosed => return None,
            Outcome::Cancelled if !is_deliberate(last) => "the job was cancelled",
            Outcome::TimedOut => "--timeout limits all attempts together",
            _ if self.attempts.iter().any(|attempt| !attempt.survivors.is_empty()) => {
                "a process of the last attempt could not be killed"
            }
            Outcome::Error if self.attempts.len() == 1 && last.hosts.is_empty() => {
                "a job that cannot start is not tried again"
            }
            Outcome::Error if last.hosts.is_empty() => "too few hosts are left",
            Outcome::Error => "another attempt would meet the same error",
            _ if rules.no_restart_on.contains(&code) => {
                return Some(format!("--no-restart-on lists exit code {code}"));
            }
            Outcome::Failed | Outcome::Hung if self.futility().is_some() => return self.futility(),
            _ => "too few hosts are left",
        };
        Some(reason.to_owned())
    }
}

/// Whether `attempt` was stopped only so that another could start.
fn is_deliberate(attempt: &Attempt) -> bool {
    attempt.outcome == Outcome::Resized || attempt.reason == Some(Reason::Restart)
}
