//! The record of a job that is being submitted, and the files that it will run from.
//!
//! They are in the job's private folder, and are removed when the job ends.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use launch_runner_core::submit::SchedulerJob;
use launch_runner_core::supervision::Supervision;
use launch_runner_core::{Error, Runner, random};

use super::scheduled::{SCHEDULER, Scheduled};
use super::{MESSAGES, RECORD, Record, Store, marks};
use crate::head::SyncFolder;
use crate::os::{OrLog, executable};
use crate::output::logs::{Logs, write_json};

pub(super) const FOLDER: &str = "submission";

/// Where a submitted job's files are, or would be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubmittedFiles {
    /// The job's arguments and variables.
    pub contents: PathBuf,
    /// The copy of this executable.
    pub program: PathBuf,
    /// The copy of the folder that `--sync` names.
    pub code: PathBuf,
    /// Where the head's own output goes.
    pub output: PathBuf,
    /// The copy of a call's input.
    pub input: PathBuf,
}

impl SubmittedFiles {
    fn in_folder(job: &Path) -> Self {
        let own = job.join(FOLDER);
        Self {
            contents: own.join("contents"),
            program: own.join("launch"),
            code: own.join("code"),
            output: job.join(MESSAGES),
            input: own.join("input"),
        }
    }
}

/// The record of a job that no scheduler has accepted yet. Dropping it removes the job's folder.
#[derive(Debug)]
pub struct Draft {
    folder: PathBuf,
    logs: Option<PathBuf>,
    is_accepted: bool,
}

impl Store {
    /// A random id for a new job.
    pub fn new_id() -> String {
        random::job_id()
    }

    /// The places of the files of the job `id`.
    pub fn submitted_files(&self, id: &str) -> SubmittedFiles {
        SubmittedFiles::in_folder(&self.folder.join(id))
    }

    /// Makes the record of a job that is about to be submitted, and its folder of logs.
    pub fn draft(
        &self,
        id: &str,
        name: Option<&str>,
        program: &str,
        log_dir: Option<&Path>,
    ) -> Result<Draft, Error> {
        let folder = self.folder.join(id);
        let mut builder = DirBuilder::new();
        let made = builder.mode(0o700).recursive(true).create(&self.folder);
        made.and_then(|()| builder.recursive(false).create(&folder))
            .map_err(|error| self.cannot_keep_a_record(&error))?;
        let mut draft = Draft { folder, logs: None, is_accepted: false };
        draft.logs = Some(Logs::create(log_dir.unwrap_or(&draft.folder), id)?.folder);
        let record = Record { logs: draft.logs.clone(), ..Record::new(id, name, program) };
        if let Some(name) = name {
            marks::set_name(&draft.folder, name);
        }
        // Until the scheduler's id is known, the record is like that of any job that is starting.
        (marks::set_alive(&draft.folder))
            .and_then(|()| File::create(draft.folder.join(MESSAGES)))
            .and_then(|_| write_json(&draft.folder.join(RECORD), &record))
            .map_err(|error| self.cannot_keep_a_record(&error))?;
        Ok(draft)
    }
}

impl Draft {
    /// Stores `contents`, this executable, a call's input and what `--sync` would copy.
    pub fn keep(&self, contents: &[u8], settings: &Supervision) -> Result<(), Error> {
        let files = SubmittedFiles::in_folder(&self.folder);
        let create =
            |path, mode| File::options().write(true).create_new(true).mode(mode).open(path);
        let write = || {
            DirBuilder::new().mode(0o700).create(self.folder.join(FOLDER))?;
            create(&files.contents, 0o600)?.write_all(contents)?;
            if let Some(call) = &settings.call {
                io::copy(&mut File::open(&call.input)?, &mut create(&files.input, 0o600)?)?;
            }
            let mut program = create(&files.program, 0o700)?;
            io::copy(&mut File::open(executable::own_contents()?)?, &mut program)?;
            // NFS reports a full quota only now.
            program.sync_all()
        };
        write().map_err(|error: io::Error| {
            Error::usage(format!("cannot store the job in {}: {error}", self.folder.display()))
                .hint("make room there, or set XDG_STATE_HOME to another folder that nodes share")
        })?;
        settings.sync.as_ref().map_or(Ok(()), |root| SyncFolder::copy(root, &files.code))
    }

    /// Records that `runner` has submitted the job as `job`.
    pub fn accept(mut self, runner: &dyn Runner, job: SchedulerJob) -> io::Result<()> {
        let is_remote = runner.capabilities().submits_remotely;
        let scheduled = Scheduled { launcher: runner.name().to_owned(), job, is_remote };
        write_json(&self.folder.join(SCHEDULER), &scheduled)?;
        self.is_accepted = true;
        marks::clear_alive(&self.folder);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_accepted {
            self.logs.as_ref().map(fs::remove_dir).transpose().or_log("remove the folder of logs");
            fs::remove_dir_all(&self.folder).or_log("remove the record of a job that never ran");
        }
    }
}

/// NFS cannot remove a folder with a program that is running, so the secrets go first.
pub(super) fn remove(job: &Path) {
    let files = SubmittedFiles::in_folder(job);
    fs::remove_file(files.contents).or_log("remove a job's arguments and variables");
    fs::remove_file(files.input).or_log("remove a job's function and its arguments");
    fs::remove_dir_all(files.code).or_log("remove a job's code");
    fs::remove_dir_all(job.join(FOLDER)).or_log("remove a job's files");
}
