//! Runs two ranks on each host named on the command line, through a command of our choice. Depends
//! on `launch-runner-exec` alone.

use std::process::ExitCode;

use launch_runner_exec::{Error, Exec, Host, Job, Runner};

fn main() -> Result<ExitCode, Error> {
    let hosts = std::env::args().skip(1).map(|name| Host::new(name, 2));
    let mut job =
        Job::new("sh", hosts).args(["-c", r#"echo "rank $RANK of $WORLD_SIZE on $(hostname)""#]);
    job.launcher_args = ["ssh", "{host}", "nice"].map(String::from).to_vec();
    Ok(Exec.get_cmd(&job)?.run()?.into())
}
