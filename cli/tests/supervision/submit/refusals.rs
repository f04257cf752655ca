//! What is refused before a job is submitted, and the calls that a plug-in gets.

use launch_fixtures::run;
use serde_json::Value;

use crate::site::Site;

#[test]
fn mistakes_are_reported_before_anything_is_stored() {
    let site = Site::here();
    site.write("x.py", "");
    std::fs::write(site.path("plain"), "").unwrap();
    let slurm = "--launcher slurm --submit";
    for (line, code, message) in [
        ("--submit x.py".to_owned(), 2, "--submit cannot be used with the local launcher"),
        ("--submit --hosts a,b x.py".to_owned(), 2, "ssh launcher\nhint: use --detach"),
        ("--requeue 1 x.py".to_owned(), 2, "--requeue needs a job of a scheduler"),
        ("--checkpoint-signal USR1@1m x.py".to_owned(), 2, "--checkpoint-signal needs a job"),
        ("--checkpoint-signal KILL@1m x.py".to_owned(), 2, "expected TERM, USR1 or USR2"),
        (format!("{slurm} --direct x.py"), 2, "--submit cannot be used with --direct"),
        (format!("{slurm} --stdin 0 x.py"), 2, "--stdin cannot be used with --submit"),
        (format!("{slurm} --join a:1 x.py"), 2, "joining cannot be used with --submit"),
        (format!("{slurm} --launcher-args=--array=0-3 x.py"), 2, "argument --array cannot"),
        (format!("{slurm} --launcher-args=-t5 --checkpoint-signal usr1@5m x.py"), 2, "only 5m"),
        (format!("{slurm} y.py"), 127, "there is no y.py"),
        (format!("{slurm} --cwd nowhere x.py"), 127, "there is no folder"),
        (format!("{slurm} ./plain"), 126, "./plain cannot be executed"),
    ] {
        run(&mut site.bare(&line)).exits(code).says(message);
    }
    assert_eq!(run(&mut site.bare("ps --json")).success().stdout.trim(), "[]");
}

#[test]
fn a_dry_run_prints_the_script_and_no_secret() {
    let site = Site::here();
    let line = "--launcher slurm --submit --dry-run --name ft --num-nodes 8 --spares 1 \
                --max-restarts 1 --launcher-args '-p gpu' --requeue 20 x.py --token hunter2";
    let text = run(&mut site.bare(line)).success().stdout;
    let (plan, submission) = text.split_once("submitted with:\n").unwrap();
    assert!(plan.contains("time limit: SIGTERM 2m before it, and up to 20 requeues"), "{text}");
    for part in ["sbatch --parsable --job-name=ft --requeue", "--nodes=9 -p gpu", "#!/bin/sh\n"] {
        assert!(submission.contains(part), "{text}");
    }
    assert!(!submission.contains("hunter2"), "{text}");
    let json = run(&mut site.bare(&format!("--json {line}"))).success().stdout;
    let json: Value = serde_json::from_str(&json).unwrap();
    assert!(json["submission"]["script"].as_str().unwrap().contains("--run-submitted"));
}

/// A stand-in for a scheduler, which keeps every job queued until one is cancelled.
const PLUGIN: &str = r#"#!/bin/sh
read -r request
echo "$request" >> calls
case $request in
  *'"describe"'*) result='{"capabilities": {"submits": true, "chooses_hosts": true}}' ;;
  *'"exists"'*) result='{"version": "1"}' ;;
  *'"call":"submit"'*) result='{"id": "q7", "launcher_args": ["--site=x"]}' ;;
  *'"job_states"'*)
    state='{"phase": "queued", "queue_reason": "busy"}'
    if grep -q '"cancel"' calls; then state='{"phase": "ended", "cause": "cancelled"}'; fi
    result="{\"states\": [$state]}" ;;
  *) result='{}' ;;
esac
echo "{\"protocol\": 1, \"result\": $result}"
"#;

#[test]
fn a_plugin_can_submit_and_its_scheduler_is_seldom_asked() {
    let site = Site::here();
    std::fs::create_dir(site.path("bin")).unwrap();
    site.write("bin/launch-runner-queue", PLUGIN);
    let path = format!("{}:/usr/bin:/bin", site.path("bin").display());
    let launch = |line: &str| run(site.bare(line).env("PATH", &path));
    let calls = || std::fs::read_to_string(site.path("calls")).unwrap();
    launch("--launcher queue --submit --requeue 1 true").exits(2).says("with the queue launcher");
    launch("--launcher queue --submit --name one true").success().says("queue job q7");

    let began = std::time::Instant::now();
    for _ in 0..5 {
        assert!(launch("status one").success().stdout.contains("is queued (busy)"));
    }
    let questions = calls().matches("job_states").count() as u64;
    assert!((1..=1 + began.elapsed().as_secs() / 5).contains(&questions), "{}", calls());
    launch("stop one").success();
    assert!(calls().contains(r#""cancel","job":{"id":"q7","launcher_args":["--site=x"]}"#));
    assert!(launch("status one").success().stdout.contains("stopped by launch stop"));
}
