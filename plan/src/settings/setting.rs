//! One setting, as an option of `launch run` and the arguments that give it its value.

use std::ffi::{OsStr, OsString};
use std::sync::LazyLock;

use clap::{Arg, ArgAction, Args, Command};
use launch_runner_core::Error;

use crate::options::RunOptions;
use crate::options::spellings::has_name;

/// The options of `launch run`.
pub(super) static DEFINITION: LazyLock<Command> =
    LazyLock::new(|| RunOptions::augment_args(Command::new("launch")));

/// One option, as one layer gives it.
#[derive(Debug)]
pub(super) struct Setting {
    pub option: &'static Arg,
    /// Empty for a switch that is off.
    pub arguments: Vec<OsString>,
    /// The variable, or the file and line.
    pub location: String,
}

/// The options that are settings.
pub(super) fn options() -> impl Iterator<Item = &'static Arg> {
    DEFINITION.get_arguments().filter(|option| !option.is_hide_set())
}

/// The option that `key` names. Case is ignored, and `_` equals `-`.
pub(super) fn option(key: &str) -> Option<&'static Arg> {
    let long = normalized(key);
    options().find(|option| option.get_long() == Some(&long))
}

/// As [`option`], but `key` may also be another launcher's name for it.
pub(super) fn option_or_alias(key: &str) -> Option<&'static Arg> {
    let long = normalized(key);
    options().find(|option| has_name(option, &long))
}

pub(super) fn normalized(key: &str) -> String {
    key.to_ascii_lowercase().replace('_', "-")
}

pub(super) fn long(option: &Arg) -> &str {
    option.get_long().unwrap_or_default()
}

/// The arguments that give `option` these values. They are checked here, so that an error can name
/// the variable or the line.
pub(super) fn to_arguments(option: &Arg, values: &[OsString]) -> Result<Vec<OsString>, Error> {
    let flag = OsString::from(format!("--{}", long(option)));
    if !option.get_action().takes_values() {
        let refusal = || Error::usage(format!("{} must be true or false", long(option)));
        let times: Option<usize> = values.iter().map(|value| times(value)).sum();
        return Ok(vec![flag; times.ok_or_else(refusal)?]);
    }
    let argument = |value: &OsString| [&flag, OsStr::new("="), value].into_iter().collect();
    let arguments: Vec<OsString> = values.iter().map(argument).collect();
    let alone = Arg::new("value")
        .long(long(option).to_owned())
        .action(ArgAction::Append)
        .ignore_case(option.is_ignore_case_set())
        .value_names(option.get_value_names().unwrap_or_default().to_vec())
        .value_parser(option.get_value_parser().clone());
    match Command::new("launch").no_binary_name(true).arg(alone).try_get_matches_from(&arguments) {
        Ok(_) => Ok(arguments),
        Err(error) => Err(crate::options::usage_error(&error, "launch")),
    }
}

/// How often a switch is given.
pub(super) fn times(value: &OsStr) -> Option<usize> {
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(1),
        "false" | "no" | "off" => Some(0),
        number => number.parse::<u8>().ok().map(usize::from),
    }
}
