//! Reading a job's record, on any host and whatever is left of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use launch_runner_core::Error;
use launch_runner_core::hostlist::fold;
use launch_runner_core::submit::JobState;
use serde::{Deserialize, Serialize};

use super::marks::{self, Marks};
use super::scheduled::{self, Backends, SCHEDULER, Scheduled};
use super::{EXIT_CODE, FORMAT, RECORD, named_pipe, socket, submission};
use crate::model::Report;
use crate::os::{self, OrLog};
use crate::output::logs::REPORT;

/// More than a record has, so that no field of a damaged one is overlooked.
const MAX_FIELDS: usize = 32;

/// What is kept of a job. It holds no argument and no variable, since they may be secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Record {
    /// The version of this format.
    pub version: u32,
    /// The job's id.
    pub id: String,
    /// The id that a member of a joined job had before it joined. It still means that member alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member_id: Option<String>,
    /// The name that it was given.
    pub name: Option<String>,
    /// What it runs.
    pub program: String,
    /// The machine that its head is on.
    pub head: String,
    /// The hosts of its last attempt, as a host list.
    pub hosts: String,
    /// How many ranks they run.
    pub ranks: u32,
    /// When it began, in milliseconds since 1970.
    pub started_ms: i64,
    /// When it ended.
    pub ended_ms: Option<i64>,
    /// The code that it ended with.
    pub exit_code: Option<u8>,
    /// The folder of its logs.
    pub logs: Option<PathBuf>,
    /// `record.json` is missing or cut short, so some of these fields may be empty.
    #[serde(skip)]
    pub is_damaged: bool,
    #[serde(skip)]
    pub(super) folder: PathBuf,
    #[serde(skip)]
    pub(super) state: Option<State>,
    /// The head's last heartbeat, where that is the only sign that it is alive.
    #[serde(skip)]
    pub(super) heartbeat: Option<SystemTime>,
    /// When a head that is lost was last known to be alive.
    #[serde(skip)]
    pub(super) lost_ms: Option<i64>,
    /// Its head's socket can be reached from here.
    #[serde(skip)]
    pub(super) is_listening: bool,
    /// The scheduler's job, if that may outlast a head.
    #[serde(skip)]
    pub(super) scheduled: Option<Scheduled>,
    /// What the scheduler has said, if it was asked.
    #[serde(skip)]
    pub(super) answer: Option<Result<JobState, Error>>,
    #[serde(skip)]
    pub(super) backends: Backends,
}

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Its ranks have not started yet.
    Starting,
    /// It runs.
    Running,
    /// It has an exit code.
    Ended,
    /// It has not ended, and its head is on another machine.
    Elsewhere,
    /// Its head was killed, or has stopped its heartbeat.
    Lost,
    /// It waits in a scheduler's queue. For a job with a head, only its status tells this from
    /// `Starting`.
    Queued,
}

impl State {
    /// Whether the job has ended or is lost.
    pub fn is_over(self) -> bool {
        matches!(self, Self::Ended | Self::Lost)
    }
}

impl Record {
    /// The record of a job that begins now, on this host.
    pub(super) fn new(id: &str, name: Option<&str>, program: &str) -> Self {
        Self {
            version: FORMAT,
            id: id.to_owned(),
            name: name.map(str::to_owned),
            program: program.to_owned(),
            head: os::hostname(),
            started_ms: os::wall_clock_ms(),
            ..Self::default()
        }
    }

    /// The record as it is now.
    pub(super) fn reread(&self) -> Option<Self> {
        Some(Self { backends: self.backends, ..Self::read(self.folder.clone())? })
    }

    /// Where the job stood when this was read.
    pub fn state(&self) -> State {
        self.state.unwrap_or(if self.exit_code.is_some() { State::Ended } else { State::Lost })
    }

    /// The id that means this record and no other.
    pub fn own_id(&self) -> &str {
        self.member_id.as_ref().unwrap_or(&self.id)
    }

    /// When a job that is over was last known to run, in milliseconds since 1970.
    pub fn last_seen_ms(&self) -> i64 {
        self.ended_ms.or(self.lost_ms).unwrap_or(self.started_ms)
    }

