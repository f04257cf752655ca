//! The terms on which a host may run ranks. `docs/concepts/fencing.md` says why they keep attempts apart.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Heartbeats are frequent because TCP resends a lost packet at doubling intervals. The first
/// resend after a 45 s outage comes more than 50 s after the loss, so little of a minute is left.
const LONGEST_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(10);
/// A host that has been silent for this long is reported to the user.
const LONGEST_QUIET: Duration = Duration::from_secs(6);
/// A host's clock may be slower than the head's by one part in this many.
const DRIFT: u32 = 100;
/// How long a guardian that finds its deadline passed still leaves the worker to act.
pub const GUARDIAN_DELAY: Duration = Duration::from_millis(250);
/// How long after the end of a lease its processes may take to get SIGKILL.
const KILL_MARGIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseTerms {
    pub host_timeout: Duration,
    pub heartbeat_interval: Duration,
    /// Another attempt may follow, so no process may outlive the lease, even to save its work.
    pub is_strict: bool,
}

impl LeaseTerms {
    pub fn new(host_timeout: Duration, hang_timeout: Option<Duration>, is_strict: bool) -> Self {
        let shortest = host_timeout.min(hang_timeout.unwrap_or(Duration::MAX));
        let heartbeat_interval =
            (shortest / 6).clamp(SHORTEST_HEARTBEAT_INTERVAL, LONGEST_HEARTBEAT_INTERVAL);
        Self { host_timeout, heartbeat_interval, is_strict }
    }

    /// How long a lease lasts from a heartbeat. The time-out begins when the next one is overdue.
    pub fn length(&self) -> Duration {
        self.host_timeout + 2 * self.heartbeat_interval
    }

    /// How long after its last message a host has surely killed its processes, by the head's clock.
    pub fn surely_over_after(&self) -> Duration {
        self.length() + self.length() / DRIFT + KILL_MARGIN
    }

    /// After how long a silence the user is told of it.
    pub fn quiet_after(&self) -> Duration {
        (self.host_timeout / 2).min(LONGEST_QUIET)
    }

    /// The same terms, with times that are safe to compute with whoever has sent them.
    pub fn bounded(self, longest: Duration) -> Self {
        let Self { host_timeout, heartbeat_interval, is_strict } = self;
        Self::new(host_timeout.min(longest), Some(heartbeat_interval.saturating_mul(6)), is_strict)
    }
}

/// Which agent this is. A later one can find its processes by this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentIdentity {
    /// A random number that all of the agent's descendants inherit.
    pub mark: u64,
    pub worker_pid: i32,
    /// Equal for agents that see the same processes. `None` where processes cannot be marked.
    pub process_table: Option<u64>,
    /// The number by which a scheduler's messages refer to its node.
    pub node_number: Option<u32>,
}
