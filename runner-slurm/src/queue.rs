//! Follows, cancels and requeues a job that Slurm has accepted.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::process::Command;
use std::sync::OnceLock;
use std::time::UNIX_EPOCH;

use launch_runner_core::Error;
use launch_runner_core::env::Environment;
use launch_runner_core::submit::{Cause, CurrentJob, JobPhase, JobState, SchedulerJob};

use crate::query::{self, Failure};

const CLUSTER: &str = "--clusters=";
/// The reason comes last, since it is free text.
const FIELDS: &str = "--Format=JobArrayID:|,State:|,RestartCnt:|,Requeue:|,BatchFlag:|,\
    TimeLeft:|,EndTime:|,PreemptTime:|,exit_code:|,Reason:";

/// Clusters that share a home folder give out the same ids, so a job has its cluster's name.
pub(crate) fn job(id: &str, cluster: Option<String>) -> SchedulerJob {
    SchedulerJob::new(id, cluster.map(|name| format!("{CLUSTER}{name}")))
}

/// The name of the cluster that Slurm's commands reach from here, if they are given no other.
pub(crate) fn own_cluster() -> Result<String, Error> {
    static NAME: OnceLock<String> = OnceLock::new();
    // Only on a node is the variable sure to be this cluster's: `salloc` may have reached another.
    let on_node = std::env::var_os("SLURMD_NODENAME").and(std::env::var("SLURM_CLUSTER_NAME").ok());
    if let Some(name) = on_node.or_else(|| NAME.get().cloned()) {
        return Ok(name);
    }
    let mut scontrol = Command::new("scontrol");
    scontrol.args(["show", "config"]).env_remove("SLURM_CLUSTERS");
    let configuration = query::run(scontrol, "").map_err(unanswered)?;
    let mut settings = configuration.lines().filter_map(|line| line.split_once('='));
    let (_, name) = settings.find(|(name, _)| name.trim() == "ClusterName").ok_or_else(|| {
        Error::cluster("`scontrol show config` has printed no ClusterName")
            .hint("report this, with the version of Slurm")
    })?;
    Ok(NAME.get_or_init(|| name.trim().to_owned()).clone())
}

pub(crate) fn current(environment: &Environment) -> Option<CurrentJob> {
    let text = |name| environment.get(OsStr::new(name))?.to_str().filter(|it| !it.is_empty());
    // The last task of an array has the array's own id, which would mean all its tasks.
    let id = match (text("SLURM_ARRAY_JOB_ID"), text("SLURM_ARRAY_TASK_ID")) {
        (Some(array), Some(task)) => format!("{array}_{task}"),
        _ => text("SLURM_JOB_ID")?.to_owned(),
    };
    let mut current = CurrentJob::default();
    current.job = job(&id, text("SLURM_CLUSTER_NAME").map(str::to_owned));
    current.requeues = text("SLURM_RESTART_COUNT").and_then(|it| it.parse().ok()).unwrap_or(0);
    Some(current)
}

/// Runs one `squeue` for each cluster, however many jobs there are.
pub(crate) fn states(jobs: &[SchedulerJob]) -> Result<Vec<JobState>, Error> {
    let mut by_cluster = BTreeMap::<_, Vec<_>>::new();
    for job in jobs {
        by_cluster.entry(&job.launcher_args).or_default().push(checked_id(job)?);
    }
    let mut known = BTreeMap::new();
    for (arguments, ids) in by_cluster {
        let mut squeue = command("squeue", arguments)?;
        squeue.args(["--noheader", "--all", "--array", "--states=all", FIELDS]);
        squeue.arg(format!("--jobs={}", ids.join(","))).env("SLURM_TIME_FORMAT", "%s");
        let printed = match query::run(squeue, "") {
            Err(failure) if is_unknown_job(&failure) => String::new(),
            printed => printed.map_err(unanswered)?,
        };
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        // A line that is skipped would make its job count as ended.
        for line in printed.lines().filter(|line| line.contains('|')) {
            let (id, state) = parse(line, now).ok_or_else(|| {
                Error::cluster(format!("cannot read this line of squeue: {line}"))
                    .hint("report it, with the version of Slurm")
            })?;
            known.insert((arguments, id.to_owned()), state);
        }
    }
    let state = |job: &SchedulerJob| known.get(&(&job.launcher_args, job.id.clone())).cloned();
    Ok(jobs.iter().map(|job| state(job).unwrap_or_default()).collect())
}

