//! Sending the working directory to a host, and later the edits that a restart is to run.

mod copy;
mod listing;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use launch_runner_core::Error;
use tokio::sync::mpsc;

pub use self::copy::{pack, unpack};
use self::listing::{Listing, unreadable_at};
use crate::machine::MachineInput;
use crate::model::AgentId;
use crate::os::blocking::BlockingThread;
use crate::protocol::link::Sender;
use crate::protocol::{FromAgent, SyncPart, ToAgent};
use crate::transport::EventSender;

/// How much is queued before waiting, which is also the most that a heartbeat waits behind.
const PIECE: usize = 128 << 10;
/// What an entry counts for in a piece, besides its contents.
const ENTRY_SIZE: usize = 1 << 10;
/// How many pieces may be on their way to a host's disk.
const PIECES_IN_FLIGHT: usize = 64;

/// The first copy, or one update. It is filled in on the reading thread, before it is read there.
type Batch = Arc<OnceLock<Result<Vec<SyncPart>, Error>>>;

/// What is to be copied, listed once so that every host gets the same files.
pub struct SyncFolder {
    root: PathBuf,
    first: Batch,
    latest: Mutex<Listing>,
    /// Reads the files, for all hosts.
    reader: BlockingThread,
}

impl SyncFolder {
    /// This takes as long as the folder is large or its disk is slow.
    pub fn list(root: &Path) -> Result<Self, Error> {
        let listing = Listing::of(root)?;
        let first = Arc::new(Ok(listing.changes_since(&Listing::default())).into());
        Ok(Self {
            root: root.to_owned(),
            first,
            latest: listing.into(),
            reader: BlockingThread::default(),
        })
    }

    fn list_changes(&self) -> Result<Vec<SyncPart>, Error> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::replace(&mut *latest, Listing::of(&self.root)?);
        Ok(latest.changes_since(&earlier))
    }
}

/// The hosts' copies.
pub struct SyncSender {
    folder: Arc<SyncFolder>,
    /// A host that connects later gets these too, since its copy may be from before them.
    updates: Vec<Batch>,
    copies: HashMap<AgentId, HostCopy>,
}

/// The way to the task that sends one agent its copy.
struct HostCopy {
    link: Sender,
    /// Says that a piece has been written.
    written: mpsc::UnboundedSender<()>,
    updates: mpsc::UnboundedSender<Batch>,
}

impl SyncSender {
    pub fn new(folder: Arc<SyncFolder>) -> Self {
        Self { folder, updates: Vec::new(), copies: HashMap::new() }
    }

    /// Copies the folder to `name` in an agent's cache, and then sends it `next`.
    pub fn start(
        &mut self,
        name: String,
        agent: AgentId,
        link: Sender,
        next: ToAgent,
        events: EventSender,
    ) {
        let ((written, acknowledged), (updates, mut queued)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        link.send(&ToAgent::Sync(SyncPart::Begin(name)));
        let copy = HostCopy { link: link.clone(), written, updates };
        self.updates.iter().for_each(|update| copy.queue(update));
        self.copies.insert(agent, copy);
        let folder = Arc::clone(&self.folder);
        tokio::spawn(async move {
            let mut transfer = Transfer { link, acknowledged, pieces: 0 };
            let report = |message| events.send(MachineInput::Message(agent, message));
            match transfer.send(&folder, Arc::clone(&folder.first)).await {
                Ok(true) => transfer.link.send(&next),
                Ok(false) => return,
                // The host cannot be prepared, just as if its agent had reported this.
                Err(error) => return report(FromAgent::Error(error)),
            }
            while let Some(update) = queued.recv().await {
                // A job that is running must not end for the sake of one file.
                if let Err(Error { message, .. }) = transfer.send(&folder, update).await {
                    report(FromAgent::Warning(format!(
                        "{message}; a host's copy lacks some edits"
                    )));
                    transfer.link.send(&ToAgent::Sync(SyncPart::End));
                }
            }
        });
    }

    /// Sends every host what has changed in the folder. The next attempt waits for that.
    pub fn update(&mut self) -> Result<(), Error> {
        let (folder, update) = (Arc::clone(&self.folder), Batch::default());
        self.updates.push(Arc::clone(&update));
        let filled = Arc::clone(&update);
        self.folder.reader.start(move || drop(filled.set(folder.list_changes())))?;
        self.copies.values().for_each(|copy| copy.queue(&update));
        Ok(())
    }

    pub fn on_written(&self, agent: AgentId) {
        // The copy may have failed.
        if let Some(copy) = self.copies.get(&agent) {
            copy.written.send(()).ok();
        }
    }

    pub fn forget(&mut self, agent: AgentId) {
        self.copies.remove(&agent);
    }
}

impl HostCopy {
    fn queue(&self, update: &Batch) {
        if self.updates.send(Arc::clone(update)).is_ok() {
            self.link.send(&ToAgent::Sync(SyncPart::ExpectUpdate));
        }
    }
}

struct Transfer {
    link: Sender,
    acknowledged: mpsc::UnboundedReceiver<()>,
    /// How many have been sent.
    pieces: usize,
}

impl Transfer {
    /// Says whether the agent is still connected.
    async fn send(&mut self, folder: &Arc<SyncFolder>, batch: Batch) -> Result<bool, Error> {
        let mut cursor = Cursor { root: folder.root.clone(), batch, next_entry: 0, file: None };
        loop {
            let parts;
            (parts, cursor) =
                folder.reader.call(move || Ok((cursor.read_piece()?, cursor))).await?;
            let is_last = parts.last() == Some(&SyncPart::End);
            for part in parts {
                self.link.send(&ToAgent::Sync(part));
            }
            if is_last {
                return Ok(true);
            }
            self.pieces += 1;
            let is_ahead = self.pieces >= PIECES_IN_FLIGHT;
            if !self.link.written().await || is_ahead && self.acknowledged.recv().await.is_none() {
                return Ok(false);
            }
        }
    }
}

/// How far the sending of one batch has got.
struct Cursor {
    root: PathBuf,
    batch: Batch,
    next_entry: usize,
    file: Option<(PathBuf, File)>,
}

impl Cursor {
    /// The next parts, of which the last is `Mark` or `End`.
    fn read_piece(&mut self) -> Result<Vec<SyncPart>, Error> {
        let batch = self.batch.get().map(|it| it.as_deref().map_err(Error::clone));
        let entries = batch.transpose()?.unwrap_or_default();
        let (mut parts, mut size) = (Vec::new(), 0);
        while size < PIECE {
            if let Some((path, file)) = &self.file {
                let mut bytes = Vec::new();
                let read = file.take((PIECE - size) as u64).read_to_end(&mut bytes);
                size += read.map_err(|error| unreadable_at(path, &error))?;
                if bytes.is_empty() {
                    self.file = None;
                } else {
                    parts.push(SyncPart::Bytes(bytes));
                }
                continue;
            }
            let Some(entry) = entries.get(self.next_entry) else {
                parts.push(SyncPart::End);
                return Ok(parts);
            };
            self.next_entry += 1;
            if let SyncPart::File { path, .. } = entry {
                let path = self.root.join(path);
                match File::open(&path) {
                    Ok(file) => self.file = Some((path, file)),
                    // It has been removed since it was listed.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    Err(error) => return Err(unreadable_at(&path, &error)),
                }
            }
            parts.push(entry.clone());
            size += ENTRY_SIZE;
        }
        parts.push(SyncPart::Mark);
        Ok(parts)
    }
}
