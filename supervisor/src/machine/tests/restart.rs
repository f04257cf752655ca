//! Restarts that the user asks for, and who is recorded as having stopped an attempt.

use super::simulation::{SECOND, Simulation, rules};
use crate::machine::{MachineInput, Rules, Supply};
use crate::model::{Outcome, Reason, Report, Signal};
use crate::protocol::{FromAgent, SignalSender};

fn reasons(it: &Simulation) -> Vec<Option<Reason>> {
    it.ended.iter().flatten().map(|attempt| attempt.reason).collect()
}

#[test]
fn it_needs_no_restart_and_no_time_and_keeps_the_hosts() {
    for supply in [Supply::ByHost, Supply::Together, Supply::Mpi, Supply::Joining] {
        let no_restart_on = vec![143];
        let rules = Rules { restart_backoff: 60 * SECOND, no_restart_on, ..rules(supply, 2, 2, 0) };
        let mut it = Simulation::running(rules, 3);
        for _ in 0..3 {
            it.input(MachineInput::Restart);
            it.input(MachineInput::Restart);
            it.deliver_all();
        }
        assert_eq!(it.attempts, vec![[0, 1]; 4], "{supply:?}");
        it.succeed();
        assert_eq!(it.outcomes()[2..], [(Outcome::Cancelled, 143), (Outcome::Succeeded, 0)]);
        assert_eq!(reasons(&it)[2..], [Some(Reason::Restart), None]);
    }
}

#[test]
fn it_leaves_the_restarts_for_failures_and_ends_their_backoff() {
    let rules = Rules { restart_backoff: 60 * SECOND, ..rules(Supply::Joining, 2, 2, 2) };
    let mut it = Simulation::running(rules, 2);
    it.send(1, FromAgent::Restart);
    for _ in 0..2 {
        it.deliver_all();
        it.exit(0, 7, "");
    }
    it.deliver_all();
    assert_eq!(it.attempts.len(), 3);
    it.input(MachineInput::Restart);
    it.deliver_all();
    assert_eq!(it.attempts.len(), 4);
}

#[test]
fn it_hides_no_failure_that_came_first() {
    for last_words in ["", "Connection reset by peer"] {
        let mut it = Simulation::running(rules(Supply::ByHost, 2, 2, 0), 2);
        it.exit(1, 7, last_words);
        it.deliver(1);
        it.input(MachineInput::Restart);
        assert_eq!(it.outcomes(), [(Outcome::Failed, 7)]);
    }
}

#[test]
fn without_a_strict_lease_a_spare_starts_only_once_the_lost_host_has_confirmed() {
    for (restarts, confirms, goes_on) in [(0, false, false), (0, true, true), (1, false, true)] {
        let mut it = Simulation::running(rules(Supply::ByHost, 2, 2, restarts), 3);
        it.down.insert(1);
        it.input(MachineInput::Restart);
        if confirms {
            it.kill_worker(1)
        } else {
            it.disconnect(1)
        }
        it.pass(40 * SECOND);
        assert_eq!(it.attempts.len() == 2, goes_on);
        if !goes_on {
            assert_eq!(
                it.error().message,
                "cannot restart: the old ranks may still be running on n1"
            );
            assert_eq!(it.ended.unwrap()[0].unconfirmed, ["n1"]);
        }
    }
}

#[test]
fn a_stop_during_a_restart_ends_the_job_and_adds_no_attempt() {
    let senders = [
        (SignalSender::Stop, Reason::Stop),
        (SignalSender::User, Reason::Signal),
        (SignalSender::Unknown, Reason::Signal),
        (SignalSender::Scheduler, Reason::Scheduler),
    ];
    for (sender, reason) in senders {
        for is_restarting in [false, true] {
            let mut it = Simulation::running(rules(Supply::ByHost, 2, 2, 0), 2);
            if is_restarting {
                it.input(MachineInput::Restart);
            }
            it.input(MachineInput::Signal(Signal::Terminate, sender));
            it.input(MachineInput::Restart);
            it.outcomes();
            assert_eq!(it.attempts.len(), 1);
            assert_eq!(reasons(&it), [Some(reason)]);
        }
    }
}

#[test]
fn a_stop_between_attempts_is_not_told_as_an_attempt() {
    let rules = Rules { restart_backoff: 60 * SECOND, ..rules(Supply::ByHost, 2, 2, 2) };
    let mut it = Simulation::running(rules, 2);
    for _ in 0..2 {
        it.exit(0, 7, "");
        it.deliver_all();
    }
    it.input(MachineInput::Signal(Signal::Terminate, SignalSender::Stop));
    let report = Report::new("", it.ended.unwrap());
    assert_eq!(report.exit_code, 143);
    insta::assert_snapshot!(report, @r"
    stopped by launch stop
    attempt 0: rank 0 on n0 exited with code 7
    attempt 1: rank 0 on n0 exited with code 7
    ");
}
