//! Reads an environment that is passed around as data.

use std::ffi::OsStr;

use launch_runner_core::Error;
use launch_runner_core::env::Environment;

use crate::text::{number, quoted};

/// A variable that is set, trimmed. It may be empty.
pub(crate) fn raw<'a>(environment: &'a Environment, name: &str) -> Option<&'a str> {
    environment.get(OsStr::new(name))?.to_str().map(str::trim)
}

/// A variable that is set and not empty.
pub(crate) fn get<'a>(environment: &'a Environment, name: &str) -> Option<&'a str> {
    raw(environment, name).filter(|value| !value.is_empty())
}

/// A variable that must be a whole number if it is set.
pub(crate) fn count(environment: &Environment, name: &str) -> Result<Option<u32>, Error> {
    let parse = |value| {
        number(value).ok_or_else(|| {
            Error::usage(format!("{name} is {}, not a whole number", quoted(value)))
                .hint("correct it or unset it")
        })
    };
    get(environment, name).map(parse).transpose()
}
