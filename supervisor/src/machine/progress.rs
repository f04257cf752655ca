//! What a job's progress says over all its attempts: how long a pause is too long, whether restarts
//! still help, and where the time has gone.

mod limit;
mod timeline;

use std::time::Duration;

pub use self::limit::Pauses;
pub use self::timeline::Timeline;
use super::Time;
use crate::model::Outcome;

/// After this many failures in a row that got no further than before, another would fail too.
const MAX_FUTILE_ATTEMPTS: u32 = 3;
pub const NO_MATCH: &str = "no line has matched --progress";
pub const NO_MATCH_HINT: &str = "compare the pattern with a line that the ranks print for a step";

#[derive(Default)]
pub struct History {
    pub pauses: Pauses,
    /// The highest step of the attempts that have ended.
    highest_step: Option<u64>,
    /// A counter that starts again with each epoch also does so in attempts too short to show it.
    has_gone_back: bool,
    /// Some line has matched the pattern, in any attempt.
    pub has_matched: bool,
    pub has_warned_of_no_match: bool,
    futile_attempts: u32,
    /// An attempt of this head has got further than all before it.
    has_got_further: bool,
    /// When the last attempt ended, and how long the job has been in a queue since.
    idle_since: Time,
    queued: Duration,
    queued_at: Option<Time>,
}

impl History {
    /// Goes on from the [`steps`](Self::steps) of an earlier head.
    pub fn resume(&mut self, highest_step: Option<u64>, has_gone_back: bool) {
        (self.highest_step, self.has_gone_back) = (highest_step, has_gone_back);
    }

    /// The highest step, and whether the step has ever gone back, with the `running` attempt's.
    pub fn steps(&self, running: Option<&Timeline>) -> (Option<u64>, bool) {
        let highest = self.highest_step.max(running.and_then(Timeline::highest_step));
        (highest, running.map_or(self.has_gone_back, Timeline::has_gone_back))
    }

    pub fn has_got_further(&self, running: Option<&Timeline>) -> bool {
        self.has_got_further || running.is_some_and(Timeline::has_got_further)
    }

    pub fn set_queued(&mut self, is_queued: bool, now: Time) {
        self.queued += self.queued_at.map_or(Duration::ZERO, |at| now - at);
        self.queued_at = is_queued.then_some(now);
    }

    /// How long the job has waited since its last attempt. In a queue it has no hosts to waste.
    pub fn waited(&self, now: Time) -> Duration {
        (self.queued_at.unwrap_or(now) - self.idle_since).saturating_sub(self.queued)
    }

    /// The timeline of an attempt that begins now.
    pub fn begin_attempt(&self, now: Time) -> Timeline {
        Timeline::new(self.waited(now), now, self.highest_step, self.has_gone_back)
    }

    pub fn end_attempt(&mut self, timeline: &Timeline, outcome: Outcome, now: Time) {
        (self.idle_since, self.queued, self.queued_at) = (now, Duration::ZERO, None);
        self.highest_step = self.highest_step.max(timeline.highest_step());
        self.has_gone_back = timeline.has_gone_back();
        if timeline.has_got_further() {
            (self.futile_attempts, self.has_got_further) = (0, true);
        } else if matches!(outcome, Outcome::Failed | Outcome::Hung) {
            self.futile_attempts += 1;
        }
        self.pauses.end_attempt(timeline.has_got_further(), outcome == Outcome::Hung);
    }

    /// Why restarts no longer help, in a job with a pattern for progress.
    pub fn futility(&self) -> Option<String> {
        let count = Some(self.futile_attempts).filter(|it| *it >= MAX_FUTILE_ATTEMPTS)?;
        Some(match self.highest_step {
            Some(step) => format!("{count} attempts in a row failed without passing step {step}"),
            None => format!("{count} attempts in a row failed before any line matched --progress"),
        })
    }
}
