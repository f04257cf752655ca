//! What users stored with the last release still opens whole. See `fixtures/released/README.md`.
#![expect(clippy::unwrap_used, clippy::panic, reason = "a helper fails the test")]

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use clap::{Args, FromArgMatches};
use launch_fixtures::{Outcome, at_home, released_file, run};
use launch_plan::options::RunOptions;
use launch_plan::{Bind, Caller, Request};
use launch_runner_core::supervision::Stdin;
use launch_supervisor::Report;
use serde_json::Value;
use tempfile::TempDir;

/// The home folder in which the release wrote the fixtures.
const ORIGINAL_HOME: &str = "/tmp/ann";

/// A copy of one folder of fixtures, which stands in for [`ORIGINAL_HOME`].
struct Home {
    path: PathBuf,
    _folder: TempDir,
}

impl Home {
    fn copy_of(fixtures: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap();
        run(Command::new("cp").arg("-R").arg(released_file(fixtures).join(".")).arg(&path))
            .success();
        Self { path, _folder: folder }
    }

    fn with_jobs() -> Self {
        let home = Self::copy_of("home");
        for job in fs::read_dir(home.path.join(".local/state/launch/jobs")).unwrap() {
            let job = job.unwrap().path();
            let record = job.join("record.json");
            fs::write(&record, home.read_with_own_paths(&record)).unwrap();
            // Each job left a named pipe, which git cannot store.
            run(Command::new("mkfifo").arg(job.join("control"))).success();
        }
        home
    }

    fn read_with_own_paths(&self, file: &Path) -> String {
        fs::read_to_string(file).unwrap().replace(ORIGINAL_HOME, self.path.to_str().unwrap())
    }

    /// What the release printed.
    fn printed(&self, name: &str) -> String {
        self.read_with_own_paths(&released_file(&format!("printed/{name}")))
    }

