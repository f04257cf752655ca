//! What a job's folder keeps of its attempts, so that they are known without its head or its logs.
//!
//! The file has a line of JSON when an attempt starts, and another when it ends. It is only ever
//! appended to, so a job that restarts often pays no more for each restart.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use launch_runner_core::hostlist::fold;
use serde::{Deserialize, Serialize};

use crate::model::{Attempt, Event, Outcome, Reason, TimeAccount};
use crate::os::{self, OrLog};
use crate::output::logs::end_last_line;

const ATTEMPTS: &str = "attempts";

/// An attempt, without the ranks' output and stacks, which may hold secrets. What is not known, or
/// not known yet, is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AttemptStatus {
    /// How many came before it.
    pub number: u32,
    /// The id of the scheduler's job that it ran in.
    pub scheduler_job: Option<String>,
    /// Its hosts.
    pub host_list: String,
    /// How many ranks they ran.
    pub ranks: u32,
    /// When it began, in milliseconds since 1970.
    pub started_ms: Option<i64>,
    /// When it ended.
    pub ended_ms: Option<i64>,
    /// How long it took.
    pub seconds: Option<f64>,
    /// What ended it.
    pub outcome: Option<Outcome>,
    /// Who stopped it.
    pub reason: Option<Reason>,
    /// The exit code that goes with its outcome.
    pub exit_code: Option<u8>,
    /// Why it ended, in one line.
    pub summary: Option<String>,
    /// The rank at fault.
    pub culprit_rank: Option<u32>,
    /// The host of the process at fault.
    pub culprit_host: Option<String>,
    /// What the ranks' collectives said about a hang.
    pub verdict: Option<String>,
    /// Where its time went.
    pub time: Option<TimeAccount>,
}

impl AttemptStatus {
    /// An attempt that has ended.
    pub fn ended(attempt: &Attempt) -> Self {
        let culprit = attempt.culprit.as_ref();
        Self {
            ended_ms: attempt.ended_ms,
            seconds: Some(attempt.seconds),
            outcome: Some(attempt.outcome),
            reason: attempt.reason,
            exit_code: Some(attempt.exit_code),
            summary: Some(attempt.headline()),
            culprit_rank: culprit.and_then(|culprit| culprit.rank),
            culprit_host: culprit.map(|culprit| culprit.host.clone()),
            verdict: attempt.verdict.clone(),
            ..Self::running(attempt)
        }
    }

    pub(super) fn running(attempt: &Attempt) -> Self {
        Self {
            number: attempt.number,
            scheduler_job: attempt.scheduler_job.clone(),
            host_list: fold(&attempt.hosts),
            ranks: attempt.ranks,
            started_ms: attempt.started_ms,
            time: attempt.time,
            ..Self::default()
        }
    }

    /// An attempt whose ranks have started just now.
    pub fn started(number: u32, host_list: &str, ranks: u32) -> Self {
        let (host_list, started_ms) = (host_list.to_owned(), Some(os::wall_clock_ms()));
        Self { number, host_list, ranks, started_ms, ..Self::default() }
    }
}

pub struct Writer {
    path: PathBuf,
    ended: BTreeSet<u32>,
    /// The last write failed, so the file may end within a line.
    is_torn: bool,
}

impl Writer {
    pub fn new(folder: &Path) -> Self {
        let path = folder.join(ATTEMPTS);
        // An earlier head of the job may have been killed within a line.
        let is_torn = path.exists() && end_last_line(&path).or_log("end a line").is_none();
        let ended = read(folder).into_iter().filter(|attempt| attempt.outcome.is_some());
        Self { path, ended: ended.map(|attempt| attempt.number).collect(), is_torn }
    }

    pub fn end_all(&mut self, attempts: &[Attempt]) {
        attempts.iter().for_each(|attempt| self.end(attempt));
    }

    pub fn on_event(&mut self, event: &Event) {
        match event {
            Event::Started { attempt, hosts, ranks } => {
                self.append(&AttemptStatus::started(*attempt, hosts, *ranks));
            }
            Event::Restarting(attempt) => self.end(attempt),
            Event::Ended { report, .. } => self.end_all(&report.attempts),
            _ => {}
        }
    }

    fn end(&mut self, attempt: &Attempt) {
        if !self.ended.contains(&attempt.number) && self.append(&AttemptStatus::ended(attempt)) {
            self.ended.insert(attempt.number);
        }
    }

    fn append(&mut self, attempt: &AttemptStatus) -> bool {
        let write = || -> io::Result<()> {
            let start = if self.is_torn { "\n" } else { "" };
            let line = format!("{start}{}\n", serde_json::to_string(attempt)?);
            File::options().append(true).create(true).open(&self.path)?.write_all(line.as_bytes())
        };
        self.is_torn = write().or_log("record an attempt").is_none();
        !self.is_torn
    }
}

/// The last whole line about each attempt, in order.
pub fn read(folder: &Path) -> Vec<AttemptStatus> {
    let text = fs::read(folder.join(ATTEMPTS)).unwrap_or_default();
    let lines = text.split(|byte| *byte == b'\n');
    let attempts = lines.filter_map(|line| serde_json::from_slice::<AttemptStatus>(line).ok());
    let mut latest = BTreeMap::new();
    for attempt in attempts {
        latest.insert(attempt.number, attempt);
    }
    latest.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Exit;

    #[test]
    fn a_file_that_is_cut_anywhere_gives_its_whole_lines_and_never_a_ranks_words() {
        let folder = tempfile::tempdir().unwrap();
        let culprit = Exit { rank: Some(1), last_words: "hunter2".into(), ..Exit::default() };
        let failed =
            Attempt { outcome: Outcome::Failed, culprit: Some(culprit), ..Attempt::default() };
        let mut writer = Writer::new(folder.path());
        writer.on_event(&Event::Started { attempt: 0, hosts: "a".into(), ranks: 2 });
        writer.on_event(&Event::Restarting(Box::new(failed)));
        writer.on_event(&Event::Started { attempt: 1, hosts: "a".into(), ranks: 2 });
        let text = fs::read_to_string(&writer.path).unwrap();
        assert!(!text.contains("hunter2"));
        let mut seen = Vec::new();
        for length in 0..=text.len() {
            fs::write(&writer.path, &text[..length]).unwrap();
            seen.push(Vec::from_iter(read(folder.path()).into_iter().map(|it| it.outcome)));
        }
        seen.dedup();
        let failed = Some(Outcome::Failed);
        assert_eq!(seen, [vec![], vec![None], vec![failed], vec![failed, None]]);
    }
}
