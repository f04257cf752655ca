//! The caller's handle on a running job.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use tokio::sync::mpsc;

use super::events::EventBus;
use crate::machine::MachineInput;
use crate::model::{Attempt, Event, LiveStatus, Signal, Snapshot};
use crate::os::OrLog;
use crate::protocol::SignalSender;

/// How long a head that is busy may take to give its status. Then the events so far have to do.
const STATUS_TIMEOUT: Duration = Duration::from_millis(900);

/// A handle on a running job. It can be cloned, and used from any thread.
#[derive(Clone, Debug)]
pub struct Control {
    pub(super) requests: mpsc::UnboundedSender<ControlRequest>,
    pub(super) events: EventBus,
}

#[derive(Debug)]
pub enum ControlRequest {
    Input(MachineInput),
    /// Ctrl-Z.
    Suspend,
    Status(Sender<LiveStatus>),
}

/// The callers that are waiting for the job's status.
#[derive(Default)]
pub struct StatusCallers(Vec<Sender<LiveStatus>>);

impl StatusCallers {
    /// Gives the input that has the machine find the answer.
    pub fn add(&mut self, caller: Sender<LiveStatus>) -> MachineInput {
        self.0.push(caller);
        MachineInput::GetStatus
    }

    pub fn answer(&mut self, status: Option<LiveStatus>) {
        let Some(status) = status else { return };
        let copies = std::iter::repeat_n(status, self.0.len());
        for (caller, status) in self.0.drain(..).zip(copies) {
            caller.send(status).or_log("give the status to a caller that has stopped waiting");
        }
    }
}

impl Control {
    /// Acts as if this process had been sent `signal`.
    pub fn signal(&self, signal: Signal) {
        self.send(MachineInput::Signal(signal, SignalSender::User));
    }

    /// Stops the job, which then ends with `exit_code`.
    pub fn finish(&self, exit_code: u8) {
        self.send(MachineInput::Finish(exit_code));
    }

    /// Asks for every process's stack, without stopping any. The answer is [`Event::Stacks`].
    pub fn stacks(&self) {
        self.send(MachineInput::GetStacks);
    }

    /// Stops the ranks and starts them again on the same hosts. This uses none of the restarts.
    ///
    /// While the ranks are stopping anyway, or have yet to start, it only ends a backoff.
    pub fn restart(&self) {
        self.send(MachineInput::Restart);
    }

    /// Stops the job, as `launch stop` does.
    pub(crate) fn stop(&self, signal: Signal) {
        self.send(MachineInput::Signal(signal, SignalSender::Stop));
    }

    /// Gives the snapshot the attempts of the job's earlier allocations.
    pub(crate) fn resume_from(&self, attempts: Vec<Attempt>) {
        self.events.resume_from(attempts);
    }

    /// The attempts, and each rank's progress and resources. It may block for under a second.
    pub(crate) fn status(&self) -> LiveStatus {
        let (caller, answer) = channel();
        self.request(ControlRequest::Status(caller));
        let mut status = answer.recv_timeout(STATUS_TIMEOUT).unwrap_or_default();
        status.complete(self.snapshot());
        status
    }

    /// The state of the job, after every event that has been published so far.
    pub(crate) fn snapshot(&self) -> Snapshot {
        self.events.snapshot()
    }

    /// A queue of the events from now on. It is closed when the job has ended.
    pub(crate) fn subscribe(&self) -> Receiver<Event> {
        self.events.subscribe()
    }

    pub(crate) fn send(&self, input: MachineInput) {
        self.request(ControlRequest::Input(input));
    }

    pub(crate) fn request(&self, request: ControlRequest) {
        self.requests.send(request).or_log("control a job that has ended");
    }
}
