//! A report in words.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};
use std::time::Duration;

use launch_runner_core::hostlist::fold;

use super::units::goodput;
use super::{Attempt, Exit, Outcome, Reason, ReplicaFailure, Report, replicas, traceback};
use crate::os::signal;

/// How the `problem` of a process begins when the kernel has confirmed a kill for memory.
pub const OUT_OF_MEMORY: &str = "was killed for lack of memory";
/// How that of a rank begins which is at fault although it succeeded.
pub const LEFT_EARLY: &str = "exited with code 0 while its peers still needed it";
/// How a verdict begins that names no rank.
pub const UNDECIDED: &str = "the evidence does not decide";

const GROUPS_SHOWN: usize = 8;
/// Attempts that ended alike share a line when there are this many in a row.
const FEWEST_FOLDED: usize = 3;
/// Only the last so many lines about attempts or replicas are shown.
const HISTORY_SHOWN: usize = 20;

impl Report {
    /// The lines that end a failed job, without the [`hint`](Self::hint). For a job that went well
    /// it is empty, or with a pattern for progress the one line about its goodput.
    pub fn message(&self) -> String {
        let Some((last, earlier)) = self.attempts.split_last() else { return String::new() };
        if self.requeued {
            return format!("requeueing: {last}");
        }
        let went_well =
            matches!(last.outcome, Outcome::Succeeded | Outcome::Finished | Outcome::OutputClosed);
        let had_no_failure = earlier.is_empty() && last.replica_failures.is_empty();
        if had_no_failure && went_well && last.survivors.is_empty() && last.killed.is_empty() {
            return self.time().and_then(goodput).unwrap_or_default();
        }
        let mut lines = vec![last.to_string()];
        lines.extend(earlier_failures(&last.replica_failures));
        if !earlier.is_empty() {
            // A job that is stopped between two attempts has a last entry only for its exit code.
            let has_not_run = last.outcome == Outcome::Cancelled && last.ranks == 0;
            lines.extend(history(if has_not_run { earlier } else { &self.attempts }));
        }
        let unconfirmed: BTreeSet<_> =
            self.attempts.iter().flat_map(|it| &it.unconfirmed).collect();
        if !unconfirmed.is_empty() {
            let hosts = fold(unconfirmed);
            lines.push(format!("not confirmed: that all old processes have ended on {hosts}"));
        }
        lines.extend(self.not_restarted.iter().map(|reason| format!("not restarted: {reason}")));
        lines.extend(self.not_requeued.iter().map(|reason| format!("not requeued: {reason}")));
        lines.extend(self.time().and_then(goodput));
        lines.join("\n")
    }

    /// What the user might do about the way that the job ended.
    pub fn hint(&self) -> Option<&str> {
        self.attempts.last()?.hint()
    }
}

/// A line for each attempt, or for each run of attempts that ended alike.
fn history(attempts: &[Attempt]) -> Vec<String> {
    let are_alike = |one: &Attempt, next: &Attempt| {
        (one.outcome, one.exit_code, one.reason, &one.error)
            == (next.outcome, next.exit_code, next.reason, &next.error)
    };
    let describe = |run: &[Attempt]| match run {
        [first, .., last] if run.len() >= FEWEST_FOLDED => {
            let (numbers, headline) =
                (format!("{}-{}", first.number, last.number), last.headline());
            match run.iter().all(|it| it.headline() == headline) {
                true => vec![format!("attempts {numbers}: {headline}")],
                false => {
                    vec![format!("attempts {numbers}: each like the last, in which {headline}")]
                }
            }
        }
        _ => run.iter().map(|it| format!("attempt {}: {}", it.number, it.headline())).collect(),
    };
    let lines = attempts.chunk_by(are_alike).flat_map(describe).collect();
    last_lines(lines, "(--json lists every attempt)")
}

