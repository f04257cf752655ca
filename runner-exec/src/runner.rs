use launch_runner_core::prelude::*;
use launch_runner_core::{Script, async_trait, options, ssh};

use crate::{known, template};

/// A scheduler's remote shell finds its job and its daemons through these.
const SCHEDULER_PREFIXES: [&str; 7] = ["SGE_", "LSB_", "LSF_", "LS_", "EGO_", "SLURM_", "FLUX_"];

/// Starts a job by running the command in its launcher arguments once for each host.
///
/// `{host}` in any word stands for the host's name. What the host is to run is added at the end, or
/// else as one line for a shell in place of `{command}`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exec;

#[async_trait]
impl Runner for Exec {
    fn name(&self) -> &str {
        "exec"
    }

    async fn backend_exists(&self) -> Availability {
        // Only a job says which command it is.
        Availability::Found { version: "built in".to_owned() }
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        job.validate(self)?;
        template::validate(&job.launcher_args)?;
        known::validate(job)
    }

    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.validate_args(job)?;
        let script = Script::new(job).before(template::CLEAN_UP);
        let commands = job.hosts().iter().enumerate().map(|(index, host)| {
            let mut command = template::fill(&job.launcher_args, host, &script.on_host(index)?)?;
            hide_withheld(&mut command, job);
            Ok(command)
        });
        Ok(Invocation::new(commands.collect::<Result<Vec<_>, Error>>()?))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default().input(Input::Pipes)
    }

    fn classify(&self, line: &str) -> Remark {
        known::classify(line).unwrap_or_else(|| ssh::classify(line))
    }

    fn uses_image(&self, job: &Job) -> bool {
        known::enters_container(job)
    }
}

/// A command may need any variable, such as `KUBECONFIG` or a cloud's credentials. So the withheld
/// ones are hidden only from a command that would copy them to the host.
fn hide_withheld(command: &mut Command, job: &Job) {
    if !known::copies_environment(job) {
        return;
    }
    let is_schedulers = |name: &&str| {
        *name == "JOB_ID" || SCHEDULER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    let withheld = job.withheld.iter().map(String::as_str);
    let needed: Vec<_> = withheld.filter(is_schedulers).chain(options::LOGIN_VARIABLES).collect();
    options::share_environment(command, job, &[], &needed);
}
