//! Deciding why an attempt has ended, once all its processes have.

use std::collections::HashSet;
use std::time::Duration;

use launch_runner_core::{Error, ErrorKind};

use super::blame::{Blame, Leaver};
use super::host::LauncherState;
use super::pool::Pool;
use super::progress::{NO_MATCH, NO_MATCH_HINT};
use super::{Rules, Supply, Time, World};
use crate::model::{Attempt, Exit, HostId, Outcome, text};

const DISTINCT_ERRORS_SHOWN: usize = 5;
/// How soon after the loss of a spare a launcher ends on the other hosts, if it does.
const SPARE_LOSS_DELAY: Duration = Duration::from_secs(60);

/// Why a host was taken out of use.
pub struct HostFailure {
    pub host: HostId,
    pub cause: Cause,
    pub error: Error,
    /// It had missed several heartbeats by then.
    pub was_quiet: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The launcher could not log in to it.
    Unreachable,
    LauncherExited,
    /// Its agent could not prepare it.
    NotPrepared,
    /// Its agent was signalled, and said so.
    AgentLeft,
    Disconnected,
    /// Its agent stopped answering.
    Silent,
    /// The head has stalled or been cut off, so the host is not at fault.
    Head,
}

impl Cause {
    /// Whether it cannot be a mere effect of a launcher that is ending on all its hosts.
    pub fn singles_out_the_host(self) -> bool {
        matches!(self, Self::Unreachable | Self::Silent)
    }
}

impl HostFailure {
    /// A host that had gone quiet was in trouble before any launcher ended its agent.
    fn is_singled_out(&self) -> bool {
        self.cause != Cause::Head && (self.cause.singles_out_the_host() || self.was_quiet)
    }

    /// The error, with the host's name if the host is at fault.
    pub fn located(&self, pool: &Pool) -> Error {
        match self.cause {
            Cause::Head => self.error.clone(),
            _ => pool[self.host].locate(self.error.clone()),
        }
    }
}

/// How an attempt has ended, and the hosts at fault.
pub struct Verdict {
    pub attempt: Attempt,
    pub culprit_host: Option<HostId>,
    pub lost_hosts: Vec<HostId>,
}

/// What is learnt in the course of an attempt.
#[derive(Default)]
pub struct Evidence {
    /// Until the verdict, its outcome is the first reason to stop.
    pub attempt: Attempt,
    pub blame: Blame,
    /// The rank that the collectives have shown to be at fault, and its host.
    pub odd_rank: Option<(HostId, Exit)>,
    pub lost_hosts: Vec<HostFailure>,
    pub first_loss_at: Option<Time>,
    /// The last spare that the launcher said it had lost, and when.
    pub lost_spare: Option<(Time, HostFailure)>,
    began: Time,
}

impl Evidence {
    pub fn new(number: u32, hosts: &[HostId], world: &World) -> Self {
        let hosts = hosts.iter().map(|&host| &world.pool[host]);
        let attempt = Attempt {
            number,
            hosts: hosts.clone().map(|host| host.name().to_owned()).collect(),
            ranks: hosts.fold(0, |sum: u32, host| sum.saturating_add(host.slots)),
            ..Attempt::default()
        };
        Self { attempt, began: world.now, ..Self::default() }
    }