/// The failures that an attempt has outlived. Those in a row with the same cause share a line.
fn earlier_failures(failures: &[ReplicaFailure]) -> Vec<String> {
    let causes: Vec<_> = failures.iter().map(ReplicaFailure::cause).collect();
    let describe = |run: &[String]| match run {
        [cause, _, ..] => format!("earlier, {} times: {cause}", run.len()),
        _ => format!("earlier: {}", run.concat()),
    };
    let lines = causes.chunk_by(String::eq).map(describe).collect();
    last_lines(lines, "(--json lists more failures)")
}

/// Puts `note` in place of the oldest lines, if there are too many.
fn last_lines(mut lines: Vec<String>, note: &str) -> Vec<String> {
    if lines.len() > HISTORY_SHOWN {
        lines.splice(..lines.len() - HISTORY_SHOWN, [note.to_owned()]);
    }
    lines
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message())?;
        match self.hint() {
            Some(hint) => write!(f, "\nhint: {hint}"),
            None => Ok(()),
        }
    }
}

impl Attempt {
    /// What ended it, in one line.
    pub fn headline(&self) -> String {
        match (self.outcome, &self.culprit, &self.error) {
            (Outcome::Hung, Some(culprit), Some(error)) => format!("{}: {culprit}", error.message),
            (_, _, Some(error)) => error.message.lines().next().unwrap_or_default().to_owned(),
            (Outcome::Failed, Some(culprit), _) => culprit.to_string(),
            (Outcome::Cancelled, ..) if self.reason == Some(Reason::Restart) => {
                "stopped by launch restart".to_owned()
            }
            (Outcome::Cancelled, ..) if self.reason == Some(Reason::Stop) => {
                "stopped by launch stop".to_owned()
            }
            (Outcome::Cancelled, ..) if self.reason == Some(Reason::TimeLimit) => {
                "stopped for the time limit".to_owned()
            }
            (Outcome::Cancelled, ..) if self.reason == Some(Reason::Preempted) => {
                "preempted by another job".to_owned()
            }
            (Outcome::Cancelled, ..) => {
                format!("stopped by {}", signal::name(i32::from(self.exit_code) - 128))
            }
            (Outcome::Resized, ..) => "stopped to add hosts".to_owned(),
            (Outcome::OutputClosed, ..) => "stopped, since its output was closed".to_owned(),
            (Outcome::Finished, ..) => "stopped as asked".to_owned(),
            _ if !self.replicas.is_empty() => "every role has done its work".to_owned(),
            _ => "every rank exited 0".to_owned(),
        }
    }

