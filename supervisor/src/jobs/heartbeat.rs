//! Telling whether a head is alive where its socket cannot be reached, as on another host.
//!
//! The head sets the time of a file at every heartbeat. A recent time shows that it is alive. An old
//! one proves nothing, since clocks differ, so a head is lost only once that time has been seen to
//! stand still.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use super::{POLL_INTERVAL, Record, State, marks, scheduled};
use crate::os::{OrLog, signal};

pub const INTERVAL: Duration = Duration::from_secs(2);
/// A heartbeat whose time is this close to the reader's clock needs no second look.
const RECENT: Duration = Duration::from_secs(10);
/// How long any other is watched.
const CONFIRMATION: Duration = Duration::from_secs(6);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The most that one check adds to a silence. A reader that was itself suspended, or waited for the
/// disk, could not have seen a heartbeat meanwhile.
const LONGEST_STALL: Duration = Duration::from_secs(1);

/// Follows the state of one job.
pub struct Watch {
    pub record: Record,
    silence: Duration,
    limit: Duration,
    checked_at: Instant,
}

impl Watch {
    pub fn new(record: Record) -> Self {
        let limit = RECENT + CONFIRMATION;
        Self { record, silence: Duration::ZERO, limit, checked_at: Instant::now() }
    }

    /// Reads the record again if that is due, and says whether the job goes on.
    pub fn goes_on(&mut self) -> bool {
        let elapsed = self.checked_at.elapsed();
        if elapsed >= CHECK_INTERVAL {
            self.checked_at = Instant::now();
            let Some(mut record) = self.record.reread() else { return false };
            scheduled::consult(std::slice::from_mut(&mut record), scheduled::FRESH_TO_FOLLOW);
            let is_silent = record.heartbeat.is_some() && record.heartbeat == self.record.heartbeat;
            self.silence =
                if is_silent { self.silence + elapsed.min(LONGEST_STALL) } else { Duration::ZERO };
            self.record = record;
            // The head of a scheduler's job may be followed by another.
            if self.silence >= self.limit && self.record.scheduled.is_none() {
                marks::set_lost(&self.record.folder);
                self.record.state = Some(State::Lost);
            }
        }
        !self.record.state().is_over()
    }
}

/// A time in the future is from a clock that differs, and is no more recent than one in the past.
pub fn is_recent(heartbeat: SystemTime) -> bool {
    heartbeat.elapsed().unwrap_or_else(|ahead| ahead.duration()) <= RECENT
}

/// Finds out which of the `records` with no recent heartbeat are lost. All are watched at once.
pub fn confirm(records: &mut [Record]) {
    scheduled::consult(records, scheduled::FRESH);
    let is_doubtful = |it: &Record| it.scheduled.is_none() && !it.heartbeat.is_none_or(is_recent);
    let doubtful = records.iter_mut().filter(|record| is_doubtful(record));
    let mut watches: Vec<_> =
        doubtful.map(|it| (Watch { limit: CONFIRMATION, ..Watch::new(it.clone()) }, it)).collect();
    while !watches.is_empty() {
        std::thread::sleep(POLL_INTERVAL);
        watches.retain_mut(|(watch, record)| {
            let is_in_doubt = watch.goes_on() && watch.record.heartbeat == record.heartbeat;
            if !is_in_doubt {
                record.clone_from(&watch.record);
            }
            is_in_doubt
        });
    }
}

/// A shell that keeps the heartbeat going while the head is suspended, since none of its threads
/// can. It ends if the head dies, and resumes the head if the job is asked to stop.
pub struct Substitute(Child);

impl Substitute {
    pub fn start(folder: &Path) -> Option<Self> {
        // Its stdin closes when the head dies, and it then ends its own process group.
        const SCRIPT: &str = r#"while :; do
                touch "$1"; if [ -e "$2" ]; then kill -CONT "$4"; fi; sleep "$3"
            done & read -r _; kill -KILL 0"#;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "launch-heartbeat"]);
        command.args([folder.join(marks::ALIVE), folder.join(marks::STOP)]);
        command.args([INTERVAL.as_secs().to_string(), std::process::id().to_string()]);
        command.current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn().or_log("keep the heartbeat going").map(Self)
    }
}

impl Drop for Substitute {
    fn drop(&mut self) {
        signal::send(-self.0.id().cast_signed(), libc::SIGKILL);
        // The shell leaves the writing to `touch`, so this does not wait for a disk.
        self.0.wait().or_log("wait for the heartbeat's shell");
    }
}
