//! Letting a job outlive its terminal.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};

use launch_runner_core::Error;
use rustix::process::{Pid, WaitOptions, waitpid};

use super::{Entry, MESSAGES};

/// Which of the two processes this is, after [`detach`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Detached {
    /// The new one, which is to run the job.
    Head(Terminal),
    /// The first one, now that the job with this id has left the terminal.
    Left(String),
    /// The first one, now that the job has ended with this code before it could leave.
    Ended(u8),
}

/// The head's hold on the terminal, where it can still be interrupted and show its errors.
#[derive(Debug)]
pub struct Terminal(PipeWriter);

/// Splits this process in two. The first waits until the second has left the terminal.
///
/// # Safety
///
/// The process must have no other thread, since it forks.
pub unsafe fn detach() -> Result<Detached, Error> {
    let cannot = |error: io::Error| Error::cluster(format!("cannot detach: {error}"));
    let (mut news, terminal) = io::pipe().map_err(cannot)?;
    let nothing = File::options().read(true).write(true).open("/dev/null").map_err(cannot)?;
    // SAFETY: there is one thread, as the caller has promised.
    let head = unsafe { libc::fork() };
    if head < 0 {
        return Err(cannot(io::Error::last_os_error()));
    }
    if head == 0 {
        let muted =
            rustix::stdio::dup2_stdin(&nothing).and_then(|()| rustix::stdio::dup2_stdout(&nothing));
        return muted
            .map(|()| Detached::Head(Terminal(terminal)))
            .map_err(|error| cannot(error.into()));
    }
    drop(terminal);
    let mut id = String::new();
    news.read_to_string(&mut id).map_err(cannot)?;
    if !id.is_empty() {
        return Ok(Detached::Left(id));
    }
    let status = waitpid(Pid::from_raw(head), WaitOptions::empty()).ok().flatten();
    Ok(Detached::Ended(
        status.and_then(|(_, status)| status.exit_status()).map_or(125, |code| code as u8),
    ))
}

impl Terminal {
    /// Leaves the terminal. From here on, stderr goes to the job's folder.
    pub fn leave(mut self, entry: &Entry) -> io::Result<()> {
        let messages = File::create(entry.folder().join(MESSAGES));
        rustix::stdio::dup2_stderr(messages.or_else(|_| File::create("/dev/null"))?)?;
        rustix::process::setsid()?;
        self.0.write_all(entry.record.id.as_bytes())
    }
}