pub(crate) fn cancel(job: &SchedulerJob) -> Result<(), Error> {
    let mut scancel = command("scancel", &job.launcher_args)?;
    // With this option, a job that has ended already is no error.
    scancel.args(["--quiet", checked_id(job)?]);
    query::run(scancel, "").map(drop).map_err(unanswered)
}

/// A plain `scontrol requeue` also revives a job that has just been cancelled. With `incomplete`,
/// the controller requeues only a job that is running.
pub(crate) fn requeue(job: &SchedulerJob, is_ending: bool) -> Result<(), Error> {
    let mut scontrol = command("scontrol", &job.launcher_args)?;
    scontrol.arg("requeue").args((!is_ending).then_some("incomplete")).arg(checked_id(job)?);
    query::run(scontrol, "").map(drop).map_err(unanswered)
}

/// The id comes from a variable or a file, and must not become an option or a list.
fn checked_id(job: &SchedulerJob) -> Result<&str, Error> {
    let id = job.id.as_str();
    let is_id = id.splitn(2, '_').all(|part| part.parse::<u32>().is_ok() && !part.starts_with('+'));
    is_id.then_some(id).ok_or_else(|| {
        Error::usage(format!("{id:?} is not the id of a Slurm job"))
            .hint("leave Slurm's variables as they are")
    })
}

fn command(program: &str, arguments: &[String]) -> Result<Command, Error> {
    let mut command = Command::new(program);
    // The option needs Slurm's database, so it is given only for another cluster than ours.
    let cluster = arguments.iter().find_map(|word| word.strip_prefix(CLUSTER));
    let own = cluster.map(|_| own_cluster()).transpose()?;
    let other = cluster.filter(|_| own.as_deref() != cluster);
    command.args(other.map(|name| format!("{CLUSTER}{name}"))).env_remove("SLURM_CLUSTERS");
    // The user's default filters would hide the job.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|it| it.starts_with("SQUEUE_") || it.starts_with("SCANCEL_")) {
            command.env_remove(name);
        }
    }
    Ok(command)
}

fn is_unknown_job(failure: &Failure) -> bool {
    failure.message.contains("Invalid job id")
}

fn unanswered(failure: Failure) -> Error {
    Error::cluster(failure.message).hint("see whether `scontrol ping` reaches the job's cluster")
}

fn parse(line: &str, now: u64) -> Option<(&str, JobState)> {
    let fields: Vec<_> = line.splitn(10, '|').map(str::trim).collect();
    let &[id, name, requeues, may_requeue, is_batch, left, end, preempted_at, status, reason] =
        fields.as_slice()
    else {
        return None;
    };
    let mut state = JobState::default();
    state.phase = match name {
        "PENDING" | "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD"
        | "SPECIAL_EXIT" => JobPhase::Queued,
        "COMPLETING" | "STAGE_OUT" => JobPhase::Ending,
        "BOOT_FAIL" | "CANCELLED" | "COMPLETED" | "DEADLINE" | "FAILED" | "NODE_FAIL"
        | "OUT_OF_MEMORY" | "PREEMPTED" | "TIMEOUT" => JobPhase::Ended,
        _ => JobPhase::Running,
    };
    state.requeues = requeues.parse().ok()?;
    state.can_requeue = may_requeue != "0" && is_batch != "0";
    // While a job is completing, Slurm hides the state that it will end in.
    let is_preempted = preempted_at.parse::<u64>().is_ok_and(|time| time > 0);
    state.cause = match (state.phase, name, reason) {
        (JobPhase::Queued, ..) => None,
        (_, "CANCELLED", _) => Some(Cause::Cancelled),
        (_, "PREEMPTED", _) => Some(Cause::Preempted),
        (_, "TIMEOUT" | "DEADLINE", _) => Some(Cause::TimeLimit),
        (_, "NODE_FAIL" | "BOOT_FAIL", _) => Some(Cause::NodeFailure),
        (JobPhase::Ended, ..) => None,
        _ if is_preempted => Some(Cause::Preempted),
        (JobPhase::Ending, _, "TimeLimit") => Some(Cause::TimeLimit),
        (JobPhase::Ending, _, "NodeDown") => Some(Cause::NodeFailure),
        _ => None,
    };
    match state.phase {
        JobPhase::Queued => state.queue_reason = (reason != "None").then(|| reason.to_owned()),
        // A job's end can move while its limit stays, as in the grace time of a preemption.
        JobPhase::Running if is_preempted || left != "UNLIMITED" => {
            state.seconds_left = end.parse().ok().map(|end: u64| end.saturating_sub(now));
        }
        JobPhase::Ended => state.exit_code = exit_code(status),
        _ => {}
    }
    Some((id, state))
}

