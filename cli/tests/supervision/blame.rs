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
