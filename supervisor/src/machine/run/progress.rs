//! Following an attempt's output and progress: to tell when it has hung, and for its status.

use std::time::Duration;

use super::Run;
use super::stages::State;
use crate::machine::progress::{NO_MATCH, NO_MATCH_HINT, Timeline};
use crate::machine::status::RankTable;
use crate::machine::{Time, World};
use crate::model::{AgentId, Attempt, Event, Exit, HostId, Outcome, RankStatus, text};
use crate::protocol::{Advance, Measurement, is_job_id};

/// An attempt is starting until so many lines have matched, since a bar is first drawn before the
/// first step, and the first two steps may compile.
const LINES_OF_A_START: u64 = 3;
/// Without a pattern, it is starting until there has been output in so many different seconds.
const SECONDS_OF_A_START: u64 = 10;
/// The user is told after this long that the pattern has not matched, or at half of a shorter limit.
const NO_MATCH_WARNING_DELAY: Duration = Duration::from_secs(60);

pub struct Progress {
    pub timeline: Timeline,
    pub ranks: RankTable,
    began: Time,
    started_ms: Option<i64>,
    /// The last progress, or without a pattern the last output.
    last_sign_at: Time,
    /// When an agent last said that it could not read its ranks' output.
    blocked_at: Time,
    /// How long that has been so during the start, or after it during the current gap.
    blocked_for: Duration,
    new_output_at: Option<Time>,
    seconds_with_output: u64,
    is_starting: bool,
    has_hung: bool,
}

impl Progress {
    pub fn new(world: &World) -> Self {
        let now = world.now;
        Self {
            timeline: world.history.begin_attempt(now),
            ranks: RankTable::default(),
            began: now,
            started_ms: world.wall_clock_ms,
            last_sign_at: now,
            blocked_at: now,
            blocked_for: Duration::ZERO,
            new_output_at: None,
            seconds_with_output: 0,
            is_starting: true,
            has_hung: false,
        }
    }
}

impl Run {
    /// Called when the processes have started on every host.
    pub(super) fn begin_progress(&mut self, world: &mut World) {
        self.progress.last_sign_at = world.now;
    }

    pub fn note_output(&mut self, now: Time) {
        self.progress.new_output_at = Some(now);
    }

    pub fn note_exit(&mut self, exit: &Exit) {
        self.progress.ranks.note_exit(exit);
    }

    pub(super) fn on_measured(&mut self, agent: AgentId, it: Measurement, world: &mut World) {
        if let Some(Advance { age, highest_step, lines, has_gone_back }) = it.progress {
            let at = world.now.saturating_sub(age);
            world.history.has_matched = true;
            self.progress.timeline.note_progress(at, highest_step, has_gone_back);
            if world.rules.has_progress {
                self.note_sign(at, lines >= LINES_OF_A_START, world);
            }
        }
        if it.is_blocked {
            // An agent says so at every heartbeat, or at every second one if it wakes a moment early.
            let progress = &mut self.progress;
            let since = world.now.saturating_sub(progress.blocked_at.max(progress.last_sign_at));
            progress.blocked_for += since.min(2 * world.rules.lease.heartbeat_interval);
            progress.blocked_at = world.now;
        }
        if let Some(id) = it.scheduler_job.filter(|id| is_job_id(id)) {
            self.evidence.attempt.scheduler_job = Some(id);
        }
        if let Some(ranks) = it.ranks {
            // The ranks of a role that runs beside another take no slots.
            let most = match self.stages.has_roles() {
                true => self.evidence.attempt.ranks,
                false => world.pool[world.pool.host_of(agent)].slots,
            };
            self.progress.ranks.on_answer(agent, ranks.into_iter().take(most as usize).collect());
        }
    }

    /// A pause in an attempt that is being stopped says nothing about a healthy one. Nor does the
    /// time that the ranks have waited for the reader of their output.
    fn note_sign(&mut self, at: Time, ends_start: bool, world: &mut World) {
        let is_healthy = !self.is_stopping() && !self.progress.has_hung;
        let (progress, pauses) = (&mut self.progress, &mut world.history.pauses);
        let at = at.max(progress.last_sign_at);
        if is_healthy && !progress.is_starting {
            pauses.note_gap((at - progress.last_sign_at).saturating_sub(progress.blocked_for));
        } else if is_healthy && ends_start {
            progress.is_starting = false;
            pauses.note_start((at - progress.began).saturating_sub(progress.blocked_for));
        }
        if !progress.is_starting {
            progress.blocked_for = Duration::ZERO;
        }
        progress.last_sign_at = at;
    }

    fn hang_limit(&self, world: &World) -> Option<Duration> {
        match world.rules.learns_hang_timeout {
            true => Some(world.history.pauses.limit(self.progress.is_starting)),
            false => world.rules.hang_timeout,
        }
    }

    /// Since when the ranks should have made progress, while they are running.
    fn quiet_since(&self) -> Option<Time> {
        let progress = &self.progress;
        let is_ending = self.is_stopping() || self.saving_for.is_some();
        let is_watched = self.not_spawned.is_empty() && !is_ending && !progress.has_hung;
        is_watched.then(|| progress.last_sign_at.max(progress.blocked_at))
    }

