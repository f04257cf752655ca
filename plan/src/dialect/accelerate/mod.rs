//! Hugging Face's `accelerate launch`, run once on each host.
//!
//! Accelerate turns its configuration into many variables that change with each release, so it is
//! not imitated as the other launchers are. The real one runs, and is told where the hosts meet.

mod config;
mod flags;
mod hosts;
mod process;

use std::sync::Arc;

use launch_cluster::discover::Source;
use launch_runner_core::Error;
use launch_runner_core::supervision::Stdin;

use self::config::{Config, Settings};
use self::flags::Flags;
use self::process::OncePerHost;
use super::common::{read_watching, share_stdin};
use crate::flag_values::FlagValues;
use crate::{Bind, Caller, Request, Slots, direct, nested};

/// If the program of `request` is `accelerate launch`, makes the job run it once on each host.
/// Reads Accelerate's configuration file.
///
/// A request that has its own number of ranks for each host stays as it is.
pub fn adapt(request: &mut Request, caller: &Caller) -> Result<(), Error> {
    let launcher = nested::find(request).filter(|it| it.dialect == Some(nested::ACCELERATE));
    let has_own_count = matches!(request.slots, Some(Slots::Exactly(_)));
    let Some(arguments) = launcher.filter(|_| !has_own_count).map(|it| it.arguments) else {
        return Ok(());
    };
    let typed = Flags::parse(&request.args.split_off(request.args.len() - arguments));
    request.dry_run |= typed.is_set("--dry_run");
    request.json |= typed.is_set("--json");
    request.warm |= typed.is_set("--warm");
    read_watching(&typed, "--hang_timeout", &mut request.supervision)?;
    request.requeue = typed.parsed("--requeue", "a whole number")?.unwrap_or(request.requeue);
    let words =
        typed.without(&["--dry_run", "--json", "--progress", "--hang_timeout", "--requeue"]);
    request.args.extend_from_slice(&words);
    let flags = Flags::parse(&words);
    refuse_options(request, &flags)?;

    let is_help = flags.is_set("--help");
    let cwd = request.cwd.clone().unwrap_or_default();
    let config = if is_help { Config::default() } else { Config::read(&flags, &cwd, caller)? };
    let settings = Settings { flags, config };
    let is_master_port_given = request.master_port.is_some();
    let size = match own_way_to_other_hosts(&settings)? {
        Some(way) if hosts::is_placed(request) => {
            return Err(Error::usage(format!("with {way}, Accelerate starts other hosts itself"))
                .hint("leave that out, or give launch no hosts and no launcher"));
        }
        None if !is_help => hosts::apply(&settings, caller, request)?,
        _ => {
            request.launcher.get_or_insert("local".into());
            hosts::Size { machines: 1, total: None, is_placed: false }
        }
    };

    if request.hosts.len() <= 1 {
        request.supervision.prefix.get_or_insert_default();
    }
    let is_here = match request.launcher.as_deref() {
        Some(launcher) => launcher == "local",
        None => request.hosts.is_empty() && Source::detect(&caller.env).is_none(),
    };
    if is_here && request.supervision.stdin == Stdin::Auto {
        share_stdin(&mut request.supervision);
    }
    request.once_per_host = true;
    request.supervision.without_mpi = true;
    request.frameworks.push(Arc::new(OncePerHost {
        arguments: words.len(),
        size,
        port: settings.parsed("--main_process_port", "a port number")?.filter(|port| *port != 0),
        is_master_port_given,
        uses_deepspeed: settings.uses_deepspeed(),
        is_cpu_only: settings.flags.is_set("--cpu")
            || settings.is("--distributed_type", "MULTI_CPU"),
        flags: settings.flags,
    }));
    Ok(())
}

/// Refuses the options that need `launch` to start each rank itself.
fn refuse_options(request: &Request, flags: &Flags) -> Result<(), Error> {
    if request.direct {
        return Err(direct::unsupported(nested::ACCELERATE));
    }
    let asked = [
        (request.mpi, "--mpi"),
        (request.bind != Bind::None, "--bind"),
        (request.store, "--store"),
        (request.warm, "--warm"),
    ];
    match asked.iter().find(|(is_asked, _)| *is_asked) {
        Some((_, option)) => {
            Err(flags.unsupported(option).hint("leave it out: Accelerate starts the ranks"))
        }
        None => Ok(()),
    }
}

/// The setting with which Accelerate reaches other hosts by a means that cannot be replaced.
fn own_way_to_other_hosts(settings: &Settings) -> Result<Option<&'static str>, Error> {
    let is_pod = settings.flags.is_set("--tpu_cluster") || settings.switch("--tpu_use_cluster")?;
    let ways = [
        (settings.raw("--mpirun_hostfile").is_some(), "mpirun_hostfile"),
        (is_pod && !settings.flags.is_set("--no_tpu_cluster"), "tpu_use_cluster"),
        (settings.is("--compute_environment", "AMAZON_SAGEMAKER"), "AMAZON_SAGEMAKER"),
    ];
    Ok(ways.into_iter().find_map(|(is_used, name)| is_used.then_some(name)))
}
