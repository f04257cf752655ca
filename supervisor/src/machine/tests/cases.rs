//! Restarts, spares and blame.

use std::collections::VecDeque;
use std::time::Duration;

use super::simulation::{SECOND, Simulation, rules, unreachable};
use crate::machine::{MachineInput, Rules, Supply};
use crate::model::{Event, Outcome, ProcessName};
use crate::protocol::{FromAgent, Inspection};

#[test]
fn a_host_that_keeps_failing_is_replaced_by_a_spare() {
    let mut it = Simulation::running(rules(Supply::ByHost, 2, 2, 5), 3);
    for _ in 0..2 {
        it.exit(1, 7, "");
        it.pass(SECOND);
    }
    assert_eq!(it.attempts, [[0, 1], [0, 1], [0, 2]]);
}

#[test]
fn an_elastic_job_shrinks_and_grows_without_spending_restarts() {
    let mut it = Simulation::running(rules(Supply::ByHost, 2, 3, 0), 3);
    it.down.insert(1);
    it.kill_worker(1);
    it.pass(5 * SECOND);
    it.down.clear();
    it.pass(30 * SECOND);
    assert_eq!(it.attempts, [vec![0, 1, 2], vec![0, 2], vec![0, 1, 2]]);
}

#[test]
fn the_start_is_published_although_a_rank_fails_before_the_last_host_has_reported() {
    let mut it = Simulation::new(rules(Supply::ByHost, 2, 2, 0), 2);
    while it.attempts.is_empty() {
        assert!(it.deliver(0) || it.deliver(1));
    }
    it.exit(0, 7, "");
    while it.deliver(0) {}
    assert_eq!(it.outcomes(), [(Outcome::Failed, 7)]);
    assert!(it.events.iter().any(|event| matches!(event, Event::Started { ranks: 4, .. })));
}

#[test]
fn a_lost_host_is_blamed_and_not_the_ranks_that_miss_it() {
    let mut it = Simulation::running(rules(Supply::Together, 2, 2, 0), 2);
    it.silent.insert(1);
    it.exit(0, 1, "Connection reset by peer");
    assert_eq!(it.outcomes(), [(Outcome::HostLost, 125)]);
}

#[test]
fn an_aborting_rank_is_blamed_and_not_the_agents_that_its_launcher_ended() {
    let mut it = Simulation::running(rules(Supply::Mpi, 2, 2, 0), 2);
    it.send(0, FromAgent::Leaving("the agent was killed".into()));
    it.deliver_all();
    it.exit(3, 7, "");
    assert_eq!(it.outcomes(), [(Outcome::Failed, 7)]);
}

#[test]
fn a_hang_restarts_and_then_ends_the_job() {
    let rules = Rules { hang_timeout: Some(6 * SECOND), ..rules(Supply::ByHost, 1, 1, 1) };
    assert_eq!(Simulation::running(rules, 1).outcomes(), [(Outcome::Hung, 124); 2]);
}

#[test]
fn a_launcher_that_fails_on_one_host_runs_again_with_a_spare() {
    let mut it = Simulation::new(rules(Supply::Mpi, 2, 2, 0), 3);
    it.launcher_prints(None, unreachable(Some("n1")));
    it.launcher_exits(false);
    it.pass(5 * SECOND);
    assert_eq!(it.attempts, [[0, 2]]);
}

/// Host 1 has been at fault twice, and the spare, host 2, has sent nothing yet.
fn twice_at_fault_with_a_slow_spare() -> (Simulation, VecDeque<MachineInput>) {
    let mut it = Simulation::new(rules(Supply::ByHost, 2, 2, 5), 3);
    let check_in = std::mem::take(&mut it.outboxes[2]);
    it.pass(SECOND);
    for _ in 0..2 {
        it.exit(1, 7, "");
        it.pass(SECOND);
    }
    assert_eq!(it.attempts, [[0, 1], [0, 1]]);
    (it, check_in)
}

#[test]
fn a_spare_that_is_still_starting_is_waited_for() {
    let (mut it, check_in) = twice_at_fault_with_a_slow_spare();
    it.outboxes[2] = check_in;
    it.pass(SECOND);
    assert_eq!(it.attempts[2..], [[0, 2]]);
}

#[test]
fn a_spare_that_never_comes_is_waited_for_once() {
    let (mut it, _) = twice_at_fault_with_a_slow_spare();
    it.pass(60 * SECOND);
    it.exit(1, 7, "");
    it.pass(SECOND);
    assert_eq!(it.attempts[2..], [[0, 1], [0, 1]]);
}