    pub(super) fn progress_deadline(&self, world: &World) -> Option<Time> {
        Some(self.quiet_since()? + self.hang_limit(world)?)
    }

    pub(super) fn no_match_deadline(&self, world: &World) -> Option<Time> {
        let since = self.quiet_since().filter(|_| may_warn_of_no_match(world))?;
        let half_limit = self.hang_limit(world).unwrap_or(Duration::MAX) / 2;
        Some(since + half_limit.min(NO_MATCH_WARNING_DELAY))
    }

    pub(super) fn advance_progress(&mut self, world: &mut World) {
        let progress = &mut self.progress;
        if let Some(at) = progress.new_output_at.take().filter(|_| !world.rules.has_progress) {
            progress.seconds_with_output +=
                u64::from(progress.last_sign_at.as_secs() < at.as_secs());
            let ends_start = progress.seconds_with_output >= SECONDS_OF_A_START;
            self.note_sign(at, ends_start, world);
        }
        if self.no_match_deadline(world).is_some_and(|at| world.now >= at) {
            let waited = text::seconds(world.now - self.progress.last_sign_at);
            let hint = format!("unless the ranks are still starting, {NO_MATCH_HINT}");
            warn_of_no_match(format!("{NO_MATCH} after {waited}\nhint: {hint}"), world);
        }
        if self.progress_deadline(world).is_some_and(|at| world.now >= at) {
            self.progress.has_hung = true;
            world.hang_limit = self.hang_limit(world);
            self.on_hang(world);
        }
    }

    /// Called when the attempt is over.
    pub(super) fn end_progress(&mut self, attempt: &mut Attempt, world: &mut World) {
        self.add_times(attempt, world);
        if attempt.outcome == Outcome::Succeeded && may_warn_of_no_match(world) {
            warn_of_no_match(format!("{NO_MATCH}\nhint: {NO_MATCH_HINT}"), world);
        }
        world.stamp(attempt);
        world.history.end_attempt(&self.progress.timeline, attempt.outcome, world.now);
    }

    fn add_times(&self, attempt: &mut Attempt, world: &World) {
        let (timeline, usual_gap) = (&self.progress.timeline, world.history.pauses.longest_gap);
        // A report of progress may be held back for a heartbeat.
        let usual_gap = usual_gap + world.rules.lease.heartbeat_interval;
        attempt.started_ms = self.progress.started_ms;
        attempt.time = world
            .rules
            .has_progress
            .then(|| timeline.account(attempt.outcome, usual_gap, world.now));
    }

    /// Asks the agents about their ranks, unless they have just been asked.
    pub fn measure(&mut self, world: &mut World) {
        self.progress.ranks.request(self.busy.iter().copied(), world);
    }

    /// When to stop waiting for their answers, if any is still to come.
    pub fn measuring_deadline(&self) -> Option<Time> {
        self.progress.ranks.deadline()
    }

    /// The attempt so far, and its ranks.
    pub fn status(&mut self, world: &World) -> (Attempt, Vec<RankStatus>) {
        let row = |rank, host: HostId| RankStatus {
            rank,
            host: world.pool[host].name().into(),
            ..RankStatus::default()
        };
        let mut known = Vec::new();
        if !self.stages.has_roles() {
            let slots =
                self.hosts.iter().flat_map(|&host| (0..world.pool[host].slots).map(move |_| host));
            known.extend((0..).zip(slots).map(|(rank, host)| row(rank, host)));
        }
        for stage in self.stages.all.values().filter(|stage| stage.role.is_some()) {
            let hosts = stage
                .hosts
                .iter()
                .filter_map(|&(place, ranks)| Some((*self.hosts.get(place)?, ranks)));
            let hosts = hosts.flat_map(|(host, ranks)| (0..ranks).map(move |_| host));
            known.extend(stage.ranks.clone().zip(hosts).map(|(rank, host)| RankStatus {
                role: Some(stage.replica.role.clone()),
                replica: stage.replica.number,
                replica_rank: Some(rank - stage.ranks.start),
                waiting: matches!(stage.state, State::Waiting | State::Restarting(_)),
                waiting_for: self.stages.awaited_by(stage),
                replica_restarts: stage.recovery.restarts,
                ..row(rank, host)
            }));
        }
        (self.so_far(world), self.progress.ranks.take_rows(known, world))
    }

    /// The attempt's outcome, its exit code and its end mean nothing yet.
    pub fn so_far(&self, world: &World) -> Attempt {
        let mut attempt = self.evidence.attempt.clone();
        attempt.seconds = (world.now - self.progress.began).as_secs_f64();
        attempt.scheduler_job = attempt.scheduler_job.or(world.scheduler_job.clone());
        self.add_times(&mut attempt, world);
        attempt
    }
}

fn may_warn_of_no_match(world: &World) -> bool {
    world.rules.has_progress && !world.history.has_matched && !world.history.has_warned_of_no_match
}

fn warn_of_no_match(warning: String, world: &mut World) {
    world.history.has_warned_of_no_match = true;
    world.publish(Event::Warning(warning));
}
