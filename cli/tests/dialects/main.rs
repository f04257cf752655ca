//! Other launchers' command lines, and instances that find their peers, through the binary.
#![expect(clippy::unwrap_used, reason = "a test aid fails the test")]

mod accelerate;
mod compare;
mod deepspeed;
mod differences;
mod peers;
mod store;
mod torchrun;

use std::fs;
use std::path::Path;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster, Python};
use launch_fixtures::{Outcome, Running, all_reduced, at_home, run, write};
use serde_json::Value;
use tempfile::TempDir;

const LAUNCH: &str = env!("CARGO_BIN_EXE_launch");
const MANUAL: &str = include_str!("../../../docs/guides/migrating.md");

/// The command of the guide to trainers that has `words`.
fn in_the_guide(words: &str) -> &'static str {
    let mut lines = include_str!("../../../docs/guides/trainers.md").lines();
    lines.find(|line| line.starts_with("launch ") && line.contains(words)).unwrap()
}

/// Makes `command` run a shell `line` that finds `launch` and `folders` on its `PATH`.
fn shell(mut command: Command, folders: &[&Path], line: &str) -> Command {
    let own = Path::new(LAUNCH).parent().unwrap();
    let system = ["/usr/sbin", "/usr/bin", "/bin"].map(Path::new);
    let path = std::env::join_paths([folders, &[own], &system].concat()).unwrap();
    command.env("PATH", path).args(["sh", "-c", line]);
    command
}

/// A working directory on this machine, with a home folder of its own.
struct Workdir(TempDir);

impl Workdir {
    fn with(files: &[(&str, &str)]) -> Self {
        let workdir = Self(tempfile::tempdir().unwrap());
        fs::create_dir(workdir.0.path().join("home")).unwrap();
        write_all(workdir.0.path(), files);
        workdir
    }

    fn run(&self, line: &str) -> Outcome {
        let folder = self.0.path();
        let mut command = at_home("env", folder);
        command.env("HOME", folder.join("home"));
        run(&mut shell(command, &[], line))
    }

    /// The ranks of a dry run in JSON.
    #[track_caller]
    fn ranks(&self, line: &str) -> Vec<Value> {
        let plan: Value = serde_json::from_str(&self.run(line).success().stdout).unwrap();
        plan["ranks"].as_array().unwrap().clone()
    }

    /// Asserts that each line is refused as bad usage, in these words and with a hint.
    #[track_caller]
    fn refuses(&self, cases: &[(&str, &str)]) {
        for (line, words) in cases {
            assert_eq!(self.run(line).exits(2).says(words).says("hint: ").stdout, "", "{line}");
        }
    }
}

fn write_all(folder: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        write(folder.join(name), text);
    }
}

/// A shell `line` on a test host, with PyTorch's environment active and `backend` at hand.
fn on(cluster: &Cluster, host: &str, backend: Backend, line: &str) -> Command {
    let folders: Vec<_> = backend.bin().into_iter().chain([Python::Torch.bin()]).collect();
    shell(cluster.on(host), &folders.iter().map(|folder| &**folder).collect::<Vec<_>>(), line)
}

/// Runs `line` on every node at once, with the node's number in `$NODE`. The last starts first.
fn on_every_node(cluster: &Cluster, line: &str) -> Vec<Outcome> {
    let start = |(number, host): (usize, &String)| {
        Running::start(on(cluster, host, Backend::Ssh, line).env("NODE", number.to_string()))
    };
    let started: Vec<_> = cluster.nodes().iter().enumerate().rev().map(start).collect();
    started.into_iter().rev().map(Running::finish).collect()
}

/// Copies a program of the fixtures to the cluster's working directory, as `train.py`.
fn install(cluster: &Cluster, program: &str) {
    fs::copy(launch_fixtures::program(program), cluster.shared().join("train.py")).unwrap();
}

/// Asserts that each of `size` ranks has reported the right all-reduce, once.
#[track_caller]
fn assert_all_reduced(outcomes: &[Outcome], size: u32) {
    let outcomes: Vec<_> = outcomes.iter().cloned().map(Outcome::success).collect();
    let lines = outcomes.iter().flat_map(|outcome| outcome.stdout.lines());
    let mut reports: Vec<_> = lines.filter_map(|line| Some(&line[line.find("OK ")?..])).collect();
    reports.sort_unstable();
    assert_eq!(reports, all_reduced(size), "{outcomes:#?}");
}
