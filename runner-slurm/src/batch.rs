//! Submits a job with `sbatch`.
//!
//! All options go on the command line, so that none of the user's text can become a directive.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use launch_runner_core::options::{self, LOGIN_VARIABLES};
use launch_runner_core::prelude::*;
use launch_runner_core::submit::{SchedulerJob, Submission, SubmissionPlan};

use crate::arguments::{self, PER_NODE, PerRank, Ranks, TOTAL};
use crate::input::{self, is_given};
use crate::tres::Gpus;
use crate::{allocation, query, queue, script, time};

/// The options that only `srun` has, or that would put the batch script itself in a container.
/// These take a value.
const STEP_OPTIONS: &str = "--bcast-exclude --container --container-env --container-id \
    --container-image --container-mounts --container-name --container-save --container-workdir \
    --cpu-bind --cpu_bind --epilog --mpi --prolog --slurmd-debug --task-epilog --task-prolog \
    --threads -T";
/// These take none, or only after an `=`.
const STEP_SWITCHES: &str = "--bcast --compress --container-entrypoint --container-entrypoint-log \
    --container-mount-home --container-readonly --container-remap-root --container-writable \
    --disable-status -X --exact --kill-on-bad-exit -K --label -l --no-container-entrypoint \
    --no-container-mount-home --no-container-remap-root --overlap --preserve-env -E --send-libs \
    --unbuffered -u";

/// The options that cannot be honoured, each with what to do instead.
const REFUSED: &[(&[&str], &str)] = &[
    (&["--output", "-o", "--error", "-e"], "read the output with `launch logs`, or use --log-dir"),
    (&["--array", "-a"], "submit each job by itself"),
    (&["--wait", "-W"], "follow the job with `launch logs -f`"),
    (&["--requeue", "--no-requeue"], "use the option --requeue N of launch, or leave that out"),
    (&["--no-kill", "-k"], "use --spares, or --num-nodes MIN:MAX"),
    (&["--test-only"], "use --dry-run"),
    (&["--wrap", "--jobid", "--pty", "--open-mode"], "leave it out"),
];

/// `sbatch` would read these as some of those options.
const REFUSED_VARIABLES: [&str; 7] = [
    "SBATCH_ARRAY_INX",
    "SBATCH_ERROR",
    "SBATCH_NO_KILL",
    "SBATCH_NO_REQUEUE",
    "SBATCH_OUTPUT",
    "SBATCH_REQUEUE",
    "SBATCH_WAIT",
];

/// These lead to the cluster, and say nothing about an allocation.
const CLUSTER_VARIABLES: [&str; 4] =
    ["SLURM_CLUSTERS", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"];

pub(crate) fn plan(submission: &Submission) -> Result<SubmissionPlan, Error> {
    let job = &submission.job;
    let (command, step_arguments) = sbatch(submission)?;
    let limit = input::value(job, &["--time", "-t"]).or(options::text(job, "SBATCH_TIMELIMIT"));
    let mut plan = SubmissionPlan::default();
    plan.command = command.to_string();
    plan.script = script::of(submission);
    plan.launcher_args = step_arguments;
    plan.time_limit_seconds = limit.and_then(|text| time::limit_in_seconds(&text));
    Ok(plan)
}

pub(crate) fn submit(submission: &Submission) -> Result<SchedulerJob, Error> {
    let job = &submission.job;
    let mut command = sbatch(submission)?.0.to_std();
    // The controller stores the environment of `sbatch`, so that gets no secret of the user's.
    let is_in_allocation = allocation::exists(job);
    let is_needed = |name: &OsString| name.to_str().is_some_and(|it| needs(it, is_in_allocation));
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_needed(name)));
    let printed = query::run(command, &script::of(submission)).map_err(|failure| match failure
        .was_refused
    {
        true => Error::usage(failure.message).hint("correct --launcher-args, or the job's size"),
        false => Error::cluster(failure.message).hint("see in `squeue` whether the job is there"),
    })?;
    let (id, cluster) = printed.lines().rev().find_map(accepted).ok_or_else(|| {
        Error::cluster(format!("sbatch has printed no job id: {}", printed.trim()))
            .hint("see in `squeue` whether the job is there")
    })?;
    Ok(queue::job(id, cluster.map(str::to_owned).or_else(|| queue::own_cluster().ok())))
}

