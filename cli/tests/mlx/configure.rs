//! `launch hosts configure`, over real ssh.

use std::fs;
use std::os::unix::fs::symlink;

use insta::assert_snapshot;
use launch_fixtures::testbed::{Cluster, Python};
use launch_fixtures::{program, run};
use serde_json::Value;

use crate::macs::{Macs, Socket};
use crate::{LAUNCH, all_reduces, mlx_launch, on_login, summed};

const PAIR: [[Socket; 2]; 1] = [[(0, 1), (1, 3)]];
/// node0 - node2 - node1 - node3 - node0.
const RING: [[Socket; 2]; 4] =
    [[(0, 2), (2, 1)], [(2, 3), (1, 2)], [(1, 1), (3, 4)], [(3, 1), (0, 1)]];
const FOUR: &str = "--hosts node0,node1,node2,node3";

/// A hostfile, with a line for each host.
fn brief(hostfile: &str) -> String {
    let file: Value = serde_json::from_str(hostfile).unwrap();
    let line = |host: &Value| format!("\n{} {} {}", host["ssh"], host["ips"], host["rdma"]);
    let hosts: String = file["hosts"].as_array().unwrap().iter().map(line).collect();
    format!("{} {}{hosts}", file["backend"], file["envs"])
}

/// Has the real `mlx.distributed_config` set the Macs up, and then us. Both must give the same
/// addresses and the same hostfile, which is returned.
#[track_caller]
fn as_mlx_does(macs: &Macs, line: &str) -> String {
    let line = format!("{line} --auto-setup --output-hostfile hosts.json");
    let nodes = || 0..macs.cluster.nodes().len();
    let result = || {
        let addresses: Vec<_> = nodes().map(|node| macs.addresses(node)).collect();
        (macs.read("hosts.json").unwrap().trim_end().to_owned(), addresses)
    };
    run(&mut on_login(&macs.cluster, "mlx.distributed_config", &line)).success();
    let theirs = result();
    fs::remove_file(macs.cluster.shared().join("hosts.json")).unwrap();
    for node in nodes() {
        macs.ip(node, "-4 addr flush label en*");
    }
    macs.configure(&line).success().says("Every cable answers");
    assert_eq!(result(), theirs);
    brief(&theirs.0)
}

