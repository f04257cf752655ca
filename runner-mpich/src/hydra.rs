//! The command line of Hydra, the launcher that MPICH, MVAPICH and Intel MPI share.

use std::path::Path;

use launch_runner_core::prelude::*;
use launch_runner_core::redundant::{
    self, Redundant, is_rank_count, is_ranks_per_host, round_robin_keeps_order,
};
use launch_runner_core::{Script, Start, mpi, options, shell, ssh};

/// Not `mpirun`: Intel's is a script, which does not forward signals.
pub const PROGRAM: &str = "mpiexec";

const PLACEMENT_OPTIONS: &[&str] = &[
    "-n",
    "-np",
    "-f",
    "-hostfile",
    "-machinefile",
    "-machine",
    "-host",
    "-hosts",
    "-hostlist",
    "-ppn",
    "-perhost",
    "-grr",
    "-rr",
    "-rankmap",
    "-configfile",
];

const REDUNDANT: &[Redundant] = &[
    Redundant::Value(&["-n", "-np"], is_rank_count),
    Redundant::Value(&["-ppn", "-perhost", "-grr"], is_ranks_per_host),
    Redundant::Switch(&["-rr"], round_robin_keeps_order),
];

/// The names that one implementation gives to Hydra's options and variables.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hydra {
    /// The option for a file of `host:count` lines, whose counts are obeyed.
    hostfile: &'static str,
    /// The option that says how to reach hosts.
    bootstrap: &'static str,
    /// The variables that say the same.
    bootstrap_variables: &'static [&'static str],
    /// The variables that name a remote shell to run in place of ssh.
    remote_shell_variables: &'static [&'static str],
    /// The variable that holds more options for ssh.
    ssh_options: &'static str,
    /// The arguments that turn binding off.
    unbound: &'static [&'static str],
    /// The options and variables with which a user asks for binding.
    binding: &'static [&'static str],
}

impl Hydra {
    /// The Hydra of MPICH and MVAPICH.
    pub const MPICH: Self = Self {
        hostfile: "-f",
        bootstrap: "-launcher",
        bootstrap_variables: &["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP"],
        remote_shell_variables: &["HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC"],
        ssh_options: "HYDRA_LAUNCHER_EXTRA_ARGS",
        unbound: &["-bind-to", "none"],
        binding: &["-bind-to", "-binding", "HYDRA_BINDING"],
    };

    /// The Hydra of Intel MPI.
    pub const INTEL: Self = Self {
        hostfile: "-machinefile",
        bootstrap: "-bootstrap",
        bootstrap_variables: &["I_MPI_HYDRA_BOOTSTRAP"],
        remote_shell_variables: &["I_MPI_HYDRA_BOOTSTRAP_EXEC"],
        ssh_options: "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
        unbound: &["-genv", "I_MPI_PIN", "0"],
        binding: &["-binding", "I_MPI_PIN"],
    };