    /// `ending` is why the job ends, if it does.
    pub fn verdict(self, ending: Option<&Attempt>, world: &World) -> Verdict {
        let Self {
            mut attempt,
            mut blame,
            odd_rank,
            mut lost_hosts,
            first_loss_at,
            lost_spare,
            began,
        } = self;
        let is_all_or_none = world.rules.is_all_or_none();
        if let Some(((at, spare), first_loss_at)) = lost_spare.zip(first_loss_at)
            && is_all_or_none
            && first_loss_at <= at + SPARE_LOSS_DELAY
        {
            lost_hosts.push(spare);
        }
        let is_host_down = lost_hosts.iter().any(HostFailure::is_singled_out);
        let may_be_abort = world.rules.supply == Supply::Mpi && !is_host_down;
        // A scheduler that has lost a node kills the ranks on the others.
        let was_killed_by_launcher = is_all_or_none
            && (is_host_down || world.launcher.log.has_unreachable_host())
            && blame.culprit().is_some_and(|(_, exit)| exit.signal.as_deref() == Some("SIGKILL"));
        let is_rank_at_fault = blame.is_certain() && !was_killed_by_launcher;
        attempt.outcome = match attempt.outcome {
            Outcome::Failed if !is_rank_at_fault && !lost_hosts.is_empty() => Outcome::HostLost,
            // An MPI launcher ends the agents when a rank aborts, so the rank is the cause.
            Outcome::HostLost if is_rank_at_fault && may_be_abort => Outcome::Failed,
            first => first,
        };
        // A scheduler's signal can end a rank, or an agent, before the head hears of that signal.
        let cancellation = ending.filter(|ending| {
            let killed_the_culprit =
                blame.culprit().is_some_and(|it| it.1.code == ending.exit_code);
            ending.outcome == Outcome::Cancelled && (!blame.is_certain() || killed_the_culprit)
        });
        let (mut culprit_host, mut at_fault) = (None, Vec::new());
        match (attempt.outcome, cancellation) {
            (Outcome::HostLost | Outcome::Failed, Some(cancellation)) => {
                attempt.outcome = Outcome::Cancelled;
                attempt.exit_code = cancellation.exit_code;
            }
            (Outcome::Failed, _) => {
                let failed = blame.culprit().map(|(host, exit)| (host, exit.clone()));
                attempt.exit_code = failed.as_ref().map_or(1, |(_, exit)| exit.code);
                let cause = match (odd_rank.zip(failed.as_ref()), blame.early_leaver()) {
                    (Some(((host, odd), (_, failed))), _) if odd.rank == failed.rank => {
                        Some((host, Exit { problem: odd.problem, ..failed.clone() }))
                    }
                    (Some(((host, odd), (_, failed))), _) => {
                        Some((host, Exit { code: failed.code, ..odd }))
                    }
                    (None, Some(Leaver::Known(host, exit))) => Some((host, exit)),
                    (None, Some(Leaver::Undecided(verdict))) => {
                        attempt.verdict = Some(verdict);
                        None
                    }
                    (None, None) => None,
                };
                // The rank that failed shows what the fault of another has led to.
                if let Some(((_, cause), (_, failed))) = cause.as_ref().zip(failed.as_ref())
                    && cause.rank != failed.rank
                {
                    blame.followers.extend(failed.rank);
                    attempt.failed_peer = Some(failed.clone());
                }
                (culprit_host, attempt.culprit) = cause.or(failed).unzip();
            }
            (Outcome::Hung, _) => {
                attempt.error = hang_error(odd_rank.is_some(), world);
                let code = attempt.exit_code;
                let culprit = odd_rank.map(|(host, exit)| (host, Exit { code, ..exit }));
                (culprit_host, attempt.culprit) = culprit.unzip();
            }
            (Outcome::HostLost, _) => {
                let (error, hosts) = explain_losses(lost_hosts, world);
                let name = |host: &HostId| world.pool[*host].name().to_owned();
                attempt.lost_hosts = hosts.iter().map(name).collect();
                at_fault = hosts;
                attempt.error = Some(error);
                attempt.exit_code = 125;
            }
            (outcome, _) => {
                attempt.error = attempt.error.or(time_limit_error(outcome, &world.rules))
            }
        }
        if attempt.exit_code == 0 && !attempt.survivors.is_empty() {
            attempt.exit_code = 125;
        }
        attempt.seconds = (world.now - began).as_secs_f64();
        attempt.followers = blame.followers;
        attempt.stopped = blame.stopped;
        // A culprit that failed without exiting, as by a health check, was also stopped later.
        let culprit = attempt.culprit.as_ref().and_then(|culprit| culprit.rank);
        for others in [&mut attempt.followers, &mut attempt.stopped] {
            others.retain(|rank| Some(*rank) != culprit);
            others.sort_unstable();
        }
        attempt.killed.sort_unstable();
        Verdict { attempt, culprit_host, lost_hosts: at_fault }
    }
}