    pub(super) fn is_known_to_run(&self) -> bool {
        !self.state().is_over() && (self.state() != State::Elsewhere || self.heartbeat.is_some())
    }

    /// Gives `None` for a folder that is not a job's. It never waits for a heartbeat.
    pub(super) fn read(folder: PathBuf) -> Option<Self> {
        let mut record = Self::read_files(folder)?;
        if record.exit_code.is_some() {
            return Some(record);
        }
        if socket::is_listening(&record.folder) || named_pipe::is_listening(&record.folder) {
            let mut is_starting = record.ranks == 0 && !record.is_damaged;
            if record.is_damaged
                && let Some(status) = socket::status(&record.folder)
            {
                is_starting = status.ranks == 0;
                (record.hosts, record.ranks) = (status.hosts, status.ranks);
                record.logs = status.logs;
            }
            record.is_listening = true;
            record.state = Some(if is_starting { State::Starting } else { State::Running });
            return Some(record);
        }
        // The job may have ended since the files were read.
        let mut record = Self::read_files(record.folder)?;
        if record.exit_code.is_none() {
            record.judge_without_the_head();
        }
        Some(record)
    }

    fn read_files(folder: PathBuf) -> Option<Self> {
        let scheduled = scheduled::read_json(&folder, SCHEDULER);
        Some(Self { scheduled, ..Self::read_own_files(folder)? })
    }

    fn read_own_files(folder: PathBuf) -> Option<Self> {
        let text = fs::read(folder.join(RECORD)).or_log("read a record");
        let parsed = text.as_ref().and_then(|it| serde_json::from_slice::<Self>(it).ok());
        let mut record = match parsed.filter(|record| !record.id.is_empty()) {
            Some(record) if record.exit_code.is_some() => return Some(Self { folder, ..record }),
            Some(record) => Self { folder, ..record },
            None => {
                let whole_fields = text.as_deref().and_then(whole_fields).unwrap_or_default();
                Self { folder, is_damaged: true, ..whole_fields }
            }
        };
        let marks = Marks::read(&record.folder);
        if let Some((code, time)) = marks.exit {
            record.exit_code = Some(code);
            record.ended_ms = record.ended_ms.or(milliseconds(time));
        }
        if record.is_damaged {
            let is_marked = marks.exit.is_some() || marks.alive.or(marks.lost).is_some();
            if text.is_none() && !is_marked && !named_pipe::is_listening(&record.folder) {
                return None;
            }
            record.name = record.name.or(marks.name);
            record.fill_in_from_the_folder()?;
        }
        Some(record)
    }

    fn fill_in_from_the_folder(&mut self) -> Option<()> {
        self.version = FORMAT;
        let own_id = self.folder.file_name()?.to_str()?.to_owned();
        match self.id.is_empty() || self.id == own_id {
            true => self.id = own_id,
            false => self.member_id = Some(own_id),
        }
        if self.started_ms == 0 {
            let folder = self.folder.metadata().ok()?;
            self.started_ms = milliseconds(folder.created().or(folder.modified()).ok()?)?;
        }
        // The logs of a detached job are in its own folder.
        let is_logs = |path: &PathBuf| path.is_dir() && !path.ends_with(submission::FOLDER);
        let mut paths = fs::read_dir(&self.folder).ok()?.flatten().map(|entry| entry.path());
        self.logs = self.logs.take().or_else(|| paths.find(is_logs));
        if let Some((report, logs)) =
            self.report().filter(|it| !it.requeued).zip(self.logs.as_ref())
        {
            self.exit_code = self.exit_code.or(Some(report.exit_code));
            self.ended_ms = self.ended_ms.or_else(|| modified_ms(&logs.join(REPORT)));
            if let Some(last) = report.attempts.last() {
                (self.hosts, self.ranks) = (fold(&last.hosts), last.ranks);
            }
        }
        Some(())
    }

