//! Hosts, devices, networks and binding through the command line, and `launch check`.
#![allow(clippy::unwrap_used)]

mod listing;
mod refusals;

use std::fs;
use std::path::Path;
use std::process::Command;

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

fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

/// Writes a file, and the folders above it.
fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}
