//! Failures, output, restarts, joining and detached jobs, through the binary.
#![cfg(test)]

mod blame;
mod cleanup;
mod compound_faults;
mod containers;
mod created_hosts;
mod device_release;
mod diagnostics;
mod differing_hosts;
mod hangs;
mod hung_disk;
mod indexed_job;
mod jobs;
mod joining;
mod kubernetes;
mod limits;
mod manual;
mod no_mpi;
mod output;
mod port;
mod progress;
mod pytorch;
mod readme;
mod records;
mod restarts;
mod roles;
mod scancel;
mod signals;
mod site;
mod slow_plugin;
mod status;
mod stdin;
mod submit;
mod terminal;
mod warm;
mod warm_frameworks;

use launch_fixtures::on_each_backend;

const LAUNCH: &str = env!("CARGO_BIN_EXE_launch");
