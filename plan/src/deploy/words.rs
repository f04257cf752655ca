//! Splits a `server_cmd` into arguments.
//!
//! `shell_words` cannot do it: `#` is ordinary here, and a variable is replaced even inside single
//! quotes, while its value must never be split or unquoted.

use launch_cluster::text::quoted;

use super::fields::Field;
use super::problem::{Result, Warnings};
use super::references::{Budget, Token, shell_form, tokens};
use super::yaml::is_unicode_space;
use crate::roles::{Template, Variables};

#[derive(Default)]
struct Splitter {
    words: Vec<Template>,
    word: Template,
    /// The word has had quotes, so it counts even if it is empty.
    quoted: bool,
    open_quote: Option<char>,
    after_backslash: bool,
    has_unicode_space: bool,
}

impl Splitter {
    fn push(&mut self, c: char) {
        self.word.push_str(c.encode_utf8(&mut [0; 4]));
    }

    fn read(&mut self, c: char) {
        if std::mem::take(&mut self.after_backslash) {
            match (self.open_quote, c) {
                (_, '\n') => {}
                // YAML's `>` turns the line break after a shell's `\` into a space.
                (None, ' ') if !self.in_word() => {}
                (None, _) | (Some(_), '"' | '\\') => self.push(c),
                (Some(_), _) => {
                    self.push('\\');
                    self.push(c);
                }
            }
            return;
        }
        match (self.open_quote, c) {
            (Some(quote), _) if quote == c => self.open_quote = None,
            (None | Some('"'), '\\') => self.after_backslash = true,
            (None, '\'' | '"') => {
                self.open_quote = Some(c);
                self.quoted = true;
            }
            (None, ' ' | '\t' | '\r' | '\n') => self.end_word(),
            (quote, _) => {
                self.has_unicode_space |= quote.is_none() && is_unicode_space(c);
                self.push(c);
            }
        }
    }

    fn in_word(&self) -> bool {
        self.quoted || self.word.literal() != Some("")
    }

    fn end_word(&mut self) {
        if self.in_word() {
            self.words.push(std::mem::take(&mut self.word));
        }
        self.quoted = false;
    }
}

/// The arguments of `command`, with `variables` replaced once. An unknown name stays as typed, with
/// a warning.
pub(super) fn split(
    command: &Field<'_>,
    variables: &Variables,
    budget: &mut Budget,
    warnings: &mut Warnings,
) -> Result<Vec<Template>> {
    let mut splitter = Splitter::default();
    for token in tokens(command.text()?) {
        let (text, unexpanded) = match token {
            Token::Text(text) => (text, shell_form(text)),
            Token::Reference { name, typed } => match variables.get(name) {
                Some(value) => {
                    if std::mem::take(&mut splitter.after_backslash)
                        && splitter.open_quote.is_some()
                    {
                        splitter.push('\\');
                    }
                    budget.append(&mut splitter.word, value, command.line)?;
                    continue;
                }
                None => (typed, Some(typed)),
            },
        };
        if let Some(typed) = unexpanded {
            let typed = quoted(typed);
            command.warn(
                warnings,
                format_args!("has {typed}, which the file does not set: it stays as typed"),
            );
        }
        budget.charge(text.len(), command.line)?;
        for c in text.chars() {
            splitter.read(c);
        }
    }
    if let Some(quote) = splitter.open_quote {
        return Err(command.problem(format_args!("has a {quote} that is never closed")));
    }
    if splitter.has_unicode_space {
        command.warn(
            warnings,
            "has a no-break or other special space, which does not end an argument",
        );
    }
    splitter.end_word();
    if splitter.words.first().is_none_or(|program| program.literal() == Some("")) {
        return Err(command.problem("names no program"));
    }
    Ok(splitter.words)
}