/// Reads `CODE:SIGNAL`, or the status of `wait` that Slurm 22.05 prints.
fn exit_code(text: &str) -> Option<u8> {
    let (code, signal): (u32, u32) = match text.split_once(':') {
        Some((code, signal)) => (code.parse().ok()?, signal.parse().ok()?),
        None => text.parse().ok().map(|status: u32| (status >> 8, status & 0x7f))?,
    };
    u8::try_from(if signal > 0 { signal.saturating_add(128) } else { code }).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::JobPhase::{Ended, Ending, Queued, Running};
    use super::*;

    #[test]
    fn lines_of_squeue_give_the_phase_the_cause_and_the_time_left() {
        for (line, expected) in [
            ("PENDING|2|1|1|5:00|N/A|N/A|0:0|BeginTime", (Queued, None, None)),
            ("RUNNING|0|1|1|4:59|1299|N/A|0:0|None", (Running, None, Some(299))),
            ("RUNNING|0|1|1|UNLIMITED|NONE|N/A|0:0|None", (Running, None, None)),
            ("RUNNING|0|1|1|INVALID|990|N/A|0:0|None", (Running, None, Some(0))),
            ("RUNNING|0|1|1|4:57|1008|999|0:0|None", (Running, Some(Cause::Preempted), Some(8))),
            ("COMPLETING|2|1|1|5:00|1300|999|0:0|None", (Ending, Some(Cause::Preempted), None)),
            (
                "COMPLETING|0|1|1|INVALID|1|N/A|0:0|TimeLimit",
                (Ending, Some(Cause::TimeLimit), None),
            ),
            ("COMPLETING|0|1|1|4:59|1000|N/A|0:0|None", (Ending, None, None)),
            ("CANCELLED|1|1|1|4:59|1000|999|3:0|None", (Ended, Some(Cause::Cancelled), None)),
        ] {
            let (_, state) = parse(&format!("7|{line}"), 1000).unwrap();
            assert_eq!((state.phase, state.cause, state.seconds_left), expected, "{line}");
        }
        assert_eq!(["3:0", "0:9", "768", "9"].map(exit_code), [3, 137, 3, 137].map(Some));
    }

    #[test]
    fn only_a_single_id_reaches_a_command() {
        let is_taken = |id| checked_id(&job(id, None)).is_ok();
        assert_eq!(["41", "41_3"].map(is_taken), [true; 2]);
        assert_eq!(["", "--me", "1,2", "41_", "+1"].map(is_taken), [false; 5]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn only_a_known_state_counts_as_ended(
            name in "X[A-Z_]{0,8}",
            rest in "(\\|[0-9:NA/-]{0,22}){7}",
        ) {
            let line = format!("7|{name}|0{rest}");
            prop_assert_eq!(parse(&line, 5).unwrap().1.phase, Running);
        }
    }
}
