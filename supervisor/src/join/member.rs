//! The loop of one instance of a joined job. It feeds the [`MemberMachine`], and carries out its
//! commands.

use std::pin::Pin;
use std::sync::Arc;

use launch_runner_core::Error;

use super::coordinator::OwnHead;
use super::handshake::Connection;
use super::search::Found;
use crate::head::{
    AgentSet, ControlRequest, Inbox, JobConfig, LaunchedAgents, StatusCallers, Wakeup, signals,
};
use crate::machine::{Command, MachineInput, MemberCommand, MemberInput, MemberMachine, Purpose};
use crate::model::Report;
use crate::os::{self, OrLog};

pub type Searching = Pin<Box<dyn Future<Output = Result<Found, Error>> + Send>>;

/// How far this instance is in reaching the head.
enum Uplink {
    None,
    Searching(Searching),
    Connected(Connection),
}

struct Member<F> {
    find_head: F,
    machine: MemberMachine,
    agent: LaunchedAgents,
    uplink: Uplink,
    own_head: Option<OwnHead>,
}

pub async fn run(
    config: Arc<JobConfig>,
    agent: LaunchedAgents,
    inbox: &mut Inbox,
    find_head: impl FnMut(Purpose) -> Searching,
) -> Report {
    let planner = Arc::clone(&config.planner);
    let machine =
        MemberMachine::new(config.rules(), planner, config.pool(), config.settings.under_scheduler);
    let mut member = Member { find_head, machine, agent, uplink: Uplink::None, own_head: None };
    inbox.restart_clock();
    let mut callers = StatusCallers::default();
    loop {
        while let Some(command) = member.machine.next_command() {
            match member.execute(command).await {
                Ok(Some(report)) => return report,
                Ok(None) => {}
                Err(error) => member
                    .machine
                    .handle(inbox.now(), MemberInput::Local(MachineInput::Fatal(error))),
            }
        }
        callers.answer(member.machine.take_status());
        let input = match inbox.next(member.machine.deadline(), member.next_input()).await {
            Wakeup::Request(ControlRequest::Suspend) => {
                member.suspend().await;
                continue;
            }
            Wakeup::Request(ControlRequest::Input(input)) => MemberInput::Local(input),
            Wakeup::Request(ControlRequest::Status(caller)) => match &member.own_head {
                Some(head) => {
                    head.control.request(ControlRequest::Status(caller));
                    continue;
                }
                None => MemberInput::Local(callers.add(caller)),
            },
            Wakeup::Other(input) => input,
            Wakeup::Deadline => MemberInput::Local(MachineInput::Tick),
        };
        member.machine.set_wall_clock(os::wall_clock_ms());
        if let Some(stall) = inbox.take_stall() {
            member.machine.handle(inbox.now(), MemberInput::Local(MachineInput::Stalled(stall)));
        }
        member.machine.handle(inbox.now(), input);
    }
}

impl<F: FnMut(Purpose) -> Searching> Member<F> {
    /// Nothing is lost if the future is dropped.
    async fn next_input(&mut self) -> MemberInput {
        tokio::select! {
            biased;
            input = self.uplink.next_input(&mut self.own_head) => input,
            input = self.agent.next_input() => MemberInput::Local(input),
        }
    }

    /// Gives the report once this instance has ended.
    async fn execute(&mut self, command: MemberCommand) -> Result<Option<Report>, Error> {
        match command {
            MemberCommand::Local(Command::End(report)) => {
                self.agent.execute(Command::End(report.clone()), self.machine.pool()).await?;
                if let Some(head) = &mut self.own_head {
                    head.control.finish(report.exit_code);
                    head.task.join_next().await;
                }
                return Ok(Some(*report));
            }
            MemberCommand::Local(command) => {
                self.agent.execute(command, self.machine.pool()).await?
            }
            MemberCommand::FindHead(purpose) => {
                self.uplink = Uplink::Searching((self.find_head)(purpose));
            }
            MemberCommand::ToHead(message) => {
                if let Uplink::Connected(connection) = &self.uplink {
                    connection.sender.send(&message);
                }
            }
            MemberCommand::ToOwnHead(input) => {
                if let Some(head) = &self.own_head {
                    head.control.send(input);
                }
            }
            MemberCommand::DisconnectHead => self.uplink = Uplink::None,
        }
        Ok(None)
    }

    /// Ctrl-Z in the head's own instance suspends the whole job, and in another only its own ranks.
    async fn suspend(&mut self) {
        match &self.own_head {
            Some(head) => {
                // The head stops this process before its order could be passed on.
                signals::suspend_ranks(&self.agent.links()).await;
                head.control.request(ControlRequest::Suspend);
            }
            None => signals::suspend(self.agent.links()).await,
        }
    }
}

impl Uplink {
    async fn next_input(&mut self, own_head: &mut Option<OwnHead>) -> MemberInput {
        match self {
            Self::None => std::future::pending().await,
            Self::Searching(search) => match search.await {
                Ok(Found { connection, own_head: found }) => {
                    let own_address = connection.own_address;
                    *self = Self::Connected(connection);
                    *own_head = found;
                    MemberInput::HeadFound { own_address, is_own: own_head.is_some() }
                }
                Err(error) => {
                    *self = Self::None;
                    MemberInput::HeadNotFound(error)
                }
            },
            Self::Connected(connection) => {
                let message = connection.receiver.receive().await.or_log("read from the head");
                message.map_or(MemberInput::HeadDisconnected, MemberInput::FromHead)
            }
        }
    }
}
