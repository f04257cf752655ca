//! One call to a plug-in: starting it, and reading its answer.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::PROTOCOL;
use super::child::{PluginProcess, end_with_this_thread};
use super::wire::{self, Answer, Done, Progress, Request};
use crate::Error;

/// How much of an unreadable answer an error quotes.
const QUOTED_BYTES: usize = 120;

#[derive(Clone, Debug)]
pub(super) struct Executable {
    pub path: PathBuf,
    pub timeout: Duration,
}

impl Executable {
    pub fn call<T: DeserializeOwned>(
        &self,
        request: Request,
        temp: Option<&Path>,
    ) -> Result<T, Error> {
        self.read_answer(&mut self.ask(request, temp)?)
    }

    /// Makes a call that has no time limit, since hosts may wait in a queue.
    pub fn follow(
        &self,
        request: Request,
        sender: &mpsc::UnboundedSender<Progress>,
    ) -> Result<(), Error> {
        let mut process = self.ask(request, None)?;
        loop {
            let line = process.receive_while(|| !sender.is_closed());
            let line = line.map_err(|reason| self.failure(reason))?;
            match serde_json::from_slice(&line) {
                Ok(progress) => sender.send(progress).map_err(|_| self.failure("was stopped"))?,
                Err(_) => return self.parse_answer(&line).map(|Done {}| ()),
            }
        }
    }

    fn ask(&self, request: Request, temp: Option<&Path>) -> Result<PluginProcess, Error> {
        let mut command = self.command();
        end_with_this_thread(command.envs(temp.map(|folder| ("TMPDIR", folder))));
        let mut process = self.start(&mut command)?;
        process.send(wire::encode(request)?);
        process.close_stdin();
        Ok(process)
    }

    pub fn command(&self) -> Command {
        Command::new(&self.path)
    }

    pub fn start(&self, command: &mut Command) -> Result<PluginProcess, Error> {
        PluginProcess::start(command)
            .map_err(|error| self.failure(format!("cannot be started: {error}")))
    }

    pub fn read_answer<T: DeserializeOwned>(
        &self,
        process: &mut PluginProcess,
    ) -> Result<T, Error> {
        self.parse_answer(&process.receive(self.timeout).map_err(|reason| self.failure(reason))?)
    }

    fn parse_answer<T: DeserializeOwned>(&self, line: &[u8]) -> Result<T, Error> {
        let malformed = |why: &dyn Display| {
            let start = String::from_utf8_lossy(line.get(..QUOTED_BYTES).unwrap_or(line));
            self.failure(format!("printed {:?}, which is not an answer: {why}", start.trim_end()))
        };
        let wire::Version { protocol } =
            serde_json::from_slice(line).map_err(|why| malformed(&why))?;
        if protocol != PROTOCOL {
            let mismatch = self.failure(format!("speaks protocol {protocol}, not {PROTOCOL}"));
            return Err(mismatch.hint("install versions of launch and of the plug-in that match"));
        }
        match serde_json::from_slice(line).map_err(|why| malformed(&why))? {
            Answer { error: Some(error), .. } => Err(error),
            Answer { result: Some(result), .. } => Ok(result),
            _ => Err(malformed(&"it has neither `result` nor `error`")),
        }
    }

    pub fn failure(&self, what: impl Display) -> Error {
        Error::cluster(format!("the plug-in {} {what}", self.path.display()))
            .hint("reinstall the plug-in, or report this to its author")
    }
}
