//! Running the backend, and running it again when that has not brought enough hosts.

use std::time::Duration;

use super::{Gathered, Gathering};
use crate::machine::host::HostState;
use crate::machine::{Supply, World, verdict};
use crate::model::HostId;

/// How long a start that cannot succeed waits for the errors of the other hosts.
const OTHER_ERRORS_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a restart tries the hosts that it needs. A backend that starts all its hosts at once is
/// run at growing intervals, up to the longest, since a scheduler may count each run as a job.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Every so many runs of such a backend, it is given only the hosts that the job needs.
const RUNS_FOR_EACH_SMALL_RUN: u32 = 3;

impl Gathering {
    /// Starts the agents that a restart lacks. `hosts` are for a backend that starts all or none.
    pub(super) fn relaunch(&mut self, hosts: Vec<HostId>, world: &mut World) {
        let (size, supply) = (world.rules.size, world.rules.supply);
        let is_short = world.pool.ready < size.min_hosts;
        if world.rules.can_launch_some() {
            // A host that has only closed its connection is likely to be back at once.
            let expects_hosts =
                is_short || !world.pool.in_state(&[HostState::Disconnected]).is_empty();
            if self.retry_hosts(world) && expects_hosts && world.pool.ready < size.max_hosts {
                self.last_call = world.rules.last_call;
            }
        } else if supply == Supply::Mpi
            || supply == Supply::Together && (is_short || must_run_to_clear(&hosts, world))
        {
            self.last_call = world.rules.last_call;
            self.launch(world, hosts);
        }
    }

    pub(super) fn launch(&mut self, world: &mut World, hosts: Vec<HostId>) {
        if world.rules.supply == Supply::Mpi {
            self.min_hosts = hosts.len();
        }
        self.launched.clone_from(&hosts);
        world.launch(hosts, true);
    }

    /// The hosts for another run of an MPI launcher, if this run has a host only to clear it. Every
    /// host of a run is part of MPI's world, so the attempt cannot simply leave that one out.
    pub(super) fn hosts_without_cleared(&self, world: &World) -> Option<Vec<HostId>> {
        if world.rules.supply != Supply::Mpi {
            return None;
        }
        let hosts = world.hosts_for_launch(false)?;
        let is_unwanted = |id: &HostId| {
            let host = &world.pool[*id];
            (host.is_avoided(world.now) || host.is_suspect()) && hosts.binary_search(id).is_err()
        };
        self.launched.iter().any(is_unwanted).then_some(hosts)
    }

    /// Tries the lost hosts that the job needs, or that are to be cleared. Says whether there were any.
    pub(super) fn retry_hosts(&mut self, world: &mut World) -> bool {
        self.retry_at = Some(world.now + RETRY_INTERVAL);
        self.set_failures_aside();
        let (is_short, to_clear) =
            (world.pool.ready < self.min_hosts, world.fence.hosts_to_clear());
        !world.retry_hosts(|_, host| is_short || to_clear.contains(&host)).is_empty()
    }

    pub(super) fn set_failures_aside(&mut self) {
        self.earlier_failures.extend(self.failures.drain(..).map(|it| (it.host, it)));
    }

    /// Whether the hosts that have been launched cannot become enough.
    pub(super) fn has_launch_failed(&self, world: &World) -> bool {
        let (pool, rules) = (&world.pool, &world.rules);
        if rules.supply == Supply::Joining || pool.ready >= self.min_hosts {
            false
        } else if self.is_first() {
            pool.ready + pool.starting < self.min_hosts
        } else if rules.can_launch_some() {
            pool.hosts().len() - pool.excluded < self.min_hosts
        } else {
            // A scheduler reports a node that is down itself, and may be slow for good reasons.
            let may_be_stuck = !rules.launcher_is_scheduler && world.now >= self.progress_at;
            pool.ready + pool.starting < self.min_hosts
                || self.give_up_at.is_some()
                || may_be_stuck && !world.stuck_logins().is_empty()
        }
    }

    /// Runs the backend again without the hosts at fault, if there is a way to.
    pub(super) fn after_failed_launch(&mut self, is_late: bool, world: &mut World) -> Gathered {
        // In a restart the wait also lets a scheduler say that it has cancelled the job.
        let wait =
            OTHER_ERRORS_TIMEOUT.max(LONGEST_RETRY_INTERVAL.min(RETRY_INTERVAL * self.failed_runs));
        // The launcher may have died in a queue.
        self.deadline.get_or_insert(world.now + self.time_left);
        let give_up_at = *self.give_up_at.get_or_insert(world.now + wait);
        if world.now < give_up_at && !(self.is_first() && world.pool.starting == 0) {
            if !self.is_first() {
                self.show_progress(world);
            }
            return Gathered::NotYet;
        }
        if is_late && !self.is_first() {
            return Gathered::Failed(self.start_timeout_error(world));
        }
        let error = verdict::combine(&self.failures, &world.pool);
        if world.rules.supply == Supply::ByHost {
            return Gathered::Failed(error);
        }
        world.blame_launch(&self.launched, &self.failures, self.is_first());
        self.failed_runs += u32::from(!self.is_first());
        let takes_fewest =
            self.failed_runs % RUNS_FOR_EACH_SMALL_RUN == RUNS_FOR_EACH_SMALL_RUN - 1;
        let Some(hosts) = world.hosts_for_launch(takes_fewest) else {
            return Gathered::Failed(error);
        };
        if self.is_first() {
            self.failures.retain(|failure| world.pool[failure.host].state == HostState::Excluded);
            self.extend_deadline(world);
        } else {
            self.earlier_failures.clear();
            self.set_failures_aside();
            self.last_call = world.rules.last_call;
        }
        self.give_up_at = None;
        self.launch(world, hosts);
        Gathered::NotYet
    }
}

/// Whether an MPI launcher must run again although spares are ready. Nothing else ends the
/// processes of a killed agent, and their host can get a new agent in no other way.
fn must_run_to_clear(hosts: &[HostId], world: &World) -> bool {
    let can_be_reached =
        |host: &HostId| world.pool[*host].state == HostState::Disconnected && hosts.contains(host);
    world.rules.launcher_is_mpi && world.fence.hosts_to_clear().iter().any(can_be_reached)
}
