//! Letting the ranks save before their allocation ends.
//!
//! A rank that has saved may exit in any way, and its peers may still be writing then. So from the
//! signal on, no exit is a failure, and none stops the others.

use std::time::Duration;

use super::Run;
use super::stages::{Stage, State};
use crate::machine::World;
use crate::machine::progress::Timeline;
use crate::model::{Outcome, Reason, Signal};
use crate::protocol::ToAgent;

impl Run {
    /// From now on no exit is a failure. Says whether the ranks can still be asked to save.
    pub fn expect_exits(&mut self, reason: Reason) -> bool {
        let is_running = !self.is_stopping() && self.delayed_stop.is_none();
        if is_running {
            self.saving_for.get_or_insert(reason);
        }
        is_running
    }

    /// Sends the ranks `signal`, and waits for them with no limit until
    /// [`stop_within`](Self::stop_within) sets one.
    pub fn ask_to_save(&mut self, signal: Signal, world: &mut World) {
        if !self.expect_exits(Reason::TimeLimit) {
            return;
        }
        if signal == Signal::Terminate || !self.not_spawned.is_empty() {
            self.set_kill_left_to_scheduler(true, world);
            self.stop_after_saving(world);
        } else {
            world.send(&self.agents, &ToAgent::Signal(signal));
        }
    }

    /// Stops the ranks that are left, and has them killed after `grace`.
    pub fn stop_within(&mut self, grace: Duration, world: &mut World) {
        world.rules.grace = grace;
        // The agents learn of the new grace period only when this changes.
        self.is_kill_left_to_scheduler = true;
        self.set_kill_left_to_scheduler(false, world);
        self.stop_after_saving(world);
    }

    pub(super) fn stop_if_all_have_saved(&mut self, world: &mut World) {
        let exited = &self.progress.ranks;
        // A service has no work to save, and does not exit.
        let has_saved = |stage: &Stage| {
            stage.state != State::Running
                || self.stages.is_service(stage)
                || stage.ranks.clone().all(|rank| exited.has_exited(rank))
        };
        let have_all_saved = match self.stages.has_roles() {
            true => self.stages.all.values().all(has_saved),
            false => exited.exited() >= self.evidence.attempt.ranks as usize,
        };
        if have_all_saved {
            self.stop_after_saving(world);
        }
    }

    fn stop_after_saving(&mut self, world: &mut World) {
        let code = Signal::Terminate.exit_code();
        self.stop_for(self.saving_for.or(Some(Reason::TimeLimit)), Outcome::Cancelled, code, world);
    }

    /// Whether the attempt is stopping for a reason that ends the job in any allocation.
    pub fn has_ended_by_itself(&self) -> bool {
        let outcome = self.evidence.attempt.outcome;
        self.is_stopping()
            && matches!(outcome, Outcome::Succeeded | Outcome::Finished | Outcome::TimedOut)
    }

    pub fn timeline(&self) -> &Timeline {
        &self.progress.timeline
    }
}
