//! The options of `launch`, as typed.
//!
//! Parsing them does no I/O. Each group's `apply` then reads the files that it names into a
//! [`Request`]. Help, completions, the man page, `launch.toml` and the `LAUNCH_*` variables all
//! derive from these definitions.

mod cluster;
mod environment;
mod job;
mod run;
mod supervision;
mod values;

use launch_runner_core::Error;

pub use cluster::ClusterOptions;
pub use environment::EnvironmentOptions;
pub use job::JobOptions;
pub use run::RunOptions;
use supervision::{OutputOptions, SupervisionOptions};
pub use values::{Ranks, duration, positive_duration, ranks};
pub(crate) use values::{address, node_count, slots};

#[cfg(doc)]
use crate::Request;

const BACKEND: &str = "Backend";
const HOSTS: &str = "Hosts";
const NETWORK: &str = "Network";
const PROGRAM: &str = "Program";
const SUPERVISION: &str = "Supervision";
const OUTPUT: &str = "Output";
const SETTINGS: &str = "Settings";

/// Orders the groups of options in `command`'s help, which would otherwise follow the structs.
pub fn in_help_order(mut command: clap::Command) -> clap::Command {
    for heading in [BACKEND, HOSTS, NETWORK, PROGRAM, SUPERVISION, OUTPUT, SETTINGS] {
        let group = command.get_arguments().filter(|arg| arg.get_help_heading() == Some(heading));
        let ids: Vec<_> = group.map(|arg| arg.get_id().clone()).collect();
        // An argument that is changed moves to the end.
        command = ids.iter().fold(command, |command, id| command.mut_arg(id, |arg| arg));
    }
    command
}

/// Puts a parser's complaint into the form of every other error.
pub fn usage_error(error: &clap::Error, command: &str) -> Error {
    let text = error.render().to_string();
    let message = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    let tip = text.lines().filter_map(|line| line.trim().strip_prefix("tip: "));
    let hint = tip.into_iter().find(|tip| tip.contains("similar"));
    Error::usage(message.trim_end())
        .hint(hint.map_or_else(|| format!("see `{command} --help`"), str::to_owned))
}
