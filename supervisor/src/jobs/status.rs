//! A job's status: from its head where that answers, and otherwise from its folder.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::attempts::{self, AttemptStatus};
use super::heartbeat::Watch;
use super::socket::{Reply, Request};
use super::{Record, State, named_pipe};
use crate::head::Control;
use crate::model::{Attempt, RankStatus, TimeAccount};
use crate::os::OrLog;

/// The version of the format. Adding a field does not change it.
const VERSION: u32 = 1;
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
const OLDER_HEAD: &str = "an older release of launch started it";

/// What `launch status --json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The version of this format.
    pub version: u32,
    /// The job's id.
    pub id: String,
    /// The name that it was given.
    pub name: Option<String>,
    /// Where it stands.
    pub state: State,
    /// The code that it ended with.
    pub exit_code: Option<u8>,
    /// The machine that its head is on.
    pub head: String,
    /// When it began, in milliseconds since 1970.
    pub started_ms: i64,
    /// When it ended.
    pub ended_ms: Option<i64>,
    /// What this status lacks and why, in a sentence.
    pub incomplete: Option<String>,
    /// The scheduler's id for a job that was submitted, or that can be requeued.
    pub scheduler_job: Option<String>,
    /// Why the scheduler keeps it in the queue, in the scheduler's words.
    pub queue_reason: Option<String>,
    /// Its attempts and ranks.
    #[serde(flatten)]
    pub details: Details,
}

/// The part of a status that a running job's head gives.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Details {
    /// What the head is doing, if it has answered.
    pub phase: Option<String>,
    /// The share of the time that went into steps that were not repeated.
    pub goodput: Option<f64>,
    /// Where the time went, over all attempts.
    pub time: Option<TimeAccount>,
    /// Every attempt, in order. The one that runs has no outcome.
    pub attempts: Vec<AttemptStatus>,
    /// The ranks of the attempt that runs.
    pub ranks: Vec<RankStatus>,
}

impl Details {
    /// Asks the head of this process. It may block for under a second.
    pub fn of(control: &Control) -> Self {
        let live = control.status();
        let ended = live.attempts.iter().map(AttemptStatus::ended);
        let phase = serde_json::to_value(control.snapshot().phase).unwrap_or_default();
        Self {
            phase: phase.as_str().map(str::to_owned),
            goodput: live.goodput,
            time: live.time,
            attempts: ended.chain(live.current.as_ref().map(AttemptStatus::running)).collect(),
            ranks: live.ranks,
        }
    }
}

impl Record {
    /// The job's status now.
    pub fn status(&self) -> Status {
        if self.state().is_over() {
            return self.status_from_the_folder(None);
        }
        if self.scheduled.is_some() && !self.is_listening && !self.may_have_head() {
            let error = self.scheduler_error();
            let why = error.map(|it| format!("its state may be out of date: {}", it.message));
            return self.status_from_the_folder(why);
        }
        let why = match self.ask_for_details() {
            Ok(details) => {
                self.note_remote_hosts(&details.attempts);
                let incomplete = self.missing_ranks(&details).map(str::to_owned);
                return self.status_with(details, incomplete);
            }
            Err(why) => why,
        };
        // The job may have ended since its record was read.
        match self.reread().filter(|record| record.state().is_over()) {
            Some(ended) => ended.status_from_the_folder(None),
            None => self.status_from_the_folder(Some(format!("its ranks cannot be shown: {why}"))),
        }
    }

    /// The job's status each time that the next one is taken. The last is that of its end.
    pub fn statuses(self) -> impl Iterator<Item = Status> {
        let mut watch = Some(Watch::new(self));
        std::iter::from_fn(move || {
            let goes_on = watch.as_mut()?.goes_on();
            let status = watch.as_ref()?.record.status();
            watch.take_if(|_| !goes_on || status.state.is_over());
            Some(status)
        })
    }

    /// The attempts that the job's folder and its report know of.
    pub fn attempts(&self) -> Vec<AttemptStatus> {
        let kept = attempts::read(&self.folder);
        if kept.last().is_some_and(|last| last.outcome.is_some()) && self.exit_code.is_some() {
            return kept;
        }
        let has_no_head = self.scheduled.is_some() && self.state() == State::Queued;
        let ended = match has_no_head {
            true => self.attempts_while_queued(),
            // An older release kept them only in the report.
            false => self.report().filter(|it| !it.requeued).map(|report| report.attempts),
        };
        ended.map_or(kept, |ended| ended.iter().map(AttemptStatus::ended).collect())
    }

    fn ask_for_details(&self) -> Result<Details, String> {
        if self.state() == State::Elsewhere {
            return Err(format!("its head is on {}, so run this command there", self.head));
        }
        if named_pipe::is_listening(&self.folder) {
            return Err(OLDER_HEAD.to_owned());
        }
        let reply =
            self.connect_any_way().and_then(|mut it| it.request(&Request::Details, REPLY_TIMEOUT));
        match reply.or_log("ask for a job's details") {
            Some(Reply::Details(details)) => Ok(*details),
            Some(_) => Err(OLDER_HEAD.to_owned()),
            None if self.scheduled.is_some() => {
                Err("its head has not answered, and its node may have failed".to_owned())
            }
            None => Err("its head has not answered, and may be suspended".to_owned()),
        }
    }

    fn missing_ranks(&self, details: &Details) -> Option<&'static str> {
        match details.phase.as_deref()? {
            "running" if self.member_id.is_some() => {
                Some("only this instance's ranks are shown: the job's head has them all")
            }
            "running" if details.ranks.is_empty() && self.ranks > 0 => {
                Some("its ranks cannot be shown: its head is busy")
            }
            _ => None,
        }
    }

    fn status_from_the_folder(&self, incomplete: Option<String>) -> Status {
        let attempts = self.attempts();
        let lacks_attempts = attempts.is_empty() && self.scheduled.is_none();
        let incomplete = incomplete
            .or_else(|| self.is_damaged.then(|| self.damage()))
            .or_else(|| lacks_attempts.then(|| "its attempts were not recorded".to_owned()));
        // The time of an attempt that has not ended is not known here.
        let time = sum(&attempts).filter(|_| matches!(self.state(), State::Ended | State::Queued));
        let goodput = time.as_ref().and_then(TimeAccount::goodput);
        self.status_with(Details { goodput, time, attempts, ..Details::default() }, incomplete)
    }

    fn status_with(&self, details: Details, incomplete: Option<String>) -> Status {
        // The head of a remote job may be running while its other hosts are still in the queue.
        let lacks_hosts = self.queue_reason().is_some() && details.attempts.is_empty();
        let is_queued = details.phase.as_deref() == Some("queued") || lacks_hosts;
        Status {
            version: VERSION,
            id: self.id.clone(),
            name: self.name.clone(),
            state: if is_queued { State::Queued } else { self.state() },
            exit_code: self.exit_code,
            head: self.head.clone(),
            started_ms: self.started_ms,
            ended_ms: self.ended_ms,
            incomplete,
            scheduler_job: self.scheduler_job().map(str::to_owned),
            queue_reason: self.queue_reason(),
            details,
        }
    }
}

fn sum(attempts: &[AttemptStatus]) -> Option<TimeAccount> {
    let attempts = attempts.iter().map(|it| Attempt { time: it.time, ..Attempt::default() });
    crate::model::Report::new("", attempts.collect()).time()
}
