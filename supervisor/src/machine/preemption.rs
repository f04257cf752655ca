//! Giving the ranks their checkpoint signal when the scheduler takes the allocation away.
//!
//! The scheduler sends SIGTERM both to preempt a job and to cancel it. A program that saves on
//! another signal would die of that. So the stop is held back until the scheduler has said which it is.

use std::time::Duration;

use super::{Machine, Phase, Time, cancellation};
use crate::model::{Event, Reason, Signal};
use crate::protocol::SignalSender;

/// How long the scheduler has to explain its signal.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// How soon a scheduler that does not say is taken to kill the job. This is Slurm's default.
const USUAL_KILL_WAIT: Duration = Duration::from_secs(30);

/// A stop that the ranks have not been told of yet.
#[derive(Clone, Copy)]
pub struct HeldStop {
    pub until: Time,
    has_signalled: bool,
}

impl Machine {
    /// Says whether the ranks are to run on for now, although `sender` has sent `signal`.
    pub(super) fn hold_stop_back(&mut self, signal: Signal, sender: SignalSender) -> bool {
        let (Some(allocation), Phase::Running(run)) = (&mut self.allocation, &mut self.phase)
        else {
            return false;
        };
        let current = &allocation.handover.current;
        let saves_on_another = allocation.warning.is_some_and(|(it, _)| it != Signal::Terminate);
        let is_unexplained = current.is_signalled && current.stopped_by.is_none();
        if !(saves_on_another
            && is_unexplained
            && !current.is_warned
            && run.expect_exits(Reason::Scheduler))
        {
            return false;
        }
        self.ending.get_or_insert(cancellation(signal, sender));
        let until = self.world.now + ANSWER_TIMEOUT;
        allocation.held_stop.get_or_insert(HeldStop { until, has_signalled: false });
        true
    }

    /// Acts on the scheduler's latest answer. One that `is_stale` may be older than its signal.
    pub(super) fn decide_on_held_stop(&mut self, is_stale: bool) {
        let (Some(allocation), Phase::Running(run)) = (&mut self.allocation, &mut self.phase)
        else {
            return;
        };
        let (Some(held), Some((signal, _))) = (&mut allocation.held_stop, allocation.warning)
        else {
            return;
        };
        // Ranks that have lost a peer cannot save.
        if matches!(allocation.handover.current.interruption(), None | Some(Reason::NodeFailure)) {
            return self.end_held_stop_if(|_, _| !is_stale);
        }
        if !std::mem::replace(&mut held.has_signalled, true) {
            let world = &mut self.world;
            let left =
                allocation.ends_at.map_or(USUAL_KILL_WAIT, |at| at.saturating_sub(world.now));
            // The rest of the time is for the ranks that exit only on SIGTERM.
            held.until = world.now + left / 4 * 3;
            let notice = format!("the allocation is ending: the ranks get {}", signal.name());
            world.publish(Event::Notice(notice));
            run.ask_to_save(signal, world);
        }
    }

    /// Stops the ranks, if a stop has been held back and `is_due` says so.
    pub(super) fn end_held_stop_if(&mut self, is_due: impl FnOnce(&HeldStop, Time) -> bool) {
        let (allocation, now) = (self.allocation.as_mut(), self.world.now);
        let held = allocation.and_then(|it| it.held_stop.take_if(|held| is_due(held, now)));
        if let Some(ending) = held.and(self.ending.clone()) {
            self.end_with(ending);
        }
    }
}
