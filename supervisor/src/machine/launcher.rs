//! What a launcher's output and exit mean for its hosts, and retrying logins that were dropped.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use launch_runner_core::{Error, Remark};

use super::host::{HostState, LauncherState};
use super::launcher_log::{LOST_NODE_HINT, LauncherLog};
use super::verdict::Cause;
use super::{Machine, Phase, Supply, Time};
use crate::model::{Event, HostId, Signal};
use crate::protocol::SignalSender;

/// How long hosts get to check in after a launcher has failed to reach one, and not said which.
const UNNAMED_FAILURE_TIMEOUT: Duration = Duration::from_secs(3);
/// The delay before a dropped login is tried again. It doubles each time, up to the longest.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(3);
/// The user is told once a host has had this many logins dropped.
const DROPPED_LOGINS_BEFORE_NOTICE: u32 = 6;

/// The state of the launcher that serves several hosts, and the retries of any launcher.
#[derive(Default)]
pub struct SharedLauncher {
    pub log: LauncherLog,
    /// When the hosts that have not checked in are given up, and why.
    unnamed_failure: Option<(Time, Error)>,
    /// When each host is launched again.
    retries: BTreeMap<HostId, Time>,
    /// The earliest of those times, or an earlier one.
    next_retry_at: Option<Time>,
}

impl SharedLauncher {
    pub fn deadlines(&self) -> [Option<Time>; 2] {
        [self.unnamed_failure.as_ref().map(|(at, _)| *at), self.next_retry_at]
    }

    pub fn cancel_retry(&mut self, host: HostId) {
        self.retries.remove(&host);
    }
}

impl Machine {
    pub(super) fn on_launcher_output(
        &mut self,
        host: Option<HostId>,
        line: String,
        remark: Remark,
    ) {
        let world = &mut self.world;
        let log = match host {
            Some(host) => &mut world.pool[host].launcher_log,
            None => &mut world.launcher.log,
        };
        if log.record(&line, &remark) {
            world.publish(Event::Launcher(line));
        }
        let unreachable = |hint| Error::cluster("the host cannot be reached").hint(hint);
        match remark {
            Remark::Queued => self.on_queued(host, None),
            Remark::QueuedFor { reason } => self.on_queued(host, Some(reason)),
            Remark::Granted => self.on_granted(host),
            // A launcher that serves one host exits next, and its host is dealt with then.
            _ if host.is_some() => {}
            Remark::Cancelled => self.on_cancellation_notice(),
            // A named host is given up at once, or the launcher's exit would blame every host.
            Remark::Unreachable { host, hint } => match host.and_then(|it| world.pool.find(&it)) {
                Some(host) if world.rules.launcher_is_scheduler => {
                    self.on_node_failed(host, hint);
                }
                Some(host) => self.on_login_failed(host, unreachable(hint)),
                None => self.on_unnamed_failure(unreachable(hint)),
            },
            Remark::NodeLost { number } => {
                if let Some(host) = world.pool.find_numbered(number) {
                    self.on_node_failed(host, LOST_NODE_HINT.to_owned());
                }
            }
            Remark::HostFailed { host, hint } => {
                if let Some(host) = world.pool.find(&host) {
                    world.launcher.unnamed_failure = None;
                    self.on_login_failed(host, unreachable(hint));
                }
            }
            Remark::LoginDropped if world.rules.launcher_is_mpi => self.retry_all_logins(),
            Remark::LoginDropped => {
                self.on_unnamed_failure(LauncherLog::too_many_dropped_logins(1))
            }
            _ => {}
        }
    }

    pub(super) fn on_launcher_exit(&mut self, hosts: Vec<HostId>, error: &Error, was_killed: bool) {
        let state = if was_killed { LauncherState::Killed } else { LauncherState::Exited };
        for host in hosts {
            self.world.pool[host].launcher = state;
            self.retry_or_give_up(host, Cause::LauncherExited, error.clone());
        }
    }

    /// The launcher says that the scheduler has cancelled the job. That is the only sign of it
    /// while the job is queued, or when the scheduler sends SIGKILL.
    fn on_cancellation_notice(&mut self) {
        // Slurm prints the same line when it ends a step because a rank has called `MPI_Abort`, or
        // because a node has failed.
        let may_be_abort =
            self.world.rules.supply == Supply::Mpi && matches!(self.phase, Phase::Running(_));
        if !may_be_abort && !self.world.launcher.log.has_unreachable_host() {
            self.cancel(Signal::Terminate, SignalSender::Scheduler);
        }
    }

    fn on_unnamed_failure(&mut self, error: Error) {
        let deadline = self.world.now + UNNAMED_FAILURE_TIMEOUT;
        self.world.launcher.unnamed_failure.get_or_insert((deadline, error));
    }

