//! The work that comes before a head's loop. It may wait for a plug-in or for a disk, and a request
//! to stop must not wait with it.

use std::time::Duration;

use launch_runner_core::Error;

use super::{Console, ControlRequest, Inbox, Wakeup, signals};
use crate::machine::{FOREVER, MachineInput};
use crate::model::Event;

const NOTICE_DELAY: Duration = Duration::from_secs(5);

/// Runs `work`, and tells `console` if `what` takes long. Gives `None` if the job is stopped first.
/// The requests that arrive meanwhile stay in `inbox`, for the machine.
pub async fn unless_stopped<T>(
    inbox: &mut Inbox,
    notice: Option<(&Console, &str)>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<Option<T>, Error> {
    let mut work = std::pin::pin!(work);
    let mut notice_at = inbox.now() + NOTICE_DELAY;
    let mut inputs = Vec::new();
    let result = loop {
        match inbox.next(notice_at, &mut work).await {
            Wakeup::Other(result) => break Some(result),
            Wakeup::Deadline => {
                notice_at = FOREVER;
                if let Some((console, what)) = notice {
                    console.publish(Event::Notice(format!("waiting for {what}")));
                }
            }
            Wakeup::Request(ControlRequest::Suspend) => signals::suspend(Vec::new()).await,
            // The caller answers from the events so far.
            Wakeup::Request(ControlRequest::Status(_)) => {}
            Wakeup::Request(ControlRequest::Input(input)) => {
                let stops = stops_the_job(&input);
                inputs.push(input);
                if stops {
                    break None;
                }
            }
        }
    };
    let control = inbox.control();
    for input in inputs {
        control.send(input);
    }
    result.transpose()
}

fn stops_the_job(input: &MachineInput) -> bool {
    match input {
        MachineInput::Signal(signal, _) => signal.stops_the_job(),
        MachineInput::Finish(_) | MachineInput::Fatal(_) | MachineInput::OutputClosed => true,
        _ => false,
    }
}