#[test]
fn a_slow_stop_after_a_failure_is_explained() {
    let mut it =
        Simulation::running(Rules { grace: 30 * SECOND, ..rules(Supply::ByHost, 2, 2, 0) }, 2);
    let notices = |it: &Simulation| -> Vec<_> {
        it.events.iter().filter(|event| matches!(event, Event::Notice(_))).cloned().collect()
    };
    it.silent.insert(1);
    it.exit(0, 7, "");
    it.pass(2 * SECOND);
    assert_eq!(notices(&it), []);
    it.pass(2 * SECOND);
    let text = "stopping after a failure: the ranks on n1 have 30s to exit";
    assert_eq!(notices(&it), [Event::Notice(text.into())]);
}

#[test]
fn a_host_that_answers_but_is_never_ready_is_not_called_unreachable() {
    let mut it = Simulation::new(rules(Supply::ByHost, 2, 2, 0), 2);
    it.outboxes[1].pop_back();
    it.pass(61 * SECOND);
    assert_eq!(it.error().message, "n1 did not get ready within 1m");
}

#[test]
fn lost_hosts_that_are_being_tried_again_are_not_waited_for_as_spares() {
    let mut it = Simulation::new(rules(Supply::ByHost, 1, 3, 5), 4);
    it.silent.extend([2, 3]);
    it.pass(70 * SECOND);
    for _ in 0..2 {
        it.exit(1, 7, "");
        it.pass(SECOND);
    }
    assert_eq!(it.attempts, [[0, 1]; 3]);
}

#[test]
fn an_instance_of_another_job_is_rejected_and_changes_nothing() {
    let mut it = Simulation::new(rules(Supply::Joining, 2, 2, 0), 1);
    let mut stranger = it.join_request();
    stranger.job_name = "another".into();
    it.input(MachineInput::JoinRequest(stranger));
    let mut of_earlier_job = it.join_request();
    of_earlier_job.job_id = Some("0000000b".into());
    it.input(MachineInput::JoinRequest(of_earlier_job));
    it.input(MachineInput::JoinRequest(it.join_request()));
    it.pass(SECOND);
    assert_eq!(it.rejections.len(), 2);
    assert_eq!(it.attempts, [[0, 1]]);
}

/// A watched job on two of three hosts, in which the rank on the second is stopped.
fn with_a_stopped_rank(hang_timeout: Option<Duration>) -> Simulation {
    let rules = Rules { hang_timeout, is_watched: true, ..rules(Supply::ByHost, 2, 2, 2) };
    let mut it = Simulation::running(rules, 3);
    let process = ProcessName { rank: Some(2), ..ProcessName::default() };
    let stack = Some(String::new());
    it.inspections.insert(1, Inspection { process, stack, is_stopped: true, ..Default::default() });
    it
}

#[test]
fn the_host_of_a_rank_that_keeps_hanging_is_replaced_by_a_spare() {
    let mut it = with_a_stopped_rank(Some(10 * SECOND));
    assert_eq!(it.outcomes(), [(Outcome::Hung, 124); 3]);
    assert_eq!(it.attempts, [[0, 1], [0, 1], [0, 2]]);
    let first = it.ended.unwrap().remove(0);
    insta::assert_snapshot!(first.headline(),
        @"no rank has written for 10s: rank 2 on n1 is stopped by a signal or a debugger");
}

#[test]
fn a_verdict_comes_within_5_seconds_though_a_host_does_not_answer() {
    let mut it = with_a_stopped_rank(None);
    it.silent.insert(0);
    it.input(MachineInput::GetStacks);
    it.pass(5 * SECOND);
    let [.., Event::Verdict(verdict), Event::Stacks(_)] = &it.events[..] else {
        panic!("{:?}", it.events)
    };
    assert!(verdict.starts_with("rank 2 on n1 is stopped"));
}

#[test]
fn a_rank_that_is_slow_to_exit_0_is_waited_for_and_that_is_no_hang() {
    let (hang_timeout, grace) = (Some(2 * SECOND), 30 * SECOND);
    let mut it =
        Simulation::running(Rules { hang_timeout, grace, ..rules(Supply::ByHost, 2, 2, 0) }, 2);
    it.exit(0, 1, "[gloo] Connection closed by peer");
    it.pass(8 * SECOND);
    it.exit(1, 0, "");
    it.pass(SECOND);
    let attempt = it.ended.unwrap().remove(0);
    assert_eq!((attempt.outcome, attempt.exit_code), (Outcome::Failed, 1));
    assert_eq!((attempt.culprit.unwrap().rank, attempt.followers), (Some(1), vec![0]));
}
