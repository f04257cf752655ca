//! Detached jobs, and `ps`, `logs`, `stacks` and `stop`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Process};
use launch_fixtures::{Running, Signal, released_launch, run, wait_until};
use serde_json::Value;

use crate::LAUNCH;
use crate::site::Site;

const TRAINER: &str = "import os, time\n\
    def astray(): time.sleep(1000)\n\
    def waiting(): time.sleep(1000)\n\
    print('up')\n\
    while not os.path.exists('go'): time.sleep(0.01)\n\
    print('on')\n\
    astray() if os.environ['RANK'] == '1' else waiting()\n";

pub fn listed(site: &Site) -> Vec<Value> {
    serde_json::from_str(&run(&mut site.bare("ps --json")).success().stdout).unwrap()
}

/// The report of the job is to say that it was stopped by `stopper`.
fn work_on_the_job_named_big(site: &Site, stopper: &str) {
    let mut logs = Running::start(&mut site.bare("logs -f --show 1 big"));
    logs.wait_for(":1] up");
    site.write("go", "");
    logs.wait_for(":1] on");
    let id = listed(site)[0]["id"].as_str().unwrap().to_owned();
    let table = run(&mut site.bare("ps")).success().stdout;
    assert!(table.contains(&format!("{id}  big   running")), "{table}");

    wait_until("the odd rank to come first", || {
        let stacks = run(&mut site.bare(&format!("stacks {}", &id[..4]))).success().stdout;
        stacks.starts_with("rank 1 on")
            && stacks.contains("astray")
            && stacks.contains("\nranks 0,2 on")
    });
    run(&mut site.bare("stop big")).success();
    let logs = logs.finish().success().says(&format!("stopped by {stopper}"));
    assert_eq!(logs.stdout.lines().count(), 2);
    assert_eq!(listed(site)[0]["exit_code"], 143);
    assert_eq!(run(&mut site.bare("logs big")).success().stdout.lines().count(), 6);
    run(&mut site.bare("stop big")).exits(2).says("is not running");
    site.assert_idle();
}

