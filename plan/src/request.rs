//! A job as the user asked for it, whether through flags, a dialect or a deploy file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use launch_frameworks::Framework;
use launch_runner_core::Host;
use launch_runner_core::env::Edits;
use launch_runner_core::supervision::Supervision;

use crate::roles::Role;

/// A job as the user asked for it. Files have been read; no host has been contacted.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// The backend's name. The default depends on the hosts and on whether the caller is in a
    /// scheduler's job.
    pub launcher: Option<String>,
    /// More arguments for the backend.
    pub launcher_args: Vec<String>,
    /// Start the ranks with no agents.
    pub direct: bool,
    /// The ranks call `MPI_Init`.
    pub mpi: bool,
    /// The port of the hosts' ssh servers.
    pub ssh_port: Option<u16>,
    /// How long connections stay open after the job.
    pub keep_connections: Option<Duration>,

    /// The hosts, after filters, spares included. Empty means this machine, or the backend's
    /// choice.
    pub hosts: Vec<Host>,
    /// By host name, the slots that a filter chose. They index into the host's devices.
    pub chosen_slots: std::collections::BTreeMap<String, Vec<u32>>,
    /// By host name, the slots that a filter left out of a host whose count is not known yet.
    pub excluded_slots: std::collections::BTreeMap<String, Vec<u32>>,
    /// Filters that cannot be applied until the hosts of a scheduler's job are known.
    pub(crate) filters: Filters,
    /// The hostfile, if it is MLX's JSON. It is kept because a pipe cannot be read again.
    #[cfg(feature = "options")]
    pub(crate) mlx_hostfile: Option<(PathBuf, launch_cluster::hostfile::MlxHostfile)>,
    /// How many more hosts a backend that chooses them is asked for, to wait as spares.
    pub spares: u32,
    /// Ranks on each host, in place of the hosts' own counts.
    pub slots: Option<Slots>,
    /// `--join auto`. [`resolve`](crate::resolve) turns it into the job's join settings.
    pub(crate) join_auto: bool,
    /// Where several joined instances share a host, how many are on each. Otherwise empty.
    pub tasks_per_node: Vec<u32>,
    /// Each of those instances runs one rank, so hosts may differ in their number of ranks.
    pub(crate) one_rank_per_task: bool,
    /// The program is a launcher, and a framework starts it once on each host.
    pub(crate) once_per_host: bool,

    /// `MASTER_ADDR`, where the user chose it.
    pub master_addr: Option<String>,
    /// `MASTER_PORT`, where the user chose it.
    pub master_port: Option<u16>,
    /// Serve PyTorch's TCPStore at `MASTER_ADDR:MASTER_PORT`, as torchrun's agent does.
    pub store: bool,
    /// Interface names or networks, best first.
    pub interfaces: Vec<String>,

    /// What to run.
    pub program: Program,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// The programs of a job that has several, in place of `program`.
    pub(crate) roles: Vec<Role>,
    /// Import the program's installed libraries once on each host, and fork the ranks from that.
    pub warm: bool,
    /// The Python to use, in place of the one on the caller's `PATH`.
    pub python: Option<OsString>,
    /// The Python that has asked for the job. It is the default, on the hosts that have it.
    pub callers_python: Option<OsString>,
    /// The working directory, in place of the caller's.
    pub cwd: Option<PathBuf>,
    /// Variables from env files and then from flags.
    pub env: Edits,
    /// Patterns of the only variables to forward. If empty, all are forwarded except those that are
    /// specific to a host.
    pub forward: Vec<String>,
    /// Patterns of variables not to forward.
    pub no_forward: Vec<String>,
    /// Shell commands to run on each host first.
    pub setup: Option<OsString>,
    /// How ranks are bound to CPUs.
    pub bind: Bind,
    /// The frameworks that adjust each host's processes, applied in order. Empty means PyTorch.
    pub frameworks: Vec<Arc<dyn Framework>>,

    /// The job's time limits, restarts and output, and how many hosts it uses.
    pub supervision: Supervision,
    /// The address and port at which the head serves the job's status to Prometheus.
    pub metrics: Option<(String, u16)>,
    /// Shell commands that the head runs at each start, failure, restart and end.
    pub on_event: Option<OsString>,
    /// Return once the ranks have started.
    pub detach: bool,
    /// Hand the whole job to the backend's scheduler, and return.
    pub submit: bool,
    /// How often the job may go on in a new allocation.
    pub requeue: u32,
    /// The signal that the ranks get ahead of the allocation's time limit, and how long before it.
    pub checkpoint_signal: Option<(CheckpointSignal, Duration)>,
    /// A name to find the job by.
    pub name: Option<String>,
    /// Below zero is quiet, above it verbose.
    pub verbosity: i8,
    /// Whether to use colour. The default is yes on a terminal.
    pub color: Option<bool>,
    /// Print the plan and start nothing.
    pub dry_run: bool,
    /// Print the dry run, or the final report, as JSON.
    pub json: bool,
    /// Warnings to print before the job starts.
    pub warnings: Vec<String>,
    /// Adds an explanation to the report of a failed job.
    pub diagnosis: Option<Arc<dyn Diagnosis>>,
    /// A command to run once the job is healthy.
    pub when_ready: Option<WhenReady>,
}