    /// What the user might do about it.
    pub fn hint(&self) -> Option<&str> {
        if let Some(error) = &self.error {
            return error.hint.as_deref();
        }
        let Some(culprit) = &self.culprit else {
            return (!self.killed.is_empty()).then_some(match self.reason {
                Some(Reason::TimeLimit) => "give the ranks longer to save: --checkpoint-signal",
                _ => "raise --grace to give ranks longer to save",
            });
        };
        let problem = culprit.problem.as_deref().unwrap_or_default();
        if problem.starts_with(OUT_OF_MEMORY) {
            return Some("use less memory in each rank, or ask for more for the job");
        }
        if problem.starts_with(LEFT_EARLY) {
            return Some("every rank must make the same collectives: check for uneven shards");
        }
        if traceback::reports_size_mismatch(
            &self.failed_peer.as_ref().unwrap_or(culprit).last_words,
        ) {
            return Some(match self.verdict {
                Some(_) => "every rank must pass the same shape and type to a collective",
                None => "a peer may have passed the wrong shape: --hang-timeout finds out which",
            });
        }
        if traceback::reports_debugger_quit(&culprit.last_words) {
            return Some("the debugger had no input: pass --stdin with the number of that rank");
        }
        if !problem.is_empty() && culprit.code == 124 {
            return Some(match culprit.replica {
                Some(_) => {
                    "see its output, and check `ready`; raise `ready-timeout` if it was still loading"
                }
                None => "see its output, or raise --health-timeout if it was still loading",
            });
        }
        match culprit.signal.as_deref()? {
            "SIGKILL" => Some("the host may have run out of memory: see `dmesg` there"),
            "SIGBUS" => Some("/dev/shm may be full on that host"),
            _ => None,
        }
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let ranks = |ranks| replicas::describe(&self.replicas, ranks);
        match &self.error {
            Some(error) => f.write_str(&error.message)?,
            None => f.write_str(&self.headline())?,
        }
        // The headline of a failure is the verdict already, if that has named a rank.
        if let Some(verdict) = self.verdict.as_ref().filter(|it| **it != self.headline()) {
            write!(f, "\n{verdict}")?;
        }
        if let Some(culprit) = self.culprit.as_ref().filter(|_| self.outcome != Outcome::Hung) {
            indented(f, &culprit.last_words)?;
            if let Some(peer) = &self.failed_peer {
                write!(f, "\nas a result, {peer}")?;
                indented(f, &peer.last_words)?;
            }
            let others = [(&self.followers, "failed after it"), (&self.stopped, "stopped")];
            let others: Vec<_> = others
                .iter()
                .filter(|(list, _)| !list.is_empty())
                .map(|(list, fate)| format!("{} {fate}", ranks(list)))
                .collect();
            if !others.is_empty() {
                write!(f, "\nthe others only followed: {}", others.join("; "))?;
            }
        }
        if !self.killed.is_empty() {
            write!(f, "\nkilled at the end of the grace period: {}", ranks(&self.killed))?;
        }
        for group in self.stacks.iter().take(GROUPS_SHOWN) {
            write!(f, "\n{group}")?;
        }
        if self.stacks.len() > GROUPS_SHOWN {
            write!(f, "\nand {} more stacks", self.stacks.len() - GROUPS_SHOWN)?;
        }
        for survivor in &self.survivors {
            write!(f, "\n{survivor} outlived SIGKILL and is stuck in the kernel")?;
        }
        Ok(())
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.replica_rank.or(self.rank), &self.name) {
            (Some(rank), Some(name)) if self.replica.is_none() => {
                write!(f, "rank {rank} ({name})")?
            }
            (Some(rank), _) => write!(f, "rank {rank}")?,
            (None, name) => write!(f, "the {}", name.as_deref().unwrap_or("process"))?,
        }
        if let Some(replica) = &self.replica {
            write!(f, " of {replica}")?;
        }
        write!(f, " on {} {}", self.host, self.fate())
    }
}

impl Exit {
    /// What became of it, worded to follow its name.
    pub(crate) fn fate(&self) -> String {
        match (&self.problem, &self.signal) {
            (Some(problem), _) => problem.clone(),
            (None, Some(name)) => format!("was killed by {name}{}", meaning(name)),
            (None, None) => format!("exited with code {}", self.code),
        }
    }
}

fn meaning(signal: &str) -> &'static str {
    match signal {
        "SIGSEGV" => " (segmentation fault)",
        "SIGABRT" => " (aborted)",
        "SIGBUS" => " (bus error)",
        "SIGFPE" => " (arithmetic error)",
        "SIGILL" => " (illegal instruction)",
        "SIGPIPE" => " (broken pipe)",
        "SIGXCPU" => " (CPU time limit)",
        _ => "",
    }
}

pub(super) fn indented(f: &mut Formatter<'_>, text: &str) -> fmt::Result {
    launch_runner_core::escape::text(text).lines().try_for_each(|line| write!(f, "\n    {line}"))
}

/// A time to the nearest second, or to a tenth of one if it is short.
pub fn seconds(time: Duration) -> humantime::FormattedDuration {
    let unit = if time < Duration::from_secs(2) { 100 } else { 1000 };
    let milliseconds = u64::try_from((time.as_millis() + unit / 2) / unit * unit);
    humantime::format_duration(Duration::from_millis(milliseconds.unwrap_or(u64::MAX)))
}

/// The first `most` characters of `text`, and `...` if there were more.
pub fn cut(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// `rank 2`, or `ranks 0-1,3`.
pub fn ranks(ranks: &[u32]) -> String {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", super::units::ranges(ranks.iter().copied()))
}
