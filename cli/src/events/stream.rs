//! `LAUNCH_EVENTS_FD`: each event as a line of JSON, for the program that has started `launch`.
//!
//! The job belongs to that program, so it is stopped when nothing can read the lines any more.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use launch_runner_core::Error;
use launch_supervisor::{Event, Signal, Supervisor};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::{Message, Translator};
use crate::inherited;

const VARIABLE: &str = "LAUNCH_EVENTS_FD";

static STREAM: Mutex<Option<Stream>> = Mutex::new(None);

struct Stream {
    file: File,
    sequence: u32,
    /// Dropping it ends the thread that watches the reader.
    watching: Option<PipeWriter>,
}

/// Takes over the descriptor that the variable names, if it is set.
///
/// # Safety
///
/// The process must have no other thread, since this removes the variable. It must not have opened
/// any file yet.
pub unsafe fn open() -> Result<(), Error> {
    let Some(number) = std::env::var_os(VARIABLE).filter(|it| !it.is_empty()) else {
        return Ok(());
    };
    // SAFETY: there is one thread, and it has opened no file, as the caller has promised.
    let file = unsafe {
        std::env::remove_var(VARIABLE);
        inherited::file(&number)
    };
    let file = file.map_err(|error| error.at(VARIABLE))?;
    *stream() = Some(Stream { file, sequence: 0, watching: None });
    Ok(())
}

/// Writes the events of `supervisor`'s job. One that `detaches` leaves the stream once it runs.
pub fn add_to(
    supervisor: Supervisor,
    name: Option<&str>,
    detaches: bool,
) -> Result<Supervisor, Error> {
    if stream().is_none() {
        return Ok(supervisor);
    }
    let (mut job, control) = (Translator::new(supervisor.id(), name), supervisor.control());
    when_reader_is_gone(move || control.signal(Signal::Terminate))?;
    write(job.message("begin", "looking for its hosts"));
    Ok(supervisor.subscribe(move |event| {
        for mut message in job.translate(&event) {
            if let (Event::Ended { report, .. }, "end") = (&event, message.event) {
                message.message = Some(report.message());
                message.hint = report.hint().map(str::to_owned);
                message.report = Some((**report).clone());
            }
            write(message);
        }
        if detaches && matches!(event, Event::Started { .. } | Event::Joining) {
            write(job.message("detach", "detached"));
            *stream() = None;
        }
    }))
}

/// Calls `stop` on a new thread, once the other end of the stream has been closed.
pub fn when_reader_is_gone(stop: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let mut stream = stream();
    let Some(stream) = stream.as_mut() else { return Ok(()) };
    let start = || {
        let (file, (unwanted, watching)) = (stream.file.try_clone()?, io::pipe()?);
        std::thread::Builder::new().spawn(move || {
            // Asked for nothing, `poll` reports only that the other end is closed.
            let mut waited =
                [PollFd::new(&unwanted, PollFlags::IN), PollFd::new(&file, PollFlags::empty())];
            while poll(&mut waited, None) == Err(Errno::INTR) {}
            if waited[0].revents().is_empty() && !waited[1].revents().is_empty() {
                stop();
            }
        })?;
        Ok(watching)
    };
    stream.watching = Some(start().map_err(|error: io::Error| {
        Error::cluster(format!("cannot watch {VARIABLE}: {error}"))
            .hint("check `ulimit -n` and `ulimit -u`")
    })?);
    Ok(())
}

/// Says that the scheduler has taken the job.
pub fn submitted(id: &str, name: Option<&str>) {
    write(Translator::new(id, name).message("submit", "submitted"));
}

/// Says that the command has ended with `error`, and with no job to report on.
pub fn failed(error: &Error) {
    let mut message =
        Message::new("error", error.message.lines().next().unwrap_or_default().into());
    message.exit_code = Some(error.exit_code());
    message.message = Some(error.message.clone());
    message.hint.clone_from(&error.hint);
    write(message);
}

fn write(mut message: Message) {
    if let Some(stream) = stream().as_mut() {
        message.sequence = stream.sequence;
        stream.sequence += 1;
        // A reader that is gone stops the job, and a full disk is no reason to.
        stream.file.write_all(message.line().as_bytes()).unwrap_or(());
    }
}

fn stream() -> MutexGuard<'static, Option<Stream>> {
    STREAM.lock().unwrap_or_else(PoisonError::into_inner)
}