#[test]
fn a_detached_job_can_be_listed_followed_examined_and_stopped() {
    let site = Site::here();
    site.write("train.py", TRAINER);
    let mut launch =
        site.launch("--detach --name big --nproc-per-node 3 --env KEY=secret train.py secret");
    let id = run(launch.env("PATH", std::env::var_os("PATH").unwrap())).success().stdout;
    let folder = site.path(".local/state/launch/jobs").join(id.trim());
    assert_eq!(fs::metadata(&folder).unwrap().permissions().mode() & 0o777, 0o700);
    assert!(!fs::read_to_string(folder.join("record.json")).unwrap().contains("secret"));
    work_on_the_job_named_big(&site, "launch stop");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_detached_job_outlives_its_terminal() {
    let site = Site::up(Backend::Ssh, 2);
    site.write("train.py", TRAINER);
    let line = format!(
        "{LAUNCH} --detach --name big --hosts node0:2,node1:1 train.py; touch back; sleep 1000"
    );
    let tmux = |words: &[&str]| {
        run(site.command("tmux").args(["-S", "/tmp/terminal"]).args(words)).success()
    };
    tmux(&["new-session", "-d", &line]);
    wait_until("launch to return", || site.path("back").exists());
    tmux(&["kill-server"]);
    work_on_the_job_named_big(&site, "launch stop");
}

#[test]
#[ignore = "needs the released binary, which fixtures/build-released makes"]
fn a_job_that_the_last_release_started_can_be_followed_examined_and_stopped() {
    let site = Site::here();
    site.write("train.py", TRAINER);
    let mut launch = site.command(released_launch().to_str().unwrap());
    launch.args(["--detach", "--name", "big", "--nproc-per-node", "3", "train.py"]);
    run(launch.env("PATH", std::env::var_os("PATH").unwrap())).success();
    work_on_the_job_named_big(&site, "SIGTERM");
}

#[test]
fn a_job_whose_stdout_is_blocked_gives_its_stacks_and_can_be_stopped() {
    let site = Site::here();
    site.write("flood.py", "def flood():\n while True: print('x' * 1000)\nflood()\n");
    // The reader takes nothing from its pipe, and exits when the test's stdin closes.
    let line = format!(
        "exec 3<&0; {LAUNCH} --name big --hang-timeout 1000 flood.py </dev/null | cat 4<&0 <&3"
    );
    let mut shell = site.command("sh");
    let mut job =
        Running::start(shell.args(["-c", &line]).env("PATH", std::env::var_os("PATH").unwrap()));
    let is_blocked = |process: &Process| {
        let waits_in = fs::read_to_string(format!("/proc/{}/wchan", process.pid));
        process.command.ends_with("flood.py") && waits_in.is_ok_and(|it| it.contains("pipe_write"))
    };
    wait_until("the rank to block", || site.processes().iter().any(is_blocked));

    let stacks = run(&mut site.bare("stacks big")).success().stdout;
    assert!(stacks.contains("in flood"), "{stacks}");
    assert_eq!(listed(&site)[0]["state"], "running");
    run(&mut site.bare("stop big")).success();
    job.wait_for("stopped by launch stop");
    assert_eq!(listed(&site)[0]["exit_code"], 143);
}

#[test]
fn the_socket_answers_each_line_of_json_with_one() {
    let site = Site::here();
    let mut job = site.start("--nproc-per-node 2", "echo up; exec sleep 1000");
    job.wait_for_count("up", 2);
    wait_until("the record", || listed(&site)[0]["state"] == "running");
    let folder =
        site.path(".local/state/launch/jobs").join(listed(&site)[0]["id"].as_str().unwrap());
    let socket = UnixStream::connect(folder.join("socket")).unwrap();
    let mut replies = BufReader::new(&socket).lines();
    let mut ask = |request: &str| {
        writeln!(&socket, "{request}").unwrap();
        serde_json::from_str::<Value>(&replies.next().unwrap().unwrap()).unwrap()
    };
    assert!(ask(r#"{"request": "dance"}"#)["error"].as_str().unwrap().contains("dance"));
    let status = &ask(r#"{"request": "status"}"#)["status"];
    assert_eq!((&status["phase"], &status["ranks"]), (&"running".into(), &2.into()));
    job.signal(Signal::TERM);
    job.finish().exits(143);
}

#[test]
fn a_job_that_cannot_start_says_so_and_does_not_detach() {
    let outcome =
        run(&mut Site::here().launch("--detach ./absent")).exits(127).says("absent does not exist");
    assert_eq!(outcome.stdout, "");
}

#[test]
fn sync_is_suggested_for_a_missing_script_and_not_for_a_missing_python() {
    let site = Site::here();
    run(&mut site.launch("--python /bin/sh absent.py")).exits(127).says("--sync");
    let outcome = run(&mut site.launch("--python /absent absent.py")).exits(127);
    assert!(!outcome.says("/absent does not exist").stderr.contains("--sync"));
}

#[test]
fn the_record_of_a_killed_head_leads_nowhere() {
    let site = Site::here();
    let mut job = site.start("--name doomed", "echo up; exec sleep 1000");
    job.wait_for("up");
    job.signal(Signal::KILL);
    job.finish();
    assert_eq!(listed(&site)[0]["state"], "lost");
    run(&mut site.bare("stop doomed")).exits(2).says("is not running");
    run(&mut site.bare("logs doomed")).exits(2).says("has no logs");
    run(&mut site.bare("stop nobody")).exits(2).says("launch ps");
}

#[test]
fn the_logs_of_a_job_in_the_foreground_end_with_its_report() {
    let site = Site::here();
    site.run("--log-dir logs --name front", "echo out; exit 7").exits(7);
    let logs = run(&mut site.bare("logs front")).success().says("exited with code 7");
    assert_eq!(logs.stdout, "out\n");
}

#[test]
fn the_job_that_ended_last_is_listed_however_early_it_began() {
    let site = Site::here();
    run(&mut site.launch("--detach --name week sleep 1000")).success();
    for _ in 0..10 {
        run(&mut site.launch("true")).success();
    }
    run(&mut site.bare("stop week")).success();
    let jobs = listed(&site);
    assert_eq!((jobs.len(), &jobs[0]["name"]), (10, &"week".into()));
}

#[test]
fn a_name_that_is_in_use_gives_a_warning_and_stop_takes_several_jobs() {
    let site = Site::here();
    let start = || run(&mut site.launch("--detach --name srv sleep 1000")).success();
    let (first, second) = (start(), start());
    assert!(!first.stderr.contains("warning"), "{first}");
    let first = first.says("`launch stop srv`");
    let first = first.stdout.trim();
    let advice = format!("`launch stop {}`", second.stdout.trim());
    let second =
        second.says(&advice).says(&format!("warning: job {first} is already running")).stdout;
    run(&mut site.bare("stop srv")).exits(2).says(first).says("takes several");

    let outcome = run(&mut site.bare(&format!("stop {first} nobody {second} {first}")));
    assert_eq!(outcome.exits(2).says("no job \"nobody\"").stderr.matches("error").count(), 1);
    assert!(listed(&site).iter().all(|job| job["exit_code"] == 143));
    assert!(!start().stderr.contains("warning"));
    run(&mut site.bare("stop srv")).success();
}

pub fn suspend(job: &Running, signal: Signal) {
    job.signal(signal);
    wait_until("the head to be suspended", || {
        let state = run(Command::new("ps").args(["-o", "state=", "-p", &job.pid().to_string()]));
        state.stdout.trim().starts_with('T')
    });
}

fn stop_while_suspended(launch: &str, signal: Signal) {
    let site = Site::here();
    let script = "trap 'echo saved; exit' TERM; echo up; while :; do sleep 1; done";
    let mut job = Running::start(site.command(launch).args(["--name", "it", "sh", "-c", script]));
    job.wait_for("up");
    suspend(&job, signal);
    run(&mut site.bare("stop it")).success();
    assert_eq!(job.finish().exits(143).stdout, "up\nsaved\n");
    site.assert_idle();
}

#[test]
fn a_suspended_job_can_be_stopped() {
    stop_while_suspended(LAUNCH, Signal::TSTP);
    stop_while_suspended(LAUNCH, Signal::STOP);
}

#[test]
#[ignore = "needs the released binary, which fixtures/build-released makes"]
fn a_suspended_job_of_the_last_release_can_be_stopped() {
    stop_while_suspended(released_launch().to_str().unwrap(), Signal::TSTP);
}
