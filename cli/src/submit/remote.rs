//! A submitted job on hosts that share no folder with its caller.
//!
//! Every host runs the whole command line, and they join one another. A host's exit code tells the
//! scheduler whether to replace that host, and the job's own result is in the head's last line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use launch_plan::{Caller, Request};
use launch_runner_core::submit::REPLACE_ME;
use launch_runner_core::{Error, escape};
use launch_supervisor::jobs::{self, PREFIX, REPORT_MARK};
use launch_supervisor::{Outcome, Reason, Report};
use serde::{Deserialize, Serialize};

use crate::console;

/// The most that `--sync` may copy. The scheduler keeps it in its own database.
const MAX_CODE_BYTES: u64 = 8 << 20;
/// An elastic job loses hosts without using restarts, so each of them can be replaced this often.
const ELASTIC_REPLACEMENTS: u32 = 10;
/// Time in the scheduler's queue cannot be told from any other wait, so the limit is a week.
const START_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// The job's end deletes the hosts that still run, with their output. So the other hosts exit before
/// the head, and one that has an error of its own gives the head time to report that.
const HEAD_DELAY: Duration = Duration::from_secs(3);
const OWN_ERROR_DELAY: Duration = Duration::from_secs(10);
/// The exit code of a process that SIGKILL has ended.
const KILLED: u8 = 137;

/// What such a job needs besides its command line.
#[derive(Clone, Serialize, Deserialize)]
pub struct Remote {
    /// How the hosts reach the first one, if they cannot tell by themselves.
    pub first_host: Option<String>,
    /// The folder that `--sync` names.
    code: Option<Vec<u8>>,
}

impl Remote {
    pub fn new(request: &Request, first_host: Option<String>) -> Result<Self, Error> {
        let pack = |root| jobs::pack(root, MAX_CODE_BYTES);
        Ok(Self { first_host, code: request.supervision.sync.as_deref().map(pack).transpose()? })
    }

    /// Writes the job's code into `folder`.
    pub fn unpack(&self, folder: &Path) -> Result<(), Error> {
        self.code.as_ref().map_or(Ok(()), |code| jobs::unpack(code, folder))
    }

    /// Makes `request` this host's part of the job.
    pub fn adapt(&self, request: &mut Request, caller: &Caller) {
        request.launcher = None;
        request.join_platform();
        request.master_addr = request.master_addr.take().or(self.first_host.clone());
        if request.cwd.is_none() && request.supervision.sync.is_none() && !caller.cwd.is_dir() {
            request.cwd = std::env::current_dir().ok();
        }
        request.color = Some(false);
        let settings = &mut request.supervision;
        settings.nodes.get_or_insert(1..=1);
        settings.start_timeout.get_or_insert(START_TIMEOUT);
        (settings.prefix, settings.show) = (Some(PREFIX.to_owned()), None);
        settings.stack_hook = true;
    }
}

/// How often the scheduler may replace each host. The job's own count of restarts should end it first.
pub fn replacements(request: &Request) -> u32 {
    let settings = &request.supervision;
    let is_elastic = settings.nodes.as_ref().is_some_and(|nodes| nodes.start() < nodes.end());
    match settings.max_restarts.min(i32::MAX as u32 / 2) {
        restarts if is_elastic => restarts + ELASTIC_REPLACEMENTS,
        0 => 0,
        restarts => restarts + 1,
    }
}

/// Whether the caller's variable may replace a host's own.
pub fn may_set(name: &OsString) -> bool {
    // The host's records and caches must be where it can write.
    name != "XDG_STATE_HOME" && name != "XDG_CACHE_HOME"
}

/// A folder for caches, if the image has no home folder that can be written to.
pub fn other_cache() -> Option<OsString> {
    let usual = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let usual = usual.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let is_usable = usual.is_some_and(|it| std::fs::create_dir_all(it.join("launch")).is_ok());
    std::env::var_os("XDG_STATE_HOME").filter(|_| !is_usable)
}

/// Gives the code with which this host exits after `report`, once it is time to.
pub fn leave(report: &Report, request: &Request) -> u8 {
    let join = request.supervision.join.as_ref();
    let is_head = join.is_none_or(|join| join.lead == Some(true));
    let code = exit_code(report, is_head, replacements(request) > 0);
    if is_head && code != REPLACE_ME {
        let report = escape::json(&serde_json::json!(report).to_string());
        console::write_stderr(&format!("{REPORT_MARK}{report}\n"));
        std::thread::sleep(if join.is_some() { HEAD_DELAY } else { Duration::ZERO });
    } else if code != 0 && code != REPLACE_ME {
        std::thread::sleep(OWN_ERROR_DELAY);
    }
    code
}

fn exit_code(report: &Report, is_head: bool, can_be_replaced: bool) -> u8 {
    let Some(last) = report.attempts.last() else { return report.exit_code };
    let is_cancelled = last.outcome == Outcome::Cancelled;
    let was_evicted = is_cancelled && last.reason != Some(Reason::Stop);
    // A report of this host's own has one attempt, with no ranks.
    let has_run = report.attempts.iter().any(|attempt| attempt.ranks > 0);
    let has_lost_the_head = !is_head && !has_run && last.outcome == Outcome::HostLost;
    match report.exit_code {
        _ if can_be_replaced && (was_evicted || has_lost_the_head) => REPLACE_ME,
        // The head's code alone decides the job's.
        _ if !is_head && (has_run || is_cancelled) => 0,
        REPLACE_ME | KILLED => 1,
        code => code,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The exit codes of the head and of another host, with and without replacements.
    fn codes(exit_code: u8, attempt: serde_json::Value) -> [u8; 4] {
        let report =
            json!({"version": 1, "job_id": "", "exit_code": exit_code, "attempts": [attempt]});
        let report = serde_json::from_value(report).unwrap();
        [(true, true), (false, true), (true, false), (false, false)]
            .map(|(is_head, can_be_replaced)| super::exit_code(&report, is_head, can_be_replaced))
    }

    #[test]
    fn a_host_asks_to_be_replaced_only_if_the_job_has_not_ended() {
        let evicted = json!({"outcome": "cancelled", "reason": "signal", "ranks": 2});
        assert_eq!(codes(143, evicted), [REPLACE_ME, REPLACE_ME, 143, 0]);
        let stopped = json!({"outcome": "cancelled", "reason": "stop", "ranks": 2});
        assert_eq!(codes(143, stopped), [143, 0, 143, 0]);
        assert_eq!(codes(125, json!({"outcome": "host_lost"}))[1], REPLACE_ME);
        assert_eq!(codes(125, json!({"outcome": "host_lost", "ranks": 2})), [125, 0, 125, 0]);
        assert_eq!(codes(127, json!({"outcome": "error"})), [127; 4]);
        for code in [REPLACE_ME, KILLED] {
            assert_eq!(codes(code, json!({"outcome": "failed", "ranks": 2})), [1, 0, 1, 0]);
        }
    }
}
