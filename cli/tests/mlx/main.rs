//! `launch hosts configure`, `launch mlx` and `--framework mlx`.
#![expect(clippy::unwrap_used, reason = "the helpers here fail the test that calls them")]

mod command_line;
mod configure;
mod jobs;
mod macs;

use std::process::Command;

use launch_fixtures::testbed::{Cluster, Python};
use launch_fixtures::{Outcome, all_reduced, program, run};

const LAUNCH: &str = env!("CARGO_BIN_EXE_launch");

/// `program` and the words of `line`, on `login`, with MLX's environment active.
fn on_login(cluster: &Cluster, program: &str, line: &str) -> Command {
    let mut command = cluster.on("login");
    command.env("PATH", cluster.path_with([Python::Mlx.bin()]));
    command.arg(program).args(line.split_whitespace());
    command
}

/// Runs the real `mlx.launch`, which does not use the caller's Python unless told to.
fn mlx_launch(cluster: &Cluster, line: &str) -> Command {
    let mut command = on_login(cluster, "mlx.launch", line);
    command.arg("--python").arg(Python::Mlx.path());
    command
}

/// Asserts that `launcher` makes real MLX all-reduce over a ring of `size` ranks.
#[track_caller]
fn all_reduces(mut launcher: Command, size: u32) -> Outcome {
    summed(run(launcher.arg(program("clients/mlx_allreduce.py"))), size)
}

#[track_caller]
fn summed(outcome: Outcome, size: u32) -> Outcome {
    let outcome = outcome.success();
    let lines = outcome.stdout.lines().filter_map(|line| line.get(line.find("OK ")?..));
    let mut reports = Vec::from_iter(lines.map(str::trim_end));
    reports.sort_unstable();
    assert_eq!(reports, all_reduced(size), "{outcome}");
    outcome
}
