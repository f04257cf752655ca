//! Runs two ranks in each of two new pods, with the launcher arguments on the command line. Depends
//! on `launch-runner-kubernetes` and `tokio`.

use std::process::ExitCode;

use launch_runner_kubernetes::{Error, Job, Kubernetes, Placement, Runner, acquire};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, Error> {
    let runner = Kubernetes::default();
    let mut job = Job::placed("sh", Placement::Anywhere { nodes: 2, slots: Some(2) })
        .args(["-c", r#"echo "rank $RANK of $WORLD_SIZE on node$NODE_RANK""#]);
    job.launcher_args = std::env::args().skip(1).collect();
    let release = acquire::all(&runner, &mut job, &|reason| eprintln!("waiting: {reason}")).await?;
    let code = runner.get_cmd(&job)?.run_async().await?;
    release.finish().await?;
    Ok(code.into())
}
