//! The command that runs on this machine while a service is up, and whose end is the job's.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use launch_plan::Request;
use launch_runner_core::{Error, ErrorKind};
use launch_supervisor::{Control, Event, end_child, end_with_this_thread};

use crate::{caller, console};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct WhenReady {
    wanted: Option<launch_plan::WhenReady>,
    is_detached: bool,
    grace: Duration,
    control: Control,
    child: Arc<Mutex<Option<Child>>>,
}

impl WhenReady {
    pub fn new(request: &Request, control: Control) -> Self {
        Self {
            wanted: request.when_ready.clone(),
            is_detached: request.detach,
            grace: request.supervision.grace,
            control,
            child: Arc::default(),
        }
    }

    pub fn follow(&self, event: &Event) {
        match (event, &self.wanted) {
            (Event::Ready(Some(endpoint)), Some(wanted)) => {
                self.end();
                if let Err(error) = self.start(wanted, endpoint) {
                    console::error(&error);
                    self.control.finish(error.exit_code());
                }
            }
            (Event::Stopping { .. }, _) => self.end(),
            _ => {}
        }
    }

    /// Ends the command, if it runs. Its exit code then no longer counts.
    pub fn end(&self) {
        let child = self.child().take();
        child.into_iter().for_each(|child| end_child(child, self.grace));
    }

    fn start(&self, wanted: &launch_plan::WhenReady, endpoint: &str) -> Result<(), Error> {
        let Some((program, args)) = wanted.argv.split_first() else { return Ok(()) };
        let mut env = caller::current().env.clone();
        wanted.env.apply(&mut env);
        let mut command = Command::new(program);
        command.args(args).env_clear().envs(env).env("LAUNCH_ENDPOINT", endpoint);
        // In a group of its own it could not read from a terminal.
        if !std::io::stdin().is_terminal() {
            command.process_group(0);
        }
        // Only stderr is kept for `launch logs`.
        if self.is_detached {
            command.stdout(std::io::stderr());
        }
        // This thread lasts as long as the job.
        end_with_this_thread(&mut command);
        *self.child() = Some(command.spawn().map_err(|error| {
            let is_missing = error.kind() == std::io::ErrorKind::NotFound;
            let kind = if is_missing { ErrorKind::NotFound } else { ErrorKind::NotExecutable };
            Error::new(kind, format!("cannot start {}: {error}", program.display()))
                .hint("check its name, and PATH")
        })?);
        let this = self.clone();
        let watching = std::thread::Builder::new().spawn(move || this.watch());
        watching
            .map(drop)
            .map_err(|error| Error::cluster(format!("cannot start a thread: {error}")))
    }

    fn watch(&self) {
        loop {
            std::thread::sleep(POLL_INTERVAL);
            let mut child = self.child();
            let Some(Ok(status)) = child.as_mut().map(Child::try_wait) else { return };
            if let Some(status) = status {
                child.take().into_iter().for_each(|child| end_child(child, self.grace));
                return self.control.finish(launch_runner_core::shell::exit_code(status));
            }
        }
    }

    fn child(&self) -> MutexGuard<'_, Option<Child>> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
