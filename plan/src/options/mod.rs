//! The options of `launch`, as typed.
//!
//! Parsing them does no I/O. Each group's `apply` then reads the files that it names into a
//! [`Request`]. Help, completions, the man page, `launch.toml` and the `LAUNCH_*` variables all
//! derive from these definitions.

mod cluster;
mod environment;
mod headings;
mod job;
mod mlx;
mod run;
pub(crate) mod spellings;
mod supervision;
pub(crate) mod values;

use launch_runner_core::Error;

pub use cluster::ClusterOptions;
pub use environment::EnvironmentOptions;
pub use headings::in_help_order;
pub use job::JobOptions;
pub use run::RunOptions;
pub use spellings::respell;
pub use values::{Shown, positive_duration, shown};

pub use crate::suggest::nearest;
pub use crate::values::{Ranks, duration, ranks};

#[cfg(doc)]
use crate::Request;

/// Converts a clap error into our own error type, with a hint.
pub fn usage_error(error: &clap::Error, command: &str) -> Error {
    let text = error.render().to_string();
    let message = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    let tip = text.lines().filter_map(|line| line.trim().strip_prefix("tip: "));
    let hint = tip.into_iter().find(|tip| tip.contains("similar"));
    Error::usage(message.trim_end())
        .hint(hint.map_or_else(|| format!("see `{command} --help`"), str::to_owned))
}
