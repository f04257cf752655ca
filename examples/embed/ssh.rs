//! Runs two ranks on each host named on the command line. Depends on `launch-runner-ssh` alone.

use std::process::ExitCode;

use launch_runner_ssh::{Error, Host, Job, Runner, Ssh};

fn main() -> Result<ExitCode, Error> {
    let hosts = std::env::args().skip(1).map(|name| Host::new(name, 2));
    let job =
        Job::new("sh", hosts).args(["-c", r#"echo "rank $RANK of $WORLD_SIZE on $(hostname)""#]);
    Ok(Ssh.get_cmd(&job)?.run()?.into())
}
