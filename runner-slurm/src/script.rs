//! The batch script of a submitted job.

use launch_runner_core::shell::quote;
use launch_runner_core::submit::Submission;

/// How often a watcher asks the controller, in seconds.
const WATCH_INTERVAL: u32 = 20;

/// With `exec` the scheduler's signals reach the program, and not a shell.
pub(crate) fn of(submission: &Submission) -> String {
    let job = &submission.job;
    let words: Vec<_> = [&job.program].into_iter().chain(&job.args).map(quote).collect();
    let watchers = (submission.dispensable_hosts > 0).then(|| watchers(submission));
    format!("#!/bin/sh\n{}exec {}\n", watchers.unwrap_or_default(), words.join(" "))
}

/// With `--no-kill`, a job outlives even the node of its batch script, and would hold the others
/// with nothing to run. So a few of those watch for that: one more than may fail before.
fn watchers(submission: &Submission) -> String {
    let nodes = submission.job.host_count().min(submission.dispensable_hosts.saturating_add(2));
    let end = if submission.may_requeue { "scontrol requeue incomplete" } else { "scancel" };
    format!(
        r#"# Other nodes end the allocation if this one fails, which Slurm does not do with --no-kill.
env -u SLURM_GPUS -u SLURM_GPUS_PER_NODE -u SLURM_GPUS_PER_SOCKET \
  srun --nodes={nodes} --ntasks={nodes} --ntasks-per-node=1 --overlap --no-kill --kill-on-bad-exit=0 \
  --wait=0 --gres=none --mpi=none --export=ALL --input=none --output=none /bin/sh -c '
  while sleep {WATCH_INTERVAL}; do
    [ "$SLURMD_NODENAME" != "$1" ] &&
      list=$(squeue --noheader --all --states=running --format=%N --jobs="$SLURM_JOB_ID") &&
      [ -n "$list" ] && names=$(scontrol show hostnames "$list") &&
      ! echo "$names" | grep -Fqx -- "$1" && {end} "$SLURM_JOB_ID"
  done' launch-watcher "$SLURMD_NODENAME" 2>/dev/null &
"#
    )
}