    fn launch(&self, args: &str) -> Outcome {
        let mut command = at_home(env!("CARGO_BIN_EXE_launch"), &self.path);
        command.env("MY_DATA", "d").env("MY_SECRET", "s");
        run(command.args(args.split_whitespace())).success()
    }
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Objects may gain fields. Everything else must be as it was.
#[track_caller]
fn assert_keeps(today: &Value, released: &Value, place: &str) {
    match (today, released) {
        (Value::Object(today), Value::Object(released)) => {
            for (key, value) in released {
                let Some(kept) = today.get(key) else { panic!("{place}.{key} is missing") };
                assert_keeps(kept, value, &format!("{place}.{key}"));
            }
        }
        (Value::Array(today), Value::Array(released)) if today.len() == released.len() => {
            for (index, (kept, value)) in today.iter().zip(released).enumerate() {
                assert_keeps(kept, value, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(today, released, "{place}"),
    }
}

#[test]
fn job_records_are_listed() {
    let home = Home::with_jobs();
    assert_keeps(&json(&home.launch("ps --json").stdout), &json(&home.printed("ps.json")), "ps");
}

#[test]
fn logs_of_detached_jobs_are_replayed_byte_for_byte() {
    let home = Home::with_jobs();
    for job in ["restarted", "succeeded"] {
        let outcome = home.launch(&format!("logs {job}"));
        assert_eq!(outcome.stdout, home.printed(&format!("{job}.stdout")));
        assert_eq!(outcome.stderr, home.printed(&format!("{job}.stderr")));
    }
    assert_eq!(
        home.launch("logs --follow --show 2 6d44").stdout,
        "[node1:2] attempt 0: rank 2 has loss 0.25 (é)\n\
         [node1:2] attempt 1: rank 2 has loss 0.25 (é)\n"
    );
}

#[test]
fn logs_can_be_cut_to_an_attempt_and_a_tail_but_have_no_times() {
    let home = Home::with_jobs();
    let outcome = home.launch("logs --attempt 0 --tail 2 --timestamps --show 2 restarted");
    let outcome = outcome.says("these logs have no times");
    assert_eq!(outcome.stdout, "[node1:2] attempt 0: rank 2 has loss 0.25 (é)\n");
}

#[test]
fn the_status_of_each_job_has_the_attempts_of_its_report() {
    let home = Home::with_jobs();
    for job in json(&home.printed("ps.json")).as_array().unwrap() {
        let file = Path::new(job["logs"].as_str().unwrap()).join("report.json");
        let report = json(&fs::read_to_string(file).unwrap());
        let id = job["id"].as_str().unwrap();
        let status = json(&home.launch(&format!("status --json {id}")).stdout);
        let outcomes = |it: &Value| {
            Vec::from_iter(
                it["attempts"].as_array().unwrap().iter().map(|it| it["outcome"].clone()),
            )
        };
        assert_eq!(outcomes(&status), outcomes(&report));
        assert_eq!(status["exit_code"], job["exit_code"]);
        assert!(home.launch(&format!("status {id}")).stdout.contains("ATTEMPT"));
    }
}

#[test]
fn logs_of_foreground_jobs_end_with_the_stored_report() {
    let home = Home::with_jobs();
    for job in ["hung", "refused"] {
        let outcome = home.launch(&format!("logs {job}"));
        assert_eq!(outcome.stdout, home.printed(&format!("{job}.stdout")));
        assert_eq!(outcome.stderr, home.printed(&format!("{job}.stderr")));
    }
}

#[test]
fn reports_lose_nothing_in_a_round_trip() {
    let home = Home::with_jobs();
    let jobs = json(&home.printed("ps.json"));
    assert_eq!(jobs.as_array().unwrap().len(), 4);
    for job in jobs.as_array().unwrap() {
        let file = Path::new(job["logs"].as_str().unwrap()).join("report.json");
        let text = fs::read_to_string(&file).unwrap();
        let report: Report = serde_json::from_str(&text).unwrap();
        let written = json(&serde_json::to_string(&report).unwrap());
        assert_keeps(&written, &json(&text), &job["name"].to_string());
    }
}

#[test]
fn hostfiles_of_every_form_give_the_same_hosts() {
    let home = Home::copy_of("hostfiles");
    for (file, expected) in [
        ("slots", "hosts.json"),
        ("hydra", "hosts.json"),
        ("counts", "hosts.json"),
        ("repeated", "hosts.json"),
        ("list", "hosts.json"),
        ("mlx", "hosts.json"),
        ("names", "hosts-names.json"),
        ("configured", "hosts-configured.json"),
    ] {
        let hosts = json(&home.launch(&format!("hosts --json -H {file}")).stdout);
        assert_keeps(&hosts, &json(&home.printed(expected)), file);
    }
}

#[test]
fn settings_give_the_same_plans() {
    let home = Home::copy_of("settings");
    for (name, args) in [
        ("top", ""),
        ("listed", "--profile listed"),
        ("discovered", "--profile discovered"),
        ("direct", "--config other.toml --profile direct --dry-run --json"),
        ("joined", "--config other.toml --profile joined --dry-run --json"),
    ] {
        let plan = json(&home.launch(&format!("{args} train")).stdout);
        // A joined instance runs on the machine that it was started on.
        let first_host = plan["hosts"][0]["name"].as_str().unwrap();
        let expected = home.printed(&format!("plan-{name}.json")).replace("login", first_host);
        assert_keeps(&plan, &json(&expected), name);
    }
}

#[test]
fn settings_reach_the_backends_command() {
    let plan = json(&Home::copy_of("settings").launch("train").stdout);
    let argv = plan["commands"][0]["argv"].as_array().unwrap();
    for word in ["ssh", "Ciphers=aes128-ctr", "-oPort=2222", "-oControlPersist=600", "node1"] {
        assert!(argv.contains(&word.into()), "{word} is not in {argv:?}");
    }
}

/// The request that `launch ARGS train` makes in `home`.
fn request(home: &Home, args: &str) -> Request {
    let caller = Caller::new("login", &home.path);
    let command = RunOptions::augment_args(clap::Command::new("launch").no_binary_name(true));
    let command = command.args_override_self(true);
    let args: Vec<OsString> = args.split_whitespace().chain(["train"]).map(Into::into).collect();
    let typed = command.clone().try_get_matches_from(&args).unwrap();
    let settings = launch_plan::settings::arguments(&command, &typed, &caller).unwrap();
    let matches = command.try_get_matches_from([settings, args].concat()).unwrap();
    RunOptions::from_arg_matches(&matches).unwrap().request(&caller).unwrap()
}

#[test]
fn settings_that_no_plan_shows_keep_their_meaning() {
    let home = Home::copy_of("settings");
    let top = request(&home, "");
    assert_eq!(top.interfaces, ["ib0", "10.1.0.0/16"]);
    assert_eq!(top.setup, Some("module load cuda".into()));
    assert_eq!(top.bind, Bind::Cores);
    assert_eq!(top.name.as_deref(), Some("finetune"));
    assert_eq!(top.verbosity, 1);
    assert_eq!(top.color, Some(false));

    let supervision = top.supervision;
    assert_eq!(supervision.wrap, ["apptainer", "exec", "my image.sif"]);
    assert_eq!(supervision.nodes, Some(1..=2));
    assert_eq!(supervision.start_timeout, Some(Duration::from_secs(5 * 60)));
    assert_eq!(supervision.grace, Duration::from_secs(90));
    assert_eq!(supervision.host_timeout, Duration::from_secs(45));
    assert_eq!(supervision.hang_timeout, Some(Duration::from_secs(20 * 60)));
    assert_eq!(supervision.timeout, Some(Duration::from_secs(12 * 60 * 60)));
    assert_eq!(supervision.max_restarts, 3);
    assert_eq!(supervision.prefix.as_deref(), Some("{rank}> "));
    assert_eq!(supervision.show, Some(vec![0..=0, 2..=3]));
    assert_eq!(supervision.stdin, Stdin::Nobody);
    assert_eq!(supervision.log_dir, Some(home.path.join("logs")));

    let listed = request(&home, "--profile listed");
    assert!(listed.detach);
    assert!(listed.supervision.sync.is_some());
    assert_eq!(listed.verbosity, -1);

    assert!(request(&home, "--config other.toml --profile direct").mpi);
}
