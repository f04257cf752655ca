//! Reads a command line as Python's `argparse` reads `[FLAGS] SCRIPT [ARGS...]`.
//!
//! Parsing stops at the script, and what follows keeps its bytes. Long flags take `-` or `_`, any
//! unique prefix, and `--flag=value`. Short ones may be run together. Every grammar also has
//! `--help`, and a few of `launch`'s own flags.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use launch_runner_core::Error;

use super::common::read_watching;
use crate::Request;
use crate::flag_values::FlagValues;
use crate::suggest::nearest;

/// One flag. [`Arguments`] looks it up by its first spelling.
#[derive(Debug)]
pub(crate) struct Flag {
    spellings: &'static [&'static str],
    value_name: Option<&'static str>,
    help: &'static str,
    refused: bool,
}

impl Flag {
    /// A flag with no value.
    pub(crate) const fn switch(spellings: &'static [&'static str], help: &'static str) -> Self {
        Self { spellings, value_name: None, help, refused: false }
    }

    /// A flag with one value. It may be repeated.
    pub(crate) const fn value(
        spellings: &'static [&'static str],
        value_name: &'static str,
        help: &'static str,
    ) -> Self {
        Self { spellings, value_name: Some(value_name), help, refused: false }
    }

    /// Makes using the flag an error, whose hint is the flag's help.
    pub(crate) const fn refused(mut self) -> Self {
        self.refused = true;
        self
    }

    /// Its first spelling.
    pub(crate) fn name(&self) -> &'static str {
        self.spellings.first().copied().unwrap_or_default()
    }

    /// Whether it takes no value.
    pub(crate) fn is_switch(&self) -> bool {
        self.value_name.is_none()
    }

    fn has_spelling(&self, wanted: impl Fn(&str) -> bool) -> bool {
        self.spellings.iter().any(|spelling| wanted(&spelling.replace('_', "-")))
    }
}

static HELP: Flag = Flag::switch(&["--help", "-h"], "Print this help");

/// The flags that we add to every dialect. They cannot be abbreviated, so that no abbreviation that
/// the original accepts becomes ambiguous.
static ADDED_FLAGS: [Flag; 6] = [
    Flag::switch(&["--dry-run"], "Print the plan and start nothing"),
    Flag::switch(&["--json"], "Print the dry run, or the final report, as JSON"),
    Flag::switch(&["--warm"], "Import the script's libraries once, and fork the ranks"),
    Flag::value(&["--progress"], "REGEX", "Lines that show progress; a group is the step"),
    Flag::value(
        &["--hang-timeout"],
        "D|auto",
        "Show stacks and stop after this long with no output, or no progress",
    ),
    Flag::value(&["--requeue"], "N", "In a batch job, go on in up to N new allocations"),
];

/// The flags of one command.
#[derive(Debug)]
pub(crate) struct Grammar {
    /// How it is called, such as `launch torchrun`.
    pub(crate) command: &'static str,
    /// What it does, in one line.
    pub(crate) about: &'static str,
    /// Its flags.
    pub(crate) flags: &'static [Flag],
}

impl Grammar {
    /// Reads `args`, which do not include the command's own name.
    pub(crate) fn parse(&'static self, args: &[OsString]) -> Result<Arguments, Error> {
        let mut read = Arguments { grammar: self, given: Vec::new(), script: None, rest: vec![] };
        let mut words = args.iter().peekable();
        while let Some(word) = words.next() {
            if word == "--" {
                read.script = words.next().cloned();
                break;
            }
            if !looks_like_a_flag(word) {
                read.script = Some(word.clone());
                // argparse drops a `--` that directly follows the script.
                words.next_if(|word| *word == "--");
                break;
            }
            for (flag, attached) in self.flags_in(word.as_bytes())? {
                let value = match (attached, flag.value_name) {
                    (Some(value), Some(_)) => value.to_owned(),
                    (Some(_), None) => return Err(self.usage_error(flag.name(), "takes no value")),
                    (None, None) => OsString::new(),
                    (None, Some(_)) if flag.refused => OsString::new(),
                    (None, Some(value_name)) => words
                        .next_if(|word| !looks_like_a_flag(word))
                        .cloned()
                        .ok_or_else(|| {
                            Error::usage(format!("{} needs a value", flag.name())).hint(format!(
                                "write {}={value_name} if the value starts with a dash",
                                flag.name()
                            ))
                        })?,
                };
                read.add(Occurrence { flag, value, variable: None })?;
                if std::ptr::eq(flag, &HELP) {
                    return Ok(read);
                }
            }
        }
        read.rest = words.cloned().collect();
        Ok(read)
    }

