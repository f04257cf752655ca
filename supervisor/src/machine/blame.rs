//! Telling the process at fault from those that failed because of it.
//!
//! The order of exits says little: a rank that raises an exception closes its connections long
//! before it has exited, and its peers may exit sooner. So a process's error output counts first,
//! and then the time at which its failure began.

use std::time::Duration;

use crate::model::{Exit, HostId, text, traceback};
use crate::protocol::ProcessExit;

/// A peer's failure never makes a process crash, so a crash counts as this much earlier.
const CRASH_HEAD_START: Duration = Duration::from_secs(1);
/// An exit with no output counts as this much earlier, since messages from different hosts can
/// overtake each other.
const SILENT_EXIT_HEAD_START: Duration = Duration::from_millis(50);
/// Ranks that exit 0 within this time of each other are taken to have one reason for it.
const LEAVING_TOGETHER: Duration = Duration::from_secs(2);
/// A rank that exited longer than this before the first failure may have nothing to do with it.
const RECENT_EXIT: Duration = Duration::from_secs(10);

/// The strongest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    FailedAlone,
    /// It was stopped, but had written a traceback of its own before that.
    WasRaising,
    /// It aborted on a peer's data, so either of them may have passed the wrong size.
    GotOtherSize,
    HelperFailed,
    MayHaveLostItsPeer,
    /// A connection broke or timed out, but that may have been one to a server outside the job.
    LostItsPeer,
    /// A collective library says that another rank has closed its connection.
    MissedARank,
}

#[derive(Clone, Debug)]
struct Suspect {
    suspicion: Suspicion,
    /// When its failure began, plus the largest head start so that it cannot go below zero.
    since: Duration,
    host: HostId,
    exit: Exit,
}

impl Suspect {
    /// A traceback from long before the other's failure was most likely caught and only logged.
    fn is_stronger_than(&self, other: &Self) -> bool {
        let came_just_before =
            self.since < other.since && other.since - self.since <= CRASH_HEAD_START;
        self.suspicion < other.suspicion || self.suspicion == other.suspicion && came_just_before
    }
}

/// The strongest suspect so far, and the other ranks that have exited.
#[derive(Clone, Debug, Default)]
pub struct Blame {
    suspect: Option<Suspect>,
    pub followers: Vec<u32>,
    pub stopped: Vec<u32>,
    /// The ranks that have exited 0 by themselves, in that order.
    finished: Vec<Finished>,
    first_failure_at: Option<Duration>,
}

#[derive(Clone, Debug)]
struct Finished {
    at: Duration,
    host: HostId,
    exit: Exit,
}

/// What the ranks that exited 0 have to do with the failure of the others.
pub enum Leaver {
    Known(HostId, Exit),
    /// Any of several may be the cause. This is the verdict that says so.
    Undecided(String),
}

impl Blame {
    pub fn add(&mut self, now: Duration, host: HostId, process: ProcessExit) {
        let Some(suspicion) = suspicion(&process) else {
            self.stopped.extend(process.exit.rank.filter(|_| process.was_stopped));
            if !process.was_stopped && !process.is_helper && process.exit.rank.is_some() {
                self.finished.push(Finished { at: now, host, exit: process.exit });
            }
            return;
        };
        self.first_failure_at.get_or_insert(now);
        let head_start = match process.exit.signal.as_deref() {
            Some("SIGKILL" | "SIGSEGV" | "SIGBUS" | "SIGILL" | "SIGFPE") => CRASH_HEAD_START,
            _ if process.exit.last_words.is_empty() => SILENT_EXIT_HEAD_START,
            _ => Duration::ZERO,
        };
        let since = (now + CRASH_HEAD_START - head_start)
            .saturating_sub(process.traceback_age.unwrap_or_default());
        let mut exit = process.exit;
        if process.was_stopped && exit.signal.take().is_some() {
            // Our signal only cut its exit short, so it gets Python's code for an uncaught exception.
            exit.code = 1;
        }
        let new = Suspect { suspicion, since, host, exit };
        let follower = match &self.suspect {
            Some(old) if !new.is_stronger_than(old) => Some(new),
            _ => self.suspect.replace(new),
        };
        self.followers.extend(follower.and_then(|suspect| suspect.exit.rank));
    }

