//! Runs a job whose ranks the backend starts itself.

use std::cell::Cell;

use launch_runner_core::acquire::{self, Release};
use launch_runner_core::{Availability, Error, Job, Runner};
use tokio::signal::unix::{SignalKind, signal};

use crate::console;

/// Runs the backend's commands to their end, on hosts that it has created if it is of that kind.
pub async fn run(runner: &dyn Runner, mut job: Job, verbosity: i8) -> Result<u8, Error> {
    if let Availability::Missing(error) = runner.backend_exists().await {
        return Err(error);
    }
    let release = Release::prepare(runner, &mut job)?;
    let result = run_until_signal(runner, job, verbosity).await;
    if let Err(error) = release.finish().await {
        console::warn(error);
    }
    result
}

/// A signal that only `launch` got is passed on as SIGTERM, so that the backend cleans up and its
/// temporary files are removed.
async fn run_until_signal(runner: &dyn Runner, mut job: Job, verbosity: i8) -> Result<u8, Error> {
    let listen = |kind| {
        signal(kind).map_err(|error| Error::cluster(format!("cannot handle signals: {error}")))
    };
    let (mut interrupt, mut terminate) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let queued = |reason: &str| {
        if verbosity >= 0 {
            console::note(format_args!("waiting for hosts: {reason}"));
        }
    };
    tokio::select! {
        placed = acquire::place(runner, &mut job, &queued) => placed?,
        _ = terminate.recv() => return Ok(143),
        _ = interrupt.recv() => return Ok(130),
    }
    let stopped_with = Cell::new(None);
    let stop = async {
        let code = loop {
            tokio::select! {
                _ = terminate.recv() => break 143,
                // A terminal gives its Ctrl-C to the backend too.
                _ = interrupt.recv() => if !has_terminal() { break 130 },
            }
        };
        stopped_with.set(Some(code));
    };
    let code = runner.get_cmd(&job)?.run_until(stop).await?;
    Ok(stopped_with.get().unwrap_or(code))
}

fn has_terminal() -> bool {
    let foreground = std::fs::File::open("/dev/tty").map(rustix::termios::tcgetpgrp);
    matches!(foreground, Ok(Ok(group)) if group == rustix::process::getpgrp())
}
