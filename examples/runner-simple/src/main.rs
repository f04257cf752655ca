//! The simplest backend: one ssh command for each host.

use std::process::ExitCode;

use launch_runner_core::prelude::*;
use launch_runner_core::{Script, async_trait, plugin, probe, shell};

struct Simple;

#[async_trait]
impl Runner for Simple {
    fn name(&self) -> &str {
        "simple"
    }

    async fn backend_exists(&self) -> Availability {
        probe::version("ssh", "-V", "install the OpenSSH client").await.into()
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        job.validate(self)
    }

    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.validate_args(job)?;
        let script = Script::new(job);
        let mut commands = Vec::new();
        for (index, host) in job.hosts().iter().enumerate() {
            let line = shell::for_login_shell(&script.on_host(index)?);
            let ssh = Command::new("ssh").args(&job.launcher_args).args(["-oBatchMode=yes"]);
            commands.push(ssh.args([&host.name, &line]).on([host]));
        }
        Ok(Invocation::new(commands))
    }
}

fn main() -> ExitCode {
    plugin::serve(Simple)
}
