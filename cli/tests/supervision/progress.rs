//! Progress, the account of the time, what ranks use, and restarts by hand.

use std::io::Read;
use std::process::Stdio;

use launch_fixtures::testbed::Backend;
use launch_fixtures::{Running, run, wait_until};
use serde_json::{Value, json};

use crate::site::{Site, report};

const STEP: &str = r"--progress 'step (\d+)'";

/// The status of the job named `job`, once `is_wanted`.
#[track_caller]
fn status_when(site: &Site, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let mut status = Value::Null;
    wait_until("the status", || {
        let outcome = run(&mut site.bare("status --json job"));
        status = serde_json::from_str(&outcome.stdout).unwrap_or_default();
        is_wanted(&status)
    });
    status
}

fn of_attempts(report: &Value, field: &str) -> Value {
    report["attempts"].as_array().unwrap().iter().map(|it| it[field].clone()).collect()
}

#[test]
fn heartbeats_and_a_bar_that_stands_still_do_not_hide_a_hang() {
    let script = r"while :; do printf 'alive\n\rstep 7'; sleep 0.1; done";
    let outcome = Site::here().run(&format!("{STEP} --hang-timeout 2 --json"), script).exits(124);
    let attempt = &report(&outcome)["attempts"][0];
    assert_eq!(attempt["outcome"], "hung");
    assert!(attempt["time"]["detecting"].as_f64().unwrap() >= 2.0, "{attempt}");
}

#[test]
fn the_coloured_bar_of_a_hidden_rank_is_progress() {
    let script = r#"[ $RANK = 0 ] || for step in $(seq 50); do
        printf '\rstep \033[32m%d\033[0m' $step >&2; sleep 0.1; done"#;
    let options = format!("{STEP} --nproc-per-node 2 --show 0 --hang-timeout 4 --json");
    let outcome = Site::here().run(&options, script).success();
    assert!(!outcome.stderr.contains("step \x1b"), "{outcome}");
    assert!(report(&outcome)["goodput"].as_f64().unwrap() > 0.0, "{outcome}");
}

#[test]
fn a_reader_that_pauses_is_not_taken_for_a_hang() {
    let site = Site::here();
    let mut launch = site.launch(&format!("{STEP} --hang-timeout 3"));
    launch.args(["sh", "-c", "seq -f 'step %-200.0f' 20000"]);
    let mut job = launch.stdout(Stdio::piped()).spawn().unwrap();
    // The pause is the fault under test.
    std::thread::sleep(std::time::Duration::from_secs(5));
    let mut output = String::new();
    job.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert!(job.wait().unwrap().success());
    assert_eq!(output.lines().last().map(str::trim), Some("step 20000"));
}

#[test]
fn a_job_that_keeps_failing_at_one_step_is_not_restarted() {
    // The last line has no end, and comes too soon after the first to be reported by itself.
    let script = r#"echo step 1; printf "step $((LAUNCH_ATTEMPT < 2 ? 5 : 6))"; exit 3"#;
    let options =
        format!("{STEP} --hang-timeout auto --max-restarts 20 --restart-backoff 0 --json");
    let outcome = Site::here().run(&options, script).exits(3);
    let report: Value =
        serde_json::from_str(&outcome.stdout[outcome.stdout.find('{').unwrap()..]).unwrap();
    assert_eq!(of_attempts(&report, "number"), json!([0, 1, 2, 3, 4, 5]));
    assert_eq!(report["not_restarted"], "3 attempts in a row failed without passing step 6");
}

#[test]
fn the_report_counts_steps_that_are_made_again() {
    let script =
        "for step in $(seq $((4 + 4 * LAUNCH_ATTEMPT))); do echo step $step; sleep 0.1; done
        [ $LAUNCH_ATTEMPT = 1 ]";
    let report =
        report(&Site::here().run(&format!("{STEP} --max-restarts 1 --json"), script).success());
    let (mut useful, mut whole) = (0.0, 0.0);
    for attempt in report["attempts"].as_array().unwrap() {
        let part = |name: &str| attempt["time"][name].as_f64().unwrap();
        let all: f64 = attempt["time"].as_object().unwrap().keys().map(|name| part(name)).sum();
        assert!((all - part("waiting") - attempt["seconds"].as_f64().unwrap()).abs() < 1e-6);
        assert_eq!(part("repeating") > 0.0, attempt["number"] == 1, "{attempt}");
        (useful, whole) = (useful + part("useful"), whole + all);
    }
    assert!(useful > 0.0 && (report["goodput"].as_f64().unwrap() - useful / whole).abs() < 1e-6);
}

