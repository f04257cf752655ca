//! A running head in a scheduler's allocation.

use launch_runner_core::submit::{Cause, JobPhase, JobState};

use super::handover::{handover, state};
use super::simulation::{SECOND, Simulation, rules, unreachable};
use crate::machine::{Handover, MachineInput, Rules, SchedulerCommand, Supply};
use crate::model::{AgentId, Attempt, Exit, Outcome, Reason, Signal};
use crate::protocol::{FromAgent, ProcessExit, SignalSender, ToAgent};

const USR1: ToAgent = ToAgent::Signal(Signal::User1);

pub fn any_state(choice: usize) -> Option<JobState> {
    let phase = [JobPhase::Running, JobPhase::Running, JobPhase::Ending][choice % 3];
    let cause = [None, None, Some(Cause::Preempted), Some(Cause::TimeLimit)][choice % 4];
    let mut state = state(phase, cause, u32::from(choice == 30));
    state.seconds_left = Some(if choice == 1 { u64::MAX } else { choice as u64 });
    (choice != 0).then_some(state)
}

/// A job on two of `hosts` that is warned 100 s before its limit.
fn start(handover: Handover, signal: Signal, hosts: usize) -> Simulation {
    let rules = Rules {
        launcher_is_scheduler: true,
        leave_kill_to_scheduler: true,
        ..rules(Supply::Together, 2, 2, 1)
    };
    let warning = Some((signal, 100 * SECOND));
    let mut it = Simulation::with(rules, hosts, |it| it.in_allocation(handover, warning, None));
    it.deliver_all();
    it
}

fn has_left(it: &mut Simulation, seconds: u64, cause: Option<Cause>) {
    let mut state = state(JobPhase::Running, cause, 0);
    state.seconds_left = Some(seconds);
    it.input(MachineInput::Scheduler(Some(state)));
}

fn warned(signal: Signal) -> Simulation {
    let mut it = start(handover(1), signal, 2);
    has_left(&mut it, 110, None);
    it.pass(9 * SECOND);
    assert!(!stored(&it).current.is_warned);
    it.now += SECOND;
    it.input(MachineInput::Tick);
    it
}

fn stored(it: &Simulation) -> Handover {
    let stored = |command: &SchedulerCommand| match command {
        SchedulerCommand::Store(handover) => Some(Handover::clone(handover)),
        _ => None,
    };
    it.to_scheduler.iter().rev().find_map(stored).unwrap()
}

fn count(it: &Simulation, command: &SchedulerCommand) -> usize {
    it.to_scheduler.iter().filter(|it| *it == command).count()
}

fn exit(it: &mut Simulation, rank: u32, code: u8) {
    let exit = ProcessExit {
        exit: Exit { rank: Some(rank), code, ..Exit::default() },
        is_failure: code != 0,
        was_stopped: false,
        is_helper: false,
        traceback_age: None,
    };
    it.send(rank as usize / 2, FromAgent::Exited(Box::new(exit)));
    it.deliver_all();
}

fn signal(it: &mut Simulation) {
    let cancelled =
        FromAgent::Cancelled { signal: Signal::Terminate, sender: SignalSender::Scheduler };
    it.input(MachineInput::Message(AgentId(0), cancelled));
}

fn ends(it: &mut Simulation) -> Vec<(Outcome, Option<Reason>)> {
    it.pass(200 * SECOND);
    it.ended.iter().flatten().map(|attempt| (attempt.outcome, attempt.reason)).collect()
}

fn is_stopping(it: &Simulation) -> bool {
    it.sent.iter().any(|message| matches!(message, ToAgent::Stop { .. }))
}

#[test]
fn no_rank_is_stopped_while_another_saves_whatever_they_exit_with() {
    let mut it = warned(Signal::User1);
    assert!(it.sent.contains(&USR1));
    for (rank, code) in [(0, 0), (1, 138), (2, 1)] {
        exit(&mut it, rank, code);
    }
    it.input(MachineInput::Restart);
    it.pass(70 * SECOND);
    assert!(!is_stopping(&it));
    exit(&mut it, 3, 0);
    assert!(is_stopping(&it));
    assert_eq!(ends(&mut it), [(Outcome::Cancelled, Some(Reason::TimeLimit))]);
}

#[test]
fn ranks_that_go_on_are_killed_while_there_is_time_to_requeue() {
    let mut it = warned(Signal::User1);
    it.pass(74 * SECOND);
    assert!(!is_stopping(&it));
    it.pass(2 * SECOND);
    assert!(is_stopping(&it));
    assert!(it.sent.contains(&ToAgent::SetGrace(Some(SECOND * 25 / 2))));
}

#[test]
fn after_sigterm_the_grace_period_lasts_until_the_time_is_nearly_out() {
    let it = warned(Signal::Terminate);
    assert!(is_stopping(&it) && it.sent.contains(&ToAgent::SetGrace(None)));
}

