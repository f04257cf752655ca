//! Going on after losses, the restart policy, and who is named.

use std::time::Duration;

use launch_runner_core::Remark;

use super::simulation::{SECOND, Simulation, rules, unreachable};
use crate::machine::{MachineInput, Rules, Supply};
use crate::model::{Outcome, Report, Signal};
use crate::protocol::{FromAgent, SignalSender};

fn on_slurm(hosts: usize) -> Simulation {
    let rules = Rules { launcher_is_scheduler: true, ..rules(Supply::Together, 2, 2, 3) };
    Simulation::running(rules, hosts)
}

fn last_lost_hosts(mut it: Simulation) -> Vec<String> {
    it.pass(30 * SECOND);
    it.succeed();
    it.outcomes();
    it.ended.unwrap()[0].lost_hosts.clone()
}

#[test]
fn without_a_spare_a_host_is_waited_for_until_the_start_time_out() {
    for supply in [Supply::ByHost, Supply::Together, Supply::Mpi] {
        for (seconds, comes_back) in [(40, true), (100, false)] {
            let mut it = Simulation::running(rules(supply, 2, 2, 3), 2);
            it.down.insert(1);
            it.disconnect(it.machine.pool().hosts()[1].agents[0].0);
            it.pass(seconds * SECOND);
            it.down.clear();
            it.pass(20 * SECOND);
            assert_eq!(it.attempts.len() == 2, comes_back, "{supply:?}");
            if !comes_back {
                assert_eq!(
                    it.error().message.lines().next(),
                    Some("n1 did not come back within 1m")
                );
                assert_eq!(it.not_restarted.unwrap(), "too few hosts are left");
            }
        }
    }
}

#[test]
fn a_host_that_has_come_back_takes_the_place_of_one_whose_logins_hang() {
    let rules = Rules { start_timeout: 120 * SECOND, ..rules(Supply::Mpi, 2, 2, 3) };
    let mut it = Simulation::running(rules, 3);
    // The launcher fails many times, so that both of these hosts come to be in much doubt.
    it.down.extend([1, 2]);
    it.disconnect(2);
    for _ in 0..60 {
        it.pass(SECOND);
        it.launcher_exits(false);
    }
    it.down.remove(&1);
    it.pass(50 * SECOND);
    assert_eq!(it.attempts, [[0, 1], [0, 1]]);

    it.down = [1].into();
    it.disconnect(2);
    it.pass(60 * SECOND);
    assert_eq!(it.attempts[2..], [[0, 2]]);
}

#[test]
fn a_backend_that_dies_during_a_restart_is_run_again() {
    let mut it = on_slurm(3);
    it.silent.insert(1);
    it.pass(8 * SECOND + SECOND / 2);
    assert_eq!(it.attempts.len(), 1);
    it.launcher_prints(None, unreachable(None));
    it.launcher_exits(false);
    it.pass(10 * SECOND);
    assert_eq!(it.attempts, [[0, 1], [0, 2]]);
}

#[test]
fn a_node_that_ends_the_whole_step_is_named_and_no_other() {
    for (remark, lost) in [
        (unreachable(Some("n1")), vec!["n1"]),
        (Remark::NodeLost { number: 1 }, vec!["n1"]),
        (Remark::NodeLost { number: 2 }, vec!["n2"]),
        (unreachable(None), vec![]),
    ] {
        let mut it = on_slurm(3);
        it.launcher_prints(None, remark);
        it.launcher_prints(None, Remark::Cancelled);
        for agent in 0..3 {
            it.disconnect(agent);
        }
        it.launcher_exits(false);
        assert_eq!(last_lost_hosts(it), lost);
    }
}

#[test]
fn a_host_that_is_lost_again_and_again_is_left_out_for_an_hour() {
    let mut it = Simulation::running(rules(Supply::ByHost, 1, 2, 0), 2);
    let on_both = |it: &Simulation| it.attempts.iter().filter(|hosts| hosts.len() == 2).count();
    for _ in 0..10 {
        it.disconnect(1);
        it.pass(30 * SECOND);
    }
    assert_eq!((on_both(&it), it.attempts.len()), (3, 4));
    it.pass(3600 * SECOND);
    assert_eq!(on_both(&it), 4);
}