    /// Sets the state of a job that has recorded no end, and whose head does not listen here.
    fn judge_without_the_head(&mut self) {
        if self.scheduled.is_some() {
            self.heartbeat = Marks::read(&self.folder).alive;
            self.state = Some(match self.heartbeat {
                None => State::Queued,
                Some(_) if self.ranks == 0 => State::Starting,
                Some(_) => State::Running,
            });
            return;
        }
        let left_by_agents = self.folder.join(EXIT_CODE);
        if let Some(code) = fs::read_to_string(&left_by_agents).ok().and_then(|it| it.parse().ok())
        {
            self.exit_code = Some(code);
            self.ended_ms = modified_ms(&left_by_agents);
            return;
        }
        let (marks, is_here) = (Marks::read(&self.folder), self.head == os::hostname());
        self.lost_ms = marks.alive.or(marks.lost).and_then(milliseconds);
        self.state = Some(match marks.alive {
            Some(_) if is_here && socket::exists(&self.folder) => {
                // Other hosts then need not wait to find out.
                marks::set_lost(&self.folder);
                State::Lost
            }
            Some(time) => {
                self.heartbeat = Some(time);
                match is_here || self.head.is_empty() {
                    true if self.ranks == 0 && !self.is_damaged => State::Starting,
                    true => State::Running,
                    false => State::Elsewhere,
                }
            }
            None if is_here || self.head.is_empty() || marks.lost.is_some() => State::Lost,
            // Release 0.1.0 has no heartbeat.
            None => State::Elsewhere,
        });
    }

    /// The report in the job's logs. It may be that of an earlier allocation.
    pub fn report(&self) -> Option<Report> {
        serde_json::from_slice(&fs::read(self.logs.as_ref()?.join(REPORT)).ok()?).ok()
    }
}

/// The fields before the place where `text` is cut short. The last is dropped unless a comma
/// follows it, since a number may have lost digits.
fn whole_fields(text: &[u8]) -> Option<Record> {
    let ends = memchr::memmem::rfind_iter(text, ",\n").take(MAX_FIELDS);
    ends.into_iter().find_map(|end| serde_json::from_slice(&[&text[..end], b"}"].concat()).ok())
}

fn modified_ms(path: &Path) -> Option<i64> {
    milliseconds(path.metadata().ok()?.modified().ok()?)
}

pub(super) fn milliseconds(time: SystemTime) -> Option<i64> {
    time.duration_since(UNIX_EPOCH).ok()?.as_millis().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"{"version": 1, "id": "0a1b2c3d", "name": "big", "program": "a, b.py",
        "head": "login", "hosts": "node[0,2]", "ranks": 48, "started_ms": 1000,
        "ended_ms": 9000, "exit_code": 143, "logs": "/logs/one"}"#;

    #[test]
    fn a_record_of_format_1_opens_whole() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(RECORD), TEXT).unwrap();
        let read = serde_json::to_value(Record::read(folder.path().into()).unwrap()).unwrap();
        assert_eq!(read, serde_json::from_str::<serde_json::Value>(TEXT).unwrap());
    }

    #[test]
    fn a_record_that_is_cut_anywhere_keeps_its_id_name_and_exit_code_and_invents_nothing() {
        let store = tempfile::tempdir().unwrap();
        let folder = store.path().join("0a1b2c3d");
        fs::create_dir(&folder).unwrap();
        marks::set_name(&folder, "big");
        marks::set_exited(&folder, 143);
        let whole: Record = serde_json::from_str(TEXT).unwrap();
        let text = serde_json::to_string_pretty(&whole).unwrap();
        let mut programs = 0;
        for length in 0..text.len() {
            fs::write(folder.join(RECORD), &text[..length]).unwrap();
            let read = Record::read(folder.clone()).unwrap();
            assert!(read.is_damaged);
            assert_eq!((&read.id, &read.name), (&whole.id, &whole.name));
            assert_eq!((read.state(), read.exit_code), (State::Ended, Some(143)));
            assert!([0, 48].contains(&read.ranks), "{read:?}");
            assert!(["", "node[0,2]"].contains(&read.hosts.as_str()), "{read:?}");
            programs += usize::from(read.program == whole.program);
        }
        assert_eq!(programs, text.len() - text.find("  \"head").unwrap());
    }
}
