//! When the next attempt may start after a host was lost, and what the user is told meanwhile.

use super::simulation::{SECOND, Simulation, rules};
use crate::machine::{MachineInput, Rules, Supply};
use crate::model::{AgentId, Outcome};
use crate::protocol::{FromAgent, LeaseTerms, ToAgent};

/// A job with a spare, and the default time-out and grace period.
fn with_defaults(supply: Supply) -> Simulation {
    let lease = LeaseTerms::new(60 * SECOND, None, true);
    Simulation::running(Rules { lease, grace: 30 * SECOND, ..rules(supply, 2, 2, 1) }, 3)
}

/// Lets time pass until the second attempt starts, and gives the whole seconds that it took.
fn seconds_to_restart(it: &mut Simulation) -> u64 {
    let began = it.now;
    it.deliver_all();
    while it.attempts.len() < 2 {
        assert!(it.ended.is_none());
        it.pass(SECOND / 10);
    }
    (it.now - began).as_secs()
}

/// Whether the head has asked an agent to clear what the agent with this mark left.
fn has_asked_to_clear(it: &Simulation, mark: u64) -> bool {
    it.sent
        .iter()
        .any(|sent| matches!(sent, ToAgent::Clear { agents, .. } if agents[0].mark == mark))
}

#[test]
fn a_spare_runs_within_5_s_of_the_time_out_and_not_before_the_lease_is_over() {
    for supply in [Supply::ByHost, Supply::Together, Supply::Mpi, Supply::Joining] {
        let mut it = with_defaults(supply);
        it.down.insert(1);
        it.silent.extend(it.machine.pool().hosts()[1].agents.iter().map(|agent| agent.0));
        assert_eq!(seconds_to_restart(&mut it), 63, "{supply:?}");
        assert_eq!(it.attempts[1], [0, 2]);
    }
}

#[test]
fn a_closed_connection_proves_nothing() {
    let mut it = with_defaults(Supply::ByHost);
    it.down.insert(1);
    it.disconnect(1);
    assert_eq!(seconds_to_restart(&mut it), 63);
    assert!(it.said().contains(&"waiting up to 1m 2s to be sure that no rank is left on n1"));
    it.succeed();
    it.outcomes();
    assert_eq!(it.ended.unwrap()[0].unconfirmed, ["n1"]);
}

#[test]
fn a_guardians_word_ends_the_wait_whether_it_comes_before_or_after_the_loss() {
    for is_first in [true, false] {
        let mut it = with_defaults(Supply::ByHost);
        it.down.insert(1);
        if is_first {
            it.input(MachineInput::ProcessesEnded(it.marks[&1]));
            it.disconnect(1);
        } else {
            it.kill_worker(1);
        }
        assert_eq!(seconds_to_restart(&mut it), 0);
    }
}

#[test]
fn a_new_agent_clears_the_host_although_a_spare_is_ready() {
    for supply in [Supply::ByHost, Supply::Together] {
        let mut it = with_defaults(supply);
        let old = it.marks[&1];
        it.disconnect(1);
        assert_eq!(seconds_to_restart(&mut it), 0);
        assert!(has_asked_to_clear(&it, old));
    }
}

#[test]
fn an_mpi_job_clears_a_host_before_it_does_without_it() {
    let mut it = Simulation::running(rules(Supply::Mpi, 1, 2, 0), 2);
    let mut old = 0;
    for _ in 0..3 {
        old = it.marks[&2];
        it.disconnect(2);
        it.pass(30 * SECOND);
    }
    assert!(has_asked_to_clear(&it, old));
    assert_eq!(it.launches.last().unwrap().1, [0]);
    assert_eq!(it.attempts[2..], [vec![0, 1], vec![0]]);
}

#[test]
fn an_mpi_job_clears_a_host_that_was_at_fault_twice_before_a_spare_replaces_it() {
    let mut it = Simulation::running(rules(Supply::Mpi, 2, 2, 5), 3);
    it.exit(2, 7, "");
    it.pass(30 * SECOND);
    let old = it.marks[&2];
    it.exit(2, 7, "");
    it.deliver(2);
    it.disconnect(2);
    it.pass(30 * SECOND);
    assert!(has_asked_to_clear(&it, old));
    assert_eq!(it.attempts, [[0, 1], [0, 1], [0, 2]]);
}

#[test]
fn an_agent_that_has_not_stopped_ends_the_job_only_if_it_still_answers() {
    for dies in [true, false] {
        let mut it = with_defaults(Supply::ByHost);
        it.exit(0, 1, "");
        while it.not_told_to_stop.contains(&1) {
            assert!(it.deliver(0) || it.deliver(1));
        }
        // This drops its answer to the request to stop.
        it.outboxes[1].clear();
        it.pass(80 * SECOND);
        if dies {
            it.down.insert(1);
            it.silent.insert(1);
            assert_eq!(seconds_to_restart(&mut it), 63);
        } else {
            assert_eq!(it.outcomes(), [(Outcome::Failed, 1)]);
            assert_eq!(it.ended.unwrap()[0].survivors, ["the agent on n1"]);
        }
    }
}

#[test]
fn a_process_that_clearing_cannot_kill_ends_the_job() {
    let mut it = with_defaults(Supply::Joining);
    let marks = vec![it.marks[&1]];
    it.send(1, FromAgent::AgentLost("killed".into()));
    it.send(1, FromAgent::Cleared { marks, survivors: vec!["process 7 (a)".into()] });
    assert_eq!(it.outcomes(), [(Outcome::HostLost, 125)]);
    assert_eq!(it.ended.unwrap()[0].survivors, ["process 7 (a) on n1"]);
}

#[test]
fn a_quiet_host_is_reported_within_10_s_and_again_when_it_is_back() {
    let mut it = with_defaults(Supply::ByHost);
    it.silent.extend([0, 1]);
    it.pass(8 * SECOND);
    assert_eq!(it.said(), ["no answer from n[0-1] for 6s; giving up after 1m"]);
    it.pass(50 * SECOND);
    it.silent.clear();
    it.pass(3 * SECOND);
    assert_eq!(it.said()[1..], ["n[0-1] are answering again"]);
    assert_eq!(it.attempts.len(), 1);
}

#[test]
fn an_agent_that_was_given_up_gets_no_new_lease() {
    let mut it = with_defaults(Supply::ByHost);
    it.down.insert(1);
    it.disconnect(1);
    it.machine.handle(it.now, MachineInput::Message(AgentId(1), FromAgent::Heartbeat(it.now)));
    assert_eq!(it.machine.next_command(), None);
}
