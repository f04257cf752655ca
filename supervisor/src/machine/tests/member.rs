//! The machine of one instance of a joined job.

use std::sync::Arc;

use launch_runner_core::roster::{Member, Roster};
use launch_runner_core::{Error, Remark};
use proptest::prelude::*;

use super::simulation::{SECOND, TwoRanks, rules};
use crate::machine::{
    Command, MachineInput, MemberCommand, MemberInput, MemberMachine, Pool, Supply, Time,
};
use crate::model::{AgentId, Outcome, Report, Signal};
use crate::protocol::{
    AgentSettings, FromAgent, LeaseTerms, PreparedContext, RosterSummary, SignalSender, StopReason,
    StopResult, SyncPart, ToAgent,
};

const AGENT: AgentId = AgentId(0);

/// A member whose agent answers at once.
struct Instance {
    machine: MemberMachine,
    now: Time,
    has_agent: bool,
    has_processes: bool,
    to_agent: Vec<ToAgent>,
    report: Option<Report>,
}

impl Instance {
    fn new() -> Self {
        let mut pool = Pool::default();
        pool.add(Some("localhost".into()), 1);
        let rules = rules(Supply::Joining, 2, 2, 0);
        let machine = MemberMachine::new(rules, Arc::new(TwoRanks), pool, false);
        let mut this = Self {
            machine,
            now: Time::ZERO,
            has_agent: true,
            has_processes: false,
            to_agent: Vec::new(),
            report: None,
        };
        let hello = MachineInput::Connected {
            agent: AGENT,
            hostname: "n1".into(),
            clock_ahead_ms: 0,
            identity: Default::default(),
        };
        this.input(MemberInput::Local(hello));
        this
    }

    fn running() -> Self {
        let mut this = Self::new();
        for input in [ready(), head_found(false), start()] {
            this.input(input);
        }
        assert!(this.has_processes);
        this
    }

    fn input(&mut self, input: MemberInput) {
        if matches!(input, MemberInput::Local(MachineInput::Disconnected { .. })) {
            self.has_agent = false;
            self.has_processes = false;
        }
        self.machine.handle(self.now, input);
        let mut answers = Vec::new();
        while let Some(command) = self.machine.next_command() {
            match command {
                MemberCommand::Local(Command::Start { .. }) => {
                    assert!(!self.has_processes, "two attempts overlap");
                    self.has_processes = self.has_agent;
                }
                MemberCommand::Local(Command::Send(_, message)) => {
                    if matches!(message, ToAgent::Stop { stage: 0, .. }) {
                        answers
                            .push(FromAgent::Stopped { stage: 0, result: StopResult::default() });
                    }
                    self.to_agent.push(message);
                }
                MemberCommand::Local(Command::End(report)) => {
                    assert!(!self.has_processes, "it ended before its processes had");
                    self.report = Some(*report);
                }
                _ => {}
            }
        }
        for answer in answers {
            self.has_processes &= !matches!(answer, FromAgent::Stopped { .. });
            self.input(from_agent(answer));
        }
    }

    fn pass(&mut self, seconds: u32) {
        let until = self.now + seconds * SECOND;
        while self.report.is_none() && self.now < until {
            assert!(self.machine.deadline() > self.now, "the machine would spin");
            self.now = self.machine.deadline().min(until);
            self.input(from_agent(FromAgent::Heartbeat(self.now)));
        }
    }
}

fn from_agent(message: FromAgent) -> MemberInput {
    MemberInput::Local(MachineInput::Message(AGENT, message))
}

fn ready() -> MemberInput {
    from_agent(FromAgent::Ready { facts: Box::default(), prepared: PreparedContext::default() })
}

fn head_found(is_own: bool) -> MemberInput {
    MemberInput::HeadFound { own_address: [10, 0, 0, 2].into(), is_own }
}

