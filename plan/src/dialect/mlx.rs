//! `launch mlx`, a drop-in for `mlx.launch`.

use std::ffi::{OsStr, OsString};
use std::num::{NonZeroU16, NonZeroU32};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use launch_cluster::hostfile::MlxHostfile;
use launch_cluster::hostlist;
use launch_frameworks::mlx::{Backend, Mlx};
use launch_frameworks::{Framework, Layout};
use launch_runner_core::process::{HostPlan, Preparation};
use launch_runner_core::supervision::Stdin;
use launch_runner_core::{Error, Host};

use super::argparse::{Arguments, Flag, Grammar};
use crate::flag_values::FlagValues;
use crate::mlx::{hostfile, use_mpi};
use crate::program::{self, PYTHONS};
use crate::{Caller, Program, Request, Slots, Translation};

const LOOPBACK: &str = "127.0.0.1";
const STARTING_PORT: u16 = 32323;
const NCCL_PORT: u16 = 12345;

static GRAMMAR: Grammar = Grammar {
    command: "launch mlx",
    about: "Run an MLX program on several hosts, with the flags of mlx.launch",
    flags: &[
        Flag::value(&["--hosts"], "A,B", "The hosts, one for each rank (default: 127.0.0.1)"),
        Flag::value(&["--hostfile"], "FILE", "A JSON hostfile, which wins over --hosts"),
        Flag::value(&["--repeat-hosts", "-n"], "N", "Run N ranks for each host that is listed"),
        Flag::value(&["--backend"], "NAME", "ring, jaccl, jaccl-ring, nccl or mpi"),
        Flag::value(&["--env"], "K=V", "Set a variable; may be repeated"),
        Flag::value(&["--starting-port", "-p"], "PORT", "The first port of ring or jaccl (32323)"),
        Flag::value(&["--connections-per-ip"], "N", "The ring's connections to each address (1)"),
        Flag::value(&["--nccl-port"], "PORT", "The port of NCCL's rank 0 (12345)"),
        Flag::value(&["--mpi-arg"], "ARGS", "More arguments for mpirun; may be repeated"),
        Flag::value(&["--cwd"], "DIR", "The working directory (default: this one, if it exists)"),
        Flag::value(&["--python"], "PATH", "Run the command with this interpreter"),
        Flag::value(&["--launcher"], "NAME", "Reach the hosts with this backend in place of ssh"),
        Flag::switch(&["--print-python"], "Print the interpreter's path and exit"),
        Flag::switch(&["--verbose"], "Say what is being done, on stderr"),
    ],
};

/// Translates the arguments of `mlx.launch`.
pub fn translate(args: &[OsString], caller: &Caller) -> Result<Translation, Error> {
    let args = GRAMMAR.parse(args)?;
    if let Some(help) = args.help() {
        return Ok(Translation::Print(help));
    }
    if args.is_set("--print-python") {
        return Ok(Translation::Print(format!("{}\n", interpreter(&args, caller)?.display())));
    }
    let mut request = args.request()?;
    set_program(&mut request, &args, caller)?;

    let path = args.raw("--hostfile").map(|path| caller.path(Path::new(path)));
    let in_file = |error: Error| match &path {
        Some(path) => error.at(path.display()),
        None => error,
    };
    let file = match &path {
        Some(path) => MlxHostfile::read(path)?,
        None => MlxHostfile::from_list(args.text("--hosts")?.unwrap_or(LOOPBACK))?,
    };
    request.warnings.extend_from_slice(&file.warnings);
    let repeats = args.parsed("--repeat-hosts", "a positive number")?.map_or(1, NonZeroU32::get);
    request.hosts = hosts(&file, repeats)?;

    let number = |name| {
        args.parsed(name, "a number from 1 to 65535").map(|value| value.map(NonZeroU16::get))
    };
    let mut mlx = Mlx::default();
    mlx.backend = match args.text("--backend")? {
        Some(name) => Some(name.parse()?),
        None => hostfile::backend(&file).map_err(in_file)?,
    };
    if repeats > 1 && matches!(mlx.backend, Some(Backend::Jaccl | Backend::JacclRing)) {
        return Err(Error::usage("JACCL runs one rank for each host").hint("leave out -n"));
    }
    mlx.peers = hostfile::peers(&file, repeats)?;
    mlx.starting_port = number("--starting-port")?.or(Some(STARTING_PORT));
    mlx.nccl_port = number("--nccl-port")?.or(Some(NCCL_PORT));
    mlx.connections_per_ip = number("--connections-per-ip")?;
    mlx.verbose = args.is_set("--verbose");
    mlx.check().map_err(in_file)?;

    request.env = hostfile::variables(file.envs.iter().map(OsStr::new)).map_err(in_file)?;
    request.env.extend(&hostfile::variables(args.all("--env"))?);
    request.cwd = args.raw("--cwd").map(PathBuf::from);
    request.verbosity = mlx.verbose.into();
    request.supervision.stdin = Stdin::All;
    request.supervision.prefix = Some(String::new());
    set_launcher(&mut request, &args, mlx.backend, caller)?;
    if args.is_set("--launcher") && path.is_none() && !args.is_set("--hosts") {
        // The backend supplies the hosts: this machine, or those of an allocation.
        request.hosts.clear();
        mlx.peers.clear();
        // Consecutive ports can be assigned only to hosts that are known now, so free ports are
        // used by default.
        mlx.starting_port = number("--starting-port")?;
        request.slots = Some(Slots::Exactly(repeats));
    }
    let compat = MlxCompat { cwd_optional: request.cwd.is_none(), terminal: caller.terminal };
    request.frameworks = vec![mlx.finish(), Arc::new(compat)];
    Ok(Translation::Run(Box::new(request)))
}

