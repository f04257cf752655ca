//! `--on-event`.

use std::fs;

use launch_fixtures::{Signal, run, wait_until};
use serde_json::{Value, json};

use super::{FAILS_ONCE, WATCHED, column};
use crate::joining::Meeting;
use crate::site::Site;

const KEEP: &str = "--on-event 'cat >>events'";

/// The events that the hook has kept, once it has had the last.
fn events(site: &Site) -> Value {
    let mut events: Vec<Value> = Vec::new();
    wait_until("the hook for the end", || {
        let text = fs::read_to_string(site.path("events")).unwrap_or_default();
        events = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        events.sort_by_key(|event| event["sequence"].as_u64());
        events.last().is_some_and(|it| it["event"] == "end" && it["sequence"] == events.len() - 1)
    });
    events.into()
}

#[test]
fn a_detached_job_runs_its_hook_at_each_start_failure_restart_and_end() {
    let site = Site::here();
    let (_, started) = super::second_attempt(&site, KEEP);
    site.write("done", "");
    let events = events(&site);
    assert_eq!(column(&events, "event"), json!(["start", "failure", "restart", "start", "end"]));
    assert_eq!(column(&column(&events, "attempt"), "number"), json!([0, 0, 0, 1, 1]));
    assert_eq!(column(&events, "exit_code"), json!([null, null, null, null, 0]));
    assert_eq!(events[1]["attempt"]["culprit_rank"], 1);
    assert_eq!(events[1]["id"], started.stdout.trim());
    assert!(events[1]["text"].as_str().unwrap().starts_with("job it: rank 1 on"));
    site.assert_idle();
}

#[test]
fn an_event_is_data_and_the_hook_may_come_from_the_settings() {
    let site = Site::here();
    site.write("launch.toml", "on-event = 'cat >>events'");
    run(site.launch("").arg("./'\"$(touch ran)`touch ran`")).exits(127);
    let events = events(&site);
    assert_eq!(column(&events, "event"), json!(["failure", "end"]));
    assert!(events[0]["text"].as_str().unwrap().contains("$(touch ran)"), "{events}");
    assert!(!site.path("ran").exists());
}

#[test]
fn hooks_that_do_not_end_hold_up_neither_the_job_nor_its_reader_and_all_get_to_run() {
    let site = Site::here();
    let hook = "--on-event 'until [ -e go ]; do sleep 0.05; done; cat >>events'";
    let mut job = site.start(&format!("--nproc-per-node 2 {WATCHED} {hook}"), FAILS_ONCE);
    job.wait_for("attempt 1:");
    job.signal(Signal::TERM);
    job.finish().exits(143);
    site.write("go", "");
    assert_eq!(
        column(&events(&site), "event"),
        json!(["start", "failure", "restart", "start", "end"])
    );
    site.assert_idle();
}

#[test]
fn a_hook_that_fails_gives_a_warning_and_changes_nothing() {
    let site = Site::here();
    let hook = "--on-event 'echo noise; echo no route >&2; exit 9'";
    let mut job = site.start(hook, "until [ -e go ]; do sleep 0.05; done; echo out");
    job.wait_for("warning: the --on-event command failed at the start: exit code 9: no route");
    site.write("go", "");
    assert_eq!(job.finish().success().stdout, "out\n");
}

#[test]
fn only_the_head_of_a_joined_job_runs_the_hook() {
    let (meeting, options) = (Meeting::new(), format!("--num-nodes 2 {KEEP}"));
    let script = "touch up$RANK; until [ -e up0 -a -e up1 ]; do sleep 0.05; done";
    let head = meeting.lead(&mut meeting.command(&options, script));
    meeting.start(&options, script).finish().success();
    head.finish().success();
    assert_eq!(column(&events(&meeting.site), "event"), json!(["start", "end"]));
}
