//! Options that come from `launch.toml` and from `LAUNCH_*` variables.
//!
//! Each setting is converted into an argument for the command-line parser. Flags override
//! variables, which override the profile, which overrides the rest of the file.

mod file;
mod roles;
mod setting;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use launch_runner_core::Error;

use self::roles::FrameworkChooser;
use self::setting::{DEFINITION, Setting, long, option, to_arguments};
use crate::Caller;
use crate::roles::Role;
use crate::setting_names::PREFIX;

const DEFAULT_FILE: &str = "launch.toml";

/// What the settings add to a command line.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// The arguments to put before those that were typed.
    pub arguments: Vec<OsString>,
    /// Likely mistakes in the settings file, each with its line.
    pub warnings: Vec<String>,
}

/// The arguments that [`read`] gives.
pub fn arguments(
    command: &Command,
    typed: &ArgMatches,
    caller: &Caller,
) -> Result<Vec<OsString>, Error> {
    read(command, typed, caller).map(|settings| settings.arguments)
}

/// The settings that apply beside the arguments that were `typed` for `command`.
///
/// A command takes settings if it has `--profile`, and then only for the options that it shares
/// with `launch run`.
pub fn read(command: &Command, typed: &ArgMatches, caller: &Caller) -> Result<Settings, Error> {
    if !command.get_arguments().any(|option| option.get_id() == "profile") {
        return Ok(Settings::default());
    }
    let (mut layers, warnings) = file_layers(typed, caller)?;
    layers.push(variables(caller)?);

    let was_typed = |option: &&Arg| {
        typed.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let mut decided: Vec<&Arg> = command.get_arguments().filter(was_typed).collect();
    let mut kept = Vec::new();
    let mut higher_files = typed.try_get_raw("env_file").ok().flatten().map_or(0, |all| all.len());
    for layer in layers.into_iter().rev() {
        check_conflicts(&layer)?;
        let applies = |setting: &Setting| {
            let same = |other: &Arg| other.get_id() == setting.option.get_id();
            let replaces = |other: &&Arg| {
                (same(other) && !accumulates(setting.option)) || conflict(other, setting.option)
            };
            let heading = setting.option.get_help_heading();
            command.get_arguments().any(|own| same(own) && own.get_help_heading() == heading)
                && !decided.iter().any(replaces)
        };
        let mut layer: Vec<_> = layer.into_iter().filter(applies).collect();
        for setting in layer.iter_mut().filter(|setting| long(setting.option) == "env") {
            put_under_files(&mut setting.arguments, higher_files);
        }
        let files = layer.iter().filter(|setting| long(setting.option) == "env-file");
        higher_files += files.map(|setting| setting.arguments.len()).sum::<usize>();
        decided.extend(layer.iter().map(|setting| setting.option));
        kept.push(layer);
    }
    let arguments = kept.into_iter().rev().flatten().flat_map(|setting| setting.arguments);
    Ok(Settings { arguments: arguments.collect(), warnings })
}

/// `--env` wins over every env file, but a layer's variables must lose to the `files` of the layers
/// above it.
fn put_under_files(arguments: &mut [OsString], files: usize) {
    for argument in arguments.iter_mut().filter(|_| files > 0) {
        let assignment = argument.as_bytes().strip_prefix(b"--env=").unwrap_or_default();
        let mut under = OsString::from(format!("--env-under-files={files}:"));
        under.push(OsStr::from_bytes(assignment));
        *argument = under;
    }
}

/// Whether a higher layer adds to the option's values. Otherwise it replaces them.
fn accumulates(option: &Arg) -> bool {
    matches!(long(option), "env" | "env-file" | "forward" | "no-forward")
}

fn conflict(a: &Arg, b: &Arg) -> bool {
    let declares = |a: &Arg, b: &Arg| {
        option(long(a)).is_some_and(|a| {
            DEFINITION.get_arg_conflicts_with(a).iter().any(|other| other.get_id() == b.get_id())
        })
    };
    declares(a, b) || declares(b, a)
}

fn check_conflicts(layer: &[Setting]) -> Result<(), Error> {
    let on = || layer.iter().filter(|setting| !setting.arguments.is_empty());
    for (index, later) in on().enumerate() {
        let clashes = |earlier: &&Setting| {
            earlier.option.get_id() == later.option.get_id()
                || conflict(earlier.option, later.option)
        };
        if let Some(earlier) = on().take(index).find(clashes) {
            let first = long(earlier.option);
            let second = long(later.option);
            return Err(Error::usage(format!("{second} conflicts with {first}"))
                .at(&later.location)
                .hint(format!("remove it, or the one at {}", earlier.location)));
        }
    }
    Ok(())
}

fn variables(caller: &Caller) -> Result<Vec<Setting>, Error> {
    let setting = |(name, value): (&OsString, &OsString)| {
        let name = name.to_str().filter(|_| !value.is_empty())?;
        let option = option(name.strip_prefix(PREFIX)?)?;
        let arguments =
            to_arguments(option, std::slice::from_ref(value)).map_err(|error| error.at(name));
        Some(arguments.map(|arguments| Setting { option, arguments, location: name.to_owned() }))
    };
    caller.env.iter().filter_map(setting).collect()
}

/// The settings of the file, and then those of the chosen profile, and the warnings about them.
fn file_layers(
    typed: &ArgMatches,
    caller: &Caller,
) -> Result<(Vec<Vec<Setting>>, Vec<String>), Error> {
    let chosen = |id: &str, variable: &str| {
        let flag = typed.try_get_raw(id).ok().flatten().and_then(|mut values| values.next_back());
        flag.or(caller.var_os(variable))
    };
    let profile = chosen("profile", "LAUNCH_PROFILE").map(OsStr::to_string_lossy);
    let path = match (chosen("config", "LAUNCH_CONFIG"), &profile) {
        (Some(path), _) => PathBuf::from(path),
        _ if has_default_file(&caller.cwd)? => DEFAULT_FILE.into(),
        (None, None) => return Ok(Default::default()),
        (None, Some(name)) => {
            return Err(Error::usage(format!(
                "there is no {DEFAULT_FILE} here for profile {name}"
            ))
            .hint("name the settings file with --config"));
        }
    };
    file::layers(&launch_cluster::text::read(caller.path(&path))?, &path, profile.as_deref())
}

/// The roles of the settings file `config`, or else of `launch.toml` if there is one.
pub(crate) fn roles(
    config: Option<&Path>,
    profile: Option<&str>,
    framework: FrameworkChooser<'_>,
    caller: &Caller,
) -> Result<Vec<Role>, Error> {
    let path = config.unwrap_or(DEFAULT_FILE.as_ref());
    let must_exist = config.is_some() || has_default_file(&caller.cwd)?;
    // A submitted job has a copy of the file, even on a host that lacks the file itself.
    match launch_cluster::text::read(caller.path(path)) {
        Ok(text) => roles::read(&file::SettingsFile::new(path, &text), profile, framework),
        Err(error) if must_exist => Err(error),
        Err(_) => Ok(Vec::new()),
    }
}

/// Whether `folder` has a `launch.toml`. Settings can run commands, so another user's file in a
/// world-writable folder is refused.
fn has_default_file(folder: &Path) -> Result<bool, Error> {
    let Ok(file) = folder.join(DEFAULT_FILE).symlink_metadata() else { return Ok(false) };
    let is_public = folder.metadata().is_ok_and(|folder| folder.mode() & 0o002 != 0);
    if is_public && ![0, rustix::process::geteuid().as_raw()].contains(&file.uid()) {
        return Err(Error::usage("it belongs to another user, in a folder that all can write to")
            .at(DEFAULT_FILE)
            .hint(format!("pass --config {DEFAULT_FILE} to trust it, or --config /dev/null")));
    }
    Ok(true)
}

#[cfg(test)]
mod tests;
