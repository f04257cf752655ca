//! Instances that something else has started form one job.

use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use launch_fixtures::testbed::Backend;
use launch_fixtures::{Running, Signal, run};

use crate::LAUNCH;
use crate::site::{Site, words};

/// Instances on this machine, which meet at a port of their own.
pub struct Meeting {
    pub site: Site,
    address: String,
}

impl Meeting {
    pub fn new() -> Self {
        // Below the ports that connections are given, and those that `launch` picks.
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let next =
            || 10_000 + (std::process::id() * 32 + COUNT.fetch_add(1, Ordering::Relaxed)) % 9000;
        let mut addresses = std::iter::repeat_with(next).map(|port| format!("127.0.0.1:{port}"));
        let address = addresses.find(|address| TcpListener::bind(address).is_ok()).unwrap();
        Self { site: Site::here(), address }
    }

    pub fn command(&self, options: &str, script: &str) -> Command {
        let mut launch =
            self.site.launch(&format!("--join {} --prefix '' {options}", self.address));
        launch.args(["sh", "-c", script]);
        launch
    }

    pub fn start(&self, options: &str, script: &str) -> Running {
        Running::start(&mut self.command(options, script))
    }

    /// Starts the first instance, and waits until it is the head.
    pub fn lead(&self, command: &mut Command) -> Running {
        let head = Running::start(command);
        launch_fixtures::wait_until("the head", || {
            std::net::TcpStream::connect(&self.address).is_ok()
        });
        head
    }
}

fn on(site: &Site, host: &str, line: &str, script: &str) -> Running {
    Running::start(site.cluster().on(host).arg(LAUNCH).args(words(line)).args(["sh", "-c", script]))
}

#[test]
fn each_runs_its_own_command_at_its_own_node_rank() {
    let meeting = Meeting::new();
    let instance = |place: u32, slots: u32| {
        let options = format!(
            "--num-nodes 3 --node-rank {place} --nproc-per-node {slots} --env OWN=v{place}"
        );
        meeting.start(&options, &format!("echo {place} $OWN $RANK/$WORLD_SIZE $NODE_RANK"))
    };
    let outcomes = [instance(2, 1), instance(1, 2), instance(0, 1)].map(|it| it.finish().success());
    assert_eq!(outcomes[0].sorted_lines(), ["2 v2 3/4 2"]);
    assert_eq!(outcomes[1].sorted_lines(), ["1 v1 1/4 1", "1 v1 2/4 1"]);
    assert_eq!(outcomes[2].sorted_lines(), ["0 v0 0/4 0"]);
}

#[test]
fn a_failure_anywhere_restarts_all_and_then_ends_all_with_its_code() {
    let meeting = Meeting::new();
    let script = "echo $LAUNCH_ATTEMPT; touch $RANK-$LAUNCH_ATTEMPT; [ $RANK = 1 ] || exec sleep 1000; \
        until [ -e 0-$LAUNCH_ATTEMPT ]; do sleep 0.01; done; exit 7";
    for instance in [0, 1].map(|_| meeting.start("--num-nodes 2 --max-restarts 1", script)) {
        assert_eq!(instance.finish().exits(7).says("rank 1 on").stdout, "0\n1\n");
    }
    meeting.site.assert_idle();
}

#[test]
fn a_duplicate_node_rank_or_another_size_is_named_at_once() {
    for (options, complaint) in [
        ("--num-nodes 2 --node-rank 0", "both have node rank 0"),
        ("--num-nodes 3 --node-rank 1", "expects 3 hosts, the head expects 2 hosts"),
    ] {
        let meeting = Meeting::new();
        let head = meeting.lead(&mut meeting.command("--num-nodes 2 --node-rank 0", "echo ran"));
        for instance in [meeting.start(options, "echo ran"), head] {
            assert_eq!(instance.finish().exits(2).says(complaint).stdout, "");
        }
    }
}

#[test]
fn a_time_out_says_who_is_missing() {
    let meeting = Meeting::new();
    let outcome = meeting.start("--num-nodes 3 --node-rank 0 --start-timeout 2", "true").finish();
    outcome.exits(125).says("node ranks 1-2 did not join within 2s");
}

#[test]
fn a_set_up_that_never_ends_times_out() {
    let meeting = Meeting::new();
    let instance = meeting.start("--num-nodes 2 --start-timeout 1 --setup 'sleep 1000'", "true");
    instance.finish().exits(125).says("was not ready within 1s");
    meeting.site.assert_idle();
}

#[test]
fn only_a_holder_of_the_token_joins() {
    let meeting = Meeting::new();
    let instance = || meeting.command("--num-nodes 2", "echo $RANK${LAUNCH_TOKEN-}");
    let head = meeting.lead(instance().env("LAUNCH_TOKEN", "right"));
    run(instance().env("LAUNCH_TOKEN", "wrong")).exits(125).says("LAUNCH_TOKEN differs");
    run(&mut instance()).exits(125).says("LAUNCH_TOKEN differs");
    assert_eq!(run(instance().env("LAUNCH_TOKEN", "right")).success().stdout, "1\n");
    assert_eq!(head.finish().success().stdout, "0\n");
}

#[test]
fn a_missing_program_on_one_host_ends_all_before_any_rank() {
    let meeting = Meeting::new();
    let head = meeting.lead(&mut meeting.command("--num-nodes 2", "echo ran"));
    run(&mut meeting.site.launch(&format!("--join {} --num-nodes 2 ./absent", meeting.address)))
        .exits(127);
    assert_eq!(head.finish().exits(127).says("absent does not exist").stdout, "");
}