    /// The command that runs `script` once for each process of `job`.
    pub fn invocation(&self, job: &Job, script: Script) -> Result<Invocation, Error> {
        let job = &redundant::removed(job, REDUNDANT);
        let line = |host: &Host| format!("{}:{}\n", host.name, job.processes_for(host.slots));
        // A lone `localhost` needs no name that resolves.
        let listed = if job.host_count() > 1 { &mpi::with_own_name(job) } else { job };
        let mut invocation = Invocation::default();
        let hostfile =
            invocation.add_file("hosts", listed.hosts().iter().map(line).collect::<String>())?;
        let mut command = Command::new(PROGRAM)
            .args([self.hostfile.as_ref(), hostfile.as_os_str()])
            .args(["-n", &job.process_count().to_string()])
            .on(job.hosts());
        let own = ["HYDRA_", "I_MPI_", "MPIEXEC_"];
        options::share_environment(&mut command, job, &own, &options::LOGIN_VARIABLES);

        let is_given = |names: &[&str]| options::given(job, names).is_some();
        let has_own_launcher =
            is_given(&["-launcher", "-bootstrap"]) || self.names_another_remote_shell(job);
        if !has_own_launcher {
            // With a scheduler's launcher, Hydra mixes up the hosts' process counts.
            command = command.args([self.bootstrap, "ssh"]);
            self.configure_ssh(&mut command, job)?;
        } else if job.ssh_port.is_some() {
            self.configure_ssh(&mut command, job)?;
        }
        // A site's variables bind one process to one rank's CPUs, and this one stands for a host.
        let binds = |name: &&str| match job.start {
            Start::PerHost => is_among_arguments(job, name),
            _ => asks_for(job, name),
        };
        if !self.binding.iter().any(binds) {
            command = command.args(self.unbound);
        }
        if !is_given(&["-genvall", "-genvlist", "-genvnone", "-envall", "-envlist", "-envnone"]) {
            // Otherwise this login's variables replace those of every host.
            command = command.args(["-genvnone"]);
        }
        if job.keep_going && !is_given(&["-disable-auto-cleanup"]) {
            command = command.args(["-disable-auto-cleanup"]);
        }
        let script = match is_given(&["-wdir"]) {
            true => script,
            false => {
                // Hydra aborts the job where its folder is missing, so the script changes folder.
                command = command.args(["-wdir", "/"]);
                enter_callers_folder(script, job)
            }
        };
        let script = script.in_task("PMI_RANK")?;
        invocation.commands.push(command.args(&job.launcher_args).args([shell::SH, "-c", &script]));
        Ok(invocation)
    }

    /// Whether the variables ask for a remote shell such as `pbs_tmrsh` or `blaunch`, which would
    /// reject ssh's options. Sites set them to `rsh` and that program.
    fn names_another_remote_shell(&self, job: &Job) -> bool {
        let value = |names: &[&str]| names.iter().find_map(|name| options::text(job, name));
        value(self.bootstrap_variables).is_some_and(|name| name == "rsh")
            && value(self.remote_shell_variables)
                .is_some_and(|path| !Path::new(&path).ends_with("ssh"))
    }

    fn configure_ssh(&self, command: &mut Command, job: &Job) -> Result<(), Error> {
        let mut words = ssh::words_of(job, self.ssh_options);
        // Slurm puts this there for srun, and ssh would reject it.
        words.retain(|word| word != "--external-launcher");
        words.extend(ssh::arguments(job, &words)?);
        command.env.insert(self.ssh_options.to_owned(), Some(words.join(" ").into()));
        ssh::forbid_questions(command, job);
        Ok(())
    }
}

/// Refuses what Hydra cannot do, for `runner`.
pub fn validate(job: &Job, runner: &dyn Runner) -> Result<(), Error> {
    job.validate(runner)?;
    options::refuse_colons(job, runner.name())?;
    let job = &redundant::removed(job, REDUNDANT);
    options::refuse_placement(job, options::given(job, PLACEMENT_OPTIONS))?;
    options::refuse_diversion(job, options::given(job, &["-outfile", "-outfile-pattern"]))
}

/// Whether the user has set a variable, perhaps with `-genv`, or given an option.
pub fn asks_for(job: &Job, name: &str) -> bool {
    options::variable(job, name).is_some() || is_among_arguments(job, name)
}

fn is_among_arguments(job: &Job, name: &str) -> bool {
    job.launcher_args.iter().any(|word| word.split('=').next() == Some(name))
        || name.starts_with('-') && options::given(job, &[name]).is_some()
}

/// Starts where the other launchers do: in the caller's folder if the host has it, else at home.
fn enter_callers_folder(script: Script, job: &Job) -> Script {
    match std::env::current_dir() {
        _ if job.cwd.as_ref().is_some_and(|folder| folder.is_absolute()) => script,
        Ok(folder) => script.before(&format!("cd {} 2>/dev/null || cd", shell::quote(folder))),
        Err(_) => script.before("cd"),
    }
}
