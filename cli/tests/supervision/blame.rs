//! The report names the rank at fault.

use launch_fixtures::{Running, run};

use crate::site::{Site, report};

#[test]
fn the_report_is_a_few_lines() {
    let script = "[ $RANK = 1 ] && { echo 'disk full' >&2; exit 7; }; exec sleep 1000";
    let outcome = Site::here().run("--nproc-per-node 4 --show 0", script).exits(7);
    insta::assert_snapshot!(outcome.stderr, @r"
    error: rank 1 on localhost exited with code 7
        disk full
    the others only followed: ranks 0,2-3 stopped
    ");
}

#[test]
fn a_rank_that_dies_without_a_word_is_blamed_and_not_its_noisy_peers() {
    let site = Site::here();
    // The peers are gone before the culprit is.
    let script = r#"if [ $RANK != 2 ]; then echo $$ >pid$RANK; echo 'Connection reset by peer' >&2; exit 1; fi
        for peer in 0 1; do until [ -s pid$peer ] && ! kill -0 $(cat pid$peer) 2>/dev/null; do sleep 0.01; done; done
        kill -KILL $$"#;
    let outcome = site.run("--nproc-per-node 3 --json", script).exits(137).says("out of memory");
    let attempt = &report(&outcome)["attempts"][0];
    assert_eq!(attempt["culprit"]["rank"], 2);
    assert_eq!(attempt["followers"], serde_json::json!([0, 1]));
}

#[test]
fn a_rank_that_exits_0_is_blamed_only_if_its_peers_needed_it() {
    let site = Site::here();
    let leave_then = |error: &str| {
        format!(
            r#"[ $RANK = 1 ] && {{ echo $$ >pid; exit 0; }}
            until [ -s pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done
            rm pid; echo '{error}' >&2; exit 3"#
        )
    };
    let options = "--nproc-per-node 2 --show 1 --grace 1";
    let outcome = site.run(options, &leave_then("[gloo] Connection closed by peer")).exits(3);
    insta::assert_snapshot!(outcome.stderr, @r"
    error: rank 1 on localhost exited with code 0 while its peers still needed it
    as a result, rank 0 on localhost exited with code 3
        [gloo] Connection closed by peer
    the others only followed: rank 0 failed after it
    hint: every rank must make the same collectives: check for uneven shards
    ");
    let unrelated = leave_then("upload: Connection reset by peer");
    site.run(options, &unrelated).exits(3).says("error: rank 0 on localhost exited with code 3");
}

#[test]
fn a_debugger_with_no_input_gets_a_hint() {
    let site = Site::here();
    site.write("debug.py", "import bdb\nraise bdb.BdbQuit\n");
    let mut launch = site.launch("python3 debug.py");
    run(launch.env("PATH", std::env::var_os("PATH").unwrap())).exits(1).says("pass --stdin");
}

#[test]
fn time_limits_give_124() {
    let site = Site::here();
    site.run("--timeout 200ms", "while echo on; do sleep 0.01; done").exits(124).says("--timeout");
    site.run("--hang-timeout 200ms", "exec sleep 1000").exits(124).says("no rank has written");
    site.assert_idle();
}

#[test]
fn a_hang_shows_the_odd_rank_first_without_py_spy() {
    let site = Site::here();
    site.write(
        "hang.py",
        "import os, time\n\
         def astray(): time.sleep(1000)\n\
         def waiting(): time.sleep(1000)\n\
         print('up')\n\
         astray() if os.environ['RANK'] == '1' else waiting()\n",
    );
    // Python may be slow to start, so something else writes until all are up.
    let script =
        "(until [ -e all-up ]; do echo starting; sleep 0.2; done) & exec python3 -u hang.py";
    let mut launch = site.launch("--nproc-per-node 3 --hang-timeout 3 --json sh -c");
    let mut job = Running::start(launch.arg(script).env("PATH", std::env::var_os("PATH").unwrap()));
    job.wait_for_count("] up", 3);
    site.write("all-up", "");
    let outcome = job.finish().exits(124);
    let stacks = &report(&outcome)["attempts"][0]["stacks"];
    assert_eq!(
        (&stacks[0]["ranks"], &stacks[1]["ranks"]),
        (&[1].into(), &[0, 2].into()),
        "{outcome}"
    );
    assert!(stacks[0]["stack"].as_str().unwrap().contains("astray"));
}

#[test]
fn a_program_that_cannot_be_executed_is_not_restarted() {
    let site = Site::here();
    site.write("windows.sh", "#!/bin/sh\r\necho hi\r\n");
    let outcome = run(&mut site.launch("--max-restarts 3 --json ./windows.sh"))
        .exits(126)
        .says("line ending");
    assert_eq!(report(&outcome)["attempts"].as_array().unwrap().len(), 1);
}
