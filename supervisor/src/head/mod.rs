//! The head's loop, and the events that it gives to the rest of the program.
//!
//! The loop feeds the [`Machine`], and has an [`AgentSet`] carry out its commands. It never waits
//! for stdout, for a disk or for a subscriber.

mod agents;
mod allocation;
mod call;
mod config;
mod console;
mod control;
mod events;
mod inbox;
mod preflight;
pub mod signals;
mod stdin;
mod sync;
#[cfg(test)]
mod tests;
mod work;

use launch_runner_core::Error;

pub use self::agents::LaunchedAgents;
pub use self::allocation::{Allocation, Scheduler, WithScheduler};
pub use self::config::JobConfig;
pub use self::console::Console;
pub use self::control::{Control, ControlRequest, StatusCallers};
pub use self::events::{Subscriber, Subscribers};
pub use self::inbox::{Inbox, Wakeup};
pub use self::preflight::unless_stopped;
pub use self::sync::{SyncFolder, pack, unpack};
use crate::machine::{Command, Machine, MachineInput, Pool};
use crate::model::Report;
use crate::os;
use crate::protocol::link::Sender;

/// The agents of a job, as the head reaches them: those that it starts, or those that join it.
pub trait AgentSet {
    /// The next thing that the machine should know. Nothing is lost if the future is dropped.
    async fn next_input(&mut self) -> MachineInput;

    /// Carries out a command. After [`Command::End`], no agent is left.
    async fn execute(&mut self, command: Command, pool: &Pool) -> Result<(), Error>;

    /// The connection to each agent that has one.
    fn links(&self) -> Vec<Sender>;
}

/// Runs a job to its end.
pub async fn run(machine: &mut Machine, agents: &mut impl AgentSet, inbox: &mut Inbox) -> Report {
    inbox.restart_clock();
    machine.set_wall_clock(os::wall_clock_ms());
    let mut callers = StatusCallers::default();
    loop {
        while let Some(command) = machine.next_command() {
            tracing::trace!(kind = command.kind(), "command");
            let report = match &command {
                Command::End(report) => Some(Report::clone(report)),
                _ => None,
            };
            if let Err(error) = agents.execute(command, machine.pool()).await {
                machine.handle(inbox.now(), MachineInput::Fatal(error));
            }
            if let Some(report) = report {
                return report;
            }
        }
        callers.answer(machine.take_status());
        let input = match inbox.next(machine.deadline(), agents.next_input()).await {
            Wakeup::Request(ControlRequest::Suspend) => {
                signals::suspend(agents.links()).await;
                continue;
            }
            Wakeup::Request(ControlRequest::Input(input)) | Wakeup::Other(input) => input,
            Wakeup::Request(ControlRequest::Status(caller)) => callers.add(caller),
            Wakeup::Deadline => MachineInput::Tick,
        };
        machine.set_wall_clock(os::wall_clock_ms());
        if let Some(stall) = inbox.take_stall() {
            machine.handle(inbox.now(), MachineInput::Stalled(stall));
        }
        tracing::trace!(kind = input.kind(), "input");
        machine.handle(inbox.now(), input);
    }
}
