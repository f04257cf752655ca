//! Waiting until the next attempt can start: for enough hosts, for the fence and for a backoff.

mod launches;
mod progress;

use std::collections::BTreeMap;
use std::time::Duration;

use launch_runner_core::Error;

use self::progress::PROGRESS_INTERVAL;
use super::host::HostState;
use super::verdict::{Cause, HostFailure};
use super::{Supply, Time, World, choice};
use crate::model::{Attempt, Event, HostId, text};

/// A wait that is known to take longer than this is explained.
pub const NOTICEABLE_WAIT: Duration = Duration::from_secs(2);
const FIRST_PROGRESS: Duration = Duration::from_secs(1);

pub struct Gathering {
    /// The hosts that have dropped out.
    pub failures: Vec<HostFailure>,
    min_hosts: usize,
    /// The hosts of the last attempt. They keep their ranks if the job keeps its size.
    previous: Vec<HostId>,
    /// The ranks of one of them keep failing.
    has_suspect: bool,
    /// The hosts of the last run of a backend that starts all or none, and how many runs have failed.
    launched: Vec<HostId>,
    failed_runs: u32,
    /// The last error of each host whose new tries have failed.
    earlier_failures: BTreeMap<HostId, HostFailure>,
    retry_at: Option<Time>,
    backoff_ends: Time,
    /// When to say what the fence is waiting for.
    fence_notice_at: Option<Time>,
    /// How long to wait for more hosts, or for earlier ones in the list, once there are enough.
    last_call: Duration,
    last_call_ends: Option<Time>,
    /// The start deadline. `None` while the job is queued.
    deadline: Option<Time>,
    /// What was left of the start time-out when the job was last queued.
    time_left: Duration,
    /// The job is queued because too many of its hosts are, each in a queue of its own.
    waits_for_queued_hosts: bool,
    /// Set once too few hosts are left. The launch is then given up, and perhaps made again.
    give_up_at: Option<Time>,
    progress_at: Time,
    has_shown_progress: bool,
}

pub enum Gathered {
    NotYet,
    Failed(Error),
    Hosts(Vec<HostId>),
}

impl Gathering {
    pub fn first(world: &mut World) -> Self {
        let mut gathering = Self::new(world, world.rules.last_call);
        if world.rules.supply != Supply::Joining {
            let mut hosts: Vec<_> = world.pool.ids().collect();
            if world.rules.supply == Supply::Mpi {
                hosts.truncate(world.rules.size.max_hosts);
            }
            gathering.launch(world, hosts);
        }
        gathering
    }

    /// The gathering after `attempt`, unless too few hosts are left.
    pub fn again(
        world: &mut World,
        attempt: &Attempt,
        previous: Vec<HostId>,
        backoff: Duration,
    ) -> Option<Self> {
        let mut this = Self { previous, ..Self::new(world, Duration::ZERO) };
        this.has_suspect = this.previous.iter().any(|&host| world.pool[host].is_suspect());
        this.backoff_ends = world.now + backoff;
        world.fence.clearing_began = world.now;
        this.fence_notice_at = Some(world.now + NOTICEABLE_WAIT);
        let supply = world.rules.supply;
        let hosts = match supply {
            Supply::Joining => Vec::new(),
            _ => world.hosts_for_launch(false)?,
        };
        world.publish(Event::Restarting(Box::new(attempt.clone())));
        if backoff >= NOTICEABLE_WAIT {
            let backoff = text::seconds(backoff);
            let notice = format!("attempts keep failing, so the next one waits {backoff}");
            world.publish(Event::Notice(notice));
        }
        this.relaunch(hosts, world);
        Some(this)
    }

    fn new(world: &World, last_call: Duration) -> Self {
        Self {
            failures: Vec::new(),
            min_hosts: world.rules.size.min_hosts,
            previous: Vec::new(),
            has_suspect: false,
            launched: Vec::new(),
            failed_runs: 0,
            earlier_failures: BTreeMap::new(),
            retry_at: None,
            backoff_ends: world.now,
            fence_notice_at: None,
            last_call,
            last_call_ends: None,
            deadline: Some(world.now + world.rules.start_timeout),
            time_left: world.rules.start_timeout,
            waits_for_queued_hosts: false,
            give_up_at: None,
            progress_at: world.now + FIRST_PROGRESS,
            has_shown_progress: false,
        }
    }

    fn is_first(&self) -> bool {
        self.previous.is_empty()
    }

    pub fn set_queued(&mut self, is_queued: bool, world: &mut World) {
        world.history.set_queued(is_queued, world.now);
        if !is_queued {
            // A restart may queue many times, and must still come to an end.
            let left = if self.is_first() { world.rules.start_timeout } else { self.time_left };
            if self.is_first() || self.deadline.is_none() {
                self.deadline = Some(world.now + left);
            }
        } else if let Some(deadline) = self.deadline.take() {
            self.time_left = deadline.saturating_sub(world.now);
            world.publish(Event::Queued);
        }
    }

    /// The job is queued for as long as it cannot start without a host that is.
    pub fn follow_queued_hosts(&mut self, world: &mut World) {
        let pool = &world.pool;
        let must_wait =
            pool.queued > 0 && pool.ready + pool.starting - pool.queued < self.min_hosts;
        if std::mem::replace(&mut self.waits_for_queued_hosts, must_wait) != must_wait {
            self.set_queued(must_wait, world);
        }
    }

