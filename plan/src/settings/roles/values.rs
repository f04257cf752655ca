//! The value of one key of a role, in any of the ways that people type it.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::path::PathBuf;

use launch_cluster::text::quoted;
use launch_runner_core::Error;
use toml::Spanned;
use toml::de::DeValue;

use crate::options::values::assignment;
use crate::settings::file::{SettingsFile, in_order};
use crate::settings::setting::times;

/// Errors do not have its location yet, except those of [`variables`](Self::variables).
pub(super) struct Value<'a, 'i> {
    pub file: &'a SettingsFile<'a>,
    pub key: &'static str,
    pub location: String,
    pub value: &'a Spanned<DeValue<'i>>,
}

impl Value<'_, '_> {
    pub fn text(&self) -> Result<String, Error> {
        self.scalar(self.value)
    }

    fn scalar(&self, value: &Spanned<DeValue<'_>>) -> Result<String, Error> {
        let text = self.file.scalar_text(value).ok_or_else(|| {
            Error::usage(format!("{} does not take this {}", self.key, value.get_ref().type_str()))
                .hint("write text in quotes, or a number")
        })?;
        if text.contains('\0') {
            return Err(
                Error::usage(format!("{} holds a NUL character", self.key)).hint("remove it")
            );
        }
        Ok(text)
    }

    /// `parse` says what it has expected.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Error> {
        let text = self.text()?;
        parse(&text).map_err(|expected| {
            Error::usage(format!("{} is no value for {}", quoted(&text), self.key)).hint(expected)
        })
    }

    pub fn switch(&self) -> Result<bool, Error> {
        self.parse(|text| {
            times(text.as_ref()).map(|it| it > 0).ok_or("expected true or false".into())
        })
    }

    pub fn path(&self) -> Result<PathBuf, Error> {
        Ok(self.file.relative_path(&self.text()?))
    }

    /// The items of an array, or a single value.
    pub fn list(&self) -> Result<Vec<String>, Error> {
        match self.value.get_ref().as_array() {
            Some(items) => items.iter().map(|item| self.scalar(item)).collect(),
            None => Ok(vec![self.text()?]),
        }
    }

    /// The items of an array, or one line that is split as a shell would split it.
    pub fn words(&self) -> Result<Vec<String>, Error> {
        match self.value.get_ref().is_array() {
            true => self.list(),
            false => self.parse(crate::options::values::words),
        }
    }

    /// The name, the value and the location of each entry of a table, or of each `NAME=VALUE`.
    pub fn variables(&self) -> Result<Vec<(String, String, Cow<'_, str>)>, Error> {
        let entries = match self.value.get_ref().as_table() {
            Some(table) => Vec::from_iter(in_order(table).into_iter().map(|(name, value)| {
                let text = self.scalar(value).map(|value| format!("{}={value}", name.get_ref()));
                (text, Cow::from(self.file.location(name.span())))
            })),
            None => {
                let list = self.list().map_err(|error| error.at(&self.location))?;
                Vec::from_iter(list.into_iter().map(|text| (Ok(text), Cow::from(&self.location))))
            }
        };
        let variable = |(text, location): (Result<String, Error>, _)| {
            let parsed = text.and_then(|text| {
                assignment(OsStr::new(&text).into()).map_err(|expected| {
                    Error::usage(format!("{} is no variable", quoted(&text))).hint(expected)
                })
            });
            match parsed {
                Ok((name, value)) => Ok((name, value.to_string_lossy().into_owned(), location)),
                Err(error) => Err(error.at(location)),
            }
        };
        entries.into_iter().map(variable).collect()
    }
}