/// Reads `41`, or `41;cluster`.
fn accepted(line: &str) -> Option<(&str, Option<&str>)> {
    let (id, cluster) = line.split_once(';').map_or((line, None), |(id, it)| (id, Some(it)));
    input::count(id).map(|_| (id, cluster))
}

fn needs(variable: &str, is_in_allocation: bool) -> bool {
    let is_setting = variable.starts_with("SLURM_") && !is_in_allocation
        || variable.starts_with("SBATCH_") && !REFUSED_VARIABLES.contains(&variable);
    // The temporary folder and the agent's socket belong to this login.
    let is_login =
        LOGIN_VARIABLES.contains(&variable) && !matches!(variable, "TMPDIR" | "SSH_AUTH_SOCK");
    is_setting || is_login || CLUSTER_VARIABLES.contains(&variable)
}

/// The command, and the launcher arguments that are left for `srun`.
fn sbatch(submission: &Submission) -> Result<(Command, Vec<String>), Error> {
    let job = &submission.job;
    for (names, instead) in REFUSED {
        if let Some(name) = options::given_gnu(job, names) {
            let message = format!("the launcher argument {name} cannot be used with --submit");
            return Err(Error::usage(message).hint(*instead));
        }
    }
    let mut own = job.launcher_args.clone();
    let step_arguments = take_step_arguments(&mut own);
    let resources = resources(job, &mut own)?;
    let name = (submission.name.clone())
        .unwrap_or_else(|| format!("launch-{}", job.id.as_deref().unwrap_or_default()));
    let output = submission.output.as_deref().map_or(Ok("/dev/null".into()), output_pattern)?;
    let requeue = if submission.may_requeue { "--requeue" } else { "--no-requeue" };
    let command = Command::new("sbatch")
        .args(["--parsable", &format!("--job-name={name}"), requeue])
        .args((submission.dispensable_hosts > 0).then_some("--no-kill"))
        .args(["--open-mode=append"])
        .args([OsString::from_iter(["--output=".into(), output])])
        .args(resources)
        .args(own);
    Ok((command, step_arguments))
}

/// Slurm replaces `%j` and the like in the name, and drops every backslash.
fn output_pattern(path: &Path) -> Result<OsString, Error> {
    let bytes = path.as_os_str().as_bytes();
    if bytes.contains(&b'\\') {
        return Err(Error::usage(format!("Slurm cannot write to {}", path.display()))
            .hint("set XDG_STATE_HOME to a folder with no backslash in its path"));
    }
    let pieces: Vec<_> = bytes.split(|byte| *byte == b'%').collect();
    Ok(OsString::from_vec(pieces.join(&b"%%"[..])))
}

fn take_step_arguments(arguments: &mut Vec<String>) -> Vec<String> {
    let is_in = |list: &str, word: &str| {
        let name = if word.starts_with("--") { word.split('=').next() } else { word.get(..2) };
        list.split_whitespace().any(|known| Some(known) == name)
    };
    let (mut words, mut taken) = (std::mem::take(arguments).into_iter(), Vec::new());
    while let Some(word) = words.next() {
        let has_next_as_value = STEP_OPTIONS.split_whitespace().any(|known| known == word);
        if is_in(STEP_OPTIONS, &word) || is_in(STEP_SWITCHES, &word) {
            taken.push(word);
            taken.extend(has_next_as_value.then(|| words.next()).flatten());
        } else {
            arguments.push(word);
        }
    }
    taken
}

