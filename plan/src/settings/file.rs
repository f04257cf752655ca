//! The settings file.

use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ValueHint};
use launch_cluster::text::quoted;
use launch_cluster::warnings::Warnings;
use launch_runner_core::Error;
use launch_runner_core::limits::MAX_FILE_ENTRIES;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use super::roles::names_roles;
use super::setting::{Setting, long, normalized, option_or_alias, options, to_arguments};
use crate::options::spellings::advice;
use crate::suggest::nearest;

/// The settings at the top of the file, and then those of `profile`, and the warnings about them.
/// Every profile is checked.
pub(super) fn layers(
    text: &str,
    path: &Path,
    profile: Option<&str>,
) -> Result<(Vec<Vec<Setting>>, Vec<String>), Error> {
    let file = SettingsFile::new(path, text);
    let top = file.parse()?;
    let (tables, plain): (Vec<_>, Vec<_>) = in_order(top.get_ref())
        .into_iter()
        .partition(|(key, value)| names_profiles(key.get_ref()) && value.get_ref().is_table());
    let mut warnings = Warnings::default();
    file.warn_of_settings_in_env(&plain, &mut warnings);
    let mut layers = vec![file.settings(plain)?];
    let mut names = Vec::new();
    for (name, value) in tables.iter().filter_map(|(_, all)| all.get_ref().as_table()).flatten() {
        let table = value.get_ref().as_table().ok_or_else(|| {
            Error::usage("a profile needs a name")
                .at(file.location(name.span()))
                .hint("start it with a line such as [profile.big]")
        })?;
        let settings = file.settings(in_order(table))?;
        names.push(name.get_ref().as_ref());
        if profile == Some(name.get_ref()) {
            file.warn_of_settings_in_env(&in_order(table), &mut warnings);
            layers.push(settings);
        }
    }
    match profile {
        Some(name) if !names.contains(&name) => {
            Err(Error::usage(format!("there is no profile {name}")).at(path.display()).hint(
                match names.is_empty() {
                    true => format!("add a table [profile.{name}]"),
                    false => format!("it has {}", names.join(", ")),
                },
            ))
        }
        _ => Ok((layers, warnings.in_file(&path.display().to_string()))),
    }
}

/// Refuses too many entries before they are parsed, since each may take a kilobyte of memory.
fn check_size(text: &str) -> Result<(), Error> {
    use TokenKind::{Comma, Dot, Equals, LeftSquareBracket};

    let tokens = toml_parser::Source::new(text).lex().map(|token| token.kind());
    let mut entries =
        tokens.filter(|kind| matches!(kind, Comma | Dot | Equals | LeftSquareBracket));
    match entries.nth(MAX_FILE_ENTRIES) {
        None => Ok(()),
        Some(_) => Err(Error::usage(format!(
            "more than the limit of {MAX_FILE_ENTRIES} keys and array items"
        ))
        .hint("pass such data to the program in a file of its own")),
    }
}

/// A hint for a syntax error. Pasted text often contains characters that are hard to see.
fn syntax_hint(text: &str, at: usize) -> String {
    let (before, after) = text.split_at_checked(at).unwrap_or_default();
    let line = [before.rsplit('\n').next(), after.split('\n').next()].into_iter().flatten();
    match line.flat_map(str::chars).find(|c| *c == '`' || !(c.is_ascii() || c.is_alphanumeric())) {
        Some('`') => "remove the backticks: they are not TOML".to_owned(),
        Some(odd) => {
            format!("the line contains U+{:04X}: retype its spaces and quotes", odd as u32)
        }
        None => "the file is TOML, where text is quoted: launcher = \"slurm\"".to_owned(),
    }
}

pub(super) type KeyValue<'a, 'i> =
    (&'a Spanned<std::borrow::Cow<'i, str>>, &'a Spanned<DeValue<'i>>);

pub(super) fn in_order<'a, 'i>(table: &'a DeTable<'i>) -> Vec<KeyValue<'a, 'i>> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}

pub(super) fn names_profiles(key: &str) -> bool {
    key.eq_ignore_ascii_case("profile") || key.eq_ignore_ascii_case("profiles")
}

pub(super) struct SettingsFile<'a> {
    path: &'a Path,
    text: &'a str,
    /// Where each line but the first begins.
    line_starts: Vec<usize>,
}

impl<'a> SettingsFile<'a> {
    pub fn new(path: &'a Path, text: &'a str) -> Self {
        Self { path, text, line_starts: text.match_indices('\n').map(|(at, _)| at + 1).collect() }
    }

