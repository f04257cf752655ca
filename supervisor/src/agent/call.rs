//! The agent's side of a call: a folder with the files of its input, and with the socket on which
//! the host's ranks hand over their results.
//!
//! One thread first writes the files, and then serves the socket.

mod input;
mod results;

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use launch_runner_core::Error;
use launch_runner_core::env::Edits;

use super::background::{Notifier, TaskResult};
use super::prepare::PreparedHost;
use super::temp_folder::TempFiles;
use crate::os::{OrLog, limits};
use crate::protocol::{CallFromAgent, CallToAgent, FromAgent};

const FOLDER: &str = "call";
const SOCKET: &str = "results";
const SEARCH_PATH: &str = "PYTHONPATH";

/// Hands the head's messages to the thread. The head bounds how many can be waiting. Dropping this
/// ends whatever the thread is waiting for from the head.
#[derive(Default)]
pub struct CallReceiver {
    messages: Option<mpsc::Sender<CallToAgent>>,
    pending: Option<PendingInput>,
}

/// The input, while it is on its way.
pub struct PendingInput(mpsc::Receiver<Result<PathBuf, Error>>);

/// The folder that has the input.
pub struct CallFolder(PathBuf);

/// The thread's connection to the head.
struct Head {
    messages: mpsc::Receiver<CallToAgent>,
    send: Box<dyn Fn(CallFromAgent) + Send>,
}

impl CallReceiver {
    /// `window` is how many bytes of results may be on their way.
    pub fn receive(
        &mut self,
        message: CallToAgent,
        files: Arc<TempFiles>,
        window: u32,
        notifier: Notifier,
    ) -> Result<(), Error> {
        let CallToAgent::Begin(size) = message else {
            self.messages.as_ref().map(|it| it.send(message).or_log("pass on a part of the call"));
            return Ok(());
        };
        let ((sender, messages), (done, outcome)) = (mpsc::channel(), mpsc::channel());
        let send = move |message| notifier.send(TaskResult::Message(FromAgent::Call(message)));
        let head = Head { messages, send: Box::new(send) };
        let run = move || {
            let (folder, listener) = match write_input(&files, size, &head) {
                Ok(written) => written,
                Err(error) => return drop(done.send(Err(error))),
            };
            done.send(Ok(folder)).or_log("hand over the input of the call");
            results::serve(&listener, window, &head);
        };
        std::thread::Builder::new().spawn(run).map_err(|it| limits::cannot_start_thread(&it))?;
        *self = Self { messages: Some(sender), pending: Some(PendingInput(outcome)) };
        Ok(())
    }

    /// `None` for a job that is no call.
    pub fn pending(&mut self) -> Option<PendingInput> {
        self.pending.take()
    }
}

impl PendingInput {
    pub fn wait(self) -> Result<CallFolder, Error> {
        let incomplete = |_| Error::cluster("the function and its arguments have not arrived");
        self.0.recv().map_err(incomplete)?.map(CallFolder)
    }
}

impl CallFolder {
    /// Has Python find its modules here first, in the ranks of all the agents of `host`.
    pub fn add_to(self, host: &mut PreparedHost) {
        let mut search = self.0.into_os_string();
        if let Some(own) = host.context.env.get(OsStr::new(SEARCH_PATH)).filter(|it| !it.is_empty())
        {
            search.extend([OsStr::new(":"), own]);
        }
        let mut edits = Edits::default();
        edits.set(SEARCH_PATH, search);
        edits.apply(&mut host.context.env);
        host.prepared.call = edits;
    }
}

fn write_input(
    files: &TempFiles,
    size: u64,
    head: &Head,
) -> Result<(PathBuf, UnixListener), Error> {
    let (folder, listener) = files.create(FOLDER, |folder| make_folder(folder, size))?;
    input::unpack(input::Pieces::new(head, size), &folder).map_err(|error| {
        let mut error = limits::cannot(format_args!("write to {}", folder.display()), &error);
        error.hint.get_or_insert("set TMPDIR on that host to a folder with room".into());
        error
    })?;
    Ok((folder, listener))
}

/// This fails where there is no room or the path is too long for a socket, so that the next place
/// for temporary files is tried.
fn make_folder(folder: &Path, size: u64) -> io::Result<UnixListener> {
    fs::create_dir(folder)?;
    let disk = rustix::fs::statvfs(folder)?;
    // A file system in memory that has no limit reports no blocks at all.
    if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < size {
        return Err(rustix::io::Errno::NOSPC.into());
    }
    UnixListener::bind(folder.join(SOCKET))
}
