//! Learning how long a job may pause. `docs/concepts/progress.md` gives the rule, and its reasons.

use std::time::Duration;

const MINUTE: Duration = Duration::from_secs(60);
const SHORTEST_LIMIT: Duration = MINUTE;
/// A pause that has been seen may take this many times as long on another occasion.
const MARGIN: u32 = 3;
/// The most that is allowed for a kind of pause that has not been seen yet, such as the first
/// checkpoint. It is below the 10 minutes after which NCCL ends the ranks itself.
const UNSEEN_PAUSE: Duration = MINUTE.saturating_mul(5);
/// The limit for a start, until one has been seen.
const FIRST_START: Duration = MINUTE.saturating_mul(30);
const MAX_DOUBLINGS: u32 = 3;

#[derive(Default)]
pub struct Pauses {
    longest_start: Option<Duration>,
    pub longest_gap: Duration,
    /// All the gaps together.
    running: Duration,
    /// The attempts in a row that were stopped as hung and had got no further than before.
    doublings: u32,
}

impl Pauses {
    pub fn note_start(&mut self, length: Duration) {
        self.longest_start = self.longest_start.max(Some(length));
    }

    pub fn note_gap(&mut self, length: Duration) {
        self.longest_gap = self.longest_gap.max(length);
        self.running += length;
    }

    /// A job that keeps hanging at one place may only be slow there, and a pause that is always cut
    /// short can never be learned.
    pub fn end_attempt(&mut self, has_got_further: bool, has_hung: bool) {
        if has_got_further {
            self.doublings = 0;
        } else if has_hung {
            self.doublings = MAX_DOUBLINGS.min(self.doublings + 1);
        }
    }

    /// The limit for the next pause, in whole seconds.
    pub fn limit(&self, is_starting: bool) -> Duration {
        let start = self.longest_start.unwrap_or_default();
        let steady = SHORTEST_LIMIT
            .max(MARGIN * self.longest_gap)
            .max(start)
            .max(self.running.min(UNSEEN_PAUSE));
        let limit = match self.longest_start {
            _ if !is_starting => steady,
            Some(_) => steady.max(MARGIN * start).max(UNSEEN_PAUSE),
            None => FIRST_START,
        };
        Duration::from_secs(limit.as_secs() << self.doublings)
    }
}