    pub fn end_backoff(&mut self, now: Time) {
        self.backoff_ends = self.backoff_ends.min(now);
    }

    pub fn extend_deadline(&mut self, world: &World) {
        self.deadline = self.deadline.map(|_| world.now + world.rules.start_timeout);
    }

    pub fn deadline(&self, world: &World) -> Option<Time> {
        let progress = self.deadline.map(|_| self.progress_at);
        let waits = [Some(world.fenced_until()), Some(self.backoff_ends), self.fence_notice_at];
        let tries = [self.last_call_ends, self.deadline, self.give_up_at, self.retry_at, progress];
        world.earliest(waits.into_iter().chain(tries))
    }

    pub fn advance(&mut self, world: &mut World) -> Gathered {
        if self.retry_at.is_some_and(|at| world.now >= at) {
            self.retry_hosts(world);
        }
        self.follow_queued_hosts(world);
        if let Some(error) = world.unfenced_error() {
            return Gathered::Failed(error);
        }
        let is_late = self.deadline.is_some_and(|deadline| world.now >= deadline);
        if self.has_launch_failed(world) {
            return self.after_failed_launch(is_late, world);
        }
        let (now, pool, rules) = (world.now, &world.pool, &world.rules);
        let has_enough = match rules.size.ranks {
            Some(ranks) => pool.ready_slots >= ranks.into(),
            None => pool.ready >= self.min_hosts,
        };
        if has_enough {
            let last_call_ends = *self.last_call_ends.get_or_insert(now + self.last_call);
            let has_waited = now >= last_call_ends || is_complete(world);
            let has_hosts = is_late || has_waited && !self.is_waiting_for_spare(world);
            if has_hosts && now >= self.backoff_ends && now >= world.fenced_until() {
                return match self.hosts_without_cleared(world) {
                    Some(hosts) => {
                        self.launch(world, hosts);
                        Gathered::NotYet
                    }
                    None => self.choose(world),
                };
            }
            self.explain_fence(world);
            if has_hosts {
                // The start time-out limits only the wait for hosts.
                self.extend_deadline(world);
                self.end_progress(world.pool.ready, world);
                self.progress_at = now + PROGRESS_INTERVAL;
                return Gathered::NotYet;
            }
        } else if is_late {
            return Gathered::Failed(self.start_timeout_error(world));
        } else {
            self.last_call_ends = None;
        }
        self.show_progress(world);
        Gathered::NotYet
    }

    /// Whether a host whose ranks keep failing could give its place to a spare that is starting.
    fn is_waiting_for_spare(&self, world: &World) -> bool {
        let (pool, max_hosts) = (&world.pool, world.rules.size.max_hosts);
        if !self.has_suspect || pool.starting == 0 || self.previous.len() < max_hosts {
            return false;
        }
        let good =
            pool.in_state(&[HostState::Ready]).into_iter().filter(|&it| !pool[it].is_suspect());
        let is_coming = |host: &HostId| {
            !pool[*host].is_retry
                && !pool[*host].is_queued
                && !pool[*host].is_suspect()
                && world.now < pool[*host].start_deadline
        };
        good.count() < max_hosts && pool.in_state(&[HostState::Starting]).iter().any(is_coming)
    }

    fn choose(&mut self, world: &mut World) -> Gathered {
        let (pool, rules) = (&world.pool, &world.rules);
        let hosts = match rules.supply {
            // MPI's own ranks follow the order of the launch.
            Supply::Mpi => pool.in_state(&[HostState::Ready]),
            _ => choice::choose(&self.previous, world),
        };
        if let Some(ranks) = rules.size.ranks.filter(|&it| u64::from(it) != pool.ready_slots) {
            let (names, have) = (pool.names(hosts), pool.ready_slots);
            let error =
                Error::usage(format!("the job is to have {ranks} ranks, but {names} have {have}"));
            return Gathered::Failed(error.hint("make the hosts' counts add up to the job's size"));
        }
        self.end_progress(hosts.len(), world);
        let earlier = std::mem::take(&mut self.earlier_failures).into_values();
        for failure in std::mem::take(&mut self.failures).into_iter().chain(earlier) {
            let host = &world.pool[failure.host];
            if host.state != HostState::Ready && !host.is_retry && failure.cause != Cause::Head {
                world.publish(Event::HostLost(failure.located(&world.pool)));
            }
        }
        Gathered::Hosts(hosts)
    }
}

/// Whether waiting could not change the hosts of the attempt.
fn is_complete(world: &World) -> bool {
    let (pool, size) = (&world.pool, world.rules.size);
    if world.rules.supply == Supply::Joining {
        return pool.ready >= size.max_hosts || size.ranks.is_some();
    }
    // Where each host is created by itself, the order of their numbers means nothing to the user.
    let is_any_as_good = world.rules.supply == Supply::ByHost
        && pool.hosts().first().is_some_and(|host| host.is_chosen_by_backend);
    if is_any_as_good && pool.ready >= size.max_hosts {
        return true;
    }
    let states = pool.hosts().iter().map(|host| host.state);
    let candidates = states.filter(|state| matches!(state, HostState::Starting | HostState::Ready));
    pool.starting == 0
        || pool.ready >= size.max_hosts
            && candidates.take(size.max_hosts).all(|state| state == HostState::Ready)
}
