//! The state of a job, as its events so far describe it.

use std::path::PathBuf;

use serde::Serialize;

use super::{Attempt, Event};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Snapshot {
    pub phase: Phase,
    /// The hosts of the latest attempt that started, as a host list.
    pub hosts: String,
    /// How many ranks they run.
    pub ranks: u32,
    /// The attempts that have ended.
    pub attempts: Vec<Attempt>,
    /// The folder of the job's logs.
    pub logs: Option<PathBuf>,
    /// The id of the job that this instance has joined.
    #[serde(skip)]
    pub joined_id: Option<String>,
    /// The ranks that keep their peers waiting, in order.
    #[serde(skip)]
    pub slow: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Starting,
    Queued,
    Running,
    Stopping,
    Ended,
}

impl Snapshot {
    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::Queued => self.phase = Phase::Queued,
            Event::Waiting { .. } => self.phase = Phase::Starting,
            Event::Started { hosts, ranks, .. } => {
                // A quick failure on one host can come before the last host has started.
                if self.phase != Phase::Stopping {
                    self.phase = Phase::Running;
                }
                self.hosts.clone_from(hosts);
                self.ranks = *ranks;
            }
            Event::Stopping { .. } => self.phase = Phase::Stopping,
            Event::Restarting(attempt) => {
                self.phase = Phase::Starting;
                self.slow.clear();
                self.attempts.push(Attempt::clone(attempt));
            }
            Event::Slow(ranks) => {
                self.slow.clone_from(ranks);
                self.slow.sort_unstable();
            }
            Event::Joined(id) => self.joined_id = Some(id.clone()),
            Event::Logs(folder) => self.logs = Some(folder.clone()),
            Event::Ended { report, .. } => {
                self.phase = Phase::Ended;
                self.attempts.clone_from(&report.attempts);
            }
            _ => {}
        }
    }
}
