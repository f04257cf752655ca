//! One job gives the same result on every real launcher.
#![cfg(test)]

mod frameworks;
mod jobs;
mod recognition;
mod slurm;
mod ssh;
mod unready;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster};

const LAUNCH: &str = env!("CARGO_BIN_EXE_launch");

/// With agents, and without.
const MODES: [&[&str]; 2] = [&[], &["--direct"]];

/// `launch` on the login host, with unlabelled output.
fn launch(cluster: &Cluster, backend: Backend, hosts: &str) -> Command {
    let mut command = cluster.login(backend);
    command.args([LAUNCH, "--prefix=", "--launcher", backend.launcher(), "--hosts", hosts]);
    command
}

fn write_script(path: &Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// What the all-reduce programs print in a world of `size`.
fn all_reduced(size: u32) -> Vec<String> {
    let sum = size * (size + 1) / 2;
    (0..size).map(|rank| format!("OK rank={rank} size={size} sum={sum}")).collect()
}
