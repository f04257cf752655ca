//! What `launch` itself prints: data on stdout, its own words on stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use anstream::ColorChoice;
use anstyle::{AnsiColor, Style};
use launch_runner_core::Error;

/// Writes to stdout through a large buffer. A reader that has gone away is no error.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let mut out = BufWriter::with_capacity(1 << 18, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error
            .downcast::<Error>()
            .unwrap_or_else(|error| Error::cluster(format!("cannot write to stdout: {error}")))),
        _ => Ok(()),
    }
}

/// Prints `text` as it is on stdout.
pub fn print(text: impl Display) -> Result<(), Error> {
    stream(|out| write!(out, "{text}"))
}

/// Turns colour on or off for good. With none, a terminal gets it.
pub fn set_color(color: Option<bool>) {
    if let Some(on) = color {
        if on { ColorChoice::Always } else { ColorChoice::Never }.write_global();
    }
}

/// Whether stdout is a terminal whose user wants colour.
pub fn stdout_takes_color() -> bool {
    anstream::AutoStream::choice(&io::stdout()) != ColorChoice::Never
}

/// Prints an error and its hint.
pub fn error(error: &Error) {
    say(AnsiColor::Red, "error", &error.message);
    if let Some(hint) = &error.hint {
        say(AnsiColor::Cyan, "hint", hint);
    }
}

/// Prints a warning.
pub fn warn(message: impl Display) {
    say(AnsiColor::Yellow, "warning", message);
}

/// Prints a remark.
pub fn note(message: impl Display) {
    say(AnsiColor::Blue, "launch", message);
}

fn say(color: AnsiColor, label: &str, message: impl Display) {
    let style = Style::new().fg_color(Some(color.into())).bold();
    let line = format!("{style}{label}:{style:#} {message}\n");
    // With stderr gone there is nobody left to tell.
    let _ = anstream::stderr().write_all(line.as_bytes());
}
