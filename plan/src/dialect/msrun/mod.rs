//! The `msrun` command line. As with `msrun`, every host runs it for its own workers.

mod analysis;
mod binding;
mod master;
mod processes;
mod rules;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::hostlist::is_loopback;
use launch_runner_core::limits::MAX_RANKS;
use launch_runner_core::supervision::Stdin;

use self::binding::Binding;
use self::master::Master;
use self::processes::{LogOptions, Mode, MsrunCompat, Simulation};
use self::rules::parse_bool;
use super::argparse::{Arguments, Flag, Grammar};
use crate::flag_values::FlagValues;
use crate::{Caller, Program, Request, Slots, Translation, join, values};

/// A simulation of more workers than this on one host runs only rank 0.
const MAX_SIMULATED: u32 = 128;
/// Long enough to mean no time-out, and short enough to add to the current time.
const NO_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

static GRAMMAR: Grammar = Grammar {
    command: "launch msrun",
    about: "Starts this host's part of a MindSpore job, with the flags of msrun",
    flags: &[
        Flag::value(&["--worker_num"], "N", "Workers in the job [default: 8]"),
        Flag::value(&["--local_worker_num"], "N", "Workers on this host [default: 8]"),
        Flag::value(&["--master_addr"], "HOST", "The scheduler's host [default: 127.0.0.1]"),
        Flag::value(&["--master_port"], "PORT", "The scheduler's port [default: 8118]"),
        Flag::value(&["--node_rank"], "N", "This host's place [default: given when hosts meet]"),
        Flag::value(&["--log_dir"], "DIR", "Where the logs go [default: this directory]"),
        Flag::value(&["--join"], "True|False", "Wait for the job to end [default: False]"),
        Flag::value(
            &["--cluster_time_out"],
            "SECONDS",
            "How long all workers have to appear; below zero is for ever [default: 600]",
        ),
        Flag::value(&["--bind_core"], "True|False|JSON", "Bind each worker to its own CPUs"),
        Flag::value(&["--bind_numa"], "True|False|JSON|FILE", "Bind each worker to a NUMA node"),
        Flag::value(&["--sim_level"], "0..3", "Simulate the job on this host, with no scheduler"),
        Flag::value(&["--sim_rank_id"], "RANK", "Simulate only this rank"),
        Flag::value(&["--rank_table_file"], "FILE", "Sets RANK_TABLE_FILE"),
        Flag::value(
            &["--worker_log_name"],
            "STEM",
            "Names the workers' logs; {hostname} and {ip} are filled in [default: worker]",
        ),
        Flag::value(&["--tail_worker_log"], "RANKS", "Whose output is also shown [default: all]"),
    ],
};

/// Reads the arguments of `launch msrun`. Outside a dry run, a `--master_addr` that is a name is
/// looked up, since MindSpore takes only addresses.
pub fn translate(args: &[OsString], caller: &Caller) -> Result<Translation, Error> {
    let flags = GRAMMAR.parse(args)?;
    if let Some(help) = flags.help() {
        return Ok(Translation::Print(help));
    }
    let mut request = flags.request()?;
    request.program = program(flags.script()?, caller);
    request.launcher = Some("local".to_owned());
    request.detach = !flags.parsed_with("--join", "True or False", parse_bool)?.unwrap_or(false);
    request.supervision.stdin = Stdin::Nobody;

    let workers = count(&flags, "--worker_num")?;
    let mut local = count(&flags, "--local_worker_num")?;
    let mut node_rank = optional_rank(&flags, "--node_rank")?;
    let port = flags.parsed("--master_port", "a port number")?.unwrap_or(8118);
    let timeout = flags.parsed("--cluster_time_out", "a number of seconds")?.unwrap_or(600);
    let simulation = simulation(&flags, caller, &mut local, &mut request)?;
    if local > workers {
        return Err(Error::usage(format!(
            "--local_worker_num ({local}) is more than --worker_num ({workers})"
        ))
        .hint("both default to 8: give both"));
    }
    if local == workers && node_rank.take().is_some_and(|given| given != 0) {
        request.warnings.push("all the workers are on this host, so --node_rank is ignored".into());
    }
    if let Some(node) = node_rank.filter(|node| *node > workers - local) {
        return Err(Error::usage(format!(
            "--node_rank {node} leaves no room for {local} workers among {workers}"
        ))
        .hint("hosts are numbered from 0"));
    }
    request.slots = Some(Slots::Exactly(local));

    let master = Master::read(&flags)?;
    let mode = match simulation {
        Some(simulation) => {
            let first = if local == workers { Some(0) } else { node_rank };
            Mode::Simulated(simulation, first.map(|node| node.saturating_mul(local)))
        }
        None => {
            let address = master.address(request.dry_run)?;
            request.master_addr = Some(address.clone());
            request.master_port = Some(port).filter(|port| *port != 0);
            if local < workers {
                join_other_hosts(
                    &mut request,
                    caller,
                    &address,
                    port,
                    workers,
                    node_rank,
                    timeout,
                )?;
                request.warnings.extend(master.unreachable_warning());
            }
            // Some systems give their own name a loopback address, which no other host can use.
            let is_own_name = local < workers && is_loopback(&address) && !master.is_loopback();
            Mode::Real { address: Some(address).filter(|_| !is_own_name), timeout }
        }
    };
    if let Some(path) = flags.raw("--rank_table_file").filter(|path| !path.is_empty()) {
        request.env.set("RANK_TABLE_FILE", path);
    }
    let binding = Binding::read(&flags, caller, &mut request.env)?;
    let logs = logs(&flags, caller, &master, &mut request)?;
    let processes = Arc::new(MsrunCompat::new(workers, mode, logs, binding));
    request.frameworks = vec![processes.clone()];
    request.diagnosis = Some(processes);
    Ok(Translation::Run(Box::new(request)))
}

