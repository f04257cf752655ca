//! DeepSpeed's `deepspeed`: a hostfile, a launcher, and a `--local_rank` argument for each rank.

mod binding;
mod flags;
mod hostfile;
mod placement;
mod ranks;
mod variables;

use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::Arc;

use launch_frameworks::torch::Torch;
use launch_runner_core::Error;

use super::argparse::Arguments;
use super::common::{python_program, share_stdin};
use crate::flag_values::FlagValues;
use crate::{Caller, Request, Translation};
use flags::limit;
use ranks::DeepSpeedCompat;

const ELASTIC_RESTARTS: u32 = 100;

/// The job that `deepspeed ARGS` would run. Reads its hostfile and env files.
pub fn translate(args: &[OsString], caller: &Caller) -> Result<Translation, Error> {
    let flags = flags::GRAMMAR.parse(args)?;
    if let Some(help) = flags.help() {
        return Ok(Translation::Print(help));
    }
    let mut request = flags.request()?;
    let module = flags.is_set("--module");
    let no_python = flags.is_set("--no_python");
    request.program = python_program(flags.script()?, module, no_python)?;
    request.verbosity = verbosity(&flags)?;
    // This command line has no --no-mpi. DeepSpeed uses MPI only to find its rank, which it is told.
    request.supervision.without_mpi = request.warm;

    let placed = placement::apply(&flags, caller, &mut request)?;
    pass_to_srun(&flags, &mut request)?;
    variables::apply(&flags, caller, &placed, &mut request)?;
    if placed.here {
        share_stdin(&mut request.supervision);
    }
    // Output is labelled as under the original: pdsh adds the host's name, and the others add
    // nothing.
    let labelled = matches!(request.launcher.as_deref(), Some("pdsh" | "ssh"));
    request.supervision.prefix = Some(if labelled { "{host}: " } else { "" }.into());

    if flags.is_set("--save_pid") && !placed.here {
        return Err(flags
            .unsupported("--save_pid for a job on other hosts")
            .hint("`launch ps` lists the job, and `launch stop` ends it everywhere"));
    }
    let elastic_id = elastic(&flags, caller, &mut request)?;
    let ranks = DeepSpeedCompat {
        local_rank_before: (!flags.is_set("--no_local_rank") && elastic_id.is_none())
            .then_some(request.args.len()),
        log_stem: log_stem(&flags, caller)?,
        pid: flags.is_set("--save_pid").then(std::process::id),
        binding: binding::CoreBinding::read(&flags, caller, &mut request.warnings)?,
        elastic_id,
    };
    request.frameworks = vec![Arc::new(Torch::default()), Arc::new(ranks)];
    Ok(Translation::Run(Box::new(request)))
}

/// GPT-NeoX's fork of DeepSpeed has these two flags, and GPT-NeoX passes them with any launcher.
fn pass_to_srun(flags: &Arguments, request: &mut Request) -> Result<(), Error> {
    for name in ["--comment", "--account"] {
        let Some(value) = flags.text(name)?.filter(|value| !value.is_empty()) else { continue };
        if request.launcher.as_deref() == Some("slurm") {
            request.launcher_args.push(format!("{name}={value}"));
        } else {
            request.warnings.push(format!("{name} has no effect: this job is not started by srun"));
        }
    }
    Ok(())
}

fn verbosity(flags: &Arguments) -> Result<i8, Error> {
    let expected = "debug, info, warning, error or critical";
    let level = flags.parsed_with("--log_level", expected, |level| match level {
        "debug" => Some(1),
        "info" | "warning" => Some(0),
        "error" | "critical" => Some(-1),
        _ => None,
    })?;
    Ok(if flags.is_set("--quiet") { -1 } else { level.unwrap_or(0) })
}

/// Makes the job elastic if the flags ask for that, and returns its run id in that case.
fn elastic(
    flags: &Arguments,
    caller: &Caller,
    request: &mut Request,
) -> Result<Option<String>, Error> {
    let hosts = match &request.supervision.nodes {
        Some(joined) => *joined.end(),
        None => u32::try_from(request.hosts.len()).unwrap_or(u32::MAX),
    };
    let least = limit(flags, "--min_elastic_nodes", hosts.into())?;
    let most = limit(flags, "--max_elastic_nodes", u32::MAX.into())?;
    if !flags.is_set("--elastic_training") {
        if least.or(most).is_some() {
            request
                .warnings
                .push("the elastic limits have no effect without --elastic_training".into());
        }
        return Ok(None);
    }
    let nodes = least.unwrap_or(1)..=most.unwrap_or(hosts).min(hosts);
    if nodes.is_empty() {
        return Err(flags.invalid("--max_elastic_nodes", "at least --min_elastic_nodes"));
    }
    request.supervision.nodes = Some(nodes);
    request.supervision.max_restarts = ELASTIC_RESTARTS;
    Ok(Some(caller.var("ELASTIC_RUN_ID").unwrap_or("123456789").to_owned()))
}

/// `DIR/YYYYmmddHHMMSS`, to which each rank's log file adds `_rankN.log`.
fn log_stem(flags: &Arguments, caller: &Caller) -> Result<Option<OsString>, Error> {
    let given = |folder: &&OsStr| !folder.is_empty() && *folder != "None";
    let Some(folder) = flags.raw("--enable_each_rank_log").filter(given).map(Path::new) else {
        return Ok(None);
    };
    if caller.path(folder).is_file() {
        return Err(flags.invalid("--enable_each_rank_log", "a folder, but this is a file"));
    }
    Ok(Some(folder.join(local_time()).into()))
}

fn local_time() -> String {
    let mut time = MaybeUninit::<libc::tm>::zeroed();
    // SAFETY: both pointers are valid for the call, and a `tm` of zeros is a valid one, so it is
    // initialised even if the call fails.
    let time = unsafe {
        libc::localtime_r(&libc::time(std::ptr::null_mut()), time.as_mut_ptr());
        time.assume_init()
    };
    let year = time.tm_year + 1900;
    let month = time.tm_mon + 1;
    let libc::tm { tm_mday, tm_hour, tm_min, tm_sec, .. } = time;
    format!("{year:04}{month:02}{tm_mday:02}{tm_hour:02}{tm_min:02}{tm_sec:02}")
}
