//! Reporting the ranks' progress, and what they use of the host.

mod gpus;

use std::time::{Duration, Instant};

use self::gpus::GpuQuery;
use super::Session;
use crate::agent::background::TaskResult;
use crate::agent::process::Process;
use crate::model::RankStatus;
use crate::os::{self, OrLog};
use crate::protocol::{Advance, FromAgent, Measurement, ToAgent, scheduler_job};

/// How often the ranks' memory is noted unasked, in a job with a pattern for progress. So the first
/// request for its status has a trend already.
const TREND_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct MeasureState {
    gpus: GpuQuery,
    progress_sent_at: Option<Instant>,
    /// Since when there has been no credit for output, or when the head was last told of that.
    blocked_since: Option<Instant>,
    sampled_at: Option<Instant>,
}

impl Session {
    /// Takes from a message what measuring needs, before it is acted on.
    pub(super) fn prepare_measuring(&mut self, message: &ToAgent) {
        match message {
            ToAgent::Welcome(settings) => {
                // The head has refused a pattern that does not compile.
                self.workload.pattern = settings.measuring.pattern().ok().flatten();
            }
            ToAgent::Credit(_) => self.measuring.blocked_since = None,
            ToAgent::Start(work) => {
                self.measuring = MeasureState::default();
                if work.plan.processes.iter().any(|process| process.rank == Some(0))
                    && let scheduler_job @ Some(_) = scheduler_job()
                {
                    self.send(FromAgent::Measured(Measurement {
                        scheduler_job,
                        ..Measurement::default()
                    }));
                }
            }
            _ => {}
        }
    }

    /// When progress that has been held back is to be sent.
    pub(super) fn progress_deadline(&self) -> Option<Instant> {
        self.workload.unsent_progress?;
        Some(self.measuring.progress_sent_at? + self.settings.lease.heartbeat_interval)
    }

    /// Sends progress if it is due. The head must have it before it learns that a rank has ended.
    pub(super) fn report_progress(&mut self, now: Instant) {
        let Some((at, advance)) = self.workload.unsent_progress else { return };
        let is_end =
            |it: &FromAgent| matches!(it, FromAgent::Exited(_) | FromAgent::Stopped { .. });
        if self.progress_deadline().is_none_or(|due| now >= due)
            || self.workload.outbox.iter().any(is_end)
        {
            (self.workload.unsent_progress, self.measuring.progress_sent_at) = (None, Some(now));
            let progress = Some(Advance { age: now - at, ..advance });
            let message = FromAgent::Measured(Measurement { progress, ..Measurement::default() });
            self.workload.outbox.insert(0, message);
        }
    }

    /// It needs no deadline, since each heartbeat wakes the loop.
    pub(super) fn run_measuring_timers(&mut self, now: Instant) {
        if self.workload.pattern.is_none() || self.workload.processes.is_empty() {
            return;
        }
        let interval = self.settings.lease.heartbeat_interval;
        if self.credit <= 0 && now - *self.measuring.blocked_since.get_or_insert(now) >= interval {
            self.measuring.blocked_since = Some(now);
            self.send(FromAgent::Measured(Measurement {
                is_blocked: true,
                ..Measurement::default()
            }));
        }
        if now - *self.measuring.sampled_at.get_or_insert(now) >= TREND_INTERVAL {
            self.measuring.sampled_at = Some(now);
            let (meter, pids) = (self.workload.meter.clone(), self.running_ranks());
            let task = move || {
                meter.read(&pids);
                TaskResult::Done
            };
            self.background.start(!os::native(), task).or_log("note the ranks' memory");
        }
    }

    /// Answers `Measure`, from another thread.
    pub(super) fn measure(&mut self, now: Instant) {
        self.measuring.sampled_at = Some(now);
        let pids = self.running_ranks();
        if !self.starting.has_no_devices && !pids.is_empty() && self.measuring.gpus.claim(now) {
            let (gpus, gather) = (self.measuring.gpus.clone(), self.gather);
            let env = self.context.env.clone();
            let task = move || {
                gpus.ask(gather, &env);
                TaskResult::Done
            };
            self.background.start(true, task).or_log("ask for the use of the GPUs");
        }
        let known = |process: &Process| Some((process.pid, output_status(process, now)?));
        let mut ranks: Vec<_> = self.workload.processes.iter().filter_map(known).collect();
        let (meter, gpus) = (self.workload.meter.clone(), self.measuring.gpus.clone());
        let task = move || {
            let (mut readings, gpus) = (meter.read(&pids), gpus.latest());
            for (pid, status) in &mut ranks {
                let Some(reading) = readings.remove(pid) else { continue };
                status.stopped = reading.is_stopped;
                status.cpu_percent = reading.cpu_percent;
                status.rss_bytes = Some(reading.resident_bytes);
                status.rss_bytes_per_minute = reading.bytes_per_minute;
                (status.gpu_percent, status.gpu_memory_bytes) = gpus::use_of(&reading.pids, &gpus);
            }
            let ranks = Some(ranks.into_iter().map(|(_, status)| status).collect());
            TaskResult::Message(FromAgent::Measured(Measurement {
                ranks,
                ..Measurement::default()
            }))
        };
        self.background.start(!os::native(), task).or_log("measure the ranks");
    }

    fn running_ranks(&self) -> Vec<i32> {
        self.workload.running().filter(|it| it.name.rank.is_some()).map(|it| it.pid).collect()
    }
}

/// What the output of a process says about it, if it is a rank.
fn output_status(process: &Process, now: Instant) -> Option<RankStatus> {
    let finders = process.pipes.iter().filter_map(|pipe| pipe.steps.as_ref());
    let finder = finders.max_by_key(|finder| finder.last.map(|last| last.at));
    let read_at = process.pipes.iter().filter_map(|pipe| pipe.read_at).max();
    Some(RankStatus {
        rank: process.name.rank?,
        role: process.name.name.clone(),
        replica: process.name.replica.as_ref().and_then(|replica| replica.number),
        replica_rank: process.name.replica_rank,
        step: finder.and_then(|finder| finder.last?.step),
        steps_per_second: finder.filter(|_| process.is_running).and_then(|it| it.rate(now)),
        seconds_since_output: read_at.map(|at| (now - at).as_secs_f64()),
        ..RankStatus::default()
    })
}
