//! What a running job answers when it is asked for its status.

use serde::{Deserialize, Serialize};

use super::{Attempt, Phase, Snapshot, TimeAccount};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LiveStatus {
    /// The attempts that have ended.
    pub attempts: Vec<Attempt>,
    /// The attempt that is running. Its outcome, its exit code and its end mean nothing yet.
    pub current: Option<Attempt>,
    /// Over all attempts so far.
    pub time: Option<TimeAccount>,
    pub goodput: Option<f64>,
    /// Those of the current attempt, in order.
    pub ranks: Vec<RankStatus>,
}

impl LiveStatus {
    /// Adds what the events say. They are all that a member of a joined job knows of the attempts.
    pub(crate) fn complete(&mut self, snapshot: Snapshot) {
        for rank in &mut self.ranks {
            rank.slow = snapshot.slow.binary_search(&rank.rank).is_ok();
        }
        if !self.attempts.is_empty() || self.current.is_some() || self.time.is_some() {
            return;
        }
        self.attempts = snapshot.attempts;
        self.time = TimeAccount::of(&self.attempts);
        self.goodput = self.time.and_then(|time| time.goodput());
        if matches!(snapshot.phase, Phase::Running | Phase::Stopping) {
            let number = self.attempts.last().map_or(0, |last| last.number.saturating_add(1));
            self.current = Some(Attempt { number, ranks: snapshot.ranks, ..Attempt::default() });
        }
    }
}

/// One rank of a running job. What is not known is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RankStatus {
    /// Its number, which in a job of roles counts over all of them.
    pub rank: u32,
    /// Its role, or else its name if it has one.
    pub role: Option<String>,
    /// Its host.
    pub host: String,
    /// Its exit code, once it has exited.
    pub exit_code: Option<u8>,
    /// The last step that it has printed.
    pub step: Option<u64>,
    /// Its recent rate. Where the pattern for progress has no group, each line is a step.
    pub steps_per_second: Option<f64>,
    /// The CPU time of the rank and its descendants. One whole core is 100.
    pub cpu_percent: Option<f64>,
    /// The resident memory of the rank and its descendants.
    pub rss_bytes: Option<u64>,
    /// How fast that has grown lately, over ten minutes at most.
    pub rss_bytes_per_minute: Option<i64>,
    /// The mean use of the GPUs that it has opened.
    pub gpu_percent: Option<f64>,
    /// The memory that it holds on them.
    pub gpu_memory_bytes: Option<u64>,
    /// The time since it last wrote, even if its output is not shown.
    pub seconds_since_output: Option<f64>,
    /// It keeps its peers waiting at collectives.
    pub slow: bool,
    /// A signal or a debugger has stopped it, or one of its descendants.
    pub stopped: bool,
    /// The number of its replica, if its role has several.
    pub replica: Option<u32>,
    /// Its rank within its replica, in a job of roles.
    pub replica_rank: Option<u32>,
    /// Its replica waits for other roles, or to start again.
    pub waiting: bool,
    /// The roles that its replica still waits for.
    pub waiting_for: Vec<String>,
    /// How often its replica has restarted alone in this attempt.
    pub replica_restarts: u32,
}
