//! Reading and stopping a job that a scheduler holds, and which therefore may have no head.
//!
//! While a head's heartbeat is recent, the folder tells all. Otherwise the scheduler is asked, and
//! its answer is kept in the folder for all commands to share. Whoever learns that the job is over
//! records its end.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use launch_runner_core::submit::{JobPhase, JobState, SchedulerJob};
use launch_runner_core::{Error, Runner};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::marks::{self, Marks};
use super::record::milliseconds;
use super::socket::{Client, Request};
use super::{AttemptStatus, Record, State, attempts, heartbeat, mailbox, submission};
use crate::machine::Handover;
use crate::model::{Attempt, Outcome, Report};
use crate::os::{self, OrLog};
use crate::output::logs::{self, write_json};

/// Names the scheduler's job.
pub(super) const SCHEDULER: &str = "scheduler.json";
/// The scheduler's last answer about it.
pub(super) const ANSWER: &str = "answer.json";
pub(super) const HANDOVER: &str = "handover.json";

/// How old an answer may be for a command that ends at once, and for one that follows the job.
pub(super) const FRESH: Duration = Duration::from_secs(5);
pub(super) const FRESH_TO_FOLLOW: Duration = Duration::from_secs(30);
/// While a cancelled job is ending, the scheduler is asked at growing intervals, up to `FRESH`.
const FIRST_STOP_INTERVAL: Duration = Duration::from_millis(250);

/// Finds a backend by its name.
pub type FindRunner = fn(&str) -> Result<Arc<dyn Runner>, Error>;

/// The way to the backends. It is no part of what a record says, so all are equal.
#[derive(Clone, Copy, Default)]
pub(super) struct Backends(pub Option<FindRunner>);

impl PartialEq for Backends {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Backends {}

impl fmt::Debug for Backends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Backends")
    }
}

/// A scheduler's job, and the backend that reaches it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Scheduled {
    pub launcher: String,
    pub job: SchedulerJob,
    /// Its hosts share no folder with this one.
    #[serde(default)]
    pub is_remote: bool,
}

pub(super) fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Option<T> {
    serde_json::from_slice(&fs::read(folder.join(name)).ok()?).or_log("read a job's file")
}

/// Corrects the state of each job that a scheduler holds and that shows no sign of a head. Each
/// backend is asked once at most.
pub(super) fn consult(records: &mut [Record], max_age: Duration) {
    let mut unanswered = BTreeMap::<String, Vec<&mut Record>>::new();
    for record in records.iter_mut().filter(|it| it.exit_code.is_none() && !it.has_live_head()) {
        let Some(launcher) = record.scheduled.as_ref().map(|it| it.launcher.clone()) else {
            continue;
        };
        match record.kept_answer(max_age) {
            Some(answer) => record.apply(answer),
            None => unanswered.entry(launcher).or_default().push(record),
        }
    }
    for records in unanswered.into_values() {
        let jobs = records.iter().filter_map(|it| Some(it.scheduled.as_ref()?.job.clone()));
        let Some(runner) = records.first().map(|first| first.runner()) else { continue };
        let states = runner.and_then(|runner| runner.job_states(&Vec::from_iter(jobs)));
        for (place, record) in records.into_iter().enumerate() {
            let missing = || Error::cluster("the backend has left this job out of its answer");
            let answer = states.clone().and_then(|all| all.get(place).cloned().ok_or_else(missing));
            write_json(&record.folder.join(ANSWER), &answer).or_log("keep the scheduler's answer");
            record.apply(answer);
        }
    }
}

impl Record {
    /// The scheduler's id for a job that was submitted, or that can be requeued.
    pub fn scheduler_job(&self) -> Option<&str> {
        self.scheduled.as_ref().map(|scheduled| scheduled.job.id.as_str())
    }

    /// Why the scheduler could not be asked about the job, whose state may then be out of date.
    pub fn scheduler_error(&self) -> Option<&Error> {
        self.answer.as_ref()?.as_ref().err()
    }

    pub(super) fn queue_reason(&self) -> Option<String> {
        self.answer.as_ref()?.as_ref().ok()?.queue_reason.clone()
    }

    pub(super) fn has_live_head(&self) -> bool {
        self.is_listening || self.heartbeat.is_some_and(heartbeat::is_recent)
    }

    pub(super) fn may_have_head(&self) -> bool {
        let has_had_head = self.heartbeat.is_some() || self.remote_job().is_some();
        self.scheduled.is_some() && has_had_head && self.state() != State::Queued
    }

    pub(super) fn runner(&self) -> Result<Arc<dyn Runner>, Error> {
        let found = self.backends.0.zip(self.scheduled.as_ref());
        let (find, scheduled) = found.ok_or_else(|| Error::usage("no backend is known"))?;
        find(&scheduled.launcher)
    }

    fn kept_answer(&self, max_age: Duration) -> Option<Result<JobState, Error>> {
        let time =
            fs::File::open(self.folder.join(ANSWER)).ok()?.metadata().ok()?.modified().ok()?;
        let age = time.elapsed().unwrap_or_else(|ahead| ahead.duration());
        read_json(&self.folder, ANSWER).filter(|_| age < max_age)
    }