    /// Whether a process is known to have failed by itself.
    pub fn is_certain(&self) -> bool {
        self.suspect.as_ref().is_some_and(|suspect| suspect.suspicion == Suspicion::FailedAlone)
    }

    /// The strongest suspect, and its host.
    pub fn culprit(&self) -> Option<(HostId, &Exit)> {
        self.suspect.as_ref().map(|suspect| (suspect.host, &suspect.exit))
    }

    /// The rank that has left too early, or else the strongest suspect.
    pub fn cause(&self) -> Option<(HostId, Exit)> {
        match self.early_leaver() {
            Some(Leaver::Known(host, exit)) => Some((host, exit)),
            _ => self.culprit().map(|(host, exit)| (host, exit.clone())),
        }
    }

    /// When the strongest suspect failed, if its error is about a connection.
    pub fn lost_its_peer_at(&self) -> Option<Duration> {
        let suspect = self.suspect.as_ref()?;
        self.first_failure_at.filter(|_| suspect.suspicion >= Suspicion::MayHaveLostItsPeer)
    }

    /// Its place among the blames of several replicas, of which the least is at fault.
    ///
    /// A server logs the connections that its clients break, but does not exit because of them. So
    /// whatever a service says, it comes before a client that has lost its connection.
    pub fn order(&self, is_service: bool) -> Option<impl Ord + use<>> {
        let Suspect { suspicion, since, .. } = *self.suspect.as_ref()?;
        Some(match is_service {
            true => {
                (suspicion.min(Suspicion::HelperFailed), since.saturating_sub(CRASH_HEAD_START))
            }
            false => (suspicion, since),
        })
    }

    /// Adds the ranks of a replica that is not at fault.
    pub fn add_followers(&mut self, other: Self) {
        self.followers
            .extend(other.suspect.and_then(|it| it.exit.rank).into_iter().chain(other.followers));
        self.stopped.extend(other.stopped);
    }

    pub fn finished_ranks(&self) -> impl Iterator<Item = u32> {
        self.finished.iter().filter_map(|it| it.exit.rank)
    }

    /// The rank that has aborted on data of another size, if that is the strongest suspect.
    pub fn aborted_on_size(&self) -> Option<u32> {
        self.suspect.as_ref().filter(|it| it.suspicion == Suspicion::GotOtherSize)?.exit.rank
    }

    /// Whether every failure says that another rank had left. That is the weakest suspicion, so any
    /// other failure would have become the suspect.
    fn is_due_to_a_leaver(&self) -> bool {
        self.suspect.as_ref().is_some_and(|it| it.suspicion == Suspicion::MissedARank)
    }

    /// Whether the rank that has left may be among those of the job's `ranks` that are still running.
    pub fn may_await_leaver(&self, ranks: u32) -> bool {
        let has_running = self.followers.len() + 1 + self.finished.len() < ranks as usize;
        let last_exit = self.finished.last().zip(self.first_failure_at);
        let has_recent_exit = last_exit.is_some_and(|(it, failure)| it.at + RECENT_EXIT >= failure);
        self.is_due_to_a_leaver() && !has_recent_exit && has_running
    }

