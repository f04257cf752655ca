//! Reads a command's arguments.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Command};
use launch_plan::options::usage_error;
use launch_plan::{Caller, settings};
use launch_runner_core::Error;

use crate::console;

/// Parses `args` together with the caller's settings. Gives nothing when they ask for help or the
/// version, which it prints.
pub fn matches(
    command: Command,
    args: &[OsString],
    caller: &Caller,
) -> Result<Option<ArgMatches>, Error> {
    let mut command = command.no_binary_name(true).args_override_self(true).mut_args(underscored);
    let Some(typed) = parse(&mut command, args)? else { return Ok(None) };
    match settings::arguments(&command, &typed, caller)? {
        settings if settings.is_empty() => Ok(Some(typed)),
        settings => parse(&mut command, &[&settings, args].concat()),
    }
}

/// Lets a long option be written with `_` for `-`.
fn underscored(option: Arg) -> Arg {
    let long = option.get_long().filter(|long| long.contains('-'));
    match long.map(|long| long.replace('-', "_")) {
        Some(alias) if !option.get_all_aliases().is_some_and(|all| all.contains(&&*alias)) => {
            option.alias(alias)
        }
        _ => option,
    }
}

fn parse(command: &mut Command, args: &[OsString]) -> Result<Option<ArgMatches>, Error> {
    let error = match command.try_get_matches_from_mut(args) {
        Ok(matches) => return Ok(Some(matches)),
        Err(error) => error,
    };
    if !matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) {
        return Err(usage_error(&error, command.get_bin_name().unwrap_or("launch")));
    }
    match anstream::AutoStream::choice(&std::io::stdout()) {
        anstream::ColorChoice::Never => console::print(error.render()),
        _ => console::print(error.render().ansi()),
    }
    .map(|()| None)
}