#[test]
fn a_lost_head_gives_125_and_a_signal_to_any_stops_all() {
    for (victim, signal, code) in [
        (0, Signal::KILL, 125),
        (0, Signal::TERM, 143),
        (1, Signal::TERM, 143),
        (1, Signal::KILL, 125),
    ] {
        let meeting = Meeting::new();
        let instance = || meeting.command("--num-nodes 2", "echo up; exec sleep 1000");
        let mut both = vec![meeting.lead(&mut instance()), Running::start(&mut instance())];
        both.iter_mut().for_each(|instance| instance.wait_for("up"));
        both[victim].signal(signal);
        both.remove(1 - victim).finish().exits(code);
        both.remove(0).finish().exits(128 + signal.as_raw());
        meeting.site.assert_idle();
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn an_elastic_job_goes_on_without_a_stopped_host_and_grows_when_one_joins() {
    let site = Site::up(Backend::Ssh, 4);
    let script = "echo $LAUNCH_ATTEMPT: $RANK of $WORLD_SIZE at $MASTER_ADDR; [ $LAUNCH_ATTEMPT = 2 ] || exec sleep 1000";
    let start = |host| on(&site, host, "--join node2:29400 --num-nodes 2:3", script);
    let [mut first, mut second, mut head] = ["node0", "node1", "node2"].map(start);
    head.wait_for(&format!("0: 0 of 3 at {}", site.cluster().address("node2")));
    first.wait_for("0: 1 of 3");
    second.wait_for("0: 2 of 3");
    first.signal(Signal::TERM);
    first.finish().exits(143);
    second.wait_for("1: 1 of 2");
    for instance in [start("node3"), second, head] {
        assert!(instance.finish().success().stdout.contains(" of 3"));
    }
    site.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn hosts_that_all_take_themselves_for_node_0_are_named() {
    let site = Site::up(Backend::Ssh, 3);
    let line = "--master-addr node1 --master-port 29500 --num-nodes 3 --node-rank 0";
    for instance in ["node0", "node1", "node2"].map(|host| on(&site, host, line, "echo ran")) {
        assert_eq!(instance.finish().exits(2).says("both have node rank 0").stdout, "");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn both_sides_of_a_cut_give_125() {
    let site = Site::up(Backend::Ssh, 2);
    let line = "--join node0:29400 --num-nodes 2 --host-timeout 4";
    let mut both = ["node0", "node1"].map(|host| on(&site, host, line, "echo up; exec sleep 1000"));
    both.iter_mut().for_each(|instance| instance.wait_for("up"));
    site.cluster().cut("node1");
    let [head, other] = both;
    head.finish().exits(125).says("node1: the host has not answered");
    other.finish().exits(125).says("the head has not answered for 4s");
    site.assert_idle();
}

#[test]
fn every_instance_is_listed_under_the_id_that_its_ranks_have() {
    let meeting = Meeting::new();
    let script = "echo id=$LAUNCH_JOB_ID; exec sleep 1000";
    let head = meeting.lead(&mut meeting.command("--num-nodes 2", script));
    let mut member = meeting.start("--num-nodes 2", script);
    member.wait_for("id=");
    let listed = || {
        let listing = run(&mut meeting.site.bare("ps --all --json")).success().stdout;
        serde_json::from_str::<Vec<serde_json::Value>>(&listing).unwrap()
    };
    launch_fixtures::wait_until("both records", || listed().iter().all(|it| it["ranks"] == 2));
    let records = listed();
    let id = records[0]["id"].as_str().unwrap();
    assert_eq!((records.len(), records[1]["id"].as_str()), (2, Some(id)));
    assert_eq!(records.iter().filter(|it| it["member_id"].is_string()).count(), 1);
    run(&mut meeting.site.bare(&format!("stop {id}"))).success();
    assert_eq!(member.finish().exits(143).stdout, format!("id={id}\n"));
    head.finish().exits(143);
}

#[test]
fn an_instance_says_what_it_is_waiting_for_without_a_terminal() {
    let (alone, slow) = (Meeting::new(), Meeting::new());
    let mut head = alone.start("--num-nodes 2", "true");
    let mut preparing = slow.start("--num-nodes 2 --setup 'sleep 1000'", "true");
    head.wait_for("1/2 hosts ready, waiting for 1 more host");
    preparing.wait_for("waiting for this host to get ready");
    for instance in [head, preparing] {
        instance.signal(Signal::TERM);
        instance.finish().exits(143);
    }
}

#[test]
fn ctrl_z_in_the_heads_instance_freezes_every_rank_for_longer_than_a_lease() {
    let meeting = Meeting::new();
    let options = "--num-nodes 2 --host-timeout 2 --max-restarts 1 --json";
    let script = "echo up; until [ -e go ]; do sleep 0.05; done";
    let mut head = meeting.lead(&mut meeting.command(options, script));
    let mut member = meeting.start(options, script);
    head.wait_for("up");
    member.wait_for("up");
    head.signal(Signal::TSTP);
    let stopped_ranks = || {
        let ranks = meeting.site.processes().into_iter().filter(|it| it.name == "sh");
        ranks.filter(|it| crate::signals::is_stopped(it.pid)).count()
    };
    launch_fixtures::wait_until("both ranks to be frozen", || stopped_ranks() >= 2);
    // The passing of this time is what is tested.
    std::thread::sleep(std::time::Duration::from_secs(4));
    meeting.site.write("go", "");
    head.signal(Signal::CONT);
    member.finish().success();
    assert_eq!(
        crate::site::report(&head.finish().success())["attempts"].as_array().unwrap().len(),
        1
    );
}
