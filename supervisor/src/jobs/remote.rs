//! Reaching a submitted job whose hosts share no folder with this one.
//!
//! Its record here holds little more than the scheduler's id. A request goes to the head's socket
//! through a command that the backend runs on the job's first host. Once the job has ended, its
//! output and its report are copied here, and the scheduler is told to delete it.

use std::io::{self, Read};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use launch_runner_core::Error;
use launch_runner_core::submit::{JobState, SchedulerJob};

use super::socket::{Client, Reply, Request};
use super::{AttemptStatus, RECORD, Record, State, Store, remote_output, scheduled};
use crate::model::Report;
use crate::os::OrLog;
use crate::output::logs::write_json;

/// The first argument of the command that passes a request on. The job's id and the request follow.
pub const RELAY_FLAG: &str = "--relay-request";
/// The name of this program on such hosts.
pub const PROGRAM: &str = "launch";

/// How much longer than the head itself the backend's command may take.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
const STOP_INTERVAL: Duration = Duration::from_secs(1);

impl Store {
    /// Passes `request` to the head of the job `id` on this host, and gives its reply.
    pub fn relay(&self, id: &str, request: &str) -> Result<String, Error> {
        let folder = self.find(id)?.folder;
        let ask = || -> io::Result<String> {
            let reply = Client::connect(&folder)?
                .request(&serde_json::from_str(request)?, Duration::MAX)?;
            Ok(serde_json::to_string(&reply)?)
        };
        ask().map_err(|error| Error::cluster(format!("job {id} has not answered: {error}")))
    }
}

impl Record {
    /// The scheduler's job, if its hosts share no folder with this one.
    pub(super) fn remote_job(&self) -> Option<&SchedulerJob> {
        self.scheduled.as_ref().filter(|it| it.is_remote).map(|it| &it.job)
    }

    pub(super) fn request_remotely(
        &self,
        request: &Request,
        timeout: Duration,
    ) -> io::Result<Reply> {
        let argv =
            [PROGRAM, RELAY_FLAG, &self.id, &serde_json::to_string(request)?].map(Into::into);
        let job = self.remote_job().ok_or(io::ErrorKind::Unsupported)?;
        let command = self.runner().and_then(|runner| runner.first_host_cmd(job, &argv));
        let mut command = command.map_err(io::Error::other)?.to_std();
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (mut stdout, (sender, reply)) = (child.stdout.take(), mpsc::channel());
        let reading = std::thread::Builder::new().spawn(move || {
            let mut text = Vec::new();
            stdout.as_mut().map(|stdout| stdout.read_to_end(&mut text));
            sender.send(text)
        });
        let text = reading.map(|_| reply.recv_timeout(timeout.saturating_add(COMMAND_TIMEOUT)));
        child.kill().and_then(|()| child.wait()).or_log("end the command that reached a job");
        Ok(serde_json::from_slice(&text?.map_err(io::Error::other)?)?)
    }

    /// The head of a remote job cannot write this record, so whoever learns of its hosts does.
    pub(super) fn note_remote_hosts(&self, attempts: &[AttemptStatus]) {
        let last = attempts.iter().rfind(|it| it.ranks > 0).filter(|_| self.remote_job().is_some());
        if let Some(last) = last.filter(|last| last.host_list != self.hosts) {
            let record = Self { hosts: last.host_list.clone(), ranks: last.ranks, ..self.clone() };
            write_json(&self.folder.join(RECORD), &record).or_log("record a job's hosts");
        }
    }

    /// Copies the output of a job that has ended, has the scheduler delete it, and gives its report.
    pub(super) fn collect(&self, job: &SchedulerJob) -> Result<Option<Report>, Error> {
        let runner = self.runner()?;
        remote_output::fetch(&self.folder, &*runner, job)?;
        runner.cancel(job)?;
        Ok(remote_output::report(&self.folder))
    }

    /// The head is asked first, since only then does the job get a report, and can its last output
    /// be copied before the scheduler deletes it.
    pub(super) fn stop_remotely(&self, job: &SchedulerJob) -> Result<(), Error> {
        self.leave_a_request_to_stop()?;
        let mut record = self.clone();
        if self.state() != State::Queued
            && self.request_remotely(&Request::Stop, STOP_INTERVAL).is_ok()
        {
            // The head answers for as long as the ranks take to stop, and its host ends soon after.
            let mut answered_at = Instant::now();
            while record.exit_code.is_none() && answered_at.elapsed() < COMMAND_TIMEOUT {
                std::thread::sleep(STOP_INTERVAL);
                if record.request_remotely(&Request::Status, STOP_INTERVAL).is_ok() {
                    answered_at = Instant::now();
                }
                scheduled::consult(std::slice::from_mut(&mut record), Duration::ZERO);
            }
        }
        if record.exit_code.is_none() {
            record.end(&JobState::default(), self.collect(job)?);
        }
        Ok(())
    }
}
