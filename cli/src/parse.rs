//! Reads a command's arguments.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{ArgMatches, Command};
use launch_plan::options::{respell, usage_error};
use launch_plan::{Caller, settings};
use launch_runner_core::Error;

use crate::submit::frozen;
use crate::{console, help};

/// A command's options, from its arguments and the caller's settings.
pub struct Parsed {
    pub matches: ArgMatches,
    /// Whether the settings added any.
    pub has_settings: bool,
    /// The arguments that give these options with no settings.
    pub arguments: Vec<OsString>,
}

/// Parses `args` together with the caller's settings. Gives nothing when they ask for help or the
/// version, which it prints.
pub fn matches(
    command: Command,
    args: &[OsString],
    caller: &Caller,
) -> Result<Option<Parsed>, Error> {
    let mut command = command.no_binary_name(true).args_override_self(true);
    if frozen::current().is_some() {
        // The settings were added when the job was submitted.
        let parsed = |matches| Parsed { matches, has_settings: true, arguments: args.to_vec() };
        return Ok(parse(&mut command, args)?.map(parsed));
    }
    let args = respell(&command, args)?;
    let Some(typed) = parse(&mut command, &args)? else { return Ok(None) };
    let settings = settings::read(&command, &typed, caller)?;
    let has_settings = !settings.arguments.is_empty();
    let arguments = [settings.arguments, args].concat();
    let matches = match has_settings {
        true => parse(&mut command, &arguments)?,
        false => Some(typed),
    };
    let is_quiet = |matches: &ArgMatches| matches!(matches.try_get_one("quiet"), Ok(Some(&true)));
    if !matches.as_ref().is_some_and(is_quiet) {
        settings.warnings.iter().for_each(console::warn);
    }
    Ok(matches.map(|matches| Parsed { matches, has_settings, arguments }))
}

fn parse(command: &mut Command, args: &[OsString]) -> Result<Option<ArgMatches>, Error> {
    let error = match command.try_get_matches_from_mut(args) {
        Ok(matches) => return Ok(Some(matches)),
        Err(error) => error,
    };
    if !matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) {
        return Err(usage_error(&error, command.get_bin_name().unwrap_or("launch")));
    }
    let text = match error.kind() {
        ErrorKind::DisplayHelp if help::is_short(args) => help::short(command),
        _ => error.render(),
    };
    match anstream::AutoStream::choice(&std::io::stdout()) {
        anstream::ColorChoice::Never => console::print(text),
        _ => console::print(text.ansi()),
    }
    .map(|()| None)
}
