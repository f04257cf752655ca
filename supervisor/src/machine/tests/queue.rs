//! Hosts that each wait in a queue of their own, as those do that a backend creates.

use launch_runner_core::Remark;
use launch_runner_core::acquire::HostUpdate;

use super::simulation::{SECOND, Simulation, rules};
use crate::machine::{MachineInput, Rules, Supply};
use crate::model::{Event, HostId, Outcome};
use crate::protocol::LeaseTerms;

fn update(it: &mut Simulation, host: usize, update: HostUpdate) {
    it.input(MachineInput::HostUpdate(HostId(host), update));
}

fn queue(it: &mut Simulation, host: usize) {
    it.close(host);
    update(it, host, HostUpdate::Queued { reason: "no room".into() });
}

fn grant(it: &mut Simulation, host: usize) {
    update(it, host, HostUpdate::Ready { name: format!("n{host}"), address: None });
}

#[test]
fn time_in_a_queue_is_not_limited_and_its_reason_is_given_once() {
    let mut it = Simulation::new(rules(Supply::ByHost, 2, 2, 0), 2);
    queue(&mut it, 0);
    queue(&mut it, 1);
    it.pass(1000 * SECOND);
    grant(&mut it, 0);
    it.start_agents(HostId(0));
    it.pass(1000 * SECOND);
    assert_eq!((it.said(), &it.ended), (vec!["waiting for hosts: no room"], &None));
    assert_eq!(it.events.iter().filter(|it| **it == Event::Queued).count(), 1);

    grant(&mut it, 1);
    assert_eq!(it.outcomes(), [(Outcome::Error, 125)]);
    assert_eq!(it.error().message, "n1 did not check in within 1m");
}

#[test]
fn one_hosts_grant_does_not_start_the_clock_for_another() {
    let mut it = Simulation::new(rules(Supply::ByHost, 2, 2, 0), 2);
    for host in [0, 1] {
        it.close(host);
        it.launcher_prints(Some(host), Remark::QueuedFor { reason: "priority".into() });
    }
    it.launcher_prints(Some(0), Remark::Granted);
    it.start_agents(HostId(0));
    it.pass(1000 * SECOND);
    it.start_agents(HostId(1));
    it.pass(SECOND);
    assert_eq!(it.attempts, [[0, 1]]);
}

#[test]
fn a_queued_host_is_not_launched_again_and_an_elastic_job_grows_when_it_comes() {
    let mut it = Simulation::new(rules(Supply::ByHost, 1, 2, 0), 2);
    queue(&mut it, 1);
    it.pass(1000 * SECOND);
    assert_eq!((it.launches.len(), &it.attempts), (1, &vec![vec![0]]));
    assert!(!it.events.contains(&Event::Queued));
    grant(&mut it, 1);
    it.start_agents(HostId(1));
    it.pass(10 * SECOND);
    assert_eq!(it.attempts, [vec![0], vec![0, 1]]);
}

#[test]
fn a_restart_waits_in_the_queue_for_a_replacement() {
    let mut it = Simulation::running(rules(Supply::ByHost, 2, 2, 1), 2);
    it.down.insert(1);
    it.kill_worker(1);
    it.pass(SECOND);
    queue(&mut it, 1);
    it.pass(1000 * SECOND);
    assert_eq!(it.launches.len(), 2);
    it.down.clear();
    grant(&mut it, 1);
    it.start_agents(HostId(1));
    it.pass(SECOND);
    assert_eq!(it.attempts.len(), 2);
}

#[test]
fn only_the_stop_of_the_very_host_that_was_lost_ends_the_wait_for_its_lease() {
    let lease = LeaseTerms::new(60 * SECOND, None, true);
    let mut it = Simulation::running(Rules { lease, ..rules(Supply::ByHost, 2, 2, 1) }, 3);
    it.down.insert(1);
    it.disconnect(1);
    for (name, attempts) in [("an earlier one", 1), ("n1", 2)] {
        update(&mut it, 1, HostUpdate::Stopped { name: name.into(), reason: "killed".into() });
        it.pass(5 * SECOND);
        assert_eq!(it.attempts.len(), attempts);
    }
}