#[test]
#[ignore = "needs root and the test cluster"]
fn two_macs_are_asked_once_each_and_left_unchanged() {
    let macs = Macs::cabled(2, &PAIR);
    assert_snapshot!(macs.configure("--hosts node0,node1 --env MLX_METAL_FAST_SYNCH=1"), @r#"
    exit 0
    --- stdout
    {
        "backend": "jaccl",
        "envs": [
            "MLX_METAL_FAST_SYNCH=1"
        ],
        "hosts": [
            {
                "ssh": "node0",
                "ips": [
                    "10.77.1.1"
                ],
                "rdma": [
                    null,
                    "rdma_en2"
                ]
            },
            {
                "ssh": "node1",
                "ips": [
                    "10.77.1.2"
                ],
                "rdma": [
                    "rdma_en4",
                    null
                ]
            }
        ]
    }
    --- stderr
    HOST   SUDO  RDMA  PORT     LEADS TO
    node0  yes   yes   1 (en2)  node1 port 3 (en4)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)
    node1  yes   yes   3 (en4)  node0 port 1 (en2)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)

    Backend jaccl: a mesh of node0, node1, with 1 cable per link

    Nothing was changed. Run these commands on each host:

    Setup for node0
    ===============
    sudo ifconfig bridge0 down
    sudo ifconfig en2 inet 192.168.0.1 netmask 255.255.255.252
    sudo route change 192.168.0.2 -interface en2

    Setup for node1
    ===============
    sudo ifconfig bridge0 down
    sudo ifconfig en4 inet 192.168.0.2 netmask 255.255.255.252
    sudo route change 192.168.0.1 -interface en4
    "#);
    assert_eq!([macs.logins(0), macs.logins(1)], [1, 1]);
    assert!(macs.addresses(0).is_empty() && macs.addresses(1).is_empty());

    let graph = macs.configure("--hosts node0,node1 --dot").success().stdout;
    let mut theirs = on_login(&macs.cluster, "mlx.distributed_config", "--hosts node0,node1 --dot");
    assert_eq!(graph, run(&mut theirs).success().stdout);
    fs::write(macs.cluster.shared().join("graph"), graph).unwrap();
    let picture = run(&mut on_login(&macs.cluster, "dot", "-Tsvg graph")).success().stdout;
    assert!(picture.contains(">en2/en4<"), "{picture}");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_ring_listed_out_of_cable_order_carries_a_real_job() {
    let macs = Macs::cabled(4, &RING);
    let hostfile = macs.configure(FOUR).success().stdout;
    assert_snapshot!(brief(&hostfile), @r#"
    "jaccl-ring" []
    "node0" ["10.77.1.1"] [null,"rdma_en3",null,"rdma_en2"]
    "node2" ["10.77.1.3"] ["rdma_en2",null,"rdma_en4",null]
    "node1" ["10.77.1.2"] [null,"rdma_en3",null,"rdma_en2"]
    "node3" ["10.77.1.4"] ["rdma_en2",null,"rdma_en5",null]
    "#);
    assert_snapshot!(as_mlx_does(&macs, &format!("{FOUR} --backend ring")), @r#"
    "ring" []
    "node0" ["192.168.0.1"] []
    "node2" ["192.168.0.6"] []
    "node1" ["192.168.0.13"] []
    "node3" ["192.168.0.10"] []
    "#);
    all_reduces(on_login(&macs.cluster, LAUNCH, "mlx --hostfile hosts.json"), 4);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_doubled_ring_uses_both_cables_even_where_they_cross() {
    let second = [[(0, 3), (2, 4)], [(2, 2), (1, 3)], [(1, 4), (3, 2)], [(3, 3), (0, 4)]];
    let macs = Macs::cabled(4, &[RING, second].concat());
    assert_snapshot!(as_mlx_does(&macs, FOUR), @r#"
    "jaccl-ring" []
    "node0" ["10.77.1.1"] [null,["rdma_en3","rdma_en4"],null,["rdma_en2","rdma_en5"]]
    "node2" ["10.77.1.3"] [["rdma_en2","rdma_en5"],null,["rdma_en4","rdma_en3"],null]
    "node1" ["10.77.1.2"] [null,["rdma_en3","rdma_en4"],null,["rdma_en2","rdma_en5"]]
    "node3" ["10.77.1.4"] [["rdma_en2","rdma_en4"],null,["rdma_en5","rdma_en3"],null]
    "#);

    let line = "--hostfile hosts.json --backend ring --auto-setup --output-hostfile hosts.json";
    macs.configure(line).success().says("with 2 cables per link").says("(8 tested)");
    assert_snapshot!(brief(&macs.read("hosts.json").unwrap()), @r#"
    "ring" []
    "node0" ["192.168.0.1","192.168.0.13"] []
    "node2" ["192.168.0.6","192.168.0.10"] []
    "node1" ["192.168.0.18","192.168.0.22"] []
    "node3" ["192.168.0.26","192.168.0.30"] []
    "#);
    all_reduces(on_login(&macs.cluster, LAUNCH, "--framework mlx -H hosts.json"), 4);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_mesh_gets_jaccl_unless_a_mac_has_no_rdma() {
    let macs = Macs::cabled(4, &[&RING[..], &[[(0, 3), (1, 4)], [(2, 2), (3, 3)]]].concat());
    assert_snapshot!(as_mlx_does(&macs, FOUR), @r#"
    "jaccl" []
    "node0" ["10.77.1.1"] [null,"rdma_en4","rdma_en3","rdma_en2"]
    "node1" ["10.77.1.2"] ["rdma_en5",null,"rdma_en3","rdma_en2"]
    "node2" ["10.77.1.3"] ["rdma_en2","rdma_en4",null,"rdma_en3"]
    "node3" ["10.77.1.4"] ["rdma_en2","rdma_en5","rdma_en4",null]
    "#);

    macs.set(2, "rdma-devices", "    device    node GUID\n");
    let outcome = macs.configure(FOUR).success().says("RDMA is off on node2").says("rdma_ctl");
    assert_snapshot!(brief(&outcome.stdout), @r#"
    "ring" []
    "node0" ["192.168.0.1"] []
    "node1" ["192.168.0.10"] []
    "node2" ["192.168.0.18"] []
    "node3" ["192.168.0.22"] []
    "#);
    let refused = macs.configure(&format!("{FOUR} --backend jaccl")).exits(125);
    assert_eq!(refused.says("jaccl needs RDMA, which is off on node2").stdout, "");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_broken_ring_is_told_which_cable_to_add_and_keeps_its_hostfile() {
    let macs = Macs::cabled(4, &RING[..3]);
    fs::write(macs.cluster.shared().join("hosts.json"), "old").unwrap();
    let line = format!("{FOUR} --auto-setup --output-hostfile hosts.json");
    assert_snapshot!(macs.configure(&line), @r#"
    exit 125
    --- stdout
    --- stderr
    HOST   SUDO  RDMA  PORT     LEADS TO
    node0  yes   yes   2 (en3)  node2 port 1 (en2)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)
    node1  yes   yes   1 (en2)  node3 port 4 (en5)
                       2 (en3)  node2 port 3 (en4)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)
    node2  yes   yes   1 (en2)  node0 port 2 (en3)
                       3 (en4)  node1 port 2 (en3)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)
    node3  yes   yes   4 (en5)  node1 port 1 (en2)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)

    error: the cables form no ring through all the Macs. To make one, add:
      a cable from node0 (port 1) to node3 (port 1)
    hint: if such a cable is there, plug it in again at both ends; --dot draws the cables
    "#);
    assert_eq!(macs.read("hosts.json").unwrap(), "old");
    assert!(macs.addresses(0).is_empty());
}

#[test]
#[ignore = "needs root and the test cluster"]
fn without_sudo_on_one_mac_there_is_a_warning_the_commands_and_the_hostfile() {
    let macs = Macs::cabled(2, &PAIR);
    macs.set(1, "no-sudo", "");
    let outcome = macs.configure("--hosts node0,node1 --auto-setup --output-hostfile hosts.json");
    let outcome = outcome.success().says("passwordless sudo, which is off on node1");
    assert!(macs.read("hosts.json").unwrap().contains("rdma_en4"));
    assert!(macs.addresses(0).is_empty());

    // The commands are right: typed by hand, they give the cable its addresses.
    fs::remove_file(macs.cluster.file_on("node1", "/tmp/mac/no-sudo")).unwrap();
    for (node, section) in outcome.stderr.split("Setup for ").skip(1).enumerate() {
        let commands: Vec<_> = section.lines().filter(|line| line.starts_with("sudo ")).collect();
        let mut ssh = on_login(&macs.cluster, "ssh", &format!("node{node}"));
        run(ssh.arg(commands.join(" && "))).success();
    }
    assert_eq!(macs.addresses(0), ["en2 192.168.0.1/30"]);
    assert_eq!(macs.addresses(1), ["en4 192.168.0.2/30"]);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn unreachable_hosts_are_reported_with_every_other_problem_or_left_out() {
    let macs = Macs::cabled(4, &PAIR);
    macs.set(1, "rdma-devices", "");
    macs.set(2, "thunderbolt.json", "");
    let unplug = format!("route add unreachable {}", macs.cluster.address("node3"));
    run(&mut on_login(&macs.cluster, "ip", &unplug)).success();
    assert_snapshot!(macs.configure(&format!("{FOUR} --backend jaccl")), @r#"
    exit 125
    --- stdout
    --- stderr
    HOST   SUDO  RDMA  PORT     LEADS TO
    node0  yes   yes   1 (en2)  node1 port 3 (en4)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)
    node1  yes   no    3 (en4)  node0 port 1 (en2)
                       5 (en6)  a device
                       6 (en7)  a computer (not used)

    error: found 3 problems:
    - node2: system_profiler did not print JSON (EOF while parsing a value at line 2 column 0)
    - node3: cannot be reached: ssh: connect to host node3 port 22: No route to host
    - jaccl needs RDMA, which is off on node1
    hint: for hosts that are not Macs, use --over ethernet
    hint: check that `ssh HOST true` works with no prompt (on a Mac, turn on Remote Login), or pass --ignore-unreachable
    hint: to turn RDMA on, run `rdma_ctl enable` in macOS Recovery (26.2 or later)
    "#);

    let outcome = macs.configure("--hosts node0,node3,node1 --ignore-unreachable");
    assert_snapshot!(brief(&outcome.success().says("node3 is left out").stdout), @r#"
    "ring" []
    "node0" ["192.168.0.1"] []
    "node1" ["192.168.0.2"] []
    "#);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn cables_avoid_the_hosts_networks_and_a_second_run_changes_nothing() {
    let macs = Macs::cabled(2, &PAIR);
    macs.ip(0, "addr add 192.168.0.36/24 dev net0");
    macs.set(1, "routes", "Destination Gateway Flags Netif\n192.168.1 10.8.0.1 UGSc utun3\n");
    for _ in 0..2 {
        macs.configure("--hosts node0,node1 --auto-setup").success();
        assert_eq!(macs.addresses(0), ["en2 192.168.2.1/30"]);
        assert_eq!(macs.addresses(1), ["en4 192.168.2.2/30"]);
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_dead_link_or_a_failed_step_is_reported_with_what_was_done() {
    let macs = Macs::cabled(3, &[[(0, 1), (1, 1)], [(1, 2), (2, 1)], [(2, 2), (0, 2)]]);
    let failure = || {
        let outcome = macs.configure("--hosts node[0-2] --auto-setup --output-hostfile hosts.json");
        assert_eq!(macs.read("hosts.json"), None);
        outcome.exits(125).stderr.split_once("setup for node2\n").unwrap().1.to_owned()
    };
    macs.ip(0, "rule add to 192.168.0.6 prohibit");
    assert_snapshot!(failure(), @r#"
    error: every host is set up, but ping gets no answer:
      from node0 (en3) to node2 (en3, 192.168.0.6): exit 1: ping: sendto: No route to host
    hint: check the cable, and that the firewall's stealth mode is off; no hostfile was written
    "#);
    macs.ip(1, "link delete en3");
    assert_snapshot!(failure(), @r#"
    error: the set-up failed on node1, node2:
      node0: all done
      node1:
        done     sudo ifconfig bridge0 down
        done     sudo ifconfig en2 inet 192.168.0.2 netmask 255.255.255.252
        done     sudo route change 192.168.0.1 -interface en2
        FAILED   sudo ifconfig en3 inet 192.168.0.9 netmask 255.255.255.252 (exit 1: ifconfig: interface en3 does not exist)
        not run  sudo route change 192.168.0.10 -interface en3
      node2:
        done     sudo ifconfig bridge0 down
        done     sudo ifconfig en3 inet 192.168.0.6 netmask 255.255.255.252
        done     sudo route change 192.168.0.5 -interface en3
        FAILED   sudo ifconfig en2 inet 192.168.0.10 netmask 255.255.255.252 (exit 1: ifconfig: interface en2 does not exist)
        not run  sudo route change 192.168.0.9 -interface en2
    hint: nothing was undone and no hostfile was written; running this again is safe
    "#);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_real_mlx_launch_runs_a_job_from_our_ethernet_hostfile_for_linux_hosts() {
    let cluster = Cluster::up(3);
    let line = "hosts configure --hosts node[0-2] --over ethernet --output-hostfile hosts.json";
    run(&mut on_login(&cluster, LAUNCH, line)).success();
    let written = fs::read_to_string(cluster.shared().join("hosts.json")).unwrap();
    assert_snapshot!(brief(&written), @r#"
    "" []
    "node0" ["10.77.1.1"] []
    "node1" ["10.77.1.2"] []
    "node2" ["10.77.1.3"] []
    "#);
    all_reduces(mlx_launch(&cluster, "--hostfile hosts.json"), 3);

    let again = "hosts configure --hostfile hosts.json --over ethernet";
    assert_eq!(run(&mut on_login(&cluster, LAUNCH, again)).success().stdout, written);
    let mut cabled = on_login(&cluster, LAUNCH, "hosts configure --hostfile hosts.json");
    run(&mut cabled).exits(125).says("node2: it has no system_profiler").says("--over ethernet");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_guides_commands_run() {
    let macs = Macs::cabled(4, &RING);
    // With RDMA on every Mac the backend would be JACCL, which MLX for Linux lacks.
    macs.set(0, "rdma-devices", "");
    let (cluster, names) = (&macs.cluster, macs.cluster.state().join("etc/hosts"));
    let alias = |node| format!("{} mac{}\n", cluster.address(&format!("node{node}")), node + 1);
    let known = fs::read_to_string(&names).unwrap();
    fs::write(names, known + &String::from_iter((0..4).map(alias))).unwrap();
    fs::copy(program("clients/mlx_allreduce.py"), cluster.shared().join("train.py")).unwrap();
    symlink(cluster.shared(), cluster.home().join("work")).unwrap();
    symlink(Python::Mlx.bin().with_file_name(""), cluster.home().join("venv")).unwrap();

    let guide = include_str!("../../../docs/guides/mlx.md").lines();
    let lines = Vec::from_iter(guide.filter_map(|line| line.strip_prefix("launch ")));
    let [two_macs, configure, cabled, elsewhere] = lines[..] else { panic!("{lines:?}") };
    let launch =
        |line| run(on_login(cluster, "sh", "-c").args([&format!("\"$0\" {line}"), LAUNCH]));
    summed(launch(two_macs), 2);
    launch(configure).success().says("Every cable answers");
    summed(launch(cabled), 4);
    summed(launch(elsewhere), 4);
}
