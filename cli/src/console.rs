//! What `launch` itself prints: data on stdout, its messages on stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anstream::ColorChoice;
use anstyle::{AnsiColor, Style};
use launch_runner_core::{Error, escape};
use launch_supervisor::jobs;

/// The folder of the job whose head this process is.
static JOB_FOLDER: OnceLock<PathBuf> = OnceLock::new();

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

/// Prints text that quotes users or hosts on stdout, with control characters escaped.
pub fn print_escaped(text: impl Display) -> Result<(), Error> {
    print(escape::text(&text.to_string()))
}

/// Prints JSON on stdout. Its strings keep their values, and cannot act on a terminal.
pub fn print_json(json: impl Display) -> Result<(), Error> {
    print(escape::json(&json.to_string()))
}

/// Turns colour on or off for this process. With `None`, only a terminal gets colour.
pub fn set_color(color: Option<bool>) {
    if let Some(on) = color {
        if on { ColorChoice::Always } else { ColorChoice::Never }.write_global();
    }
}

/// Whether stdout is a terminal whose user wants colour.
pub fn stdout_takes_color() -> bool {
    anstream::AutoStream::choice(&io::stdout()) != ColorChoice::Never
}

/// From here on, a message that goes to this job's folder has its time noted, for `launch logs`.
pub fn date_messages_in(folder: &Path) {
    JOB_FOLDER.get_or_init(|| folder.to_owned());
}

/// Prints an error and its hint.
pub fn error(error: &Error) {
    print_labelled(AnsiColor::Red, "error", &error.message);
    if let Some(hint) = &error.hint {
        print_labelled(AnsiColor::Cyan, "hint", hint);
    }
}

/// Prints a warning.
pub fn warn(message: impl Display) {
    print_labelled(AnsiColor::Yellow, "warning", message);
}

/// Prints a message that is neither an error nor a warning.
pub fn note(message: impl Display) {
    print_labelled(AnsiColor::Blue, "launch", message);
}

fn print_labelled(color: AnsiColor, label: &str, message: impl Display) {
    let style = Style::new().fg_color(Some(color.into())).bold();
    let message = escape::text(&message.to_string());
    let line = format!("{style}{label}:{style:#} {message}\n");
    // The time comes first, so that a reader never finds a message without it.
    if let Some(folder) = JOB_FOLDER.get() {
        ignore_stderr_error(jobs::note_message_time(folder));
    }
    ignore_stderr_error(anstream::stderr().write_all(line.as_bytes()));
}

/// Writes `text` as it is on stderr.
pub fn write_stderr(text: &str) {
    ignore_stderr_error(io::stderr().write_all(text.as_bytes()));
}

/// There is nowhere to report that stderr cannot be written, since the log goes there too.
fn ignore_stderr_error(_result: io::Result<()>) {}
