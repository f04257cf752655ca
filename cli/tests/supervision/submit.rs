//! Jobs that are submitted to Slurm, and that go on in new allocations.
//!
//! Slurm counts time limits in minutes, and holds a requeued job for two. So these tests move a
//! job's end and its start with `scontrol update`, as an administrator can.

mod endings;
mod frameworks;
mod refusals;
mod requeues;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use launch_fixtures::{Outcome, program, run, wait_until};
use serde_json::Value;

use crate::site::{Site, words};

/// How long before the time limit the ranks are warned, in seconds.
const WARNING: u32 = 24;
/// Each look at a job starts a process, so there is a pause between them.
const PAUSE: Duration = Duration::from_millis(400);

#[track_caller]
fn slurm(site: &Site, line: &str) -> String {
    let (program, args) = line.split_once(' ').unwrap();
    run(site.command(program).args(words(args))).success().stdout.trim().to_owned()
}

#[track_caller]
fn wait_slowly(what: &str, mut condition: impl FnMut() -> bool) {
    wait_until(what, || {
        let is_met = condition();
        std::thread::sleep(if is_met { Duration::ZERO } else { PAUSE });
        is_met
    });
}

/// Runs each scenario on a thread of its own, since they mostly wait.
fn together(site: &Site, scenarios: &[&(dyn Fn(&Site) + Sync)]) {
    std::thread::scope(|scope| {
        for scenario in scenarios {
            scope.spawn(|| scenario(site));
        }
    });
}

/// A job whose ranks are one of the programs in `submit`, and follow the files `NAME.*`.
struct Job<'a> {
    site: &'a Site,
    name: String,
    slurm_id: String,
}

impl<'a> Job<'a> {
    /// `launch` for a job with two ranks of `script`, which is warned with SIGUSR1.
    fn command(site: &Site, name: &str, options: &str, script: &str) -> Command {
        let mut launch = site.launch(&format!(
            "--submit --json --name {name} --num-nodes 2 --requeue 9 \
             --checkpoint-signal USR1@{WARNING}s --launcher-args '-t 30' {options}"
        ));
        launch.arg(program(&format!("submit/{script}"))).arg(site.path(name));
        launch
    }

    #[track_caller]
    fn submit(site: &'a Site, name: &str, options: &str) -> Self {
        Self::of(site, name, &mut Self::command(site, name, options, "rank.py"))
    }

    #[track_caller]
    fn of(site: &'a Site, name: &str, launch: &mut Command) -> Self {
        let printed: Value = serde_json::from_str(&run(launch).success().stdout).unwrap();
        Self {
            site,
            name: name.into(),
            slurm_id: printed["scheduler_job"].as_str().unwrap().into(),
        }
    }

    #[track_caller]
    fn ask(&self, command: &str) -> Outcome {
        run(&mut self.site.bare(&format!("{command} {}", self.name)))
    }

    /// Runs a command of Slurm, with the job's id in place of `ID`.
    #[track_caller]
    fn slurm(&self, line: &str) -> String {
        slurm(self.site, &line.replace("ID", &self.slurm_id))
    }

    #[track_caller]
    fn status(&self) -> Value {
        let outcome = self.ask("status --json").success();
        assert_eq!(outcome.stderr, "");
        serde_json::from_str(&outcome.stdout).unwrap()
    }

    fn folder(&self) -> PathBuf {
        let jobs = self.site.cluster().home().join(".local/state/launch/jobs");
        jobs.join(self.status()["id"].as_str().unwrap())
    }

    fn touch(&self, suffix: &str) {
        fs::write(self.site.path(&format!("{}.{suffix}", self.name)), "").unwrap();
    }

    fn remove(&self, suffix: &str) {
        fs::remove_file(self.site.path(&format!("{}.{suffix}", self.name))).unwrap();
    }

    /// What the ranks have noted.
    fn notes(&self) -> String {
        fs::read_to_string(self.site.path(&format!("{}.out", self.name))).unwrap_or_default()
    }

    #[track_caller]
    fn wait_for_notes(&self, text: &str, count: usize) {
        let what = format!("{count} of {text:?} from {}", self.name);
        wait_until(&what, || self.notes().matches(text).count() >= count);
    }

    /// The test's hosts share a kernel, so the socket is removed, which real ones could not reach.
    #[track_caller]
    fn wait_for_attempt(&self, attempt: u32) {
        self.wait_for_notes(&format!("up {attempt}"), 2);
        fs::remove_file(self.folder().join("socket")).ok();
    }

    #[track_caller]
    fn wait_for_slurm(&self, state: &str) {
        let what = format!("Slurm to show {} as {state}", self.name);
        wait_slowly(&what, || self.slurm("squeue -h -t all -o %T -j ID") == state);
    }

    /// Moves the job's end so near that its head warns the ranks as soon as it learns of that.
    fn near_the_limit(&self) {
        self.slurm(&format!("scontrol update job ID EndTime=now+{}", WARNING + 4));
    }

    /// Waits until the job is back in the queue, and lets it start.
    #[track_caller]
    fn start_again(&self) {
        self.wait_for_slurm("PENDING");
        // Slurm refuses to start a job within the second in which it has revoked its credential.
        std::thread::sleep(Duration::from_secs(1));
        self.slurm("scontrol update job ID TimeLimit=30 StartTime=now");
    }

    /// How often Slurm has requeued it.
    fn requeues(&self) -> u32 {
        self.slurm("squeue -h -t all -O RestartCnt -j ID").parse().unwrap()
    }

    /// Waits for the end, and checks its exit code, each attempt's `outcome/reason`, and that
    /// nothing is left in the queue or of the submission.
    #[track_caller]
    fn ends(&self, exit_code: u8, attempts: &str) -> Value {
        wait_slowly("Slurm to end the job", || {
            self.slurm("squeue -h -o %i -j ID -t PD,R,CG").is_empty()
        });
        wait_slowly("the record to end", || self.status()["state"] == "ended");
        let (status, logs) = (self.status(), self.ask("logs").success());
        assert_eq!(
            (&status["exit_code"], &*ends(&status)),
            (&exit_code.into(), attempts),
            "{logs}"
        );
        assert!(!logs.stderr.contains(" missing"), "{logs}");
        assert!(!self.notes().contains("two copies"), "{logs}");
        let folder = self.folder();
        assert!(!folder.join("submission").exists() && !folder.join("handover.json").exists());
        status
    }
}

/// How each attempt in a status or a report has ended, as `outcome/reason`.
fn ends(status: &Value) -> String {
    let end = |attempt: &Value| {
        let parts = ["outcome", "reason"].map(|field| attempt[field].as_str());
        parts.into_iter().flatten().collect::<Vec<_>>().join("/")
    };
    status["attempts"].as_array().unwrap().iter().map(end).collect::<Vec<_>>().join(" ")
}
