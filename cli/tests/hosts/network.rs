//! Choosing addresses on hosts whose networks and names mislead.

use launch_fixtures::program;
use launch_fixtures::testbed::{Backend, Cluster, Python};

use crate::{echo, launch_on, shell};

const HOSTS: &str = "--hosts node0,node1";
const ALLREDUCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/allreduce.py");

/// Gives `host` an interface that is up and leads nowhere.
fn add_decoy(cluster: &Cluster, host: &str, address: &str) {
    let script = format!(
        "ip link add eno1 up type veth peer name void; ip link set void up
         ip addr add {address} dev eno1"
    );
    shell(cluster, host, &script);
}

/// Moves a node's address to a new interface, which is listed after all the others.
fn rename_network(cluster: &Cluster, host: &str, name: &str) {
    let address = cluster.address(host);
    let script = format!(
        "ip link add {name} up type bridge; ip link set net0 master {name}
         ip addr flush dev net0; ip addr add {address}/16 dev {name}"
    );
    shell(cluster, host, &script);
}

/// Maps the name of `host` to 127.0.1.1 there, as Debian does, and keeps the names that match.
fn mislead_names(cluster: &Cluster, host: &str, kept: &str) {
    let script = format!(
        "{{ echo 127.0.1.1 {host}; grep -vw {host} /etc/hosts | grep -E '{kept}'; }} >/tmp/hosts
         mount --bind /tmp/hosts /etc/hosts"
    );
    shell(cluster, host, &script);
}

/// Every host's first interface holds the same address, and its own name is 127.0.1.1.
fn mislead(cluster: &Cluster, names_known_to_nodes: &str) {
    add_decoy(cluster, "login", "192.168.9.9/24");
    mislead_names(cluster, "login", ".");
    for node in cluster.nodes() {
        add_decoy(cluster, &node, "192.168.9.9/24");
        rename_network(cluster, &node, "data0");
        mislead_names(cluster, &node, names_known_to_nodes);
    }
}

fn master_addr(cluster: &Cluster, backend: Backend, options: &str) -> String {
    let line = format!("{HOSTS} {options} --show 1 {}", echo("$MASTER_ADDR"));
    launch_on(cluster, backend, &line).success().stdout.trim_end().to_owned()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn torch_reduces_past_a_decoy_with_names_that_no_peer_knows() {
    let cluster = Cluster::up(2);
    mislead(&cluster, "localhost");
    let (python, script) = (Python::Torch.path(), program("clients/torch_allreduce.py"));
    let line = format!("{HOSTS} --python {python:?} {script:?}");
    let outcome = launch_on(&cluster, Backend::Ssh, &line).success();
    assert_eq!(outcome.stdout.matches("sum=3").count(), 2, "{outcome}");
    // Here the agents dial the head.
    assert_eq!(master_addr(&cluster, Backend::Pdsh, ""), "10.77.1.1");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn every_backend_reduces_past_a_decoy_and_loopback_names() {
    let cluster = Cluster::up(2).with_slurm();
    mislead(&cluster, ".");
    for backend in Backend::ALL {
        let outcome = launch_on(&cluster, backend, &format!("{HOSTS} {ALLREDUCE:?}"));
        assert_eq!(outcome.stdout.matches("the sum is 3").count(), 2, "{backend:?}: {outcome}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_address_that_peers_reach_is_chosen_unless_the_user_names_one() {
    let cluster = Cluster::up(2);
    for (number, node) in (1..).zip(cluster.nodes()) {
        add_decoy(&cluster, &node, &format!("10.50.0.{number}/24"));
        rename_network(&cluster, &node, "data0");
    }
    assert_eq!(master_addr(&cluster, Backend::Ssh, ""), "10.77.1.1");
    assert_eq!(master_addr(&cluster, Backend::Ssh, "--master-addr 10.50.0.1"), "10.50.0.1");

    // The network that the head uses now ends at the head, and only trying shows which is left.
    for (number, node) in (1..).zip(cluster.nodes()) {
        shell(&cluster, &node, &format!("ip addr add 10.88.0.{number}/24 dev data0"));
        shell(&cluster, &node, "ip route add prohibit 10.77.1.0/24");
    }
    assert_eq!(master_addr(&cluster, Backend::Ssh, ""), "10.88.0.1");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn each_host_uses_the_listed_interface_that_it_has() {
    let cluster = Cluster::up(2);
    rename_network(&cluster, "node0", "ib0");
    rename_network(&cluster, "node1", "eth1");
    let report =
        echo("$RANK $MASTER_ADDR $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME $HCCL_SOCKET_IFNAME");
    let seen =
        |backend, options| launch_on(&cluster, backend, &format!("{HOSTS} {options} {report}"));
    for (backend, options) in
        [(Backend::Ssh, "--interface ib0,eth1"), (Backend::Pdsh, "--interface 10.77.0.0/16")]
    {
        let outcome = seen(backend, options).success();
        assert_eq!(
            outcome.sorted_lines(),
            ["0 10.77.1.1 ib0 ib0 ib0", "1 10.77.1.1 eth1 eth1 eth1"]
        );
    }
    let outcome = seen(Backend::Ssh, "--interface ib0,eth1 --env NCCL_SOCKET_IFNAME=own").success();
    assert_eq!(outcome.sorted_lines()[1], "1 10.77.1.1 own eth1 eth1");
    let refused = seen(Backend::Ssh, "--interface ib0").exits(125);
    refused.says("node1: no address matches --interface ib0").says("eth1 10.77.1.2");
}