    /// The rank that exited 0, if the others have failed for lack of it.
    ///
    /// Its peers miss it only at their next collective, however much later that is. So the time of
    /// an exit clears no rank, and it cannot decide between ranks that exited at different times.
    pub fn early_leaver(&self) -> Option<Leaver> {
        let first = self.finished.first().filter(|_| self.is_due_to_a_leaver())?;
        let last = self.finished.last()?;
        let own_rank = |it: &Finished| it.exit.replica_rank.or(it.exit.rank);
        let ranks: Vec<_> = self.finished.iter().filter_map(own_rank).collect();
        let of_replica =
            first.exit.replica.as_ref().map(|it| format!(" of {it}")).unwrap_or_default();
        let spread = last.at.saturating_sub(first.at);
        if spread > LEAVING_TOGETHER {
            return Some(Leaver::Undecided(format!(
                "{}: {}{of_replica} exited with code 0, and any of them may have left too early; \
                 rank {} was the last, {} after rank {}",
                text::UNDECIDED,
                text::ranks(&ranks),
                own_rank(last)?,
                text::seconds(spread),
                own_rank(first)?,
            )));
        }
        let mut problem = text::LEFT_EARLY.to_owned();
        if let [_, others @ ..] = &ranks[..]
            && !others.is_empty()
        {
            problem += &format!("; {} exited 0 after it", text::ranks(others));
        }
        Some(Leaver::Known(first.host, Exit { problem: Some(problem), ..first.exit.clone() }))
    }
}

/// An abort prints frames after its reason. Elsewhere an earlier line may be an old warning.
fn error_of(exit: &Exit) -> &str {
    let words = exit.last_words.as_str();
    let is_one_error =
        exit.signal.as_deref() == Some("SIGABRT") || words.contains(traceback::HEADER);
    if is_one_error { words } else { words.lines().last().unwrap_or_default() }
}

