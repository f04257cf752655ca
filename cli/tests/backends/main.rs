//! One job gives the same result on every real launcher.
#![cfg(test)]

mod exec;
mod frameworks;
mod jobs;
mod logins;
mod recognition;
mod slurm;
mod slurm_grant;
mod slurm_resources;
mod ssh;
mod unready;

use std::path::Path;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster};
use launch_fixtures::{all_reduced, write};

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
    write(path, format!("#!/bin/sh\n{body}\n"));
}
