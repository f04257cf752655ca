use launch_cluster::binding::{Share, cores, numa};
use launch_runner_core::facts::Cpu;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::Machine;

/// Two sockets of four cores. Core N has the hyperthreads N and N + 8, as Linux numbers them.
fn two_sockets(allowed: &str) -> Vec<Cpu> {
    let machine = Machine::new();
    machine.file("proc/self/status", format!("Name:\tx\nCpus_allowed_list:\t{allowed}"));
    machine.file("sys/devices/system/cpu/online", "0-15");
    machine.file("sys/devices/system/node/node0/cpulist", "0-3,8-11");
    machine.file("sys/devices/system/node/node1/cpulist", "4-7,12-15");
    // A node of memory alone, as a GPU's or an expander's is.
    machine.file("sys/devices/system/node/node2/cpulist", "");
    for cpu in 0..16 {
        let (folder, core) = (format!("sys/devices/system/cpu/cpu{cpu}/topology"), cpu % 8);
        machine.file(&format!("{folder}/thread_siblings_list"), format!("{core},{}", core + 8));
        machine.file(&format!("{folder}/physical_package_id"), core / 4);
    }
    machine.facts(&[]).cpus
}

fn brief(shares: Vec<Share>) -> String {
    let list = |share: Share| Vec::from_iter(share.cpus.iter().map(u32::to_string)).join(",");
    Vec::from_iter(shares.into_iter().map(list)).join(" ")
}

#[test]
fn siblings_stay_together() {
    let cpus = two_sockets("0-255");
    assert_eq!(brief(cores(&cpus, &[None; 4])), "0,1,8,9 2,3,10,11 4,5,12,13 6,7,14,15");
    assert_eq!(brief(cores(&cpus, &[None; 3])), "0,1,8,9 2,3,4,10,11,12 5,6,7,13,14,15");
}

#[test]
fn ranks_go_near_their_devices() {
    let cpus = two_sockets("0-15");
    let near = [Some(1), Some(0), Some(1)];
    assert_eq!(brief(cores(&cpus, &near)), "4,5,12,13 0,1,2,3,8,9,10,11 6,7,14,15");
    let shares = numa(&cpus, &near);
    assert_eq!(Vec::from_iter(shares.iter().map(|share| &share.memory_nodes[..])), [[1], [0], [1]]);
    assert_eq!(shares[0].cpus, [4, 5, 6, 7, 12, 13, 14, 15]);
}

#[test]
fn only_allowed_cpus_are_used_even_far_from_the_device() {
    let cpus = two_sockets("1-2,9");
    assert_eq!(brief(cores(&cpus, &[Some(1), Some(1)])), "1,9 2");
    assert_eq!(brief(numa(&cpus, &[Some(1), Some(2)])), "1,2,9 1,2,9");
    assert_eq!(brief(numa(&two_sockets("0,4"), &[None; 4])), "0 0 4 4");
}

#[test]
fn more_ranks_than_cores_get_hyperthreads_and_then_share() {
    let cpus = two_sockets("0-1,8-9");
    assert_eq!(brief(cores(&cpus, &[None; 4])), "0 8 1 9");
    assert_eq!(brief(cores(&cpus, &[None; 8])), "0 0 8 8 1 1 9 9");
}

#[test]
fn a_host_without_a_topology_is_left_unbound() {
    assert_eq!(cores(&[], &[None; 2]), [Share::default(), Share::default()]);
    assert_eq!(numa(&[], &[Some(0)]), [Share::default()]);
}

#[test]
fn shares_are_allowed_never_empty_and_apart_while_there_are_enough() {
    let all = two_sockets("0-15");
    let config =
        Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
    let near = prop::collection::vec(prop::option::weighted(0.9, 0..2_u32), 1..20);
    proptest!(config, |(cpus in prop::sample::subsequence(all, 1..16), near in near)| {
        let shares = cores(&cpus, &near);
        prop_assert_eq!(shares.iter().filter(|share| !share.cpus.is_empty()).count(), near.len());
        let mut used = Vec::from_iter(shares.into_iter().flat_map(|share| share.cpus));
        prop_assert!(used.iter().all(|id| cpus.iter().any(|cpu| cpu.id == *id)));
        used.sort_unstable();
        prop_assert!(near.len() > cpus.len() || used.windows(2).all(|pair| pair[0] != pair[1]));
    });
}
