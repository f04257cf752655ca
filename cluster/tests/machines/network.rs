use launch_cluster::network::Interfaces;
use launch_runner_core::roster::{Member, Roster};

use crate::addresses;

fn roster(hosts: &[impl AsRef<str>]) -> Roster {
    let mut roster = Roster::default();
    for (index, text) in hosts.iter().enumerate() {
        let mut member = Member::default();
        member.name = format!("node{index}");
        member.facts.addresses = addresses(text.as_ref());
        roster.members.push(member);
    }
    roster
}

fn interfaces(list: &str) -> Interfaces {
    Interfaces::parse(&Vec::from_iter(list.split_whitespace().map(str::to_owned))).unwrap()
}

fn chosen(list: &str, roster: &Roster) -> String {
    let addresses = interfaces(list).choose(roster).unwrap().into_iter();
    Vec::from_iter(addresses.map(|a| a.map_or("-".to_owned(), |a| a.ip.to_string()))).join(" ")
}

#[test]
fn bridges_decoys_and_link_local_addresses_lose_without_a_probe() {
    let hosts = [1, 2].map(|n| {
        format!(
            "docker0=172.17.{n}.1/16 decoy=192.168.9.9/24 usb0=169.254.0.{n}/16 \
             eth0=fe80::{n}/64 eth0=fd00::{n}/64 eth0=10.0.0.{n}/24"
        )
    });
    assert_eq!(chosen("", &roster(&hosts)), "10.0.0.1 10.0.0.2");
    assert!(interfaces("").probes(&roster(&hosts)).is_empty());
}

#[test]
fn one_machine_uses_loopback_under_any_number_of_names() {
    let host = "eth0=10.0.0.1/24 ib0=10.1.0.1/24";
    assert_eq!(chosen("", &roster(&[host])), "127.0.0.1");
    assert_eq!(chosen("", &roster(&[host, host])), "127.0.0.1 127.0.0.1");
    assert!(interfaces("").probes(&roster(&[host, host])).is_empty());
    assert_eq!(chosen("ib0", &roster(&[host])), "10.1.0.1");
    let outward = interfaces("").outward(&roster(&[host]).members[0].facts);
    assert_eq!(outward.unwrap().interface, "eth0");
}

#[test]
fn two_names_for_one_machine_do_not_make_its_address_a_decoy() {
    let twice = "virbr0=192.168.122.1/24 eth0=10.0.0.1/24";
    assert_eq!(
        chosen("", &roster(&[twice, twice, "eth0=10.0.0.2/24"])),
        "10.0.0.1 10.0.0.1 10.0.0.2"
    );
}

#[test]
fn a_common_network_then_the_channel_then_probes_decide() {
    let mut roster =
        roster(&["own=192.168.7.1/24 a=10.0.0.1/24 b=10.1.0.1/24", "a=10.0.0.2/24 b=10.1.0.2/24"]);
    assert_eq!(chosen("", &roster), "10.0.0.1 10.0.0.2");
    roster.members[1].facts.channel_address = "10.1.0.2".parse().ok();
    assert_eq!(chosen("", &roster), "10.1.0.1 10.1.0.2");
    assert_eq!(
        format!("{:?}", interfaces("").probes(&roster)),
        "[[[10.1.0.2, 10.0.0.2]], [[10.1.0.1, 10.0.0.1, 192.168.7.1]]]"
    );
    let tried = [("10.1.0.1", false), ("10.0.0.1", true)];
    roster.members[1].facts.reached = tried.map(|(ip, ok)| (ip.parse().unwrap(), ok)).into();
    assert!(chosen("", &roster).starts_with("10.0.0.1 "));
}

#[test]
fn probes_grow_linearly() {
    let hosts = Vec::from_iter((1..=200).map(|n| format!("a=10.0.0.{n}/24 b=10.1.0.{n}/24")));
    let probes = interfaces("").probes(&roster(&hosts));
    assert_eq!(probes.len(), 200);
    assert!(probes.iter().all(|targets| (1..=2).contains(&targets.len())));
}

#[test]
fn each_host_uses_the_first_listed_interface_that_it_has() {
    let roster = roster(&["eth1=10.2.0.1/24 ib0=10.1.0.1/24", "eth0=10.0.0.2/24 eth1=10.2.0.2/24"]);
    assert_eq!(chosen("ib0,eth1", &roster), "10.1.0.1 10.2.0.2");
    assert_eq!(chosen("10.2.0.0/16", &roster), "10.2.0.1 10.2.0.2");
    assert_eq!(chosen("eth*", &roster), "10.2.0.1 10.2.0.2");
    let error = interfaces("ib0").choose(&roster).unwrap_err().to_string();
    assert!(error.starts_with("node1: no address matches --interface ib0"), "{error}");
    assert!(error.contains("eth1 10.2.0.2"), "{error}");
}

#[test]
fn a_joined_host_finds_the_first_one_without_interface_names() {
    let hosts = [1, 2, 3].map(|n| format!("d=172.17.0.1/16 e=10.0.0.{n}/24 ib0=10.1.0.{n}/24"));
    let mut roster = roster(&hosts);
    roster.joined_as = Some(2);
    roster.members[0].facts = roster.members[0].facts.numbers_only();
    roster.members[1].facts.addresses.clear();
    assert_eq!(chosen("", &roster), "10.0.0.1 - 10.0.0.3");
    assert_eq!(chosen("ib0", &roster), "10.1.0.1 - 10.1.0.3");
}

#[test]
fn the_head_offers_its_matching_addresses() {
    let own = |list| format!("{:?}", interfaces(list).own_addresses().unwrap());
    assert_eq!(own("absent0,127.0.0.0/8,127.0.0.1"), "[127.0.0.1]");
    assert_eq!(own("absent0"), "[]");
}

#[test]
fn a_bad_selector_is_refused() {
    for text in ["", "10.0.0.0/33", "10.0.0", "a;b", "^docker"] {
        assert_eq!(Interfaces::parse(&[text.to_owned()]).unwrap_err().exit_code(), 2, "{text}");
    }
}
