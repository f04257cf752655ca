//! The subcommands and dialects, and which of them a command line means.

use std::ffi::{OsStr, OsString};

use clap::{ArgMatches, Args, Command, FromArgMatches};
use launch_plan::Caller;
use launch_plan::options::RunOptions;
use launch_runner_core::Error;

use crate::{caller, check, configure, deploy, hosts, jobs, parse, run};

/// A subcommand whose arguments clap reads.
struct Subcommand {
    /// The words that select it.
    name: &'static str,
    about: &'static str,
    define: fn(Command) -> Command,
    run: fn(&ArgMatches, &Caller) -> Result<u8, Error>,
}

macro_rules! subcommand {
    ($name:literal, $args:ty, $run:path, $about:literal) => {
        Subcommand {
            name: $name,
            about: $about,
            define: <$args as Args>::augment_args,
            run: |matches, caller| {
                let args = <$args>::from_arg_matches(matches);
                $run(args.map_err(|error| parse::usage_error(&error, "launch"))?, caller)
            },
        }
    };
}

const RUN: Subcommand = subcommand!("run", RunOptions, run::command, "Run a job (the default)");

const SUBCOMMANDS: &[Subcommand] = &[
    RUN,
    subcommand!("hosts", hosts::Args, hosts::run, "Print the hosts that a job would use"),
    subcommand!("hosts configure", configure::Args, configure::run, "Set up an MLX cluster"),
    subcommand!("check", check::Args, check::run, "Find the host that would break a job"),
    subcommand!("ps", jobs::PsArgs, jobs::ps, "List running and recent jobs"),
    subcommand!("logs", jobs::LogsArgs, jobs::logs, "Print a job's output"),
    subcommand!("stacks", jobs::StacksArgs, jobs::stacks, "Show where a job's ranks are"),
    subcommand!("stop", jobs::StopArgs, jobs::stop, "Stop a job"),
    subcommand!("deploy", deploy::Args, deploy::run, "Start the servers of a deploy file"),
];

impl Subcommand {
    fn command(&self) -> Command {
        let command = Command::new(self.name).bin_name(format!("launch {}", self.name));
        (self.define)(command).about(self.about).long_about(None)
    }

    /// What follows this subcommand's name, if `args` start with it.
    fn rest<'a>(&self, args: &'a [OsString]) -> Option<&'a [OsString]> {
        self.name.split(' ').try_fold(args, |args, word| {
            args.split_first().filter(|(first, _)| *first == word).map(|(_, rest)| rest)
        })
    }
}

/// Runs what the command line asks for, and gives the exit code.
pub fn dispatch(_invoked_as: &OsStr, args: &[OsString]) -> Result<u8, Error> {
    let named = SUBCOMMANDS.iter().filter_map(|sub| Some((sub, sub.rest(args)?)));
    let (subcommand, args) = named.min_by_key(|(_, rest)| rest.len()).unwrap_or((&RUN, args));
    match parse::matches(subcommand.command(), args)? {
        Some(matches) => (subcommand.run)(&matches, caller::current()),
        None => Ok(0),
    }
}