    /// The text of `--help`.
    pub(crate) fn help(&self) -> String {
        let mut text =
            format!("{}\n\nUsage: {} [FLAGS] SCRIPT [ARGS...]\n", self.about, self.command);
        for (title, refused) in [("Flags", false), ("Refused", true)] {
            let mut flags = self.all_flags().filter(|flag| flag.refused == refused).peekable();
            if flags.peek().is_some() {
                let _ = writeln!(text, "\n{title}:");
            }
            for flag in flags {
                let value = flag.value_name.map(|name| format!(" {name}")).unwrap_or_default();
                let _ =
                    writeln!(text, "  {}{value}\n      {}", flag.spellings.join(", "), flag.help);
            }
        }
        text
    }

    fn all_flags(&self) -> impl Iterator<Item = &'static Flag> + Clone {
        self.flags.iter().chain(&ADDED_FLAGS).chain([&HELP])
    }

    /// The flags in one word, each with the value that is attached to it.
    fn flags_in<'a>(&self, word: &'a [u8]) -> Result<Vec<Found<'a>>, Error> {
        if word.starts_with(b"--") {
            let mut parts = word.splitn(2, |byte| *byte == b'=');
            let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
            return Ok(vec![(self.long(&name)?, parts.next().map(OsStr::from_bytes))]);
        }
        let mut found = Vec::new();
        let mut letters = word.get(1..).unwrap_or_default();
        while let [letter, tail @ ..] = letters {
            let name = format!("-{}", char::from(*letter));
            let flag = self
                .all_flags()
                .find(|flag| flag.has_spelling(|spelling| spelling == name))
                .ok_or_else(|| self.unknown(&String::from_utf8_lossy(word)))?;
            let value = tail.strip_prefix(b"=");
            if value.is_some() || (!flag.is_switch() && !tail.is_empty()) {
                found.push((flag, Some(OsStr::from_bytes(value.unwrap_or(tail)))));
                break;
            }
            found.push((flag, None));
            letters = tail;
        }
        Ok(found)
    }

    fn long(&self, typed: &str) -> Result<&'static Flag, Error> {
        let name = typed.replace('_', "-");
        if let Some(flag) = self.all_flags().find(|flag| flag.has_spelling(|known| known == name)) {
            return Ok(flag);
        }
        let begins = |flag: &&Flag| flag.has_spelling(|known| known.starts_with(&name));
        let candidates: Vec<_> = self.flags.iter().chain([&HELP]).filter(begins).collect();
        match candidates.as_slice() {
            [flag] => Ok(flag),
            [] => Err(self.unknown(typed)),
            several => {
                let names: Vec<_> = several.iter().map(|flag| flag.name()).collect();
                Err(self.usage_error(typed, &format!("could be any of {}", names.join(", "))))
            }
        }
    }

    fn unknown(&self, typed: &str) -> Error {
        let error =
            self.usage_error(&typed.escape_debug().to_string(), "is not a flag of this command");
        match nearest(typed, self.all_flags().flat_map(|flag| flag.spellings).copied()) {
            Some(name) => error.hint(format!("did you mean {name}?")),
            None => error,
        }
    }

    fn usage_error(&self, name: &str, problem: &str) -> Error {
        Error::usage(format!("{name} {problem}"))
            .hint(format!("`{} --help` lists the flags", self.command))
    }
}

type Found<'a> = (&'static Flag, Option<&'a OsStr>);

