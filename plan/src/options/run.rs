//! All the options of `launch run`.

use std::ffi::OsString;
use std::sync::Arc;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueHint};
use launch_cluster::discover::Source;
use launch_cluster::tpu;
use launch_frameworks::Framework;
use launch_frameworks::jax::Jax;
use launch_frameworks::mindspore::MindSpore;
use launch_frameworks::xla::Xla;
use launch_runner_core::Error;
use launch_runner_core::supervision::Join;

use super::headings::{BACKEND, HOSTS, NETWORK, PROGRAM};
use super::job::JobOptions;
use super::values::Head;
use super::{mlx, values};
use crate::roles::Role;
use crate::slots::count;
use crate::{Bind, Caller, Program, Request, direct, join, settings};

/// The port of a joined job that has `--node-rank` but no port. It is PyTorch's default.
const DEFAULT_JOIN_PORT: u16 = 29500;

/// The options of `launch run`, with the program and its arguments.
#[derive(Args, Clone, Debug, Default)]
pub struct RunOptions {
    /// The program and its arguments. A .py file runs as `python -u` [the roles of launch.toml]
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, num_args = 1..)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,

    #[command(flatten)]
    job: JobOptions,
    /// Let the backend start the ranks, unsupervised
    #[arg(long, help_heading = BACKEND)]
    direct: bool,
    /// The ranks call MPI_Init
    #[arg(long, help_heading = BACKEND)]
    mpi: bool,
    /// They never do, so one agent on each host will do
    #[arg(long, conflicts_with = "mpi", help_heading = BACKEND)]
    no_mpi: bool,
    /// Form one job with the other hosts that run this
    #[arg(long, value_name = "HOST:PORT|auto", value_parser = values::head, help_heading = HOSTS)]
    #[arg(conflicts_with_all = ["hosts", "hostfile", "discover"])]
    join: Option<Head>,
    /// This host's place in such a job
    #[arg(long, value_name = "N", help_heading = HOSTS)]
    #[arg(alias = "machine-rank")]
    node_rank: Option<u32>,
    /// MASTER_ADDR [an address of rank 0's host]
    #[arg(long, value_name = "ADDR", value_parser = values::address, help_heading = NETWORK)]
    #[arg(alias = "main-process-ip")]
    master_addr: Option<String>,
    /// MASTER_PORT [0: a free one]
    #[arg(long, value_name = "N", help_heading = NETWORK)]
    #[arg(alias = "main-process-port")]
    master_port: Option<u16>,
    /// Serve PyTorch's TCPStore there, as torchrun does
    #[arg(long, help_heading = NETWORK)]
    store: bool,

    /// PROGRAM is a Python module
    #[arg(short, long, conflicts_with = "no_python", help_heading = PROGRAM)]
    module: bool,
    /// Execute PROGRAM even if it ends in .py
    #[arg(long, help_heading = PROGRAM)]
    no_python: bool,
    /// Import its libraries once, and fork the ranks
    #[arg(long, help_heading = PROGRAM)]
    warm: bool,
    /// torch, jax, mlx, mindspore or xla [torch]
    #[arg(long, value_name = "NAME", hide_possible_values = true, help_heading = PROGRAM)]
    #[arg(value_parser = values::FRAMEWORKS)]
    framework: Option<String>,
    /// Bind ranks to CPUs: none, cores or numa [none]
    #[arg(long, value_name = "TO", hide_possible_values = true, help_heading = PROGRAM)]
    #[arg(aliases = ["bind-to", "cpu-bind"], value_parser = bind())]
    bind: Option<Bind>,
}

impl RunOptions {
    /// The job that these options ask for. Reads the files that they name.
    pub fn request(&self, caller: &Caller) -> Result<Request, Error> {
        let (program, args) = match self.command.split_first() {
            Some((word, args)) if !word.is_empty() => (self.program(word.clone()), args.to_vec()),
            None if !self.module && !self.no_python => (Program::None, Vec::new()),
            _ => return Err(no_program()),
        };
        let mut request = Request {
            direct: self.direct,
            mpi: self.mpi,
            join_auto: self.join == Some(Head::Auto),
            master_addr: self.master_addr.clone(),
            master_port: self.master_port.filter(|port| *port != 0),
            store: self.store,
            warm: self.warm,
            program,
            args,
            bind: self.bind.unwrap_or_default(),
            ..self.job.request(caller)?
        };
        if let (Some(_), Program::Executable(name)) = (&request.python, &request.program) {
            let name = name.display();
            request.warnings.push(format!("--python is not used: {name} is executed as it is"));
        }
        request.supervision.without_mpi = self.no_mpi;
        if self.no_mpi && !self.direct {
            refuse_launchers_binding(&request.launcher_args)?;
        }
        request.supervision.join = self.join_settings(&request, caller)?;
        if let Some(node_rank) = self.node_rank {
            keep_own_host(&mut request, node_rank)?;
        }
        if request.program == Program::None {
            request.roles = self.roles(&request, caller)?;
        }
        self.choose_framework(self.framework.as_deref(), &mut request, caller)?;
        match self.job.supervision.explicit_time_option() {
            Some(option) if self.direct => Err(direct::unsupported(option)),
            _ => Ok(request),
        }
    }

