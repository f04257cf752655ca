//! Following an attempt's output and progress, to tell when it has hung.

use super::Run;
use crate::machine::{Time, World};
use crate::model::{AgentId, Attempt};
use crate::protocol::Measurement;

pub struct Progress {
    last_output_at: Time,
    started_ms: Option<i64>,
}

impl Progress {
    pub fn new(world: &World) -> Self {
        Self { last_output_at: world.now, started_ms: world.wall_clock_ms }
    }
}

impl Run {
    /// Called when the processes have started on every host.
    pub(super) fn begin_progress(&mut self, world: &mut World) {
        self.progress.last_output_at = world.now;
    }

    pub fn note_output(&mut self, now: Time) {
        self.progress.last_output_at = now;
    }

    pub(super) fn on_measured(&mut self, _: AgentId, _: Measurement, _: &mut World) {}

    pub(super) fn progress_deadline(&self, world: &World) -> Option<Time> {
        let is_watched = self.not_spawned.is_empty() && !self.is_stopping();
        let limit = world.rules.hang_timeout.filter(|_| is_watched)?;
        Some(self.progress.last_output_at + limit)
    }

    pub(super) fn advance_progress(&mut self, world: &mut World) {
        if self.progress_deadline(world).is_some_and(|at| world.now >= at) {
            world.hang_limit = world.rules.hang_timeout;
            self.on_hang(world);
        }
    }

    /// Called when the attempt is over.
    pub(super) fn end_progress(&mut self, attempt: &mut Attempt, world: &mut World) {
        attempt.started_ms = self.progress.started_ms;
        world.stamp(attempt);
    }
}