/// Rank 0 has a child that spins and one that grows, rank 1 is idle, and rank 2 is done.
const BUSY_IDLE_AND_DONE: &str = r#"case $RANK in
    0) (while :; do :; done) &
       (while :; do held=$held$(head -c 100000 /dev/zero | tr '\0' x); sleep 0.1; done) & wait ;;
    1) echo once; exec sleep 1000 ;;
    esac"#;

#[test]
fn the_status_of_any_job_has_what_each_rank_uses() {
    let check = |portable| {
        let site = Site::here();
        let mut launch = site.launch("--name job --nproc-per-node 3 --show 0");
        launch.env("LAUNCH_PORTABLE", portable).args(["sh", "-c", BUSY_IDLE_AND_DONE]);
        let job = Running::start(&mut launch);
        let status = status_when(&site, |status| {
            let [busy, idle] = [0, 1].map(|rank| &status["ranks"][rank]);
            busy["cpu_percent"].as_f64() > Some(5.0)
                && busy["rss_bytes_per_minute"].as_i64() > Some(1 << 20)
                && idle["cpu_percent"] == 0.0
                && idle["seconds_since_output"].as_f64() > Some(1.0)
        });
        let [busy, idle, done] = [0, 1, 2].map(|rank| &status["ranks"][rank]);
        assert!(busy["rss_bytes"].as_u64() > idle["rss_bytes"].as_u64(), "{status}");
        assert_eq!(done["exit_code"], 0);
        for unknown in [&busy["step"], &idle["gpu_percent"], &done["rss_bytes"], &status["goodput"]]
        {
            assert!(unknown.is_null(), "{status}");
        }
        run(&mut site.bare("stop job")).success();
        job.finish().exits(143);
    };
    // Each takes ten seconds, until there is a trend.
    std::thread::scope(|scope| {
        scope.spawn(|| check("1"));
        check("0");
    });
}

#[test]
fn the_status_notes_a_rank_that_is_stopped() {
    for portable in ["0", "1"] {
        let site = Site::here();
        let mut launch = site.launch("--name job --nproc-per-node 2 --grace 1");
        let script = "[ $RANK = 0 ] || kill -STOP $$; exec sleep 1000";
        let job =
            Running::start(launch.env("LAUNCH_PORTABLE", portable).args(["sh", "-c", script]));
        let status = status_when(&site, |status| status["ranks"][1]["stopped"] == true);
        assert_eq!(status["ranks"][0]["stopped"], false);
        wait_until("the note", || {
            let table = run(&mut site.bare("status job")).success().stdout;
            table.lines().any(|row| row.starts_with("1 ") && row.contains(" stopped"))
        });
        run(&mut site.bare("stop job")).success();
        job.finish().exits(143);
    }
}

#[test]
fn the_status_has_the_gpu_of_a_ranks_child_from_a_stand_in_for_the_driver() {
    let site = Site::here();
    site.write(
        "bin/nvidia-smi",
        "#!/bin/sh\ncase $1 in --query-gpu=*) echo GPU-a, 93 ;; *) cat apps ;; esac",
    );
    site.write("root/dev/nvidia0", "");
    let mut launch = site.launch(&format!("--name job {STEP}"));
    let path = format!("{}:/usr/bin:/bin", site.path("bin").display());
    launch.env("PATH", path).env("LAUNCH_SYSROOT", site.path("root"));
    let script = "sleep 1000 & echo GPU-a, $!, 2 >apps; echo step 1; sleep 0.1; echo step 2; wait";
    let mut job = Running::start(launch.args(["sh", "-c", script]));
    job.wait_for("step 2");
    let status = status_when(&site, |status| status["ranks"][0]["gpu_percent"] == 93.0);
    let rank = &status["ranks"][0];
    assert_eq!((&rank["gpu_memory_bytes"], &rank["step"]), (&json!(2 << 20), &json!(2)));
    assert!(status["goodput"].is_f64(), "{status}");
}

/// Each attempt holds a lock in a child, which the next can take only if that is gone.
const RUNS_THE_CODE: &str = r#"exec 9>lock$RANK; flock -n 9 || exit 9; sleep 1000 &
    echo $LAUNCH_ATTEMPT runs $(cat code); echo step $LAUNCH_ATTEMPT; wait"#;

