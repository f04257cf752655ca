//! Choosing what `launch logs` shows.

use std::time::{Duration, SystemTime};

use launch_fixtures::{Outcome, Running, run};

use crate::site::Site;

fn logs(site: &Site, options: &str) -> Outcome {
    run(&mut site.bare(&format!("logs {options} it")))
}

/// A job of one rank, whose two attempts write two lines each.
fn restarted() -> Site {
    let site = Site::here();
    let script = "mkdir failed 2>/dev/null && { printf 'a\\nb\\n'; exit 7; }; printf 'c\\nd\\n'";
    site.run("--name it --log-dir logs --max-restarts 1 --restart-backoff 0", script).success();
    site
}

#[test]
fn attempts_are_marked_on_stderr_and_can_be_chosen() {
    let site = restarted();
    let all = logs(&site, "").success().says("--- attempt 0, from 2").says("--- attempt 1, from 2");
    assert_eq!(all.stdout, "a\nb\nc\nd\n");
    let merged = run(site.command("sh").args(["-c", r#""$0" logs it 2>&1"#, crate::LAUNCH])).stdout;
    assert!(merged.contains("\nb\n--- attempt 1") && merged.contains(" ---\nc\n"), "{merged}");
    let first = logs(&site, "--attempt 0").success().says("exited with code 7");
    assert_eq!(first.stdout, "a\nb\n");
    assert_eq!(logs(&site, "--attempt 1").success().stdout, "c\nd\n");
    logs(&site, "--attempt 2").exits(2).says("has no attempt 2").says("its latest is 1");
}

#[test]
fn the_heads_messages_stand_between_the_attempts_and_are_dated() {
    let site = Site::here();
    let script = "mkdir failed 2>/dev/null && { echo a; exit 7; }; echo b";
    site.run("--name it --detach --max-restarts 1 --restart-backoff 0.1", script).success();
    logs(&site, "-f").success();
    let mut shell = site.command("sh");
    let merged = run(shell.args(["-c", r#""$0" logs -t it 2>&1"#, crate::LAUNCH])).stdout;
    let place = |text: &str| merged.find(text).unwrap_or_else(|| panic!("no {text}: {merged}"));
    assert!(["Z a\n", "Z launch: restarting: ", "Z b\n"].map(place).is_sorted(), "{merged}");
    assert!(logs(&site, "").stderr.contains("\nlaunch: restarting: "));
}

#[test]
fn a_tail_is_of_what_is_chosen() {
    let site = restarted();
    for (options, expected) in [
        ("--tail 0", ""),
        ("--tail 3", "b\nc\nd\n"),
        ("--tail 99", "a\nb\nc\nd\n"),
        ("--tail 1 --attempt 0", "b\n"),
        ("--tail 1 --show 5", ""),
    ] {
        assert_eq!(logs(&site, options).success().stdout, expected, "{options}");
    }
}

#[test]
fn a_tail_can_be_followed_with_the_time_of_each_line() {
    let (site, began) = (Site::here(), SystemTime::now() - Duration::from_millis(1));
    let script =
        "[ $RANK = 1 ] || exit 0; printf 'a\\nb\\n'; until [ -e go ]; do sleep 0.02; done; echo c";
    let mut job = site.start("--name it --log-dir logs --nproc-per-node 2", script);
    job.wait_for("b\n");
    launch_fixtures::wait_until("the log", || logs(&site, "").stdout.ends_with("b\n"));
    let mut following = Running::start(&mut site.bare("logs -f --tail 1 --timestamps it"));
    following.wait_for("b\n");
    let between = SystemTime::now();
    site.write("go", "");
    job.finish().success();
    let outcome = following.finish().success();
    assert!(!outcome.stderr.contains("attempt"), "{outcome}");
    let lines = Vec::from_iter(outcome.stdout.lines().map(|line| line.split_once(' ').unwrap()));
    let [(first, b), (second, c)] = lines[..] else { panic!("{outcome}") };
    assert!(b.starts_with('[') && b.ends_with(":1] b") && c.ends_with(":1] c"), "{outcome}");
    let [first, second] = [first, second].map(|time| humantime::parse_rfc3339(time).unwrap());
    assert!([began, first, between, second + Duration::from_millis(1)].is_sorted(), "{outcome}");
}
