//! From flags and settings to what each rank gets, through the binary.
#![cfg(test)]

mod command_lines;
mod commands;
mod deploy;
mod direct;
mod environment;
mod grants;
mod habits;
mod join_auto;
mod on_cluster;
mod placement;
mod roles;
mod settings;
mod starting;

use std::path::PathBuf;
use std::process::Command;

use launch_fixtures::{Outcome, at_home, run, write};
use serde_json::Value;
use tempfile::TempDir;

const LAUNCH: &str = env!("CARGO_BIN_EXE_launch");

/// A user's home and working directory, on a machine with no accelerator.
struct Workdir {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

impl Workdir {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    /// Adds to the user's environment: `A=1 B=2`.
    fn with(mut self, assignments: &str) -> Self {
        for assignment in shell_words::split(assignments).unwrap() {
            let (name, value) = assignment.split_once('=').unwrap();
            self.variables.push((name.into(), value.into()));
        }
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name).components().collect()
    }

    /// Writes a file, which can be executed.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        write(&path, contents);
        path
    }

    /// `program` and the words of `line`. The workdir's `bin` is first on its `PATH`.
    fn command_of(&self, program: impl AsRef<std::ffi::OsStr>, line: &str) -> Command {
        let home = self.folder.path();
        let mut command = at_home(program, home);
        command.args(shell_words::split(line).unwrap());
        command.env("PATH", format!("{}/bin:/usr/bin:/bin", home.display()));
        command.env("PWD", home).envs(self.variables.iter().cloned());
        command
    }

    fn command(&self, line: &str) -> Command {
        self.command_of(LAUNCH, line)
    }

    fn launch(&self, line: &str) -> Outcome {
        run(&mut self.command(line))
    }

    /// The dry run of `line`.
    #[track_caller]
    fn plan(&self, line: &str) -> Plan {
        let outcome = self.launch(&format!("--dry-run --json {line}")).success();
        Plan(serde_json::from_str(&outcome.stdout).unwrap())
    }

    /// Asserts that `line` is refused with exit code 2, `text` and a hint.
    #[track_caller]
    fn refuses(&self, line: &str, text: &str) {
        let outcome = self.launch(line).exits(2).says(text).says("\nhint: ");
        assert_eq!(outcome.stdout, "");
    }
}

/// What `--dry-run --json` printed.
struct Plan(Value);

impl Plan {
    fn ranks(&self) -> &[Value] {
        self.0["ranks"].as_array().unwrap()
    }

    /// Each rank's host, with spaces between.
    fn hosts(&self) -> String {
        self.each(|rank| &rank["host"])
    }

    /// Each rank's value of a variable, with spaces between and `-` for none.
    fn values(&self, name: &str) -> String {
        self.each(|rank| &rank["env"][name])
    }

    fn each(&self, field: impl Fn(&Value) -> &Value) -> String {
        let values = self.ranks().iter().map(|rank| field(rank).as_str().unwrap_or("-"));
        values.collect::<Vec<_>>().join(" ")
    }
}