/// The error for the losses of an attempt, and the hosts that were at fault and did not only follow.
fn explain_losses(mut lost: Vec<HostFailure>, world: &World) -> (Error, Vec<HostId>) {
    let pool = &world.pool;
    let mut seen = HashSet::new();
    lost.retain(|it| seen.insert(it.host));
    let of_head = lost.iter().find(|it| it.cause == Cause::Head);
    // A launcher for several hosts also exits when its last agent has, so that may be an effect.
    let of_launcher = lost.iter().enumerate().find(|(place, it)| {
        let was_killed = pool[it.host].launcher == LauncherState::Killed;
        it.cause == Cause::LauncherExited && (*place == 0 || was_killed)
    });
    let general = of_head.or(of_launcher.map(|(_, it)| it)).map(|it| it.error.clone());
    let has_unnamed_failure =
        world.rules.launcher_is_scheduler && world.launcher.log.has_unreachable_host();
    if lost.iter().any(HostFailure::is_singled_out)
        && (general.is_some() || world.rules.is_all_or_none())
    {
        lost.retain(HostFailure::is_singled_out);
    } else if let Some(error) = general {
        return (error, Vec::new());
    } else if has_unnamed_failure && lost.len() > 1 {
        return (Error::cluster("the scheduler has lost a node, and ended the job"), Vec::new());
    } else if world.rules.is_all_or_none() {
        // After the first loss, the launcher ends the other agents itself.
        lost.truncate(1);
    } else {
        lost.retain(|it| it.cause != Cause::LauncherExited);
    }
    let mut hosts: Vec<_> = lost.iter().map(|it| it.host).collect();
    hosts.sort_unstable();
    (combine(&lost, pool), hosts)
}

/// The error that goes with `outcome`, if that is the end of the job's time.
pub fn time_limit_error(outcome: Outcome, rules: &Rules) -> Option<Error> {
    let limit = humantime::format_duration(rules.timeout.filter(|_| outcome == Outcome::TimedOut)?);
    let error = Error::new(ErrorKind::Timeout, format!("the job has run for {limit}"));
    Some(error.hint("raise --timeout if it needs longer"))
}

fn hang_error(has_culprit: bool, world: &World) -> Option<Error> {
    let (rules, limit) = (&world.rules, world.hang_limit?);
    if rules.has_progress && !world.history.has_matched {
        let message = format!("no progress for {}, and {NO_MATCH} so far", text::seconds(limit));
        let hint = format!("{NO_MATCH_HINT}, or raise --hang-timeout if the start takes longer");
        return Some(Error::new(ErrorKind::Timeout, message).hint(hint));
    }
    let what = if rules.has_progress { "no progress for" } else { "no rank has written for" };
    let message = match rules.learns_hang_timeout {
        true => format!("{what} {}, the limit learned from the job so far", text::seconds(limit)),
        false => format!("{what} {}", humantime::format_duration(limit)),
    };
    let hint = match (has_culprit, rules.learns_hang_timeout) {
        (_, true) => "if so long a pause is normal, give --hang-timeout a longer time than this",
        (true, _) => "if so long a pause is normal, raise --hang-timeout",
        _ => "the rarest stack comes first, and is most often what the others wait for",
    };
    Some(Error::new(ErrorKind::Timeout, message).hint(hint))
}

/// One error for the failures of many hosts. Equal messages are shown once, with all their hosts.
pub fn combine(failures: &[HostFailure], pool: &Pool) -> Error {
    let Some(first) = failures.first() else { return Error::cluster("too few hosts are left") };
    let mut groups: Vec<(&str, Vec<HostId>)> = Vec::new();
    let mut not_shown = 0;
    for HostFailure { host, error, .. } in failures {
        match groups.iter().position(|(message, _)| *message == error.message) {
            Some(group) => groups[group].1.push(*host),
            None if groups.len() < DISTINCT_ERRORS_SHOWN => {
                groups.push((&error.message, vec![*host]))
            }
            None => not_shown += 1,
        }
    }
    let lines = groups.into_iter().map(|(message, mut hosts)| {
        hosts.sort_unstable();
        match hosts.iter().any(|&host| pool[host].name.is_some()) {
            true => format!("{}: {message}", pool.names(hosts)),
            false => message.to_owned(),
        }
    });
    let more = (not_shown > 0).then(|| format!("and {not_shown} more hosts"));
    let mut error = first.error.clone();
    error.message = lines.chain(more).collect::<Vec<_>>().join("\n");
    error
}
