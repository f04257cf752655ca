//! PyTorch's `torchrun`: one instance on each host, which join into one job.

mod flags;
mod logs;
mod template;
#[cfg(test)]
mod tests;
mod workers;

use std::ffi::OsString;
use std::sync::Arc;

use launch_cluster::pytorch;
use launch_frameworks::torch::Torch;
use launch_runner_core::Error;

use super::argparse::Arguments;
use super::common::{python_program, share_stdin};
use crate::flag_values::FlagValues;
use crate::planner::store::is_named_like_python;
use crate::program::{PYTHONS, on_path};
use crate::torchelastic::flags::{max_restarts, seconds, slots};
use crate::torchelastic::rendezvous;
use crate::{Bind, Caller, Program, Request, Slots, Translation};
use workers::TorchrunCompat;

const DEFAULT_SIGNALS: &str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
const HANDLED_SIGNALS: [&str; 6] = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"];

/// The job that `torchrun ARGS` would run.
pub fn translate(args: &[OsString], caller: &Caller) -> Result<Translation, Error> {
    let flags = flags::read(args, caller)?;
    if let Some(help) = flags.help() {
        return Ok(Translation::Print(help));
    }
    let mut request = flags.request()?;
    request.program = if flags.is_set("--run-path") {
        Program::Script(flags.script()?)
    } else {
        let module = flags.is_set("--module");
        let no_python = flags.is_set("--no-python");
        python_program(flags.script()?, module, no_python)?
    };
    check_extensions(&flags, caller, &mut request)?;

    request.launcher = Some("local".into());
    request.python = caller.var_os("PYTHON_EXEC").map(Into::into);
    request.slots = Some(slots(&flags)?.unwrap_or(Slots::Exactly(1)));
    let run_id = rendezvous::apply(&flags, caller, &mut request)?;
    request.store = serves_store(&flags, caller)?;

    let supervision = &mut request.supervision;
    supervision.prefix = Some(String::new());
    supervision.max_restarts = max_restarts(&flags)?;
    if let Some(grace) = flags.parsed_with("--shutdown-timeout", "seconds", seconds)? {
        supervision.grace = grace;
        supervision.leave_kill_to_scheduler = false;
    }
    share_stdin(supervision);

    let binding =
        flags.parsed_with("--numa-binding", "node, socket or exclusive", |mode| match mode {
            "node" | "socket" => Some(Bind::Numa),
            "exclusive" => Some(Bind::Cores),
            _ => None,
        })?;
    request.bind = binding.unwrap_or_default();

    let role = flags.text("--role")?.unwrap_or("default");
    if let Some(join) = &mut request.supervision.join {
        role.clone_into(&mut join.role);
    }
    let workers = TorchrunCompat {
        run_id,
        role: role.to_owned(),
        signals: signals(&flags)?.to_owned(),
        virtual_local_rank: flags.is_set("--virtual-local-rank"),
        whole_sockets: flags.text("--numa-binding")? == Some("socket"),
        threads_are_set: caller.var_os("OMP_NUM_THREADS").is_some(),
        logs: logs::WorkerLogs::read(&flags, caller)?,
    };
    request.frameworks = vec![Arc::new(Torch::default()), Arc::new(workers)];
    Ok(Translation::Run(Box::new(request)))
}

/// Whether torchrun would share its store with the ranks, and a Python here can serve one.
///
/// Each host decides for itself. Only rank 0 reads `TORCHELASTIC_USE_AGENT_STORE` to choose between
/// serving and connecting, so hosts that decide differently still meet.
fn serves_store(flags: &Arguments, caller: &Caller) -> Result<bool, Error> {
    if caller.var("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == Some("1")
        && !rendezvous::is_static(flags)?
    {
        return Ok(false);
    }
    let chosen = caller.var_os("PYTHON_EXEC").filter(|python| is_named_like_python(python));
    let first_on_path = on_path(&PYTHONS.map(Into::into), caller);
    let pythons: Vec<_> = chosen.into_iter().chain(first_on_path.as_deref()).collect();
    Ok(pytorch::find(&pythons, &caller.env, &caller.cwd).is_some())
}

fn signals(flags: &Arguments) -> Result<&str, Error> {
    let list = flags.text("--signals-to-handle")?.unwrap_or(DEFAULT_SIGNALS);
    if list.split(',').all(|name| HANDLED_SIGNALS.contains(&name.trim())) {
        return Ok(list);
    }
    Err(flags.invalid("--signals-to-handle", &format!("some of {}", HANDLED_SIGNALS.join(","))))
}

/// Refuses the flags that need a Python plug-in inside the launcher, and validates those that only
/// tune torchrun's own agent.
fn check_extensions(
    flags: &Arguments,
    caller: &Caller,
    request: &mut Request,
) -> Result<(), Error> {
    for (name, built_in) in [("--logs-specs", "default"), ("--event-log-handler", "null")] {
        if let Some(plugin) = flags.text(name)?.filter(|plugin| *plugin != built_in) {
            return Err(flags
                .unsupported(&format!("{name} {plugin}"))
                .hint("launch loads no Python plug-in: drop the flag"));
        }
    }
    if caller.var("TORCHELASTIC_ENABLE_FILE_TIMER") == Some("1") {
        return Err(flags
            .unsupported("TORCHELASTIC_ENABLE_FILE_TIMER")
            .hint("unset it; `launch --hang-timeout` ends a job that is stuck"));
    }
    if caller.var_os("TORCHELASTIC_HEALTH_CHECK_PORT").is_some() {
        request.warnings.push("nothing listens on TORCHELASTIC_HEALTH_CHECK_PORT".into());
    }
    flags.parsed_with("--monitor-interval", "seconds", seconds)?;
    flags.parsed_with("--exit-barrier-timeout", "seconds", seconds)?;
    flags.parsed_with("--start-method", "spawn, fork or forkserver", |method| {
        ["spawn", "fork", "forkserver"].contains(&method).then_some(())
    })?;
    Ok(())
}