/// As in argparse, a negative number is a value, and so is `--mca a b` given as one word.
fn looks_like_a_flag(word: &OsStr) -> bool {
    let [b'-', tail @ ..] = word.as_bytes() else { return false };
    let is_number = tail.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.');
    let name = tail.split(|byte| *byte == b'=').next().unwrap_or_default();
    !is_number && !name.contains(&b' ')
}

#[derive(Debug)]
struct Occurrence {
    flag: &'static Flag,
    value: OsString,
    /// The variable that it came from, if not from the command line.
    variable: Option<String>,
}

/// A command line that has been read. Where a flag is repeated, the last value counts.
#[derive(Debug)]
pub(crate) struct Arguments {
    grammar: &'static Grammar,
    given: Vec<Occurrence>,
    script: Option<OsString>,
    rest: Vec<OsString>,
}

impl Arguments {
    /// The help text, if it was asked for.
    pub(crate) fn help(&self) -> Option<String> {
        self.is_set("--help").then(|| self.grammar.help())
    }

    /// The first word that is not a flag.
    pub(crate) fn script(&self) -> Result<OsString, Error> {
        self.script.clone().filter(|script| !script.is_empty()).ok_or_else(|| {
            Error::usage("no script to run")
                .hint(format!("write `{} [FLAGS] SCRIPT [ARGS...]`", self.grammar.command))
        })
    }

    /// A request with the script's arguments, and the flags that we add.
    pub(crate) fn request(&self) -> Result<Request, Error> {
        let mut request = Request {
            args: self.rest.clone(),
            dry_run: self.is_set("--dry-run"),
            json: self.is_set("--json"),
            warm: self.is_set("--warm"),
            requeue: self.parsed("--requeue", "a whole number")?.unwrap_or(0),
            ..Request::default()
        };
        // A dialect with its own flag for the grace period clears this when that flag is given.
        request.supervision.leave_kill_to_scheduler = true;
        read_watching(self, "--hang-timeout", &mut request.supervision)?;
        Ok(request)
    }

    /// Takes the value of a flag that was not given from a variable.
    pub(crate) fn default_from(
        &mut self,
        flag: &'static Flag,
        variable: &str,
        value: &OsStr,
    ) -> Result<(), Error> {
        if self.is_set(flag.name()) {
            return Ok(());
        }
        self.add(Occurrence { flag, value: value.to_owned(), variable: Some(variable.to_owned()) })
    }

    /// Whether the flag was given.
    pub(crate) fn is_set(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// Every value of the flag, in order.
    pub(crate) fn all(&self, name: &str) -> impl Iterator<Item = &OsStr> {
        self.occurrences(name).map(|given| given.value.as_os_str())
    }

    fn occurrences(&self, name: &str) -> impl Iterator<Item = &Occurrence> {
        debug_assert!(self.grammar.all_flags().any(|flag| flag.name() == name), "no flag {name}");
        self.given.iter().filter(move |given| given.flag.name() == name)
    }

    fn add(&mut self, given: Occurrence) -> Result<(), Error> {
        if given.flag.refused {
            let from = given.variable.map(|name| format!(" (set by {name})")).unwrap_or_default();
            let name = given.flag.name();
            return Err(self.unsupported(&format!("{name}{from}")).hint(given.flag.help));
        }
        self.given.push(given);
        Ok(())
    }
}

impl FlagValues for Arguments {
    fn raw(&self, name: &str) -> Option<&OsStr> {
        self.all(name).last()
    }

    fn switch(&self, name: &str) -> Result<bool, Error> {
        Ok(self.is_set(name))
    }

    fn invalid(&self, name: &str, expected: &str) -> Error {
        let value = self.raw(name).unwrap_or_default();
        let error = self.grammar.usage_error(name, &format!("is {value:?}: expected {expected}"));
        match self.occurrences(name).last().and_then(|given| given.variable.as_ref()) {
            Some(variable) => error.hint(format!("the value comes from the variable {variable}")),
            None => error,
        }
    }

    fn unsupported(&self, what: &str) -> Error {
        Error::usage(format!("`{}` does not support {what}", self.grammar.command))
    }
}

#[cfg(test)]
mod tests;