    pub fn parse(&self) -> Result<Spanned<DeTable<'a>>, Error> {
        check_size(self.text).map_err(|error| error.at(self.path.display()))?;
        DeTable::parse(self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            Error::usage(error.message().trim_end())
                .hint(syntax_hint(self.text, span.start))
                .at(self.location(span))
        })
    }

    fn line(&self, span: Range<usize>) -> usize {
        self.line_starts.partition_point(|start| *start <= span.start) + 1
    }

    pub fn location(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.path.display(), self.line(span))
    }

    fn settings(&self, entries: Vec<KeyValue<'_, '_>>) -> Result<Vec<Setting>, Error> {
        let setting = |(key, value): KeyValue<'_, '_>| {
            let location = self.location(key.span());
            let at_key = |error: Error| error.at(&location);
            let option = find_option(key.get_ref(), value.get_ref()).map_err(at_key)?;
            let values = match value.get_ref() {
                DeValue::Table(table) if long(option) == "env" => self.variables(option, table)?,
                _ => self.values(option, value).map_err(at_key)?,
            };
            let values =
                Vec::from_iter(values.iter().map(|value| self.resolve_path(option, value)));
            let arguments = to_arguments(option, &values).map_err(at_key)?;
            Ok(Setting { option, arguments, location })
        };
        // Roles are read only when they are run.
        entries.into_iter().filter(|(key, _)| !names_roles(key.get_ref())).map(setting).collect()
    }

    /// Each entry of an `env` table, as `NAME=VALUE`.
    fn variables(&self, env: &Arg, table: &DeTable<'_>) -> Result<Vec<String>, Error> {
        let variable = |(key, value): KeyValue<'_, '_>| {
            let name = key.get_ref();
            let value = self.scalar(env, value).map_err(|error| {
                let hint = match is_setting(name) {
                    true => format!("{} is a setting: move it above the env table", quoted(name)),
                    false => "a variable's value is a string, a number, true or false".to_owned(),
                };
                error.hint(hint).at(self.location(key.span()))
            })?;
            Ok(format!("{name}={value}"))
        };
        in_order(table).into_iter().map(variable).collect()
    }

    /// A line that is added at the end of a file belongs to its last table, which is often `[env]`.
    /// No such slip puts a key into `env = { ... }`.
    fn warn_of_settings_in_env(&self, entries: &[KeyValue<'_, '_>], warnings: &mut Warnings) {
        let has_header = |table: &Spanned<_>| self.typed(table).starts_with('[');
        let tables = entries
            .iter()
            .filter(|(key, table)| normalized(key.get_ref()) == "env" && has_header(table));
        let keys = tables
            .filter_map(|(_, table)| table.get_ref().as_table())
            .flat_map(|table| table.keys());
        for key in keys.filter(|key| is_setting(key.get_ref())) {
            let name = quoted(key.get_ref());
            warnings.add(
                self.line(key.span()),
                format!(
                    "{name} is below [env], so it is a variable; move it above to set the option"
                ),
            );
        }
    }

    fn typed(&self, value: &Spanned<DeValue<'_>>) -> &str {
        self.text.get(value.span()).unwrap_or_default()
    }

    /// A value as it would be typed, once for each time that the option is given.
    fn values(&self, option: &Arg, value: &Spanned<DeValue<'_>>) -> Result<Vec<String>, Error> {
        let DeValue::Array(items) = value.get_ref() else {
            return Ok(vec![self.scalar(option, value)?]);
        };
        let items = items.iter().map(|item| self.scalar(option, item));
        let items: Vec<String> = items.collect::<Result<_, _>>()?;
        match long(option) {
            "launcher-args" | "wrap" => Ok(vec![shell_words::join(items)]),
            "show" => Ok(vec![items.join(",")]),
            _ if matches!(option.get_action(), ArgAction::Append) => Ok(items),
            _ => Err(wrong_type(option, value.get_ref())),
        }
    }

    fn scalar(&self, option: &Arg, value: &Spanned<DeValue<'_>>) -> Result<String, Error> {
        let takes_switch = long(option) == "env" || !option.get_action().takes_values();
        let text = self.scalar_text(value).filter(|_| takes_switch || !value.get_ref().is_bool());
        text.ok_or_else(|| wrong_type(option, value.get_ref()))
    }

    /// A single value as it would be typed. `None` for an array or a table.
    pub fn scalar_text(&self, value: &Spanned<DeValue<'_>>) -> Option<String> {
        match value.get_ref() {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).ok().map(|it| it.to_string())
            }
            DeValue::Float(number) => Some(number.as_str().to_owned()),
            // To TOML, the duration `04:00:00` is a time of day.
            DeValue::Datetime(_) => Some(self.typed(value).to_owned()),
            DeValue::Boolean(on) => Some(on.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => None,
        }
    }

    fn resolve_path(&self, option: &Arg, value: &str) -> OsString {
        let is_path = matches!(option.get_value_hint(), ValueHint::FilePath | ValueHint::DirPath);
        if is_path { self.relative_path(value).into() } else { value.into() }
    }

    /// A relative path starts at the file's own folder.
    pub fn relative_path(&self, value: &str) -> PathBuf {
        match self.path.parent() {
            Some(folder) if !Path::new(value).starts_with("~") => folder.join(value),
            _ => value.into(),
        }
    }
}

/// Whether a key is written as a setting is. `PYTHON` and `NAME` are ordinary variables.
fn is_setting(key: &str) -> bool {
    !key.contains(char::is_uppercase) && option_or_alias(key).is_some()
}

fn find_option(key: &str, value: &DeValue<'_>) -> Result<&'static Arg, Error> {
    match option_or_alias(key) {
        Some(option) if matches!(long(option), "config" | "profile") => {
            let name = long(option);
            Err(Error::usage(format!("{name} cannot be set in the settings file"))
                .hint(format!("pass --{name}, or set LAUNCH_{}", name.to_ascii_uppercase())))
        }
        Some(option) => Ok(option),
        None => {
            let name = normalized(key);
            let names = Vec::from_iter(options().filter_map(Arg::get_long));
            let guess = || nearest(&name, names).map(|name| format!("did you mean `{name}`?"));
            let hint = advice(&format!("--{name}"), None).or_else(guess).unwrap_or_else(|| {
                match value.is_table() {
                    true => "the tables are [env], [role.NAME] and [profile.NAME]",
                    false if !key.contains(char::is_lowercase) => "variables go below [env]",
                    false => "the keys are the long options of `launch --help`",
                }
                .to_owned()
            });
            Err(Error::usage(format!("unknown key {}", quoted(key))).hint(hint))
        }
    }
}

fn wrong_type(option: &Arg, value: &DeValue<'_>) -> Error {
    let name = long(option);
    let help = option.get_help().map(ToString::to_string).unwrap_or_default();
    Error::usage(format!("{name} does not take this {}", value.type_str()))
        .hint(format!("--{name}: {help}"))
}
