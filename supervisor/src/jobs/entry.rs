//! A running job's own side of its record.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use launch_runner_core::Error;

use super::allocation::Tenancy;
use super::heartbeat::{self, Substitute};
use super::marks::{self, Marks};
use super::{EXIT_CODE, MESSAGES, RECORD, Record, Store, attempts, socket};
use crate::head::{Allocation, Control};
use crate::model::{Event, Signal};
use crate::os::{self, OrLog};
use crate::output::logs::write_json;

/// One job in this many removes old records, so that few jobs pay for it.
const PRUNING_ODDS: u64 = 32;

/// Keeps one job's record up to date. Other processes can reach the job until this process exits.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(super) id: String,
    folder: PathBuf,
    record: Arc<Mutex<Record>>,
    control: Control,
    warning: Option<String>,
    pub(super) tenancy: Option<Tenancy>,
    /// The job goes on without this process, which therefore must leave its folder alone.
    has_left: Arc<AtomicBool>,
}

impl Store {
    /// Makes the record of a job that is about to run.
    pub fn enter(
        &self,
        id: &str,
        control: Control,
        name: Option<&str>,
        program: &str,
    ) -> Result<Entry, Error> {
        self.open(Record::new(id, name, program), control, None)
    }

    pub(super) fn cannot_keep_a_record(&self, error: &io::Error) -> Error {
        tracing::warn!(%error, "cannot keep a record of the job");
        Error::usage(format!("cannot keep a record in {}: {error}", self.folder.display()))
            .hint("set XDG_STATE_HOME to a folder that you can write to")
    }

    pub(super) fn open(
        &self,
        record: Record,
        control: Control,
        tenancy: Option<Tenancy>,
    ) -> Result<Entry, Error> {
        let (id, name) = (record.id.clone(), record.name.clone());
        let (folder, record) = (self.folder.join(&id), Arc::new(Mutex::new(record)));
        let has_left = Arc::default();
        let mut entry = Entry { id, folder, record, control, warning: None, tenancy, has_left };
        entry.create(name.as_deref()).map_err(|error| self.cannot_keep_a_record(&error))?;
        if os::random().is_multiple_of(PRUNING_ODDS) {
            let store = self.clone();
            std::thread::Builder::new().spawn(move || store.prune()).or_log("remove old records");
        }
        Ok(entry)
    }
}

impl Entry {
    /// The marks alone let the job be listed and stopped, so it can do without the rest.
    fn create(&mut self, name: Option<&str>) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let place = self.folder.display();
        match socket::bind(&self.folder) {
            Ok(listener) => {
                let control = self.control.clone();
                std::thread::Builder::new().spawn(move || socket::serve(&listener, &control))?;
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            Err(error) => {
                self.warning = Some(format!(
                    "`launch stacks` will not work, since {place} cannot hold a socket: {error}"
                ));
            }
        }
        marks::set_alive(&self.folder)?;
        if let Some(name) = name {
            marks::set_name(&self.folder, name);
        }
        let written = write_json(&self.folder.join(RECORD), &*self.record());
        if let Err(error) = written {
            self.warning = Some(format!("the job's record in {place} is incomplete: {error}"));
        }
        let (entry, folder) = (self.clone(), self.folder.clone());
        std::thread::Builder::new().spawn(move || entry.keep_alive())?;
        os::suspension::before_each(move || Substitute::start(&folder));
        Ok(())
    }

    /// Runs on a thread of its own, so that nothing else waits for the disk.
    fn keep_alive(&self) {
        let mut is_stopping = false;
        loop {
            std::thread::sleep(heartbeat::INTERVAL);
            let marks = Marks::read(&self.folder);
            if self.is_replaced(&marks) {
                return self.control.stop(Signal::Terminate);
            }
            if !is_stopping && marks.is_stop_requested {
                is_stopping = true;
                self.control.stop(Signal::Terminate);
            }
            let record = self.record();
            if record.exit_code.is_some() || self.has_left.load(Ordering::Relaxed) {
                return;
            }
            marks::set_alive(&self.folder).or_log("write the heartbeat");
            // The disk may have been full, or the file damaged.
            let saved = fs::read(self.folder.join(RECORD)).unwrap_or_default();
            if serde_json::from_slice(&saved).ok().as_ref() != Some(&*record) {
                self.write(&record).or_log("repair the job's record");
            }
        }
    }

