//! Asking a running job to stop or to restart, or for its stacks.

use std::io;
use std::time::Duration;

use launch_runner_core::Error;
use serde::{Deserialize, Serialize};

use super::heartbeat::Watch;
use super::marks::{self, Marks};
use super::socket::{Client, Reply, Request};
use super::{AttemptStatus, POLL_INTERVAL, Record, State, mailbox, named_pipe};
use crate::model::StackGroup;
use crate::os::OrLog;

const STACKS_TIMEOUT: Duration = Duration::from_secs(60);
/// A head that has not replied after this long is taken to be suspended.
const REPLY_TIMEOUT: Duration = Duration::from_millis(250);
/// A head that is only busy replies within this time.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a job's processes are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stacks {
    /// What the ranks' collectives say about that, in a sentence.
    pub verdict: Option<String>,
    /// The stacks, with the rarest first.
    pub stacks: Vec<StackGroup>,
}

/// A way to a job's head.
pub(super) enum Connection<'a> {
    Socket(Client),
    Mailbox(&'a Record),
    Remote(&'a Record),
}

impl Connection<'_> {
    pub fn request(&mut self, request: &Request, timeout: Duration) -> io::Result<Reply> {
        match self {
            Self::Socket(client) => client.request(request, timeout),
            Self::Remote(record) => record.request_remotely(request, timeout),
            Self::Mailbox(record) => {
                let mut watch = Watch::new(Record::clone(record));
                let may_come = || watch.goes_on() && watch.record.may_have_head();
                mailbox::request(&record.folder, request, timeout, may_come)
            }
        }
    }
}

impl Record {
    /// Stops the job as SIGTERM would, and waits until it has ended. A suspended job is resumed.
    pub fn stop(&self) -> Result<(), Error> {
        if self.scheduled.is_some() && !self.state().is_over() {
            return self
                .remote_job()
                .map_or_else(|| self.stop_for_good(), |it| self.stop_remotely(it));
        }
        if named_pipe::is_listening(&self.folder) {
            return named_pipe::stop(&self.folder).map_err(|error| self.no_answer(&error));
        }
        let Some(mut client) = Client::connect(&self.folder).or_log("connect to a job") else {
            return self.stop_through_the_folder();
        };
        // The head may exit before it replies, and then it has stopped as well.
        let reply = client.request(&Request::Stop, REPLY_TIMEOUT).or_log("read the reply");
        if reply.is_none() && !client.wait_for_close() {
            client.resume_the_head();
            // A head in another container can only be resumed from in there.
            marks::request_stop(&self.folder).or_log("leave a request to stop");
        }
        while !client.wait_for_close() {
            client.resume_the_head();
        }
        Ok(())
    }

    /// The head looks for the request at each heartbeat.
    fn stop_through_the_folder(&self) -> Result<(), Error> {
        if self.state().is_over() || Marks::read(&self.folder).alive.is_none() {
            return Err(self.out_of_reach());
        }
        self.leave_a_request_to_stop()?;
        let mut watch = Watch::new(self.clone());
        while watch.goes_on() {
            std::thread::sleep(POLL_INTERVAL);
        }
        match watch.record.state() {
            State::Lost => Err(watch.record.out_of_reach()),
            _ => Ok(()),
        }
    }

    pub(super) fn leave_a_request_to_stop(&self) -> Result<(), Error> {
        marks::request_stop(&self.folder).map_err(|error| {
            Error::cluster(format!("cannot ask job {} to stop: {error}", self.id))
                .hint("run this command on the host where the job was started")
        })
    }

    /// Stops the job's ranks, and waits until they have started again.
    pub fn restart(&self) -> Result<AttemptStatus, Error> {
        if named_pipe::is_listening(&self.folder) {
            return Err(self.cannot_restart());
        }
        let mut client = self.connect()?;
        // A restart has no time limit, so a suspended head is found out first.
        client.request(&Request::Status, BUSY_TIMEOUT).map_err(|it| self.no_answer(&it))?;
        let why = match client.request(&Request::Restart, Duration::MAX) {
            Ok(Reply::Restarted(attempt)) => return Ok(*attempt),
            Ok(Reply::NotRestarted(why)) => why,
            Ok(_) => return Err(self.cannot_restart()),
            // The head of a job that ends may exit before it has replied.
            Err(error) => match self.attempts().pop().and_then(|last| last.summary) {
                Some(summary) => format!("it has ended: {summary}"),
                None => return Err(self.no_answer(&error)),
            },
        };
        Err(Error::cluster(format!("job {} has not restarted: {why}", self.id))
            .hint(format!("`launch status {}` shows its attempts", self.id)))
    }

    fn cannot_restart(&self) -> Error {
        let id = &self.id;
        Error::usage(format!("job {id} cannot restart: an older release of launch started it"))
            .hint(format!("run `launch stop {id}`, and start it again"))
    }

    /// Where the job's processes are.
    pub fn stacks(&self) -> Result<Stacks, Error> {
        let without_verdict = |stacks| Stacks { verdict: None, stacks };
        if named_pipe::is_listening(&self.folder) {
            let stacks = named_pipe::stacks(&self.folder, STACKS_TIMEOUT);
            return stacks.map(without_verdict).map_err(|it| self.no_answer(&it));
        }
        match self.connect()?.request(&Request::Stacks { verdict: true }, STACKS_TIMEOUT) {
            Ok(Reply::Verdict(stacks)) => Ok(stacks),
            Ok(Reply::Stacks(stacks)) => Ok(without_verdict(stacks)),
            Ok(_) => Err(Error::cluster(format!("job {} did not understand the request", self.id))
                .hint("use the version of launch that started it")),
            Err(error) => Err(self.no_answer(&error)),
        }
    }

    fn connect(&self) -> Result<Connection<'_>, Error> {
        self.connect_any_way().or_log("connect to a job").ok_or_else(|| self.out_of_reach())
    }

    pub(super) fn connect_any_way(&self) -> io::Result<Connection<'_>> {
        match Client::connect(&self.folder) {
            Err(_) if self.may_have_head() && self.remote_job().is_some() => {
                Ok(Connection::Remote(self))
            }
            Err(_) if self.may_have_head() => Ok(Connection::Mailbox(self)),
            connected => connected.map(Connection::Socket),
        }
    }

    fn out_of_reach(&self) -> Error {
        match self.state() {
            State::Elsewhere => {
                Error::usage(format!("job {} was started on {}", self.id, self.head))
                    .hint("run this command there")
            }
            State::Queued | State::Starting if self.scheduled.is_some() => {
                Error::usage(format!("job {} is queued, and has no ranks yet", self.id))
                    .hint(format!("`launch status {}` shows when it runs", self.id))
            }
            State::Ended | State::Lost => Error::usage(format!("job {} is not running", self.id))
                .hint("`launch ps` shows how it ended"),
            _ => Error::cluster(format!("cannot connect to job {}", self.id)).hint(format!(
                "it may be suspended, or have no socket in {}",
                self.folder.display()
            )),
        }
    }

    fn no_answer(&self, error: &io::Error) -> Error {
        tracing::debug!(%error, "a job has not answered");
        Error::cluster(format!("job {} has not answered", self.id))
            .hint("it may be suspended, or have ended")
    }
}
