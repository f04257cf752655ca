//! Showing a job's logs as its output was shown.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use launch_runner_core::process::ProcessSpec;
use launch_runner_core::role::Replica;
use launch_runner_core::supervision::Supervision;
use launch_runner_core::{Error, escape};

use super::heartbeat::Watch;
use super::messages::Messages;
use super::stamps::{self, Stamper, Times};
use super::tail::{self, Tail};
use super::{MESSAGES, POLL_INTERVAL, Record};
use crate::os::OrLog;
use crate::output::logs::{INCOMPLETE, INDEX, IndexEntry, TIMES};
use crate::output::{Chunk, OutputSource, Screen};

/// No piece of output is longer than this, so an index that says so is damaged.
pub(super) const LONGEST_PIECE: u64 = 64 << 20;
/// On NFS, a line of the index can reach another host this long before the output that it names.
const WRITE_BACK_DELAY: Duration = Duration::from_secs(40);

/// Which of a job's output to show, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Go on until the job has ended.
    pub follow: bool,
    /// Only this attempt's output, and none of the head's messages.
    pub attempt: Option<u32>,
    /// Only the last so many lines of what has been written so far.
    pub tail: Option<u64>,
    /// Begin each line with the time at which the head got it.
    pub timestamps: bool,
}

struct Replay<'a> {
    folder: &'a Path,
    settings: &'a Supervision,
    selection: &'a Selection,
    tail: Tail,
    times: Times,
    stamper: Stamper,
    messages: Messages,
    /// The latest attempt that has had output shown.
    attempt: Option<u32>,
    is_alone: bool,
    screen: Screen,
    sources: HashMap<String, Arc<OutputSource>>,
    /// How much of the index has been shown.
    index_offset: u64,
    /// Since when the next piece has been missing from its log.
    missing_since: Option<Instant>,
}

