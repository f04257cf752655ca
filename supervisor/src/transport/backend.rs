//! Calling the runner and starting its commands, without holding up the head's loop.
//!
//! A plug-in may take its time to answer, and a launcher may be on a hung mount.

use std::sync::Arc;

use launch_runner_core::{Command, Error, Invocation, Remark};

use super::child::{Child, StdoutKind, Streams};
use super::{AgentJob, EventSender};
use crate::machine::MachineInput;
use crate::model::HostId;
use crate::os::OrLog;
use crate::os::blocking::BlockingThread;

pub struct Backend {
    pub job: Arc<AgentJob>,
    starter: BlockingThread,
    classifier: BlockingThread,
}

impl Backend {
    pub fn new(job: AgentJob) -> Self {
        let (starter, classifier) = Default::default();
        Self { job: Arc::new(job), starter, classifier }
    }

    /// Waits until `host` exists, if the backend creates its hosts.
    pub async fn provide(&self, host: HostId, events: &EventSender) -> Result<(), Error> {
        let Some(acquisition) = &self.job.acquisition else { return Ok(()) };
        acquisition
            .provide(host, |update| events.send(MachineInput::HostUpdate(host, update)))
            .await
    }

    /// The commands that `build` gets from the runner.
    pub async fn invocation(
        &self,
        build: impl FnOnce(&AgentJob) -> Result<Invocation, Error> + Send + 'static,
    ) -> Result<Invocation, Error> {
        let job = Arc::clone(&self.job);
        self.starter.call(move || build(&job)).await
    }

    /// If the future is dropped, the command is not started, or gets SIGTERM.
    pub async fn spawn(
        &self,
        command: &Command,
        stdout_kind: StdoutKind,
    ) -> Result<(Child, Streams), Error> {
        let (job, command) = (Arc::clone(&self.job), command.clone());
        self.starter.call(move || Child::spawn(&command, stdout_kind, &job)).await
    }

    /// Sends a line that a launcher printed to `events`, and gives its meaning to `then`. For a
    /// plug-in that happens later, but before [`flush_lines`](Self::flush_lines) returns.
    pub fn report_line(
        &self,
        events: &EventSender,
        host: Option<HostId>,
        line: String,
        then: impl FnOnce(Remark) + Send + 'static,
    ) {
        let (runner, events) = (Arc::clone(&self.job.runner), events.clone());
        let report = move || events.launcher_output(&*runner, host, line).map_or((), then);
        if self.job.runner.classify_may_block() {
            self.classifier.start(report).or_log("classify a launcher's line");
        } else {
            report();
        }
    }

    pub async fn flush_lines(&self) {
        if self.job.runner.classify_may_block() {
            self.classifier.call(|| Ok(())).await.or_log("classify a launcher's lines");
        }
    }
}
