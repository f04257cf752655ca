//! Records of a user's jobs, and reaching a running one from another terminal or host.
//!
//! Each job has a private folder, with `record.json` and a Unix socket that its head listens on. On
//! the head's own host, a job is running exactly while that socket accepts connections. Other hosts
//! share only plain files, and go by the head's heartbeat. No process id is kept, so a stale record
//! can never lead to an unrelated process. A job that a scheduler holds may have no head at all.

mod allocation;
mod attempts;
mod detach;
mod entry;
mod gaps;
mod heartbeat;
mod mailbox;
mod marks;
mod messages;
mod named_pipe;
mod record;
mod remote;
mod remote_output;
mod replay;
mod requests;
mod restart;
mod scheduled;
mod socket;
mod stamps;
mod status;
mod submission;
mod tail;

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::env::Environment;

pub use self::allocation::Terms;
pub use self::attempts::AttemptStatus;
pub use self::detach::{Detached, Terminal, detach};
pub use self::entry::Entry;
pub use self::messages::note_message_time;
pub use self::record::{Record, State};
pub use self::remote::{PROGRAM, RELAY_FLAG};
pub use self::remote_output::{PREFIX, REPORT_MARK};
pub use self::replay::Selection;
pub use self::requests::Stacks;
use self::scheduled::Backends;
pub use self::scheduled::FindRunner;
pub use self::status::{Details, Status};
pub use self::submission::{Draft, SubmittedFiles};
pub use crate::head::{pack, unpack};
pub use crate::model::{RankStatus, units};
pub use crate::os::wall_clock_ms;
use crate::os::{self, OrLog};

const FORMAT: u32 = 1;
const RECORD: &str = "record.json";
/// The exit code of a job whose head the scheduler killed, as its agents wrote it.
const EXIT_CODE: &str = "exit-code";
/// What the head of a detached job would have printed on stderr.
const MESSAGES: &str = "messages";
/// What the ranks of a detached or submitted call have returned.
const RESULTS: &str = "results";
/// How many records of ended jobs are kept, besides those that hold logs.
const RECORDS_KEPT: usize = 100;
/// How long the record of a lost job is kept in any case, since its head may only be stopped.
const LOST_KEPT_MS: i64 = 7 * 24 * 60 * 60 * 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The folder of one user's records.
#[derive(Clone, Debug)]
pub struct Store {
    folder: PathBuf,
    backends: Backends,
}

impl Store {
    /// The store of the user who has this environment, under `XDG_STATE_HOME` or `HOME`.
    pub fn of_user(env: &Environment) -> Result<Self, Error> {
        let folder = |name| env.get(OsStr::new(name)).map(Path::new).filter(|it| it.is_absolute());
        let state = folder("XDG_STATE_HOME").map(Path::to_owned);
        let state = state.or_else(|| Some(folder("HOME")?.join(".local/state")));
        let state = state
            .ok_or(Error::usage("there is nowhere to keep records of jobs").hint("set HOME"))?;
        Ok(Self { folder: state.join("launch/jobs"), backends: Backends::default() })
    }

    /// Lets the records ask the schedulers that hold their jobs, through the backends of `find`.
    #[must_use]
    pub fn with_backends(self, find: FindRunner) -> Self {
        Self { backends: Backends(Some(find)), ..self }
    }

    /// Where the results of the job `id` are kept, if it is a call that outlives its caller.
    pub fn results_file(&self, id: &str) -> PathBuf {
        self.folder.join(id).join(RESULTS)
    }

    /// Every record, with the newest first. It takes a few seconds the first time that a job on
    /// another host is found to be lost.
    pub fn list(&self) -> Vec<Record> {
        let mut records = self.read_all();
        heartbeat::confirm(&mut records);
        records
    }

    /// The job with this name, or whose id starts so. Of those with one name, a running one is
    /// meant, and else the newest.
    pub fn find(&self, text: &str) -> Result<Record, Error> {
        let (mut named, mut found): (Vec<_>, Vec<_>) =
            self.read_all().into_iter().partition(|record| record.name.as_deref() == Some(text));
        let is_meant = |id: &str| !text.is_empty() && id.starts_with(text);
        found.retain(|record| is_meant(&record.id) || is_meant(record.own_id()));
        let is_name = !named.is_empty();
        heartbeat::confirm(if is_name { &mut named } else { &mut found });
        if let Some(newest) = named.first().cloned() {
            found = named.iter().filter(|record| !record.state().is_over()).cloned().collect();
            // A head of release 0.1.0 on another host may have been dead for months.
            if found.iter().any(Record::is_known_to_run) {
                found.retain(Record::is_known_to_run);
            } else {
                found = named.into_iter().filter(|record| record.id == newest.id).collect();
            }
        }
        // The instances of a joined job share its id. This host's is meant, and else the head's.
        if found.iter().all(|record| record.id == found[0].id) {
            // Only the head's record of a job that is requeued has all its allocations.
            found.sort_by_key(|it| {
                (it.scheduled.is_none(), it.head != os::hostname(), it.member_id.is_some())
            });
            found.truncate(1);
        }
        match found.as_slice() {
            [record] => Ok(record.clone()),
            [] => {
                Err(Error::usage(format!("there is no job {text:?}"))
                    .hint("`launch ps` lists them"))
            }
            several => {
                let ids: Vec<_> = several.iter().map(Record::own_id).collect();
                let hint = if is_name { "give an id" } else { "give the whole id" };
                Err(Error::usage(format!("{text:?} could mean {}", ids.join(" or ")))
                    .hint(format!("{hint}; `launch stop` takes several")))
            }
        }
    }

    /// The jobs with this name that are known to run. It never waits for a heartbeat.
    pub fn running_as(&self, name: &str) -> Vec<Record> {
        let mut records = self.read_all();
        records.retain(|it| it.name.as_deref() == Some(name));
        scheduled::consult(&mut records, scheduled::FRESH);
        records.retain(|it| {
            it.is_known_to_run()
                && (it.scheduled.is_some() || it.heartbeat.is_none_or(heartbeat::is_recent))
        });
        records
    }

    fn read_all(&self) -> Vec<Record> {
        let folders = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut records: Vec<_> = folders.filter_map(|it| Record::read(it.path())).collect();
        records.iter_mut().for_each(|record| record.backends = self.backends);
        records.sort_by_key(|record| Reverse(record.started_ms));
        records
    }

    /// Removes the records that ended longest ago, but none that has a job's logs in its folder.
    fn prune(&self) {
        let mut records = self.read_all();
        records.retain(|it| it.state().is_over() && !it.folder.join(MESSAGES).exists());
        records.sort_by_key(|record| Reverse(record.last_seen_ms()));
        let long_ago = os::wall_clock_ms() - LOST_KEPT_MS;
        for record in records.iter().skip(RECORDS_KEPT) {
            if record.state() == State::Ended || record.last_seen_ms() < long_ago {
                fs::remove_dir_all(&record.folder).or_log("remove an old record");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_keeps_the_jobs_that_ended_last() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store { folder: folder.path().to_owned(), backends: Backends::default() };
        for number in 0..=RECORDS_KEPT {
            let ended = if number == 0 { 1000 } else { number };
            let record = serde_json::json!({
                "id": number.to_string(), "started_ms": number, "ended_ms": ended, "exit_code": 0
            });
            let job = folder.path().join(number.to_string());
            fs::create_dir(&job).unwrap();
            fs::write(job.join(RECORD), record.to_string()).unwrap();
        }
        store.prune();
        assert_eq!(store.list().len(), RECORDS_KEPT);
        assert!(!folder.path().join("1").exists());
    }
}