#[test]
fn the_heads_own_stalls_count_against_no_host() {
    let mut it = Simulation::running(rules(Supply::ByHost, 1, 2, 9), 2);
    for _ in 0..4 {
        it.input(MachineInput::Stalled(20 * SECOND));
        it.disconnect(0);
        it.disconnect(1);
        it.pass(10 * SECOND);
    }
    assert_eq!(it.attempts, [[0, 1]; 5]);
    it.succeed();
    it.outcomes();
    let first = &it.ended.unwrap()[0];
    assert_eq!(first.headline(), "launch itself did not run for 20s, so the hosts gave it up");
    assert!(first.lost_hosts.is_empty());
}

#[test]
fn no_host_is_blamed_when_all_fall_silent_together() {
    let mut it = Simulation::running(rules(Supply::ByHost, 3, 3, 0), 3);
    it.silent.extend(0..3);
    it.outcomes();
    assert_eq!(it.error().message, "no host has answered for 6s");
}

#[test]
fn a_host_whose_ranks_failed_is_used_again_when_no_other_is_left() {
    let mut it = Simulation::running(rules(Supply::ByHost, 2, 2, 5), 3);
    for _ in 0..2 {
        it.exit(1, 7, "");
        it.pass(SECOND);
    }
    it.down.insert(2);
    it.kill_worker(2);
    it.pass(SECOND);
    assert_eq!(it.attempts[2..], [[0, 2], [0, 1]]);
}

/// Fails the attempt, and gives the whole seconds until the next.
fn wait_after_failure(it: &mut Simulation) -> u64 {
    let (began, attempts) = (it.now, it.attempts.len());
    it.exit(0, 7, "");
    it.deliver_all();
    while it.attempts.len() == attempts {
        it.pass(SECOND / 2);
    }
    (it.now - began).as_secs()
}

#[test]
fn only_attempts_that_keep_failing_soon_are_followed_by_a_wait() {
    let with = |restart_backoff| Rules { restart_backoff, ..rules(Supply::Mpi, 1, 1, 100) };
    let mut it = Simulation::running(with(10 * SECOND), 1);
    let waits = [(); 7].map(|()| wait_after_failure(&mut it));
    assert_eq!(waits, [0, 1, 2, 4, 8, 10, 10]);
    it.pass(300 * SECOND);
    assert_eq!([(); 2].map(|()| wait_after_failure(&mut it)), [0, 1]);
    let mut it = Simulation::running(with(Duration::ZERO), 1);
    assert_eq!([(); 3].map(|()| wait_after_failure(&mut it)), [0; 3]);
}

#[test]
fn a_listed_exit_code_ends_the_job_and_the_report_says_so() {
    let rules = Rules { no_restart_on: vec![2, 42], ..rules(Supply::ByHost, 1, 1, 5) };
    let mut it = Simulation::running(rules, 1);
    for code in [7, 42] {
        it.exit(0, code, "");
        it.pass(SECOND);
    }
    assert_eq!(it.outcomes(), [(Outcome::Failed, 7), (Outcome::Failed, 42)]);
    assert_eq!(it.not_restarted.unwrap(), "--no-restart-on lists exit code 42");
}

#[test]
fn the_report_folds_attempts_that_ended_alike() {
    let mut it = Simulation::running(rules(Supply::ByHost, 2, 2, 7), 2);
    for (agent, code) in [(0, 1), (0, 1), (0, 1), (0, 2), (0, 3), (1, 3), (0, 3), (1, 3)] {
        it.exit(agent, code, "");
        it.pass(SECOND);
    }
    assert_eq!(it.not_restarted, None);
    let message = Report::new("a", it.ended.unwrap()).message();
    let expected = [
        "attempts 0-2: rank 0 on n0 exited with code 1",
        "attempt 3: rank 0 on n0 exited with code 2",
        "attempts 4-7: each like the last, in which rank 1 on n1 exited with code 3",
    ];
    assert_eq!(message.lines().skip(1).collect::<Vec<_>>(), expected);
}

#[test]
fn sigterm_to_an_instance_that_will_be_replaced_uses_a_restart_while_one_is_left() {
    let rules = Rules { replaces_instances: true, ..rules(Supply::Joining, 2, 2, 1) };
    let mut it = Simulation::running(rules, 2);
    let evicted = FromAgent::Cancelled { signal: Signal::Terminate, sender: SignalSender::User };
    it.send(1, evicted.clone());
    it.pass(SECOND);
    it.input(MachineInput::JoinRequest(it.join_request()));
    it.pass(SECOND);
    assert_eq!(it.attempts, [[0, 1], [0, 2]]);
    it.send(2, evicted);
    assert_eq!(it.outcomes(), [(Outcome::HostLost, 125), (Outcome::Cancelled, 143)]);
}
