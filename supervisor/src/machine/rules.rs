//! The settings that the machine decides by.

use std::time::Duration;

use crate::protocol::{JobSize, LeaseTerms};

#[derive(Clone, Debug)]
pub struct Rules {
    pub job_id: String,
    /// The name that the instances of a joined job must share.
    pub join_name: String,
    /// The platform of a joined job replaces an instance that it stops.
    pub replaces_instances: bool,
    /// The backend's name, for messages.
    pub launcher_name: String,
    /// The backend is an MPI launcher, which cannot start any host unless it can start them all.
    pub launcher_is_mpi: bool,
    /// The backend is a scheduler, which gives a job its hosts all at once.
    pub launcher_is_scheduler: bool,
    pub supply: Supply,
    pub size: JobSize,
    pub grace: Duration,
    /// After a scheduler's signal, `grace` does not apply.
    pub leave_kill_to_scheduler: bool,
    pub start_timeout: Duration,
    pub lease: LeaseTerms,
    pub hang_timeout: Option<Duration>,
    pub learns_hang_timeout: bool,
    /// The agents match the ranks' output against a pattern for progress.
    pub has_progress: bool,
    /// Python ranks have the start-up hook, through which they can be inspected.
    pub is_watched: bool,
    pub warms_spares: bool,
    pub timeout: Option<Duration>,
    /// How long a job that has enough hosts waits for more.
    pub last_call: Duration,
    pub max_restarts: u32,
    /// The longest wait between attempts that keep failing.
    pub restart_backoff: Duration,
    pub no_restart_on: Vec<u8>,
    /// The job only collects its hosts' facts, and ends where its ranks would start.
    pub is_survey: bool,
    /// A random number, which makes the delays of retries differ from job to job.
    pub seed: u64,
}

/// How agents are started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supply {
    /// Each host has a launcher of its own, and can be started by itself.
    ByHost,
    /// One launcher starts them all.
    Together,
    /// The same, with an agent for each MPI rank. They serve one attempt, on exactly those hosts.
    Mpi,
    /// Something else starts them, and they ask to join.
    Joining,
}

impl Rules {
    pub(super) fn is_elastic(&self) -> bool {
        self.size.is_elastic()
    }

    /// Whether agents can be started on some hosts, while those on the others stay.
    pub(super) fn can_launch_some(&self) -> bool {
        matches!(self.supply, Supply::ByHost | Supply::Together) && !self.is_all_or_none()
    }

    /// Whether one run of the backend has all the hosts, and may end on all when it loses one.
    pub(super) fn is_all_or_none(&self) -> bool {
        self.supply == Supply::Mpi
            || self.supply == Supply::Together
                && (self.launcher_is_mpi || self.launcher_is_scheduler)
    }
}
