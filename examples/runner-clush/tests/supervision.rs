//! `launch --launcher clush` supervises a job as it does on a built-in backend.
//!
//! `LAUNCH` names the `launch` binary, which knows nothing of this crate.

use std::path::Path;
use std::process::Command;

use launch_fixtures::testbed::{Cluster, Process};
use launch_fixtures::{AWKWARD, Running, Signal, run, wait_until};

/// Each rank has a child, a grandchild in another session, and a child that ignores SIGTERM.
/// Once the file named by `$1` is there, it runs `$2`.
const RANK: &str = r#"
    sleep 600 &
    (setsid sleep 600 &)
    (trap '' TERM; exec sleep 600) &
    trap 'echo saved; exit' TERM
    echo "ready on $(hostname)"
    until [ -e "$1" ]; do sleep 0.1; done
    eval "$2"
    wait
"#;

fn launch(cluster: &Cluster) -> Command {
    let binary = std::env::var_os("LAUNCH").expect("LAUNCH names the launch binary");
    let plugins = Path::new(env!("CARGO_BIN_EXE_launch-runner-clush")).parent();
    let mut command = cluster.on("login");
    command.env("PATH", cluster.path_with(plugins)).arg(binary);
    command
}

fn on_clush(cluster: &Cluster, hosts: &str) -> Command {
    let mut command = launch(cluster);
    command.args(["--launcher", "clush", "--hosts", hosts, "--grace", "3s"]);
    command
}

/// A job on two hosts, whose four ranks have all started and now run `action`.
fn start(cluster: &Cluster, action: &str) -> Running {
    let go = cluster.shared().join("go");
    let _ = std::fs::remove_file(&go);
    let mut command = on_clush(cluster, "node1:2,node0:2");
    command.args(["--host-timeout", "8s", "sh", "-c", RANK, "sh", "go", action]);
    let mut job = Running::start(&mut command);
    for (rank, host) in ["node1", "node1", "node0", "node0"].iter().enumerate() {
        job.wait_for(&format!("[{host}:{rank}] ready on {host}\n"));
    }
    find(cluster, "login", "clush");
    std::fs::write(go, "").unwrap();
    job
}

fn find(cluster: &Cluster, host: &str, name: &str) -> Process {
    let processes = cluster.processes(host);
    let found = processes.iter().find(|process| process.name == name);
    found.unwrap_or_else(|| panic!("no {name} on {host}: {processes:#?}")).clone()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn it_is_listed_and_takes_the_options_of_a_run() {
    let cluster = Cluster::up(2);
    let listing = run(launch(&cluster).arg("runners")).success().stdout;
    assert!(listing.contains("clush 1."), "{listing}");

    let port = ["--ssh-port", "2222", "sh", "-c", "echo ${SSH_CONNECTION##* }"];
    let outcome = run(on_clush(&cluster, "node0,node1").args(port)).success();
    assert_eq!(outcome.sorted_lines(), ["[node0:0] 2222", "[node1:1] 2222"]);

    let outcome = run(on_clush(&cluster, "node1").args(["printf", "<%s>"]).args(AWKWARD)).success();
    assert_eq!(outcome.stdout.trim_end(), format!("<{}>", AWKWARD.join("><")));

    run(on_clush(&cluster, "node0,node7").arg("true")).exits(125).says("node7").says("hint:");

    let read = ["--stdin", "1", "sh", "-c", "sed 's/^/read /'"];
    let mut job = Running::start(on_clush(&cluster, "node0,node1").args(read));
    job.write("this\n");
    job.close_stdin();
    assert_eq!(job.finish().success().stdout, "[node1:1] read this\n");
    cluster.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn however_ranks_end_nothing_is_left_and_the_culprit_is_named() {
    let cluster = Cluster::up(2);
    start(&cluster, "exit 0").finish().success();
    cluster.assert_idle();
    for (fault, code) in [("exit 7", 7), ("kill -SEGV $$", 139)] {
        let job = start(&cluster, &format!("[ $RANK != 2 ] || {fault}"));
        job.finish().exits(code).says("rank 2").says("node0");
        cluster.assert_idle();
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_signal_lets_every_rank_save() {
    let cluster = Cluster::up(2);
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let job = start(&cluster, "");
        job.signal(signal);
        let outcome = job.finish().exits(128 + signal.as_raw());
        assert_eq!(outcome.stdout.matches("saved").count(), 4, "{outcome}");
        cluster.assert_idle();
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn killing_launch_clush_or_an_agent_leaves_nothing() {
    let cluster = Cluster::up(2);
    let job = start(&cluster, "");
    job.signal(Signal::KILL);
    job.finish().exits(137);
    cluster.assert_idle();
    for (host, name) in [("login", "clush"), ("node0", "launch")] {
        let job = start(&cluster, "");
        find(&cluster, host, name).signal(Signal::KILL);
        job.finish().exits(125);
        cluster.assert_idle();
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_host_that_crashes_or_is_cut_off_is_named_and_nothing_is_left() {
    for lose in [Cluster::crash, Cluster::cut] {
        let cluster = Cluster::up(2);
        let job = start(&cluster, "");
        lose(&cluster, "node1");
        job.finish().exits(125).says("node1");
        // Behind the cut, sshd cannot know that its peer has gone.
        wait_until("only sshd to be left", || {
            let mut left = ["login", "node0", "node1"].iter().flat_map(|it| cluster.processes(it));
            left.all(|process| process.name == "sshd")
        });
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_hang_ends_its_own_job_and_no_other() {
    let cluster = Cluster::up(2);
    let other = start(&cluster, "until [ -e end ]; do sleep 0.1; done; echo untouched; exit");
    let hang = ["--hang-timeout", "1s", "sleep", "600"];
    run(on_clush(&cluster, "node0,node1").args(hang)).exits(124);
    std::fs::write(cluster.shared().join("end"), "").unwrap();
    assert_eq!(other.finish().success().stdout.matches("untouched").count(), 4);
    cluster.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn no_line_is_lost_or_torn() {
    let cluster = Cluster::up(2);
    let count = ["--prefix", "{rank} ", "seq", "200000"];
    let outcome = run(on_clush(&cluster, "node0:4,node1:4").args(count)).success();
    let mut last = [0; 8];
    for line in outcome.stdout.lines() {
        let (rank, number) = line.split_once(' ').unwrap();
        let last = &mut last[rank.parse::<usize>().unwrap()];
        *last += 1;
        assert_eq!(number.parse(), Ok(*last), "{line}");
    }
    assert_eq!(last, [200_000; 8]);
}