/// Asks for a task for each rank, as a user's own batch script would.
fn resources(job: &Job, own: &mut Vec<String>) -> Result<Vec<String>, Error> {
    let (per_rank, ranks, hosts) = (PerRank::take(own)?, Ranks::of(job), job.host_count() as u64);
    per_rank.check_sharing(job, &ranks)?;
    let mut words = vec![format!("--nodes={hosts}")];
    if !job.hosts().is_empty() {
        let names: Vec<_> = job.hosts().iter().map(|host| host.name.as_str()).collect();
        words.push(format!("--nodelist={}", names.join(",")));
    }
    // Slurm would fill the first nodes with a total, and leave the others too few.
    let total = input::value(job, TOTAL).and_then(|text| Gpus::parse(&text));
    let has_another_count = is_given(job, &[PER_NODE]) || arguments::gres_gpus(job).is_some();
    let share = total.filter(|it| ranks.even && it.count % hosts.max(1) == 0 && !has_another_count);
    let gpus = match share {
        Some(total) => options::take(own, TOTAL).map(|_| total.with_count(total.count / hosts)),
        None => per_rank.gpus_for(ranks.most).filter(|_| !arguments::count_gpus(job)),
    };
    // With no count of tasks, each node runs a rank for each GPU that it turns out to have.
    if ranks.known || ranks.most > 1 {
        words.push(format!("--ntasks-per-node={}", ranks.most));
    }
    words.extend(gpus.map(|gpus| format!("{PER_NODE}={gpus}")));
    words.extend(per_rank.cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
    if !per_rank.other.is_empty() {
        words.push(format!("--tres-per-task={}", per_rank.other.join(",")));
    }
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(slots: Option<u32>, arguments: &str) -> Result<SubmissionPlan, Error> {
        let mut job = Job::placed("/a b/launch", Placement::Anywhere { nodes: 2, slots });
        job.start = Start::PerHost;
        job.launcher_args = arguments.split_whitespace().map(Into::into).collect();
        let mut submission = Submission::new(job.args(["x\n#SBATCH -p y"]));
        submission.name = Some("ft".into());
        submission.output = Some("/100%j/out".into());
        plan(&submission)
    }

    #[test]
    fn arguments_are_divided_between_sbatch_and_srun() {
        let arguments =
            "-p gpu --mpi pmix -t 4:00:00 -c 4 -K1 --gpus-per-task=1 --container-image=x";
        let plan = planned(Some(8), arguments).unwrap();
        assert_eq!(
            plan.command.replace(['"', '\''], ""),
            "sbatch --parsable --job-name=ft --no-requeue --open-mode=append \
             --output=/100%%j/out --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 \
             --cpus-per-task=4 -p gpu -t 4:00:00"
        );
        assert_eq!(plan.launcher_args, ["--mpi", "pmix", "-K1", "--container-image=x"]);
        assert_eq!(plan.time_limit_seconds, Some(4 * 3600));
        assert!(plan.script.starts_with("#!/bin/sh\nexec "), "{}", plan.script);
    }

    #[test]
    fn ranks_are_counted_only_where_their_number_is_known() {
        let end = |arguments| planned(None, arguments).unwrap().command;
        assert!(end("--exclusive").ends_with("--nodes=2 --exclusive"));
        assert!(end("--gpus 8").ends_with("--ntasks-per-node=4 --gpus-per-node=4"));
        assert!(end("--gpus 3").ends_with("--nodes=2 --gpus 3"));
    }

    #[test]
    fn options_that_would_break_the_job_are_refused_by_name() {
        for (arguments, name) in [("-a0-3", "-a"), ("--wait", "--wait"), ("--error=x", "--error")] {
            let message = planned(None, arguments).unwrap_err().message;
            assert!(message.contains(&format!("argument {name} cannot")), "{message}");
        }
        assert!(planned(None, "--wait-all-nodes=1").is_ok());
    }

    #[test]
    fn sbatch_gets_no_secret_and_nothing_of_the_callers_allocation() {
        for name in ["HF_TOKEN", "TMPDIR", "SBATCH_WAIT", "SLURM_MEM_PER_NODE"] {
            assert!(!needs(name, true), "{name}");
        }
        assert!(["PATH", "SBATCH_ACCOUNT", "SLURM_CONF"].iter().all(|name| needs(name, true)));
        assert!(needs("SLURM_MPI_TYPE", false));
    }
}
