//! Runs two ranks on each of two hosts that Slurm chooses. Depends on `launch-runner-slurm` alone.

use std::process::ExitCode;

use launch_runner_slurm::{Error, Job, Placement, Runner, Slurm};

fn main() -> Result<ExitCode, Error> {
    let job = Job::placed("sh", Placement::Anywhere { nodes: 2, slots: Some(2) })
        .args(["-c", r#"echo "rank $RANK of $WORLD_SIZE on $(hostname)""#]);
    let invocation = Slurm.get_cmd(&job)?;
    Ok(invocation.run()?.into())
}
