//! The moments of one attempt that divide its time, and the account that follows from them.

use std::time::Duration;

use crate::machine::Time;
use crate::model::{Outcome, TimeAccount};

pub struct Timeline {
    waited: Duration,
    began: Time,
    /// The highest step of the attempts before.
    earlier_step: Option<u64>,
    /// The highest step of this one, and when it was reached.
    highest: Option<(u64, Time)>,
    /// The first progress and the last.
    span: Option<(Time, Time)>,
    /// When it reached `earlier_step`, once it has passed that.
    caught_up_at: Option<Time>,
    has_gone_back: bool,
    stopped_at: Option<Time>,
}

impl Timeline {
    /// `has_gone_back` says whether the step has done so in an earlier attempt.
    pub fn new(
        waited: Duration,
        began: Time,
        earlier_step: Option<u64>,
        has_gone_back: bool,
    ) -> Self {
        Self {
            waited,
            began,
            earlier_step,
            highest: None,
            span: None,
            caught_up_at: None,
            has_gone_back,
            stopped_at: None,
        }
    }

    pub fn note_progress(&mut self, at: Time, step: Option<u64>, has_gone_back: bool) {
        let (first, last) = self.span.unwrap_or((at.max(self.began), self.began));
        let at = at.max(last);
        self.span = Some((first, at));
        self.has_gone_back |= has_gone_back;
        let Some(step) = step.filter(|_| step > self.highest_step()) else { return };
        if Some(step) > self.earlier_step && self.caught_up_at.is_none() {
            // Not every step is printed or reported, so those between are taken to be equally long.
            self.caught_up_at = Some(match self.highest.zip(self.earlier_step) {
                Some(((from, then), earlier)) => {
                    then + (at - then).mul_f64((earlier - from) as f64 / (step - from) as f64)
                }
                None => first,
            });
        }
        self.highest = Some((step, at));
    }

    pub fn note_stop(&mut self, now: Time) {
        self.stopped_at.get_or_insert(now);
    }

    pub fn highest_step(&self) -> Option<u64> {
        self.highest.map(|(step, _)| step)
    }

    pub fn has_gone_back(&self) -> bool {
        self.has_gone_back
    }

    /// Where steps cannot be compared with an earlier attempt's, any progress is taken to be new.
    fn has_comparable_steps(&self) -> bool {
        self.highest.is_some() && !self.has_gone_back
    }

    pub fn has_got_further(&self) -> bool {
        if self.has_comparable_steps() { self.caught_up_at.is_some() } else { self.span.is_some() }
    }

    /// The account until `now`. `outcome` counts once the attempt is stopping. Before that, the time
    /// since the last step belongs to the next one, unless it is longer than `usual_gap`.
    pub fn account(&self, outcome: Outcome, usual_gap: Duration, now: Time) -> TimeAccount {
        let stopped_at = self.stopped_at.unwrap_or(now);
        let (first, mut last) = self.span.unwrap_or((stopped_at, stopped_at));
        if self.stopped_at.is_none() && now <= last + usual_gap {
            last = now;
        }
        let (first, last) = (first.min(stopped_at), last.min(stopped_at));
        let caught_up_at = match self.has_comparable_steps() {
            true => self.caught_up_at.unwrap_or(last).clamp(first, last),
            false => first,
        };
        let has_failed = self.stopped_at.is_none()
            || matches!(
                outcome,
                Outcome::Failed | Outcome::Hung | Outcome::HostLost | Outcome::Error
            );
        let noticed_at = if has_failed { stopped_at } else { last };
        TimeAccount {
            waiting: self.waited.as_secs_f64(),
            starting: (first - self.began).as_secs_f64(),
            repeating: (caught_up_at - first).as_secs_f64(),
            useful: (last - caught_up_at).as_secs_f64(),
            detecting: (noticed_at - last).as_secs_f64(),
            stopping: (now - noticed_at).as_secs_f64(),
        }
    }
}
