//! `launch status` and `launch restart`. The modules test the other ways to watch a job.

mod hooks;
mod logs;
mod metrics;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use launch_fixtures::testbed::Backend;
use launch_fixtures::{Running, released_launch, run, wait_until};
use serde_json::{Value, json};

use crate::joining::Meeting;
use crate::site::Site;
use crate::terminal::Terminal;

const JOBS: &str = ".local/state/launch/jobs";
const WATCHED: &str = r"--name it --progress 'step (\d+)' --max-restarts 1 --restart-backoff 0";
/// Rank 1 fails once. The ranks then count steps until there is a file `done`.
const FAILS_ONCE: &str = r#"if [ $RANK = 1 ] && mkdir failed 2>/dev/null; then echo hunter2 >&2; exit 7; fi
    n=0; until [ -e done ]; do n=$((n + 1)); echo "step $n"; sleep 0.05; done"#;

fn status(site: &Site) -> Value {
    serde_json::from_str(&run(&mut site.bare("status it --json")).success().stdout).unwrap()
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

/// Detaches a job of three ranks, and waits until those of its second attempt have been measured.
fn second_attempt(site: &Site, options: &str) -> (Value, launch_fixtures::Outcome) {
    let options = format!("--detach --nproc-per-node 3 {WATCHED} {options}");
    let started = site.run(&options, FAILS_ONCE).success();
    let mut seen = Value::Null;
    wait_until("the ranks' measurements", || {
        seen = status(site);
        let is_measured = |rank: &Value| {
            ["step", "cpu_percent", "rss_bytes"].iter().all(|key| rank[key].is_number())
        };
        let ranks = seen["ranks"].as_array().unwrap();
        seen["attempts"][1].is_object() && ranks.iter().filter(|it| is_measured(it)).count() == 3
    });
    (seen, started)
}

#[test]
fn status_shows_the_attempts_and_ranks_of_a_running_job_and_then_how_it_ended() {
    let site = Site::here();
    let (running, started) = second_attempt(&site, "");
    assert_eq!(running["id"], started.stdout.trim());
    let top = ["version", "name", "state", "exit_code", "incomplete"].map(|key| &running[key]);
    assert_eq!(json!(top), json!([1, "it", "running", null, null]));
    assert_eq!(column(&running["attempts"], "outcome"), json!(["failed", null]));
    assert_eq!(column(&running["attempts"], "culprit_rank"), json!([1, null]));
    assert_eq!(column(&running["ranks"], "rank"), json!([0, 1, 2]));
    assert_eq!(column(&running["ranks"], "slow"), json!([false, false, false]));
    let text = run(&mut site.bare("status it")).success().stdout;
    for expected in ["(it) has been running", "goodput", "exited with code 7\n", " STEP ", " MEM "]
    {
        assert!(text.contains(expected), "{expected}: {text}");
    }

    let mut watch = Running::start(&mut site.bare("status --watch --json it"));
    watch.wait_for("\n");
    run(&mut site.bare("stop it")).success();
    let watched = watch.finish().success().stdout;
    let ended: Value = serde_json::from_str(watched.lines().last().unwrap()).unwrap();
    assert_eq!(ended, status(&site));
    assert_eq!(
        json!([ended["state"], ended["exit_code"], ended["ranks"]]),
        json!(["ended", 143, []])
    );
    assert_eq!(column(&ended["attempts"], "reason"), json!([null, "stop"]));
    assert!((0.0..=1.0).contains(&ended["goodput"].as_f64().unwrap()));
    site.assert_idle();
}

#[test]
fn a_job_without_logs_keeps_its_attempts_but_none_of_its_output() {
    let site = Site::here();
    site.run("--name it --max-restarts 1 --restart-backoff 0", "echo hunter2 >&2; exit 7").exits(7);
    let ended = status(&site);
    assert_eq!(column(&ended["attempts"], "exit_code"), json!([7, 7]));
    assert_eq!(ended["goodput"], Value::Null);
    run(site.command("grep").args(["-r", "hunter2", JOBS])).exits(1);
}

#[test]
fn another_host_sees_the_attempts_and_is_told_where_the_ranks_can_be_seen() {
    let site = Site::here();
    let (_, started) = second_attempt(&site, "");
    let (folder, far) = (site.path(JOBS).join(started.stdout.trim()), Site::here());
    wait_until("the record", || {
        fs::read_to_string(folder.join("attempts")).unwrap().contains(r#"{"number":1"#)
    });
    let copy = format!("{JOBS}/0a1b2c3d");
    let record = json!({"version": 1, "id": "0a1b2c3d", "name": "it", "head": "far", "ranks": 3});
    far.write(&format!("{copy}/record.json"), &record.to_string());
    fs::copy(folder.join("attempts"), far.path(&copy).join("attempts")).unwrap();
    run(&mut site.bare("stop it")).success();

    let seen = status(&far);
    assert_eq!(json!([seen["state"], seen["ranks"]]), json!(["elsewhere", []]));
    assert_eq!(column(&seen["attempts"], "outcome"), json!(["failed", null]));
    assert!(seen["incomplete"].as_str().unwrap().contains("its head is on far"));
    run(&mut far.bare("restart it")).exits(2).says("was started on far");
}

#[test]
fn watching_redraws_in_place_and_follows_the_terminals_width() {
    let site = Site::here();
    second_attempt(&site, "");
    let mut watch = site.bare("status --watch it");
    watch.env("TERM", "xterm");
    let terminal = Terminal::start(watch, 80);
    wait_until("the table", || terminal.text().contains("exited with code 7"));
    terminal.resize(50);
    wait_until("a narrow table", || terminal.text().contains('…'));
    site.write("done", "");
    wait_until("the end", || {
        let text = terminal.text();
        text.starts_with("job ") && text.contains("exited 0 after") && !text.contains("RANKS")
    });
    assert_eq!(terminal.text().matches("ATTEMPT").count(), 1);
}

#[test]
fn restart_runs_todays_code_and_uses_no_restart() {
    let site = Site::here();
    site.write("train", "#!/bin/sh\necho old; exec sleep 1000");
    let mut job = Running::start(&mut site.launch("--name it --nproc-per-node 2 ./train"));
    job.wait_for_count("old", 2);
    site.write("train", "#!/bin/sh\necho new; exec sleep 1000");
    run(&mut site.bare("restart it")).success().says("has restarted: attempt 1 runs on");
    run(&mut site.bare("restart it")).success().says("attempt 2");
    job.wait_for_count("new", 2);
    assert_eq!(column(&status(&site)["attempts"], "reason"), json!(["restart", "restart", null]));

    fs::remove_file(site.path("train")).unwrap();
    run(&mut site.bare("restart it")).exits(125).says("has not restarted").says("train");
    let outcome = job.finish().exits(127).says("restarting as asked");
    assert!(!outcome.stderr.contains("Ctrl-C"), "{outcome}");
    run(&mut site.bare("restart it")).exits(2).says("is not running");
    site.assert_idle();
}

fn a_restart_copies_the_edits_on(site: &Site) {
    let train = |version| {
        format!(
            "#!/bin/sh\nmkdir -p data; touch data/saved\necho {version} $(find . -type f | sort)\nexec sleep 1000"
        )
    };
    site.write("code/train", &train("first"));
    site.write("code/data/old", "");
    let line = "--name it --hosts node0:1,node1:1 --sync --cwd code ./train";
    let mut job = Running::start(&mut site.launch(line));
    job.wait_for_count("first ./data/old ./data/saved ./train", 2);

    site.write("code/train", &train("second"));
    site.write("code/new/large", &"x".repeat(20 << 20));
    fs::remove_dir_all(site.path("code/data")).unwrap();
    run(&mut site.bare("restart it")).success();
    job.wait_for_count("second ./data/saved ./new/large ./train", 2);

    fs::remove_dir_all(site.path("code/new")).unwrap();
    site.write("code/new", "");
    run(&mut site.bare("restart it")).success();
    job.wait_for_count("second ./data/saved ./new ./train", 2);
    run(&mut site.bare("stop it")).success();
}

#[test]
fn a_restart_copies_the_edits_of_a_synced_job_and_keeps_what_its_ranks_saved() {
    a_restart_copies_the_edits_on(&Site::here());
}

crate::on_each_backend!(a_restart_copies_the_edits: ssh Ssh, mpich Mpich);
fn a_restart_copies_the_edits(backend: Backend) {
    a_restart_copies_the_edits_on(&Site::up(backend, 2));
}

#[test]
fn a_job_whose_ranks_have_not_started_is_not_restarted() {
    let site = Site::here();
    let job =
        site.start("--name it --setup 'touch began; until [ -e go ]; do sleep 0.05; done'", ":");
    wait_until("the set-up", || site.path("began").exists());
    assert_eq!(status(&site)["state"], "starting");
    run(&mut site.bare("restart it")).exits(125).says("its ranks have not started yet");
    site.write("go", "");
    job.finish().success();
    assert_eq!(column(&status(&site)["attempts"], "outcome"), json!(["succeeded"]));
}

#[test]
fn any_instance_of_a_joined_job_can_restart_it() {
    let (meeting, script) = (Meeting::new(), "echo up; exec sleep 1000");
    let site = &meeting.site;
    let mut head = meeting.lead(&mut meeting.command("--num-nodes 2", script));
    let member = run(&mut meeting.command("--num-nodes 2 --detach", script)).success().stdout;
    head.wait_for("up");
    run(&mut site.bare(&format!("restart {member}"))).success().says("attempt 1");
    head.wait_for_count("up", 2);
    run(&mut site.bare(&format!("stop {member}"))).success();
    head.finish();
    site.assert_idle();
}

#[test]
fn stacks_end_with_the_verdict() {
    let site = Site::here();
    let script = "if [ $RANK = 1 ]; then kill -STOP $$; fi; exec sleep 1000";
    site.run("--detach --name it --nproc-per-node 3 --grace 0", script).success();
    wait_until("a verdict", || {
        let stacks = run(&mut site.bare("stacks it")).success().stdout;
        stacks.lines().last().is_some_and(|line| line.starts_with("verdict: rank 1 on"))
    });
    run(&mut site.bare("stop it")).success();
}

#[test]
fn a_program_named_status_or_restart_still_runs() {
    let site = Site::here();
    for name in ["status", "restart"] {
        run(&mut site.bare(&format!("{name} it"))).exits(2).says("there is no job");
        site.write(&format!("bin/{name}"), "#!/bin/sh\necho \"own $1\"");
        let path = format!("{}:/usr/bin:/bin", site.path("bin").display());
        let outcome = run(site.bare(&format!("{name} it")).env("PATH", path)).success();
        assert_eq!(outcome.stdout, "own it\n");
    }
}

#[test]
fn a_head_that_refuses_the_new_requests_is_called_older() {
    let site = Site::here();
    let record = json!({"version": 1, "id": "a", "name": "it", "ranks": 1});
    site.write(&format!("{JOBS}/a/record.json"), &record.to_string());
    let listener = UnixListener::bind(site.path(JOBS).join("a/socket")).unwrap();
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            for line in BufReader::new(&connection).lines().map_while(Result::ok) {
                let reply = match serde_json::from_str::<Value>(&line).unwrap()["request"].as_str()
                {
                    Some("status") => json!({"status": {}}),
                    Some("stacks") => json!({"stacks": []}),
                    _ => json!({"error": "unknown variant"}),
                };
                writeln!(&connection, "{reply}").unwrap();
            }
        }
    });
    assert_is_older(&site);
    run(&mut site.bare("stacks it")).success().says("no rank is running");
}

#[test]
#[ignore = "needs the released binary, which fixtures/build-released makes"]
fn the_last_release_has_a_status_cannot_restart_and_reads_todays_logs() {
    let site = Site::here();
    let released = |line: &str| {
        run(site.command(released_launch().to_str().unwrap()).args(line.split(' '))).success()
    };
    released("--detach --name it sleep 1000");
    assert_is_older(&site);
    run(&mut site.bare("stop it")).success();
    assert_eq!(column(&status(&site)["attempts"], "outcome"), json!(["cancelled"]));

    site.run("--name new --log-dir logs --nproc-per-node 2", "echo a; echo b").success();
    assert_eq!(released("logs new").stdout, run(&mut site.bare("logs new")).success().stdout);
}

fn assert_is_older(site: &Site) {
    let seen = status(site);
    assert_eq!(seen["state"], "running");
    assert!(seen["incomplete"].as_str().unwrap().contains("older release"), "{seen}");
    run(&mut site.bare("restart it")).exits(2).says("an older release of launch started it");
}
