//! Reads a command's arguments.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{ArgMatches, Command};
use launch_runner_core::Error;

use crate::console;

/// Parses `args`. Gives nothing when they ask for help or the version, which it prints.
pub fn matches(command: Command, args: &[OsString]) -> Result<Option<ArgMatches>, Error> {
    let mut command =
        command.no_binary_name(true).args_override_self(true).mut_args(|arg| {
            match arg
                .get_long()
                .filter(|long| long.contains('-'))
                .map(|long| long.replace('-', "_"))
            {
                Some(alias) if !arg.get_all_aliases().is_some_and(|all| all.contains(&&*alias)) => {
                    arg.alias(alias)
                }
                _ => arg,
            }
        });
    match command.try_get_matches_from_mut(args) {
        Ok(matches) => Ok(Some(matches)),
        Err(asked)
            if matches!(asked.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) =>
        {
            let text = asked.render();
            match anstream::AutoStream::choice(&std::io::stdout()) {
                anstream::ColorChoice::Never => console::print(text),
                _ => console::print(text.ansi()),
            }
            .map(|()| None)
        }
        Err(error) => Err(usage_error(&error, command.get_bin_name().unwrap_or("launch"))),
    }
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
