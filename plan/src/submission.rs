//! Jobs that are handed to a scheduler, and jobs that outlast an allocation.

use std::path::Path;
use std::time::Duration;

use launch_runner_core::env::Environment;
use launch_runner_core::process::Need;
use launch_runner_core::supervision::Stdin;
use launch_runner_core::{Error, ErrorKind, Runner, submit};

use crate::{Caller, CheckpointSignal, Request, Resolved, forward, program};

/// How long before the time limit a job with `--requeue` is warned, unless the user says.
const DEFAULT_WARNING: Duration = Duration::from_secs(120);

impl Request {
    /// The signal that the ranks get ahead of the time limit, and how long before it.
    pub fn warning(&self) -> Option<(CheckpointSignal, Duration)> {
        let default = (CheckpointSignal::Term, DEFAULT_WARNING);
        self.checkpoint_signal.or((self.requeue > 0).then_some(default))
    }
}

/// Refuses a job that `runner` cannot submit.
pub(crate) fn check(request: &Request, runner: &dyn Runner) -> Result<(), Error> {
    let (capabilities, name) = (runner.capabilities(), runner.name());
    let refuse = |option: &str, hint: &str| {
        Err(Error::usage(format!("{option} cannot be used with --submit")).hint(hint))
    };
    if request.is_joining() {
        return refuse("joining", "leave out --join and --node-rank, and give --num-nodes");
    }
    if !capabilities.submits {
        return Err(submit::unsupported(name));
    }
    if !matches!(request.supervision.stdin, Stdin::Auto | Stdin::Nobody) {
        return refuse("--stdin", "a submitted job has no terminal: read from a file");
    }
    let size = request.supervision.nodes.as_ref().map_or(1, |nodes| *nodes.end());
    // The first host of such a job does not listen for others.
    if capabilities.submits_remotely && size == 1 && request.spares > 0 {
        return refuse(
            "--spares in a job of one host",
            "leave it out: that host is replaced anyway",
        );
    }
    let option = if request.requeue > 0 { "--requeue" } else { "--checkpoint-signal" };
    if request.warning().is_some() && !capabilities.requeues {
        return Err(Error::usage(format!("{option} cannot be used with the {name} launcher"))
            .hint("use --max-restarts to go on after a failure"));
    }
    Ok(())
}

impl Resolved {
    /// The caller's variables that a submitted job keeps. The rest belong to the caller's login or
    /// allocation, and the job's head gets its own.
    pub fn variables_to_submit(&self, caller: &Caller) -> Environment {
        let in_image = self.runner.uses_image(&self.job);
        let is_kept = |name: &str| {
            self.request.forward.iter().any(|named| named == name)
                || forward::is_portable(name, in_image)
        };
        let kept = caller.env.iter().filter(|(name, _)| name.to_str().is_some_and(is_kept));
        kept.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// Refuses a working directory or a program that the caller does not have, so that the job does
    /// not wait in a queue only to fail. An image or `--setup` may bring what is missing here.
    pub fn check_files(&self, caller: &Caller) -> Result<(), Error> {
        let spec = &self.spec;
        if spec.site.in_image || spec.setup.is_some() {
            return Ok(());
        }
        let missing = |kind, what: String| {
            Error::new(kind, what)
                .hint("if only the nodes have it, add --setup true to skip this check")
        };
        let cwd = spec.supervision.sync.clone().unwrap_or_else(|| caller.path(&spec.command.cwd));
        if !cwd.is_dir() {
            return Err(missing(
                ErrorKind::NotFound,
                format!("there is no folder {}", cwd.display()),
            ));
        }
        let mut there = Caller { cwd, ..caller.clone() };
        spec.env.apply(&mut there.env);
        for need in spec.command.needs() {
            let (names, must_execute) = match need {
                Need::Executable(names) => (names, true),
                Need::File(name) => (vec![name], false),
                _ => continue,
            };
            let path = |name| there.path(Path::new(name));
            let exists = names.iter().any(|name| path(name).exists());
            let can_execute = program::on_path(&names, &there).is_some()
                || names.iter().any(|name| which::which(path(name)).is_ok());
            let name = names.first().map(|name| name.display().to_string()).unwrap_or_default();
            match (must_execute, exists) {
                (true, _) if can_execute => {}
                (false, true) => {}
                (true, true) => {
                    let error =
                        Error::new(ErrorKind::NotExecutable, format!("{name} cannot be executed"));
                    return Err(error.hint("make it executable with `chmod +x`"));
                }
                (_, false) => {
                    return Err(missing(ErrorKind::NotFound, format!("there is no {name}")));
                }
            }
        }
        Ok(())
    }
}
