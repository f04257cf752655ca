//! The `$NAME` references in a file's values, and the limit on what they grow to.

use super::problem::{Problem, Result};
use crate::roles::Template;

/// The most that a file's commands and variables may grow to, over all its servers.
const MAX_EXPANDED_BYTES: usize = 128 << 20;

/// Counts what expansion has produced, since variables made of variables grow exponentially.
#[derive(Debug, Default)]
pub(super) struct Budget(usize);

impl Budget {
    pub fn charge(&mut self, bytes: usize, line: usize) -> Result<()> {
        self.0 += bytes + size_of::<Template>();
        if self.0 <= MAX_EXPANDED_BYTES {
            return Ok(());
        }
        let limit = MAX_EXPANDED_BYTES >> 20;
        Err(Problem::new(
            line,
            format!("commands and variables grow past the limit of {limit} MiB"),
        ))
    }

    /// Appends `value` to `target`, and counts it.
    pub fn append(&mut self, target: &mut Template, value: &Template, line: usize) -> Result<()> {
        self.charge(value.bytes(), line)?;
        target.append(value);
        Ok(())
    }
}

/// A piece of text that may refer to variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Text(&'a str),
    /// `$NAME` or `${NAME}`.
    Reference {
        name: &'a str,
        typed: &'a str,
    },
}

/// Splits `text` into references and plain text. Other uses of `${`, such as `${A:-b}`, are plain
/// text.
pub(super) fn tokens(mut text: &str) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        let first = text.chars().next()?;
        let (token, length) = match reference(text) {
            Some((name, typed)) => (Token::Reference { name, typed }, typed.len()),
            None => {
                let skip = first.len_utf8();
                let length = text.get(skip..)?.find('$').map_or(text.len(), |at| skip + at);
                (Token::Text(text.get(..length)?), length)
            }
        };
        text = text.get(length..)?;
        Some(token)
    })
}

/// The name and the full text of the reference that `text` starts with.
fn reference(text: &str) -> Option<(&str, &str)> {
    let rest = text.strip_prefix('$')?;
    let (rest, braces) = rest.strip_prefix('{').map_or((rest, 0), |rest| (rest, 2));
    let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len());
    let (name, after) = rest.split_at(end);
    let complete = !name.is_empty() && (braces == 0 || after.starts_with('}'));
    complete.then_some((name, text.get(..1 + name.len() + braces)?))
}

/// The `${...}` that `text` starts with, where that is shell syntax and not a reference.
pub(super) fn shell_form(text: &str) -> Option<&str> {
    text.starts_with("${").then(|| text.split_inclusive('}').next()).flatten()
}