fn suspicion(process: &ProcessExit) -> Option<Suspicion> {
    let (signal, error) = (process.exit.signal.as_deref(), error_of(&process.exit));
    let lost_peer = signal == Some("SIGPIPE") || traceback::reports_lost_peer(error);
    let may_have = traceback::may_report_lost_peer(error);
    let missed_a_rank =
        traceback::reports_departed_rank(error) && !traceback::reports_time_out(error);
    match process {
        ProcessExit { is_failure: false, .. } => None,
        ProcessExit { was_stopped: true, traceback_age: Some(_), is_helper: false, .. }
            if !missed_a_rank =>
        {
            Some(match (lost_peer, may_have) {
                (true, _) => Suspicion::LostItsPeer,
                (false, true) => Suspicion::MayHaveLostItsPeer,
                (false, false) => Suspicion::WasRaising,
            })
        }
        ProcessExit { was_stopped: true, .. } => None,
        _ if traceback::reports_size_mismatch(&process.exit.last_words) => {
            Some(Suspicion::GotOtherSize)
        }
        _ if missed_a_rank => Some(Suspicion::MissedARank),
        _ if lost_peer => Some(Suspicion::LostItsPeer),
        _ if may_have => Some(Suspicion::MayHaveLostItsPeer),
        ProcessExit { is_helper: true, .. } => Some(Suspicion::HelperFailed),
        _ => Some(Suspicion::FailedAlone),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(rank: u32, words: &str) -> ProcessExit {
        let exit = Exit { rank: Some(rank), code: 1, last_words: words.into(), ..Exit::default() };
        ProcessExit {
            exit,
            is_failure: true,
            was_stopped: false,
            is_helper: false,
            traceback_age: None,
        }
    }

    fn blamed(ends: impl IntoIterator<Item = (u64, ProcessExit)>) -> Exit {
        let mut blame = Blame::default();
        for (ms, process) in ends {
            blame.add(Duration::from_millis(10_000 + ms), HostId(0), process);
        }
        blame.culprit().unwrap().1.clone()
    }

    #[test]
    fn a_peer_that_exits_first_is_not_blamed() {
        let ends = [(0, failure(0, "Connection reset by peer")), (900, failure(2, "ValueError"))];
        assert_eq!(blamed(ends).rank, Some(2));
    }

    #[test]
    fn the_earliest_traceback_wins_over_the_earliest_exit() {
        let slow = ProcessExit {
            traceback_age: Some(Duration::from_millis(1500)),
            ..failure(2, "ValueError")
        };
        assert_eq!(blamed([(0, failure(0, "collective failed")), (900, slow)]).rank, Some(2));
    }

    #[test]
    fn a_traceback_from_long_before_does_not() {
        let logged =
            ProcessExit { traceback_age: Some(Duration::from_secs(3)), ..failure(0, "KeyError") };
        assert_eq!(blamed([(0, failure(1, "fatal")), (1000, logged)]).rank, Some(1));
    }

    #[test]
    fn an_old_warning_about_a_connection_clears_nobody() {
        let culprit = failure(0, "metrics: connection refused, going offline\nfatal: bad config");
        assert_eq!(blamed([(0, culprit), (500, failure(1, "gave up"))]).rank, Some(0));
    }

    #[test]
    fn a_silent_death_wins_over_noise_that_overtook_it() {
        assert_eq!(
            blamed([(0, failure(0, "collective failed")), (5, failure(3, ""))]).rank,
            Some(3)
        );
    }

    #[test]
    fn a_rank_stopped_while_raising_is_blamed_with_pythons_code() {
        let mut stuck = failure(2, "ValueError");
        stuck.was_stopped = true;
        stuck.traceback_age = Some(Duration::from_secs(6));
        stuck.exit.code = 143;
        stuck.exit.signal = Some("SIGTERM".into());
        let culprit = blamed([(0, failure(0, "Broken pipe")), (5000, stuck)]);
        assert_eq!((culprit.rank, culprit.code), (Some(2), 1));
    }

    #[test]
    fn a_rank_that_exited_0_is_blamed_only_if_a_collective_has_missed_it() {
        let leaver = |errors: &[&str]| {
            let mut blame = Blame::default();
            let finished = ProcessExit { is_failure: false, ..failure(2, "") };
            for process in errors.iter().map(|it| failure(0, it)).chain([finished]) {
                blame.add(Duration::from_secs(10), HostId(0), process);
            }
            match blame.early_leaver() {
                Some(Leaver::Known(_, exit)) => exit.rank,
                _ => None,
            }
        };
        let missed = "[gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer";
        assert_eq!(leaver(&[missed]), Some(2));
        assert_eq!(leaver(&["ncclRemoteError: remote process exited"]), Some(2));
        assert_eq!(leaver(&[missed, "ValueError"]), None);
        assert_eq!(leaver(&[missed, "[gloo] Timed out waiting 1800000ms for recv"]), None);
        assert_eq!(leaver(&["upload failed: Connection reset by peer"]), None);
        assert_eq!(leaver(&[]), None);
    }

    #[test]
    fn a_rank_stopped_while_raising_its_own_reset_comes_before_one_that_missed_it() {
        let traceback_age = Some(Duration::from_secs(4));
        let reset = failure(2, "ConnectionResetError: Connection reset by peer");
        let stuck = ProcessExit { was_stopped: true, traceback_age, ..reset };
        let ends = [(0, failure(0, "[gloo] Connection closed by peer")), (3000, stuck)];
        assert_eq!(blamed(ends).rank, Some(2));
    }

    #[test]
    fn a_workers_error_comes_before_a_helpers() {
        let helper = ProcessExit { is_helper: true, ..failure(9, "node 1 is timed out") };
        assert_eq!(blamed([(0, helper), (500, failure(1, "ValueError"))]).rank, Some(1));
    }

    #[test]
    fn an_error_that_may_be_its_own_comes_between_a_sure_one_and_a_victims() {
        for doubtful in ["EOFError: Ran out of input", "ConnectionRefusedError: Connection refused"]
        {
            let beside = |other| blamed([(0, failure(0, other)), (900, failure(2, doubtful))]).rank;
            assert_eq!(beside("Connection closed by peer"), Some(2));
            let later = [(0, failure(2, doubtful)), (900, failure(0, "ValueError"))];
            assert_eq!(blamed(later).rank, Some(0));
        }
    }
}
