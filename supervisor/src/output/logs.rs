//! A job's folder of logs: a file for each process and attempt, their order, and the report.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use launch_runner_core::Error;
use rustix::process::{Resource, getrlimit};

use super::OutputSource;
use crate::model::{Report, Stream};
use crate::os::{self, OrLog};

/// Lists the pieces of output as they came, one to a line: `FILE OFFSET LENGTH out|err HOST`.
pub const INDEX: &str = "index";
/// Says when the pieces came, in lines of `OFFSET MILLISECONDS`. A time holds from that offset of the
/// index on. It is a file apart, so that the index stays as older releases read it.
pub const TIMES: &str = "times";
pub const REPORT: &str = "report.json";
/// An empty file that says that some output could not be written. It needs no space on a full disk.
pub const INCOMPLETE: &str = "incomplete";
/// Logs may take one in this many of the process's open files. The agents' connections need more.
const FILE_LIMIT_SHARE: u64 = 3;

/// One line of the index.
pub struct IndexEntry<'a> {
    pub file: &'a str,
    pub offset: u64,
    pub length: u64,
    pub stream: Stream,
    pub host: &'a str,
}

impl<'a> IndexEntry<'a> {
    /// The attempt that wrote it.
    pub fn attempt(&self) -> Option<u32> {
        self.file.strip_prefix("attempt-")?.split_once('/')?.0.parse().ok()
    }

    /// Gives `None` for a line that is damaged.
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.trim_end_matches('\n').splitn(5, ' ');
        Some(Self {
            file: words.next()?,
            offset: words.next()?.parse().ok()?,
            length: words.next()?.parse().ok()?,
            stream: if words.next()? == "err" { Stream::Stderr } else { Stream::Stdout },
            host: words.next()?,
        })
    }
}

pub struct Logs {
    pub folder: PathBuf,
    index: Log,
    times: Log,
    last_time_ms: i64,
    /// The logs of `attempt`, and any of an earlier one that has had late output.
    logs: HashMap<String, Log>,
    attempt: u32,
    open_files: u64,
    /// The last write to the index failed, so it may end within a line.
    is_index_torn: bool,
    is_marked_incomplete: bool,
    has_warned: bool,
}

#[derive(Default)]
struct Log {
    file: Option<File>,
    /// Whether it has a place among the open files. One without is opened for each write.
    stays_open: bool,
    /// `None` before the first write, and after one that has failed.
    length: Option<u64>,
}

impl Log {
    /// Gives the offset at which `bytes` begin.
    fn append(&mut self, folder: &Path, name: &str, bytes: &[u8]) -> io::Result<u64> {
        let mut file = self.file.take().map_or_else(|| open(&folder.join(name)), Ok)?;
        let offset = self.length.take().map_or_else(|| file.metadata().map(|it| it.len()), Ok)?;
        file.write_all(bytes)?;
        self.length = Some(offset + bytes.len() as u64);
        self.file = self.stays_open.then_some(file);
        Ok(offset)
    }
}

fn open(path: &Path) -> io::Result<File> {
    let open = || OpenOptions::new().append(true).create(true).open(path);
    match open() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            open()
        }
        opened => opened,
    }
}

impl Logs {
    /// Makes a new folder in `parent`. A full disk is no reason not to run the job.
    pub fn create(parent: &Path, job_id: &str) -> Result<Self, Error> {
        let time = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
        let name = format!("{}-{job_id}", time.replace(['-', ':', 'Z'], "").replace('T', "-"));
        let mut folder = parent.join(&name);
        let mut made = fs::create_dir_all(parent).and_then(|()| fs::create_dir(&folder));
        for number in 2.. {
            if !made.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
                || !parent.is_dir()
            {
                break;
            }
            folder = parent.join(format!("{name}.{number}"));
            made = fs::create_dir(&folder);
        }
        match made {
            Err(error)
                if !matches!(
                    error.kind(),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                ) =>
            {
                Err(Error::usage(format!("cannot keep logs in {}: {error}", parent.display()))
                    .hint("give --log-dir a folder that you can write to"))
            }
            _ => Ok(Self::in_folder(folder)),
        }
    }

