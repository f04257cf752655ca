//! The empty files in a job's folder, whose names and times say how the job stands.
//!
//! They need no space, so they can be written on a full disk, and they cannot be cut short.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

use crate::os::OrLog;

/// The head sets its time at every heartbeat.
pub const ALIVE: &str = "alive";
/// Asks the head to stop the job.
pub const STOP: &str = "stop";
/// What a reader renames [`ALIVE`] to when the head is gone. A later heartbeat overrules it.
const LOST: &str = "lost";
const EXITED: &str = "exited.";
const NAME: &str = "name.";
const ALLOCATION: &str = "allocation.";

#[derive(Default)]
pub struct Marks {
    pub alive: Option<SystemTime>,
    /// The time of the last heartbeat of a head that was found to be gone.
    pub lost: Option<SystemTime>,
    pub exit: Option<(u8, SystemTime)>,
    pub name: Option<String>,
    pub is_stop_requested: bool,
    /// The number of the latest allocation in which a head has run.
    pub allocation: Option<u32>,
}

impl Marks {
    /// NFS checks its caches when a folder or a file is opened, and not when a path is only looked
    /// up. So this lists the folder, and opens each mark for its time.
    pub fn read(folder: &Path) -> Self {
        let mut marks = Self::default();
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let time = || File::open(entry.path()).ok()?.metadata().ok()?.modified().ok();
            match entry.file_name().to_str().unwrap_or_default() {
                ALIVE => marks.alive = time(),
                LOST => marks.lost = time(),
                STOP => marks.is_stop_requested = true,
                other => {
                    if let Some(code) = other.strip_prefix(EXITED) {
                        marks.exit = code.parse().ok().zip(time());
                    } else if let Some(name) = other.strip_prefix(NAME) {
                        marks.name = Some(name.to_owned());
                    } else if let Some(number) = other.strip_prefix(ALLOCATION) {
                        marks.allocation = marks.allocation.max(number.parse().ok());
                    }
                }
            }
        }
        marks
    }
}

pub fn set_alive(folder: &Path) -> io::Result<()> {
    let file = File::options().append(true).create(true).open(folder.join(ALIVE))?;
    // With "now" in place of a time, NFS uses the server's clock.
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    Ok(rustix::fs::futimens(file, &Timestamps { last_access: now, last_modification: now })?)
}

pub fn clear_alive(folder: &Path) {
    fs::remove_file(folder.join(ALIVE)).or_log("remove the heartbeat");
}

/// Says whether this process is the first to claim the allocation with this number.
pub fn claim_allocation(folder: &Path, number: u32) -> io::Result<bool> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    match File::create_new(folder.join(format!("{ALLOCATION}{number}"))) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        created => created.map(|_| true),
    }
}

pub fn set_lost(folder: &Path) {
    fs::rename(folder.join(ALIVE), folder.join(LOST)).or_log("mark a job as lost");
}

/// It renames a mark that is there, since a full disk may have no room for another file.
pub fn set_exited(folder: &Path, code: u8) {
    set_alive(folder).or_log("set the time of the job's end");
    let rename = |from| fs::rename(folder.join(from), folder.join(format!("{EXITED}{code}")));
    rename(ALIVE).or_else(|_| rename(LOST)).or_log("mark the job as ended");
}

pub fn set_name(folder: &Path, name: &str) {
    if !name.contains('/') {
        File::create(folder.join(format!("{NAME}{name}"))).or_log("mark the job's name");
    }
}

pub fn request_stop(folder: &Path) -> io::Result<()> {
    File::create(folder.join(STOP)).map(drop)
}
