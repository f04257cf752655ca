use std::path::Path;

use launch_runner_core::mpi::{self, Flavour};
use launch_runner_core::prelude::*;
use launch_runner_core::{async_trait, options, shell, ssh};

use crate::placement;

const PROGRAM: &str = "mpirun";

/// The prefixes of the variables that configure `mpirun` itself.
const OWN_VARIABLES: &[&str] = &["OMPI_MCA_", "OMPI_ALLOW_", "OPAL_", "PRTE_", "PMIX_MCA_"];

/// The names of the parameter that holds ssh's options. Both versions know the first.
const SSH_OPTIONS: &[&str] = &["plm_rsh_args", "plm_ssh_args"];

/// The names of the parameter that replaces ssh with another remote shell.
const REMOTE_SHELL: &[&str] = &["plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"];

/// The names of the parameter that keeps `mpirun` from using Grid Engine's remote shell.
const DISABLE_QRSH: &[&str] = &["plm_rsh_disable_qrsh", "plm_ssh_disable_qrsh"];

/// When all of these are set, `mpirun` starts its daemons with `qrsh`.
const GRID_ENGINE_VARIABLES: [&str; 4] = ["SGE_ROOT", "ARC", "PE_HOSTFILE", "JOB_ID"];

/// Open MPI 5's `mpirun` sometimes hangs if a process fails at the very moment of its start, and the
/// process cannot tell when that moment has passed. So a script that cannot start the program waits
/// before it exits. A successful `exec` removes the trap.
const DELAY_FAILURE: &str = "trap '[ $? = 0 ] || sleep 1' EXIT";

/// Starts a job with one `mpirun` command of Open MPI 4 or 5.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpenMpi;

#[async_trait]
impl Runner for OpenMpi {
    fn name(&self) -> &str {
        "openmpi"
    }

    async fn backend_exists(&self) -> Availability {
        Flavour::OpenMpi.version(PROGRAM).await.into()
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        job.validate(self)?;
        placement::check(job)?;
        options::refuse_diversion(job, options::given(job, &["--xml", "--xterm"]))
    }

    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.validate_args(job)?;
        let job = &placement::check(job)?;
        let mut invocation = Invocation::default();
        let hostfile =
            invocation.add_file("hosts", mpi::with_own_name(job).host_of_each_process())?;
        // Only the sequential mapper keeps the order of the hosts and their counts.
        let mut command = Command::new(PROGRAM)
            .args(["--hostfile".as_ref(), hostfile.as_os_str()])
            .args(["-n", &job.process_count().to_string(), "--map-by", "seq"])
            .on(job.hosts());
        if options::given(job, &["--oversubscribe", "--nooversubscribe"]).is_none() {
            command = command.args(["--oversubscribe"]);
        }
        if options::given(job, &["--bind-to"]).is_none() {
            command = command.args(["--bind-to", "none"]);
        }
        let mut needed = options::LOGIN_VARIABLES.to_vec();
        if in_grid_engine_job(job) {
            needed.extend(GRID_ENGINE_VARIABLES);
        }
        options::share_environment(&mut command, job, OWN_VARIABLES, &needed);
        fill_parameters(&mut command, job);
        ssh::forbid_questions(&mut command, job);
        let script = mpi::script(job).before(DELAY_FAILURE).in_task("OMPI_COMM_WORLD_RANK")?;
        invocation.commands.push(command.args(arguments(job)?).args([shell::SH, "-c", &script]));
        Ok(invocation)
    }

    fn capabilities(&self) -> Capabilities {
        mpi::capabilities()
    }

    fn classify(&self, line: &str) -> Remark {
        match line.contains("Warning: setpgid") {
            true => Remark::Noise,
            false => ssh::classify(line),
        }
    }
}

/// The user's arguments, and the parameters for ssh. `mpirun` refuses a repeated parameter.
fn arguments(job: &Job) -> Result<Vec<String>, Error> {
    let mut words = job.launcher_args.clone();
    let mca = |name: &str, value: String| ["--mca".to_owned(), name.to_owned(), value];
    let own = parameter(job, SSH_OPTIONS);
    if own.is_none() && remote_shell_is_ssh(job) || job.ssh_port.is_some() {
        let own = own.unwrap_or_default();
        let mut value: Vec<_> = own.split_whitespace().map(str::to_owned).collect();
        value.extend(ssh::arguments(job, &value)?);
        match position(job, SSH_OPTIONS) {
            Some(at) => words[at] = value.join(" "),
            None => words.extend(mca(SSH_OPTIONS[0], value.join(" "))),
        }
    }
    // Inside a scheduler's job, its own launcher would be used in place of ssh.
    if job.ssh_port.is_some() && parameter(job, &["plm"]).is_none() {
        words.extend(mca("plm", "^slurm,tm,lsf".to_owned()));
    }
    if job.ssh_port.is_some() && in_grid_engine_job(job) && parameter(job, DISABLE_QRSH).is_none() {
        words.extend(mca(DISABLE_QRSH[0], "1".to_owned()));
    }
    Ok(words)
}

/// `mpirun` gives ssh's options to whichever remote shell it runs, and `qrsh`, `blaunch` and
/// `pbs_tmrsh` reject them.
fn remote_shell_is_ssh(job: &Job) -> bool {
    if let Some(choices) = parameter(job, REMOTE_SHELL) {
        // The value looks like `ssh -x : rsh`.
        let program = choices.split([' ', ':']).find(|word| !word.is_empty());
        return Path::new(program.unwrap_or_default()).ends_with("ssh");
    }
    let is_true = |value: String| !["0", "f", "false", "n", "no", "disabled"].contains(&&*value);
    !in_grid_engine_job(job) || parameter(job, DISABLE_QRSH).is_some_and(is_true)
}

fn in_grid_engine_job(job: &Job) -> bool {
    GRID_ENGINE_VARIABLES.iter().all(|name| options::variable(job, name).is_some())
}

/// Sets the parameters that versions 4 and 5 name differently. They are passed as variables,
/// because each version then ignores the other's.
fn fill_parameters(command: &mut Command, job: &Job) {
    let has_domain = job.hosts().iter().any(|host| {
        host.name.contains('.') && host.name.contains(|next: char| next.is_ascii_alphabetic())
    });
    for (wanted, prefix, name, value) in [
        (job.keep_going, "OMPI", "orte_abort_on_non_zero_status", "0"),
        (job.keep_going, "PRTE", "state_base_error_non_zero_exit", "0"),
        // Otherwise ssh is given the name without its domain.
        (has_domain, "OMPI", "orte_keep_fqdn_hostnames", "1"),
        (has_domain, "PRTE", "prte_keep_fqdn_hostnames", "1"),
    ] {
        if wanted && parameter(job, &[name]).is_none() {
            options::fill(command, job, &format!("{prefix}_MCA_{name}"), value);
        }
    }
}

/// The user's value of an MCA parameter, from the launcher arguments or the environment.
fn parameter(job: &Job, names: &[&str]) -> Option<String> {
    let variable = |prefix, name| options::text(job, &format!("{prefix}_MCA_{name}"));
    let given = position(job, names).map(|at| job.launcher_args[at].clone());
    given
        .or_else(|| names.iter().find_map(|name| variable("OMPI", name).or(variable("PRTE", name))))
}

/// The index of an MCA parameter's value among the launcher arguments.
fn position(job: &Job, names: &[&str]) -> Option<usize> {
    let sets = |words: &[String]| {
        words[0].starts_with('-') && words[0].ends_with("mca") && names.contains(&&*words[1])
    };
    job.launcher_args.windows(3).rposition(sets).map(|at| at + 2)
}
