//! Hosts, devices, networks and binding through the command line, and `launch check`.
#![allow(clippy::unwrap_used)]

mod binding;
mod check;
mod devices;
mod listing;
mod network;
mod refusals;

use std::fs;
use std::path::Path;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster};
use launch_fixtures::{Outcome, run};
use tempfile::TempDir;

const LAUNCH: &str = env!("CARGO_BIN_EXE_launch");

/// A folder to work in, on this machine.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// `program` with no settings, scheduler or devices from the machine that runs the tests.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path()).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", self.path()).env(launch_cluster::SYSROOT, self.path());
        command
    }

    #[track_caller]
    fn launch(&self, line: &str) -> Outcome {
        run(self.command(LAUNCH).args(words(line)))
    }
}

/// `launch` on the login host, through `backend`. `line` may start with a subcommand's name.
#[track_caller]
fn launch_on(cluster: &Cluster, backend: Backend, line: &str) -> Outcome {
    let mut command = cluster.login(backend);
    run(command.env("LAUNCH_LAUNCHER", backend.launcher()).arg(LAUNCH).args(words(line)))
}

#[track_caller]
fn shell(cluster: &Cluster, host: &str, script: &str) {
    run(cluster.on(host).args(["sh", "-ec", script])).success();
}

/// The end of a command line whose ranks each print `text`, with its variables expanded.
fn echo(text: &str) -> String {
    format!("--prefix '' sh -c 'echo {text}'")
}

fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

/// Writes a file, and the folders above it.
fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}