    /// A scheduler watches its nodes itself, so its word counts even for one that seems connected.
    fn on_node_failed(&mut self, host: HostId, hint: String) {
        let error = match self.world.pool[host].has_connected {
            true => Error::cluster("the scheduler has lost this node"),
            false => Error::cluster("the host cannot be reached"),
        };
        self.remove_host(host, Cause::Unreachable, error.hint(hint), HostState::Disconnected);
        self.note_failed_node(host);
    }

    fn on_login_failed(&mut self, host: HostId, error: Error) {
        if !self.world.pool[host].is_fully_connected() {
            self.retry_or_give_up(host, Cause::Unreachable, error);
        }
    }

    fn retry_or_give_up(&mut self, host: HostId, cause: Cause, error: Error) {
        let may_retry =
            self.world.launcher.log.is_worth_retrying() && !self.world.rules.launcher_is_mpi;
        if may_retry && self.is_logging_in(host) {
            self.retry_logins(&[host]);
        } else {
            self.remove_host(host, cause, error, HostState::Disconnected);
        }
    }

    pub(super) fn is_logging_in(&self, host: HostId) -> bool {
        let host = &self.world.pool[host];
        host.state == HostState::Starting && !host.is_fully_connected()
    }

    /// An MPI launcher cannot add a host to a run, so the whole run is repeated.
    fn retry_all_logins(&mut self) {
        let hosts = self.world.pool.in_state(&[HostState::Starting, HostState::Ready]);
        if matches!(self.phase, Phase::Gathering(_))
            && self.world.launcher.log.is_worth_retrying()
            && hosts.iter().any(|&host| self.is_logging_in(host))
        {
            self.retry_logins(&hosts);
        }
    }

    /// Launches `hosts` again after a delay, unless their time to start would be over by then.
    pub(super) fn retry_logins(&mut self, hosts: &[HostId]) {
        let world = &mut self.world;
        let Some(&first) = hosts.first().filter(|it| !world.launcher.retries.contains_key(it))
        else {
            return;
        };
        let count = world.pool[first].dropped_logins + 1;
        let delay = retry_delay(world.rules.seed, first, count);
        // The second delay leaves time for that try to fail, so that the cause can be reported.
        if world.now + 2 * delay >= world.pool[first].start_deadline {
            let error = LauncherLog::too_many_dropped_logins(count);
            let failed: Vec<_> = hosts.iter().filter(|&&it| self.is_logging_in(it)).collect();
            for &host in failed {
                self.remove_host(host, Cause::Unreachable, error.clone(), HostState::Disconnected);
            }
            return;
        }
        if count == DROPPED_LOGINS_BEFORE_NOTICE && !self.has_reported_dropped_logins {
            self.has_reported_dropped_logins = true;
            let notice = "an ssh server is dropping logins, so they are being tried again";
            world.publish(Event::Notice(notice.to_owned()));
        }
        let at = world.now + delay;
        for &host in hosts {
            world.release(host);
            world.pool.expect_agents(host, world.now);
            world.pool[host].dropped_logins = count;
            world.launcher.retries.insert(host, at);
        }
        world.launcher.next_retry_at =
            Some(world.launcher.next_retry_at.map_or(at, |it| it.min(at)));
    }

    pub(super) fn run_launcher_timers(&mut self) {
        let now = self.world.now;
        if let Some((_, error)) = self.world.launcher.unnamed_failure.take_if(|(at, _)| now >= *at)
        {
            for host in self.world.pool.in_state(&[HostState::Starting]) {
                self.on_login_failed(host, error.clone());
            }
        }
        let launcher = &mut self.world.launcher;
        if launcher.next_retry_at.take_if(|at| now >= *at).is_none() {
            return;
        }
        let retries = std::mem::take(&mut launcher.retries).into_iter();
        let (due, later): (BTreeMap<_, _>, _) = retries.partition(|(_, at)| *at <= now);
        launcher.retries = later;
        launcher.next_retry_at = launcher.retries.values().min().copied();
        if !due.is_empty() {
            self.world.launch_again(due.into_keys().collect(), self.world.rules.launcher_is_mpi);
        }
    }
}

/// An exponential backoff, times a random factor from 0.5 to 1.5. Without that factor, logins that
/// were dropped together would be tried together again.
fn retry_delay(seed: u64, host: HostId, count: u32) -> Duration {
    let mut hasher = DefaultHasher::new();
    (seed, host, count).hash(&mut hasher);
    let factor = 0.5 + (hasher.finish() % 1000) as f64 / 1000.0;
    let doubled = FIRST_RETRY_DELAY.saturating_mul(2u32.saturating_pow(count - 1));
    doubled.min(LONGEST_RETRY_DELAY).mul_f64(factor)
}
