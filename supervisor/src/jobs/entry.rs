//! A running job's own side of its record.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use launch_runner_core::Error;

use super::{CONTROL, FORMAT, RECORD, Record, STACKS, Store};
use crate::output::logs::write_json;
use crate::{Control, Event, Signal, Supervisor, os};

/// One job in this many tidies the store, so that few pay for it.
const PRUNING_ODDS: u64 = 32;

/// Keeps one job's record up to date, and lets others reach the job until this process ends.
#[derive(Debug)]
pub struct Entry {
    pub(super) record: Record,
}

impl Store {
    /// Makes the record of the job that `supervisor` is about to run.
    pub fn enter(
        &self,
        supervisor: &Supervisor,
        name: Option<&str>,
        program: &str,
    ) -> Result<Entry, Error> {
        let record = Record {
            version: FORMAT,
            id: supervisor.id().to_owned(),
            name: name.map(str::to_owned),
            program: program.to_owned(),
            head: os::hostname(),
            started_ms: os::wall_clock_ms(),
            folder: self.folder.join(supervisor.id()),
            ..Record::default()
        };
        let (entry, control, store) = (Entry { record }, supervisor.control(), self.clone());
        let opened = open_control(&entry.record.folder).and_then(|pipe| {
            std::thread::Builder::new().spawn(move || {
                if os::random().is_multiple_of(PRUNING_ODDS) {
                    store.prune();
                }
                serve(pipe, &control);
            })?;
            entry.save()
        });
        opened.map(|()| entry).map_err(|error| {
            Error::usage(format!("cannot keep a record in {}: {error}", self.folder.display()))
                .hint("set XDG_STATE_HOME to a folder that you can write to")
        })
    }
}

impl Entry {
    /// The job's private folder.
    pub fn folder(&self) -> &Path {
        &self.record.folder
    }

    /// Records what `event` says. A record that cannot be written is no reason to end a job.
    pub fn note(&mut self, event: &Event) {
        match event {
            Event::Logs(folder) => self.record.logs = Some(folder.clone()),
            Event::Started { hosts, ranks, .. } => {
                (self.record.hosts, self.record.ranks) = (hosts.clone(), *ranks)
            }
            Event::Stacks(groups) => return drop(write_json(&self.folder().join(STACKS), groups)),
            _ => return,
        }
        let _ = self.save();
    }

    /// Records the job's end.
    pub fn close(&mut self, exit_code: u8) {
        (self.record.exit_code, self.record.ended_ms) =
            (Some(exit_code), Some(os::wall_clock_ms()));
        let _ = self.save();
    }

    fn save(&self) -> io::Result<()> {
        write_json(&self.folder().join(RECORD), &self.record)
    }
}

fn open_control(folder: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let path = folder.join(CONTROL);
    let name = std::ffi::CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `name` ends in a NUL, and outlives the call.
    if unsafe { libc::mkfifo(name.as_ptr(), 0o600) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // For writing too, so that it does not end when a visitor leaves.
    OpenOptions::new().read(true).write(true).open(path)
}

fn serve(pipe: File, control: &Control) {
    for word in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
        match word.as_slice() {
            b"stop" => control.signal(Signal::Terminate),
            b"stacks" => control.stacks(),
            _ => {}
        }
    }
}