fn welcome(is_strict: bool) -> MemberInput {
    let lease = LeaseTerms::new(6 * SECOND, None, is_strict);
    MemberInput::FromHead(ToAgent::Welcome(Box::new(AgentSettings { lease, ..Default::default() })))
}

fn start() -> MemberInput {
    let mut member = Member::default();
    member.slots = 2;
    let mut roster = Roster::default();
    roster.members = vec![member; 2];
    let summary = RosterSummary::of(&roster, |_| "", false)(1);
    MemberInput::FromHead(ToAgent::StartMember { summary: Box::new(summary), mark: 0 })
}

fn any_input(choice: u8) -> MemberInput {
    let error = Error::cluster("no");
    let local = MemberInput::Local;
    match choice {
        0 => MemberInput::HeadNotFound(error),
        1 => MemberInput::HeadDisconnected,
        2 => MemberInput::FromHead(ToAgent::Report(Box::new(Report::from_error("a", error)))),
        3 => MemberInput::FromHead(ToAgent::Exit),
        4 => local(MachineInput::Disconnected { agent: AGENT, error }),
        5 => local(MachineInput::Fatal(error)),
        6 => from_agent(FromAgent::Error(error)),
        7 => local(MachineInput::Signal(Signal::Interrupt, SignalSender::User)),
        8 => local(MachineInput::Finish(3)),
        9 => local(MachineInput::OutputClosed),
        10 => local(MachineInput::GetStacks),
        11 => local(MachineInput::Output(AGENT)),
        12 => local(MachineInput::LauncherOutput {
            host: None,
            line: "a".into(),
            remark: Remark::Other,
        }),
        13..=16 => MemberInput::FromHead(ToAgent::Stop { stage: 0, reason: StopReason::Failure }),
        17..=20 => MemberInput::FromHead(ToAgent::Renewed(SECOND)),
        21 => welcome(true),
        22 => from_agent(FromAgent::Leaving("killed".into())),
        23..=28 => ready(),
        29..=36 => head_found(false),
        _ => start(),
    }
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn a_member_whose_head_is_silent_always_ends_after_its_processes(
        steps in prop::collection::vec((0..44u8, 0..3u32), 0..40),
    ) {
        let mut it = Instance::new();
        for (choice, seconds) in steps {
            it.input(any_input(choice));
            it.pass(seconds);
        }
        // The search for the head has a time limit of its own.
        it.input(MemberInput::HeadNotFound(Error::cluster("too late")));
        it.pass(100);
        it.input(MemberInput::HeadNotFound(Error::cluster("too late")));
        prop_assert!(it.report.is_some(), "it did not end");
    }
}

#[test]
fn a_silent_head_is_lost_unless_it_has_suspended_the_job() {
    let mut it = Instance::running();
    it.input(MemberInput::FromHead(ToAgent::Suspend(true)));
    it.pass(100);
    assert!(it.has_processes);
    it.input(MemberInput::FromHead(ToAgent::Suspend(false)));
    it.pass(9);
    assert_eq!(it.report.unwrap().attempts[0].outcome, Outcome::HostLost);
}

#[test]
fn a_member_renews_no_strict_lease_itself() {
    for is_strict in [true, false] {
        let mut it = Instance::running();
        it.input(welcome(is_strict));
        it.input(from_agent(FromAgent::Heartbeat(SECOND)));
        assert_eq!(it.to_agent.contains(&ToAgent::Renewed(SECOND)), !is_strict);
    }
}

#[test]
fn no_command_or_file_from_the_head_reaches_the_agent() {
    let mut it = Instance::running();
    it.to_agent.clear();
    for message in [
        ToAgent::Start(Box::default()),
        ToAgent::Prepare(Box::default()),
        ToAgent::Sync(SyncPart::Begin("a".into())),
        ToAgent::Stdin(b"a".into()),
        ToAgent::Kill,
    ] {
        it.input(MemberInput::FromHead(message));
    }
    assert_eq!(it.to_agent, [ToAgent::Kill]);
}