/// Makes the job a joined one. The head listens on the scheduler's port until the scheduler starts.
fn join_other_hosts(
    request: &mut Request,
    caller: &Caller,
    address: &str,
    port: u16,
    workers: u32,
    node_rank: Option<u32>,
    timeout: i64,
) -> Result<(), Error> {
    if port == 0 {
        return Err(Error::usage("a job of several hosts needs a fixed --master_port, not 0")
            .hint("give every host the same port"));
    }
    let mut join = join::new(caller);
    join.host = address.to_owned();
    join.port = port;
    join.node_rank = node_rank;
    join.lend_port = true;
    join.world_size = Some(workers);
    join.name = "msrun".to_owned();
    request.supervision.join = Some(join);
    let wait = u64::try_from(timeout).map_or(NO_TIMEOUT, Duration::from_secs);
    request.supervision.start_timeout = Some(wait.clamp(Duration::from_secs(1), NO_TIMEOUT));
    Ok(())
}

/// The simulation that `--sim_level` or `MS_SIMULATION_LEVEL` asks for. It may reduce `local` to
/// one worker.
fn simulation(
    flags: &Arguments,
    caller: &Caller,
    local: &mut u32,
    request: &mut Request,
) -> Result<Option<Simulation>, Error> {
    let known = |text: &str| text.trim().parse::<u8>().ok().filter(|level| *level <= 3);
    let level = flags.parsed_with("--sim_level", "0, 1, 2 or 3", known)?;
    let mut rank = optional_rank(flags, "--sim_rank_id")?;
    let (level, size) = match (level, caller.var_os("MS_SIMULATION_LEVEL")) {
        (Some(level), _) => (level.to_string().into(), None),
        (None, Some(level)) => (level.to_owned(), caller.var_os("RANK_SIZE").map(Into::into)),
        (None, None) => {
            let warning = "--sim_rank_id does nothing without --sim_level";
            request.warnings.extend(rank.map(|_| warning.to_owned()));
            return Ok(None);
        }
    };
    if let (None, Some(inherited)) = (rank, caller.var("RANK_ID")) {
        rank = rank_or_none(inherited).ok_or_else(|| {
            Error::usage(format!("RANK_ID is {inherited:?}: expected the rank to simulate"))
                .hint("unset it, or give --sim_rank_id")
        })?;
    }
    if rank.is_none() && *local > MAX_SIMULATED {
        let warning = format!("above {MAX_SIMULATED} workers on a host, only rank 0 is simulated");
        request.warnings.push(warning);
        rank = Some(0);
    }
    if rank.is_some() {
        *local = 1;
    }
    Ok(Some(Simulation { level, size, rank }))
}

fn logs(
    flags: &Arguments,
    caller: &Caller,
    master: &Master,
    request: &mut Request,
) -> Result<LogOptions, Error> {
    let stem = flags.text("--worker_log_name")?.filter(|stem| !stem.is_empty());
    let mut stem = stem.unwrap_or("worker").replace("{hostname}", &caller.hostname);
    if stem.contains("{ip}") {
        stem = stem.replace("{ip}", &master.route_source(request.dry_run)?);
    }
    let ranks = |text: &str| values::ranks(if text.trim() == "-1" { "all" } else { text }).ok();
    let shown = flags.parsed_with("--tail_worker_log", "ranks such as 0,1, or -1", ranks)?;
    if shown.is_some() && request.detach {
        request.warnings.push("--tail_worker_log shows nothing without --join=True".into());
    }
    let folder = flags.raw("--log_dir").unwrap_or_default().into();
    Ok(LogOptions { folder, stem, shown })
}

/// `msrun` hands everything but `python`, `python3` and `pytest` to Python, which fails for a
/// binary or a shell script. Those are executed here.
fn program(word: OsString, caller: &Caller) -> Program {
    if ["python", "python3", "pytest"].iter().any(|name| word == *name) {
        return Program::Executable(word);
    }
    let path = caller.path(Path::new(&word));
    match Program::classify(word) {
        Program::Executable(word) if path.exists() && !is_executable(&path) => {
            Program::Script(word)
        }
        Program::Executable(_) if path.exists() => Program::Executable(path.into()),
        program => program,
    }
}

/// Whether the kernel can execute the file: it has an execute bit, and is a binary or starts with
/// `#!`.
fn is_executable(path: &Path) -> bool {
    let allowed =
        path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let mut start = Vec::new();
    allowed
        && std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
        && (start.starts_with(b"#!") || start.contains(&0))
}

fn count(flags: &Arguments, name: &str) -> Result<u32, Error> {
    let allowed = |count: &u32| (1..=MAX_RANKS).contains(&u64::from(*count));
    let parse = |text: &str| text.trim().parse().ok().filter(allowed);
    Ok(flags.parsed_with(name, &format!("a number from 1 to {MAX_RANKS}"), parse)?.unwrap_or(8))
}

fn optional_rank(flags: &Arguments, name: &str) -> Result<Option<u32>, Error> {
    Ok(flags.parsed_with(name, "a number from 0, or -1", rank_or_none)?.flatten())
}

fn rank_or_none(text: &str) -> Option<Option<u32>> {
    match text.trim() {
        "-1" => Some(None),
        rank => rank.parse().ok().map(Some),
    }
}
