//! Receiving the working directory, into a new folder of the cache, and later updates to it.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use launch_runner_core::Error;

use super::background::{Notifier, TaskResult};
use crate::os::{self, OrLog, limits};
use crate::protocol::{FromAgent, SyncPart};

/// How long an agent that is about to exit waits for a partial copy to be removed.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(3);

/// Hands the parts to a thread that writes them. The head bounds how many can be waiting.
#[derive(Default)]
pub struct SyncReceiver(Option<Writer>);

struct Writer {
    parts: mpsc::Sender<SyncPart>,
    /// One for the copy, and one for each update.
    outcomes: Arc<Mutex<mpsc::Receiver<Result<PathBuf, Error>>>>,
    /// How many of those are still to be waited for.
    awaited: usize,
    /// Nothing is sent on it. It closes when the thread has ended.
    running: mpsc::Receiver<()>,
}

impl SyncReceiver {
    pub fn receive(&mut self, part: SyncPart, notifier: Notifier) -> Result<(), Error> {
        if let SyncPart::Begin(_) = part {
            self.0 = Some(Writer::start(notifier)?);
        }
        if let Some(writer) = &mut self.0 {
            writer.awaited +=
                usize::from(matches!(part, SyncPart::Begin(_) | SyncPart::ExpectUpdate));
            writer.parts.send(part).or_log("pass on a part of the copy");
        }
        Ok(())
    }

    /// `None` unless a copy or an update has been announced since the last call.
    pub fn pending(&mut self) -> Option<PendingCopy> {
        let writer = self.0.as_mut().filter(|writer| writer.awaited > 0)?;
        Some(PendingCopy {
            outcomes: Arc::clone(&writer.outcomes),
            count: std::mem::take(&mut writer.awaited),
        })
    }
}

pub struct PendingCopy {
    outcomes: Arc<Mutex<mpsc::Receiver<Result<PathBuf, Error>>>>,
    count: usize,
}

impl PendingCopy {
    /// Gives the copy's folder.
    pub fn wait(self) -> Result<PathBuf, Error> {
        let outcomes = self.outcomes.lock().unwrap_or_else(PoisonError::into_inner);
        let last = outcomes.iter().nth(self.count - 1);
        last.unwrap_or_else(|| Err(Error::cluster("the copy for --sync is incomplete")))
    }
}

impl Drop for SyncReceiver {
    fn drop(&mut self) {
        if let Some(Writer { parts, running, .. }) = self.0.take() {
            drop(parts);
            running.recv_timeout(CLEAN_UP_TIMEOUT).unwrap_or(());
        }
    }
}

impl Writer {
    fn start(notifier: Notifier) -> Result<Self, Error> {
        let ((parts, received), (done, outcomes)) = (mpsc::channel(), mpsc::channel());
        let (alive, running) = mpsc::channel();
        let write = move || {
            let mut copy = FolderCopy::default();
            for part in received {
                let is_last = part == SyncPart::End;
                if part == SyncPart::Mark {
                    notifier.send(TaskResult::Message(FromAgent::SyncWritten));
                }
                copy.receive(part);
                if is_last {
                    let outcome = copy.error.clone().map_or(Ok(copy.destination.clone()), Err);
                    done.send(outcome).or_log("hand over the copy");
                }
            }
            drop((copy, alive));
        };
        std::thread::Builder::new().spawn(write).map_err(|it| limits::cannot_start_thread(&it))?;
        Ok(Self { parts, outcomes: Arc::new(outcomes.into()), awaited: 0, running })
    }
}

/// The copy is written under another name and renamed at the end, so a partial one is never used.
#[derive(Default)]
struct FolderCopy {
    partial: Option<PathBuf>,
    destination: PathBuf,
    file: Option<File>,
    /// The copy is in its place, so the parts from now on are updates.
    is_complete: bool,
    error: Option<Error>,
}

impl FolderCopy {
    fn receive(&mut self, part: SyncPart) {
        if self.error.is_none()
            && let Err(error) = self.write(part)
        {
            let message = format!("cannot copy to {}: {error}", self.destination.display());
            let hint = limits::hint(&error)
                .unwrap_or("set XDG_CACHE_HOME on that host to a folder with room".into());
            self.error = Some(Error::cluster(message).hint(hint));
            self.discard_partial();
        }
    }

    fn write(&mut self, part: SyncPart) -> io::Result<()> {
        let root = self.partial.clone().unwrap_or_else(|| self.destination.clone());
        match part {
            SyncPart::Begin(name) => self.begin(&name)?,
            SyncPart::End => {
                self.partial.as_ref().map_or(Ok(()), |it| fs::rename(it, &self.destination))?;
                (self.partial, self.file, self.is_complete) = (None, None, true);
            }
            _ if self.partial.is_none() && !self.is_complete => {}
            SyncPart::Mark | SyncPart::ExpectUpdate => {}
            SyncPart::Remove(path) => remove(&root.join(path)),
            SyncPart::Folder(path) => fs::create_dir_all(root.join(path))?,
            SyncPart::Link { path, target } => {
                std::os::unix::fs::symlink(target, self.make_room(&path))?
            }
            SyncPart::File { path, mode } => {
                let mut options = OpenOptions::new();
                self.file = Some(
                    options.write(true).create_new(true).mode(mode).open(self.make_room(&path))?,
                );
            }
            SyncPart::Bytes(bytes) => {
                self.file.as_ref().map_or(Ok(()), |mut f| f.write_all(&bytes))?
            }
        }
        Ok(())
    }

    /// Where `path` goes. A rank, or the same update to an earlier agent, may have put a file there.
    fn make_room(&self, path: &OsStr) -> PathBuf {
        let path = self.partial.as_ref().unwrap_or(&self.destination).join(path);
        if self.is_complete {
            remove(&path);
        }
        path
    }

    fn discard_partial(&mut self) {
        if let Some(partial) = self.partial.take() {
            fs::remove_dir_all(partial).or_log("remove a partial copy");
        }
    }

    fn begin(&mut self, name: &str) -> io::Result<()> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let home = || variable("HOME").map(|home| PathBuf::from(home).join(".cache"));
        let cache = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
        let copies = cache.ok_or_else(|| io::Error::other("HOME is not set"))?.join("launch/sync");
        self.destination = copies.join(name);
        if self.destination.is_dir() {
            // An earlier attempt of this job made it, and may have saved checkpoints in it.
            return Ok(());
        }
        let partial = copies.join(format!(".partial-{:016x}", os::random()));
        DirBuilder::new().recursive(true).mode(0o700).create(&partial)?;
        self.partial = Some(partial);
        Ok(())
    }
}

impl Drop for FolderCopy {
    fn drop(&mut self) {
        self.discard_partial();
    }
}

/// A folder stays while the ranks have files in it, and what is not there needs no removing.
fn remove(path: &Path) {
    fs::remove_file(path).or_else(|_| fs::remove_dir(path)).or_log("remove a part of the copy");
}
