//! `--direct` on this machine.

use launch_fixtures::{Running, Signal};

use crate::Workdir;

#[test]
fn ranks_get_their_variables_and_only_the_listed_prefixes() {
    let workdir = Workdir::new().with("NCCL_DEBUG=INFO HF_TOKEN=secret RANK=9 LIBS=/usr/lib");
    workdir.write("vars", "LIBS=/opt:$LIBS\n");
    let options = "--direct --nproc-per-node 2 --env-file vars --wrap 'env W=1'";
    let script =
        "echo $RANK/$WORLD_SIZE $NCCL_DEBUG ${HF_TOKEN-unset} $LIBS $W; exit $((RANK * 7))";
    let outcome = workdir.launch(&format!("{options} sh -c '{script}'")).exits(7);
    let expected = ["0/2 INFO unset /opt:/usr/lib 1", "1/2 INFO unset /opt:/usr/lib 1"];
    assert_eq!(outcome.sorted_lines(), expected);
}

#[test]
fn a_signal_to_launch_reaches_the_backend() {
    // A child that the shell has only just forked still has the trap, and would lose a SIGTERM.
    let script = "trap 'kill -KILL $!; echo stopped; exit' TERM; sleep 600 & echo ready; wait";
    for (signal, code) in [(Signal::TERM, 143), (Signal::INT, 130)] {
        let workdir = Workdir::new();
        let mut job =
            Running::start(workdir.command("--direct --nproc-per-node 2 sh -c").arg(script));
        job.wait_for_count("ready", 2);
        job.signal(signal);
        assert_eq!(job.finish().exits(code).stdout.matches("stopped").count(), 2);
    }
}

#[test]
fn options_that_need_an_agent_are_refused_by_name() {
    let workdir = Workdir::new();
    for option in [
        "--grace 30s",
        "--start-timeout 1",
        "--host-timeout 1",
        "--hang-timeout 1",
        "--hang-timeout auto",
        "--progress step",
        "--warm",
        "--metrics 0",
        "--on-event true",
        "--timeout 1",
        "--max-restarts 1",
        "--restart-backoff 1m",
        "--no-restart-on 2",
        "--store",
        "--detach",
        "--name a",
        "--prefix a",
        "--show 0",
        "--stdin 0",
        "--log-dir logs",
        "--json",
        "--setup true",
        "--sync",
        "--bind cores",
        "--framework jax",
        "--interface lo",
        "--nproc-per-node auto",
        "--nproc-per-node gpu",
        "--num-nodes 1:2",
        "--include localhost:0",
        "--join localhost:1 --num-nodes 1",
    ] {
        let outcome = workdir.launch(&format!("--direct {option} touch ran")).exits(2);
        outcome.says(option.split(' ').next().unwrap()).says("cannot be used with --direct");
    }
    assert!(!workdir.path("ran").exists());
}

#[test]
fn a_dry_run_shows_what_the_backend_sets_and_no_forwarded_value() {
    let workdir = Workdir::new().with("NCCL_SECRET=hunter2");
    let plan = workdir.plan("--direct --hosts a:1,b:1 x");
    assert_eq!(plan.values("MASTER_ADDR"), "a a");
    assert_eq!(plan.values("OMP_NUM_THREADS"), "- -");
    let text = plan.0.to_string();
    assert!(text.contains("<NCCL_SECRET>") && !text.contains("hunter2"), "{text}");
}

#[test]
fn each_rank_of_a_shell_command_has_a_shell_of_its_own() {
    let workdir = Workdir::new();
    workdir.write("bin/ssh", "#!/bin/sh\nfor last; do :; done\n[ \"$last\" = -V ] && echo OpenSSH_9.2 || exec sh -c \"$last\"\n");
    let outcome =
        workdir.launch("--direct --launcher ssh --hosts a:3 /bin/sh -c 'echo $$ $0' sh").success();
    let mut lines = outcome.sorted_lines();
    lines.dedup();
    assert!(lines.len() == 3 && lines.iter().all(|line| line.ends_with(" sh")), "{outcome}");
}