    /// Goes on with the logs of an earlier head, which may have been killed within a line.
    pub fn reopen(folder: PathBuf) -> Self {
        let mut logs = Self::in_folder(folder);
        for name in [INDEX, TIMES] {
            end_last_line(&logs.folder.join(name)).or_log("end the last line of a file of logs");
        }
        logs.index.length = logs.folder.join(INDEX).metadata().map(|file| file.len()).ok();
        logs
    }

    fn in_folder(folder: PathBuf) -> Self {
        Self {
            folder,
            index: Log { stays_open: true, ..Log::default() },
            times: Log { stays_open: true, ..Log::default() },
            last_time_ms: 0,
            logs: HashMap::new(),
            attempt: 0,
            open_files: 0,
            is_index_torn: false,
            is_marked_incomplete: false,
            has_warned: false,
        }
    }

    /// Gives a warning the first time that anything cannot be written.
    pub fn write(&mut self, source: &OutputSource, stream: Stream, bytes: &[u8]) -> Option<String> {
        if bytes.is_empty() {
            return None;
        }
        let error = self.append(source, stream, bytes).err()?;
        if !self.is_marked_incomplete {
            let marked = File::create(self.folder.join(INCOMPLETE));
            self.is_marked_incomplete = marked.or_log("mark the logs as incomplete").is_some();
        }
        self.warning(error)
    }

    pub fn finish(&mut self, report: &Report) -> Option<String> {
        self.warning(write_report(&self.folder, report).err()?)
    }

    fn append(&mut self, source: &OutputSource, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if source.attempt > self.attempt {
            self.attempt = source.attempt;
            self.logs.clear();
            self.open_files = 0;
        }
        let log = self.logs.entry(source.file.clone()).or_insert_with(|| {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let stays_open = self.open_files < limit / FILE_LIMIT_SHARE;
            self.open_files += u64::from(stays_open);
            Log { stays_open, ..Log::default() }
        });
        let offset = log.append(&self.folder, &source.file, bytes)?;
        self.note_time();
        let start = if self.is_index_torn { "\n" } else { "" };
        let stream = if stream == Stream::Stdout { "out" } else { "err" };
        let entry =
            format!("{start}{} {offset} {} {stream} {}\n", source.file, bytes.len(), source.host);
        let written = self.index.append(&self.folder, INDEX, entry.as_bytes());
        self.is_index_torn = written.is_err();
        written.map(drop)
    }

    /// The time goes first, so that a reader who sees a line of the index also finds its time.
    fn note_time(&mut self) {
        let now = os::wall_clock_ms();
        if !self.is_index_torn && std::mem::replace(&mut self.last_time_ms, now) != now {
            let line = format!("{} {now}\n", self.index.length.unwrap_or(0));
            self.times.append(&self.folder, TIMES, line.as_bytes()).or_log("write a piece's time");
        }
    }

    fn warning(&mut self, error: io::Error) -> Option<String> {
        tracing::debug!(%error, "cannot write a log");
        let is_first = !std::mem::replace(&mut self.has_warned, true);
        is_first.then(|| format!("the logs in {} will have gaps: {error}", self.folder.display()))
    }
}

/// Adds a newline to a file that ends without one, so that what is appended has its own line.
pub fn end_last_line(path: &Path) -> io::Result<()> {
    let (mut file, mut last) = (OpenOptions::new().read(true).append(true).open(path)?, [b'\n']);
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    if last == *b"\n" { Ok(()) } else { file.write_all(b"\n") }
}

pub fn write_report(folder: &Path, report: &Report) -> io::Result<()> {
    write_json(&folder.join(REPORT), report)
}

/// A reader sees the old file or the new one, and never a part.
pub fn write_json(path: &Path, value: &impl serde::Serialize) -> io::Result<()> {
    let partial = path.with_extension("partial");
    if let Err(error) = fs::write(&partial, serde_json::to_string_pretty(value)? + "\n") {
        fs::remove_file(&partial).or_log("remove a partial file");
        return Err(error);
    }
    fs::rename(partial, path)
}