/// Each host once, with `repeats` slots for each of its entries.
fn hosts(file: &MlxHostfile, repeats: u32) -> Result<Vec<Host>, Error> {
    let mut hosts = file.to_hosts()?;
    for host in &mut hosts {
        host.slots = host.slots.map(|entries| entries.saturating_mul(repeats));
    }
    hostlist::check_size(&hosts)?;
    Ok(hosts)
}

fn set_program(request: &mut Request, args: &Arguments, caller: &Caller) -> Result<(), Error> {
    let command = args.script()?;
    request.python = args.raw("--python").map(OsStr::to_owned);
    // `./train.py` may have a `#!` line that chooses its interpreter.
    let runs_itself = || command.as_bytes().contains(&b'/') && caller.which(&command).is_some();
    request.program = match (Program::classify(command.clone()), &request.python) {
        (Program::Script(_), None) if runs_itself() => Program::Executable(command),
        (Program::Executable(_), Some(python)) => {
            request.args.insert(0, command);
            Program::Executable(python.clone())
        }
        (program, _) => program,
    };
    Ok(())
}

fn set_launcher(
    request: &mut Request,
    args: &Arguments,
    backend: Option<Backend>,
    caller: &Caller,
) -> Result<(), Error> {
    request.launcher = args.text("--launcher")?.map(str::to_owned);
    if backend == Some(Backend::Mpi) {
        for words in args.all("--mpi-arg") {
            let words = words.to_str().and_then(|words| shell_words::split(words).ok());
            let invalid = || args.invalid("--mpi-arg", "text whose quotes are closed");
            request.launcher_args.extend(words.ok_or_else(invalid)?);
        }
        use_mpi(request, caller);
    } else if args.is_set("--mpi-arg") {
        request.warnings.push("--mpi-arg has no effect without --backend mpi".into());
    }
    let only_here = request.hosts.iter().all(|host| host.name == LOOPBACK && host.user.is_none());
    request.launcher.get_or_insert_with(|| if only_here { "local" } else { "ssh" }.into());
    Ok(())
}

fn interpreter(args: &Arguments, caller: &Caller) -> Result<PathBuf, Error> {
    let on_path = || program::on_path(&PYTHONS.map(Into::into), caller).map(PathBuf::from);
    args.raw("--python").map(PathBuf::from).or_else(on_path).ok_or_else(|| {
        Error::new(launch_runner_core::ErrorKind::NotFound, "there is no python on PATH")
            .hint("activate the environment that has MLX, or pass --python")
    })
}

/// The behaviour of `mlx.launch` that programs rely on, besides the variables of MLX's backend.
#[derive(Debug)]
struct MlxCompat {
    cwd_optional: bool,
    /// Columns and lines.
    terminal: Option<(u16, u16)>,
}

impl Framework for MlxCompat {
    fn prepare(&self, _listed_at: usize, _slots: Option<u32>, preparation: &mut Preparation) {
        preparation.cwd_optional = self.cwd_optional;
    }

    fn apply(&self, _layout: &Layout<'_>, _host: usize, plan: &mut HostPlan) -> Result<(), Error> {
        for process in &mut plan.processes {
            // Under `mlx.launch` ranks write to a terminal, so Python does not buffer their output.
            process.env.fill("PYTHONUNBUFFERED", "1");
            if let Some((columns, lines)) = self.terminal {
                process.env.fill("COLUMNS", columns.to_string());
                process.env.fill("LINES", lines.to_string());
            }
        }
        Ok(())
    }
}