impl Record {
    /// Prints the job's output, with the ranks, labels and colour of `settings`, and what its
    /// head has printed in between.
    pub fn replay(&self, settings: &Supervision, selection: &Selection) -> Result<(), Error> {
        if let Some(job) = self.remote_job() {
            return self.replay_remotely(job, settings, selection);
        }
        let folder = self.logs.as_deref().filter(|it| it.is_dir()).ok_or_else(|| self.no_logs())?;
        let mut replay = Replay {
            folder,
            settings,
            selection,
            tail: Tail::default(),
            times: Times::new(folder.join(TIMES)),
            stamper: Stamper::default(),
            messages: Messages::new(&self.folder, selection.timestamps),
            attempt: None,
            is_alone: self.ranks == 1,
            screen: Screen::standard(),
            sources: HashMap::new(),
            index_offset: 0,
            missing_since: None,
        };
        if let Some(lines) = selection.tail {
            let tail = tail::find(folder, lines, |entry| replay.source_if_shown(entry).is_some());
            replay.index_offset = tail.from;
            replay.tail = tail;
        }
        replay.screen.erase_bars_on_signals();
        let mut watch = Watch::new(self.clone());
        loop {
            let goes_on = selection.follow && watch.goes_on();
            replay.is_alone = watch.record.ranks == 1 || replay.is_alone && watch.record.ranks == 0;
            if selection.attempt.is_none() {
                replay.messages.read();
            }
            replay.show_new_pieces(goes_on && watch.record.heartbeat.is_some());
            if replay.screen.take_failure().is_some() {
                return Ok(());
            }
            replay.screen.show_what_is_due(Instant::now());
            let unread = replay.messages.take_all();
            if !goes_on {
                replay.screen.finish_bars();
            }
            if !unread.is_empty() || !goes_on {
                replay.show_messages(&unread);
            }
            if !goes_on {
                if let Some(report) =
                    self.unprinted_report().filter(|_| selection.attempt.is_none())
                {
                    writeln!(io::stderr(), "{report}").or_log("write to stderr");
                }
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// The text of the job's report, unless the head's messages have it. A head in the foreground
    /// has printed it to its terminal, and one on a full disk nowhere.
    fn unprinted_report(&self) -> Option<String> {
        let text = escape::text(&self.report()?.to_string());
        let has_gaps = self.logs.as_ref()?.join(INCOMPLETE).exists();
        let is_printed = fs::read(self.folder.join(MESSAGES)).is_ok_and(|messages| {
            let headline = text.lines().next().unwrap_or_default();
            !has_gaps || memchr::memmem::find(&messages, headline.as_bytes()).is_some()
        });
        (!is_printed && !text.is_empty()).then_some(text)
    }

    /// Whether the logs have output, but no times for it.
    pub fn lacks_times(&self) -> bool {
        self.logs.as_ref().is_some_and(|it| it.join(INDEX).exists() && !it.join(TIMES).exists())
    }

    fn no_logs(&self) -> Error {
        match &self.logs {
            Some(logs) => {
                Error::usage(format!("the logs of job {} are missing: {}", self.id, logs.display()))
                    .hint("they may have been deleted, their disk full, or on another host's disk")
            }
            None if self.is_damaged => Error::usage(self.damage())
                .hint("if the job had --log-dir, its logs are in a folder there that has its id"),
            None => Error::usage(format!("job {} has no logs", self.id))
                .hint("--detach and --log-dir keep them"),
        }
    }
}

/// A file is opened anew for each read, since only then does NFS look for what other hosts wrote.
pub(super) fn open_at(path: &Path, offset: u64) -> io::Result<File> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file)
}

/// Up to `length` bytes, or as many as there are.
pub(super) fn read_at(path: &Path, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length.min(1 << 16) as usize);
    open_at(path, offset)?.take(length).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Replay<'_> {
    /// With `may_be_late`, it stops for now at a piece that is not in its log yet.
    fn show_new_pieces(&mut self, may_be_late: bool) {
        let Ok(index) = open_at(&self.folder.join(INDEX), self.index_offset) else { return };
        let (mut index, mut line) = (BufReader::new(index), Vec::new());
        while index.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
            if let Some((chunk, is_whole)) = self.piece(&String::from_utf8_lossy(&line)) {
                if is_whole {
                    self.missing_since = None;
                } else if may_be_late
                    && self.missing_since.get_or_insert_with(Instant::now).elapsed()
                        < WRITE_BACK_DELAY
                {
                    return;
                }
                self.show(chunk);
                self.screen.show_what_is_due(Instant::now());
            }
            self.index_offset += line.len() as u64;
            line.clear();
            if self.screen.has_failed() {
                return;
            }
        }
    }

    fn show(&mut self, mut chunk: Chunk) {
        let is_new_attempt = self.attempt < Some(chunk.source.attempt);
        let needs_time = is_new_attempt || self.selection.timestamps || self.messages.has_unread();
        let time = needs_time.then(|| self.times.at(self.index_offset)).flatten();
        let earlier = time.map(|time| self.messages.take_before(time)).unwrap_or_default();
        if !earlier.is_empty() {
            self.show_messages(&earlier);
        }
        if is_new_attempt {
            self.attempt = Some(chunk.source.attempt);
            if let Some(time) = time {
                self.mark(chunk.source.attempt, time);
            }
        }
        if let Some(time) = time.filter(|_| self.selection.timestamps) {
            chunk = self.stamper.stamp(chunk, time);
        }
        self.screen.add(chunk);
    }

    fn show_messages(&mut self, messages: &[u8]) {
        self.screen.end_open_line();
        io::stderr().write_all(messages).or_log("write to stderr");
    }

    /// Says on stderr that the output of `attempt` follows, unless the job has had no other.
    fn mark(&mut self, attempt: u32, time_ms: i64) {
        let is_second = |entry: fs::DirEntry| {
            entry
                .file_name()
                .to_str()
                .is_some_and(|it| it.starts_with("attempt-") && it != "attempt-0")
        };
        if attempt > 0 || fs::read_dir(self.folder).into_iter().flatten().flatten().any(is_second) {
            self.screen.finish_bars();
            self.screen.end_open_line();
            let time = stamps::format(time_ms);
            writeln!(io::stderr(), "--- attempt {attempt}, from {time} ---")
                .or_log("write to stderr");
        }
    }

    /// What is left of the piece that one line of the index names, and whether that is all of it.
    fn piece(&mut self, line: &str) -> Option<(Chunk, bool)> {
        let entry = IndexEntry::parse(line).filter(|entry| entry.length <= LONGEST_PIECE)?;
        let source = self.source_if_shown(&entry)?;
        let IndexEntry { file, offset, length, stream, .. } =
            self.tail.cut(self.index_offset, entry)?;
        let bytes = read_at(&self.folder.join(file), offset, length).or_log("read a log");
        let bytes = bytes.unwrap_or_default();
        let is_whole = bytes.len() as u64 == length;
        Some((Chunk { source, stream, bytes, last: !is_whole, credit: None }, is_whole))
    }

    fn source_if_shown(&mut self, entry: &IndexEntry<'_>) -> Option<Arc<OutputSource>> {
        if self.selection.attempt.is_some_and(|wanted| entry.attempt() != Some(wanted)) {
            return None;
        }
        self.source(entry.file, entry.host).filter(|source| source.shows(entry.stream))
    }

    fn source(&mut self, file: &str, host: &str) -> Option<Arc<OutputSource>> {
        if !self.sources.contains_key(file) {
            let (attempt, stem) =
                file.strip_prefix("attempt-")?.strip_suffix(".log")?.split_once('/')?;
            let (replica, stem) =
                stem.split_once('/').map_or((None, stem), |it| (Some(it.0), it.1));
            let mut process = ProcessSpec::default();
            process.replica = replica.map(Replica::parse);
            process.rank = stem.strip_prefix("rank-").and_then(|rank| rank.parse().ok());
            process.name = stem.split('-').next().map(str::to_owned);
            let is_alone = self.is_alone && process.rank.is_some() && replica.is_none();
            let source = OutputSource::of(
                &mut process,
                host,
                attempt.parse().ok()?,
                is_alone,
                self.settings,
            );
            self.sources.insert(file.to_owned(), Arc::new(source));
        }
        self.sources.get(file).cloned()
    }
}