#[test]
fn a_limit_that_is_raised_puts_the_warning_off_and_a_short_one_is_halved() {
    let mut it = start(handover(1), Signal::User1, 2);
    has_left(&mut it, 140, None);
    it.pass(26 * SECOND);
    assert_eq!(count(&it, &SchedulerCommand::Ask), 2);
    has_left(&mut it, 1000, None);
    it.pass(800 * SECOND);
    assert!(!it.sent.contains(&USR1));

    let mut it = start(handover(1), Signal::User1, 2);
    has_left(&mut it, 60, None);
    it.pass(29 * SECOND);
    assert!(!it.sent.contains(&USR1));
    it.pass(2 * SECOND);
    assert!(it.sent.contains(&USR1));
}

#[test]
fn an_allocation_that_the_scheduler_ends_is_requeued_at_once_unless_it_was_cancelled() {
    for (cause, requeues, requests) in
        [(Some(Cause::TimeLimit), 0, 1), (Some(Cause::Preempted), 1, 0), (None, 0, 0)]
    {
        let mut it = start(handover(1), Signal::User1, 2);
        has_left(&mut it, 1000, None);
        signal(&mut it);
        for _ in 0..2 {
            it.input(MachineInput::Scheduler(Some(state(JobPhase::Ending, cause, requeues))));
        }
        assert_eq!(count(&it, &SchedulerCommand::Requeue), requests, "{cause:?}");
    }
}

#[test]
fn scancel_in_the_grace_time_of_a_preemption_is_final() {
    for (seconds, requests) in [(10, 0), (59, 1)] {
        let mut it = start(handover(1), Signal::Terminate, 2);
        has_left(&mut it, 1000, None);
        signal(&mut it);
        has_left(&mut it, 60, Some(Cause::Preempted));
        it.outboxes.iter_mut().for_each(|outbox| outbox.clear());
        it.pass(seconds * SECOND);
        it.input(MachineInput::Scheduler(Some(state(JobPhase::Ending, Some(Cause::Preempted), 0))));
        assert_eq!(count(&it, &SchedulerCommand::Requeue), requests);
    }
}

#[test]
fn a_preemption_gives_the_checkpoint_signal_and_a_cancellation_does_not() {
    for cause in [Some(Cause::Preempted), None] {
        let mut it = start(handover(1), Signal::User1, 2);
        has_left(&mut it, 1000, None);
        signal(&mut it);
        assert!(!is_stopping(&it) && !it.sent.contains(&USR1));
        it.input(MachineInput::Scheduler(Some(state(JobPhase::Ending, cause, 0))));
        assert_eq!((it.sent.contains(&USR1), is_stopping(&it)), (cause.is_some(), cause.is_none()));
        it.pass(20 * SECOND);
        assert_eq!(is_stopping(&it), cause.is_none());
        assert_eq!(ends(&mut it), [(Outcome::Cancelled, Some(Reason::Scheduler))]);
    }
}

#[test]
fn a_scheduler_that_does_not_explain_its_signal_delays_the_stop_only_briefly() {
    let mut it = start(handover(1), Signal::User1, 2);
    signal(&mut it);
    it.pass(3 * SECOND);
    assert!(is_stopping(&it) && !it.sent.contains(&USR1));
}

#[test]
fn the_signals_of_many_agents_make_few_questions() {
    let mut it = start(handover(1), Signal::User1, 2);
    has_left(&mut it, 1000, None);
    for _ in 0..1000 {
        signal(&mut it);
    }
    assert_eq!(count(&it, &SchedulerCommand::Ask), 2);
}

#[test]
fn a_failed_node_ends_the_allocation_unless_a_spare_takes_its_place() {
    for (hosts, attempts) in [(2, 1), (3, 2)] {
        let mut it = start(handover(1), Signal::User1, hosts);
        it.launcher_prints(None, unreachable(Some("n1")));
        it.pass(30 * SECOND);
        assert_eq!((it.attempts.len(), it.ended.is_some()), (attempts, attempts == 1));
        assert_eq!(stored(&it).restarts as usize, attempts - 1);
    }
}

#[test]
fn the_numbers_and_the_restarts_of_earlier_allocations_count() {
    let earlier = vec![Attempt::default(); 3];
    let mut it = start(Handover { earlier, restarts: 1, ..handover(1) }, Signal::User1, 2);
    it.exit(0, 7, "");
    assert_eq!(it.outcomes(), [(Outcome::Failed, 7)]);
    assert_eq!(it.ended.unwrap()[0].number, 3);
}

#[test]
fn a_failed_node_is_not_waited_for_once_the_scheduler_has_ended_the_allocation() {
    let mut it = start(handover(1), Signal::User1, 2);
    has_left(&mut it, 1000, None);
    it.silent.insert(1);
    it.launcher_prints(None, unreachable(Some("n1")));
    signal(&mut it);
    it.pass(SECOND);
    assert!(it.ended.is_none());
    it.input(MachineInput::Scheduler(Some(state(JobPhase::Ending, None, 1))));
    it.pass(SECOND);
    assert!(it.ended.is_some());
}