    fn is_replaced(&self, marks: &Marks) -> bool {
        self.tenancy.as_ref().is_some_and(|tenancy| tenancy.is_replaced(marks))
    }

    /// Whether the job's folder is still this process's to write to.
    pub(super) fn is_current(&self) -> bool {
        !self.has_left.load(Ordering::Relaxed)
            && (self.tenancy.is_none() || !self.is_replaced(&Marks::read(&self.folder)))
    }

    /// No heartbeat is written once this has returned.
    pub(super) fn stop_the_heartbeat(&self) {
        let _record = self.record();
        self.has_left.store(true, Ordering::Relaxed);
    }

    pub(crate) fn allocation(&self) -> Option<Arc<Allocation>> {
        self.tenancy.as_ref().map(|tenancy| Arc::clone(&tenancy.allocation))
    }

    pub(crate) fn logs(&self) -> Option<PathBuf> {
        self.record().logs.clone()
    }

    /// What the record lacks, though the job can run.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// The job's private folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where the job's agents leave its exit code if the scheduler kills its head.
    pub fn exit_code_file(&self) -> PathBuf {
        self.folder.join(EXIT_CODE)
    }

    /// Opens the file that stands in for stderr in a detached job, for appending.
    pub fn open_messages(&self) -> io::Result<File> {
        File::options().append(true).create(true).open(self.folder.join(MESSAGES))
    }

    /// A subscriber that keeps the record up to date.
    pub fn subscriber(&self) -> impl FnMut(Event) + Send + 'static {
        let (entry, mut attempts) = (self.clone(), attempts::Writer::new(&self.folder));
        move |event| {
            let is_recorded = matches!(
                event,
                Event::Logs(_)
                    | Event::Joined(_)
                    | Event::Started { .. }
                    | Event::Restarting(_)
                    | Event::Ended { .. }
            );
            if !is_recorded || !entry.is_current() {
                return;
            }
            attempts.on_event(&event);
            if matches!(event, Event::Logs(_) | Event::Joined(_) | Event::Started { .. }) {
                entry.save(None);
            }
        }
    }

    /// Records the job's end. `launch logs -f` returns when it sees this, so call it only after the
    /// last output has been written. In an allocation, that is left to
    /// [`leave_allocation`](Self::leave_allocation).
    pub fn close(&self, exit_code: u8) {
        if self.tenancy.is_none() {
            self.record_the_end(exit_code);
        }
    }

    pub(super) fn record_the_end(&self, exit_code: u8) {
        // NFS sends a file's data to the server when any descriptor of it is closed.
        drop(File::options().append(true).open(self.folder.join(MESSAGES)));
        self.save(Some(exit_code));
        marks::set_exited(&self.folder, exit_code);
    }

    /// Writes the head's current snapshot into the record. A record that cannot be written is no
    /// reason to end a job.
    pub(super) fn save(&self, exit_code: Option<u8>) {
        let mut record = self.record();
        let snapshot = self.control.snapshot();
        if let Some(id) = snapshot.joined_id.filter(|id| *id != self.id) {
            record.id = id;
            record.member_id = Some(self.id.clone());
        }
        record.hosts = snapshot.hosts;
        record.ranks = snapshot.ranks;
        record.logs = snapshot.logs.or(record.logs.take());
        if exit_code.is_some() {
            record.exit_code = exit_code;
            record.ended_ms = Some(os::wall_clock_ms());
        }
        self.write(&record).or_log("write the job's record");
    }

    /// A full disk has no room for a new file, but the old one can usually be overwritten.
    fn write(&self, record: &Record) -> io::Result<()> {
        let path = self.folder.join(RECORD);
        write_json(&path, record).or_else(|_| {
            let text = serde_json::to_string_pretty(record)? + "\n";
            let mut file = File::options().write(true).open(&path)?;
            file.write_all(text.as_bytes())?;
            file.set_len(text.len() as u64)
        })
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
