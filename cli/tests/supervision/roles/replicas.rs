//! Replicas that fail alone.

use launch_fixtures::testbed::Backend;
use launch_fixtures::{Running, run, wait_until, write};

use super::run_roles;
use crate::site::{Site, report};

/// Two replicas of two ranks. Rank 1 of replica 1 crashes at its first `CRASHES` starts. Its peer
/// leaves a daemon that holds a lock, which a later start must be able to take.
const CRASHING: &str = r#"nproc-per-node = 4
restart-backoff = 0
[role.worker]
replicas = 2
on-failure = "replica"
command = ["bash", "-c", """
echo start $LAUNCH_REPLICA_RESTARTS
case $REPLICA_GROUP_ID$RANK in
  0*) until [ -e done ]; do sleep 0.02; done ;;
  10) exec 9>lock; flock -n 9 || exit 99
      [ $LAUNCH_REPLICA_RESTARTS = $CRASHES ] && exec touch done
      ($DETACH sh -c 'touch held; exec sleep 99' &); exec sleep 99 ;;
  11) [ $LAUNCH_REPLICA_RESTARTS = $CRASHES ] && exit
      until rm held 2>/dev/null; do sleep 0.02; done; echo broken >&2; exit 7 ;;
esac"""]
"#;

#[test]
fn a_replica_restarts_alone_once_all_that_it_started_has_ended() {
    // Without Linux's marks, a process that leaves its group cannot be found.
    for (portable, detach) in [("0", "setsid env -i"), ("1", "")] {
        let site = Site::here();
        site.write("launch.toml", CRASHING);
        let mut launch = site.launch("--json --max-restarts 2 --env CRASHES=2");
        let outcome = run(launch.env("LAUNCH_PORTABLE", portable).env("DETACH", detach)).success();
        site.assert_idle();
        let starts = |label: &str| outcome.stdout.matches(&format!("{label}] start")).count();
        assert_eq!([starts("worker.0:0"), starts("worker.1:0")], [1, 3], "{outcome}");
        let attempts = &report(&outcome)["attempts"];
        assert_eq!(attempts.as_array().unwrap().len(), 1);
        assert_eq!(attempts[0]["replica_failures"][1]["culprit"]["code"], 7);
        outcome.says("restarting worker.1 alone: rank 1 of worker.1 on localhost exited with code 7\n    broken")
            .says("done its work\nearlier, 2 times: rank 1 of worker.1 on localhost exited with code 7");
    }
}

#[test]
fn the_status_shows_a_replicas_restarts_and_what_a_role_waits_for() {
    let site = Site::here();
    let file = r#"restart-backoff = 0
        [role.prepare]
        nproc-per-node = 1
        on-failure = "replica"
        command = ["sh", "-c", "[ $LAUNCH_REPLICA_RESTARTS = 2 ] && echo up && exec sleep 99"]
        [role.train]
        nproc-per-node = 1
        after = ["prepare"]
        command = "true""#;
    site.write("launch.toml", file);
    let mut job = Running::start(&mut site.launch("--name it --nproc-per-node 2 --max-restarts 2"));
    job.wait_for("up\n");
    let status = run(&mut site.bare("status it")).success().stdout;
    for (role, note) in [(" prepare ", "restarted 2×"), (" train ", "waiting for prepare")] {
        assert!(status.lines().any(|row| row.contains(role) && row.ends_with(note)), "{status}");
    }
    run(&mut site.bare("stop it")).success();
    job.finish();
}

#[test]
fn a_replica_that_may_not_restart_ends_the_job() {
    for (options, restarts) in [("--max-restarts 1", 1), ("--max-restarts 5 --no-restart-on 7", 0)]
    {
        let outcome =
            run_roles(&Site::here(), &format!("{options} --env CRASHES=9"), CRASHING).exits(7);
        assert_eq!(outcome.stderr.matches("alone").count(), restarts, "{outcome}");
        assert_eq!(outcome.stderr.matches("\nearlier: rank 1").count(), restarts, "{outcome}");
        outcome
            .says("error: rank 1 of worker.1 on localhost exited with code 7")
            .says("ranks 0-1 of worker.0, rank 0 of worker.1 stopped");
    }
}

#[test]
fn each_role_starts_warm_and_so_does_a_replica_that_restarts() {
    let site = Site::here();
    let site_folder = "import site; print(site.getusersitepackages(), end='')";
    let folder = run(site.command("python3").args(["-c", site_folder])).success().stdout;
    write(format!("{folder}/library.py"), "import os\nPID = os.getpid()\n");
    let program = "import library, os, sys\nprint(library.PID != os.getpid())\n\
                   sys.exit(os.environ['LAUNCH_REPLICA_RESTARTS'] == '0' and sys.argv[1:] == ['crash'])\n";
    site.write("a.py", program);
    site.write("b.py", program);
    let file = "[role.a]\ncommand = 'a.py'\n[role.b]\ncommand = 'b.py crash'\nbeside = 'a'\n\
                on-failure = 'replica'\n[role.c]\ncommand = 'true'\nbeside = 'a'";
    let outcome = run_roles(&site, "--warm --max-restarts 1", file).success();
    assert_eq!(
        outcome.sorted_lines(),
        ["[localhost:a:0] True", "[localhost:b:0] True", "[localhost:b:0] True"]
    );
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_replica_whose_host_is_cut_off_moves_to_a_spare_only_after_its_old_ranks_have_ended() {
    let site = Site::up(Backend::Ssh, 3);
    let file = "[role.worker]\nreplicas = 2\nnum-nodes = 1\non-failure = 'replica'\n\
                command = ['bash', '-c', '''trap '' TERM; exec 9>lock$REPLICA_GROUP_ID; flock -n 9 || exit 99
                echo start; until [ -e done ]; do sleep 0.05; done''']";
    site.write("launch.toml", file);
    let options = "--json --hosts node[0-2]:1 --max-restarts 1 --host-timeout 4s --log-dir logs";
    let mut job = Running::start(&mut site.launch(options));
    job.wait_for_count("] start", 2);
    site.cluster().cut("node1");
    job.wait_for("[node2:worker.1:0] start");
    site.write("done", "");
    let outcome = job.finish().success();
    assert_eq!(outcome.stdout.matches("worker.0:0] start").count(), 1, "{outcome}");
    assert_eq!(report(&outcome)["attempts"][0]["hosts"], serde_json::json!(["node0", "node2"]));
    outcome
        .says("restarting worker.1 alone: node1: the host has not answered")
        .says("node2 takes the place of node1");
    site.cluster().mend("node1");
    wait_until("the ranks to be gone", || site.processes().iter().all(|it| it.name != "bash"));
}
