//! The short help of `-h`, which leaves out the options that few jobs need.

use std::ffi::OsString;

use clap::builder::StyledStr;
use clap::{Arg, Command};

/// The options of a job that `-h` shows, in its order.
const COMMON: &[&str] = &[
    "hosts",
    "hostfile",
    "num-nodes",
    "nproc-per-node",
    "launcher",
    "launcher-args",
    "module",
    "env",
    "setup",
    "warm",
    "max-restarts",
    "progress",
    "hang-timeout",
    "detach",
    "submit",
    "name",
    "log-dir",
    "dry-run",
];

/// Whether the help that `args` ask for is the short one.
///
/// clap can hide an option from `-h` by itself, but `--help` then takes three lines for each option.
pub fn is_short(args: &[OsString]) -> bool {
    args.iter().find(|word| *word == "-h" || *word == "--help").is_some_and(|word| word == "-h")
}

/// The short help of `command`. It is the whole help if the command has only options of its own.
pub fn short(command: &Command) -> StyledStr {
    let mut command = command.clone();
    if command.get_arguments().any(is_shared) {
        let name = command.get_bin_name().unwrap_or("launch");
        let mut after = format!("These are the common options. `{name} --help` lists them all.");
        if let Some(rest) = command.get_after_help() {
            after += &format!("\n{}", rest.ansi());
        }
        command = command.after_help(after).mut_args(keep_if_common);
    }
    command.render_help()
}

/// Only the options that commands share with `launch run` have headings.
fn is_shared(option: &Arg) -> bool {
    option.get_help_heading().is_some()
}

fn keep_if_common(option: Arg) -> Arg {
    if !is_shared(&option) {
        return option;
    }
    match COMMON.iter().position(|name| option.get_long() == Some(name)) {
        Some(place) => option.help_heading("Common options").display_order(place),
        None => option.hide(true),
    }
}