    /// What a command line with no PROGRAM runs.
    fn roles(&self, request: &Request, caller: &Caller) -> Result<Vec<Role>, Error> {
        let framework = |name: &str| {
            let mut own = request.clone();
            self.choose_framework(Some(name), &mut own, caller)?;
            match own.mpi {
                true => Err(Error::usage("a role's ranks cannot be an MPI world")
                    .hint("choose another backend for MLX, and leave out --mpi")),
                false => Ok(own.frameworks),
            }
        };
        let (config, profile) =
            (self.job.cluster.config.as_deref(), self.job.cluster.profile.as_deref());
        let roles = settings::roles(config, profile, &framework, caller)?;
        if roles.is_empty() { Err(no_program()) } else { Ok(roles) }
    }

    fn choose_framework(
        &self,
        name: Option<&str>,
        request: &mut Request,
        caller: &Caller,
    ) -> Result<(), Error> {
        let framework: Arc<dyn Framework> = match name {
            Some("jax") => Arc::new(Jax::default()),
            Some("mindspore") => Arc::new(MindSpore::default()),
            Some("xla") if request.dry_run => Arc::new(self.xla_preview(request, caller)),
            Some("xla") => Arc::new(Xla::default()),
            Some("mlx") => return mlx::select(request, caller),
            _ => return Ok(()),
        };
        request.frameworks.push(framework);
        Ok(())
    }

    /// A dry run cannot ask the hosts for their TPU slice, so it uses the caller's.
    fn xla_preview(&self, request: &Request, caller: &Caller) -> Xla {
        let mut environment = caller.env.clone();
        request.env.apply(&mut environment);
        let source = self.job.cluster.source().ok().flatten();
        Xla::default().assuming(tpu::preview(&environment, source == Some(Source::Tpu)))
    }

    fn program(&self, word: OsString) -> Program {
        match (self.module, self.no_python) {
            (true, _) => Program::Module(word),
            (_, true) => Program::Executable(word),
            _ => Program::classify(word),
        }
    }

    fn join_settings(&self, request: &Request, caller: &Caller) -> Result<Option<Join>, Error> {
        let mut join = join::new(caller);
        let first = request.hosts.first().map(|host| &host.name);
        match (&self.join, self.node_rank, self.master_addr.as_ref().or(first)) {
            (Some(Head::Auto), Some(_), _) => {
                return Err(Error::usage("--node-rank cannot be used with --join auto")
                    .hint("leave it out: the platform gives each host its place"));
            }
            (Some(Head::At(host, port)), ..) => {
                join.host.clone_from(host);
                join.port = *port;
            }
            (None, Some(_), Some(host)) if self.master_port != Some(0) => {
                join.host.clone_from(host);
                join.port = self.master_port.unwrap_or(DEFAULT_JOIN_PORT);
            }
            (None, Some(_), _) => {
                return Err(Error::usage("--node-rank needs the address of the job's first host")
                    .hint("add --join HOST:PORT, or --master-addr and a fixed --master-port"));
            }
            (None | Some(Head::Auto), None, _) => return Ok(None),
        }
        join.lend_port = self.join.is_none() || self.master_port == Some(join.port);
        join.node_rank = self.node_rank;
        Ok(Some(join))
    }
}

fn no_program() -> Error {
    Error::usage("no program was given")
        .hint("launch [OPTIONS] PROGRAM [ARGS...]; see `launch --help`")
}

/// Reduces a list of all the hosts of a joined job to the one at `node_rank`.
fn keep_own_host(request: &mut Request, node_rank: u32) -> Result<(), Error> {
    let listed = count(&request.hosts);
    if listed > 1 || (listed == 1 && request.supervision.nodes.is_none()) {
        let own = request.hosts.get(node_rank as usize).cloned().ok_or_else(|| {
            Error::usage(format!(
                "--node-rank {node_rank} is out of range: the number of hosts is {listed}"
            ))
            .hint("node ranks count from 0")
        })?;
        request.hosts = vec![own];
        request.supervision.nodes.get_or_insert(listed..=listed);
    }
    Ok(())
}

fn bind() -> impl TypedValueParser<Value = Bind> {
    let cores = PossibleValue::new("cores").alias("core");
    PossibleValuesParser::new(["none".into(), cores, "numa".into()]).map(|name| match &*name {
        "cores" | "core" => Bind::Cores,
        "numa" => Bind::Numa,
        _ => Bind::None,
    })
}

/// An MPI launcher would bind a host's one agent, and all its ranks would share one rank's CPUs.
fn refuse_launchers_binding(words: &[String]) -> Result<(), Error> {
    let binds = |(at, word): &(usize, &String)| {
        let next = || (word.as_str(), words.get(at + 1).map_or("", String::as_str));
        let (name, value) = word.split_once('=').unwrap_or_else(next);
        let is_binding =
            ["bind-to", "binding", "I_MPI_PIN"].contains(&name.trim_start_matches('-'));
        is_binding && !["none", "0", "off", "no", "disable"].contains(&value)
    };
    let Some((_, word)) = words.iter().enumerate().find(binds) else { return Ok(()) };
    Err(Error::usage(format!(
        "the launcher argument {} cannot be used with --no-mpi: it would bind all the ranks of a \
         host as if they were one",
        word.escape_debug()
    ))
    .hint("leave it out, and bind the ranks with --bind cores or --bind numa"))
}
