//! The output of a submitted job whose hosts share no folder with this one.
//!
//! The scheduler keeps what each host prints. That is copied into one file in the job's folder, where
//! it outlasts the hosts. Each line there is `SOURCE TIME TEXT`, as the backend has given it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use launch_runner_core::role::Replica;
use launch_runner_core::submit::SchedulerJob;
use launch_runner_core::supervision::Supervision;
use launch_runner_core::{Error, Runner};

use super::record::milliseconds;
use super::{Record, Selection, scheduled, stamps};
use crate::model::Report;
use crate::os::OrLog;

/// The label that such a job must give its ranks' lines.
pub const PREFIX: &str = "[{host}:{rank}:{attempt}] ";
/// What its head prints in front of the report, as its last line.
pub const REPORT_MARK: &str = "launch-report: ";

const OUTPUT: &str = "output";
/// Each copy begins this much before the last one did, for the time that a request takes to arrive.
const OVERLAP: Duration = Duration::from_secs(60);
const FOLLOW_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Line<'a> {
    source: &'a [u8],
    time: &'a str,
    text: &'a [u8],
}

impl<'a> Line<'a> {
    /// The backend's command may print other lines too, such as why a host has no output.
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut parts = line.splitn(3, |byte| *byte == b' ');
        let (source, time) = (parts.next()?, str::from_utf8(parts.next()?).ok()?);
        let is_time = matches!(time.as_bytes(), [b'2', _, _, _, b'-', ..]);
        Some(Self { source, time, text: parts.next().filter(|_| is_time)? })
    }

    /// The label as it is shown, the rank, the attempt and the rest, if a rank has written the line.
    fn of_rank(&self) -> Option<(&'a str, u32, u32, &'a [u8])> {
        let end = memchr::memmem::find(self.text, b"] ")?;
        let label = str::from_utf8(self.text.get(..end)?).ok()?.strip_prefix('[')?;
        let (label, attempt) = label.rsplit_once(':')?;
        let rank = label.rsplit_once(':')?.1.parse().ok()?;
        Some((label, rank, attempt.parse().ok()?, &self.text[end + 2..]))
    }
}

/// Only whole lines count, since another command may be writing the last.
fn lines(text: &[u8]) -> impl Iterator<Item = Line<'_>> {
    text.split_inclusive(|byte| *byte == b'\n')
        .filter_map(|it| Line::parse(it.strip_suffix(b"\n")?))
}

/// Those lines of `fetched` that are later than all of their source's in `kept`.
fn new_lines<'a>(kept: &[u8], fetched: &'a [u8]) -> Vec<Line<'a>> {
    let latest: HashMap<_, _> = lines(kept).map(|line| (line.source, line.time)).collect();
    let is_new = |line: &Line<'_>| latest.get(line.source).is_none_or(|time| line.time > *time);
    let mut new: Vec<_> = lines(fetched).filter(is_new).collect();
    new.sort_by_key(|line| line.time);
    new
}

/// Adds to the copy what the job's hosts have printed since it was last added to.
pub(super) fn fetch(folder: &Path, runner: &dyn Runner, job: &SchedulerJob) -> Result<(), Error> {
    let path = folder.join(OUTPUT);
    let cannot_keep = |error: io::Error| {
        Error::usage(format!("cannot keep the job's output in {}: {error}", path.display()))
            .hint("make room there")
    };
    let mut file = File::options().append(true).create(true).open(&path).map_err(cannot_keep)?;
    file.lock().or_log("lock a job's output");
    let (kept, began) = (fs::read(&path).map_err(cannot_keep)?, SystemTime::now());
    let age = file.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
    let since = age.filter(|_| !kept.is_empty()).map(|age| age + OVERLAP);
    let fetched = runner.output_cmd(job, since)?.to_std().stdin(Stdio::null()).output();
    let fetched = match fetched {
        Ok(output) if output.status.success() => output.stdout,
        Ok(output) => return Err(cannot_fetch(&String::from_utf8_lossy(&output.stderr))),
        Err(error) => return Err(cannot_fetch(&error.to_string())),
    };
    // The last command may have been killed within a line.
    let mut added = if kept.last().is_none_or(|it| *it == b'\n') { vec![] } else { vec![b'\n'] };
    for Line { source, time, text } in new_lines(&kept, &fetched) {
        added.extend([source, b" ", time.as_bytes(), b" ", text, b"\n"].concat());
    }
    file.write_all(&added).and_then(|()| file.set_modified(began)).map_err(cannot_keep)
}

fn cannot_fetch(reason: &str) -> Error {
    Error::cluster(format!("cannot get the job's output: {}", reason.trim()))
        .hint("check that the backend's own commands work here")
}

/// The report that the job's head has printed.
pub(super) fn report(folder: &Path) -> Option<Report> {
    let kept = fs::read(folder.join(OUTPUT)).ok()?;
    let reports = lines(&kept).filter_map(|line| line.text.strip_prefix(REPORT_MARK.as_bytes()));
    serde_json::from_slice(reports.last()?).or_log("read a job's report")
}

