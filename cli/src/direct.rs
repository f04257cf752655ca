//! Runs a job whose ranks the backend starts itself.

use std::cell::Cell;

use launch_runner_core::{Availability, Error, Job, Runner};
use tokio::signal::unix::{SignalKind, signal};

/// Runs the backend's commands to their end. A signal that only `launch` got is passed on as
/// SIGTERM, so that the backend cleans up and its temporary files are removed.
pub async fn run(runner: &dyn Runner, job: &Job) -> Result<u8, Error> {
    if let Availability::Missing(error) = runner.backend_exists().await {
        return Err(error);
    }
    let listen = |kind| {
        signal(kind).map_err(|error| Error::cluster(format!("cannot handle signals: {error}")))
    };
    let (mut interrupt, mut terminate) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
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
    let code = runner.get_cmd(job)?.run_until(stop).await?;
    Ok(stopped_with.get().unwrap_or(code))
}

fn has_terminal() -> bool {
    let foreground = std::fs::File::open("/dev/tty").map(rustix::termios::tcgetpgrp);
    matches!(foreground, Ok(Ok(group)) if group == rustix::process::getpgrp())
}