impl Request {
    /// Does what `--join auto` does.
    pub fn join_platform(&mut self) {
        self.join_auto = true;
    }

    /// The names of the job's roles. A job of one program has none.
    pub fn role_names(&self) -> Vec<&str> {
        self.roles.iter().map(|role| role.name.as_str()).collect()
    }

    /// Whether this instance starts only its own host's ranks. With `--join auto` that holds even
    /// before the platform is known, and if it has only one host.
    pub(crate) fn is_joining(&self) -> bool {
        self.join_auto || self.supervision.join.is_some()
    }
}

/// `--include` and `--exclude`, kept until there are hosts to apply them to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Filters {
    pub include: Option<String>,
    pub exclude: Option<String>,
}

impl Filters {
    /// The name of a filter option that was given, if any was.
    pub fn flag(&self) -> Option<&'static str> {
        self.include.as_ref().map(|_| "--include").or(self.exclude.as_ref().map(|_| "--exclude"))
    }
}

/// A command that runs on the caller's machine once every process of a job is healthy.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WhenReady {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// Changes to the caller's environment.
    pub env: Edits,
}

/// Explains a failed job from what it left behind, such as its log files.
pub trait Diagnosis: std::fmt::Debug + Send + Sync {
    /// The text to show after the report of a job that ended with `exit_code`.
    fn explain(&self, exit_code: u8) -> String;
}

/// What each rank runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Program {
    /// Nothing: a framework supplies the commands, or the hosts are only inspected.
    #[default]
    None,
    /// A file, run as `python -u FILE`.
    Script(OsString),
    /// A module, run as `python -u -m NAME`.
    Module(OsString),
    /// A path or a name to execute.
    Executable(OsString),
}

impl Program {
    /// Classifies PROGRAM when no flag says how to run it: a `.py` file is a script, and anything
    /// else is executed.
    pub fn classify(word: impl Into<OsString>) -> Self {
        let word = word.into();
        match Path::new(&word).extension() {
            Some(extension) if extension.eq_ignore_ascii_case("py") => Self::Script(word),
            _ => Self::Executable(word),
        }
    }
}

/// What a command line asks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Translation {
    /// A job.
    Run(Box<Request>),
    /// Text for stdout, such as help, and then exit code 0.
    Print(String),
}

/// How many ranks a host runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Slots {
    /// This many.
    Exactly(u32),
    /// One for each accelerator, else one.
    Auto,
    /// One for each accelerator, else one for each CPU.
    AcceleratorsElseCpus,
    /// One for each accelerator, else one for each NUMA node.
    AcceleratorsElseNumaNodes,
    /// One for each accelerator. A host without any is an error.
    Accelerators,
    /// One for each CPU.
    Cpus,
}

/// A signal that tells the ranks to save.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointSignal {
    /// SIGTERM.
    Term,
    /// SIGUSR1.
    Usr1,
    /// SIGUSR2.
    Usr2,
}

/// How ranks are bound to CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bind {
    /// Not at all.
    #[default]
    None,
    /// Each to its own share of the cores.
    Cores,
    /// Each to a whole NUMA node.
    Numa,
}