impl Record {
    pub(super) fn replay_remotely(
        &self,
        job: &SchedulerJob,
        settings: &Supervision,
        selection: &Selection,
    ) -> Result<(), Error> {
        let mut printer = Printer { settings, selection, first_sources: HashMap::new() };
        let (mut record, mut offset, mut tail) = (self.clone(), 0, selection.tail);
        loop {
            let (began, is_over) = (Instant::now(), record.state().is_over());
            if !is_over {
                match fetch(&self.folder, &*self.runner()?, job) {
                    // A laptop loses its network now and then.
                    Err(error) if offset > 0 => {
                        tracing::debug!(error.message, "cannot follow a job")
                    }
                    result => result?,
                }
            }
            let kept = fs::read(self.folder.join(OUTPUT)).unwrap_or_default();
            let unread = kept.get(offset..).unwrap_or_default();
            offset += memchr::memrchr(b'\n', unread).map_or(0, |at| at + 1);
            if printer.print(unread, tail.take()).is_err() || is_over || !selection.follow {
                return Ok(());
            }
            // A large job takes long to ask, and is asked less often.
            std::thread::sleep(FOLLOW_INTERVAL.max(began.elapsed()));
            scheduled::consult(std::slice::from_mut(&mut record), scheduled::FRESH);
        }
    }
}

struct Printer<'a> {
    settings: &'a Supervision,
    selection: &'a Selection,
    /// For each of `launch`'s own lines, the host that printed it first. The others only repeat it.
    first_sources: HashMap<Vec<u8>, Vec<u8>>,
}

impl Printer<'_> {
    /// `tail` counts the ranks' lines.
    fn print(&mut self, text: &[u8], tail: Option<u64>) -> io::Result<()> {
        let all = lines(text).filter(|line| self.is_shown(line)).collect::<Vec<_>>();
        let of_ranks = all.iter().filter(|line| line.of_rank().is_some()).count() as u64;
        let mut to_skip = tail.map_or(0, |tail| of_ranks.saturating_sub(tail));
        let mut stdout = io::BufWriter::new(io::stdout().lock());
        for line in all {
            let Some((label, _, _, rest)) = line.of_rank() else {
                stdout.flush()?;
                io::stderr().write_all(&[line.text, b"\n"].concat())?;
                continue;
            };
            if to_skip > 0 {
                to_skip -= 1;
                continue;
            }
            if self.selection.timestamps {
                let time = humantime::parse_rfc3339(line.time).ok().and_then(milliseconds);
                write!(stdout, "{} ", time.map_or(line.time.to_owned(), stamps::format))?;
            }
            stdout.write_all(&[b"[", label.as_bytes(), b"] ", rest, b"\n"].concat())?;
        }
        stdout.flush()
    }

    fn is_shown(&mut self, line: &Line<'_>) -> bool {
        let wanted = self.selection.attempt;
        match line.of_rank() {
            Some((label, rank, attempt, _)) => {
                // In a job of roles the label is `HOST:REPLICA:RANK`.
                let replica =
                    label.split(':').nth_back(1).filter(|_| label.matches(':').count() > 1);
                self.settings.shows(replica.map(Replica::parse).as_ref(), Some(rank))
                    && wanted.is_none_or(|wanted| wanted == attempt)
            }
            None if wanted.is_some() || line.text.starts_with(REPORT_MARK.as_bytes()) => false,
            None => {
                let first = self.first_sources.entry(line.text.into());
                first.or_insert_with(|| line.source.into()) == line.source
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_ranks_line_is_told_from_all_others() {
        let line = |text: &'static str| Line::parse(text.as_bytes());
        let of_rank = line("[pod/a/b] 2027-01-04T09:30:12Z [ft-1:12:3] loss [1:2:3] x").unwrap();
        assert_eq!(of_rank.of_rank(), Some(("ft-1:12", 12, 3, &b"loss [1:2:3] x"[..])));
        assert_eq!(line("[pod/a/b] 2027-01-04T09:30:12Z launch: [a] b").unwrap().of_rank(), None);
        assert_eq!(line("error: container is waiting to start"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        /// Each copy gets all that has been printed since some time before the last copy.
        #[test]
        fn overlapping_copies_keep_each_line_once(
            sources in prop::collection::vec(0..3u8, 0..20),
            copies in prop::collection::vec((0..6usize, 0..6usize), 0..8),
        ) {
            let line = |(at, source)| format!("pod{source} 2027-01-04T09:30:{at:02}Z same text\n");
            let printed: Vec<_> = sources.iter().enumerate().map(line).collect();
            let (mut kept, mut until) = (String::new(), 0usize);
            for (overlap, more) in copies.into_iter().chain([(0, printed.len())]) {
                let from = until.saturating_sub(overlap);
                until = printed.len().min(until + more);
                let mut fetched = printed[from..until].to_vec();
                fetched.sort();
                for new in new_lines(kept.clone().as_bytes(), fetched.concat().as_bytes()) {
                    kept += &format!("{} {} same text\n", str::from_utf8(new.source).unwrap(), new.time);
                }
            }
            prop_assert_eq!(kept, printed.concat());
        }
    }
}
