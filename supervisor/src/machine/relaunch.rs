//! Getting lost hosts back, by running the backend again.

use std::collections::HashSet;
use std::time::Duration;

use super::World;
use super::host::HostState::{self, Disconnected, Excluded, Ready, Starting, Unresponsive, Unused};
use super::verdict::{Cause, HostFailure};
use crate::model::HostId;

pub const LOST: [HostState; 2] = [Disconnected, Unresponsive];
/// A new try at a host is abandoned after this long, plus a multiple of what the job's first
/// login took. The limit grows with each such try, in case logins have become slow.
/// A host that comes back would otherwise wait for a resend of TCP's, which can take a minute.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const LOGIN_TIME_FACTOR: u32 = 3;
/// A host with this much doubt is launched only if the job cannot run without it.
pub const STRONG_DOUBT: u32 = 2;

impl World {
    /// The hosts that should have an agent by now.
    pub fn stuck_logins(&self) -> Vec<HostId> {
        let usual =
            LOGIN_TIMEOUT + LOGIN_TIME_FACTOR * self.pool.first_login_time.unwrap_or_default();
        let mut hosts = self.pool.in_state(&[Starting]);
        hosts.retain(|&host| {
            let host = &self.pool[host];
            let limit = usual + usual / 2 * host.stuck_logins;
            !host.is_fully_connected() && !host.is_queued && self.now - host.launched_at >= limit
        });
        hosts
    }

    /// Starts a new agent on each lost host that `is_wanted`, for a backend that can start some
    /// hosts alone. Tries that have taken too long are begun again. Gives the hosts.
    pub fn retry_hosts(&mut self, is_wanted: impl Fn(&Self, HostId) -> bool) -> Vec<HostId> {
        let mut stuck = self.stuck_logins();
        stuck.retain(|&host| self.pool[host].is_retry);
        for host in stuck.into_iter().chain(self.pool.overdue(self.now)) {
            // One that has an agent is alive, and may only be busy with `--sync` or `--setup`.
            if self.pool[host].state == Starting && !self.pool[host].is_fully_connected() {
                self.pool[host].stuck_logins += 1;
                self.pool.set_state(host, Unresponsive);
                self.release(host);
            }
        }
        let mut lost = self.pool.in_state(&LOST);
        lost.retain(|&host| is_wanted(self, host));
        for &host in &lost {
            self.pool[host].is_retry = true;
        }
        if !lost.is_empty() {
            self.launch(lost.clone(), false);
        }
        lost
    }

    /// The hosts for a new run of a backend that starts all or none, if there are enough.
    ///
    /// One host that is down fails the whole run, and the backend may not say which. So hosts are
    /// left out by how much they are in doubt. `takes_fewest` leaves out all that the job can spare,
    /// which in time finds such a host by elimination.
    pub fn hosts_for_launch(&self, takes_fewest: bool) -> Option<Vec<HostId>> {
        let (pool, size) = (&self.pool, self.rules.size);
        let mut hosts = pool.in_state(&[Unused, Starting, Ready, Disconnected, Unresponsive]);
        // A host that the job would rather do without still needs an agent to clear it.
        let to_clear = self.fence.hosts_to_clear();
        let doubt = |host: &HostId| {
            let is_unwanted = pool[*host].is_avoided(self.now) && !to_clear.contains(host);
            pool[*host].doubt.max(if is_unwanted { STRONG_DOUBT } else { 0 })
        };
        let yields_to_spare = |host: &HostId| pool[*host].is_suspect() && !to_clear.contains(host);
        hosts.sort_by_key(|host| (doubt(host), yields_to_spare(host)));
        let needed = doubt(hosts.get(size.min_hosts - 1)?);
        let free_of_doubt = hosts.partition_point(|host| doubt(host) == 0);
        let plausible =
            hosts.partition_point(|host| doubt(host) < STRONG_DOUBT || doubt(host) <= needed);
        let count = match self.rules.supply {
            _ if takes_fewest => size.min_hosts,
            super::Supply::Mpi => plausible.min(size.max_hosts),
            _ => plausible.min(size.max_hosts).max(free_of_doubt),
        };
        hosts.truncate(count);
        hosts.sort_unstable();
        Some(hosts)
    }

    /// Learns from a run of such a backend that has failed on the hosts `launched`. Before the first
    /// attempt a host that fails is not tried again, since the cause is then likely to last.
    pub fn blame_launch(&mut self, launched: &[HostId], failures: &[HostFailure], is_first: bool) {
        // The backend may end the agents on all hosts, so only those that failed as the first one
        // did are at fault.
        let cause = failures.first().map(|first| first.cause);
        let at_fault = failures.iter().filter(|failure| Some(failure.cause) == cause);
        let at_fault: HashSet<_> = at_fault.map(|failure| failure.host).collect();
        let stuck: HashSet<_> = self.stuck_logins().into_iter().collect();
        let just_lost = self.fence.hosts_to_clear();
        let is_singled_out = |host| {
            let is_among = |some: &HashSet<_>| some.contains(host) && some.len() < launched.len();
            just_lost.contains(host) || is_among(&at_fault) || is_among(&stuck)
        };
        for &host in &stuck {
            self.pool[host].stuck_logins += 1;
        }
        for host in launched {
            if is_first && at_fault.contains(host) {
                self.pool.set_state(*host, Excluded);
            } else if !is_first
                && (!self.pool[*host].has_connected
                    || cause == Some(Cause::NotPrepared) && at_fault.contains(host))
            {
                self.pool[*host].add_doubt(if is_singled_out(host) { STRONG_DOUBT } else { 1 });
            }
        }
    }
}
