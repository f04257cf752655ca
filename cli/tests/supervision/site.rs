//! Where a test's jobs run: on this machine, or on a cluster through one backend.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster, Process};
use launch_fixtures::{Outcome, Running, at_home, run, wait_until, write};
use tempfile::TempDir;

use crate::LAUNCH;

pub enum Site {
    Here(TempDir),
    Cluster(Cluster, Backend),
}

impl Site {
    pub fn here() -> Self {
        Self::Here(tempfile::tempdir().unwrap())
    }

    pub fn up(backend: Backend, nodes: usize) -> Self {
        Self::Cluster(Cluster::up_for(backend, nodes), backend)
    }

    /// The same cluster, through another backend.
    pub fn through(self, backend: Backend) -> Self {
        let Self::Cluster(cluster, _) = self else { panic!("this site is no cluster") };
        Self::Cluster(cluster, backend)
    }

    pub fn cluster(&self) -> &Cluster {
        let Self::Cluster(cluster, _) = self else { panic!("this site is no cluster") };
        cluster
    }

    /// A path in the working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        match self {
            Self::Here(folder) => folder.path().join(name),
            Self::Cluster(cluster, _) => cluster.shared().join(name),
        }
    }

    /// Writes a file that can be executed.
    pub fn write(&self, name: &str, contents: &str) {
        write(self.path(name), contents);
    }

    /// `program`, where `launch` would be run.
    pub fn command(&self, program: &str) -> Command {
        let mut command = match self {
            Self::Cluster(cluster, backend) => cluster.login(*backend),
            Self::Here(folder) => at_home("/usr/bin/env", folder.path()),
        };
        command.arg(program);
        command
    }

    /// `launch` with the words of `line`, and no backend named.
    pub fn bare(&self, line: &str) -> Command {
        let mut command = self.command(LAUNCH);
        command.args(words(line));
        command
    }

    /// `launch` on this site's backend. On this machine, `--hosts` gives way to as many local ranks.
    pub fn launch(&self, line: &str) -> Command {
        let mut words = words(line);
        match (self, words.iter().position(|word| word == "--hosts")) {
            (Self::Cluster(_, backend), _) => {
                words.insert(0, format!("--launcher={}", backend.launcher()))
            }
            (Self::Here(_), Some(at)) => {
                let slots = words[at + 1].split(',').map(|host| host.split_once(':').unwrap().1);
                let ranks: u32 = slots.map(|slots| slots.parse::<u32>().unwrap()).sum();
                words.splice(at..at + 2, [format!("--nproc-per-node={ranks}")]);
            }
            (Self::Here(_), None) => {}
        }
        let mut command = self.command(LAUNCH);
        command.args(words);
        command
    }

    /// Runs `script` with `sh` in every rank.
    #[track_caller]
    pub fn run(&self, options: &str, script: &str) -> Outcome {
        run(self.launch(options).args(["sh", "-c", script]))
    }

    #[track_caller]
    pub fn start(&self, options: &str, script: &str) -> Running {
        Running::start(self.launch(options).args(["sh", "-c", script]))
    }

    /// The live processes of this site's jobs and launchers.
    pub fn processes(&self) -> Vec<Process> {
        match self {
            Self::Cluster(cluster, _) => {
                let hosts = cluster.nodes().into_iter().chain(["login".to_owned()]);
                hosts.flat_map(|host| cluster.processes(&host)).collect()
            }
            Self::Here(folder) => {
                let is_ours = |process: &Process| {
                    fs::read_link(format!("/proc/{}/cwd", process.pid))
                        .is_ok_and(|cwd| cwd == folder.path())
                };
                Process::all().filter(is_ours).collect()
            }
        }
    }

    #[track_caller]
    pub fn assert_idle(&self) {
        match self {
            Self::Cluster(cluster, _) => cluster.assert_idle(),
            Self::Here(_) => wait_until("every process to be gone", || self.processes().is_empty()),
        }
    }
}

pub fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

/// The final report of a job run with `--json`.
#[track_caller]
pub fn report(outcome: &Outcome) -> serde_json::Value {
    serde_json::from_str(outcome.stdout.lines().last().unwrap()).unwrap()
}
