//! What must hold at the end of every simulated job.

use std::time::Duration;

use super::cluster::{Cluster, Processes};
use super::scenario::{Backend, Fault, HOST_TIMEOUT, Injection};
use crate::model::{Attempt, Outcome, Report};

/// A fault may show this long after it has passed: in a lease that runs out, or in a broken
/// connection that nobody has noticed.
const AFTERMATH: Duration = HOST_TIMEOUT.saturating_mul(2);

pub fn check(cluster: &Cluster, report: &Report) -> Result<(), String> {
    no_attempts_overlap(cluster, report)?;
    if report.exit_code != 0 && cluster.scenario.has_restarts {
        return Err("the job has ended although it could go on".to_owned());
    }
    replicas_fail_alone(cluster, report)?;
    report.attempts.iter().try_for_each(|attempt| blamed_hosts_had_faults(cluster, attempt))?;
    let is_left = |it: &&Processes| {
        it.has_worker
            || it.has_guardian
            || it.ranks.is_some_and(|attempt| !is_unconfirmed(report, attempt, it.host))
    };
    match cluster.agents.iter().find(is_left) {
        Some(agent) => Err(format!("a process is left on n{}", agent.host)),
        None => Ok(()),
    }
}

/// No crash of a rank makes the other replicas restart.
fn replicas_fail_alone(cluster: &Cluster, report: &Report) -> Result<(), String> {
    let is_checked = cluster.scenario.replica_hosts.is_some() && cluster.scenario.has_restarts;
    match report.attempts.iter().find(|it| is_checked && it.outcome == Outcome::Failed) {
        Some(attempt) => {
            Err(format!("a crash has ended attempt {} for all replicas", attempt.number))
        }
        None => Ok(()),
    }
}

fn is_unconfirmed(report: &Report, attempt: u32, host: usize) -> bool {
    report.attempts[attempt as usize].unconfirmed.contains(&format!("n{host}"))
}

/// The one exception: nothing on the host enforced the lease, a further fault kept it from being
/// cleared, and the report says so.
fn no_attempts_overlap(cluster: &Cluster, report: &Report) -> Result<(), String> {
    for overlap in &cluster.overlaps {
        let is_reported = is_unconfirmed(report, overlap.attempt, overlap.host);
        let (began, ended) = lifetime(cluster, overlap.attempt);
        let hinders_clearing = |it: &Injection| match it.fault {
            _ if !is_felt(cluster, it, began, ended) => false,
            Fault::RankCrashes | Fault::Kill { .. } => false,
            Fault::HeadStalls(_) | Fault::HeadCutOff(_) => true,
            _ => it.host == overlap.host || cluster.scenario.backend == Backend::Mpi,
        };
        let is_hindered = cluster.scenario.faults.iter().any(hinders_clearing);
        if !(overlap.was_unguarded && is_hindered && is_reported) {
            return Err(format!("two attempts overlap: {overlap:?}"));
        }
    }
    Ok(())
}

/// From the start of an attempt to that of the next.
fn lifetime(cluster: &Cluster, attempt: u32) -> (Duration, Duration) {
    let starts = &cluster.attempt_starts;
    let began = starts.range(..=attempt).next_back().map_or(Duration::ZERO, |it| *it.1);
    (began, starts.range(attempt + 1..).next().map_or(Duration::MAX, |it| *it.1))
}

/// Whether the head can meet a fault between these times. It notices nothing while it stalls.
fn is_felt(cluster: &Cluster, it: &Injection, began: Duration, ended: Duration) -> bool {
    let stalls = cluster.scenario.faults.iter().map(|other| match other.fault {
        Fault::HeadStalls(length) | Fault::LauncherFails(length) => length,
        _ => Duration::ZERO,
    });
    let felt_until = it.at + it.fault.length() + AFTERMATH + stalls.sum();
    it.at <= ended && (it.fault == Fault::Crash(None) || felt_until >= began)
}

fn blamed_hosts_had_faults(cluster: &Cluster, attempt: &Attempt) -> Result<(), String> {
    let (began, ended) = lifetime(cluster, attempt.number);
    let had = |name: &str, is_cause: &dyn Fn(&Injection, bool) -> bool| {
        let mut faults =
            cluster.scenario.faults.iter().filter(|it| is_felt(cluster, it, began, ended));
        faults.any(|it| is_cause(it, name == format!("n{}", it.host)))
    };
    let loses_host = |it: &Injection, is_there: bool| match it.fault {
        Fault::RankCrashes | Fault::HeadStalls(_) => false,
        Fault::HeadCutOff(_) => may_be_left_with_one_host(cluster, attempt),
        _ => is_there,
    };
    let fails_rank = |it: &Injection, is_there| it.fault == Fault::RankCrashes && is_there;
    let innocent = attempt.lost_hosts.iter().find(|name| !had(name, &loses_host));
    let of_replicas = attempt.replica_failures.iter().filter_map(|it| it.culprit.as_ref());
    let mut culprits = attempt.culprit.iter().chain(of_replicas).map(|exit| &exit.host);
    match innocent.or(culprits.find(|name| !had(name, &fails_rank))) {
        Some(name) => Err(format!("attempt {} blames {name}, which had no fault", attempt.number)),
        None => Ok(()),
    }
}

/// With only one host left to listen to, a head that is cut off cannot tell whose network has
/// failed. Each other fault can take one host away, and one of the head or the launcher any number.
fn may_be_left_with_one_host(cluster: &Cluster, attempt: &Attempt) -> bool {
    let (began, ended) = lifetime(cluster, attempt.number);
    let faults = cluster.scenario.faults.iter().filter(|it| it.fault != Fault::RankCrashes);
    let hits_all = |it: &&Injection| {
        matches!(it.fault, Fault::HeadStalls(_) | Fault::HeadCutOff(_) | Fault::LauncherFails(_))
            && is_felt(cluster, it, began, ended)
    };
    let is_joined = cluster.scenario.backend == Backend::Joined;
    faults.clone().filter(hits_all).count() > 1
        || attempt.hosts.len() < faults.count() + 1 + usize::from(is_joined)
}