fn restart_by_hand_on(site: &Site) -> Value {
    site.write("code", "old");
    let mut job =
        site.start(&format!("--name job --hosts node0:2,node1:1 {STEP} --json"), RUNS_THE_CODE);
    job.wait_for_count("0 runs old", 3);
    status_when(site, |status| status["ranks"][2]["step"] == 0 && status["state"] == "running");
    site.write("code", "new");
    run(&mut site.bare("restart job")).success();
    job.wait_for_count("1 runs new", 3);
    status_when(site, |status| (0..3).all(|rank| status["ranks"][rank]["step"] == 1));
    run(&mut site.bare("stop job")).success();
    let report = report(&job.finish().exits(143));
    assert_eq!(of_attempts(&report, "reason"), json!(["restart", "stop"]));
    let [first, second] = [0, 1].map(|number| &report["attempts"][number]);
    assert_eq!(first["hosts"], second["hosts"]);
    let times =
        [first, second].map(|it| ["started_ms", "ended_ms"].map(|at| it[at].as_i64().unwrap()));
    assert!(times.as_flattened().is_sorted() && times[0][0] < times[0][1], "{times:?}");
    site.assert_idle();
    report
}

#[test]
fn a_job_without_restarts_is_restarted_by_hand() {
    restart_by_hand_on(&Site::here());
}

crate::on_each_backend!(a_job_is_restarted_by_hand);
fn a_job_is_restarted_by_hand(backend: Backend) {
    let report = restart_by_hand_on(&Site::up(backend, 2));
    assert_eq!(report["attempts"][0]["scheduler_job"].is_string(), backend.launcher() == "slurm");
}

crate::on_each_backend!(ranks_that_use_mpi_are_restarted_by_hand: openmpi4 OpenMpi4, mpich Mpich, slurm Slurm);
fn ranks_that_use_mpi_are_restarted_by_hand(backend: Backend) {
    let site = Site::up(backend, 2);
    let program = site.cluster().mpi_program(backend);
    let script = format!("[ $LAUNCH_ATTEMPT = 0 ] && set hold; exec {} \"$@\"", program.display());
    let mut job = site.start("--name job --mpi --hosts node0:2,node1:1 --json", &script);
    job.wait_for_count("OK rank", 3);
    status_when(&site, |status| status["state"] == "running");
    run(&mut site.bare("restart job")).success();
    let outcome = job.finish().success();
    assert_eq!(outcome.stdout.matches("OK rank").count(), 6, "{outcome}");
    assert_eq!(of_attempts(&report(&outcome), "reason"), json!(["restart", null]));
    site.assert_idle();
}

#[test]
fn any_instance_of_a_joined_job_restarts_all_and_the_head_has_every_rank() {
    let (head, member) = (Site::here(), Site::here());
    // Below the ports that connections are given, and those that `launch` picks.
    let ports = (0..1000).map(|offset| 19_000 + (std::process::id() + offset) % 1000);
    let mut addresses = ports.map(|port| format!("127.0.0.1:{port}"));
    let address = addresses.find(|it| std::net::TcpListener::bind(it).is_ok()).unwrap();
    let start = |site: &Site, node_rank: u32| {
        site.write("code", "it");
        let place = format!("--join {address} --num-nodes 2 --node-rank {node_rank}");
        site.start(&format!("--name job {place} {STEP} --json"), RUNS_THE_CODE)
    };
    let first = start(&head, 0);
    wait_until("the head", || std::net::TcpStream::connect(&address).is_ok());
    let jobs = [first, start(&member, 1)];
    for (attempt, asked) in [&member, &head].into_iter().enumerate() {
        status_when(asked, |it| it["ranks"][0]["step"] == attempt && it["state"] == "running");
        run(&mut asked.bare("restart job")).success();
    }
    status_when(&head, |status| (0..2).all(|rank| status["ranks"][rank]["step"] == 2));
    let own = status_when(&member, |status| status["ranks"][0]["step"] == 2);
    assert_eq!((&own["ranks"][0]["rank"], &own["ranks"][1]), (&json!(1), &Value::Null));
    run(&mut member.bare("stop job")).success();
    for job in jobs {
        let report = report(&job.finish().exits(143));
        assert_eq!(of_attempts(&report, "reason"), json!(["restart", "restart", "stop"]));
    }
}