    fn apply(&mut self, mut answer: Result<JobState, Error>) {
        if let Some(state) = answer.as_ref().ok().filter(|state| state.phase == JobPhase::Ended) {
            match self.remote_job().map_or(Ok(None), |job| self.collect(job)) {
                Ok(report) => return self.end(state, report),
                Err(error) => answer = Err(error),
            }
        }
        match answer.as_ref().map(|state| (state.phase, state)) {
            Ok((JobPhase::Running | JobPhase::Ending, _)) if self.remote_job().is_some() => {
                self.state = Some(State::Running);
            }
            Ok((JobPhase::Queued, _)) => self.state = Some(State::Queued),
            Ok((JobPhase::Running, _)) if self.heartbeat.is_none() => {
                self.state = Some(State::Starting);
            }
            _ => {}
        }
        self.answer = Some(answer);
    }

    /// Ends a job that its scheduler says is over. `report` is the one that a remote head has left.
    pub(super) fn end(&mut self, state: &JobState, report: Option<Report>) {
        let is_stopped = Marks::read(&self.folder).is_stop_requested;
        let is_remote = self.remote_job().is_some();
        self.end_without_a_head(report, |it, time| match &state.error {
            Some(error) if !is_stopped => it.end_with(Attempt::from_error(error.clone()), time),
            // Its first host's output may be lost, and the report with it.
            None if is_remote && state.exit_code == Some(0) => {
                it.end_with(Attempt { outcome: Outcome::Succeeded, ..Attempt::default() }, time);
            }
            _ => it.end_without_a_head(state, is_stopped, time),
        });
    }

    /// Ends a job whose head has met `error` before it could start to supervise.
    pub fn fail(&mut self, error: &Error) {
        // The error may be that the job has another head.
        if self.has_live_head() && Marks::read(&self.folder).allocation.is_some() {
            return;
        }
        // The message may quote an argument, which has no place in a record.
        let told = Error::new(error.kind, "the job's head could not start")
            .hint("`launch logs` shows why");
        self.end_without_a_head(None, |it, time| {
            it.recover(time);
            it.end_with(Attempt::from_error(told), os::wall_clock_ms());
        });
    }

    /// `end` is also given the time of the last head's last heartbeat, or else the present.
    fn end_without_a_head(&mut self, report: Option<Report>, end: impl FnOnce(&mut Handover, i64)) {
        // The handover is removed after the end is recorded, so it is read first.
        let mut handover: Handover = read_json(&self.folder, HANDOVER).unwrap_or_default();
        if self.reread().is_some_and(|record| record.exit_code.is_none()) {
            handover.current.scheduler_job = self.scheduler_job().map(str::to_owned);
            end(&mut handover, self.last_heartbeat_ms());
            let report = report.unwrap_or_else(|| handover.report(&self.id));
            attempts::Writer::new(&self.folder).end_all(&report.attempts);
            self.note_remote_hosts(&Vec::from_iter(
                report.attempts.iter().map(AttemptStatus::ended),
            ));
            if let Some(folder) = &self.logs {
                logs::write_report(folder, &report).or_log("write the report");
            }
            marks::set_exited(&self.folder, report.exit_code);
            remove_private_files(&self.folder);
        }
        if let Some(record) = self.reread() {
            *self = record;
        }
    }

    pub(super) fn last_heartbeat_ms(&self) -> i64 {
        let time = Marks::read(&self.folder).alive.unwrap_or_else(SystemTime::now);
        milliseconds(time).unwrap_or_default()
    }

    /// The attempts of a queued job, with the end that its next head will give to one that was cut off.
    pub(super) fn attempts_while_queued(&self) -> Option<Vec<Attempt>> {
        let mut handover: Handover = read_json(&self.folder, HANDOVER)?;
        handover.recover(self.last_heartbeat_ms());
        Some(handover.attempts())
    }

    /// The request stays in the folder, so any later head of the job ends at once. A head that runs
    /// ends the job itself, and otherwise the scheduler is told to.
    pub(super) fn stop_for_good(&self) -> Result<(), Error> {
        self.leave_a_request_to_stop()?;
        if let Ok(mut client) = Client::connect(&self.folder) {
            client.request(&Request::Stop, FIRST_STOP_INTERVAL).or_log("ask the head to stop");
        }
        let (mut has_cancelled, mut interval) = (false, FIRST_STOP_INTERVAL);
        while let Some(mut record) = self.reread().filter(|record| record.exit_code.is_none()) {
            if record.has_live_head() {
                std::thread::sleep(FIRST_STOP_INTERVAL);
                continue;
            }
            if let Some(scheduled) = self.scheduled.as_ref().filter(|_| !has_cancelled) {
                self.runner()?.cancel(&scheduled.job)?;
                has_cancelled = true;
            }
            consult(std::slice::from_mut(&mut record), Duration::ZERO);
            if let Some(error) = record.scheduler_error() {
                return Err(error.clone());
            }
            if record.exit_code.is_none() {
                std::thread::sleep(interval);
                interval = FRESH.min(2 * interval);
            }
        }
        Ok(())
    }
}

/// Removes all that was kept only so that the job could run.
pub(super) fn remove_private_files(folder: &Path) {
    submission::remove(folder);
    mailbox::clear(folder);
    for name in [HANDOVER, ANSWER] {
        fs::remove_file(folder.join(name)).or_log("remove a file of a job that has ended");
    }
}
